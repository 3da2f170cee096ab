"""The networks at the paper's size, on one device and random inputs, through the code that the commands run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from benchmarks.timing import Work, matmul_gflops, median_seconds, peak_gib, seconds
from cgan_jax.sampler import Sampler
from cgan_jax.settings import LossSettings, ModelSettings, OptimizerSettings
from cgan_jax.train_step import Trainer
from diffusion_jax import sampler as diffusion_sampler
from diffusion_jax import settings as diffusion_settings
from diffusion_jax import train_step as diffusion_step
from downscaling.family import Batch, Layout
from downscaling.forecasting.members import MemberProgram, case_key
from downscaling.layers import conv3x3
from downscaling.layers.precision import compute_dtype
from downscaling.mesh import Feed, compile_initializer, compile_step, make_mesh

COLUMNS = ("seconds", "first_call_seconds", "peak_gib", "matmul_gflops", "efficiency")
PAPER = Layout(predictors=9, static=2, factor=10)
UKCP18 = Layout(predictors=1, static=0, factor=1, patch=(64, 64), cells=64 * 64)
NCSNPP_GFLOP, NCSNPP_BATCH = 84.25, 4
MEMBERS = 8  # Two calls that are as full as those of a large ensemble.
CONV_SHAPE = (2, 200, 200, 128)  # The generator's fine layers, on a training batch.
CONV_GFLOP = 3 * 2 * 9 * np.prod(CONV_SHAPE).item() * CONV_SHAPE[-1] / 1e9


@dataclasses.dataclass(frozen=True)
class Case:
    prepare: Callable[[], Work]
    gflop: float  # Of one unit as published, whatever is really computed.
    units: int = 1  # In one call of the work.


def measure(name: str) -> list[dict[str, Any]]:
    case = CASES[name]
    rate, work = matmul_gflops(), case.prepare()
    first_call = seconds(work)
    each = median_seconds(work) / case.units
    rate = max(rate, matmul_gflops())  # A slow moment must not flatter the efficiency.
    figures = each, first_call, peak_gib(), rate, case.gflop / each / rate
    return [dict(zip(COLUMNS, figures, strict=True))]


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


def _cgan() -> Trainer:
    mesh = make_mesh(jax.local_devices()[:1])
    return Trainer(PAPER, mesh, "bfloat16", ModelSettings(), LossSettings(), OptimizerSettings())


def _diffusion() -> diffusion_step.Trainer:
    sections = diffusion_settings.ModelSettings(), diffusion_settings.LossSettings()
    mesh = make_mesh(jax.local_devices()[:1])
    return diffusion_step.Trainer(UKCP18, mesh, "bfloat16", *sections, diffusion_settings.OptimizerSettings())


def _start(trainer: Any) -> Any:
    return compile_initializer(trainer.initialize, trainer.mesh)(jax.random.key(0))


def _cgan_members() -> Work:
    sampler = Sampler(PAPER, "bfloat16", ModelSettings())
    return _members(_cgan(), sampler, [_random(94, 94, 9)], _random(940, 940, 2), MEMBERS)


def _diffusion_fields(steps: int) -> Work:
    """Two members each of `NCSNPP_BATCH` days."""
    trainer = _diffusion()
    sampler = diffusion_sampler.Sampler(
        UKCP18, "bfloat16", trainer.model, diffusion_settings.SamplerSettings(steps=steps)
    )
    return _members(trainer, sampler, list(_random(NCSNPP_BATCH, 64, 64, 1)), _cell_numbers(), 2)


def _cell_numbers() -> np.ndarray:
    return np.arange(UKCP18.cells, dtype=np.float32).reshape(64, 64, 1)


def _members(trainer: Any, sampler: Any, predictors: list[np.ndarray], static: np.ndarray, members: int) -> Work:
    weights, program = trainer.weights(_start(trainer)), MemberProgram(sampler, jax.local_devices()[:1])
    cases = [(fields, case_key(number)) for number, fields in enumerate(predictors)]
    return lambda: list(program.blocks(weights, cases, static, members))


def _cgan_step() -> Work:
    return _step(_cgan(), Batch(*jax.device_put([_random(6, 2, n, n, c) for n, c in [(20, 9), (200, 2), (200, 1)]])))


def _diffusion_step() -> Work:
    fields = _random(1, NCSNPP_BATCH, 64, 64, 1)
    return _step(_diffusion(), Batch(*jax.device_put((fields, np.broadcast_to(_cell_numbers(), fields.shape), fields))))


def _step(trainer: Any, batches: Batch) -> Work:
    state, step = _start(trainer), compile_step(trainer.step, Feed(trainer.mesh, batches.target.shape[:2]))

    def work() -> dict[str, jax.Array]:
        nonlocal state
        state, metrics = step(state, batches)
        return metrics

    return work


def _convolution(convolve: Callable[[jax.Array, jax.Array], jax.Array]) -> Work:
    """The result and both gradients."""
    channels, dtype = CONV_SHAPE[-1], compute_dtype("bfloat16")
    x, kernel = (jax.device_put(a).astype(dtype) for a in (_random(*CONV_SHAPE), _random(3, 3, channels, channels)))
    gradients = jax.jit(jax.grad(lambda x, kernel: (convolve(x, kernel) ** 2).sum(), argnums=(0, 1)))
    return lambda: gradients(x, kernel)


def _flax_conv3x3(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return nn.Conv(kernel.shape[-1], (3, 3), padding="REFLECT", use_bias=False).bind({"params": {"kernel": kernel}})(x)


CASES = {
    "conv3x3": Case(functools.partial(_convolution, conv3x3), CONV_GFLOP),
    "conv3x3_flax": Case(functools.partial(_convolution, _flax_conv3x3), CONV_GFLOP),
    "cgan_member": Case(_cgan_members, 2918.5, MEMBERS),
    "cgan_step": Case(_cgan_step, 15_930),
    "ncsnpp_call": Case(functools.partial(_diffusion_fields, 5), NCSNPP_GFLOP, 2 * NCSNPP_BATCH * 5),
    "ncsnpp_step": Case(_diffusion_step, 3 * NCSNPP_GFLOP, NCSNPP_BATCH),
    "diffusion_field": Case(functools.partial(_diffusion_fields, 0), 1000 * NCSNPP_GFLOP, 2 * NCSNPP_BATCH),
}
NAMES = tuple(CASES)
