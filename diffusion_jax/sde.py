"""The sub-VP SDE of Song et al. (2021), `dx = -beta x / 2 dt + g dw`, for t in (0, 1].

It gives `x = alpha y + sigma z`. Divided by alpha, that is `u = y + level z`: the form that all samplers share.
"""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

BETA_START, BETA_SLOPE = 0.1, 19.9
HIGHEST_LEVEL = 2 * math.sinh((BETA_START + BETA_SLOPE / 2) / 2)  # At t = 1.


def beta(time: ArrayLike) -> jax.Array:
    return BETA_START + BETA_SLOPE * jnp.asarray(time)


def alpha(time: ArrayLike) -> jax.Array:
    return jnp.exp(-_integral(time) / 2)


def sigma(time: ArrayLike) -> jax.Array:
    """`1 - alpha^2`: the standard deviation, with no root."""
    return -jnp.expm1(-_integral(time))


def g_squared(time: ArrayLike) -> jax.Array:
    return -beta(time) * jnp.expm1(-2 * _integral(time))


def level_at(time: ArrayLike) -> jax.Array:
    return sigma(time) / alpha(time)


def time_at(level: ArrayLike) -> jax.Array:
    integral = 2 * jnp.arcsinh(jnp.asarray(level) / 2)
    return 2 * integral / (BETA_START + jnp.sqrt(BETA_START**2 + 2 * BETA_SLOPE * integral))


def _integral(time: ArrayLike) -> jax.Array:
    """Of beta."""
    return jnp.multiply(time, BETA_START + BETA_SLOPE / 2 * time)
