"""The process-wide work of every command: logging, errors, devices, the compilation cache and shared options."""

import argparse
import contextlib
import errno
import gc
import logging
import os
import platform
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from downscaling.errors import Diverged, InputError, PeerFailed, Stopped
from downscaling.runtime import cluster, devices
from downscaling.runtime.progress import log, quiet_libraries
from downscaling.runtime.resuming import fingerprint

STOPPED = 75  # This is the exit status after SIGTERM or SIGUSR1. It is EX_TEMPFAIL, which means "try again".
SILENCE_SECONDS = 60  # A process that is silent for this long counts as dead, and the others then exit.
_STEP_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")
CACHE_BYTES = 2**32
GPU_VARIABLES = {"SLURM_JOB_GPUS": "", "SLURM_STEP_GPUS": "", "SLURM_GPUS_ON_NODE": "0"}  # These values mean no GPU.
GPU_REMEDY = (
    "Install 'jax[cuda12]' or 'jax[cuda13]', check the driver with nvidia-smi, and start one task for each GPU with no "
    "--gpus-per-task. To run on CPUs, set JAX_PLATFORMS=cpu."
)
_HUGE_PAGES = "glibc.malloc.hugetlb"
# XLA ends the process if one device waits a minute for another, as it may on a busy machine. It reads only the flags.
_CPU_TIMEOUT_FLAG = "--xla_cpu_collective_call_warn_stuck_timeout_seconds"


def run_command(command: Callable[[], None]) -> int:
    """Runs a command with logging to the terminal, and returns its exit status. A user's error gets no traceback."""
    gc.set_threshold(100_000)  # Imports and tracing make millions of long-lived objects, and little garbage.
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: cluster.is_leader())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with cluster.handling_stop_signals(), quiet_libraries():
            status, error = _run_and_report(command)
            if status and cluster.process_count() > 1:
                cluster.leave(error)
                sys.stdout.flush()
                os._exit(status)  # A normal exit would make JAX wait minutes for the other processes.
    finally:
        log.removeHandler(handler)
    return status


def _run_and_report(command: Callable[[], None]) -> tuple[int, str]:
    """Runs a command and prints any error. Returns the exit status and the error's message."""
    try:
        command()
    except (Exception, KeyboardInterrupt, Stopped) as error:
        # A stop signal also ends workers and other processes, which can cause any error here.
        if cluster.stop_is_requested() or not isinstance(error, Exception):
            log.info("Stopped. Run the same command to resume.")
            return (130 if isinstance(error, KeyboardInterrupt) else STOPPED), ""
        if not isinstance(error, InputError | Diverged | PeerFailed | OSError | MemoryError):
            if cluster.process_count() == 1:
                raise
            traceback.print_exc()
        message = " ".join(str(error).split())
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            message = f"The disk is full ({message}). Free some space, and run the same command to resume."
        if isinstance(error, MemoryError):
            message = f"The memory is full ({message}). Use fewer members or a smaller area, or a larger machine."
        print("Error:", message, file=sys.stderr, flush=True)
        return 1, message or repr(error)
    return 0, ""


def restart_with_huge_pages(module: str) -> None:
    """Restarts `python -m module` with huge memory pages, which glibc's `malloc` enables only in a new process.

    XLA maps its working memory again for each call. With small pages, the page faults take up to a third of a step.
    """
    tunables, words = os.environ.get("GLIBC_TUNABLES", ""), sys.orig_argv
    # A debugger or a profiler that runs the command must not be restarted.
    is_module = "-m" in words[:-1] and words[words.index("-m") + 1] == module
    is_command = is_module or [Path(word).name for word in words[1:2]] == [module]
    if devices.HAS_GLIBC and is_command and _HUGE_PAGES not in tunables:
        tunables = ":".join(filter(None, [tunables, f"{_HUGE_PAGES}=1"]))
        os.execve(sys.executable, [sys.executable, *words[1:]], os.environ | {"GLIBC_TUNABLES": tunables})


def start_devices() -> None:
    """Joins the job's other processes and starts JAX. Raises `InputError` if the job's GPUs cannot be used."""
    _join_cluster()
    import jax

    if cluster.process_count() == 1:  # Every mode does this, since the devices are part of a cached program's key.
        make_cpu_devices()
    try:
        backend = jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if JAX_PLATFORMS=cuda has no plugin.
        raise InputError(f"JAX cannot use this job's devices ({error!r}). {GPU_REMEDY}") from error
    given = [name for name, no_gpu in GPU_VARIABLES.items() if os.environ.get(name, "") not in ("", no_gpu)]
    if given and backend == "cpu" and os.environ.get("JAX_PLATFORMS") != "cpu":
        raise InputError(f"Slurm gave this job GPUs ({given[0]} is set), but JAX finds none. {GPU_REMEDY}")
    keep_compiled_code()


def keep_compiled_code() -> None:
    """Caches compiled programs in the user's own folder, since loading a program from a shared one is unsafe."""
    import jax
    import numpy as np

    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        return
    # Nodes with different CPUs may share a home, so each kind of CPU has its own folder.
    kind = fingerprint(platform.machine(), np.show_config(mode="dicts").get("SIMD Extensions"))
    with contextlib.suppress(OSError, RuntimeError):  # Without a writable home, each run compiles again.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rainfall-downscaling", kind)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        # JAX's own size limit disables the cache permanently if a job is killed while it writes an entry.
        entries, total = {path: path.stat() for path in folder.iterdir() if path.is_file()}, 0
        for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
            if (total := total + entries[path].st_size) > CACHE_BYTES or not entries[path].st_size:
                path.unlink(missing_ok=True)


def _join_cluster() -> None:
    """Joins the other tasks, if `srun` started several. It must come before any use of a device."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS", "1")
    if cluster.process_count() > 1 or int(tasks) == 1 or not all(name in os.environ for name in _STEP_VARIABLES):
        return
    import jax
    from jax._src import distributed

    addresses = {}
    if not re.search(r"[,\[]", os.environ["SLURM_STEP_NODELIST"]):  # One node has no need to listen on the network.
        port = os.environ.get("JAX_COORDINATOR_PORT") or 61440 + int(os.environ["SLURM_JOB_ID"]) % 4096
        addresses = dict.fromkeys(("coordinator_address", "coordinator_bind_address"), f"127.0.0.1:{port}")
    jax.config.update("jax_enable_preemption_service", False)  # It would take over our SIGTERM handler.
    jax.distributed.initialize(
        cluster_detection_method="slurm",
        heartbeat_timeout_seconds=SILENCE_SECONDS,
        **addresses,  # type: ignore[arg-type]
    )
    state = distributed.global_state
    cluster.join(state.process_id, state.num_processes, state.client)


def make_cpu_devices() -> None:
    """Makes one JAX device for each core, unless the user has set their number or JAX has already started."""
    import jax

    from downscaling.runtime.sharding import has_chosen_cpu_devices

    if _CPU_TIMEOUT_FLAG not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{_CPU_TIMEOUT_FLAG}=600 {flags}"
    if not has_chosen_cpu_devices():
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", devices.cores())


def parse_with_overrides(
    parser: argparse.ArgumentParser, owners: Sequence[argparse.ArgumentParser], argv: Sequence[str] | None
) -> tuple[argparse.Namespace, dict[str, str]]:
    """Returns the arguments, and the text of each `--config.NAME` by name. Only the `owners` accept such options."""
    argv = sys.argv[1:] if argv is None else argv
    for flag in dict.fromkeys(word.partition("=")[0] for word in argv if word.startswith("--config.")):
        for owner in owners:
            owner.add_argument(flag, dest=flag, help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    flags = vars(arguments).items()
    return arguments, {flag.removeprefix("--config."): text for flag, text in flags if flag.startswith("--config.")}


def add_no_scores(parser: argparse.ArgumentParser) -> None:
    """Adds `--no-scores`, which lets a cluster job release its GPUs before scoring, since that hardly uses them."""
    about = "Stop after the forecasts, and delete outdated scores. Run again without this, on any machine, to score."
    parser.add_argument("--no-scores", dest="scores", action="store_false", help=about)


def whole_number(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more: got {text!r}")
    return int(text)
