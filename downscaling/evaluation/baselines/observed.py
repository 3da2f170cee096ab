"""The coarse forecast's own rain, in mm/h.

The rain of the training period: as a climatology, and as the distribution that coarse rain is mapped to.

The weather of a time as one vector: every predictor in every coarse cell, standardised.

An analogue ensemble: the rain that fell at the training times whose weather was most like this one's.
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
from downscaling.data.schema import COARSE_RAIN, RAIN_FIELDS, Fields
from downscaling.errors import InputError
from downscaling.layers import upsample

_upsample = jax.jit(upsample, static_argnums=1)


SAMPLE_VALUES = 6 * 10**7  # The most fine cells of the training period to hold at once.
MOST_SAMPLES = 24


LONGEST = 1024  # A larger grid is averaged over blocks until its pattern is about this long.
MOST_TIMES = 20_000


RAIN_WEIGHT = 3.0  # Of coarse rain in the distance, against 1 for any other predictor.
HELD_VALUES = 2**25  # The rain of a longer training period is read when it is needed.
ROUNDS = 3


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
