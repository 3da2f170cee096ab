"""The results of one region, and the differences between its forecasts."""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

import verification
from downscaling.data.region import Region
from downscaling.evaluation.case_scores import Criteria, Details
from downscaling.evaluation.climate import ratio
from verification import Interval, Tally

EXAMPLE_MEMBERS = 3


@dataclasses.dataclass(frozen=True)
class Showcase:
    """The case with the most observed rain."""

    time: int
    case: int
    obs: np.ndarray
    fields: dict[str, np.ndarray]  # For each model, its mean and then some members.


@dataclasses.dataclass(frozen=True)
class Scorecard:
    """One region's results, in the units of its target. Dictionaries are by forecast, the models first."""

    region: Region
    criteria: Criteria
    models: tuple[str, ...]  # The other forecasts are baselines.
    members: dict[str, int]
    compared: dict[str, Tally]  # Stacks over the times, like `checks`.
    checks: dict[str, Tally]
    details: dict[str, Details]  # Empty if the criteria ask for none.
    mean_rain: np.ndarray  # [H, W], observed
    heavy_rain: float
    showcase: Showcase
    _differences: dict[tuple[str, str], dict[str, Interval]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def scores(self) -> dict[str, dict[str, Interval]]:
        return {
            n: verification.bootstrap(self.compared[n]) | verification.bootstrap(self.checks[n]) for n in self.checks
        }

    @property
    def baselines(self) -> list[str]:
        return [name for name in self.members if name not in self.models]

    @property
    def rival(self) -> str:
        """The baseline with the least CRPS."""
        return self.best("crps", self.baselines)

    def best(self, metric: str, names: Iterable[str]) -> str:
        return min(names, key=lambda name: np.nan_to_num(self.scores[name][metric].value, nan=np.inf))

    def difference(self, name: str, other: str) -> dict[str, Interval]:
        """The scores of one forecast less the other's, on the same resamples."""
        if (other, name) in self._differences:
            return {m: Interval(-d.value, -d.high, -d.low) for m, d in self._differences[other, name].items()}
        if (name, other) not in self._differences:
            self._differences[name, other] = verification.bootstrap(self.compared[name], self.compared[other])
        return self._differences[name, other]

    def leads(self, name: str, metric: str, names: Iterable[str]) -> bool:
        """Whether it beats each of the others by more than chance would."""
        others = [other for other in names if other != name]
        return bool(others) and all(self.difference(name, other)[metric].high < 0 for other in others)

    def map(self, name: str, metric: str) -> np.ndarray:
        """The mean over time of a score in each cell, or in each block for a variogram score."""
        maps = self.details[name].maps
        return ratio(maps[metric], maps["blocks" if "variogram" in metric else "cells"])
