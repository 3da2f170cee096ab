"""One climate against another: a model's against the truth's, and a later period's against the first."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

import verification
from downscaling.data.periods import SEASONS
from downscaling.evaluation import climate as climates
from downscaling.evaluation.climate import Climate, ratio
from verification import Interval
from verification.tally import tally_of

TRUTH = "observed"
POOLED = {  # With their titles in the report.
    "mean": "Mean",
    "centile_99": "99th centile",
    "centile_99.9": "99.9th centile",
    **{name: f"Share with {depth:g} mm" for name, depth in zip(climates.WET_NAMES, climates.WET, strict=True)},
}
BIAS_METRICS = POOLED | {
    "annual_maximum": "Annual maximum",
    "rms_mean": "RMS of the map of means",
    "rms_std": "RMS of the map of spreads",
}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Climates of the same months, `TRUTH` first. Errors are shares of the truth: -0.1 is 10% too little."""

    name: str
    climates: Mapping[str, Climate]
    is_paired: bool  # Whether they have the same weather too.

    @functools.cached_property
    def maps(self) -> dict[str, dict[str, np.ndarray]]:
        return {name: climate.maps() for name, climate in self.climates.items()}

    def bias(self, statistic: str) -> dict[str, np.ndarray]:
        """For each climate but the truth, the map of its error."""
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
            scores[name] = _relative(self._rows(climate), self._rows(truth)) | _plain(annual_maximum=maxima, **of_maps)
        return scores

    def _rows(self, climate: Climate) -> np.ndarray:
        """What is resampled together: times, or months if the days do not pair."""
        if self.is_paired:
            return climate.by_time
        return np.add.reduceat(climate.by_time, np.unique(climate.months, return_index=True)[1])


@dataclasses.dataclass(frozen=True)
class Change:
    """From the first period of some climates to a `later` one, as a share of the first. `TRUTH` may be among them."""

    name: str
    climates: Mapping[str, Climate]
    first: int
    later: int

    @property
    def periods(self) -> tuple[str, str]:
        names = list(next(iter(self.climates.values())).periods)
        return names[self.first], names[self.later]

    def maps(self, season: int | None = None) -> dict[str, np.ndarray]:
        """Of the change in mean rain."""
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
                scores[name] |= _plain(**{f"mean_{SEASONS[season]}": ratio(*sums) - 1})
            if TRUTH in maps:
                scores[name] |= _plain(
                    rms_map=rms(maps[name] - maps[TRUTH]), correlation=_correlation(maps[name], maps[TRUTH])
                )
        return scores

    def _means(self, climate: Climate, season: int | None) -> list[np.ndarray]:
        return [climate.maps(period=period, season=season)["mean"] for period in (self.later, self.first)]


def changes(name: str, climates: Mapping[str, Climate]) -> list[Change]:
    """One for each period with rain but the first."""
    present = sorted(set(next(iter(climates.values())).period_of_time.tolist()) - {-1})
    return [Change(name, climates, present[0], later) for later in present[1:]]


def rms(field: np.ndarray) -> float:
    values = field[~np.isnan(field)]
    return float(np.sqrt(np.mean(values**2))) if len(values) else np.nan


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    is_shared = ~np.isnan(a + b)
    a, b = (field[is_shared] - ratio(field[is_shared].sum(), is_shared.sum()) for field in (a, b))
    return float(ratio(a @ b, np.linalg.norm(a) * np.linalg.norm(b)))


def _plain(**values: float | np.ndarray) -> dict[str, Interval]:
    return {name: Interval(float(value), np.nan, np.nan) for name, value in values.items()}


def _relative(rows: np.ndarray, reference: np.ndarray) -> dict[str, Interval]:
    """The pooled statistics of `rows` over those of `reference`, less 1. Both are resampled alike."""
    intervals = verification.bootstrap(_tallies(rows, reference))
    return {name: intervals[name] for name in POOLED}


@jax.jit
@jax.vmap
def _tallies(row: jax.Array, reference: jax.Array) -> verification.Tally:
    return tally_of(_ratios, row[0] + reference[0] > 0, row, reference)


def _ratios(sums: jax.Array, reference: jax.Array) -> dict[str, jax.Array]:
    return jax.tree.map(lambda a, b: jnp.where(b > 0, a / b - 1, jnp.nan), *map(climates.pooled, (sums, reference)))
