#!/usr/bin/env bash
# Queues a study as an array, with a task for each model, then the forecasts to compare, and then their scoring on CPUs:
#   launch/study.sh JOB --config=FILE [ARGUMENT...]
#   launch/study.sh one_gpu --config=configs/cooper_study.py

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
job=${1:?Name a job, such as one_gpu.}
shift
count=$(enter_environment && python -m downscaling study "$@" --list | wc -l)
trained=$(TASK_OPTION=--run submit "$job" --job-name=study --array="0-$((count - 1))" -- downscaling study "$@")
crossed=$(submit "$job" --job-name=cross --dependency="afterok:$trained" -- downscaling study "$@" --no-scores)
compared=$(submit cpu --job-name=compare --dependency="afterok:$crossed" -- downscaling study "$@")
echo "Queued $((count)) models as $trained, their forecasts of one another's regions as $crossed, and scores as $compared."
