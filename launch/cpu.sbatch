#!/usr/bin/env bash
# One process and no GPU, to prepare, score, compare or join.
#SBATCH --job-name=rain --time=12:00:00
#SBATCH --ntasks=1 --cpus-per-task=16 --mem-per-cpu=2G

# shellcheck source=launch/common.sh
source "${DOWNSCALING_LAUNCH:?Queue this with launch/submit.sh}/common.sh"
export JAX_PLATFORMS=cpu  # Or a JAX that is built for CUDA would report that it finds no GPU.
run "$@"
