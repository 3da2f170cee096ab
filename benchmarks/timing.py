"""Functions that time work, and that measure the machine's own speed, which efficiencies are relative to."""

import contextlib
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from downscaling.layers.precision import compute_dtype, training_precision
from verification.platforms import on_cpu

Work = Callable[[], Any]
RSS_PER_GIB = 2**30 if sys.platform == "darwin" else 2**20
# A child's peak memory starts from its parent's, so the command is run through this small process.
LAUNCHER = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
)


def seconds(work: Work) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def median_seconds(work: Work, at_least: float = 20.0) -> float:
    """Returns the median time of the work, which it repeats for `at_least` seconds and at least three times."""
    times = [seconds(work)]
    while sum(times) < at_least or len(times) < 3:
        times.append(seconds(work))
    return statistics.median(times)


@contextlib.contextmanager
def compilations() -> Iterator[list[float]]:
    """Yields a list that collects the seconds that XLA takes to compile each program."""
    durations: list[float] = []

    def note(event: str, duration_secs: float, **_: Any) -> None:
        durations.extend([duration_secs] if event.endswith("backend_compile_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def random_fields(*shape: int) -> Any:
    return np.random.default_rng(0).random(shape, np.float32)


def run_module(*arguments: str, status: int = 0) -> tuple[float, float]:
    """Runs `python -m` with the arguments, and returns its time in seconds and its peak memory in GiB."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", LAUNCHER, sys.executable, "-m", *arguments], capture_output=True, text=True
    )
    if done.returncode != status:
        raise RuntimeError(f"{' '.join(arguments)} ended with status {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - start, int(done.stdout.split()[-1]) / RSS_PER_GIB


def matmul_gflops(side: int = 0) -> float:
    """Returns the best GFLOP/s of a large square matrix product, in the type that networks train in on this device."""
    side = side or (2048 if on_cpu() else 8192)
    matrix = jax.random.normal(jax.random.key(0), (side, side), compute_dtype(training_precision("bfloat16")))
    multiply = jax.jit(jnp.matmul)
    return 2 * side**3 / min(seconds(lambda: multiply(matrix, matrix)) for _ in range(20)) / 1e9


def peak_gib() -> float:
    """Returns the peak memory of the accelerator, or else of this whole process, in GiB."""
    if device := jax.local_devices()[0].memory_stats():
        return device["peak_bytes_in_use"] / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / RSS_PER_GIB
