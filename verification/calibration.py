"""Scores of calibration (events happen as often as forecast) and discrimination (they differ from non-events).

An event is `value >= threshold`, and its forecast probability is the share of members that have it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from verification.calls import compiled
from verification.inputs import (
    as_weights,
    members_first,
    promote,
    reaches,
    require_count,
    require_two_members,
    safe_ratio,
)
from verification.members import count_events, count_members, map_in_groups
from verification.tally import Pooled, Tally, tally_of

_ADDED_IN_A_ROW = 2**10  # More weights than this in one float32 sum would lose digits.


class Reliability(NamedTuple):
    """A reliability diagram, with a value for each bin. An unused bin has a weight of 0, and NaN in the other arrays.

    `area` is the weighted mean distance of the observed `frequency` from the forecast `probability`. 0 is best.
    """

    probability: jax.Array
    frequency: jax.Array
    weight: jax.Array
    area: jax.Array


class Roc(NamedTuple):
    """A receiver operating characteristic (ROC) curve, and its `area` by trapezoids: 1 is best, and 0.5 is no skill.

    Its M + 2 points run from (0, 0) to (1, 1). They warn if at least M + 1, M, ..., 0 members have the event.
    """

    false_alarm_rate: jax.Array
    hit_rate: jax.Array
    area: jax.Array


class PrecisionRecall(NamedTuple):
    """A precision-recall curve, at the same M + 2 points as `Roc`. Precision is NaN where no warning is given.

    `area` is the average precision, and 1 is best. It is summed in steps, since trapezoids would overestimate it.
    """

    recall: jax.Array
    precision: jax.Array
    area: jax.Array


@compiled
def brier(ensemble: ArrayLike, obs: ArrayLike, *, threshold: ArrayLike, axis: int = 0, fair: bool = False) -> jax.Array:
    """Returns the Brier score (Brier 1950) of the event `value >= threshold`. Lower is better.

    Args:
        ensemble: Members along `axis`; otherwise the shape of `obs`.
        obs: Observations, NaN where not observed.
        threshold: The threshold, in the units of `obs`.
        axis: The member axis.
        fair: Whether to remove the part that is due to the finite number of members.

    Returns:
        A score in [0, 1] at each point; NaN where `obs` or a member is NaN.
    """
    ensemble, obs = members_first(ensemble, obs, axis)
    size, count = len(ensemble), count_events(ensemble, obs, threshold)
    wrong = jnp.where(reaches(obs, threshold), size - count, count)
    if fair:
        require_two_members(ensemble, "The fair Brier score")
    score = wrong * jnp.maximum(wrong - fair, 0) / (size * (size - fair))
    return jnp.where(wrong == size, 1.0, score)  # XLA multiplies by a reciprocal, which can miss 1.


@Pooled
def rank_histogram(ensemble: ArrayLike, obs: ArrayLike, *, weights: ArrayLike | None = None) -> Tally:
    """Returns M + 1 counts of the observation's rank among the members. A tie is shared evenly among its ranks.

    `ensemble` is `[M, ...]`, and `obs` is `[...]` with NaN where not observed. `weights` has the last axes of `obs`.
    """
    ensemble, obs = members_first(ensemble, obs)
    first = count_members(ensemble, obs, lambda member: promote(member) < promote(obs))
    last = count_members(ensemble, obs, lambda member: promote(member) <= promote(obs))
    valid = ~jnp.isnan(first)
    share = as_weights(weights, valid) / (last - first + 1)
    ranks = jnp.arange(len(ensemble) + 1, dtype=first.dtype)
    counts = map_in_groups(
        lambda rank: jnp.where((first <= rank) & (rank <= last), share, 0).sum(), ranks, row_size=obs.size
    )
    return tally_of(_same, valid, counts)


@Pooled
def reliability(
    ensemble: ArrayLike,
    obs: ArrayLike,
    *,
    threshold: ArrayLike,
    bins: int | None = None,
    weights: ArrayLike | None = None,
) -> Tally:
    """Returns the `Reliability` diagram: how often the event happened at each forecast probability.

    Args:
        ensemble: Members, `[M, ...]`.
        obs: Observations, `[...]`, NaN where not observed.
        threshold: An event is `value >= threshold`.
        bins: The number of bins of equal width. By default each of the M + 1 probabilities has its own.
        weights: The weight of each point, with the last axes of `obs`.
    """
    valid, non_events, events = _outcomes(ensemble, obs, threshold, weights)
    counts = np.arange(len(events))
    size, bins = counts[-1], len(counts) if bins is None else bins
    require_count("bins", bins)
    sums = (events + non_events) * promote(counts / size), events, events + non_events
    places = np.minimum(counts * bins // size, bins - 1)
    return tally_of(_reliability, valid, *(jax.ops.segment_sum(part, places, bins) for part in sums))


@Pooled
def roc(ensemble: ArrayLike, obs: ArrayLike, *, threshold: ArrayLike, weights: ArrayLike | None = None) -> Tally:
    """Returns the receiver operating characteristic (ROC) of the event `value >= threshold`, as a `Roc`.

    `ensemble` is `[M, ...]`, and `obs` is `[...]` with NaN where not observed. `weights` has the last axes of `obs`.
    The area is NaN unless both an event and a non-event were observed.
    """
    return tally_of(_roc, *_outcomes(ensemble, obs, threshold, weights))


@Pooled
def precision_recall(
    ensemble: ArrayLike, obs: ArrayLike, *, threshold: ArrayLike, weights: ArrayLike | None = None
) -> Tally:
    """Returns the `PrecisionRecall` curve of the event `value >= threshold`. It suits rare events better than `roc`.

    `ensemble` is `[M, ...]`, and `obs` is `[...]` with NaN where not observed. `weights` has the last axes of `obs`.
    The area is NaN if no event was observed.
    """
    return tally_of(_precision_recall, *_outcomes(ensemble, obs, threshold, weights))


def _outcomes(
    ensemble: ArrayLike, obs: ArrayLike, threshold: ArrayLike, weights: ArrayLike | None
) -> tuple[jax.Array, ...]:
    """Returns the valid points, and the weights of non-events and of events by how many members have the event."""
    ensemble, obs = members_first(ensemble, obs)
    count, levels = count_events(ensemble, obs, threshold), len(ensemble) + 1
    weights = as_weights(weights, ~jnp.isnan(count)).ravel()
    cell = (jnp.nan_to_num(count).astype(int) + levels * reaches(obs, threshold)).ravel()
    table = jnp.zeros((cell.size // _ADDED_IN_A_ROW + 1, 2 * levels), weights.dtype)
    table = table.at[jnp.arange(cell.size) // _ADDED_IN_A_ROW, cell].add(weights)
    return ~jnp.isnan(count), *table.sum(axis=0).reshape(2, levels)


def _same(counts: jax.Array) -> jax.Array:
    return counts


def _reliability(probabilities: jax.Array, events: jax.Array, weight: jax.Array) -> Reliability:
    area = safe_ratio(jnp.abs(events - probabilities).sum(axis=-1), weight.sum(axis=-1))
    return Reliability(safe_ratio(probabilities, weight), safe_ratio(events, weight), weight, area)


def _roc(non_events: jax.Array, events: jax.Array) -> Roc:
    false_alarm_rate, hit_rate = (safe_ratio(n, n[..., -1:]) for n in (_warned(non_events), _warned(events)))
    return Roc(false_alarm_rate, hit_rate, jnp.trapezoid(hit_rate, false_alarm_rate))


def _precision_recall(non_events: jax.Array, events: jax.Array) -> PrecisionRecall:
    hits = _warned(events)
    recall, precision = safe_ratio(hits, hits[..., -1:]), safe_ratio(hits, hits + _warned(non_events))
    return PrecisionRecall(recall, precision, jnp.sum(jnp.diff(recall) * jnp.nan_to_num(precision[..., 1:]), axis=-1))


def _warned(outcomes: jax.Array) -> jax.Array:
    """Returns how many of the outcomes get a warning, as the number of members needed for a warning falls."""
    return jnp.cumulative_sum(outcomes[..., ::-1], axis=-1, include_initial=True)
