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
from cgan_jax.train_step import State, Trainer
from downscaling.family import Batch, Layout
from downscaling.forecasting.members import MemberProgram, case_key
from downscaling.layers import conv3x3
from downscaling.layers.precision import compute_dtype
from downscaling.mesh import compile_initializer, compile_step, make_mesh

COLUMNS = ("seconds", "first_call_seconds", "peak_gib", "matmul_gflops", "efficiency")
PAPER = Layout(predictors=9, static=2, factor=10)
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


def _start() -> tuple[Trainer, State]:
    mesh = make_mesh(jax.local_devices()[:1])
    trainer = Trainer(PAPER, mesh, "bfloat16", ModelSettings(), LossSettings(), OptimizerSettings())
    return trainer, compile_initializer(trainer.initialize, mesh)(jax.random.key(0))


def _member() -> Work:
    trainer, state = _start()
    sampler = Sampler(PAPER, "bfloat16", ModelSettings())
    weights = trainer.weights(state)
    program = MemberProgram(sampler, jax.local_devices()[:1])
    cases, static = [(_random(94, 94, 9), case_key(0))], _random(940, 940, 2)
    return lambda: list(program.blocks(weights, cases, static, MEMBERS))


def _step() -> Work:
    trainer, state = _start()
    step = compile_step(trainer.step, trainer.mesh, batch_size=2)
    batches = Batch(*jax.device_put((_random(6, 2, 20, 20, 9), _random(6, 2, 200, 200, 2), _random(6, 2, 200, 200, 1))))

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
    "cgan_member": Case(_member, 2918.5, MEMBERS),
    "cgan_step": Case(_step, 15_930),
}
NAMES = tuple(CASES)
