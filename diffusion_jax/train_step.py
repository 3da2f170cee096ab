"""One step of denoising score matching."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from diffusion_jax.network import NCSNpp
from diffusion_jax.preconditioning import preconditioning
from diffusion_jax.settings import LossSettings, ModelSettings, OptimizerSettings
from downscaling.family import Batch, Layout
from downscaling.layers.filters import in_usual_order
from downscaling.layers.precision import compute_dtype, matmul_precision
from downscaling.runtime.sharding import note_idle_devices, spread
from downscaling.training.updates import State


@dataclasses.dataclass(frozen=True)
class Trainer:
    """The diffusion model as a `downscaling.family.Trainer`."""

    layout: Layout
    mesh: Mesh
    precision: str
    model: ModelSettings
    loss: LossSettings
    optimizer: OptimizerSettings
    microbatches: int = 1
    batches_per_step = 1

    @property
    def network(self) -> NCSNpp:
        return NCSNpp(self.layout, self.model, compute_dtype(self.precision))

    def initialize(self, key: jax.Array) -> State:
        network_key, key = jax.random.split(key)
        fine = (1, self.layout.factor, self.layout.factor)
        inputs = (
            jnp.zeros((1, 1, 1, self.layout.predictors)),
            jnp.zeros((*fine, self.layout.static)),
            jnp.zeros((*fine, 1), int),
        )
        params = self.network.init(
            network_key, method=lambda network: network(jnp.zeros(fine), jnp.zeros(1), network.condition(*inputs))
        )
        return State(jnp.zeros((), jnp.int32), key, params, self._adam.init(params), params)

    def weights(self, state: State) -> Any:
        return state.average

    def with_weights(self, state: State, weights: Any) -> State:
        return state._replace(params=weights, average=weights)

    def step(self, state: State, batches: Batch) -> tuple[State, dict[str, jax.Array]]:
        """Takes one step, and returns the new state and the metrics. The caller jits and shards this."""
        batch, key = jax.tree.map(lambda a: a[0], batches), jax.random.fold_in(state.key, state.step)
        with matmul_precision(self.precision):
            loss, gradients = jax.value_and_grad(self.mean_loss)(state.params, batch, key)
        gradients = jax.tree.map(in_usual_order, gradients)
        direction, optimizer = self._adam.update(gradients, state.optimizer)
        warmup = self.optimizer.warmup_steps
        learning_rate = self.optimizer.rate * (jnp.minimum(state.step / warmup, 1) if warmup else 1)
        if self.optimizer.decay_steps:
            learning_rate *= jax.lax.rsqrt(1 + state.step / self.optimizer.decay_steps)
        params, step = optax.tree.add_scale(state.params, -learning_rate, direction), state.step + 1
        # Early in training the average covers the last tenth of the steps, so that it forgets the random start.
        decay = jnp.minimum(self.optimizer.average_decay, (1 + step) / (10 + step))
        average = optax.incremental_update(params, state.average, 1 - decay)
        metrics = {"loss": loss, "gradient_norm": optax.tree.norm(gradients)}
        return State(step, state.key, params, optimizer, average), metrics

    def mean_loss(self, params: Any, batch: Batch, key: jax.Array) -> jax.Array:
        """Returns the weighted squared error of the predicted noise, over the observed cells."""
        level_key, key = jax.random.split(key)
        count = len(batch.target)
        note_idle_devices("The network", count, self.mesh)
        levels, weights = preconditioning(self.model, self.layout).draw_levels(level_key, count, self.loss)
        keys = jax.random.key_data(jax.random.split(key, count))
        errors = spread(self._squared_errors, self.mesh, self.microbatches)(params, (batch, levels, keys))
        return jnp.sum(weights * errors) / jnp.maximum(jnp.sum(~jnp.isnan(batch.target)), 1)

    def _squared_errors(self, params: Any, rows: tuple[Batch, jax.Array, jax.Array]) -> jax.Array:
        """Returns the sum of the squared errors of each example."""
        (predictors, static, target, cells), levels, keys = rows
        noise_keys, dropout_keys = jax.vmap(jax.random.split, out_axes=1)(jax.random.wrap_key_data(keys))
        is_observed = ~jnp.isnan(target[..., 0])
        noise = jax.vmap(lambda key: jax.random.normal(key, is_observed.shape[1:]))(noise_keys)
        noisy = jnp.where(is_observed, target[..., 0], 0) + levels[:, None, None] * noise
        condition = self.network.apply(params, predictors, static, cells, method="condition")

        def network(x: jax.Array, time: jax.Array) -> Any:
            # Gaps are hidden. Any fill value would look like observed rain, and would bias the cells around it.
            return self.network.apply(params, jnp.where(is_observed, x, 0), time, condition, dropout_keys)

        predicted = preconditioning(self.model, self.layout).predict_noise(network, noisy, levels)
        return jnp.sum(jnp.where(is_observed, predicted - noise, 0) ** 2, axis=(1, 2))

    @property
    def _adam(self) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(self.optimizer.clip_norm), optax.scale_by_adam())
