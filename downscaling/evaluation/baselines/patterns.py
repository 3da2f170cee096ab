"""The weather of a time as one vector: every predictor in every coarse cell, standardised."""

import dataclasses
import math

import numpy as np

from downscaling.data.form import RAIN_FIELDS
from downscaling.data.paired import Fields
from downscaling.data.region import Region
from downscaling.evaluation.baselines.past import one_case_each

LONGEST = 1024  # A larger grid is averaged over blocks until its pattern is about this long.
MOST_TIMES = 20_000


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
    hours = region.first.nominal_hours
    values[..., is_rain] = np.log1p(values[..., is_rain] * hours)
    side = math.ceil(math.sqrt(math.prod(values.shape[2:]) / LONGEST))
    sums = np.stack([np.nan_to_num(values), ~np.isnan(values)])
    for axis in 3, 4:
        sums = np.add.reduceat(sums, np.arange(0, sums.shape[axis], side), axis)
    return (sums[0] / np.where(sums[1], sums[1], np.nan)).reshape(*values.shape[:2], -1)
