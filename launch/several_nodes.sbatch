#!/usr/bin/env bash
# This job has two nodes of four GPUs, with a process for each GPU.
#SBATCH --job-name=rain --time=24:00:00
#SBATCH --nodes=2 --ntasks-per-node=4 --gres=gpu:4 --cpus-per-task=8 --mem-per-cpu=4G

# shellcheck source=launch/common.sh
source "${DOWNSCALING_LAUNCH:?Queue this with launch/submit.sh}/common.sh"
run "$@"
