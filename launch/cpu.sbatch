#!/usr/bin/env bash
# This job has one process and no GPU. It prepares, scores, compares or joins.
#SBATCH --job-name=rain --time=12:00:00
#SBATCH --ntasks=1 --cpus-per-task=16 --mem-per-cpu=2G

# shellcheck source=launch/common.sh
source "${DOWNSCALING_LAUNCH:?Queue this with launch/submit.sh}/common.sh"
export JAX_PLATFORMS=cpu  # Otherwise a JAX that is built for CUDA would report that it finds no GPU.
run "$@"
