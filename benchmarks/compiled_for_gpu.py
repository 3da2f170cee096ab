"""Compiles each shipped config's step and sampler for an A100 and an H100, with no GPU, and counts their work."""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import verification
from benchmarks import workloads
from benchmarks.cards import CARDS
from benchmarks.hlo import count_work
from benchmarks.scores import OPTIONS
from benchmarks.workloads import SIDE, Workload
from downscaling import costs
from downscaling.forecasting.members import MemberProgram
from downscaling.mesh import Feed, make_mesh, replicated, trace_step
from verification.platforms import planning_for

COLUMNS = ("card", "devices", "launches", "gb_moved", "tflop", "gib", "collectives")
PRECISION = "bfloat16"

Traced = tuple[jax.stages.Traced, int]  # With the number of members that it draws at once, or else 1.


def measure(name: str) -> list[dict[str, Any]]:
    """A row for each card and number of devices. The figures are of one device, and of one step or member."""
    if not importlib.util.find_spec("jax_plugins"):
        print(f"{name} needs JAX's plugin for CUDA. Install the extra cuda13, which needs no GPU.", file=sys.stderr)
        return []
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    with planning_for("cuda"):
        return list(_rows(*PROGRAMS[name]))


def _rows(trace: Callable[[jax.sharding.Mesh], Traced], counts: tuple[int, ...]) -> Iterator[dict[str, Any]]:
    for name, card in CARDS.items():
        for count in counts:
            traced, members = trace(make_mesh(card.devices(count)))
            program = traced.lower().compile()
            work, memory = count_work(program.as_text() or ""), program.memory_analysis()
            flops = costs.flops(costs.live_part(traced.jaxpr), "cuda")
            size = memory.argument_size_in_bytes + memory.temp_size_in_bytes  # type: ignore[union-attr]
            each = work["launches"] // members, work["bytes"] / 1e9 / members, flops / 1e12 / members
            yield dict(zip(COLUMNS, (name, count, *each, size / 2**30, work["collectives"]), strict=True))


def _step(workload: Workload, mesh: jax.sharding.Mesh) -> Traced:
    trainer = workload.trainer(mesh, PRECISION)
    feed, state = (
        Feed(mesh, (trainer.batches_per_step, workload.batch_size)),
        jax.eval_shape(trainer.initialize, jax.random.key(0)),
    )
    return trace_step(trainer.step, feed, state, workload.shapes), 1


def _member(workload: Workload, side: int, mesh: jax.sharding.Mesh) -> Traced:
    trainer, (predictors, static, _) = workload.trainer(mesh, PRECISION), workload.fields((), side)
    weights = jax.eval_shape(lambda key: trainer.weights(trainer.initialize(key)), jax.random.key(0))
    placed = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=replicated(mesh)), weights)
    return MemberProgram(workload.sampler(PRECISION)).trace(placed, predictors, static)


def _scorecard(mesh: jax.sharding.Mesh) -> Traced:
    shapes = (jax.ShapeDtypeStruct((*n, SIDE, SIDE), np.float32, sharding=replicated(mesh)) for n in ([50], []))
    return jax.jit(functools.partial(verification.scorecard, **OPTIONS["scorecard"])).trace(*shapes), 1


PROGRAMS: dict[str, tuple[Callable[[jax.sharding.Mesh], Traced], tuple[int, ...]]] = {
    "gpu_scorecard": (_scorecard, (1,))
}
for _name, (_workload, _side) in workloads.SHIPPED.items():
    PROGRAMS[f"{_name}_step"] = (
        functools.partial(_step, _workload),
        (1, 4, 8) if _workload is workloads.PUBLISHED else (1, 8),
    )
    PROGRAMS[f"{_name}_member"] = functools.partial(_member, _workload, _side), (1,)
NAMES = tuple(PROGRAMS)
