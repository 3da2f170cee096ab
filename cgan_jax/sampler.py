"""Members from a trained generator, on a grid of any size."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from cgan_jax.blocks import Branches
from cgan_jax.networks import Generator, halos
from cgan_jax.settings import ModelSettings
from downscaling.family import Layout
from downscaling.layers import in_tiles
from downscaling.layers.precision import compute_dtype, matmul_precision


@dataclasses.dataclass(frozen=True)
class Sampler:
    """The cGAN as a `downscaling.family.Sampler`."""

    layout: Layout
    precision: str
    model: ModelSettings
    tile: int = 512  # In fine cells. It bounds the memory, and does not change the result.

    @property
    def generator(self) -> Generator:
        return Generator(self.layout, self.model.features, self.model.noise_channels, compute_dtype(self.precision))

    def condition(self, weights: Any, predictors: jax.Array, static: jax.Array) -> tuple[Any, jax.Array]:
        def joined(fields: Any) -> jax.Array:
            return jnp.concatenate(self.generator.bind(weights).condition(*fields), axis=-1)

        with matmul_precision(self.precision):
            both = in_tiles(joined, (predictors, static), halo=1, tile=self._coarse_tile)
        return Branches(*jnp.split(both, 2, axis=-1)), static

    @property
    def _coarse_tile(self) -> int:
        """Not so small that it is mostly halo."""
        return max(1, self.tile // min(self.layout.factor, 4))

    def draw(self, weights: Any, condition: tuple[Branches, jax.Array], keys: jax.Array) -> jax.Array:
        def stage(method: str, fields: Any, halo: int, tile: int) -> jax.Array:
            return in_tiles(lambda a: self.generator.apply(weights, *a, method=method), fields, halo=halo, tile=tile)

        branches, static = condition
        # For the whole grid: noise drawn for a tile would not be a crop of this.
        noise = jax.vmap(lambda key: jax.random.normal(key, (*branches.skip.shape[1:3], self.model.noise_channels)))(
            keys
        )
        coarse_halo, fine_halo = halos(self.layout.factor)
        with matmul_precision(self.precision):
            # Tiled apart, the costly fine stage needs a halo of 2 coarse cells at a factor of 10, in place of 8.
            features = stage("add_noise", (branches, noise), coarse_halo, self._coarse_tile)
            return stage("refine", (features, static), fine_halo, max(1, self.tile // self.layout.factor))[..., 0]
