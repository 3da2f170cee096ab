"""Scores of the forecast distribution at each point, blind to spatial structure."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from verification.inputs import as_ensemble_and_obs, safe_power, zero_gaps

# XLA sorts slowly on a CPU, so an unrolled sum over pairs wins until compiling it costs too much.
MOST_MEMBERS_UNROLLED = 64


def crps(ensemble: ArrayLike, obs: ArrayLike, *, axis: int = 0, fair: bool = False) -> jax.Array:
    """Continuous ranked probability score (Gneiting and Raftery 2007), in the units of `obs`. Lower is better.

    Args:
        ensemble: Members along `axis`; otherwise the shape of `obs`.
        obs: Observations, NaN where not observed.
        axis: The member axis.
        fair: Score the distribution that the members were drawn from, so that their number does not matter.

    Returns:
        A score at each point; NaN where `obs` or a member is NaN. For one member it is the absolute error.
    """
    ensemble, obs = as_ensemble_and_obs(ensemble, obs, axis)
    if fair and len(ensemble) < 2:
        raise ValueError("The fair CRPS needs at least two members; got one. Use fair=False.")
    return _crps(ensemble, obs, fair=fair)


def rmseem(ensemble: ArrayLike, obs: ArrayLike) -> jax.Array:
    """Root-mean-square error of the mean of `[M, ...]` members, over the valid points; NaN if there are none."""
    return _rmseem(*as_ensemble_and_obs(ensemble, obs))


@functools.partial(jax.jit, static_argnames="fair")
def _crps(ensemble: jax.Array, obs: jax.Array, *, fair: bool) -> jax.Array:
    size = len(ensemble)
    ensemble, obs, valid = zero_gaps(ensemble, obs)
    errors = ensemble - obs  # First, or large values would cancel in float32.
    pairs = size * (size - 1) if fair else size**2
    return jnp.where(valid, jnp.abs(errors).mean(axis=0) - _sum_of_distances(errors) / pairs, jnp.nan)


def _sum_of_distances(values: jax.Array) -> jax.Array:
    """The sum of `|values[m] - values[n]|` over m < n."""
    size = len(values)
    if size > MOST_MEMBERS_UNROLLED:
        weights = jnp.arange(1 - size, size, 2, dtype=values.dtype)
        return jnp.tensordot(weights, jnp.sort(values, axis=0), axes=1, precision="highest")
    members = list(values)
    total = jnp.zeros_like(values[0])
    for index, member in enumerate(members):
        total += sum(jax.lax.abs(jax.lax.sub(member, other)) for other in members[:index])
    return total


@jax.jit
def _rmseem(ensemble: jax.Array, obs: jax.Array) -> jax.Array:
    ensemble, obs, valid = zero_gaps(ensemble, obs)
    return safe_power(jnp.sum((ensemble - obs).mean(axis=0) ** 2) / valid.sum(), 0.5)
