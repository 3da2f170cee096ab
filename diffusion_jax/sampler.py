"""Draws members from a trained network, on a grid of any size."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from diffusion_jax import solvers
from diffusion_jax.network import NCSNpp
from diffusion_jax.preconditioning import Network, preconditioning
from diffusion_jax.settings import USUAL_STEPS, ModelSettings, SamplerSettings
from downscaling.family import Layout
from downscaling.layers import in_windows
from downscaling.layers.precision import compute_dtype, matmul_precision


@dataclasses.dataclass(frozen=True)
class Sampler:
    """The diffusion model as a `downscaling.family.Sampler`."""

    layout: Layout
    precision: str
    model: ModelSettings
    sampler: SamplerSettings

    def condition(
        self, weights: Any, predictors: jax.Array, static: jax.Array, *cells: jax.Array
    ) -> tuple[jax.Array, ...]:
        return predictors, static, *cells

    def draw(self, weights: Any, condition: tuple[jax.Array, ...], keys: jax.Array) -> jax.Array:
        predictors, static, cells = condition
        is_modelled, mean = cells[..., 0] >= 0, self.layout.target_mean
        network, scaling = self._network(weights, predictors, static, cells), preconditioning(self.model, self.layout)

        def predict_noise(noisy: jax.Array, level: jax.Array) -> jax.Array:
            # The network did not learn the cells that were never observed. They are hidden, as in training.
            noise = scaling.predict_noise(lambda x, time: network(jnp.where(is_modelled, x, 0), time), noisy, level)
            return jnp.where(is_modelled, noise, (noisy - mean) / level[:, None, None])

        def normal(number: jax.Array | int) -> jax.Array:
            return jax.vmap(lambda key: jax.random.normal(jax.random.fold_in(key, number), static.shape[1:3]))(keys)

        method = self.sampler.method
        with matmul_precision(self.precision):
            problem = solvers.Problem(predict_noise, normal, mean, scaling.is_reliable_at_start, self.layout.target_std)
            return solvers.METHODS[method](problem, self.sampler.steps or USUAL_STEPS[method])[..., None]

    def _network(self, weights: Any, predictors: jax.Array, static: jax.Array, cells: jax.Array) -> Network:
        """Returns the network for a grid, in windows if the grid is larger than a training patch.

        The normalisation and the attention span the whole input, so a larger input would change their statistics.
        """
        network, patch = NCSNpp(self.layout, self.model, compute_dtype(self.precision)), self.layout.patch

        def for_area(*inputs: jax.Array) -> Network:
            condition = network.apply(weights, *inputs, method="condition")
            return lambda x, time: network.apply(weights, x, time, condition)  # type: ignore[return-value]

        if static.shape[1] <= patch[0] and static.shape[2] <= patch[1]:
            return for_area(predictors, static, cells)

        def blend(x: jax.Array, time: jax.Array) -> jax.Array:
            window = patch[0] // self.layout.factor, patch[1] // self.layout.factor
            fields = x[..., None], predictors, static, cells
            return in_windows(lambda f: for_area(*f[1:])(f[0][..., 0], time)[..., None], fields, window=window)[..., 0]

        return blend
