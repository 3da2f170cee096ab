"""The scores of one forecast for one case, and the scorecard that gathers those of a region."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import verification
from downscaling.data.region import Region
from downscaling.settings import EvaluateSettings
from verification import Interval, Tally
from verification.calls import compiled
from verification.members import member_sum

SCORES = {  # The values are their titles in the report. Lower is better.
    "crps": "CRPS",
    "rmseem": "RMSEEM",
    "ralsd": "RALSD (dB)",
    "variogram": "Variogram score",
}
LOG_SCORES = {"log_crps": "CRPS of log rain", "log_variogram": "Variogram score of log rain"}
LOG_OFFSET = 0.01  # This many mm/h are added before a logarithm is taken, as in Cooper et al.
TRACE = 0.01  # Less than this many mm counts as dry.
SHORT_THRESHOLDS = (0.1, 0.5, 2.0, 5.0)  # These depths in mm are for accumulation periods under 6 hours.
LONG_THRESHOLDS = (1.0, 5.0, 10.0, 25.0)
WINDOWS = (1, 3, 9, 27, 81, 243)  # They are odd, so that each is centred on a cell.
EXAMPLE_MEMBERS = 3
LIMITS = dict.fromkeys([*SCORES, *LOG_SCORES, "spread_skill_ratio"], (0.0, np.inf))  # These are the possible values.
LIMITS |= {"relative_bias": (-1, np.inf), "heavy_rain_bias": (-1, np.inf), "light_rain_bias": (-1, 1)}


@dataclasses.dataclass(frozen=True)
class Criteria:
    """The settings by which a region's forecasts are scored."""

    block: int
    thresholds: tuple[float, ...]  # Depths in mm, in increasing order. Rain from `TRACE` to the first is light.
    windows: tuple[int, ...]
    to_rate: float  # The factor from the target's units to mm/h.
    hours: float  # The factor from mm/h to mm.
    has_details: bool

    @classmethod
    def of(cls, region: Region, settings: EvaluateSettings) -> "Criteria":
        to_rate, hours = region.target.scale, region.target.nominal_hours
        thresholds = tuple(sorted(set(settings.thresholds))) or (SHORT_THRESHOLDS if hours < 6 else LONG_THRESHOLDS)
        windows = tuple(window for window in WINDOWS if window <= max(region.grid.shape))
        return cls(settings.variogram_block, thresholds, windows, to_rate, hours, settings.figures != "none")

    def level(self, depth: Any) -> Any:
        """Converts mm to the target's units. It rounds down a little, so that a value of that depth reaches it."""
        return depth * (1 - 1e-6) / (self.to_rate * self.hours)


class Details(NamedTuple):
    """The data of the figures. Every leaf can be summed over cases."""

    spectra: Tally
    ranks: Tally
    wet_ranks: Tally
    reliability: Tally  # This, `roc` and `fss` have a leading axis for the thresholds.
    roc: Tally
    fss: tuple[Tally, ...]  # There is one for each window.
    maps: dict[str, Any]  # The sums of each score by cell. "cells" and "blocks" count their terms.


@compiled
def score_case(ensemble: Any, obs: Any, heavy: Any, *, criteria: Criteria) -> tuple[Tally, Tally, Details | None]:
    """Returns the scores that compare forecasts, the checks of this one, and any details. `heavy` is a threshold."""
    offset, mean = LOG_OFFSET / criteria.to_rate, verification.mean.tally
    blocks = (ensemble, obs) if criteria.block == 1 else verification.pool(ensemble, obs, size=criteria.block)
    maps = {
        "crps": verification.crps(ensemble, obs),
        "variogram": verification.variogram_map(*blocks),
        "log_crps": verification.log_crps(ensemble, obs, offset=offset),
        "log_variogram": verification.variogram_map(*(jnp.log(rain + offset) for rain in blocks)),
    }
    scores = {name: mean(field) for name, field in maps.items()}
    scores |= {"rmseem": verification.rmseem.tally(ensemble, obs), "ralsd": verification.ralsd.tally(ensemble, obs)}
    compared = Tally.of({name: scores[name] for name in SCORES | LOG_SCORES})
    details = _details(ensemble, obs, maps, criteria) if criteria.has_details else None
    return compared, _checks(ensemble, obs, heavy, criteria), details


def _checks(ensemble: jax.Array, obs: jax.Array, heavy: jax.Array, criteria: Criteria) -> Tally:
    def shares(low: Any, high: Any) -> tuple[jax.Array, jax.Array]:
        def is_between(rain: jax.Array) -> jax.Array:
            return jnp.where(jnp.isnan(rain), jnp.nan, (rain >= low) & (rain < high))

        return member_sum(is_between, ensemble)[None] / len(ensemble), is_between(obs)

    checks = {
        "bias": verification.bias.tally(ensemble, obs),
        "relative_bias": verification.normalised_bias.tally(ensemble, obs),
        "heavy_rain_bias": verification.normalised_bias.tally(*shares(heavy, jnp.inf)),
        "light_rain_bias": verification.bias.tally(*shares(*map(criteria.level, (TRACE, criteria.thresholds[0])))),
    }
    if len(ensemble) > 1:
        checks["spread_skill_ratio"] = verification.spread_skill_ratio.tally(ensemble, obs)
    return Tally.of(checks)


def _details(ensemble: jax.Array, obs: jax.Array, maps: dict[str, jax.Array], criteria: Criteria) -> Details:
    def at(threshold: jax.Array) -> tuple[Tally, Tally, tuple[Tally, ...]]:
        return (
            verification.reliability.tally(ensemble, obs, threshold=threshold, bins=min(len(ensemble) + 1, 11)),
            verification.roc.tally(ensemble, obs, threshold=threshold),
            tuple(
                verification.ensemble_fss.tally(ensemble, obs, threshold=threshold, window=window)
                for window in criteria.windows
            ),
        )

    # Choosing cells by the observation, or by the members, would bias the ranks of a perfect ensemble. Choosing
    # them by the mean of both does not.
    joint_mean = (member_sum(lambda member: member, ensemble) + obs) / (len(ensemble) + 1)
    is_wet = joint_mean >= criteria.level(criteria.thresholds[0])
    ranked = tuple(jnp.where(rain < criteria.level(TRACE), 0, rain) for rain in (ensemble, obs))
    reliability, roc, fss = jax.lax.map(at, criteria.level(jnp.array(criteria.thresholds)))
    counts = {"cells": ~jnp.isnan(maps["crps"]) * 1.0, "blocks": ~jnp.isnan(maps["variogram"]) * 1.0}
    return Details(
        verification.mean_spectra.tally(ensemble, obs),
        verification.rank_histogram.tally(*ranked),
        verification.rank_histogram.tally(*ranked, weights=is_wet * 1.0),
        reliability,
        roc,
        fss,
        {name: jnp.where(jnp.isnan(field), 0, field) for name, field in maps.items()} | counts,
    )


class WettestCase(NamedTuple):
    time: int
    case: int
    obs: np.ndarray
    fields: dict[str, np.ndarray]  # Each model has its mean and then some members.


@dataclasses.dataclass(frozen=True)
class Scorecard:
    """One region's results, in the units of its target. The dictionaries are keyed by forecast, models first."""

    region: Region
    criteria: Criteria
    models: tuple[str, ...]  # The other forecasts are baselines.
    members: dict[str, int]
    compared: dict[str, Tally]  # These and `checks` are stacked over the times.
    checks: dict[str, Tally]
    details: dict[str, Details]  # This is empty if the criteria ask for none.
    mean_rain: np.ndarray  # [H, W], observed
    heavy_rain: float
    wettest: WettestCase
    _differences: dict[tuple[str, str], dict[str, Interval]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def scores(self) -> dict[str, dict[str, Interval]]:
        def intervals(name: str) -> dict[str, Interval]:
            found = verification.bootstrap(self.compared[name]) | verification.bootstrap(self.checks[name])
            return {metric: limited(score, *LIMITS.get(metric, ())) for metric, score in found.items()}

        return {name: intervals(name) for name in self.checks}

    @property
    def baselines(self) -> list[str]:
        return [name for name in self.members if name not in self.models]

    @property
    def best_baseline(self) -> str | None:
        """The baseline with the lowest CRPS, if there is any baseline."""
        return self.best("crps", self.baselines) if self.baselines else None

    def best(self, metric: str, names: Iterable[str]) -> str:
        return min(names, key=lambda name: np.nan_to_num(self.scores[name][metric].value, nan=np.inf))

    def difference(self, name: str, other: str) -> dict[str, Interval]:
        """Returns the scores of one forecast minus the other's, with paired intervals."""
        if (other, name) in self._differences:
            return {m: Interval(-d.value, -d.high, -d.low) for m, d in self._differences[other, name].items()}
        if (name, other) not in self._differences:
            self._differences[name, other] = verification.bootstrap(self.compared[name], self.compared[other])
        return self._differences[name, other]

    def is_clearly_best(self, name: str, metric: str, names: Iterable[str]) -> bool:
        """Returns whether its lead over each of the others is statistically significant."""
        others = [other for other in names if other != name]
        return bool(others) and all(self.difference(name, other)[metric].high < 0 for other in others)

    def map(self, name: str, metric: str) -> np.ndarray:
        """Returns the mean over time of a score in each cell, or in each block for a variogram score."""
        maps = self.details[name].maps
        return ratio(maps[metric], maps["blocks" if "variogram" in metric else "cells"])


def limited(interval: Interval, lowest: float = -np.inf, highest: float = np.inf) -> Interval:
    """Cuts an interval at the limits of its score. The bootstrap widens its intervals, which can take them past those.

    A value that is outside the limits, as negative rain can cause, keeps its whole interval.
    """
    if not lowest <= interval.value <= highest:
        return interval
    return Interval(interval.value, np.maximum(interval.low, lowest), np.minimum(interval.high, highest))


def ratio(numerator: Any, denominator: Any) -> np.ndarray:
    """Divides, and returns NaN where the denominator is 0."""
    return numerator / np.where(denominator == 0, np.nan, denominator)
