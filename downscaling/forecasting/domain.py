"""The domain of a forecast, and the checks that refuse inputs unlike those of training.

The checks refuse only what weather cannot explain. An older model skips each one for which it lacks the statistics.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from downscaling.cf import units
from downscaling.cf.periods import same_period
from downscaling.cf.times import HOUR, shortest_step, to_seconds
from downscaling.data.grid import NestedGrid, nearest_cells
from downscaling.data.paired import Paired
from downscaling.data.region import Region
from downscaling.data.schema import FINE, RAIN_FIELDS, Fields
from downscaling.data.transforms import YEAR, Channel, TrainingSummary, days_of_year, fields_of, magnitudes
from downscaling.errors import InputError
from downscaling.settings import Allowed

LARGEST_CELL_RATIO = 1.5
FARTHEST_DAYS = 45  # A date may be this far from the nearest day of the year in training.
# A wrong unit makes values 1,000 to 86,400 times too small. A share below `NEGLIGIBLE` is a rounding error of 0.
TOO_SMALL, NEGLIGIBLE = 1 / 30, 1e-6


@dataclasses.dataclass(frozen=True)
class Domain:
    """A place that a model forecasts for, with what the model has stored about it from training."""

    grid: NestedGrid
    static: np.ndarray  # [H, W, S], in the model's units
    cells: np.ndarray | None = None  # [H, W]; see `Family.takes_cells`.
    ever_observed: np.ndarray | None = None  # The cells that were observed in training, [H, W].
    ever_missing: np.ndarray | None = None  # Each predictor's gaps in training, [h, w, P]. Older models lack both.

    @property
    def modelled(self) -> np.ndarray | None:
        """The mask `[H, W]` of the cells that the network draws, or None if it draws them all."""
        return None if self.cells is None or (self.cells >= 0).all() else self.cells >= 0

    @functools.cached_property
    def nearest_modelled(self) -> np.ndarray | None:
        """The row and the column of the nearest modelled cell to each cell, `[2, H, W]`; or None."""
        return None if self.modelled is None else nearest_cells(~self.modelled)

    def is_at(self, grid: NestedGrid, static: np.ndarray) -> bool:
        """Returns whether this is the same place. Without coordinates, it compares the shape and the static fields."""
        matches = self.grid.matches(grid)
        return np.allclose(self.static, static, 1e-3, 1e-3, equal_nan=True) if matches is None else matches


def find_domain(region: Region, domains: Mapping[str, Domain], static: Fields, is_tied: bool) -> Domain:
    """Returns the domain of the inputs. A training domain on the same grid supplies any fine fields that they lack.

    A model that `is_tied` to its `domains`, by a location map, refuses any other.
    """
    file = region.files[0]
    known = next((domain for domain in domains.values() if domain.grid.matches(file.grid)), None)
    is_fine = file.grid.factor > 1 and any(domain.grid.shape == file.grid.coarse_shape for domain in domains.values())
    if is_fine and known is None and FINE[0] not in file.dataset.sizes:
        raise InputError(
            f"The one grid of {region.source} has the shape of the model's fine grid. Put the predictors on its coarse "
            "grid; or, if this is a larger region, add the fine grid's coordinates."
        )
    if is_tied and all(domain.grid.matches(file.grid) is False for domain in domains.values()):
        raise _unknown_grid_error(region, domains)
    given = {name: static[name] for name in static if known is None or name in file.dataset}
    file.require({}, given)
    fields = np.empty((*file.grid.shape, len(static)), np.float32) if known is None else known.static.copy()
    fields[..., [name in given for name in static]] = file.read_static(given)
    if known:
        return dataclasses.replace(known, grid=_with_coordinates(file, known.grid), static=fields)
    for domain in domains.values():
        if domain.is_at(file.grid, fields):
            return dataclasses.replace(domain, grid=file.grid, static=fields)
    if is_tied:
        raise _unknown_grid_error(region, domains)
    is_numbered = any(domain.cells is not None for domain in domains.values())
    return Domain(file.grid, fields, np.zeros(file.grid.shape, np.int32) if is_numbered else None)


def _with_coordinates(file: Paired, trained: NestedGrid) -> NestedGrid:
    """Returns the inputs' own grid, or that of training if they have no fine one or no coordinates on it."""
    if FINE[0] not in file.dataset.sizes:
        return trained
    if set(FINE) <= set(file.grid.coords.dims):
        return file.grid
    turned = {dim: slice(None, None, -1) for dim in {*trained.reversed_dims} ^ {*file.grid.reversed_dims}}
    return dataclasses.replace(file.grid, coords=trained.coords.isel(turned, missing_dims="ignore"))


def _unknown_grid_error(region: Region, domains: Mapping[str, Domain]) -> InputError:
    trained = "; ".join(f"{name}: {domain.grid.describe()}" for name, domain in domains.items())
    return InputError(
        f"The grid of {region.source} ({region.grid.describe()}) is not one that the model learnt its location map on "
        f"({trained}). Regrid the inputs, or train a model for any grid with --config.model.location_channels=0."
    )


def require_period(region: Region, hours: float | None, rain_units: str, predictors: Sequence[Channel]) -> None:
    """Raises `InputError` if a file states no accumulation period, and cannot have the model's."""
    step = (shortest_step(to_seconds(region.times()).values) or math.inf) / HOUR  # Each time may have its own file.
    for file in region.files:
        if not hours or file.period_hours is not None:
            continue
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
            continue
        option = file.declared.option("period_hours", hours)
        raise InputError(
            f"The model was trained on periods of {hours:g} hours. {file.source} has no time bounds, and {cause}. "
            f"Give means or totals over {hours:g} hours. If they already are, add {option}."
        )


def _is_per_hour(unit: str) -> bool:
    return bool(re.search(r"\b(h|hrs?|hours?)\b", unit.lower()))


def require_cell_size(region: Region, domains: Mapping[str, Domain], allowed: Allowed) -> None:
    trained = [size for domain in domains.values() if (size := domain.grid.cell_size)]
    size = region.grid.cell_size
    if size and trained and not min(trained) / LARGEST_CELL_RATIO <= size <= max(trained) * LARGEST_CELL_RATIO:
        allowed.require(
            "cell-size",
            f"The fine cells of {region.source} are {size:.3g} km across, and those of training {min(trained):.3g} km. "
            "Regrid the inputs",
        )


def require_static(
    region: Region, domain: Domain, trained: Sequence[Domain], static: Sequence[Channel], allowed: Allowed
) -> None:
    """Raises `InputError` unless the static fields match a `trained` domain's, apart from packing and rounding."""
    differences = []
    for known in trained:
        tolerance = [2e-3 * max(channel.high - channel.low, abs(channel.high)) for channel in static]
        is_same = np.isclose(domain.static, known.static, 1e-3, tolerance, equal_nan=True).all(axis=(0, 1))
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


def usual_gaps(domain: Domain, domains: Mapping[str, Domain]) -> np.ndarray | None:
    """Returns where training had gaps: `[h, w, P]` on one of its own grids, and `[P]` for anywhere on another."""
    known = [one.ever_missing.any(axis=(0, 1)) for one in domains.values() if one.ever_missing is not None]
    return np.any(known, axis=0) if domain.ever_missing is None and known else domain.ever_missing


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
    for number in np.unique(owners) if np.ptp(owners) else []:  # One file alone may have a wrong unit.
        _require_large_enough(region[owners == number], sizes[owners == number], predictors, summary, allowed)


def _require_large_enough(
    times: Region, sizes: np.ndarray, predictors: Sequence[Channel], summary: TrainingSummary, allowed: Allowed
) -> None:
    """Raises `InputError` for values so small that their unit must be wrong, unless they look like a dry spell.

    A dry spell has few wet cells, or is like a dry spell in training.
    """
    # Times that are closer together than those of training vary less, so they count as fewer.
    span = np.ptp(to_seconds(times.times()).values) / HOUR
    count = min(len(set(times.stamps)), 1 + span / summary.step_hours if summary.step_hours else 1)
    level = min(int(math.log2(count)), len(summary.least_peaks) - 1)
    peaks, means = sizes[:, :, 0].max(axis=(0, 1)), sizes[:, :, 1].mean(axis=(0, 1))
    evenness = np.min(summary.least_evenness[level:], axis=0)
    for channel, peak, mean, least, even in zip(
        predictors, peaks, means, summary.least_peaks[level], evenness, strict=True
    ):
        is_constant_rain = channel.name in RAIN_FIELDS and np.isclose(mean, peak)  # Packing does this to dry cells.
        if NEGLIGIBLE * least < peak < TOO_SMALL * least and mean >= even * peak / 2 and not is_constant_rain:
            source, window = times.files[times.places[0, 0]].source, f"any {2**level} times" if level else "any time"
            allowed.require(
                "small-values",
                f"{channel.name!r} in {source} is at most {peak:.3g} {channel.units}, but in {window} of training it "
                f"reached {least:.3g} or more. Its units are most likely wrong, as when m is labelled mm. Correct them",
            )
