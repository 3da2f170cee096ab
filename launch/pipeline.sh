#!/usr/bin/env bash
# Queues prepare, train, sample, evaluate and compare, each after the one before. Only training and sampling hold GPUs:
#   launch/pipeline.sh [-j JOB] [-p RECIPE]... [-c OTHER_WORKDIR]... MODULE WORKDIR [ARGUMENT...]
#   launch/pipeline.sh -j one_node -p configs/prepare_cooper.py:uk cgan_jax.main runs/uk --config=configs/uk.py

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
job=one_gpu recipes=() others=()
while getopts j:p:c: option; do
  case $option in
    j) job=$OPTARG ;;
    p) recipes+=("$OPTARG") ;;
    c) others+=("$OPTARG") ;;
    *) exit 2 ;;
  esac
done
shift $((OPTIND - 1))
module=${1:?Name a module, such as cgan_jax.main.} workdir=${2:?Name a work directory.}
shift 2

if [ ${#recipes[@]} = 0 ]; then  # With recipes, the data does not exist yet, so a dry run cannot check it.
  case $job in cpu) gpus= ;; one_node) gpus=4 ;; several_nodes) gpus=8 ;; *) gpus=1 ;; esac
  (enter_environment && JAX_PLATFORMS=cpu python -m "$module" --workdir="$workdir" "$@" --dry-run ${gpus:+"--gpus=$gpus"})
fi
prepared=
for recipe in ${recipes[@]+"${recipes[@]}"}; do
  prepared+=:$(submit cpu --job-name=prepare -- downscaling prepare --config="$recipe")
done
last=$prepared queued=
# next JOB NAME MODULE [ARGUMENT...] queues a job that waits for the one before.
next() {
  last=:$(submit "$1" --job-name="$2" ${last:+"--dependency=afterok$last"} -- "${@:3}")
  queued+=" $2$last"
}
next "$job" train "$module" --workdir="$workdir" "$@" --mode=train --no-scores
next "$job" sample "$module" --workdir="$workdir" --mode=sample
next cpu validate "$module" --workdir="$workdir" --mode=train
next cpu evaluate "$module" --workdir="$workdir" --mode=evaluate
compare=(downscaling compare --output="$workdir/comparison")
if [ ${#others[@]} != 0 ]; then  # Each model must forecast the regions of the others.
  next "$job" cross "${compare[@]}" --no-scores -- "$workdir" "${others[@]}"
fi
next cpu compare "${compare[@]}" -- "$workdir" ${others[@]+"${others[@]}"}
echo "Queued${prepared:+ prepare$prepared}$queued."
