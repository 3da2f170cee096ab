"""The continuous ranked probability score (CRPS) and its variants."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from verification.calls import compiled
from verification.inputs import as_threshold, members_first, promote, require_two_members
from verification.members import map_in_groups, member_sum
from verification.neighbourhoods import pool
from verification.platforms import on_cpu
from verification.sorting import sort_few, sort_many

Errors = jax.Array | list[jax.Array]
_MOST_UNROLLED = 51  # Up to this many members, the score is one fused loop. One more takes XLA 30 s to compile.
_SORTED_AT_ONCE = 2**19  # This many values should fit in a CPU's cache.


@compiled
def crps(ensemble: ArrayLike, obs: ArrayLike, *, axis: int = 0, fair: bool = False) -> jax.Array:
    """Returns the continuous ranked probability score (CRPS; Gneiting and Raftery 2007). Lower is better.

    Args:
        ensemble: Members along `axis`; otherwise the shape of `obs`.
        obs: Observations, NaN where not observed.
        axis: The member axis.
        fair: Whether to score the distribution that the members were drawn from, so their number does not matter.

    Returns:
        A score at each point, in the units of `obs`; NaN where `obs` or a member is NaN. For one member it is the
        absolute error.
    """
    return _crps(*members_first(ensemble, obs, axis), float(fair), promote)


@compiled
def almost_fair_crps(ensemble: ArrayLike, obs: ArrayLike, *, axis: int = 0, alpha: float = 0.95) -> jax.Array:
    """Returns the almost fair continuous ranked probability score (CRPS) at each point. Lower is better.

    It is `alpha` times the fair CRPS plus `1 - alpha` times the plain one. As a loss it constrains every member, which
    the fair CRPS does not. The other arguments are as in `crps`.
    """
    if not 0 <= alpha <= 1:
        raise ValueError(f"Expected alpha from 0 to 1: got {alpha}.")
    return _crps(*members_first(ensemble, obs, axis), alpha, promote)


@compiled
def log_crps(
    ensemble: ArrayLike, obs: ArrayLike, *, axis: int = 0, fair: bool = False, offset: float = 0.01
) -> jax.Array:
    """Returns the continuous ranked probability score (CRPS) of the natural `log(rain + offset)` at each point.

    The default `offset` is for mm/h. Negative rain counts as 0. The other arguments are as in `crps`.
    """
    if not offset > 0:
        raise ValueError(f"Expected an offset above 0: got {offset}.")

    def logarithm(rain: jax.Array) -> jax.Array:
        return jnp.where(jnp.isnan(rain), jnp.nan, jnp.log(jnp.where(rain >= 0, promote(rain), 0) + offset))

    return _crps(*members_first(ensemble, obs, axis), float(fair), logarithm)


@compiled
def threshold_weighted_crps(
    ensemble: ArrayLike, obs: ArrayLike, *, threshold: ArrayLike, axis: int = 0, fair: bool = False
) -> jax.Array:
    """Returns the continuous ranked probability score (CRPS) of `max(value, threshold)` at each point.

    It is a proper score for heavy rain alone. The other arguments are as in `crps`.
    """
    floor = as_threshold(threshold)

    def raised(values: jax.Array) -> jax.Array:
        return jnp.where(promote(values) < floor, floor, promote(values))

    return _crps(*members_first(ensemble, obs, axis), float(fair), raised)


@compiled
def pooled_crps(
    ensemble: ArrayLike,
    obs: ArrayLike,
    *,
    size: int,
    stride: int | None = None,
    pooling: str = "mean",
    fair: bool = False,
) -> jax.Array:
    """Returns the continuous ranked probability score (CRPS) of the mean or the maximum of each window of a field.

    `ensemble` is `[M, ..., H, W]`, and `obs` is `[..., H, W]`. `fair` is as in `crps`, and the rest as in `pool`.
    """
    return crps(*pool(ensemble, obs, size=size, stride=stride, pooling=pooling), fair=fair)


def _crps(
    ensemble: jax.Array, obs: jax.Array, fairness: float, transform: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    if fairness:
        require_two_members(ensemble, "The fair CRPS")
    size = len(ensemble)
    pair_weight = (1 - fairness) / size**2 + fairness / max(size * (size - 1), 1)
    truth = transform(obs)  # It is subtracted first, or large values would cancel.
    if size <= _MOST_UNROLLED:  # Member by member, the errors never reach memory.
        return _crps_of_errors([transform(member) - truth for member in ensemble], pair_weight)

    def score(members: jax.Array, truth: jax.Array) -> jax.Array:
        return _crps_of_errors(transform(members) - truth, pair_weight)

    columns = ensemble.reshape(size, -1), truth.ravel()
    return (_in_blocks(score, *columns) if on_cpu() else score(*columns)).reshape(obs.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _crps_of_errors(errors: Errors, pair_weight: float) -> jax.Array:
    """Returns `mean |e|` minus `pair_weight` times the sum of `|e - e'|` over unordered pairs."""
    size = len(errors)
    pull = pair_weight * np.arange(1 - size, size, 2)  # The pair term gives this weight to the error of each rank.
    over, under = (np.maximum(1 / size + sign * pull, 0).astype(errors[0].dtype) for sign in (-1, 1))

    def pinball(error: jax.Array, over: np.ndarray, under: np.ndarray) -> jax.Array:  # Terms are >= 0, so none cancel.
        # The fair form gives an extreme member a weight of 0, which would turn an infinite one into a gap.
        return jnp.where(jnp.isinf(error), jnp.inf, jnp.abs(error) * jnp.where(error > 0, over, under))

    if isinstance(errors, list):
        return functools.reduce(jnp.add, map(pinball, sort_few(errors), over, under))
    ordered = sort_many(errors) if on_cpu() else jnp.sort(errors, axis=0)
    return jnp.matmul(
        jnp.ones(size, errors.dtype), pinball(ordered, over[:, None], under[:, None]), precision="highest"
    )


@_crps_of_errors.defjvp
def _crps_slope(pair_weight: float, primals: tuple[Errors], tangents: tuple[Errors]) -> tuple[jax.Array, jax.Array]:
    """Averages the two slopes at a tie, so equal members get equal gradients and a perfect dry forecast gets 0."""
    score = _crps_of_errors(*primals, pair_weight)
    errors, change = jnp.asarray(primals[0]), jnp.asarray(tangents[0])
    errors = jax.lax.stop_gradient(jnp.where(jnp.isfinite(score), errors, 0))
    slopes = jnp.sign(errors) / len(errors) - pair_weight * _more_below_than_above(errors)
    return score, jnp.where(jnp.isfinite(score), jnp.sum(slopes * change, axis=0), 0)


def _more_below_than_above(values: jax.Array) -> jax.Array:
    if len(values) <= _MOST_UNROLLED:
        return map_in_groups(
            lambda value: member_sum(lambda other: promote(value > other) - (value < other), values), values
        )

    def of_point(members: jax.Array) -> jax.Array:
        ordered = jnp.sort(members)
        return ordered.searchsorted(members, "left") + ordered.searchsorted(members, "right") - len(members)

    return jnp.apply_along_axis(of_point, 0, values).astype(values.dtype)


def _in_blocks(score: Callable[..., jax.Array], ensemble: jax.Array, obs: jax.Array) -> jax.Array:
    """Scores `[M, points]` and `[points]` a block at a time. The last block overlaps the one before it."""
    size, points = ensemble.shape
    width = min(points, max(_SORTED_AT_ONCE >> (size - 1).bit_length(), 64))

    def add_block(block: jax.Array, result: jax.Array) -> jax.Array:
        arrays = (
            jax.lax.dynamic_slice_in_dim(array, block * width, width, array.ndim - 1) for array in (ensemble, obs)
        )
        return jax.lax.dynamic_update_slice_in_dim(result, score(*arrays), block * width, axis=0)

    return jax.lax.fori_loop(0, -(-points // max(width, 1)), add_block, jnp.zeros_like(ensemble[0] - obs))
