"""The climate of rain (its distribution, means, wet days and annual maxima), and comparisons between climates.

An evaluation compares the climates of its scored times, and those of any runs that a GCM drove.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import verification
from downscaling.cf.axes import mapping_name
from downscaling.data import splits
from downscaling.data.region import Region
from downscaling.data.schema import FINE, Target
from downscaling.data.splits import SEASONS, ClimatePeriods, climate_periods
from downscaling.evaluation import tables
from downscaling.evaluation.baselines.observed import bilinear, coarse_rain, has_coarse_rain
from downscaling.evaluation.scorecard import EXAMPLE_MEMBERS, limited, ratio
from downscaling.evaluation.scoring import Forecast, shared_observations
from downscaling.runtime import files
from verification import Interval
from verification.tally import tally_of

TRUTH = "observed"
WET = (0.1, 1.0)  # The depths, in mm over the accumulation period, from which a cell counts as wet.
WET_NAMES = tuple(f"wet_{depth:g}mm" for depth in WET)
POOLED = {  # The statistics of all cells and times together, with their titles in the report.
    "mean": "Mean",
    "centile_99": "99th centile",
    "centile_99.9": "99.9th centile",
    **{name: f"Share with {depth:g} mm" for name, depth in zip(WET_NAMES, WET, strict=True)},
}
BIAS_METRICS = POOLED | {
    "annual_maximum": "Annual maximum",
    "rms_mean": "RMS of the map of means",
    "rms_std": "RMS of the map of spreads",
}
MOST_SERIES = 4  # Annual maxima come from at most this many members, since each needs a field in memory.
# A bin is a range of float32 bit patterns, 64 to an octave. The first bin also takes all smaller values.
_SHIFT = 17
_FIRST, _LAST = (int(np.float32(depth).view(np.int32)) >> _SHIFT for depth in (2**-7, 2**13))
EDGES = np.pad((np.arange(_FIRST + 1, _LAST + 1, dtype=np.int32) << _SHIFT).view(np.float32), (1, 0)).astype(float)
_TERMS = 3 + len(WET)  # The terms are 1, the depth, its square, and whether it reaches each of `WET`.


@dataclasses.dataclass(frozen=True)
class Climate:
    """Sums of depths in mm. The members of one time together have a weight of 1."""

    stamps: np.ndarray  # [time]
    months: np.ndarray  # [time]
    periods: ClimatePeriods
    by_time: np.ndarray  # [time, term and bin], summed over cells
    by_cell: dict[tuple[int, int], np.ndarray]  # [term, H, W], for each climate period and season
    annual_maximum: np.ndarray  # [H, W], the mean over years and members

    @property
    def period_of_time(self) -> np.ndarray:
        return splits.climate_period_indices(self.stamps, self.periods)

    @property
    def seasons(self) -> list[int]:
        return sorted({season for _, season in self.by_cell})

    def maps(self, *, period: int | None = None, season: int | None = None) -> dict[str, np.ndarray]:
        """Returns statistics over time in each cell, with NaN where it has no value."""
        sums = (part for (p, s), part in self.by_cell.items() if period in (None, p) and season in (None, s))
        total = sum(sums, np.zeros((_TERMS, *self.annual_maximum.shape)))
        mean, square, *wet = ratio(total[1:], total[0])
        return {"mean": mean, "std": np.sqrt(np.maximum(square - mean**2, 0))} | dict(zip(WET_NAMES, wet, strict=True))


def summarise(cases: Iterable[np.ndarray], region: Region, to_depth: float, spans: ClimatePeriods) -> Climate:
    """Sums `[M, H, W]` for each case of `region`, and skips NaN. The factor `to_depth` converts the values to mm."""
    shape, count = region.grid.shape, len(region.case_labels)
    (years, seasons), period = (
        splits.years_and_seasons(region.months),
        splits.climate_period_indices(region.stamps, spans),
    )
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
    """Returns the `POOLED` statistics from a sum of rows of `Climate.by_time`, which may have leading axes."""
    high = centiles(sums, (0.99, 0.999))
    statistics = {"mean": sums[..., 1] / sums[..., 0], "centile_99": high[..., 0], "centile_99.9": high[..., 1]}
    return statistics | {name: sums[..., 3 + index] / sums[..., 0] for index, name in enumerate(WET_NAMES)}


def centiles(sums: Any, levels: tuple[float, ...]) -> jax.Array:
    """Returns quantiles, interpolated within bins that are at most 1.6% wide. Depths under 0.008 mm count as 0."""
    counts = jnp.asarray(sums[..., _TERMS:])
    above = jnp.cumsum(counts[..., ::-1], axis=-1)  # Summing from the top keeps float32 exact in the tail.
    wanted = (1 - jnp.array(levels)) * above[..., -1:]
    from_top = jnp.sum(above[..., None, :] < wanted[..., None], axis=-1)
    bins, edges = counts.shape[-1] - 1 - from_top, jnp.asarray(EDGES)
    share = (jnp.take_along_axis(above, from_top, -1) - wanted) / jnp.take_along_axis(counts, bins, -1)
    return (bins > 0) * (edges[bins] + share * (edges[bins + 1] - edges[bins]))


def density(sums: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Returns the probability per mm between `edges`."""
    cumulative = np.append(0, np.cumsum(sums[_TERMS:]))
    return ratio(np.diff(np.interp(edges, EDGES, cumulative)), cumulative[-1] * np.diff(edges))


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


@dataclasses.dataclass(frozen=True)
class ClimateComparison:
    """Climates of the same months, with `TRUTH` first. Errors are relative to the truth: -0.1 is 10% too little."""

    name: str
    climates: Mapping[str, Climate]
    is_paired: bool  # Whether they also have the same weather at each time.

    @functools.cached_property
    def maps(self) -> dict[str, dict[str, np.ndarray]]:
        return {name: climate.maps() for name, climate in self.climates.items()}

    def bias(self, statistic: str) -> dict[str, np.ndarray]:
        """Returns the map of the relative error of each climate except the truth."""
        truth = self.maps[TRUTH][statistic]
        return {name: ratio(maps[statistic], truth) - 1 for name, maps in self.maps.items() if name != TRUTH}

    @functools.cached_property
    def scores(self) -> dict[str, dict[str, Interval]]:
        truth, scores = self.climates[TRUTH], {}
        biases = {statistic: self.bias(statistic) for statistic in ("mean", "std")}
        for name in biases["mean"]:
            climate = self.climates[name]
            is_shared = ~np.isnan(climate.annual_maximum + truth.annual_maximum)
            maxima = ratio(*(one.annual_maximum[is_shared].sum() for one in (climate, truth))) - 1
            of_maps = {f"rms_{statistic}": rms(maps[name]) for statistic, maps in biases.items()}
            scores[name] = _relative(self._rows(climate), self._rows(truth))
            scores[name] |= _no_interval(annual_maximum=maxima, **of_maps)
        return scores

    def _rows(self, climate: Climate) -> np.ndarray:
        """Returns the sums that the bootstrap resamples: those of each time, or of each month if times are unpaired."""
        if self.is_paired:
            return climate.by_time
        return np.add.reduceat(climate.by_time, np.unique(climate.months, return_index=True)[1])


@dataclasses.dataclass(frozen=True)
class Change:
    """The relative change from the `first` climate period to a `later` one. `TRUTH` may be among the climates."""

    name: str
    climates: Mapping[str, Climate]
    first: int
    later: int

    @property
    def periods(self) -> tuple[str, str]:
        names = list(next(iter(self.climates.values())).periods)
        return names[self.first], names[self.later]

    def maps(self, season: int | None = None) -> dict[str, np.ndarray]:
        """Returns the map of the change in mean rain for each climate."""
        return {name: ratio(*self._means(climate, season)) - 1 for name, climate in self.climates.items()}

    @property
    def metrics(self) -> dict[str, str]:
        titles = POOLED | {f"mean_{season}": f"{season} mean" for season in SEASONS}
        titles |= {"rms_map": "RMS error of the map", "correlation": "Correlation of the map"}
        return {metric: titles[metric] for metric in next(iter(self.scores.values()))}

    @functools.cached_property
    def scores(self) -> dict[str, dict[str, Interval]]:
        scores, maps = {}, self.maps()
        for name, climate in self.climates.items():
            rows = (
                climate.by_time * (climate.period_of_time == period)[:, None] for period in (self.later, self.first)
            )
            scores[name] = _relative(*rows)
            for season in climate.seasons if len(climate.seasons) > 1 else []:
                later, first = self._means(climate, season)
                sums = (means[~np.isnan(later + first)].sum() for means in (later, first))
                scores[name] |= _no_interval(**{f"mean_{SEASONS[season]}": ratio(*sums) - 1})
            if TRUTH in maps:
                scores[name] |= _no_interval(
                    rms_map=rms(maps[name] - maps[TRUTH]), correlation=_correlation(maps[name], maps[TRUTH])
                )
        return scores

    def _means(self, climate: Climate, season: int | None) -> list[np.ndarray]:
        return [climate.maps(period=period, season=season)["mean"] for period in (self.later, self.first)]


def changes(name: str, climates: Mapping[str, Climate]) -> list[Change]:
    """Returns the change from the first climate period with data to each later one."""
    present = sorted(set(next(iter(climates.values())).period_of_time.tolist()) - {-1})
    return [Change(name, climates, present[0], later) for later in present[1:]]


def rms(field: np.ndarray) -> float:
    values = field[~np.isnan(field)]
    return float(np.sqrt(np.mean(values**2))) if len(values) else np.nan


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    is_shared = ~np.isnan(a + b)
    a, b = (field[is_shared] - ratio(field[is_shared].sum(), is_shared.sum()) for field in (a, b))
    return float(ratio(a @ b, np.linalg.norm(a) * np.linalg.norm(b)))


def _no_interval(**values: float | np.ndarray) -> dict[str, Interval]:
    return {name: Interval(float(value), np.nan, np.nan) for name, value in values.items()}


def _relative(rows: np.ndarray, reference: np.ndarray) -> dict[str, Interval]:
    """Returns the pooled statistics of `rows` divided by those of `reference`, minus 1, with paired intervals."""
    intervals = verification.bootstrap(_tallies(rows, reference))
    return {name: limited(intervals[name], -1) for name in POOLED}


@jax.jit
@jax.vmap
def _tallies(row: jax.Array, reference: jax.Array) -> verification.Tally:
    return tally_of(_ratios, row[0] + reference[0] > 0, row, reference)


def _ratios(sums: jax.Array, reference: jax.Array) -> dict[str, jax.Array]:
    return jax.tree.map(lambda a, b: jnp.where(b > 0, a / b - 1, jnp.nan), *map(pooled, (sums, reference)))


@dataclasses.dataclass(frozen=True)
class ClimateEvaluation:
    """The climate results of one training region."""

    region: Region  # The times of its test split.
    comparisons: list[ClimateComparison]
    changes: list[Change]
    examples: dict[str, tuple[str, dict[str, np.ndarray]]]  # For each GCM, a wet time and its fields in mm.


class GcmForecasts(NamedTuple):
    """The times of a GCM, and the forecasts that it drove."""

    times: Region
    forecasts: Mapping[str, Forecast]


def evaluate_climate(
    region: Region,
    forecasts: Mapping[str, Forecast],
    test_split: Region,
    driven: Sequence[GcmForecasts],
    period_ranges: str,
) -> ClimateEvaluation:
    """Compares the climates of the forecasts with the observed one. All rain is in the units of the region's target.

    Args:
        region: The times of `test_split` that were forecast.
        period_ranges: The setting `data.periods`.
    """
    blank = functools.reduce(
        np.logical_or, (one.blank for one in forecasts.values() if one.blank is not None), np.False_
    )
    reader = _Reader(region.target, period_ranges, blank)
    tested = reader.climates(region, forecasts)
    found = ClimateEvaluation(region, [ClimateComparison(region.name, tested, True)], changes(region.name, tested), {})
    reader = dataclasses.replace(reader, never_observed=np.isnan(tested[TRUTH].annual_maximum))
    for gcm, runs in driven:
        label, whole, name = f"{region.name}/{gcm.name}", reader.climates(gcm, runs), next(iter(runs))
        found.changes.extend(changes(label, whole))
        found.examples[label] = reader.example(gcm, runs[name], whole[name])
        if (is_tested := np.isin(gcm.months, test_split.months)).any():
            shared = whole if is_tested.all() else reader.climates(gcm[is_tested], runs)
            truth = reader.climates(test_split[np.isin(test_split.months, gcm.months)], {})[TRUTH]
            others = {name: climate for name, climate in shared.items() if name != TRUTH}
            found.comparisons.append(ClimateComparison(label, {TRUTH: truth} | others, False))
    return found


def write_climate(evaluations: Sequence[ClimateEvaluation], folder: Path) -> None:
    """Writes the scores as `scores.csv`, and each set of maps as NetCDF."""
    scores: dict[str, tables.Scores] = {}
    for evaluation in evaluations:
        for comparison in evaluation.comparisons:
            scores[comparison.name] = comparison.scores
            _write_maps(folder, f"bias-{comparison.name}", comparison.bias("mean"), evaluation.region)
        for change in evaluation.changes:
            name = f"{change.name}/{'_to_'.join(change.periods)}"
            scores[name] = change.scores
            _write_maps(folder, f"change-{name}", change.maps(), evaluation.region)
    files.write_text(folder / "scores.csv", tables.to_csv(tables.scores_frame(scores)))


@dataclasses.dataclass(frozen=True)
class _Reader:
    """A reader of climates, which keeps only the cells that all of them have."""

    target: Target
    period_ranges: str
    blank: Any  # A model has no rain in these cells.
    never_observed: np.ndarray | bool = False  # These cells are left out where the inputs have no target.

    def climates(self, times: Region, forecasts: Mapping[str, Forecast]) -> dict[str, Climate]:
        """Returns the climates of the inputs' own target, of the forecasts and of the interpolated coarse rain."""
        spans, hours = climate_periods(times, self.period_ranges), self.target.nominal_hours
        has_target = all(file.has_target for file in times.files)
        observed = functools.partial(shared_observations, times, forecasts.values())

        def climate(cases: Iterable[np.ndarray], to_depth: float) -> Climate:
            gaps = map(np.isnan, observed()) if has_target else itertools.repeat(self.never_observed)
            masked = (np.where(gap | self.blank, np.nan, rain) for rain, gap in zip(cases, gaps, strict=False))
            return summarise(masked, times, to_depth, spans)

        found = {}
        if has_target:  # It has its own gaps, so it is read once.
            cases = (np.where(self.blank, np.nan, obs)[None] for obs in observed())
            found[TRUTH] = summarise(cases, times, hours, spans)
        for name, forecast in forecasts.items():
            found[name] = climate(forecast.ensembles(times, None), hours * self.target.scale)
        if has_coarse_rain(times):
            coarse = (rain for chunk in times.chunks() for time in coarse_rain(chunk) for rain in time)
            found["bilinear"] = climate((bilinear(rain, times.grid.factor)[None] for rain in coarse), hours)
        return found

    def example(self, inputs: Region, forecast: Forecast, climate: Climate) -> tuple[str, dict[str, np.ndarray]]:
        """Returns a time that is wetter than 95% of the times, and some of its members in mm."""
        time, hours = int(np.argsort(climate.by_time[:, 1])[len(inputs) * 95 // 100]), self.target.nominal_hours
        members = next(iter(forecast.ensembles(inputs[time : time + 1], EXAMPLE_MEMBERS))) * hours * self.target.scale
        fields = {f"Member {number}": rain for number, rain in enumerate(members)}
        if has_coarse_rain(inputs):
            blocks = coarse_rain(inputs[time : time + 1])[0, 0] * hours
            fields = {"The GCM's own rain": np.kron(blocks, np.ones((inputs.grid.factor,) * 2))} | fields
        return inputs.stamps[time], {title: np.where(self.never_observed, np.nan, f) for title, f in fields.items()}


def _write_maps(folder: Path, name: str, maps: Mapping[str, np.ndarray], region: Region) -> None:
    kind, grid = name.partition("-")[0], region.grid
    reference = "observations" if kind == "bias" else "first climate period"
    meaning = f"mean rain divided by that of the {reference}, minus 1"
    values = grid.restore(np.array(list(maps.values()), np.float32))
    dataset = grid.fine_coordinates().assign_coords(source=list(maps))
    mapping = {"grid_mapping": key} if (key := mapping_name(dataset)) else {}
    dataset[kind] = ("source", *FINE), values, {"long_name": meaning, "units": "1"} | mapping
    with files.atomically(folder / f"{name.replace('/', '-')}.nc") as partial:
        dataset.to_netcdf(partial, engine="netcdf4")
