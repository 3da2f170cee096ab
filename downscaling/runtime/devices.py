"""Checks that work fits in memory, compiles it safely across processes, and turns JAX's failures into advice."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from downscaling.errors import InputError, PeerFailed
from downscaling.runtime import cluster

NCCL_REMEDY = (
    "If another process has died, its own output says why, and the same command resumes from what was last saved. "
    "Otherwise set NCCL_DEBUG=INFO to see the cause, and name the network between the nodes with NCCL_SOCKET_IFNAME."
)


@contextlib.contextmanager
def compiling_together() -> Iterator[None]:
    """Turns off the cache of compiled code if programs span the GPUs of several processes.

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
    """Raises `InputError` unless `size` bytes fit. Linux would grant them, and then kill the job with no message."""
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
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")  # cgroup v1 or v2.
        # Slurm limits the job, which is a group above its steps. A container sees its own group as the root.
        for folder in (own := PurePosixPath(group.lstrip("/"))), *own.parents:
            with contextlib.suppress(OSError, ValueError):  # The file says "max" if there is no limit.
                limits.append(int((root / "sys/fs/cgroup" / mount / folder / name).read_text()))
    return min(limits)


@contextlib.contextmanager
def explaining_failures(memory_advice: str) -> Iterator[None]:
    """Turns a lack of memory, or a failure to reach another process, into an error with advice."""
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
                "Run the same command to resume from what was last saved."
            ) from error
        raise
