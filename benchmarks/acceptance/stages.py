"""How the stages run. They compile together, which takes most of the time, and are then measured one at a time."""

import dataclasses
import math
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks import workloads
from benchmarks.cards import peak_tflops
from benchmarks.timing import Work, median_seconds
from benchmarks.workloads import Training, Workload
from downscaling.runtime.sharding import make_mesh

COMPILING_SECONDS = 380  # For all stages together. With their own deadlines, that leaves 30 s of ten minutes to start.


class Sizes(NamedTuple):
    published: Workload
    tapered: Workload
    emulator: Workload
    windowed: Workload
    side: int  # Of a forecast's grid, in fine cells.
    members: int
    scored_members: tuple[int, ...]  # Over 51 are sorted in another way.
    matrix_side: int
    timing_seconds: float  # For each figure.
    patience: float = 1  # Each deadline is multiplied by this.


FULL = Sizes(
    workloads.PUBLISHED,
    workloads.TAPERED,
    workloads.EMULATOR,
    workloads.WINDOWED,
    side=workloads.SIDE,
    members=50,
    scored_members=(5, 50, 100),
    matrix_side=8192,
    timing_seconds=1.0,
)
# Compiling takes nearly all of a small run's time, so its networks also leave out their optional parts.
_GRID: dict[str, Any] = {"static": 0, "factor": 2, "patch": (8, 8), "cells": 24**2}
_U_NET = {"features": 8, "multipliers": (1,), "blocks": 1, "dropout": 0}
_TAPERED = {"features": 8, "coarse_blocks": 0, "fine_features": 4, "location_channels": 0, "experts": 1}
SMALL = Sizes(
    FULL.published.but(
        layout=_GRID,
        model={"features": 8, "critic_features": 4, "coarse_blocks": 1},
        loss={"members": 2},
        optimizer={"critic_updates": 1, "generator_rate": 1e-4},
    ),
    dataclasses.replace(FULL.tapered, batch_size=3).but(
        layout=_GRID,
        model=_TAPERED,
        loss={"members": 2, "rain_weight": 0, "spectral_weight": 0},
        optimizer={"warmup_steps": 0, "decay_steps": 0, "average_steps": 0, "weight_decay": 0, "clip_norm": 0},
    ),
    dataclasses.replace(FULL.emulator, batch_size=4).but(
        layout=_GRID | {"factor": 1, "cells": 64}, model=_U_NET, sampler={"steps": 3}, optimizer={"rate": 1e-3}
    ),
    FULL.windowed.but(layout=_GRID, model=_U_NET | {"location_channels": 0}, sampler={"steps": 2}),
    side=24,
    members=5,
    scored_members=(70,),
    matrix_side=256,
    timing_seconds=0.02,
    patience=5,  # A CPU may be shared with other work.
)


class Outcome(NamedTuple):
    figures: dict[str, Any]
    checks: Mapping[str, Any]  # Claims, and whether each holds.


Measure = Callable[[], Outcome]


@dataclasses.dataclass
class Bench:
    """What the stages share."""

    sizes: Sizes
    matrix_tflops: float = math.nan  # The device's own rate, from the first stage.
    trained: dict[str, Training] = dataclasses.field(default_factory=dict)  # By the name of their workload.

    @property
    def mesh(self) -> Mesh:
        return make_mesh(jax.local_devices()[:1])

    def seconds(self, work: Work, calls: int = 1) -> float:
        """Returns the median time of a call. With several `calls` in a row, the device need not wait for the host."""
        jax.block_until_ready(work())
        return median_seconds(lambda: [work() for _ in range(calls)], self.sizes.timing_seconds) / calls

    def speed(self, name: str, seconds: float, plain_seconds: float, gflop: float) -> dict[str, float]:
        """Returns the figures of some work beside plain layers. `gflop` is of the network at its published size."""
        figures = {"ms": 1e3 * seconds, "plain_ms": 1e3 * plain_seconds, "speed_up": plain_seconds / seconds}
        if self.sizes is FULL:
            tflops, peak = gflop / 1e3 / seconds, peak_tflops(jax.local_devices()[0].device_kind)
            figures |= {"tflops": tflops, "share_of_matrix_rate": tflops / self.matrix_tflops}
            figures |= {"share_of_peak": tflops / peak} if peak else {}
        return {f"{name}_{figure}": value for figure, value in figures.items()}


class Stage(NamedTuple):
    name: str
    prepare: Callable[[Bench], Measure]  # It compiles all that its result runs.
    deadline: float  # In seconds, for the measuring.
    needs: tuple[str, ...] = ()  # The earlier stages whose training it uses.


def run_stages(stages: Sequence[Stage], bench: Bench) -> Iterator[dict[str, Any]]:
    """Yields a row for each. The first runs by itself, so that a device that is out of order is known at once."""
    first, *others = (stage._replace(deadline=stage.deadline * bench.sizes.patience) for stage in stages)
    nothing_to_wait_for = Future[tuple[Measure, float]]()
    nothing_to_wait_for.set_result((lambda: first.prepare(bench)(), 0.0))
    yield _row(first, nothing_to_wait_for)
    start = time.perf_counter()
    compiling = [_start(lambda stage: (stage.prepare(bench), time.perf_counter() - start), one) for one in others]
    wait(compiling, COMPILING_SECONDS)
    for stage, own in zip(others, compiling, strict=True):
        is_quiet = all(future.done() for future in compiling)
        yield _row(stage, own) | ({} if is_quiet else {"warning": "A stage was compiling, so times may be too long."})


def together(*works: Callable[[], Any]) -> list[Any]:
    """Returns the results of works that run at once. XLA compiles without Python's lock."""
    return [future.result() for future in [_start(work) for work in works]]


def compiled(function: Callable[..., Any], *arguments: Any) -> Work:
    """Returns the call of `function` with these arguments on the device. It is compiled now."""
    on_device = jax.device_put(arguments)
    program = jax.jit(function).lower(*on_device).compile()
    return lambda: program(*on_device)


def relative_error(found: Any, expected: Any) -> float:
    """Returns the norm of the difference over that of `expected`. It is infinite unless both have the same gaps."""
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    if found.shape != expected.shape or (np.isnan(found) != np.isnan(expected)).any():
        return math.inf
    return float(np.sqrt(np.nansum((found - expected) ** 2) / np.nansum(expected**2)))


def _row(stage: Stage, compiling: Future[tuple[Measure, float]]) -> dict[str, Any]:
    start, figures = time.perf_counter(), dict[str, Any]()
    try:
        measure, compile_seconds = compiling.result(0)
        figures, checks = _start(measure).result(stage.deadline)
        figures |= {"compile_seconds": compile_seconds, "seconds": time.perf_counter() - start}
        failures = [f"Failed check: {claim}." for claim, holds in checks.items() if not holds]
    except TimeoutError:
        limit = f"run within {stage.deadline:g}" if compiling.done() else f"compile within {COMPILING_SECONDS}"
        failures = [f"It did not {limit} seconds. It goes on running, so the times of later stages may be too long."]
    except Exception as error:  # The other stages still have much to tell.
        traceback.print_exc()
        failures = [f"{type(error).__name__}: {error}"]
    verdict = {"stage": stage.name, "passed": not failures, "failures": failures}
    return verdict | {name: _for_json(value) for name, value in figures.items()}


def _for_json(value: Any) -> Any:
    if isinstance(value, float | np.floating):
        return float(f"{value:.4g}") if math.isfinite(value) else None
    return value


def _start[Result](work: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Runs it on a thread that the process does not wait for at its end, as it would for those of a pool."""
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
