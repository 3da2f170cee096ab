"""The place that a forecast is for, and what a model remembers of it from training.

Refuses new inputs that are unlike those of training in a way that weather cannot explain.

A stored model skips each check for which it lacks the facts.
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
FARTHEST_DAYS = 45  # From any day of the year that training had.
# A wrong unit makes values 1,000 to 86,400 times too small. Anything smaller than the second share is a rounding of 0.
TOO_SMALL, NOTHING = 1 / 30, 1e-6


@dataclasses.dataclass(frozen=True)
class Domain:
    grid: NestedGrid
    static: np.ndarray  # [H, W, S], in the model's units
    cells: np.ndarray | None = None  # [H, W]: see `Family.numbers_cells`.
    ever_observed: np.ndarray | None = None  # [H, W], in training. Earlier models lack this and the next.
    ever_missing: np.ndarray | None = None  # [h, w, P]: where each predictor had a gap in training.

    @property
    def modelled(self) -> np.ndarray | None:
        """`[H, W]`: the cells that the network draws, or None if it draws them all."""
        return None if self.cells is None or (self.cells >= 0).all() else self.cells >= 0

    @functools.cached_property
    def nearest_modelled(self) -> np.ndarray | None:
        """`[2, H, W]`: for each cell, the row and the column of the nearest that the network draws; or None."""
        return None if self.modelled is None else nearest_cells(~self.modelled)

    def is_at(self, grid: NestedGrid, static: np.ndarray) -> bool:
        """With no coordinates to tell by, the shape and the static fields must do."""
        matches = self.grid.matches(grid)
        return np.allclose(self.static, static, 1e-3, 1e-3, equal_nan=True) if matches is None else matches


def find_domain(region: Region, domains: Mapping[str, Domain], static: Fields, is_tied: bool) -> Domain:
    """What the inputs lack of the fine grid comes from the training domain with the same coordinates.

    A model that `is_tied` to its `domains` refuses any other.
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
        raise _elsewhere(region, domains)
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
        raise _elsewhere(region, domains)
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


def _elsewhere(region: Region, domains: Mapping[str, Domain]) -> InputError:
    trained = "; ".join(f"{name}: {domain.grid.describe()}" for name, domain in domains.items())
    return InputError(
        f"The grid of {region.source} ({region.grid.describe()}) is not one that the model learnt its location map on "
        f"({trained}). Regrid the inputs, or train a model with --config.model.location_channels=0, which takes any."
    )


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
    """`trained` has the training domains on the same grid. Packing and rounding may change a field a little."""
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
