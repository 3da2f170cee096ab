# shellcheck shell=bash disable=SC2034
# All that is particular to your cluster. Every script here reads this file, or the one that DOWNSCALING_SITE names.

# export SBATCH_ACCOUNT=my_project
# export SBATCH_PARTITION=gpu
CPU_OPTIONS=()  # For jobs that need no GPU, such as (--partition=cpu).
MOST_RESTARTS=100  # Of a job that reaches its time limit.

# Makes `python` the one that has this project, in a job and for the dry run.
set_up_environment() {
  # module load cuda
  if [ -d .venv ]; then PATH="$PWD/.venv/bin:$PATH"; fi
  unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY  # They can hang the start of a job of several processes.
}
