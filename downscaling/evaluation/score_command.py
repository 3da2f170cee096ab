"""`python -m downscaling score`: anybody's ensemble file against observations, a few dates at a time."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

import verification
import verification.xarray as named
from downscaling import files
from downscaling.data import foreign, reading, units
from downscaling.data.foreign import Variable
from downscaling.data.opening import open_dataset
from downscaling.data.region import CHUNK_VALUES
from downscaling.errors import InputError
from downscaling.evaluation import tables
from downscaling.progress import log, progress
from verification import Interval, Tally


@dataclasses.dataclass(frozen=True)
class ScoreOptions:
    variable: str | None
    observed_variable: str | None
    member_dim: str | None
    thresholds: tuple[float, ...]
    windows: tuple[int, ...]
    block: int
    fair: bool
    area_weights: bool


def score_files(forecast_path: Path, observed_path: Path, options: ScoreOptions, output: Path | None) -> None:
    """Prints the scores, for each lead time or the like apart, and writes them to `output` if there is one."""
    if output and output.exists():
        raise InputError(f"{output} exists. Remove it, or choose another --output.")
    with contextlib.ExitStack() as stack:
        if output:
            (partial := stack.enter_context(files.atomically(output))).touch()  # If it cannot be written, say so now.
        datasets = [stack.enter_context(open_dataset(path)) for path in (forecast_path, observed_path)]
        forecast = foreign.find_forecast(datasets[0], forecast_path, options.variable, options.member_dim)
        if forecast_path.samefile(observed_path):
            datasets[1] = datasets[1].drop_vars([forecast.array.name])
        observed = foreign.find_observations(datasets[1], observed_path, options.observed_variable, forecast.array.name)
        results = {}
        for name, case in _observed_cases(files.safe_name(forecast_path.stem), forecast, observed).items():
            results[name] = _score(case, observed, options)
            title = f"{name} ({observed.units})" if observed.units else name
            print(tables.intervals_to_text(title, results[name]), end="\n\n", flush=True)
        if output:
            partial.write_text(tables.to_csv({files.safe_name(observed_path.stem): results}), encoding="utf-8")


def _observed_cases(name: str, forecast: Variable, observed: Variable) -> dict[str, Variable]:
    """The parts that are scored apart, by their names in the results. A late lead may have no observation yet."""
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
    _warn_of_guesses(next(iter(cases.values())), observed)
    return {name: case for name, case in cases.items() if name not in unobserved}


def _warn_of_guesses(forecast: Variable, observed: Variable) -> None:
    """Where only one of the files says what its points or periods are, they may be paired wrongly."""
    for one, other in (forecast, observed), (observed, forecast):
        labelled = [{dim for c in v.array.coords.values() for dim in c.dims} for v in (one, other)]
        if dims := [dim for dim in other.array.dims if dim in labelled[0] - labelled[1]]:
            log.warning("Warning: %s has no labels along %s, so points are paired by position.", other.source, dims)
        has_bounds = [foreign.PERIOD_END in v.array.coords for v in (one, other)]
        if has_bounds == [True, False] and not np.array_equal(one.array[foreign.PERIOD_END], one.array["time"]):
            log.warning(
                "Warning: %s is not stamped at the end of its periods. %s has no time bounds, and is taken to be "
                "stamped in the same way.",
                *(one.source, other.source),
            )


def _case_dims(forecast: Variable, observed: Variable) -> list[Any]:
    """The dimensions whose labels are scored apart. Any other that the observations lack is most likely a mistake."""
    array = forecast.array
    extra = [dim for dim in array.dims if dim not in (*observed.array.dims, "member", *forecast.series_dims())]
    if set(extra) - {*foreign.lead_names(array), "input_member"} or set(observed.array.dims) - {*array.dims, "time"}:
        raise InputError(
            f"{forecast.source} has the dimensions {dict(array.sizes)}, and {observed.source} has "
            f"{dict(observed.array.sizes)}. Give the same points the same names in both, and name the members' "
            "dimension with --member-dim."
        )
    return extra


def _score(forecast: Variable, observed: Variable, options: ScoreOptions) -> dict[str, Interval]:
    scale, offset = foreign.conversion(forecast, observed)
    _, rows, observed_rows = np.intersect1d(*_stamps(forecast, observed), return_indices=True)
    counts = forecast.array.sizes["member"], len(rows), forecast.array.sizes["time"]
    log.info("Members: %d. Observations were found for %d of the forecast's %d times.", *counts)
    settings = _scorecard_settings(forecast, options)
    at_once = max(CHUNK_VALUES * forecast.array.sizes["time"] // forecast.array.size, 1)
    is_rain = foreign.is_rain(observed.array)
    # A depth of no period is taken for daily.
    hours = observed.period_hours or (24.0 if units.rain_kind(observed.units) == "depth" else None)
    stacks, observed_points = [], 0
    for start in progress(range(0, len(rows), at_once), "Scoring"):
        ensemble, obs = forecast.read(rows[start : start + at_once]), observed.read(observed_rows[start:][:at_once])
        if is_rain:  # Not the forecast, which may well be negative.
            reading.require_rain(obs.values, observed.units, hours, observed.source)
        ensemble = ensemble if (scale, offset) == (1, 0) else ensemble.astype(float) * scale + offset
        try:
            tally = named.scorecard.tally(_bare(ensemble), _bare(obs), **settings)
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
    return {metric: interval for metric, interval in scores.items() if not np.ndim(interval.value)}


def _bare(array: xr.DataArray) -> xr.DataArray:
    """Without its times and units, which have been matched already."""
    return array.drop_vars(["time", foreign.PERIOD_END], errors="ignore").drop_attrs(deep=False)


def _stamps(forecast: Variable, observed: Variable) -> tuple[np.ndarray, np.ndarray]:
    """The times of each, in a form that pairs them."""
    calendars = [str(variable.array["time"].dt.calendar) for variable in (forecast, observed)]
    if len({"standard" if "gregorian" in calendar else calendar for calendar in calendars}) > 1:
        raise InputError(
            f"{forecast.source} has the calendar {calendars[0]!r} and {observed.source} has {calendars[1]!r}, "
            "so their dates do not pair up. Convert one."
        )
    # One file may be stamped at the start of its periods, and the other at their end.
    key = foreign.PERIOD_END if all(foreign.PERIOD_END in v.array.coords for v in (forecast, observed)) else "time"
    return reading.as_stamps(forecast.array[key].to_index()), reading.as_stamps(observed.array[key].to_index())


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
        found = (array[name] for name in ("lat", "rlat", "grid_latitude") if name in array.indexes)
        if not (latitudes := [lat for lat in found if lat.dtype.kind in "iuf" and abs(lat).max() < 90.001]):
            raise InputError(f"{forecast.source} is on no latitude-longitude grid. Leave out --area-weights.")
        weights = np.cos(np.deg2rad(latitudes[0].reset_coords(drop=True).astype(float)))
    chosen = {name: getattr(options, name) for name in ("thresholds", "windows", "block", "fair")}
    return chosen | {"member_dim": "member", "keep": "time", "spatial": spatial, "weights": weights}
