"""Keeps a CPU's cores busy. XLA shares one program among them badly, so each core gets a program of its own.

A forecast makes several calls at once, on threads. Training gives each core a device, and so a part of each batch.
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
COPIES_BYTES = 2**32  # The limit on the total memory of the cores' own copies of a program.
HAS_GLIBC = platform.libc_ver()[0] == "glibc"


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
