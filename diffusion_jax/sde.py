"""The sub-variance-preserving (sub-VP) stochastic differential equation (SDE) of Song et al. (2021).

It is `dx = -beta x / 2 dt + g dw`, for t in (0, 1], and it gives `x = alpha y + sigma z` for data y and noise z.
Divided by alpha, that is `u = y + level z`, which is the form that all samplers share.
"""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

BETA_START, BETA_SLOPE = 0.1, 19.9
HIGHEST_LEVEL = 2 * math.sinh((BETA_START + BETA_SLOPE / 2) / 2)  # This is the level at t = 1.


def beta(time: ArrayLike) -> jax.Array:
    return BETA_START + BETA_SLOPE * jnp.asarray(time)


def alpha(time: ArrayLike) -> jax.Array:
    return jnp.exp(-_integral(time) / 2)


def sigma(time: ArrayLike) -> jax.Array:
    """Returns the standard deviation of the noise. In this SDE that is `1 - alpha^2`, with no square root."""
    return -jnp.expm1(-_integral(time))


def g_squared(time: ArrayLike) -> jax.Array:
    return -beta(time) * jnp.expm1(-2 * _integral(time))


def level_at(time: ArrayLike) -> jax.Array:
    return sigma(time) / alpha(time)


def time_at(level: ArrayLike) -> jax.Array:
    integral = 2 * jnp.arcsinh(jnp.asarray(level) / 2)
    return 2 * integral / (BETA_START + jnp.sqrt(BETA_START**2 + 2 * BETA_SLOPE * integral))


def _integral(time: ArrayLike) -> jax.Array:
    """Returns the integral of beta from 0 to `time`."""
    return jnp.multiply(time, BETA_START + BETA_SLOPE / 2 * time)
