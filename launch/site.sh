# shellcheck shell=bash disable=SC2034
# Put your cluster's settings here. Every script reads this file, or the one that DOWNSCALING_SITE names.

# export SBATCH_ACCOUNT=my_project
# export SBATCH_PARTITION=gpu
CPU_OPTIONS=()  # These sbatch options are for jobs that need no GPU, such as (--partition=cpu).
MOST_RESTARTS=100  # A job that reaches its time limit is restarted at most this many times.

# This function puts the project's `python` on the PATH, in a job and for the dry run.
set_up_environment() {
  # module load cuda
  if [ -d .venv ]; then PATH="$PWD/.venv/bin:$PATH"; fi
  unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY  # They can hang the start of a job of several processes.
}
