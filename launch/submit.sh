#!/usr/bin/env bash
# Queues any one command:
#   launch/submit.sh JOB [SBATCH_OPTION...] -- MODULE [ARGUMENT...]
#   launch/submit.sh one_node --time=4:00:00 -- cgan_jax.main --config=configs/uk.py

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
submit "${1:?Name a job, such as one_gpu.}" "${@:2}"
