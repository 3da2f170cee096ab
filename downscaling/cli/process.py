"""What every command does: it logs to the terminal, and shows a failure that the user can mend as one paragraph."""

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
from downscaling.runtime import cluster, cpu
from downscaling.runtime.progress import log, quiet_libraries
from downscaling.runtime.resuming import fingerprint

STOPPED = 75  # The exit status after SIGTERM or SIGUSR1. It is EX_TEMPFAIL, "try again".
SILENCE_SECONDS = 60  # After which a process counts as dead, and the others end.
_STEP_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")
CACHE_BYTES = 2**32
GPU_VARIABLES = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
GPU_REMEDY = (
    "Install 'jax[cuda12]' or 'jax[cuda13]', check the driver with nvidia-smi, and start one task for each GPU with no "
    "--gpus-per-task. To run on CPUs, set JAX_PLATFORMS=cpu."
)
_HUGE_PAGES = "glibc.malloc.hugetlb"
# XLA ends the process if one device waits a minute for another, as it may on a busy machine. It reads only the flags.
_PATIENCE = "--xla_cpu_collective_call_warn_stuck_timeout_seconds"


def run_command(command: Callable[[], None]) -> int:
    """Gives the exit status."""
    gc.set_threshold(100_000)  # Imports and tracing make millions of objects that last, and little garbage.
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: cluster.is_leader())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with cluster.handling_stop_signals(), quiet_libraries():
            status, error = _outcome(command)
            if status and cluster.process_count() > 1:
                cluster.leave(error)
                sys.stdout.flush()
                os._exit(status)  # JAX would wait minutes for the others to finish too.
    finally:
        log.removeHandler(handler)
    return status


def _outcome(command: Callable[[], None]) -> tuple[int, str]:
    """The exit status and any error, which it has shown."""
    try:
        command()
    except (Exception, KeyboardInterrupt, Stopped) as error:
        if cluster.stop_is_requested() or not isinstance(
            error, Exception
        ):  # Workers and peers get the signal too, and end.
            log.info("Stopped. Run the same command to go on.")
            return (130 if isinstance(error, KeyboardInterrupt) else STOPPED), ""
        if not isinstance(error, InputError | Diverged | PeerFailed | OSError | MemoryError):
            if cluster.process_count() == 1:
                raise
            traceback.print_exc()
        message = " ".join(str(error).split())
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            message = f"The disk is full ({message}). Make room, and run the same command to go on."
        if isinstance(error, MemoryError):
            message = f"The memory is full ({message}). Use fewer members or a smaller area, or a larger machine."
        print("Error:", message, file=sys.stderr, flush=True)
        return 1, message or repr(error)
    return 0, ""


def restart_with_huge_pages(module: str) -> None:
    """For the start of `python -m module`. Only a new process can ask glibc's `malloc` for them.

    XLA maps its working memory anew for each call, and faulting that in by small pages takes up to a third of a step.
    """
    tunables, words = os.environ.get("GLIBC_TUNABLES", ""), sys.orig_argv
    # A debugger or a profiler that runs the command must not be restarted.
    is_module = "-m" in words[:-1] and words[words.index("-m") + 1] == module
    is_command = is_module or [Path(word).name for word in words[1:2]] == [module]
    if cpu.HAS_GLIBC and is_command and _HUGE_PAGES not in tunables:
        tunables = ":".join(filter(None, [tunables, f"{_HUGE_PAGES}=1"]))
        os.execve(sys.executable, [sys.executable, *words[1:]], os.environ | {"GLIBC_TUNABLES": tunables})


def start_devices() -> None:
    """Joins the job's other processes, and makes sure of the devices."""
    _join_cluster()
    import jax

    if cluster.process_count() == 1:  # In every mode, since the devices are part of a cached program's key.
        make_cpu_devices()
    try:
        backend = jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # The second is for JAX_PLATFORMS=cuda with no such plugin.
        raise InputError(f"JAX cannot use this job's devices ({error!r}). {GPU_REMEDY}") from error
    given = [
        name for name in GPU_VARIABLES if os.environ.get(name) and (name, os.environ[name]) != (GPU_VARIABLES[2], "0")
    ]
    if given and backend == "cpu" and os.environ.get("JAX_PLATFORMS") != "cpu":
        raise InputError(f"Slurm gave this job GPUs ({given[0]} is set), but JAX finds none. {GPU_REMEDY}")
    keep_compiled_code()


def keep_compiled_code() -> None:
    """In the user's own cache, since loading it runs it. A home may be shared by nodes with different CPUs."""
    import jax
    import numpy as np

    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        return
    kind = fingerprint(platform.machine(), np.show_config(mode="dicts").get("SIMD Extensions"))
    with contextlib.suppress(OSError, RuntimeError):  # With no home to write in, each run compiles.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rainfall-downscaling", kind)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        # JAX's own limit stops the cache for good if a job is killed between its two writes of an entry.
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
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from `stopping`.
    jax.distributed.initialize(
        cluster_detection_method="slurm",
        heartbeat_timeout_seconds=SILENCE_SECONDS,
        **addresses,  # type: ignore[arg-type]
    )
    state = distributed.global_state
    cluster.join(state.process_id, state.num_processes, state.client)


def make_cpu_devices() -> None:
    """Makes a device of each core, unless the user has set their number or JAX has already used one."""
    import jax

    from downscaling.runtime.sharding import has_chosen_cpu_devices

    if _PATIENCE not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{_PATIENCE}=600 {flags}"
    if not has_chosen_cpu_devices():
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", cpu.cores())


def parse_with_overrides(
    parser: argparse.ArgumentParser, owners: Sequence[argparse.ArgumentParser], argv: Sequence[str] | None
) -> tuple[argparse.Namespace, dict[str, str]]:
    """The arguments, and the text of each `--config.NAME` by its name. `owners` are the parsers that take those."""
    argv = sys.argv[1:] if argv is None else argv
    for flag in dict.fromkeys(word.partition("=")[0] for word in argv if word.startswith("--config.")):
        for owner in owners:
            owner.add_argument(flag, dest=flag, help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    flags = vars(arguments).items()
    return arguments, {flag.removeprefix("--config."): text for flag, text in flags if flag.startswith("--config.")}


def add_no_scores(parser: argparse.ArgumentParser) -> None:
    """Adds the option that lets a cluster's job give up its GPUs before the scoring, which has little use for them."""
    about = (
        "end once the forecasts are drawn, and remove any scores that may be out of date. "
        "The same command without this option then scores them, on any machine"
    )
    parser.add_argument("--no-scores", dest="scores", action="store_false", help=about)


def whole_number(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more: got {text!r}")
    return int(text)
