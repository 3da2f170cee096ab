"""The coarse forecast's own rain, in mm/h.

The rain of the training period: as a climatology, and as the distribution that coarse rain is mapped to.
"""

import dataclasses
import math
import zlib
from collections.abc import Iterator

import jax
import numpy as np

from downscaling.cf.units import RAIN_UNITS
from downscaling.data.grid import nearest_cells
from downscaling.data.region import Region
from downscaling.data.schema import COARSE_RAIN
from downscaling.errors import InputError
from downscaling.layers import upsample

_upsample = jax.jit(upsample, static_argnums=1)


SAMPLE_VALUES = 6 * 10**7  # The most fine cells of the training period to hold at once.
MOST_SAMPLES = 24


def has_coarse_rain(region: Region) -> bool:
    return all(COARSE_RAIN in file.predictors for file in region.files)


def coarse_rain(region: Region) -> np.ndarray:
    """`[time, case, h, w]`. Gaps count as dry, so that every baseline is scored on the model's cells."""
    return np.nan_to_num(region.predictors({COARSE_RAIN: RAIN_UNITS})[..., 0])


def bilinear(rain: np.ndarray, factor: int) -> np.ndarray:
    return np.asarray(_upsample(rain[None, :, :, None], factor))[0, :, :, 0]


@dataclasses.dataclass(frozen=True)
class Climatology:
    rain: np.ndarray  # [time, H, W], with no gaps
    ever_observed: np.ndarray  # [H, W]

    def __call__(self, members: int, rng: np.random.Generator) -> np.ndarray:
        return self.rain[rng.choice(len(self.rain), members, members > len(self.rain))]

    def quantile(self, level: float) -> float:
        cells = np.flatnonzero(self.ever_observed)
        cells = cells[:: math.ceil(len(cells) * len(self.rain) / 2**23)]
        return float(np.quantile(self.rain.reshape(len(self.rain), -1)[:, cells], level))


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


def fit_climatology(training: Region) -> Climatology:
    return _gapless(_samples(training)[0])


def fit_quantile_map(training: Region) -> QuantileMap:
    """The sorted values of several samples are averaged."""
    samples = _samples(training)
    forecast, observed = np.zeros((2, *training.grid.shape, len(samples[0])), np.float32)
    for sample in samples:
        _add_sorted(forecast, _stacked(interpolated_in_turn(sample), sample), len(samples))
        _add_sorted(observed, _gapless(sample).rain, len(samples))
    return QuantileMap(forecast, observed)


def one_case_each(region: Region, cases: np.ndarray) -> np.ndarray:
    """One entry of `[time, case or run, ...]` for each time, chosen by its date and not by where it is stored."""
    lots = np.array([zlib.crc32(stamp.encode()) for stamp in region.stamps])
    return cases[np.arange(len(region)), lots % len(region.case_labels) % cases.shape[1]]


def observed_in_turn(region: Region) -> Iterator[np.ndarray]:
    return (rain for chunk in region.chunks() for rain in one_case_each(chunk, chunk.targets()))


def interpolated_in_turn(region: Region) -> Iterator[np.ndarray]:
    fields = (rain for chunk in region.chunks() for rain in one_case_each(chunk, coarse_rain(chunk)))
    return (bilinear(rain, region.grid.factor) for rain in fields)


def read_observed(region: Region) -> np.ndarray:
    """`[time, H, W]`."""
    return _stacked(observed_in_turn(region), region)


def _stacked(fields: Iterator[np.ndarray], region: Region) -> np.ndarray:
    return np.fromiter(fields, (np.float32, region.grid.shape), len(region))  # `np.stack` would hold two copies.


def _samples(training: Region) -> list[Region]:
    """A period too large for memory is dealt into samples at random."""
    size = min(len(training), max(1, SAMPLE_VALUES // math.prod(training.grid.shape)))
    count = min(len(training) // size, MOST_SAMPLES)
    times = np.random.default_rng(0).permutation(len(training))[: count * size]
    return [training[np.sort(sample)] for sample in times.reshape(count, size)]


def _add_sorted(table: np.ndarray, fields: np.ndarray, count: int) -> None:
    for y, row in enumerate(table):  # By rows, so that no second copy of the sample is made.
        row += np.sort(fields[:, y].T, axis=-1) / count


def _gapless(sample: Region) -> Climatology:
    """Each gap takes its cell's value at another time. A cell that was never observed copies the nearest that was."""
    rain, rng = read_observed(sample), np.random.default_rng(0)
    for y in range(rain.shape[1]):
        row = rain[:, y]
        gaps = np.isnan(row)
        times, cells = np.nonzero(gaps & ~gaps.all(axis=0))
        row[times, cells] = np.sort(row, axis=0)[rng.integers((~gaps).sum(axis=0)[cells]), cells]  # NaN sorts last.
    never = np.isnan(rain[0])
    if never.all():
        raise InputError(f"Too little of the training period of {sample.source} is observed. Drop its empty times.")
    rows, columns = nearest_cells(never)[:, never]
    for field in rain:
        field[never] = field[rows, columns]
    return Climatology(rain, ~never)
