"""Keeps a CPU's cores busy. XLA shares one program among them badly, so each core gets a program of its own.

A forecast makes several calls at once. Training gives each core a device, and so a part of each batch.
"""

import contextlib
import ctypes
import math
import os
import platform
import sys
from typing import Any

MOST_CORES = 16
COPIES_BYTES = 2**32  # What the cores' own copies of a program's memory may take together.

# XLA ends the process if one device waits a minute for another, as it may on a busy machine. It reads only the flags.
_PATIENCE = "--xla_cpu_collective_call_warn_stuck_timeout_seconds"
_HUGE_PAGES = "glibc.malloc.hugetlb"
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"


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


def make_devices() -> None:
    """Makes a device of each core, unless the user has set their number or JAX has already used one."""
    import jax

    if _PATIENCE not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{_PATIENCE}=600 {flags}"
    if jax.config.jax_num_cpu_devices < 0 and "host_platform_device_count" not in flags:  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", cores())


def restart_with_huge_pages(module: str) -> None:
    """For the start of `python -m module`. Only a new process can ask glibc's `malloc` for them.

    XLA maps its working memory anew for each call, and faulting that in by small pages takes up to a third of a step.
    """
    tunables, words = os.environ.get("GLIBC_TUNABLES", ""), sys.orig_argv
    is_command = "-m" in words[:-1] and words[words.index("-m") + 1] == module  # And not a debugger or profiler of it.
    if _HAS_GLIBC and is_command and _HUGE_PAGES not in tunables:
        tunables = ":".join(filter(None, [tunables, f"{_HUGE_PAGES}=1"]))
        os.execve(sys.executable, [sys.executable, *words[1:]], os.environ | {"GLIBC_TUNABLES": tunables})


def release_memory() -> None:
    """Gives back to the system what has been freed, such as the compiler's gigabyte."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
