"""Keeps a CPU's cores busy. XLA shares one program among them badly, so each core gets a program of its own.

A forecast makes several calls at once. Training gives each core a device, and so a part of each batch.
"""

import contextlib
import ctypes
import importlib.util
import math
import os
import platform
from collections.abc import Iterator
from typing import Any

MOST_CORES = 16
COPIES_BYTES = 2**32  # What the cores' own copies of a program's memory may take together.

# XLA ends the process if one device waits a minute for another, as it may on a busy machine. It reads only the flags.
_PATIENCE = "--xla_cpu_collective_call_warn_stuck_timeout_seconds"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8  # From glibc's malloc.h.
_glibc: Any = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def compiler_options(device_platform: str, at_once: int = MOST_CORES) -> dict[str, Any]:
    """For a program that runs a network, of which so many run `at_once`."""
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
    """That this process may use."""
    return min(MOST_CORES, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def copies_of(size: int) -> int:
    """How many cores may each have so many bytes. Two always may."""
    return max(2, COPIES_BYTES // max(size, 1))


def fewest_for(batch_size: int, most: int) -> int:
    """The fewest cores that get through a batch as soon as the `most` would."""
    return math.ceil(batch_size / math.ceil(batch_size / most))


def prepare_to_train() -> None:
    """Makes a device of each core, unless the user has set their number or JAX has already used one."""
    import jax

    if not importlib.util.find_spec("jax_plugins") or os.environ.get("JAX_PLATFORMS") == "cpu":  # So no accelerator.
        _tune({_M_ARENA_MAX: 1})  # A thread's own arena cannot keep a block of more than 64 MiB.
    if _PATIENCE not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{_PATIENCE}=600 {flags}"
    if jax.config.jax_num_cpu_devices < 0 and "host_platform_device_count" not in flags:  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", cores())


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """XLA allocates its working memory anew for each step, and fresh pages would cost up to a fifth of the time."""
    release_memory()
    _tune({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})
    try:
        yield
    finally:
        _tune(
            {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}
        )  # Where glibc would have got to.
        release_memory()


def release_memory() -> None:
    """Gives back to the system what has been freed."""
    if _glibc:
        _glibc.malloc_trim(0)


def _tune(settings: dict[int, int]) -> None:
    for name, value in settings.items() if _glibc else ():
        _glibc.mallopt(name, value)
