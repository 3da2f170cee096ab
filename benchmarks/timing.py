"""How work is timed, and the machine's own rate, which efficiencies are relative to."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from downscaling.layers.precision import compute_dtype

Work = Callable[[], Any]


def seconds(work: Work) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def median_seconds(work: Work, at_least: float = 20.0) -> float:
    """Repeats for `at_least` seconds."""
    times = [seconds(work)]
    while sum(times) < at_least:
        times.append(seconds(work))
    return statistics.median(times)


def matmul_gflops() -> float:
    """The best rate of a large square product, in the type that the networks compute in here."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (side, side), compute_dtype("bfloat16"))
    multiply = jax.jit(jnp.matmul)
    return 2 * side**3 / min(seconds(lambda: multiply(matrix, matrix)) for _ in range(20)) / 1e9


def peak_gib() -> float:
    """Of the accelerator, or else of this whole process."""
    if device := jax.local_devices()[0].memory_stats():
        return device["peak_bytes_in_use"] / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
