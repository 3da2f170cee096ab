"""The weather of a time as one vector: every predictor in every coarse cell, standardised.

An analogue ensemble: the rain that fell at the training times whose weather was most like this one's.
"""

import dataclasses
import math

import numpy as np

from downscaling.data.region import Region
from downscaling.data.schema import RAIN_FIELDS, Fields
from downscaling.evaluation.baselines.climatology import Climatology, one_case_each, read_observed

LONGEST = 1024  # A larger grid is averaged over blocks until its pattern is about this long.
MOST_TIMES = 20_000


RAIN_WEIGHT = 3.0  # Of coarse rain in the distance, against 1 for any other predictor.
HELD_VALUES = 2**25  # The rain of a longer training period is read when it is needed.
ROUNDS = 3


@dataclasses.dataclass(frozen=True)
class Patterns:
    times: Region  # Of the training period,
    library: np.ndarray  # and their patterns, [time, value].
    predictors: Fields
    mean: np.ndarray
    scale: np.ndarray

    def of(self, region: Region) -> np.ndarray:
        """`[time, case, value]`. A gap is taken for average weather."""
        return np.nan_to_num((_block_means(region, self.predictors) - self.mean) * self.scale)


def fit_patterns(training: Region, predictors: Fields) -> Patterns:
    times = training.at_most(MOST_TIMES)
    values = np.concatenate([one_case_each(chunk, _block_means(chunk, predictors)) for chunk in times.chunks()])
    known = np.ma.masked_invalid(values, copy=False)
    mean, spread = known.mean(axis=0, dtype=float).filled(0), known.std(axis=0, dtype=float).filled(0)
    # A cell that was all but dry in training would make any rain there look like the strangest weather.
    by_cell = spread.reshape(-1, len(predictors))
    spread = np.maximum(by_cell, np.sqrt(np.mean(by_cell**2, axis=0)) / 2).ravel()
    scale = 1 / np.where(spread > 1e-6 * np.abs(mean), spread, np.inf)  # A constant says nothing.
    mean, scale = mean.astype(np.float32), scale.astype(np.float32)
    return Patterns(times, np.nan_to_num((values - mean) * scale), predictors, mean, scale)


def _block_means(region: Region, predictors: Fields) -> np.ndarray:
    values, is_rain = region.predictors(predictors), [name in RAIN_FIELDS for name in predictors]
    hours = region.target.nominal_hours
    values[..., is_rain] = np.log1p(values[..., is_rain] * hours)
    side = math.ceil(math.sqrt(math.prod(values.shape[2:]) / LONGEST))
    sums = np.stack([np.nan_to_num(values), ~np.isnan(values)])
    for axis in 3, 4:
        sums = np.add.reduceat(sums, np.arange(0, sums.shape[axis], side), axis)
    return (sums[0] / np.where(sums[1], sums[1], np.nan)).reshape(*values.shape[:2], -1)


@dataclasses.dataclass(frozen=True)
class Analogues:
    patterns: Patterns
    weights: np.ndarray  # Of the squared difference in each value of a pattern.
    lengths: np.ndarray  # [time]: the weighted squares of the library's patterns.
    held: np.ndarray | None  # [time, H, W]
    climatology: Climatology

    def __call__(self, pattern: np.ndarray, members: int, rng: np.random.Generator) -> np.ndarray:
        """Gaps are filled from the next nearest times, and at last from the climatology."""
        distances = self.lengths - 2 * self.patterns.library @ (self.weights * pattern)  # Squared, less a constant.
        first, *others = np.resize(np.argsort(distances, kind="stable"), (ROUNDS, members))
        ensemble = self._rain(first)
        for times in others:
            if len(lacking := np.flatnonzero([(np.isnan(m) & self.climatology.ever_observed).any() for m in ensemble])):
                for member, spare in zip(lacking, self._rain(times[lacking]), strict=True):
                    np.copyto(ensemble[member], spare, where=np.isnan(ensemble[member]))
        for field in ensemble:
            np.copyto(field, self.climatology.rain[rng.integers(len(self.climatology.rain))], where=np.isnan(field))
        return ensemble

    def _rain(self, times: np.ndarray) -> np.ndarray:
        return read_observed(self.patterns.times[times]) if self.held is None else self.held[times]


def fit_analogues(patterns: Patterns, climatology: Climatology) -> Analogues:
    by_predictor = [RAIN_WEIGHT**2 if name in RAIN_FIELDS else 1 for name in patterns.predictors]
    weights, times = np.resize(np.array(by_predictor, np.float32), len(patterns.mean)), patterns.times
    held = read_observed(times) if len(times) * math.prod(times.grid.shape) <= HELD_VALUES else None
    return Analogues(patterns, weights, patterns.library**2 @ weights, held, climatology)
