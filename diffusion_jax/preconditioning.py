"""The scalings of the network that predicts the noise z in `u = y + level z`, and the noise levels of training."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from diffusion_jax import sde
from diffusion_jax.settings import LossSettings, ModelSettings
from downscaling.family import Layout

Network = Callable[[jax.Array, jax.Array], jax.Array]  # It takes a field `[B, H, W]` and a time `[B]`.
EARLIEST_TIME = 1e-5


@dataclasses.dataclass(frozen=True)
class SubVP:
    """The paper's preconditioning, in which the network takes the state of the SDE and returns the noise."""

    is_reliable_at_start = (
        False  # At the highest level, an error in the noise is 152 times as large in the denoised field.
    )

    def predict_noise(self, network: Network, noisy: jax.Array, level: jax.Array) -> jax.Array:
        time = sde.time_at(level)
        return network(sde.alpha(time)[:, None, None] * noisy, 999 * time)

    def draw_levels(self, key: jax.Array, count: int, loss: LossSettings) -> tuple[jax.Array, jax.Array]:
        """Returns noise levels to train on, and the weight of the squared error at each."""
        return sde.level_at(jax.random.uniform(key, (count,), minval=EARLIEST_TIME)), jnp.ones(count)


@dataclasses.dataclass(frozen=True)
class EDM:
    """The preconditioning of Karras et al. (2022), on centred data. The network's input and target have unit variance.

    The high noise levels decide how wet the day is. There the paper's network must copy its input to one part in 150.
    This one need not, and so it learns much faster.
    """

    mean: float
    std: float
    is_reliable_at_start = True

    def predict_noise(self, network: Network, noisy: jax.Array, level: jax.Array) -> jax.Array:
        total = jnp.hypot(level, self.std)[:, None, None]
        scaled = (noisy - self.mean) / total
        time = 2 * jnp.log(jnp.clip(level / self.std, 1e-2, 1e2))  # Levels beyond these limits hardly differ.
        return (level[:, None, None] * scaled - self.std * network(scaled, time)) / total

    def draw_levels(self, key: jax.Array, count: int, loss: LossSettings) -> tuple[jax.Array, jax.Array]:
        relative = jnp.exp(loss.noise_mean + loss.noise_std * jax.random.truncated_normal(key, -4, 4, (count,)))
        return self.std * relative, 1 + relative**2


def preconditioning(model: ModelSettings, layout: Layout) -> SubVP | EDM:
    return EDM(layout.target_mean, layout.target_std) if model.preconditioning == "edm" else SubVP()
