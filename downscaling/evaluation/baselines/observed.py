"""The baselines that reuse observed rain: the climatology, quantile mapping and analogues. All rain is in mm/h."""

import math
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from downscaling.cf.units import RAIN_UNITS
from downscaling.data.grid import nearest_cells
from downscaling.data.region import Region
from downscaling.data.schema import COARSE_RAIN, RAIN_FIELDS, Fields
from downscaling.errors import InputError
from downscaling.layers import upsample

SAMPLE_VALUES = 6 * 10**7  # At most this many fine cells of the training split are held at once.
MOST_SAMPLES = 24
PATTERN_LENGTH = 1024  # A larger grid is averaged over blocks until its pattern is about this long.
MOST_TIMES = 20_000
RAIN_WEIGHT = 3.0  # The weight of coarse rain in the distance between patterns. Other predictors have 1.
HELD_VALUES = 2**25  # The rain of a larger training split is not held, but read when it is needed.
ROUNDS = 3  # A member's gaps are filled from the other times among this many.

_upsample = jax.jit(upsample, static_argnums=1)


def has_coarse_rain(region: Region) -> bool:
    return all(COARSE_RAIN in file.predictors for file in region.files)


def coarse_rain(region: Region) -> np.ndarray:
    """Returns `[time, case, h, w]`. Gaps count as dry, so that every baseline is scored on the model's cells."""
    return np.nan_to_num(region.predictors({COARSE_RAIN: RAIN_UNITS})[..., 0])


def bilinear(rain: np.ndarray, factor: int) -> np.ndarray:
    return np.asarray(_upsample(rain[None, :, :, None], factor))[0, :, :, 0]


def one_case_each(region: Region, cases: np.ndarray) -> np.ndarray:
    """Returns one entry of `[time, case or run, ...]` for each time. The date chooses it, not the order of storage."""
    hashes = np.array([zlib.crc32(stamp.encode()) for stamp in region.stamps])
    return cases[np.arange(len(region)), hashes % len(region.case_labels) % cases.shape[1]]


def observed_in_turn(region: Region) -> Iterator[np.ndarray]:
    return (rain for chunk in region.chunks() for rain in one_case_each(chunk, chunk.targets()))


def interpolated_in_turn(region: Region) -> Iterator[np.ndarray]:
    fields = (rain for chunk in region.chunks() for rain in one_case_each(chunk, coarse_rain(chunk)))
    return (bilinear(rain, region.grid.factor) for rain in fields)


def _stacked(fields_of: Callable[[Region], Iterator[np.ndarray]], region: Region) -> np.ndarray:
    return np.fromiter(fields_of(region), (np.float32, region.grid.shape), len(region))  # `np.stack` holds two copies.


def _samples(training: Region) -> list[Region]:
    """Assigns the times at random to samples that each fit in memory."""
    size = min(len(training), max(1, SAMPLE_VALUES // math.prod(training.grid.shape)))
    count = min(len(training) // size, MOST_SAMPLES)
    times = np.random.default_rng(0).permutation(len(training))[: count * size]
    return [training[np.sort(sample)] for sample in times.reshape(count, size)]


class Climatology(NamedTuple):
    rain: np.ndarray  # [time, H, W], with no gaps
    ever_observed: np.ndarray  # [H, W]

    def quantile(self, level: float) -> float:
        cells = np.flatnonzero(self.ever_observed)
        cells = cells[:: math.ceil(len(cells) * len(self.rain) / 2**23)]
        return float(np.quantile(self.rain.reshape(len(self.rain), -1)[:, cells], level))


def fit_climatology(training: Region) -> Climatology:
    return _without_gaps(_samples(training)[0])


def _without_gaps(sample: Region) -> Climatology:
    """Fills each gap with its cell's value at another time, or else from the nearest cell that was ever observed."""
    rain, rng = _stacked(observed_in_turn, sample), np.random.default_rng(0)
    for row in rain.swapaxes(0, 1):
        gaps = np.isnan(row)
        times, cells = np.nonzero(gaps & ~gaps.all(axis=0))
        row[times, cells] = np.sort(row, axis=0)[rng.integers((~gaps).sum(axis=0)[cells]), cells]  # NaN sorts last.
    never = np.isnan(rain[0])
    if never.all():
        raise InputError(f"Too little of the training split of {sample.source} is observed. Drop its empty times.")
    rows, columns = nearest_cells(never)[:, never]
    for field in rain:
        field[never] = field[rows, columns]
    return Climatology(rain, ~never)


def fit_quantile_mapping(training: Region) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function that replaces interpolated rain by the observed value of the same rank in each cell."""
    samples = _samples(training)
    forecast, observed = np.zeros((2, *training.grid.shape, len(samples[0])), np.float32)  # [H, W, rank]
    for sample in samples:  # Their sorted values are averaged.
        _add_sorted(forecast, _stacked(interpolated_in_turn, sample), len(samples))
        _add_sorted(observed, _without_gaps(sample).rain, len(samples))

    def mapping(rain: np.ndarray) -> np.ndarray:
        below, not_above = (compare(forecast, rain[..., None]).sum(axis=-1) for compare in (np.less, np.less_equal))
        # Ties take their middle rank. A value between two ranks takes the mean of the observations at those.
        ranks = np.stack([below + not_above - 1, below + not_above], axis=-1) // 2
        return np.take_along_axis(observed, ranks.clip(0, observed.shape[-1] - 1), axis=-1).mean(axis=-1)

    return mapping


def _add_sorted(table: np.ndarray, fields: np.ndarray, count: int) -> None:
    for y, row in enumerate(table):  # Sorting one row at a time makes no second copy of the sample.
        row += np.sort(fields[:, y].T, axis=-1) / count


class Patterns(NamedTuple):
    """A pattern is the weather of one time as a vector: every predictor in every coarse cell, standardised."""

    times: Region  # These come from the training split.
    library: np.ndarray  # The pattern of each of `times`, [time, value].
    predictors: Fields
    mean: np.ndarray
    scale: np.ndarray
    hours: float  # Rain is taken as a depth over this many hours, whatever the units of another region imply.

    def of(self, region: Region) -> np.ndarray:
        """Returns the patterns of a region, `[time, case, value]`. A gap counts as average weather."""
        return np.nan_to_num((_block_means(region, self.predictors, self.hours) - self.mean) * self.scale)


def fit_patterns(training: Region, predictors: Fields) -> Patterns:
    times, hours = training.random_subset(MOST_TIMES), training.target.nominal_hours
    values = np.concatenate([one_case_each(part, _block_means(part, predictors, hours)) for part in times.chunks()])
    known = np.ma.masked_invalid(values, copy=False)
    mean, spread = known.mean(axis=0, dtype=float).filled(0), known.std(axis=0, dtype=float).filled(0)
    # A cell that was almost always dry in training would make any rain there look extremely unusual.
    by_cell = spread.reshape(-1, len(predictors))
    spread = np.maximum(by_cell, np.sqrt(np.mean(by_cell**2, axis=0)) / 2).ravel()
    scale = 1 / np.where(spread > 1e-6 * np.abs(mean), spread, np.inf)  # A constant value gets no weight.
    mean, scale = mean.astype(np.float32), scale.astype(np.float32)
    return Patterns(times, np.nan_to_num((values - mean) * scale), predictors, mean, scale, hours)


def _block_means(region: Region, predictors: Fields, hours: float) -> np.ndarray:
    values, is_rain = region.predictors(predictors), [name in RAIN_FIELDS for name in predictors]
    values[..., is_rain] = np.log1p(values[..., is_rain] * hours)
    side = math.ceil(math.sqrt(math.prod(values.shape[2:]) / PATTERN_LENGTH))
    sums = np.stack([np.nan_to_num(values), ~np.isnan(values)])
    for axis in 3, 4:
        sums = np.add.reduceat(sums, np.arange(0, sums.shape[axis], side), axis)
    return (sums[0] / np.where(sums[1], sums[1], np.nan)).reshape(*values.shape[:2], -1)


def fit_analogues(patterns: Patterns, climatology: Climatology) -> Callable[..., np.ndarray]:
    """Returns a function that gives the observed rain of the training times whose patterns are nearest to one."""
    by_predictor = [RAIN_WEIGHT**2 if name in RAIN_FIELDS else 1 for name in patterns.predictors]
    weights, times = np.resize(np.array(by_predictor, np.float32), len(patterns.mean)), patterns.times
    held = _stacked(observed_in_turn, times) if len(times) * math.prod(times.grid.shape) <= HELD_VALUES else None
    squared_lengths = patterns.library**2 @ weights

    def rain_at(rows: np.ndarray) -> np.ndarray:
        return _stacked(observed_in_turn, times[rows]) if held is None else held[rows]

    def draw(pattern: np.ndarray, members: int, rng: np.random.Generator) -> np.ndarray:
        distances = squared_lengths - 2 * patterns.library @ (weights * pattern)  # They are squared, minus a constant.
        first, *others = np.resize(np.argsort(distances, kind="stable"), (ROUNDS, members))
        ensemble = rain_at(first)
        for rows in others:  # Gaps are filled from the next nearest times, and finally from the climatology.
            if len(lacking := np.flatnonzero([(np.isnan(m) & climatology.ever_observed).any() for m in ensemble])):
                for member, spare in zip(lacking, rain_at(rows[lacking]), strict=True):
                    np.copyto(ensemble[member], spare, where=np.isnan(ensemble[member]))
        for field in ensemble:
            np.copyto(field, climatology.rain[rng.integers(len(climatology.rain))], where=np.isnan(field))
        return ensemble

    return draw
