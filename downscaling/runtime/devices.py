"""The cores, memory and devices of this machine: how work is fitted to them, and advice if that fails.

XLA shares one program among a CPU's cores badly, so each core gets a program of its own. A forecast makes several calls
at once, on threads. Training gives each core a device, and so a part of each batch.
"""

import collections
import contextlib
import ctypes
import math
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from downscaling.errors import InputError, PeerFailed
from downscaling.runtime import cluster

MOST_CORES = 16
COPIES_BYTES = 2**32  # The limit on the total memory of the cores' own copies of a program.
HAS_GLIBC = platform.libc_ver()[0] == "glibc"

NCCL_REMEDY = (
    "If another process has died, its own output says why, and the same command resumes from what was last saved. "
    "Otherwise set NCCL_DEBUG=INFO to see the cause, and name the network between the nodes with NCCL_SOCKET_IFNAME."
)


def compiler_options(device_platform: str, at_once: int = MOST_CORES) -> dict[str, Any]:
    """Returns XLA's options for a program that runs a network, when `at_once` copies of it run together."""
    if device_platform != "cpu":
        return {}
    unwanted = [
        "cse_barrier_expander",  # It drops the barriers of `layers.filters.stored` before they can stop a fusion.
        "while-loop-invariant-code-motion",  # It would hold every transformed kernel, at four times its size.
    ]
    if 2 * at_once > cores():  # No core is free to take a part of a loop.
        unwanted.append("cpu-parallel-task-assigner")
    return {
        "xla_disable_hlo_passes": ",".join(unwanted),
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    }


def cores() -> int:
    """Returns the number of cores that this process may use."""
    return min(MOST_CORES, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def cores_with_room_for(size: int) -> int:
    """Returns how many cores may each hold `size` bytes. It is always at least two."""
    return max(2, COPIES_BYTES // max(size, 1))


def fewest_cores_for(batch_size: int, most: int) -> int:
    """Returns the fewest cores that finish a batch as soon as `most` cores would."""
    return math.ceil(batch_size / math.ceil(batch_size / most))


def release_memory() -> None:
    """Returns freed memory to the system, such as the gigabyte that the compiler uses."""
    if HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Maps a function that releases the GIL on threads, in order. It reads at most `threads + 1` items ahead."""
    pending = collections.deque[Future[Result]]()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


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
    import psutil  # The networks must import without it.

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
