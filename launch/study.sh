#!/usr/bin/env bash
# Queues a study as an array, with a task for each model, and then its comparison:
#   launch/study.sh JOB --config=FILE [ARGUMENT...]
#   launch/study.sh one_gpu --config=configs/cooper_study.py

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
job=${1:?Name a job, such as one_gpu.}
shift
count=$(enter_environment && python -m downscaling study "$@" --list | wc -l)
trained=$(TASK_OPTION=--run submit "$job" --job-name=study --array="0-$((count - 1))" -- downscaling study "$@")
compared=$(submit "$job" --job-name=compare --dependency="afterok:$trained" -- downscaling study "$@")
echo "Queued $((count)) models as $trained, and their comparison as $compared."
