"""Keeps a CPU's cores busy. XLA shares one program among them badly, so each core gets a program of its own.

A forecast makes several calls at once. Training gives each core a device, and so a part of each batch.

Work that releases Python's lock, such as compressing or waiting for a device, on several threads.
"""

import collections
import ctypes
import math
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

MOST_CORES = 16
COPIES_BYTES = 2**32  # What the cores' own copies of a program's memory may take together.

HAS_GLIBC = platform.libc_ver()[0] == "glibc"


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


def release_memory() -> None:
    """Gives back to the system what has been freed, such as the compiler's gigabyte."""
    if HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Yields the results in order. It takes only one item more than it has threads, which bounds the memory."""
    pending = collections.deque[Future[Result]]()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
