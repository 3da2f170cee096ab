"""How the network is scaled to predict the noise z in `u = y + level z`, and which levels it learns from."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from diffusion_jax import sde
from diffusion_jax.settings import LossSettings, ModelSettings
from downscaling.family import Layout

Network = Callable[[jax.Array, jax.Array], jax.Array]  # Of a field `[B, H, W]` and a time `[B]`.
EARLIEST_TIME = 1e-5


@dataclasses.dataclass(frozen=True)
class SubVP:
    """The paper's: the network sees the state of the SDE, and gives the noise."""

    is_sure_at_start = False  # An error in the noise is 152 times as large in the denoised field there.

    def predict_noise(self, network: Network, noisy: jax.Array, level: jax.Array) -> jax.Array:
        time = sde.time_at(level)
        return network(sde.alpha(time)[:, None, None] * noisy, 999 * time)

    def draw_levels(self, key: jax.Array, count: int, loss: LossSettings) -> tuple[jax.Array, jax.Array]:
        """Levels to train on, and the weight of the squared error at each."""
        return sde.level_at(jax.random.uniform(key, (count,), minval=EARLIEST_TIME)), jnp.ones(count)


@dataclasses.dataclass(frozen=True)
class EDM:
    """That of Karras et al. (2022), on centred data: the network's input and its target have unit variance.

    At high levels, where it is settled how wet the day is, the paper's network must copy its input to a part in 150.
    This one need not, and so learns far sooner.
    """

    mean: float
    std: float
    is_sure_at_start = True

    def predict_noise(self, network: Network, noisy: jax.Array, level: jax.Array) -> jax.Array:
        total = jnp.hypot(level, self.std)[:, None, None]
        scaled = (noisy - self.mean) / total
        time = 2 * jnp.log(jnp.clip(level / self.std, 1e-2, 1e2))  # Beyond these there is little left to tell apart.
        return (level[:, None, None] * scaled - self.std * network(scaled, time)) / total

    def draw_levels(self, key: jax.Array, count: int, loss: LossSettings) -> tuple[jax.Array, jax.Array]:
        relative = jnp.exp(loss.noise_mean + loss.noise_std * jax.random.truncated_normal(key, -4, 4, (count,)))
        return self.std * relative, 1 + relative**2


def preconditioning(model: ModelSettings, layout: Layout) -> SubVP | EDM:
    return EDM(layout.target_mean, layout.target_std) if model.preconditioning == "edm" else SubVP()
