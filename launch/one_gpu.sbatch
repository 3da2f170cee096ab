#!/usr/bin/env bash
# This job has one GPU.
#SBATCH --job-name=rain --time=24:00:00
#SBATCH --ntasks=1 --gres=gpu:1 --cpus-per-task=8 --mem-per-cpu=4G

# shellcheck source=launch/common.sh
source "${DOWNSCALING_LAUNCH:?Queue this with launch/submit.sh}/common.sh"
run "$@"
