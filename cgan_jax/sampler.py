"""Draws members from a trained generator, on a grid of any size."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from cgan_jax.blocks import Branches
from cgan_jax.networks import Generator, halos
from cgan_jax.settings import ModelSettings
from cgan_jax.tapered import StaticFeatures, TaperedGenerator
from downscaling.family import Layout
from downscaling.layers import in_tiles
from downscaling.layers.precision import compute_dtype, matmul_precision
from verification.platforms import on_cpu

CPU_TILE, ACCELERATOR_TILE = 512, 1280
# This returns the generator's method of a given name, as a function of a tuple.
Stages = Callable[[str], Callable[[Any], Any]]


@dataclasses.dataclass(frozen=True)
class Sampler:
    """The cGAN as a `downscaling.family.Sampler`. Noise is drawn for the whole grid, so that tiles change nothing."""

    layout: Layout
    precision: str
    model: ModelSettings
    tile: int = 0  # This side of a tile, in fine cells, limits the memory. If 0, it suits the device.

    @property
    def generator(self) -> Any:
        dtype = compute_dtype(self.precision)
        return (TaperedGenerator if self.model.is_tapered else Generator.of)(self.layout, self.model, dtype)

    @property
    def _tile(self) -> int:
        return self.tile or (CPU_TILE if on_cpu() else ACCELERATOR_TILE)

    def condition(self, weights: Any, predictors: jax.Array, static: jax.Array, *cells: jax.Array) -> tuple[Any, Any]:
        if self.model.is_tapered:
            return predictors, self.generator.apply(weights, static, *cells, method="static_features")
        with matmul_precision(self.precision):
            return self._in_coarse_tiles(
                lambda a: self.generator.apply(weights, *a, method="condition"), (predictors, static), 1
            ), static

    def draw(self, weights: Any, condition: tuple[Any, Any], keys: jax.Array) -> jax.Array:
        def stage(method: str) -> Callable[[Any], Any]:
            return lambda fields: self.generator.apply(weights, *fields, method=method)

        with matmul_precision(self.precision):
            return (self._tapered if self.model.is_tapered else self._published)(stage, *condition, keys)

    def _published(self, stage: Stages, branches: Branches, static: jax.Array, keys: jax.Array) -> jax.Array:
        shape = (*branches.skip.shape[1:3], self.model.noise_channels)
        noise = jax.vmap(lambda key: jax.random.normal(key, shape))(keys)
        # With its own tiles, the costly fine stage needs a halo of 2 coarse cells at a factor of 10, not 8.
        coarse_halo, fine_halo = halos(self.layout.factor, self.model.coarse_blocks)
        features = self._in_coarse_tiles(stage("add_noise"), (branches, noise), coarse_halo)
        return in_tiles(
            stage("refine"), (features, static), halo=fine_halo, tile=max(1, self._tile // self.layout.factor)
        )

    def _tapered(self, stage: Stages, predictors: jax.Array, static: StaticFeatures, keys: jax.Array) -> jax.Array:
        expert_keys, noise_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        experts, noise = (
            self.generator.choose_experts(expert_keys),
            self.generator.noise(noise_keys, predictors.shape[1:3]),
        )

        def coarse_stage(fields: Any) -> jax.Array:
            return stage("add_noise")((stage("encode")((*fields[:2], experts)), fields[2]))

        features = self._in_coarse_tiles(
            coarse_stage, (predictors, static.coarse, noise.coarse), 2 + self.model.coarse_blocks
        )
        # This stage does so little work in each cell that the size of a CPU's cache sets its speed.
        tile = max(1, self._tile // (3 if on_cpu() else 1) // self.layout.factor)
        return in_tiles(stage("refine"), (features, static.fine, noise.fine), halo=1, tile=tile)

    def _in_coarse_tiles(self, network: Callable[[Any], Any], fields: Any, halo: int) -> Any:
        tile = max(1, self._tile // min(self.layout.factor, 4))  # A smaller tile would be mostly halo.
        return in_tiles(network, fields, halo=halo, tile=tile)
