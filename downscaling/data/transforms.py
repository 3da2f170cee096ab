"""The transforms from physical inputs to what a network sees, and the statistics of the inputs in training."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from downscaling.cf import units
from downscaling.cf.times import DAY, HOUR, to_seconds
from downscaling.data.region import Region
from downscaling.data.schema import RAIN_FIELDS, Fields
from downscaling.data.target_transforms import LN10, LogTransform, RootTransform
from downscaling.errors import InputError

SCALED_BY_MAXIMUM = ("cape", "tclw", "tcwv", "tisr", "u700", "v700")  # The scaling "paper" does this.
# A field in these units stays far from zero if its lowest value in training was above this share of its highest.
ABSOLUTE_UNITS = {"K": 0.7, "Pa": 0.4, "m": 0.7, "m2 s-2": 0.7}
PHYSICAL_LIMITS = {"elevation": ("m", -12_000.0, 9_000.0), "land_fraction": ("1", -0.1, 1.1)}

YEAR = 365  # The number of days, without the leap day.
_DAYS_BEFORE_MONTH = np.cumsum([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30])


@dataclasses.dataclass(frozen=True)
class Moments:
    """Statistics of each channel of some images, which can be merged exactly. NaN is ignored."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # The sum of squared deviations from the mean.
    squares_within: np.ndarray  # The sum of squared deviations from each image's own mean.
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, images: np.ndarray) -> "Moments":
        """Returns the moments of `[..., y, x, channel]` images."""
        shape = math.prod(images.shape[:-3]), math.prod(images.shape[-3:-1]), images.shape[-1]
        values = np.ma.masked_invalid(images.reshape(shape).astype(np.float64))
        mean = values.mean(axis=(0, 1)).filled(0)
        return cls(
            count=values.count(axis=(0, 1)),
            mean=mean,
            squares=((values - mean) ** 2).filled(0).sum(axis=(0, 1)),
            squares_within=((values - values.mean(axis=1, keepdims=True)) ** 2).filled(0).sum(axis=(0, 1)),
            low=values.filled(np.inf).min(axis=(0, 1)),
            high=values.filled(-np.inf).max(axis=(0, 1)),
        )

    def merge(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        return Moments(
            count=count,
            mean=self.mean + share * gap,
            squares=self.squares + other.squares + self.count * share * gap**2,
            squares_within=self.squares_within + other.squares_within,
            low=np.minimum(self.low, other.low),
            high=np.maximum(self.high, other.high),
        )


@dataclasses.dataclass(frozen=True)
class Channel:
    """One input of a model. Rain takes the `LogTransform`, and any other field `(max(x, floor) - offset) / scale`."""

    name: str
    units: str
    mean: float  # The mean, `low` and `high` are measured on the training split. The mean fills any gaps.
    low: float
    high: float
    offset: float = 0.0
    scale: float = 1.0
    floor: float | None = None
    is_logarithmic: bool = False  # If true, x is `log10(1 + the field)`.

    def forward(self, values: np.ndarray, rain: LogTransform) -> np.ndarray:
        values = np.where(np.isnan(values), self.mean, values)
        if self.name in RAIN_FIELDS:
            return rain.forward(values)
        values = values if self.floor is None else np.maximum(values, self.floor)
        return ((np.log1p(values) / LN10 if self.is_logarithmic else values) - self.offset) / self.scale

    def scaled_as(self, other: "Channel") -> "Channel":
        """Returns the transform of `other`, which is in the same units, with a range that covers both channels."""
        return dataclasses.replace(other, mean=self.mean, low=min(self.low, other.low), high=max(self.high, other.high))

    def check(self, images: np.ndarray, source: str) -> None:
        """Raises `InputError` for values that only a wrong unit or a fill value explains. Other climates pass."""
        if np.isnan(images).all():
            raise InputError(f"{self.name!r} in {source} is missing everywhere. Fill it.")
        low, high = float(np.nanmin(images)), float(np.nanmax(images))
        least, most = self._plausible_range()
        if low < least or high > most:
            raise InputError(
                f"{self.name!r} in {source} runs from {low:.4g} to {high:.4g} {self.units}, but the model was trained "
                f"on {self.low:.4g} to {self.high:.4g}. Check its units, and that its gaps are NaN or a _FillValue."
            )

    def _plausible_range(self) -> np.ndarray:
        trained = np.array([self.low, self.high])
        if self.name in PHYSICAL_LIMITS and units.converts(self.units, PHYSICAL_LIMITS[self.name][0]):
            limit_units, *limits = PHYSICAL_LIMITS[self.name]
            least, most = units.convert(np.array(limits), limit_units, self.units, self.name)
            return np.array([min(least, self.low), max(most, self.high)])
        for absolute in (known for known in ABSOLUTE_UNITS if units.converts(self.units, known)):
            low, high = units.convert(trained, self.units, absolute, self.name)
            if low > ABSOLUTE_UNITS[absolute] * high > 0:
                return units.convert(np.array([low / 3, high * 1.7]), absolute, self.units, self.name)
        # A short training split may have been almost dry.
        size = 30 * max(*np.abs(trained), 1.0 if self.name in RAIN_FIELDS else 0.0)
        return np.array([-1, 1]) * (size or math.inf)


@dataclasses.dataclass(frozen=True)
class Transforms:
    """How a model's inputs are transformed. `rain` is for the predictors that are rain."""

    rain: LogTransform
    predictors: tuple[Channel, ...]
    static: tuple[Channel, ...]

    def scaled_as(self, other: "Transforms") -> "Transforms":
        """Returns the transforms of `other`, which has the same channels, with the ranges of both."""
        predictors = tuple(map(Channel.scaled_as, self.predictors, other.predictors))
        return Transforms(other.rain, predictors, tuple(map(Channel.scaled_as, self.static, other.static)))

    def forward(self, channels: Sequence[Channel], values: np.ndarray) -> np.ndarray:
        """Transforms `[..., channel]` values, where `channels` is `self.predictors` or `self.static`."""
        result = np.empty(values.shape, np.float32)
        for index, channel in enumerate(channels):
            result[..., index] = channel.forward(values[..., index], self.rain)
        return result


def fields_of(channels: Sequence[Channel]) -> Fields:
    return {channel.name: channel.units for channel in channels}


def fit_root(roots: np.ndarray, scaling: str, source: str) -> RootTransform:
    """Fits the root to -1...1 for the scaling "peak", and otherwise to a mean of 0 and a standard deviation of 0.5.

    Each row of `roots` is the `RegionStatistics.roots` of one region.
    """
    (count, total, squares), most = roots[:, :3].sum(axis=0).tolist(), roots[:, 3].max().item()
    mean = total / count
    std = math.sqrt(max(squares / count - mean**2, 0))
    if std <= 1e-3 * mean:
        raise InputError(f"The rain of {source} never varies in the training split. Check it, or choose other dates.")
    offset, scale = (most / 2, most / 2) if scaling == "peak" else (mean, 2 * std)
    return RootTransform(offset, scale, (mean - offset) / scale, std / scale)


def fit_channels(fields: Fields, moments: Moments, scaling: str, source: str) -> tuple[Channel, ...]:
    """Standardises each field. The scaling "paper" follows Cooper et al., and "peak" maps the highest value to 1."""
    channels = []
    for index, (name, field_units) in enumerate(fields.items()):
        count, mean, squares, within, low, high = (float(part[index]) for part in dataclasses.astuple(moments))
        if not count:
            raise InputError(f"{name!r} in {source} is missing throughout the training split. Fill it or drop it.")
        offset, scale, floor = mean, math.sqrt(squares / count), None
        if scaling == "peak":
            scale = high - mean
        elif scaling == "paper":
            if name in SCALED_BY_MAXIMUM:
                offset, scale = 0.0, max(abs(low), abs(high))
            elif name == "sp" and within > 1e-6 * squares:
                scale = math.sqrt(within / count)
            elif name == "elevation":
                floor = float(units.convert(np.array([5.0]), "m", field_units, f"{name!r} in {source}")[0])
                offset, scale = 0.0, max(high, floor)
            elif name == "land_fraction":
                offset, scale = 0.0, float(units.convert(np.ones(1), "1", field_units, f"{name!r} in {source}")[0])
        if name in RAIN_FIELDS:
            offset, scale = 0.0, 1.0
        elif scale <= 1e-7 * abs(mean):  # The field is constant, to the precision of float32.
            scale = abs(mean) or 1.0
        channels.append(Channel(name, field_units, mean, low, high, offset, scale, floor))
    return tuple(channels)


@dataclasses.dataclass(frozen=True)
class TrainingSummary:
    """What the inputs were like in training. A model keeps this to notice inputs that weather cannot explain.

    The last two fields are indexed by the length of a window (1, 2, 4, ... consecutive times) and then by predictor.
    """

    step_hours: float  # The median step between training times.
    days: tuple[int, ...]  # The days of the year in training, from 0. It is empty if that spans less than a year.
    least_peaks: tuple[tuple[float, ...], ...]  # The minimum over windows of the largest magnitude.
    least_evenness: tuple[tuple[float, ...], ...]  # The minimum over windows of the mean magnitude over the largest.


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
    """Summarises the training splits of all regions, given the `magnitudes` of each."""
    times = [to_seconds(region.times()).values for region in regions]
    steps = np.concatenate([np.diff(one) for one in times])
    has_years = np.ptp(np.concatenate(times)) >= YEAR * DAY
    days = np.unique(np.concatenate([days_of_year(region.stamps) for region in regions])) if has_years else np.zeros(0)
    windows, peaks, evenness, length = [(one[:, :, 0], one[:, :, 1]) for one in series], [], [], 1
    predictors = series[0].shape[-1]
    while windows:
        peak, mean = (np.concatenate(parts, axis=None).reshape(-1, predictors) for parts in zip(*windows, strict=True))
        peaks.append(tuple(peak.min(axis=0).tolist()))
        divisor = np.where(peak > 0, peak, 1)
        ratios = mean / divisor
        evenness.append(tuple(ratios.min(axis=0, where=peak > 0, initial=1).tolist()))
        longer = (pair for pair in windows if len(pair[0]) > length)
        windows = [(np.maximum(p[:-length], p[length:]), (m[:-length] + m[length:]) / 2) for p, m in longer]
        length *= 2
    step_hours = float(np.median(steps)) / HOUR if len(steps) else 0.0
    return TrainingSummary(step_hours, tuple(map(int, days)), tuple(peaks), tuple(evenness))
