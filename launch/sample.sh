#!/usr/bin/env bash
# Queues a long forecast as an array of N jobs that share its times, and then one that joins their work:
#   launch/sample.sh JOB N MODULE --workdir=DIR --inputs=FILE --output=FILE [ARGUMENT...]

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
job=${1:?Name a job, such as one_gpu.} count=${2:?Give the number of jobs.}
shift 2
drawn=$(TASK_OPTION=--share submit "$job" --job-name=sample --array="0-$((count - 1))" -- "$@" --shares="$count")
joined=$(submit cpu --job-name=join --cpus-per-task=2 --dependency="afterok:$drawn" -- "$@")
echo "Queued $count shares as $drawn, and the job that joins them as $joined."
