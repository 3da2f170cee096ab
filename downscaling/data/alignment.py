"""Checks whether the coarse rain would match the fine rain better if it were shifted in time or flipped."""

import dataclasses
import math
from collections.abc import Collection, Iterator

import numpy as np

from downscaling.cf.units import RAIN_UNITS
from downscaling.data.region import Region
from downscaling.data.schema import COARSE_RAIN

SAMPLE_BLOCKS, BLOCK_LENGTH = 8, 48  # The check reads blocks of consecutive times.
MOST_VALUES = 2**24  # Fewer blocks are read if their coarse rain would have more values than this.
LONGEST_SHIFT = 12  # In time steps.
FLIPS = {"north to south": (1,), "east to west": (2,), "both ways": (1, 2)}
# A forecast's own errors of timing can favour a shift a little, and a short sample can favour anything.
LEAST_GAIN, LEAST_STANDARD_ERRORS, FEWEST_TIMES = 0.05, 3, 6
LEAST_CORRELATION = 0.3  # A shift or a flip must exceed this, since the best of so many may come close by chance.


@dataclasses.dataclass(frozen=True)
class Alignment:
    """The correlation of the coarse and the fine rain, and the `best` one after a shift or flip, named in `fault`."""

    correlation: float
    fault: str = ""
    best: float = math.nan

    def __str__(self) -> str:
        if math.isnan(self.correlation):
            return "There is too little rain to check that the coarse and the fine rain line up."
        found = f"The coarse and the fine rain correlate at {self.correlation:.2f}"
        if self.fault:
            return f"{found}, but at {self.best:.2f} {self.fault}."
        return f"{found}, and no shift or flip is clearly better."


def coarse_rain_among(names: Collection[str]) -> str | None:
    """Returns the predictor to compare the target with, if there is one."""
    return next((name for name in (COARSE_RAIN, "tp") if name in names), None)


def check_alignment(region: Region, name: str = COARSE_RAIN) -> Alignment:
    """Compares the predictor `name` with the target on a sample of the region's times."""
    count = min(max(MOST_VALUES // (BLOCK_LENGTH * math.prod(region.grid.coarse_shape)), 1), SAMPLE_BLOCKS)
    starts = np.linspace(0, max(len(region) - BLOCK_LENGTH, 0), count).astype(int)
    sample = region[np.unique(np.add.outer(starts, np.arange(min(BLOCK_LENGTH, len(region)))))]
    coarse = np.concatenate([chunk.predictors({name: RAIN_UNITS})[:, 0, ..., 0] for chunk in sample.chunks()])
    targets = (runs[0] for chunk in sample.chunks() for runs in chunk.targets())
    fine = np.array([_block_means(rain, region.grid.factor) for rain in targets])
    coarse, fine = _anomalies(coarse), _anomalies(fine)
    found = Alignment(float(_correlation_terms(coarse, fine, ~np.isnan(coarse + fine)).sum()))
    for fault, other in _alternatives(coarse, sample.times().values):
        is_shared = ~np.isnan(coarse + fine + other)
        if (is_used := is_shared.any(axis=(1, 2))).sum() >= FEWEST_TIMES:
            theirs, ours = (_correlation_terms(rain, fine, is_shared)[is_used] for rain in (other, coarse))
            margin = max(LEAST_GAIN, LEAST_STANDARD_ERRORS * np.std(theirs - ours) * math.sqrt(len(ours)))
            if theirs.sum() > max(ours.sum() + margin, LEAST_CORRELATION) and not theirs.sum() <= found.best:
                found = Alignment(found.correlation, fault, float(theirs.sum()))
    return found


def _alternatives(coarse: np.ndarray, times: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    for name, axes in FLIPS.items():
        yield f"with the coarse rain flipped {name}", np.flip(coarse, axes)
    hours = np.asarray(times - times[0]).astype("m8[s]").astype(float) / 3600
    rows, step = {hour: row for row, hour in enumerate(hours.round(4))}, min(np.diff(hours), default=24)
    padded = np.concatenate([coarse, np.full_like(coarse[:1], np.nan)])
    for shift in step * np.r_[-LONGEST_SHIFT:0, 1 : LONGEST_SHIFT + 1]:
        name = f"with the coarse rain of {abs(shift):g} hours {'later' if shift > 0 else 'earlier'}"
        yield name, padded[[rows.get(hour, -1) for hour in (hours + shift).round(4)]]


def _block_means(rain: np.ndarray, factor: int) -> np.ndarray:
    def sums(values: np.ndarray) -> np.ndarray:
        rows = values.reshape(-1, factor, rain.shape[1]).sum(axis=1, dtype=np.float32)
        return rows.reshape(len(rows), -1, factor).sum(axis=2)

    counts = sums(rain >= 0)
    return sums(np.fmax(rain, 0)) / np.where(counts, counts, np.nan)


def _anomalies(rain: np.ndarray) -> np.ndarray:
    """Returns the square root minus each cell's mean, so that neither one storm nor the terrain decides the check."""
    roots = np.ma.masked_invalid(np.sqrt(rain))
    return (roots - roots.mean(axis=0)).filled(np.nan)


def _correlation_terms(a: np.ndarray, b: np.ndarray, is_shared: np.ndarray) -> np.ndarray:
    """Returns what each time adds to the correlation."""
    a, b = np.where(is_shared, a, 0), np.where(is_shared, b, 0)
    return np.sum(a * b, axis=(1, 2)) / (np.linalg.norm(a) * np.linalg.norm(b) or np.nan)
