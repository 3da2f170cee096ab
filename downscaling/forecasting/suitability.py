"""Refuses new inputs that are unlike those of training in a way that weather cannot explain.

A stored model skips each check for which it lacks the facts.
"""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from downscaling.cf import units
from downscaling.cf.calendars import HOUR, shortest_step, to_seconds
from downscaling.cf.periods import same_period
from downscaling.data.form import RAIN_FIELDS
from downscaling.data.paired import Paired
from downscaling.data.region import Region
from downscaling.data.summary import YEAR, TrainingSummary, days_of_year, magnitudes
from downscaling.data.transforms import Channel, fields_of
from downscaling.errors import InputError
from downscaling.forecasting.site import Site
from downscaling.settings import Allowed

LARGEST_CELL_RATIO = 1.5
FARTHEST_DAYS = 45  # From any day of the year that training had.
# A wrong unit makes values 1,000 to 86,400 times too small. Anything smaller than the second share is a rounding of 0.
TOO_SMALL, NOTHING = 1 / 30, 1e-6


def require_period(region: Region, hours: float | None, rain_units: str, predictors: Sequence[Channel]) -> None:
    """Inputs that state no period must at least be able to have the model's. Each time may be in a file of its own."""
    step = (shortest_step(to_seconds(region.times()).values) or math.inf) / HOUR
    for file in region.files:
        if hours and file.period_hours is None:
            _require_period(file, step, hours, rain_units, predictors)


def _require_period(file: Paired, step: float, hours: float, rain_units: str, predictors: Sequence[Channel]) -> None:
    found = [file.units_of(channel.name) for channel in predictors if channel.name in RAIN_FIELDS]
    if not same_period(file.timing.known_hours, hours):
        cause = f"its attributes say that its periods are of {file.timing.known_hours:g} hours"
    elif step < 0.99 * hours:
        cause = f"its times are as little as {step:g} hours apart"
    elif found and hours < 24 <= step and units.implied_period(found[0], None) == 24:
        cause = f"its rain is in {found[0]!r}, as daily rain is"
    elif found and hours >= 24 and math.isinf(step) and _is_per_hour(found[0]) and not _is_per_hour(rain_units):
        cause = f"its rain is in {found[0]!r}, as hourly rain is"
    else:
        return
    raise InputError(
        f"The model was trained on periods of {hours:g} hours. {file.source} has no time bounds, and {cause}. Give "
        f"means or totals over {hours:g} hours. If these are such, add {file.declared.option('period_hours', hours)}."
    )


def _is_per_hour(unit: str) -> bool:
    return bool(re.search(r"\b(h|hrs?|hours?)\b", unit.lower()))


def require_cell_size(region: Region, sites: Mapping[str, Site], allowed: Allowed) -> None:
    trained = [size for site in sites.values() if (size := site.grid.cell_size)]
    size = region.grid.cell_size
    if size and trained and not min(trained) / LARGEST_CELL_RATIO <= size <= max(trained) * LARGEST_CELL_RATIO:
        allowed.require(
            "cell-size",
            f"The fine cells of {region.source} are {size:.3g} km across, and those of training {min(trained):.3g} km. "
            "Regrid the inputs",
        )


def require_static(
    region: Region, site: Site, trained: Sequence[Site], static: Sequence[Channel], allowed: Allowed
) -> None:
    """`trained` has the training sites on the same grid. Packing and rounding may change a field a little."""
    differences = []
    for known in trained:
        tolerance = [2e-3 * max(channel.high - channel.low, abs(channel.high)) for channel in static]
        is_same = np.isclose(site.static, known.static, 1e-3, tolerance, equal_nan=True).all(axis=(0, 1))
        differences.append([channel.name for channel, same in zip(static, is_same, strict=True) if not same])
    if differences and all(differences):
        allowed.require(
            "static",
            f"{differences[0][0]!r} in {region.source} is not the field that the model was trained with on this grid. "
            "Leave it out, and the model uses its own",
        )


def require_season(region: Region, summary: TrainingSummary, allowed: Allowed) -> None:
    if not summary.days:
        return
    apart = np.abs(np.arange(YEAR)[:, None] - np.array(summary.days))
    distances = np.minimum(apart, YEAR - apart).min(axis=1)[days_of_year(region.stamps)]
    if distances.max() > FARTHEST_DAYS:
        allowed.require(
            "season",
            f"{region.stamps[distances.argmax()][:10]} in {region.source} is {distances.max()} days from the nearest "
            "date of the year in training, so the model does not know that season. Train on that season too",
        )


def usual_gaps(site: Site, sites: Mapping[str, Site]) -> np.ndarray | None:
    """Returns where training had gaps: `[h, w, P]` on one of its own grids, and `[P]` for anywhere on another."""
    known = [one.ever_missing.any(axis=(0, 1)) for one in sites.values() if one.ever_missing is not None]
    return np.any(known, axis=0) if site.ever_missing is None and known else site.ever_missing


def require_values(
    region: Region, predictors: Sequence[Channel], summary: TrainingSummary, gaps: np.ndarray | None, allowed: Allowed
) -> None:
    """Reads the inputs for new gaps and for values that are too small. `gaps` is what `usual_gaps` gives."""
    parts = []
    for chunk in region.chunks():
        values = chunk.predictors(fields_of(predictors))
        parts.append(magnitudes(values))
        if gaps is not None and len(new := np.argwhere(np.isnan(values) & ~gaps)):
            name = predictors[int(new[0, -1])].name
            allowed.require(
                "gaps",
                f"{name!r} in {region.files[chunk.places[new[0, 0], 0]].source} has gaps at "
                f"{chunk.stamps[new[0, 0]]}, in cells that had none in training. Fill them",
            )
    sizes, owners = np.concatenate(parts), region.places[:, 0]
    _require_large_enough(region, sizes, predictors, summary, allowed)
    for number in np.unique(owners) if np.ptp(owners) else []:  # One file among sound ones may have a wrong unit.
        _require_large_enough(region[owners == number], sizes[owners == number], predictors, summary, allowed)


def _require_large_enough(
    times: Region, sizes: np.ndarray, predictors: Sequence[Channel], summary: TrainingSummary, allowed: Allowed
) -> None:
    """A dry spell has few wet cells, or is like a dry spell of training. Values in a wrong unit are neither."""
    # Times that are closer together than those of training show less weather than as many of training's did.
    span = np.ptp(to_seconds(times.times()).values) / HOUR
    count = min(len(set(times.stamps)), 1 + span / summary.step_hours if summary.step_hours else 1)
    level = min(int(math.log2(count)), len(summary.least_peaks) - 1)
    peaks, means = sizes[:, :, 0].max(axis=(0, 1)), sizes[:, :, 1].mean(axis=(0, 1))
    evenness = np.min(summary.least_evenness[level:], axis=0)
    for channel, peak, mean, least, even in zip(
        predictors, peaks, means, summary.least_peaks[level], evenness, strict=True
    ):
        is_constant_rain = channel.name in RAIN_FIELDS and np.isclose(mean, peak)  # As packing leaves dry cells.
        if NOTHING * least < peak < TOO_SMALL * least and mean >= even * peak / 2 and not is_constant_rain:
            source, window = times.files[times.places[0, 0]].source, f"any {2**level} times" if level else "any time"
            allowed.require(
                "small-values",
                f"{channel.name!r} in {source} is at most {peak:.3g} {channel.units}, but in {window} of training it "
                f"reached {least:.3g} or more. Its units are most likely wrong, as when m is labelled mm. Correct them",
            )
