"""The forecasts that a model must beat. They are fitted on the training split only, and work in mm/h."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from downscaling.data.region import Region
from downscaling.data.schema import Fields
from downscaling.evaluation.baselines import glm, observed, rainfarm
from downscaling.forecasting.members import case_key
from downscaling.settings import BASELINES

HEAVY_LEVEL = 0.999  # Rain is heavy above this quantile of the training split.


class Case(NamedTuple):
    """The inputs of the baselines for one case. A field is None if the data lacks it, or if no baseline needs it."""

    coarse: Any  # The coarse rain, [h, w].
    interpolated: Any  # The same on the fine grid, [H, W].
    pattern: Any  # See `observed.Patterns`.
    members: int
    key: np.ndarray

    @property
    def rng(self) -> np.random.Generator:
        """A new random generator, so that no baseline's draws depend on which others there are."""
        return np.random.default_rng(self.key)


type Forecaster = Callable[[Case], np.ndarray]  # It returns [M, H, W], with M = 1 if it is deterministic.


@dataclasses.dataclass
class Training:
    """The training split, and the statistics of it that several baselines share."""

    region: Region
    patterns: Any  # This is None unless a chosen baseline needs "patterns".

    @functools.cached_property
    def climatology(self) -> observed.Climatology:
        return observed.fit_climatology(self.region)


def _glm(training: Training) -> Forecaster:
    model = glm.fit_glm(training.patterns)
    return lambda case: model(case.pattern, case.interpolated, case.members, case.rng)


def _quantile_mapping(training: Training) -> Forecaster:
    mapping = observed.fit_quantile_mapping(training.region)
    return lambda case: mapping(case.interpolated)[None]


def _climatology(training: Training) -> Forecaster:
    rain = training.climatology.rain
    return lambda case: rain[case.rng.choice(len(rain), case.members, replace=case.members > len(rain))]


def _analogues(training: Training) -> Forecaster:
    draw = observed.fit_analogues(training.patterns, training.climatology)
    return lambda case: draw(case.pattern, case.members, case.rng)


def _rainfarm(training: Training) -> Forecaster | None:
    factor = training.region.grid.factor
    return (lambda case: rainfarm.downscale(case.coarse, factor, case.members, case.rng)) if factor > 1 else None


def _bilinear(training: Training) -> Forecaster:
    return lambda case: case.interpolated[None]


def _zeros(training: Training) -> Forecaster:
    shape = training.region.grid.shape
    return lambda case: np.zeros((1, *shape), np.float32)


# Each row has a fitting function, which returns None if the data does not suit it, and the input that it needs.
# They are fitted in this order, so that those which take the most memory come before the climatology is held.
FITTERS: dict[str, tuple[Callable[[Training], Forecaster | None], Literal["patterns", "coarse rain"] | None]] = {
    "glm": (_glm, "patterns"),
    "quantile_mapping": (_quantile_mapping, "coarse rain"),
    "climatology": (_climatology, None),
    "analogues": (_analogues, "patterns"),
    "rainfarm": (_rainfarm, "coarse rain"),
    "bilinear": (_bilinear, "coarse rain"),
    "zeros": (_zeros, None),
}


class Baselines(NamedTuple):
    forecasters: dict[str, Forecaster]
    patterns: observed.Patterns | None
    heavy_rain: float

    def cases(self, region: Region, members: int) -> Iterator[Case]:
        for chunk in region.chunks():
            rain = observed.coarse_rain(chunk) if observed.has_coarse_rain(region) else None
            patterns = self.patterns.of(chunk) if self.patterns else None
            for place in np.ndindex(len(chunk), len(region.case_labels)):
                coarse, pattern = (None if values is None else values[place] for values in (rain, patterns))
                interpolated = None if coarse is None else observed.bilinear(coarse, region.grid.factor)
                yield Case(coarse, interpolated, pattern, members, case_key(0, str(chunk.stamps[place[0]])))


def fit_baselines(region: Region, predictors: Fields, names: Collection[str] = BASELINES) -> Baselines:
    """Fits those of the named baselines that the data allows. If it allows none, the one baseline is "zeros"."""
    needs_patterns = any(FITTERS[name][1] == "patterns" for name in names)
    training = Training(region, observed.fit_patterns(region, predictors) if needs_patterns else None)
    fitted = {
        name: fit(training)
        for name, (fit, needs) in FITTERS.items()
        if name in names and (needs != "coarse rain" or observed.has_coarse_rain(region))
    }
    chosen = {name: forecaster for name in BASELINES if (forecaster := fitted.get(name))}
    heavy_rain = training.climatology.quantile(HEAVY_LEVEL)
    return Baselines(chosen or {"zeros": _zeros(training)}, training.patterns, heavy_rain)
