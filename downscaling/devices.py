"""Gets JAX ready for a command, and turns its failures into advice."""

import contextlib
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from downscaling import cluster, cpu, files
from downscaling.errors import InputError, PeerFailed

CACHE_BYTES = 2**32
GPU_VARIABLES = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
GPU_REMEDY = (
    "Install 'jax[cuda12]' or 'jax[cuda13]', check the driver with nvidia-smi, and start one task for each GPU with no "
    "--gpus-per-task. To run on CPUs, set JAX_PLATFORMS=cpu."
)
NCCL_REMEDY = (
    "If another process has died, its own output says why, and the same command goes on from what was last saved. "
    "Otherwise set NCCL_DEBUG=INFO to see the cause, and name the network between the nodes with NCCL_SOCKET_IFNAME."
)


def start() -> None:
    """Joins the job's other processes, and makes sure of the devices."""
    cluster.start()
    import jax

    if cluster.process_count() == 1:  # In every mode, since the devices are part of a cached program's key.
        cpu.make_devices()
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


@contextlib.contextmanager
def compiling_together() -> Iterator[None]:
    """For programs that span the GPUs of several processes, which must do without the cache of compiled code.

    The processes share the tuning of kernels, so one that compiles would wait for ever on one that found it cached.
    """
    import jax

    name = "jax_enable_compilation_cache"
    was_enabled = getattr(jax.config, name)
    jax.config.update(name, was_enabled and (cluster.process_count() == 1 or jax.default_backend() == "cpu"))
    try:
        yield
    finally:
        jax.config.update(name, was_enabled)


def require_memory(size: int, what: str, remedy: str) -> None:
    """In bytes. Linux grants what it does not have, and then kills the job with no word of why."""
    machine, limit = psutil.virtual_memory().total, cgroup_memory()
    if size > (total := min(machine, limit)):
        owner = "this job may use" if limit < machine else "this machine has"
        raise InputError(f"{what} needs {size / 2**30:,.1f} GiB, and {owner} {total / 2**30:,.1f}. {remedy}")


def cgroup_memory(root: Path = Path("/")) -> float:
    """Returns the bytes that this process's control groups allow, as Slurm and containers set them, or infinity."""
    limits, listing = [math.inf], root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")  # Version 1, or 2.
        # Slurm limits the job, which is a group above its steps. A container sees its own group as the root.
        for folder in (own := PurePosixPath(group.lstrip("/"))), *own.parents:
            with contextlib.suppress(OSError, ValueError):  # No limit is written as "max".
                limits.append(int((root / "sys/fs/cgroup" / mount / folder / name).read_text()))
    return min(limits)


@contextlib.contextmanager
def explaining_failures(memory_advice: str) -> Iterator[None]:
    try:
        yield
    except (InputError, PeerFailed):
        raise
    except (MemoryError, RuntimeError, ValueError) as error:  # Which of these XLA raises depends on where it fails.
        cause = str(error).partition("\n")[0][:300]
        if isinstance(error, MemoryError) or re.search("resource_exhausted|out of memory", str(error), re.IGNORECASE):
            raise InputError(f"The device ran out of memory ({cause}). {memory_advice}") from error
        if "nccl" in str(error).lower():  # XLA puts NCCL's own reason last.
            raise PeerFailed(f"The GPUs of this job cannot communicate ({error}). {NCCL_REMEDY}") from error
        if cluster.process_count() > 1 and any(sign in cause.lower() for sign in ("gloo", "unavailable")):
            raise PeerFailed(
                f"Another process of this job has died or cannot be reached ({cause}). Its own output may say why. "
                "Run the same command to go on from what was last saved."
            ) from error
        raise


def keep_compiled_code() -> None:
    """In the user's own cache, since loading it runs it. A home may be shared by nodes with different CPUs."""
    import jax
    import numpy as np

    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        return
    kind = files.digest(platform.machine(), np.show_config(mode="dicts").get("SIMD Extensions"))
    with contextlib.suppress(OSError, RuntimeError):  # With no home to write in, each run compiles.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rainfall-downscaling", kind)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        # JAX's own limit stops the cache for good if a job is killed between its two writes of an entry.
        entries, total = {path: path.stat() for path in folder.iterdir() if path.is_file()}, 0
        for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
            if (total := total + entries[path].st_size) > CACHE_BYTES or not entries[path].st_size:
                path.unlink(missing_ok=True)
