"""Confidence intervals and significance tests over dates, computed in float64 on the host."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from verification.calls import require_same_labels
from verification.inputs import require_count
from verification.tally import Tally

Series = ArrayLike | Tally | Sequence[Tally]
_MOST_CORRELATION = 0.95


class Interval(NamedTuple):
    """A score's `value`, and the `low` and `high` ends of its confidence interval."""

    value: Any
    low: Any
    high: Any


class Comparison(NamedTuple):
    """The mean of one forecast's scores minus the other's, its t statistic, and the two-sided p-value."""

    difference: float
    statistic: float
    p_value: float


class Sums(NamedTuple):
    """The sums that the bootstrap resamples."""

    by_date: Any  # This is a pytree of `[T, ...]` arrays.
    score: Callable[[Any], Any]  # It turns the totals over dates into the score or the difference.
    scored: np.ndarray  # `[T, ...]`: whether a date has a score for all the forecasts.


def bootstrap(
    scores: Series,
    reference: Series | None = None,
    *,
    level: float = 0.95,
    block: int | None = None,
    resamples: int = 1000,
    seed: int = 0,
) -> Any:
    """Returns a confidence interval for a score, or for its difference from a reference on the same dates.

    It uses the circular block bootstrap. The percentile interval is too narrow on autocorrelated scores, so it is
    widened for the correlation between blocks and for their small number.

    Args:
        scores: The scores of T consecutive dates: an array `[T, ...]` to average, with NaN for a date that has none,
            or a list or stack of tallies, which are pooled again in each resample.
        reference: The scores of another forecast. Both get the same draws, and a date that one lacks is dropped.
        level: The share of intervals that should cover the truth.
        block: The number of consecutive dates that are drawn together. The default is `sqrt(T)`.
        resamples: The number of resamples.
        seed: The seed of the random draws.

    Returns:
        An `Interval`, or one for each part of the score's result. Its ends are NaN if there is only one date.
    """
    if not 0 < level < 1:
        raise ValueError(f"Expected a level between 0 and 1, such as 0.95: got {level}.")
    require_count("resamples", resamples)
    series = [scores] if reference is None else [scores, reference]
    sums, score, scored = _sums_of_tallies(series) if any(map(_has_tallies, series)) else _sums_of_arrays(series)
    # Dates with no score would count as blocks, and so narrow the interval.
    is_kept = scored.reshape(len(scored), -1).any(axis=1) | (not scored.any())
    sums, dates = jax.tree.map(lambda part: part[is_kept], sums), int(is_kept.sum())
    block = _block_length(dates, block)
    starts = np.random.default_rng(seed).integers(dates, size=(-(-dates // block), resamples))

    def interval(value: np.ndarray, drawn: np.ndarray, nudged: np.ndarray) -> Interval:
        from scipy import special  # JAX requires it, but does not load it.

        tail, last = (1 - level) / 2, np.sum(~np.isnan(drawn), axis=0) - 1
        places = np.rint(np.multiply.outer([tail, 1 - tail], last)).astype(int)
        ends = np.take_along_axis(np.sort(drawn, axis=0), places, axis=0)
        widening = special.stdtrit(_degrees_of_freedom(scored.sum(axis=0), block), tail) / special.ndtri(tail)
        widening = widening * np.sqrt(_variance_shortfall(nudged, block))
        ends = np.where(np.isfinite(value), value + widening * (ends - value), ends)
        low, high = np.where(scored.sum(axis=0) > 1, ends, np.nan)
        return Interval(value[()], np.minimum(low, value), np.maximum(high, value))

    with np.errstate(invalid="ignore", divide="ignore"):  # Scores may be infinite or undefined.
        value = score(jax.tree.map(lambda part: part.sum(axis=0), sums))
        drawn = score(jax.tree.map(lambda part: _resample(part, starts, block), sums))
        # This measures the influence of each date on the score, which need not be a mean.
        nudged = score(jax.tree.map(lambda part: part.sum(axis=0) + part * dates / 10, sums))
        intervals = jax.tree.map(interval, value, drawn, nudged)
    first = scores[0] if isinstance(scores, list | tuple) else scores
    if isinstance(first, Tally) and first.kind.parts:  # JAX has sorted their names.
        return {name: intervals[name] for name, _ in first.kind.parts}
    return intervals


def diebold_mariano(scores: ArrayLike, reference: ArrayLike, *, horizon: int | None = None) -> Comparison:
    """Tests whether two forecasts have the same mean score (Diebold and Mariano 1995).

    Args:
        scores: The scores of consecutive dates, `[T]`. A date that is NaN in either series is dropped.
        reference: The scores of the other forecast, `[T]`.
        horizon: If given, dates at least this far apart count as uncorrelated (Harvey, Leybourne and Newbold 1997).
            By default the variance is estimated as in `bootstrap`, which allows any short-lived correlation.

    Returns:
        The mean `difference` (`scores` minus `reference`), its t `statistic` and the two-sided `p_value`.
    """
    from scipy import special

    first, second = _paired([scores, reference])
    if first.ndim != 1:
        raise ValueError(f"Expected one score for each date: got shape {first.shape}. Average over the cells first.")
    differences = (first - second)[~np.isnan(first)]
    dates = len(differences)
    if dates < 2:
        raise ValueError(f"Expected two or more dates with both scores: got {dates}.")
    anomalies = differences - differences.mean()
    if horizon is None:
        block = _block_length(dates, None)
        variance = np.mean(_block_sums(anomalies, block) ** 2) / block * _variance_shortfall(anomalies, block)
        freedom = _degrees_of_freedom(dates, block)
    else:
        if not isinstance(horizon, int | np.integer) or not 1 <= horizon < dates:
            raise ValueError(f"Expected a whole horizon from 1 to {dates - 1}: got {horizon}.")
        products = [anomalies[lag:] @ anomalies[: dates - lag] for lag in range(horizon)]
        variance = (2 * sum(products) - products[0]) / (dates + 1 - 2 * horizon + horizon * (horizon - 1) / dates)
        freedom = dates - 1
    if variance <= 0 and anomalies.any():  # The series is too short or too regular to tell.
        variance = np.nan
    with np.errstate(invalid="ignore", divide="ignore"):
        statistic = differences.mean() / np.sqrt(variance / dates) if differences.any() else 0.0
    return Comparison(float(differences.mean()), float(statistic), float(2 * special.stdtr(freedom, -abs(statistic))))


def _has_tallies(series: Any) -> bool:
    return isinstance(series[0] if isinstance(series, list | tuple) and series else series, Tally)


def _sums_of_arrays(series: list[Any]) -> Sums:
    first, *others = _paired(series)
    scored = ~np.isnan(first)
    return Sums((np.where(scored, first - sum(others), 0), scored * 1.0), lambda sums: np.divide(*sums), scored)


def _sums_of_tallies(series: list[Any]) -> Sums:
    if not all(map(_has_tallies, series)):
        raise ValueError("Expected tallies of one score for both forecasts: got an array for one.")
    stacks = [one if isinstance(one, Tally) else Tally.stack(one) for one in series]
    size = stacks[0].stack_size()
    points = np.array([stack.like(stacks[0]).points for stack in stacks]).reshape(len(stacks), size, -1).sum(axis=-1)
    scored = points.all(axis=0)
    if not np.allclose(points[0, scored], points[-1, scored], rtol=1e-6):
        raise ValueError("The two forecasts were scored at different points. Give each the other's gaps first.")

    def exact(rounded: jax.Array, remainder: jax.Array) -> np.ndarray:
        values = np.asarray(rounded, float) + np.asarray(remainder)
        values[~scored] = 0
        return values

    def score(sums: list[Any]) -> Any:
        results = (Tally(part, None, stacks[0].kind).result() for part in sums)
        return jax.tree.map(lambda first, *others: np.asarray(first, float) - np.sum(others, axis=0), *results)

    return Sums([jax.tree.map(exact, stack.sums, stack.remainders) for stack in stacks], score, scored)


def _paired(series: list[Any]) -> np.ndarray:
    """Returns the series in float64, with NaN wherever any has NaN. A `DataArray`'s time dimension is put first."""
    for name in "valid_time", "time":
        series = [one.transpose(name, ...) if name in getattr(one, "dims", ()) else one for one in series]
    require_same_labels(*series)
    arrays: list[np.ndarray] = [np.ma.asarray(one, float).filled(np.nan) for one in series]
    if len({array.shape for array in arrays}) > 1 or not arrays[0].ndim or not len(arrays[0]):
        raise ValueError(f"Expected scores for the same dates, [T, ...]: got shapes {[a.shape for a in arrays]}.")
    return np.where(np.isnan(np.stack(arrays)).any(axis=0), np.nan, arrays)


def _block_length(dates: int, block: int | None) -> int:
    most = max(dates // 2, 1)
    if block is not None and not (isinstance(block, int | np.integer) and 1 <= block <= most):
        raise ValueError(f"Expected a whole block of 1 to {most} dates, so that there are two or more: got {block}.")
    return block or min(round(math.sqrt(dates)), most)


def _block_sums(values: np.ndarray, block: int) -> np.ndarray:
    """Returns the sum of the `block` dates that start at each date, wrapping around at the end."""
    totals = np.cumsum(np.concatenate([np.zeros_like(values[:1]), values, values[:block]]), axis=0)
    return totals[block : block + len(values)] - totals[: len(values)]


def _resample(values: np.ndarray, starts: np.ndarray, block: int) -> np.ndarray:
    """Returns the totals of the blocks at `[blocks, resamples]` starts. The last is cut to keep the series' length."""
    whole, cut = _block_sums(values, block), _block_sums(values, len(values) - (len(starts) - 1) * block)
    return sum((whole[row] for row in starts[:-1]), cut[starts[-1]])


def _degrees_of_freedom(dates: Any, block: int) -> Any:
    """Returns the degrees of freedom of a variance that is estimated from overlapping blocks."""
    return np.maximum(dates / block - 1, 1) * 3 / (2 + 1 / block**2)


def _variance_shortfall(series: np.ndarray, block: int) -> np.ndarray:
    """Returns the ratio of the mean's variance to its block estimate, for an AR(1) process fitted to `series`."""
    dates, anomalies = len(series), series - series.mean(axis=0)
    with np.errstate(invalid="ignore"):
        sample = np.nan_to_num(np.sum(anomalies[1:] * anomalies[:-1], axis=0) / np.sum(anomalies**2, axis=0))
    correlation = np.clip(sample + (1 + 3 * sample) / dates, 0, _MOST_CORRELATION)  # The sample value is too low.

    def inflation(length: int) -> np.ndarray:  # This is a sum's variance relative to independent dates.
        rest = 1 - correlation
        return (1 + correlation) / rest - 2 * correlation * (1 - correlation**length) / (length * rest**2)

    return inflation(dates) / (inflation(block) - inflation(dates) * block / dates)
