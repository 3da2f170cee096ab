"""The climate of some rain: its distribution, means, wet days and annual maxima, summed one case at a time."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from downscaling.data import periods
from downscaling.data.periods import Periods
from downscaling.data.region import Region

WET = (0.1, 1.0)  # In mm over the rain's period.
MOST_SERIES = 4  # Of members, for annual maxima: each is a field to hold.
# A bin is a range of float32 bit patterns, 64 to an octave. The first takes all that is below it too.
_SHIFT = 17
_FIRST, _LAST = (int(np.float32(depth).view(np.int32)) >> _SHIFT for depth in (2**-7, 2**13))
EDGES = np.pad((np.arange(_FIRST + 1, _LAST + 1, dtype=np.int32) << _SHIFT).view(np.float32), (1, 0)).astype(float)
_TERMS = 3 + len(WET)  # 1, the depth, its square, and whether it is wet.


@dataclasses.dataclass(frozen=True)
class Climate:
    """Sums of depths in mm. The members of a time share the weight of one."""

    stamps: np.ndarray  # [time], like `months`
    months: np.ndarray
    periods: Periods
    by_time: np.ndarray  # [time, term and bin], summed over cells
    by_cell: dict[tuple[int, int], np.ndarray]  # [term, H, W], for each period and season
    annual_maximum: np.ndarray  # [H, W], the mean over years and members

    @property
    def period_of_time(self) -> np.ndarray:
        return periods.index_of(self.stamps, self.periods)

    @property
    def seasons(self) -> list[int]:
        return sorted({season for _, season in self.by_cell})

    def maps(self, *, period: int | None = None, season: int | None = None) -> dict[str, np.ndarray]:
        """Statistics over time in each cell; NaN where there is no value."""
        sums = (part for (p, s), part in self.by_cell.items() if period in (None, p) and season in (None, s))
        total = sum(sums, np.zeros((_TERMS, *self.annual_maximum.shape)))
        mean, square, *wet = ratio(total[1:], total[0])
        return {"mean": mean, "std": np.sqrt(np.maximum(square - mean**2, 0))} | dict(zip(WET_NAMES, wet, strict=True))


WET_NAMES = tuple(f"wet_{depth:g}mm" for depth in WET)


def summarise(cases: Iterable[np.ndarray], region: Region, to_depth: float, spans: Periods) -> Climate:
    """`cases` has `[M, H, W]` for each case of `region`, NaN where it is not to count. `to_depth` converts to mm."""
    shape, count = region.grid.shape, len(region.first.case_labels)
    (years, seasons), period = periods.years_and_seasons(region.months), periods.index_of(region.stamps, spans)
    by_time = np.zeros((len(region), _TERMS + len(EDGES) - 1))
    by_cell: dict[tuple[int, int], np.ndarray] = collections.defaultdict(lambda: np.zeros((_TERMS, *shape)))
    maxima, maximum_sums = dict[int, np.ndarray](), np.zeros((2, *shape))
    for number, rain in enumerate(cases):
        (time, case), depths = divmod(number, count), rain * np.float32(to_depth)
        terms, histogram = (np.asarray(part) / count for part in _sums(depths))
        by_cell[period[time], seasons[time]] += terms
        by_time[time] += np.append(terms.sum(axis=(1, 2), dtype=float), histogram)
        if case * len(depths) < MOST_SERIES:
            maxima[case] = np.fmax(maxima.get(case, np.nan), depths[:MOST_SERIES])
        if case == count - 1 and (time == len(region) - 1 or years[time + 1] != years[time]):
            series, maxima = np.concatenate(list(maxima.values())), {}
            maximum_sums += np.nansum(series, axis=0), np.sum(~np.isnan(series), axis=0)
    return Climate(region.stamps, region.months, spans, by_time, dict(by_cell), ratio(*maximum_sums))


def pooled(sums: Any) -> dict[str, jax.Array]:
    """Statistics of all cells and times, from a sum of rows of `Climate.by_time`. It may have leading axes."""
    high = centiles(sums, (0.99, 0.999))
    statistics = {"mean": sums[..., 1] / sums[..., 0], "centile_99": high[..., 0], "centile_99.9": high[..., 1]}
    return statistics | {name: sums[..., 3 + index] / sums[..., 0] for index, name in enumerate(WET_NAMES)}


def centiles(sums: Any, levels: tuple[float, ...]) -> jax.Array:
    """Interpolated within bins that are at most 1.6% wide. Those under 0.008 mm count as 0."""
    counts = jnp.asarray(sums[..., _TERMS:])
    above = jnp.cumsum(counts[..., ::-1], axis=-1)  # From the top, where float32 must be exact.
    wanted = (1 - jnp.array(levels)) * above[..., -1:]
    from_top = jnp.sum(above[..., None, :] < wanted[..., None], axis=-1)
    bins, edges = counts.shape[-1] - 1 - from_top, jnp.asarray(EDGES)
    share = (jnp.take_along_axis(above, from_top, -1) - wanted) / jnp.take_along_axis(counts, bins, -1)
    return (bins > 0) * (edges[bins] + share * (edges[bins + 1] - edges[bins]))


def density(sums: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The probability per mm between `edges`."""
    cumulative = np.append(0, np.cumsum(sums[_TERMS:]))
    return ratio(np.diff(np.interp(edges, EDGES, cumulative)), cumulative[-1] * np.diff(edges))


def ratio(numerator: Any, denominator: Any) -> np.ndarray:
    """NaN where the denominator is 0."""
    return numerator / np.where(denominator == 0, np.nan, denominator)


@jax.jit
def _sums(depths: jax.Array) -> tuple[jax.Array, jax.Array]:
    def add(sums: tuple[jax.Array, jax.Array], member: jax.Array) -> tuple[tuple[jax.Array, jax.Array], None]:
        is_valid = ~jnp.isnan(member)
        depth = jnp.where(is_valid, member, 0)
        # Converting units must not move a value of exactly 1 mm below the threshold.
        terms = jnp.stack([is_valid, depth, depth**2, *(depth >= wet * (1 - 1e-6) for wet in WET)])
        bins = jnp.clip(jax.lax.bitcast_convert_type(depth, jnp.int32) >> _SHIFT, _FIRST, _LAST - 1) - _FIRST
        return (sums[0] + terms, sums[1].at[bins].add(is_valid.astype(int))), None

    depths = depths.astype(jnp.float32)
    start = jnp.zeros((_TERMS, *depths.shape[1:]), jnp.float32), jnp.zeros(len(EDGES) - 1, int)
    terms, histogram = jax.lax.scan(add, start, depths)[0]
    return terms / len(depths), histogram / len(depths)
