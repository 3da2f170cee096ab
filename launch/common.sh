# shellcheck shell=bash
# The scripts here share this file. Slurm runs a copy of a batch script, so a variable tells it where this folder is.
set -euo pipefail
DOWNSCALING_LAUNCH=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export DOWNSCALING_LAUNCH
# shellcheck source=launch/site.sh
source "${DOWNSCALING_SITE:-$DOWNSCALING_LAUNCH/site.sh}"

enter_environment() {
  set +u  # Modules and conda use variables that are not set.
  set_up_environment
  set -u
}

# submit JOB [SBATCH_OPTION...] -- MODULE [ARGUMENT...] queues launch/JOB.sbatch, and prints its number.
submit() {
  local script="$DOWNSCALING_LAUNCH/$1.sbatch" options=() number
  [ -f "$script" ] || { echo "There is no $script. Use cpu, one_gpu, one_node or several_nodes." >&2; return 2; }
  if [ "$1" = cpu ]; then options=(${CPU_OPTIONS[@]+"${CPU_OPTIONS[@]}"}); fi
  shift
  while [ $# -gt 0 ] && [ "$1" != -- ]; do options+=("$1"); shift; done
  [ $# -gt 1 ] || { echo "Give the module and its arguments after --." >&2; return 2; }
  shift
  # USR1 comes five minutes before the time limit. A job whose dependency has failed leaves the queue.
  number=$(sbatch --parsable --requeue --signal=USR1@300 --open-mode=append --kill-on-invalid-dep=yes \
    ${options[@]+"${options[@]}"} "$script" "$@") || return
  echo "${number%%;*}"
}

# run MODULE [ARGUMENT...] is the body of a job. In an array, TASK_OPTION=--run adds --run=<the task's number>.
run() {
  local status=0 task=() job=$SLURM_JOB_ID
  enter_environment
  if [ -n "${TASK_OPTION:-}" ]; then task=("$TASK_OPTION=$SLURM_ARRAY_TASK_ID"); fi
  # One task's SLURM_JOB_ID is that of the whole array, so name the task explicitly.
  if [ -n "${SLURM_ARRAY_JOB_ID:-}" ]; then job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; fi
  # If one process ends, the others get ten minutes to finish saving.
  srun --wait=600 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" python -m "$@" ${task[@]+"${task[@]}"} || status=$?
  if [ "$status" = 75 ]; then  # It was asked to stop, and has saved its work.
    if [ "${SLURM_RESTART_COUNT:-0}" -lt "${MOST_RESTARTS:-100}" ]; then
      scontrol requeue "$job"
    else
      echo "This job has been restarted too often. Give it more --time, or raise MOST_RESTARTS in site.sh." >&2
    fi
  fi
  return "$status"
}
