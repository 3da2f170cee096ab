"""The `score` command, which scores any ensemble file against observations, a few dates at a time."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

import verification
import verification.xarray as named
from downscaling.cf import axes, opening, units
from downscaling.cf.declaration import Declaration
from downscaling.cf.times import as_stamps, duration_names
from downscaling.data.region import CHUNK_VALUES
from downscaling.data.splits import recorded_dates, within
from downscaling.errors import InputError
from downscaling.evaluation import scored_variables, tables
from downscaling.evaluation.scorecard import LIMITS, limited
from downscaling.evaluation.scored_variables import PERIOD_END, Variable
from downscaling.runtime import files
from downscaling.runtime.progress import log, progress
from verification import Interval, Tally


@dataclasses.dataclass(frozen=True)
class ScoreOptions:
    declared: Declaration  # This is about the forecast, and `observed` is about the observations.
    observed: Declaration
    member_dim: str | None
    thresholds: tuple[float, ...]
    windows: tuple[int, ...]
    block: int
    fair: bool
    area_weights: bool


def score_files(forecast_path: Path, observed_path: Path, options: ScoreOptions, output: Path | None) -> None:
    """Prints the scores of each lead time or input member separately, and writes them to `output` if it is given."""
    with contextlib.ExitStack() as stack:
        if output:
            files.require_format(output, ".csv")
            stack.enter_context(files.exclusively(output))
            if output.exists():
                raise InputError(f"{output} exists. Remove it, or choose another --output.")
            (partial := stack.enter_context(files.atomically(output))).touch()  # This fails early if it is unwritable.
        dataset, declared = scored_variables.open_scored(forecast_path, options.declared)
        forecast = scored_variables.find_forecast(
            stack.enter_context(dataset), forecast_path, declared, options.member_dim
        )
        dataset, declared = scored_variables.open_scored(observed_path, options.observed)
        dataset = stack.enter_context(dataset)
        if forecast_path.samefile(observed_path):
            dataset = dataset.drop_vars([forecast.array.name])
        observed = scored_variables.find_observations(dataset, observed_path, declared, forecast.array.name)
        forecast, observed = _on_shared_coordinates(forecast, observed)
        results = {}
        for name, case in _observed_cases(files.safe_name(forecast_path.stem), forecast, observed).items():
            results[name] = _score(case, observed, options)
            title = f"{name} ({observed.units})" if observed.units else name
            print(tables.intervals_to_text(title, results[name]), end="\n\n", flush=True)
        print(tables.ABBREVIATIONS)
        if output:
            frame = tables.scores_frame({files.safe_name(observed_path.stem): results})
            partial.write_text(tables.to_csv(frame), encoding="utf-8")


def _observed_cases(name: str, forecast: Variable, observed: Variable) -> dict[str, Variable]:
    """Returns the parts that are scored separately, by name. It skips any, such as a late lead, with no observation."""
    scored_variables.conversion(forecast, observed)  # Its errors say more than a lack of common times would.
    cases = {
        " ".join([name, *(f"{files.safe_name(str(dim))}={label}" for dim, label in labels.items())]): case
        for labels, case in forecast.cases(_case_dims(forecast, observed))
    }
    stamps = {name: _stamps(case, observed) for name, case in cases.items()}
    unobserved = [name for name, pair in stamps.items() if not np.isin(*pair).any()]
    if len(unobserved) == len(cases):
        spans = [f"{min(found)} to {max(found)}" for found in stamps[unobserved[0]]]
        raise InputError(
            f"{forecast.source} ({spans[0]}) and {observed.source} ({spans[1]}) have no time in common. "
            "Check that both are stamped at the same end of their period, in the same time zone."
        )
    if unobserved:
        log.info("No observations were found for %s.", ", ".join(unobserved))
    seen = recorded_dates(forecast.array.attrs, "any", forecast.source)
    times = np.unique(np.concatenate([as_stamps(case.array["time"].values) for case in cases.values()]))
    if count := within(times, seen).sum():
        log.warning("Warning: the forecast's model has seen %d of its times, so their scores are too good.", count)
    _warn_of_unlabelled_points(next(iter(cases.values())), observed)
    return {name: case for name, case in cases.items() if name not in unobserved}


def _on_shared_coordinates(forecast: Variable, observed: Variable) -> tuple[Variable, Variable]:
    """Gives both grids the same dimensions. Latitudes and longitudes then settle where their points are."""
    ours, theirs = (_grid_dims(variable.array) for variable in (forecast, observed))
    if ours and theirs and not {*ours} & {*observed.array.dims, *observed.array.coords} and "lat" not in theirs:
        observed = dataclasses.replace(observed, array=observed.array.rename(dict(zip(theirs, ours, strict=True))))
    if not all({"lat", "lon"} <= set(variable.array.coords) for variable in (forecast, observed)):
        return forecast, observed
    forecast = dataclasses.replace(forecast, array=_snapped(forecast.array, observed.array))
    return _without_mapping(forecast), _without_mapping(observed)


def _without_mapping(variable: Variable) -> Variable:
    mappings = [name for name, coord in variable.array.coords.items() if axes.is_mapping(coord)]
    return dataclasses.replace(variable, array=variable.array.drop_vars(mappings))


def _snapped(array: xr.DataArray, like: xr.DataArray) -> xr.DataArray:
    """Gives a grid the other's latitudes and longitudes, if they are within 1% of a cell. GRIB1 rounds them."""
    for name in {"lat", "lon"} & array.indexes.keys() & like.indexes.keys():
        ours, theirs = array[name].values, np.unique(like[name].values)
        if len(theirs) > 1 and ours.dtype.kind == theirs.dtype.kind == "f":
            nearest = pd.Index(theirs).get_indexer(pd.Index(ours), "nearest", tolerance=np.diff(theirs).min() / 100)
            array = array.assign_coords({name: array[name].copy(data=theirs[nearest])} if nearest.min() >= 0 else {})
    return array


def _grid_dims(array: xr.DataArray) -> list[Any]:
    found = [[dim for dim in array.dims if axes.axes_of(array.coords.to_dataset(), dim) == {axis}] for axis in "yx"]
    return [dims[0] for dims in found] if all(len(dims) == 1 for dims in found) else []


def _warn_of_unlabelled_points(forecast: Variable, observed: Variable) -> None:
    for one, other in (forecast, observed), (observed, forecast):
        labelled = [{dim for c in v.array.coords.values() for dim in c.dims} for v in (one, other)]
        if dims := [dim for dim in other.array.dims if dim in labelled[0] - labelled[1]]:
            log.warning("Warning: %s has no labels along %s, so points are paired by position.", other.source, dims)


def _case_dims(forecast: Variable, observed: Variable) -> list[Any]:
    """Returns the dimensions whose labels are scored separately. Any other that the observations lack is an error."""
    array = forecast.array
    extra = [dim for dim in array.dims if dim not in (*observed.array.dims, "member", *forecast.series_dims())]
    if set(extra) - {*duration_names(array), "input_member"} or set(observed.array.dims) - {*array.dims, "time"}:
        raise InputError(
            f"{forecast.source} has the dimensions {dict(array.sizes)}, and {observed.source} has "
            f"{dict(observed.array.sizes)}. Give the same points the same names in both, and name the members' "
            "dimension with --member-dim."
        )
    return extra


def _score(forecast: Variable, observed: Variable, options: ScoreOptions) -> dict[str, Interval]:
    scale, offset = scored_variables.conversion(forecast, observed)
    _, rows, observed_rows = np.intersect1d(*_stamps(forecast, observed), return_indices=True)
    counts = forecast.array.sizes["member"], len(rows), forecast.array.sizes["time"]
    log.info("Members: %d. Observations were found for %d of the forecast's %d times.", *counts)
    settings = _scorecard_settings(forecast, options)
    at_once = max(CHUNK_VALUES * forecast.array.sizes["time"] // forecast.array.size, 1)
    is_rain = observed.periods is not None
    # A depth with no accumulation period is checked as if it were daily.
    hours = observed.period_hours or (24.0 if units.rain_kind(observed.units) == "depth" else None)
    stacks, observed_points = [], 0
    for start in progress(range(0, len(rows), at_once), "Scoring"):
        ensemble, obs = forecast.read(rows[start : start + at_once]), observed.read(observed_rows[start:][:at_once])
        if is_rain:  # The forecast is not checked, since it may be negative.
            opening.require_rain(obs.values, observed.units, hours, observed.source)
        ensemble = ensemble if (scale, offset) == (1, 0) else ensemble.astype(float) * scale + offset
        # Their times and units have been matched already.
        pair = (one.drop_vars(["time", PERIOD_END], errors="ignore").drop_attrs(deep=False) for one in (ensemble, obs))
        try:
            tally = named.scorecard.tally(*pair, **settings)
        except ValueError as error:
            raise InputError(f"Cannot score {forecast.source} against {observed.source}. {error}") from error
        stacks.append(jax.device_get(tally))
        observed_points += int(obs.count())
    by_time: Tally = jax.tree.map(lambda *leaves: np.concatenate(leaves), *stacks)
    if not by_time.points.any():
        raise InputError(
            f"{forecast.source} and {observed.source} have no point with values in both. Check their gaps."
        )
    if (lost := 1 - by_time.points.sum(dtype=float) / observed_points) > 1e-6:
        log.warning("Warning: %.3g%% of the observed points are left out, since a member has a gap there.", 100 * lost)
    scores = verification.bootstrap(by_time)
    return {name: limited(one, *LIMITS.get(name, ())) for name, one in scores.items() if not np.ndim(one.value)}


def _stamps(forecast: Variable, observed: Variable) -> tuple[np.ndarray, np.ndarray]:
    """Returns the times of both variables as text that is equal where they pair up."""
    if forecast.calendar != observed.calendar:
        raise InputError(
            f"{forecast.source} has the calendar {forecast.calendar!r} and {observed.source} has "
            f"{observed.calendar!r}, so their dates do not pair up. Convert one."
        )
    # One file may be stamped at the start of its periods, and the other at their end.
    have_ends = [_has_period_ends(variable) for variable in (forecast, observed)]
    if any(have_ends) and not all(have_ends):
        _require_stamped_alike(*(forecast, observed)[:: 1 if have_ends[0] else -1])
    key = PERIOD_END if all(have_ends) else "time"
    return as_stamps(forecast.array[key].values), as_stamps(observed.array[key].values)


def _has_period_ends(variable: Variable) -> bool:
    return PERIOD_END in variable.array.coords and (variable.periods is None or variable.periods.are_placed)


def _require_stamped_alike(placed: Variable, other: Variable) -> None:
    """Raises `InputError` if the stamps of `other`, which has no time bounds, may mean either end of its periods.

    By convention a time of day is an end, if the stamps of `placed` are ends too. A date may name a whole day.
    """
    if not (placed.periods and other.periods and (hours := placed.period_hours)):
        return
    is_end_stamped = np.array_equal(as_stamps(placed.array[PERIOD_END].values), as_stamps(placed.array["time"].values))
    is_in_doubt = not other.periods.basis and (hours >= 24 or bool(units.counted_hours(other.units)))
    if is_in_doubt or not is_end_stamped:
        cause = f"{placed.source} says when its periods start and end, but {other.source} has no time bounds"
        raise InputError(
            other.declared.question(cause, *["daily"] * (hours == 24), "period", "start-stamped", hours=hours)
        )


def _scorecard_settings(forecast: Variable, options: ScoreOptions) -> dict[str, Any]:
    array = forecast.array
    spatial = any(set(pair) <= set(array.dims) for pair in named.GRID_DIMS)
    if not spatial and (options.windows or options.block > 1):
        raise InputError(
            f"{forecast.source} has the dimensions {array.dims}, and --windows and --block need a grid. "
            "Leave them out, or name the grid's dimensions y and x."
        )
    if not spatial and array.ndim > 3:
        log.info("The spatial scores are left out. To get them, name the grid's dimensions y and x.")
    if options.block > 1 and options.block >= max(array.sizes[dim] for dim in named.find_grid_dims(array)):
        raise InputError(f"{forecast.source} would be one block, with no pair for the variogram score. Lower --block.")
    weights = None
    if options.area_weights:
        rotated = [name for name in array.indexes if array[name].attrs.get("standard_name") == "grid_latitude"]
        found = (array[name] for name in ("lat", "rlat", "grid_latitude", *rotated) if name in array.indexes)
        if not (latitudes := [lat for lat in found if lat.dtype.kind in "iuf" and abs(lat).max() < 90.001]):
            raise InputError(f"{forecast.source} is on no latitude-longitude grid. Leave out --area-weights.")
        weights = np.cos(np.deg2rad(latitudes[0].reset_coords(drop=True).astype(float)))
    chosen = {name: getattr(options, name) for name in ("thresholds", "windows", "block", "fair")}
    return chosen | {"member_dim": "member", "keep": "time", "spatial": spatial, "weights": weights}
