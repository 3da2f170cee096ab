"""Means, and the errors and spread of an ensemble's mean.

All take `weights`, such as cell areas, with the last axes of `obs`; and `over`, the axes of `obs` to pool. By default
that is all of them, and `over=0` on `[time, H, W]` gives a map. With no valid point the result is NaN.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from verification.inputs import as_weights, members_first, promote, reaches, require_two_members, safe_power, safe_ratio
from verification.members import member_sum, valid_points
from verification.tally import Pooled, Tally, tally_of

Axes = int | tuple[int, ...] | None


@Pooled
def mean(values: ArrayLike, *, weights: ArrayLike | None = None, over: Axes = None) -> Tally:
    """The mean of the values that are not NaN: how a score at each point, or for each date, is pooled."""
    values = promote(values)
    return tally_of(safe_ratio, *_totals(~jnp.isnan(values), weights, over, values, 1.0))


@Pooled
def wet_day_frequency(
    rain: ArrayLike, *, threshold: ArrayLike, weights: ArrayLike | None = None, over: Axes = None
) -> Tally:
    """The share of the values, NaN apart, that reach `threshold`."""
    rain = jnp.asarray(rain)
    return tally_of(safe_ratio, *_totals(~jnp.isnan(rain), weights, over, reaches(rain, threshold), 1.0))


@Pooled
def rmseem(ensemble: ArrayLike, obs: ArrayLike, *, weights: ArrayLike | None = None, over: Axes = None) -> Tally:
    """Root-mean-square error of the mean of `[M, ...]` members. The root comes last, after all pooling."""
    error, valid = _mean_error(*members_first(ensemble, obs))
    return tally_of(_root_of_ratio, *_totals(valid, weights, over, error**2, 1.0))


@Pooled
def bias(ensemble: ArrayLike, obs: ArrayLike, *, weights: ArrayLike | None = None, over: Axes = None) -> Tally:
    """The mean of `[M, ...]` members less the mean observation."""
    error, valid = _mean_error(*members_first(ensemble, obs))
    return tally_of(safe_ratio, *_totals(valid, weights, over, error, 1.0))


@Pooled
def normalised_bias(
    ensemble: ArrayLike, obs: ArrayLike, *, weights: ArrayLike | None = None, over: Axes = None
) -> Tally:
    """The bias as a share of the mean observation: -0.1 is 10% too dry. NaN where that mean is 0."""
    error, valid = _mean_error(*members_first(ensemble, obs))
    return tally_of(safe_ratio, *_totals(valid, weights, over, error, promote(obs)))


@Pooled
def spread(ensemble: ArrayLike, obs: ArrayLike, *, weights: ArrayLike | None = None, over: Axes = None) -> Tally:
    """The root of the mean variance of `[M, ...]` members, with the divisor M - 1, where `obs` is valid too."""
    variance, _, valid = _variance_and_error(*members_first(ensemble, obs))
    return tally_of(_root_of_ratio, *_totals(valid, weights, over, variance, 1.0))


@Pooled
def spread_skill_ratio(
    ensemble: ArrayLike, obs: ArrayLike, *, weights: ArrayLike | None = None, over: Axes = None
) -> Tally:
    """`sqrt((M + 1) / M)` times `spread` over `rmseem`: 1 for a calibrated ensemble of any size, less if too narrow."""
    ensemble, obs = members_first(ensemble, obs)
    variance, error, valid = _variance_and_error(ensemble, obs)
    return tally_of(_root_of_ratio, *_totals(valid, weights, over, variance * (1 + 1 / len(ensemble)), error**2))


def _mean_error(ensemble: jax.Array, obs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The error of the ensemble mean, with 0 at gaps, and the valid points."""
    valid = valid_points(ensemble, obs)
    return jnp.where(valid, member_sum(lambda m: promote(m) - promote(obs), ensemble), 0) / len(ensemble), valid


def _variance_and_error(ensemble: jax.Array, obs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    require_two_members(ensemble, "The spread")
    error, valid = _mean_error(ensemble, obs)
    squares = member_sum(lambda m: jnp.where(valid, promote(m) - promote(obs) - error, 0) ** 2, ensemble)
    return squares / (len(ensemble) - 1), error, valid


def _totals(valid: jax.Array, weights: ArrayLike | None, over: Axes, *terms: ArrayLike) -> list[jax.Array]:
    weights = as_weights(weights, valid)
    return [jnp.sum(weights * jnp.where(weights != 0, term, 0), axis=over) for term in terms]


def _root_of_ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    return safe_power(safe_ratio(numerator, denominator), 0.5)
