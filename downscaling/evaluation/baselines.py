"""The simple forecasts that a model must beat. They are fitted on the training period alone, and work in mm/h."""

import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np

from downscaling.data.form import COARSE_RAIN
from downscaling.data.grid import nearest_cells
from downscaling.data.region import Region
from downscaling.data.units import RAIN_UNITS
from downscaling.errors import InputError
from downscaling.forecasting.members import case_key
from downscaling.layers import upsample

SAMPLE_VALUES = 10**8  # The most fine cells of the training period to hold at once.
MOST_SAMPLES = 16

_upsample = jax.jit(upsample, static_argnums=1)


@dataclasses.dataclass(frozen=True)
class QuantileMap:
    """For each cell, sorted interpolated rain and sorted observed rain, `[H, W, rank]`."""

    forecast: np.ndarray
    observed: np.ndarray

    def __call__(self, rain: np.ndarray) -> np.ndarray:
        """The observed value of the same rank; of the middle rank, where there are ties."""
        below, not_above = (
            compare(self.forecast, rain[..., None]).sum(axis=-1) for compare in (np.less, np.less_equal)
        )
        # A new value lies between two ranks, and takes the mean of the observations at those.
        ranks = np.stack([below + not_above - 1, below + not_above], axis=-1) // 2
        return np.take_along_axis(self.observed, ranks.clip(0, self.observed.shape[-1] - 1), axis=-1).mean(axis=-1)


@dataclasses.dataclass(frozen=True)
class Baselines:
    past_rain: np.ndarray  # [time, H, W], with no gaps
    quantile_map: QuantileMap | None  # None if the dataset has no coarse rain.

    def forecasts(self, region: Region, members: int, seed: int) -> Iterator[dict[str, np.ndarray]]:
        """For each case in turn, each baseline's `[M, H, W]`. Only the climatology has more than one member."""
        zeros = np.zeros((1, *region.grid.shape), np.float32)
        for chunk in region.chunks():
            coarse = None if self.quantile_map is None else coarse_rain(chunk)
            for time, stamp in enumerate(chunk.stamps.tolist()):
                rng = np.random.default_rng(case_key(seed, stamp))
                climatology = self.past_rain[rng.choice(len(self.past_rain), members, members > len(self.past_rain))]
                for case in range(len(region.first.case_labels)):
                    forecasts = {"zeros": zeros, "climatology": climatology}
                    if self.quantile_map and coarse is not None:
                        rain = bilinear(coarse[time, case], region.grid.factor)
                        forecasts |= {"bilinear": rain[None], "quantile_mapping": self.quantile_map(rain)[None]}
                    yield forecasts


def fit_baselines(training: Region) -> Baselines:
    """A period too large for memory is dealt into samples at random, and their sorted values are averaged."""
    size = min(len(training), max(1, SAMPLE_VALUES // math.prod(training.grid.shape)))
    has_coarse_rain = all(COARSE_RAIN in file.predictors for file in training.files)
    count = min(len(training) // size, MOST_SAMPLES) if has_coarse_rain else 1
    rng = np.random.default_rng(0)
    samples = [
        training[np.sort(times)] for times in rng.permutation(len(training))[: count * size].reshape(count, size)
    ]
    if not has_coarse_rain:
        return Baselines(_gapless_rain(samples[0], rng), None)
    forecast, observed = np.zeros((2, *training.grid.shape, size), np.float32)
    for sample in samples:
        cases = coarse_rain(sample)
        one_case_a_time = cases[np.arange(size), rng.integers(cases.shape[1], size=size)]
        _add_sorted(forecast, np.stack([bilinear(rain, training.grid.factor) for rain in one_case_a_time]), count)
        past_rain = _gapless_rain(sample, rng)
        _add_sorted(observed, past_rain, count)
    return Baselines(past_rain, QuantileMap(forecast, observed))


def coarse_rain(region: Region) -> np.ndarray:
    """`[time, case, h, w]`. Gaps count as dry, so that every baseline is scored on the model's cells."""
    return np.nan_to_num(region.predictors({COARSE_RAIN: RAIN_UNITS})[..., 0])


def bilinear(rain: np.ndarray, factor: int) -> np.ndarray:
    return np.asarray(_upsample(rain[None, :, :, None], factor))[0, :, :, 0]


def _add_sorted(table: np.ndarray, fields: np.ndarray, count: int) -> None:
    for y, row in enumerate(table):  # By rows, so that no second copy of the sample is made.
        row += np.sort(fields[:, y].T, axis=-1) / count


def _gapless_rain(sample: Region, rng: np.random.Generator) -> np.ndarray:
    """Each gap takes its cell's value at another time. A cell that was never observed copies the nearest that was."""
    runs = (targets for chunk in sample.chunks() for targets in chunk.targets())
    rain = np.stack([targets[time % len(targets)].copy() for time, targets in enumerate(runs)])  # Each run in turn.
    for y in range(rain.shape[1]):
        row = rain[:, y]
        gaps = np.isnan(row)
        times, cells = np.nonzero(gaps & ~gaps.all(axis=0))
        row[times, cells] = np.sort(row, axis=0)[rng.integers((~gaps).sum(axis=0)[cells]), cells]  # NaN sorts last.
    never = np.isnan(rain[0])
    if never.all():
        raise InputError(f"Too little of the training period of {sample.source} is observed. Drop its empty times.")
    rows, columns = nearest_cells(never)
    rain[:, never] = rain[:, rows[never], columns[never]]
    return rain
