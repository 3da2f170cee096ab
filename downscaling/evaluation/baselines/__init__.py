"""The forecasts that a model must beat. They are fitted on the training period alone, and work in mm/h."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from downscaling.data.region import Region
from downscaling.data.schema import Fields
from downscaling.evaluation.baselines import rainfarm
from downscaling.evaluation.baselines.glm import fit_glm
from downscaling.evaluation.baselines.observed import (
    Patterns,
    bilinear,
    coarse_rain,
    fit_analogues,
    fit_climatology,
    fit_patterns,
    fit_quantile_map,
    has_coarse_rain,
)
from downscaling.forecasting.members import case_key
from downscaling.settings import BASELINES

HEAVY_LEVEL = 0.999


class Case(NamedTuple):
    """What the baselines are given. A part is None if the data lacks it, or no baseline needs it."""

    coarse: Any  # Rain, [h, w],
    interpolated: Any  # and [H, W].
    pattern: Any
    members: int
    key: np.ndarray

    @property
    def rng(self) -> np.random.Generator:
        """A fresh one, so that no baseline's draws depend on which others there are."""
        return np.random.default_rng(self.key)


@dataclasses.dataclass(frozen=True)
class Baselines:
    forecasters: dict[str, Callable[[Case], np.ndarray]]  # Each gives `[M, H, W]`, with M = 1 if nothing is drawn.
    patterns: Patterns | None
    heavy_rain: float  # The training period's quantile at `HEAVY_LEVEL`.

    def cases(self, region: Region, members: int) -> Iterator[Case]:
        for chunk in region.chunks():
            rain = coarse_rain(chunk) if has_coarse_rain(region) else None
            patterns = self.patterns.of(chunk) if self.patterns else None
            for place in np.ndindex(len(chunk), len(region.case_labels)):
                coarse, pattern = (None if values is None else values[place] for values in (rain, patterns))
                interpolated = None if coarse is None else bilinear(coarse, region.grid.factor)
                yield Case(coarse, interpolated, pattern, members, case_key(0, str(chunk.stamps[place[0]])))


def fit_baselines(training: Region, predictors: Fields, names: Collection[str] = BASELINES) -> Baselines:
    """Those of `names` that the data allows, or zeros if it allows none."""
    shape, factor = training.grid.shape, training.grid.factor
    patterns = fit_patterns(training, predictors) if {"analogues", "glm"} & set(names) else None
    found: dict[str, Callable[[Case], np.ndarray]] = {"zeros": lambda case: np.zeros((1, *shape), np.float32)}
    # What needs most memory while it is fitted comes first.
    if patterns and "glm" in names:
        glm = fit_glm(patterns)
        found["glm"] = lambda case: glm(case.pattern, case.interpolated, case.members, case.rng)
    if has_coarse_rain(training):
        found["bilinear"] = lambda case: case.interpolated[None]
        if "quantile_mapping" in names:
            quantile_map = fit_quantile_map(training)
            found["quantile_mapping"] = lambda case: quantile_map(case.interpolated)[None]
        if factor > 1:
            found["rainfarm"] = lambda case: rainfarm.downscale(case.coarse, factor, case.members, case.rng)
    climatology = fit_climatology(training)
    found["climatology"] = lambda case: climatology(case.members, case.rng)
    if patterns and "analogues" in names:
        analogues = fit_analogues(patterns, climatology)
        found["analogues"] = lambda case: analogues(case.pattern, case.members, case.rng)
    chosen = {name: found[name] for name in BASELINES if name in names and name in found}
    return Baselines(chosen or {"zeros": found["zeros"]}, patterns, climatology.quantile(HEAVY_LEVEL))
