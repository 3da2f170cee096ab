"""What the inputs were like in training. A model keeps this, to notice inputs that weather cannot explain."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from downscaling.cf.calendars import DAY, HOUR, to_seconds
from downscaling.data.region import Region

YEAR = 365  # In days.
_DAYS_BEFORE_MONTH = np.cumsum([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30])


@dataclasses.dataclass(frozen=True)
class TrainingSummary:
    step_hours: float  # The usual time from one training time to the next.
    days: tuple[int, ...]  # Of the year, from 0. There are none if training did not come round to a second year.
    # For windows of 1, 2, 4, ... consecutive times, and then for each predictor:
    least_peaks: tuple[tuple[float, ...], ...]  # the least of the windows' largest magnitudes,
    least_evenness: tuple[tuple[float, ...], ...]  # and the least ratio of a window's mean magnitude to its largest.


def magnitudes(values: np.ndarray) -> np.ndarray:
    """Returns `[time, case, 2, P]`: the largest and the mean magnitude of each map of `[time, case, h, w, P]`."""
    sizes = np.abs(values.reshape(*values.shape[:2], -1, values.shape[-1]))
    counts = np.maximum(np.sum(~np.isnan(sizes), axis=2), 1)
    return np.stack([np.fmax.reduce(sizes, axis=2, initial=0), np.nansum(sizes, axis=2) / counts], axis=2)


def days_of_year(stamps: np.ndarray) -> np.ndarray:
    """Returns the day of a year of 365 days, from 0, in any calendar."""
    dates = [(int(stamp[5:7]), int(stamp[8:10])) for stamp in stamps.tolist()]
    return np.array([(_DAYS_BEFORE_MONTH[month - 1] + day - 1) % YEAR for month, day in dates])


def summarise_training(regions: Sequence[Region], series: Sequence[np.ndarray]) -> TrainingSummary:
    """Summarises the training periods of all regions, given the `magnitudes` of each."""
    times = [to_seconds(region.times()).values for region in regions]
    steps = np.concatenate([np.diff(one) for one in times])
    has_years = np.ptp(np.concatenate(times)) >= YEAR * DAY
    days = np.unique(np.concatenate([days_of_year(region.stamps) for region in regions])) if has_years else np.zeros(0)
    windows, peaks, evenness, length = [(one[:, :, 0], one[:, :, 1]) for one in series], [], [], 1
    while windows:
        peak, mean = (
            np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts]) for parts in zip(*windows, strict=True)
        )
        peaks.append(tuple(peak.min(axis=0).tolist()))
        evenness.append(tuple(np.min(mean / np.where(peak > 0, peak, 1), axis=0, where=peak > 0, initial=1).tolist()))
        longer = (pair for pair in windows if len(pair[0]) > length)
        windows = [(np.maximum(p[:-length], p[length:]), (m[:-length] + m[length:]) / 2) for p, m in longer]
        length *= 2
    step_hours = float(np.median(steps)) / HOUR if len(steps) else 0.0
    return TrainingSummary(step_hours, tuple(map(int, days)), tuple(peaks), tuple(evenness))
