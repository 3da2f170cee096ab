"""The networks at the paper's size, on random inputs, through the code that the commands run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.timing import Work, compilations, matmul_gflops, median_seconds, peak_gib, random_fields, seconds
from cgan_jax.sampler import Sampler
from cgan_jax.settings import LossSettings, ModelSettings, OptimizerSettings
from cgan_jax.train_step import Trainer
from diffusion_jax import sampler as diffusion_sampler
from diffusion_jax import settings as diffusion_settings
from diffusion_jax import train_step as diffusion_step
from downscaling import cpu
from downscaling.family import Batch, Layout
from downscaling.forecasting.members import MemberProgram, case_key
from downscaling.mesh import Feed, compile_initializer, compile_step, make_mesh

COLUMNS = ("seconds", "compile_seconds", "first_call_seconds", "peak_gib", "matmul_gflops", "efficiency")
PAPER = Layout(predictors=9, static=2, factor=10)
UKCP18 = Layout(predictors=1, static=0, factor=1, patch=(64, 64), cells=64 * 64)
TAPERED = ModelSettings(features=64, generator="tapered", coarse_blocks=1)  # As in `configs/own_region.py`.
NCSNPP_GFLOP, NCSNPP_BATCH = 84.25, 4
MEMBERS = 8  # Two calls that are as full as those of a large ensemble.


@dataclasses.dataclass(frozen=True)
class Case:
    prepare: Callable[[], Work]
    gflop: float  # Of one unit as published, whatever is really computed.
    units: int = 1  # In one call of the work.


def measure(name: str) -> list[dict[str, Any]]:
    case = CASES[name]
    cpu.make_devices()
    rate = matmul_gflops()
    with compilations() as compiling:
        work = case.prepare()
        first_call = seconds(work)
    each = median_seconds(work) / case.units
    rate = max(rate, matmul_gflops())  # A slow moment must not flatter the efficiency.
    figures = each, sum(compiling), first_call, peak_gib(), rate, case.gflop / each / rate
    return [dict(zip(COLUMNS, figures, strict=True))]


def _mesh(batch_size: int) -> jax.sharding.Mesh:
    """A CPU's cores as a command would use them, or one accelerator. `choose_mesh` would need the data stack."""
    count = cpu.fewest_for(batch_size, jax.device_count()) if jax.default_backend() == "cpu" else 1
    return make_mesh(jax.local_devices()[:count])


def _cgan() -> Trainer:
    return Trainer(PAPER, _mesh(2), "bfloat16", ModelSettings(), LossSettings(), OptimizerSettings())


def _diffusion() -> diffusion_step.Trainer:
    sections = diffusion_settings.ModelSettings(), diffusion_settings.LossSettings()
    return diffusion_step.Trainer(
        UKCP18, _mesh(NCSNPP_BATCH), "bfloat16", *sections, diffusion_settings.OptimizerSettings()
    )


def _cgan_members() -> Work:
    sampler = Sampler(PAPER, "bfloat16", ModelSettings())
    return _members(_cgan(), sampler, [random_fields(94, 94, 9)], random_fields(940, 940, 2), MEMBERS)


def _tapered() -> Trainer:
    layout = dataclasses.replace(PAPER, cells=940 * 940)
    return Trainer(layout, _mesh(2), "bfloat16", TAPERED, LossSettings(), OptimizerSettings(critic_updates=0))


def _tapered_members() -> Work:
    trainer, static = _tapered(), np.dstack([random_fields(940, 940, 2), _cell_numbers(940)])
    return _members(trainer, Sampler(trainer.layout, "bfloat16", TAPERED), [random_fields(94, 94, 9)], static, MEMBERS)


def _diffusion_fields(steps: int) -> Work:
    """Two members each of `NCSNPP_BATCH` days."""
    trainer = _diffusion()
    sampler = diffusion_sampler.Sampler(
        UKCP18, "bfloat16", trainer.model, diffusion_settings.SamplerSettings(steps=steps)
    )
    return _members(trainer, sampler, list(random_fields(NCSNPP_BATCH, 64, 64, 1)), _cell_numbers(), 2)


def _cell_numbers(side: int = 64) -> np.ndarray:
    return np.arange(side**2, dtype=np.float32).reshape(side, side, 1)


def _members(trainer: Any, sampler: Any, predictors: list[np.ndarray], static: np.ndarray, members: int) -> Work:
    devices = jax.local_devices()[:1]
    initialize = compile_initializer(lambda key: trainer.weights(trainer.initialize(key)), make_mesh(devices))
    weights, program = initialize(jax.random.key(0)), MemberProgram(sampler, devices)
    cases = [(fields, case_key(number)) for number, fields in enumerate(predictors)]
    return lambda: list(program.blocks(weights, cases, static, members))


def _cgan_step() -> Work:
    return _step(_cgan(), Batch(*(random_fields(6, 2, n, n, c) for n, c in [(20, 9), (200, 2), (200, 1)])))


def _diffusion_step() -> Work:
    fields = random_fields(1, NCSNPP_BATCH, 64, 64, 1)
    return _step(_diffusion(), Batch(fields, jax.numpy.broadcast_to(_cell_numbers(), fields.shape), fields))


def _step(trainer: Any, batches: Batch) -> Work:
    feed, state = (
        Feed(trainer.mesh, batches.target.shape[:2]),
        compile_initializer(trainer.initialize, trainer.mesh)(jax.random.key(0)),
    )
    batches = feed.put(batches)
    step = compile_step(trainer.step, feed).lower(state, batches).compile()
    cpu.release_memory()

    def work() -> dict[str, jax.Array]:
        nonlocal state
        state, metrics = step(state, batches)
        return metrics

    return work


CASES = {
    "cgan_member": Case(_cgan_members, 2918.5, MEMBERS),
    "tapered_member": Case(_tapered_members, 2918.5, MEMBERS),
    "cgan_step": Case(_cgan_step, 15_930),
    "ncsnpp_call": Case(functools.partial(_diffusion_fields, 5), NCSNPP_GFLOP, 2 * NCSNPP_BATCH * 5),
    "ncsnpp_step": Case(_diffusion_step, 3 * NCSNPP_GFLOP, NCSNPP_BATCH),
    "diffusion_field": Case(functools.partial(_diffusion_fields, 0), 1000 * NCSNPP_GFLOP, 2 * NCSNPP_BATCH),
}
NAMES = tuple(CASES)
