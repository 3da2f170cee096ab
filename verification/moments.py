"""Means, and the errors and spread of an ensemble's mean."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from verification.inputs import as_weights, members_first, promote, reaches, require_two_members, safe_power, safe_ratio
from verification.members import member_sum, valid_points
from verification.tally import Pooled, Tally, tally_of

Axes = int | tuple[int, ...] | None


@Pooled
def mean(values: ArrayLike, *, weights: ArrayLike | None = None, over: Axes = None) -> Tally:
    """Returns the mean of the values that are not NaN, or NaN if there are none. Use it to pool a pointwise score.

    Args:
        values: An array of any shape, such as the result of `crps`.
        weights: The weight of each point, such as its area, with the last axes of `values`.
        over: The axes to pool, by default all. `over=0` on `[time, H, W]` gives a map.
    """
    values = promote(values)
    return _pool(safe_ratio, ~jnp.isnan(values), weights, over, values, 1.0)


@Pooled
def wet_day_frequency(
    rain: ArrayLike, *, threshold: ArrayLike, weights: ArrayLike | None = None, over: Axes = None
) -> Tally:
    """Returns the share of the values that are `>= threshold`, ignoring NaN. `weights` and `over` are as in `mean`."""
    rain = jnp.asarray(rain)
    return _pool(safe_ratio, ~jnp.isnan(rain), weights, over, reaches(rain, threshold), 1.0)


@Pooled
def rmseem(ensemble: ArrayLike, obs: ArrayLike, *, weights: ArrayLike | None = None, over: Axes = None) -> Tally:
    """Returns the root-mean-square error of the ensemble mean (RMSEEM). Lower is better.

    `ensemble` is `[M, ...]`, and `obs` is `[...]` with NaN where not observed. `weights` and `over` are as in `mean`.
    The square root is taken last, after all pooling.
    """
    error, valid = _mean_error(*members_first(ensemble, obs))
    return _pool(_root_of_ratio, valid, weights, over, error**2, 1.0)


@Pooled
def bias(ensemble: ArrayLike, obs: ArrayLike, *, weights: ArrayLike | None = None, over: Axes = None) -> Tally:
    """Returns the mean forecast minus the mean observation, over the valid points.

    `ensemble` is `[M, ...]`, and `obs` is `[...]` with NaN where not observed. `weights` and `over` are as in `mean`.
    """
    error, valid = _mean_error(*members_first(ensemble, obs))
    return _pool(safe_ratio, valid, weights, over, error, 1.0)


@Pooled
def normalised_bias(
    ensemble: ArrayLike, obs: ArrayLike, *, weights: ArrayLike | None = None, over: Axes = None
) -> Tally:
    """Returns the `bias` divided by the mean observation, so -0.1 is 10% too dry. It is NaN where that mean is 0.

    `ensemble` is `[M, ...]`, and `obs` is `[...]` with NaN where not observed. `weights` and `over` are as in `mean`.
    """
    error, valid = _mean_error(*members_first(ensemble, obs))
    return _pool(safe_ratio, valid, weights, over, error, promote(obs))


@Pooled
def spread(ensemble: ArrayLike, obs: ArrayLike, *, weights: ArrayLike | None = None, over: Axes = None) -> Tally:
    """Returns the square root of the members' mean variance (with the divisor M - 1), over the valid points.

    `ensemble` is `[M, ...]`, and `obs` is `[...]` with NaN where not observed. `weights` and `over` are as in `mean`.
    """
    variance, _, valid = _variance_and_error(*members_first(ensemble, obs))
    return _pool(_root_of_ratio, valid, weights, over, variance, 1.0)


@Pooled
def spread_skill_ratio(
    ensemble: ArrayLike, obs: ArrayLike, *, weights: ArrayLike | None = None, over: Axes = None
) -> Tally:
    """Returns `sqrt((M + 1) / M) * spread / rmseem`: 1 for a calibrated ensemble of any size, and less if too narrow.

    `ensemble` is `[M, ...]`, and `obs` is `[...]` with NaN where not observed. `weights` and `over` are as in `mean`.
    """
    ensemble, obs = members_first(ensemble, obs)
    variance, error, valid = _variance_and_error(ensemble, obs)
    return _pool(_root_of_ratio, valid, weights, over, variance * (1 + 1 / len(ensemble)), error**2)


def _mean_error(ensemble: jax.Array, obs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the error of the ensemble mean, which is 0 at gaps, and the valid points."""
    error = member_sum(lambda member: promote(member) - promote(obs), ensemble) / len(ensemble)
    # A second pass tells a missing member from infinities that cancel. It is seldom needed.
    is_unclear = (jnp.isnan(error) & ~jnp.isnan(obs)).any()
    valid = jax.lax.cond(is_unclear, lambda: valid_points(ensemble, obs), lambda: ~jnp.isnan(error))
    return jnp.where(valid, error, 0), valid


def _variance_and_error(ensemble: jax.Array, obs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    require_two_members(ensemble, "The spread")
    error, valid = _mean_error(ensemble, obs)
    squares = member_sum(lambda m: jnp.where(valid, promote(m) - promote(obs) - error, 0) ** 2, ensemble)
    return squares / (len(ensemble) - 1), error, valid


def _pool(
    last_step: Callable[..., jax.Array], valid: jax.Array, weights: ArrayLike | None, over: Axes, *terms: ArrayLike
) -> Tally:
    weights = as_weights(weights, valid)
    sums = (jnp.sum(weights * jnp.where(weights != 0, term, 0), axis=over) for term in terms)
    return tally_of(last_step, valid, *sums)


def _root_of_ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    return safe_power(safe_ratio(numerator, denominator), 0.5)
