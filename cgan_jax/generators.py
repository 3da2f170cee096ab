"""One interface to the two generators, with which training initialises them and draws their members."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from cgan_jax.blocks import HIDDEN, OUTPUT
from cgan_jax.networks import Generator
from cgan_jax.settings import ModelSettings
from cgan_jax.tapered import TaperedGenerator
from downscaling.family import Batch, Layout
from downscaling.runtime.sharding import in_cpu_chunks, note_idle_devices, spread
from verification.platforms import on_cpu

CPU_KEPT_SIZE = 2**26  # If a layer of all members has more values, a CPU stores only half of the layers.


@dataclasses.dataclass(frozen=True)
class _Setup:
    layout: Layout
    model: ModelSettings
    dtype: DTypeLike
    mesh: Mesh
    microbatches: int


class Published(_Setup):
    @property
    def network(self) -> Generator:
        return Generator.of(self.layout, self.model, self.dtype)

    def initialize(self, key: jax.Array, predictors: jax.Array, static: jax.Array) -> Any:
        return self.network.init(key, predictors, static, jnp.zeros((*predictors.shape[:3], self.model.noise_channels)))

    def note_idle_devices(self, examples: int, count: int) -> None:
        note_idle_devices("The generator's update", examples * count, self.mesh)

    def members(self, params: Any, batch: Batch, key: jax.Array, count: int) -> jax.Array:
        """Returns `[count, B, H, W, 1]`.

        Each pair of example and member is a row, so a batch of 2 fills many devices.
        """
        predictors, static = (jnp.repeat(a, count, axis=0) for a in (batch.predictors, batch.static))
        noise = jax.random.normal(key, (*predictors.shape[:3], self.model.noise_channels))
        row_size = math.prod(static.shape[1:3]) * self.model.features
        is_too_large = on_cpu() and len(static) * row_size > CPU_KEPT_SIZE
        generate = jax.checkpoint(
            lambda params, inputs: self.network.apply(params, *inputs),
            policy=jax.checkpoint_policies.save_only_these_names(HIDDEN, *([] if is_too_large else [OUTPUT])),
        )
        rows = predictors, static, noise
        members = spread(in_cpu_chunks(generate, row_size), self.mesh, self.microbatches, count)(params, rows)
        return members.reshape(-1, count, *batch.target.shape[1:]).swapaxes(0, 1)


class Tapered(_Setup):
    @property
    def network(self) -> TaperedGenerator:
        return TaperedGenerator(self.layout, self.model, self.dtype)

    def initialize(self, key: jax.Array, predictors: jax.Array, static: jax.Array) -> Any:
        cells = jnp.zeros((*static.shape[:3], 1), int)
        return self.network.init(key, predictors, static, jnp.zeros(1, int), key.reshape(1, 1), cells)

    def note_idle_devices(self, examples: int, count: int) -> None:
        note_idle_devices("The generator's update", examples, self.mesh)

    def members(self, params: Any, batch: Batch, key: jax.Array, count: int) -> jax.Array:
        """Returns `[count, B, H, W, 1]`. Each example is one row, since its members share much of their work."""

        def generate(params: Any, rows: tuple[jax.Array, ...]) -> Any:
            keys = jax.random.wrap_key_data(rows[2])
            return self.network.apply(params, *rows[:2], self.network.choose_experts(keys[:, 0]), keys[:, 1:], rows[3])

        keys = jax.random.key_data(jax.random.split(key, (len(batch.target), 1 + count)))
        return spread(generate, self.mesh, self.microbatches)(params, (*batch[:2], keys, batch.cells)).swapaxes(0, 1)
