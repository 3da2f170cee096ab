"""Compiles each shipped config's step and sampler for an A100 and an H100, with no GPU, and counts their work."""

import dataclasses
import functools
import importlib.util
import math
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
from cgan_jax.family import CGAN
from diffusion_jax.family import DIFFUSION
from downscaling.forecasting.members import MemberProgram
from downscaling.runtime import costs
from downscaling.runtime.sharding import Feed, make_mesh, replicated
from verification.platforms import planning_for

COLUMNS = ("card", "devices", "launches", "gb_moved", "tflop", "gib", "collectives")
PRECISION, SCORECARD = "bfloat16", "gpu_scorecard"
CONFIGS = {  # The other models of Cooper et al. differ from the first in their data alone.
    "all_regions": "all_regions.py",
    "own_region": "own_region.py",
    "own_region_radar": "own_region.py:radar",
    "own_region_gpu": "own_region.py:gpu",
    "own_diffusion": "own_region_diffusion.py",
    "own_diffusion_gpu": "own_region_diffusion.py:gpu",
    "ukcp18": "ukcp18.py",
    "ukcp18_no_map": "ukcp18_no_map.py",
    "ukcp18_published": "ukcp18_published.py",
}
_ALL = (f"{stem}_{kind}" for stem in CONFIGS for kind in ("step", "member"))
NAMES = (SCORECARD, *(name for name in _ALL if name != "ukcp18_published_step"))  # That is the step of ukcp18.

Traced = tuple[jax.stages.Traced, int]  # The number is that of the members drawn at once, or else 1.


def measure(name: str) -> list[dict[str, Any]]:
    """Returns a row for each card and number of devices. The figures are for one device, and for one step or member."""
    if not importlib.util.find_spec("jax_plugins"):
        print(f"{name} needs JAX's plugin for CUDA. Install the extra cuda13, which needs no GPU.", file=sys.stderr)
        return []
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    with planning_for("cuda"):
        if name == SCORECARD:
            return list(_rows(_scorecard, (1,)))
        stem, _, kind = name.rpartition("_")
        workload, side = _read(CONFIGS[stem])
        if kind == "member":  # Each device draws members by itself.
            return list(_rows(functools.partial(_member, workload, side), (1,)))
        return list(_rows(functools.partial(_step, workload), (1, 4, 8) if stem == "all_regions" else (1, 8)))


def _rows(trace: Callable[[jax.sharding.Mesh], Traced], counts: tuple[int, ...]) -> Iterator[dict[str, Any]]:
    for name, card in CARDS.items():
        for count in counts:
            traced, members = trace(make_mesh(card.devices(count)))
            program = traced.lower().compile()
            work, size = count_work(program.as_text() or ""), costs.compiled_bytes(program)
            flops = costs.flops(costs.without_dead_code(traced.jaxpr), "cuda")
            each = work["launches"] // members, work["bytes"] / 1e9 / members, flops / 1e12 / members
            yield dict(zip(COLUMNS, (name, count, *each, size / 2**30, work["collectives"]), strict=True))


def _step(workload: Workload, mesh: jax.sharding.Mesh) -> Traced:
    trainer = workload.trainer(mesh, PRECISION)
    feed, state = (
        Feed(mesh, (trainer.batches_per_step, workload.batch_size)),
        jax.eval_shape(trainer.initialize, jax.random.key(0)),
    )
    return workload.trace_step(trainer, feed, state), 1


def _member(workload: Workload, side: int, mesh: jax.sharding.Mesh) -> Traced:
    weights, (predictors, static, _, cells) = workload.weight_shapes(mesh), workload.fields((), side)
    placed = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=replicated(mesh)), weights)
    return MemberProgram(workload.sampler(PRECISION)).trace(
        placed, predictors, static, None if cells is None else cells[..., 0]
    )


def _scorecard(mesh: jax.sharding.Mesh) -> Traced:
    shapes = (jax.ShapeDtypeStruct((*n, SIDE, SIDE), np.float32, sharding=replicated(mesh)) for n in ([50], []))
    return jax.jit(functools.partial(verification.scorecard, **OPTIONS["scorecard"])).trace(*shapes), 1


def _read(config_file: str) -> tuple[Workload, int]:
    """Returns a config's workload on its paper's data, and the side of that grid."""
    from downscaling.config import read_config  # The other benchmarks run without ml-collections.

    is_climate = config_file.startswith("ukcp18")
    family = DIFFUSION if is_climate or "diffusion" in config_file else CGAN
    config, layout = (
        read_config(f"configs/{config_file}", family),
        workloads.UKCP18 if is_climate else workloads.PAPER,
    )
    layout = dataclasses.replace(layout, patch=(config.settings.data.patch,) * 2)
    return Workload(family, layout, config.settings.train.batch_size, config.sections), math.isqrt(layout.cells)
