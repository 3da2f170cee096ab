"""Brings a paired dataset into the standard form: the names in `schema`, one time axis and known periods.

It undoes what everyday uses of xarray, CDO and NCO do to a dataset, and reads almost no values.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping

import numpy as np
import xarray as xr

from downscaling.cf import axes, lazy, units
from downscaling.cf.axes import is_mapping, member_names
from downscaling.cf.declaration import Declaration
from downscaling.cf.periods import Amounts, as_amounts
from downscaling.cf.times import Times, as_stamps, find_times, is_dates, to_dates
from downscaling.data.grid import difference, unwrapped
from downscaling.data.schema import CASE_DIMS, COARSE, COARSE_RAIN, FINE, LAT_LON, RAIN_FIELDS, TARGET, TERRAIN
from downscaling.errors import InputError
from downscaling.limits import MOST_CASES, MOST_FINE_CELLS, MOST_VALUES

Names = Mapping[Hashable, Hashable]

HAD_TIMES = "had_times"  # This key in a field's encoding says that it had a time axis, along which it was constant.


@dataclasses.dataclass(frozen=True)
class Timing:
    """The accumulation period and the lead of each time of a paired dataset. The arrays are in seconds."""

    calendar: str
    period_hours: float | None  # The period that the values are converted with. It is 0 for snapshots.
    known_hours: float | None  # The stated period, or else the one that the provider's conventions give a rate.
    doubt: str  # The error to raise if a period is needed and none is known.
    bounds: np.ndarray | None  # The starts and ends as `[2, time]`, if it is known when the periods end.
    has_own_bounds: bool  # Whether the bounds follow from more than the attribute `period_hours`.
    leads: np.ndarray | None  # The lead of each time, unless the leads have a dimension of their own.

    def bound(self, side: int) -> np.ndarray | None:
        """Returns the periods' starts or ends as ISO 8601 text, if the file has bounds of its own."""
        if self.bounds is None or not self.has_own_bounds:
            return None
        return as_stamps(to_dates(self.bounds[side], self.calendar))


def with_timing(dataset: xr.Dataset, declared: Declaration, source: str, rain: str) -> tuple[xr.Dataset, Timing]:
    """Returns the dataset along `time`, with no running totals. `rain` is the variable that `declared` is about."""
    dataset = _with_one_time_axis(dataset, source)
    if dataset.sizes.get("time") == 0:
        raise InputError(f"{source} has no times. Check the dates that were selected.")
    is_observed = TARGET in dataset and "time" in (*dataset[TARGET].dims, *dataset[TARGET].coords)
    has_times = all(variable.size for variable in dataset.variables.values() if variable.dtype.kind in "MO")
    trusts = ("lead_time", "observations")[: 1 + is_observed]
    has_gaps = any(variable.isnull().any() for variable in dataset.variables.values() if variable.dtype.kind == "M")
    if has_gaps or not has_times or not (times := find_times(dataset, source, trusts=trusts)):
        raise InputError(
            f"{source} needs a dimension 'time' with a date for each entry. "
            "Name it so, and give it CF units such as 'hours since 1970-01-01', as 'cdo -r copy' does. In xarray, "
            "expand_dims(time=dates) repeats a field that has no times."
        )
    present = (name for name in dict.fromkeys([rain, COARSE_RAIN, *RAIN_FIELDS]) if name in dataset)
    rains = [name for name in present if units.rain_kind(str(dataset[name].attrs.get("units", "")).strip())]
    found = as_amounts(dataset, rains, times, declared, source)
    return _along_valid_time(found.dataset, found.times, source), _timing(found, rains, source)


def _timing(found: Amounts, rains: list[str], source: str) -> Timing:
    times, periods = found.times, found.periods
    each_time = {dim: 0 for dim in times.dims if dim not in times.valid.dims}

    def by_time(values: np.ndarray) -> np.ndarray:
        return xr.Variable(times.dims, values).isel(each_time).transpose(*times.valid.dims).values.ravel()

    found_units = (str(found.dataset[name].attrs["units"]) for name in rains)
    needs_period = any(units.rain_kind(unit) == "depth" or units.counted_hours(unit) for unit in found_units)
    # A provider's conventions are about its own files, so they do not make a user's rates into snapshots or months.
    is_implied = periods.basis == "provider" and not needs_period
    is_usable = not is_implied or (periods.hours.min() > 0 and not np.ptp(periods.hours))
    hours = found.common_hours(source) if is_usable else None
    has_bounds = bool(hours) and (periods.are_placed or times.bounds is not None)
    has_leads = times.leads is not None and not each_time and not periods.is_analysis
    return Timing(
        times.calendar,
        None if is_implied else hours,
        hours,
        periods.doubt,
        np.array([by_time(periods.starts), by_time(periods.ends)]) if has_bounds else None,
        periods.basis != "attribute" or times.bounds is not None,
        by_time(times.leads.values) if has_leads and times.leads is not None else None,
    )


def _with_one_time_axis(dataset: xr.Dataset, source: str) -> xr.Dataset:
    """Unifies the time axes. Merging ERA5 with observations leaves fields along both `valid_time` and `time`."""
    maps = [field for field in dataset.values() if field.ndim > 2]
    series = [dim for dim in dataset.indexes if is_dates(dataset[dim].variable) and any(dim in f.dims for f in maps)]
    if len(series) < 2:
        return dataset
    main = max(series, key=lambda dim: (dataset.sizes[dim] > 1, dim == "time"))
    for other in (dim for dim in series if dim != main):
        ours, theirs = dataset.indexes[main], dataset.indexes[other]
        is_apart = not any({main, other} <= set(field.dims) for field in maps)
        if is_apart and theirs.is_unique and set(ours) == set(theirs):
            in_step = dataset.isel({other: theirs.get_indexer(ours)}).drop_vars(other)
            dataset = _renamed(in_step, {other: main}, {})
        elif len(theirs) == 1 and not (is_apart and len(ours) == 1):
            dataset = dataset.squeeze(other, drop=is_apart)
        elif is_apart:
            names = [[field.name for field in maps if dim in field.dims] for dim in (main, other)]
            raise InputError(
                f"In {source}, {names[0]} are along {main!r}, and {names[1]} at other times along {other!r}. "
                "Keep the times that both have, on one dimension."
            )
    return dataset


def _along_valid_time(dataset: xr.Dataset, times: Times, source: str) -> xr.Dataset:
    """Returns the dataset with its valid times as `time`, which is a scalar if it has no dimension for them.

    The valid times of several starts and several leads become one series, in the order of `times.valid.values.flat`.
    """
    valid, dims = times.valid, times.valid.dims
    leads = [dim for dim in times.dims if dim not in dims]  # With these, each valid time has several leads.
    has_own_leads = "lead_time" in dataset.variables and not set(dataset["lead_time"].dims) & set(dims)
    is_kept = {*leads, *["lead_time"] * (has_own_leads and times.names[0] in ("time", "valid_time"))}
    dataset = dataset.drop_vars({*times.names, "time", *dims} - is_kept, errors="ignore")
    if len(several := [dim for dim in dims if valid.sizes[dim] > 1]) > 1:
        places = dict(zip(dims, np.unravel_index(np.arange(valid.size), valid.shape), strict=True))
        varying = {name: v for name, v in dataset.data_vars.variables.items() if set(v.dims) & set(dims)}
        series = {name: lazy.gathered(variable, places, "time") for name, variable in varying.items()}
        dataset = dataset.drop_dims(dims, errors="ignore").assign(series)
        return dataset.assign_coords(time=valid.values.ravel())
    along = next(iter(several or dims), None)
    dataset = dataset.squeeze([dim for dim in {*dims, "time"} - {along} if dataset.sizes.get(dim) == 1], drop=True)
    if "time" in dataset.dims and along != "time":
        raise InputError(f"{source} has one valid time, but several entries along 'time'. Give each its valid time.")
    names: Names = {along: "time"} | dict.fromkeys(leads[:1], "lead_time")
    time = xr.Variable("time", valid.values.ravel()) if along else valid
    return _renamed(dataset, names, names).assign_coords(time=time)


def standardise(dataset: xr.Dataset, source: str, factor: int | None) -> xr.Dataset:
    """Returns the same fields on the standard grids, with static ones as variables and no stray dimensions."""
    dataset = _with_named_grids(dataset, source, factor)
    _require_within_limits(dataset, source)
    known = {"time", *FINE, *COARSE, *CASE_DIMS}
    dataset = dataset.squeeze([dim for dim, size in dataset.sizes.items() if size == 1 and dim not in known], drop=True)
    of_grid = [n for n, field in dataset.variables.items() if n in LAT_LON or is_mapping(field)]
    dataset = dataset.reset_coords([name for name in dataset.coords if name in (*of_grid, *TERRAIN)])
    for name, field in list(dataset.items()):
        is_fine = name != TARGET and set(field.dims) == {"time", *FINE}
        if "time" in field.dims and field.size and (name in of_grid or (is_fine and _is_constant(field))):
            dataset[name] = field.variable.isel(time=0)  # `xr.concat` repeats every variable along time.
            dataset[name].encoding[HAD_TIMES] = name not in TERRAIN
    dataset = _sorted_in_space(dataset.set_coords(of_grid))
    if "time" in dataset.coords and not dataset["time"].dims:  # `.sel(time=...)` leaves it a scalar.
        varying = [name for name, field in dataset.items() if set(COARSE) <= set(field.dims) or name == TARGET]
        dataset = dataset.drop_vars([*varying, "time"]).assign(dataset[varying].expand_dims("time"))
    return dataset


def _with_named_grids(dataset: xr.Dataset, source: str, factor: int | None) -> xr.Dataset:
    """Renames the grids and members. A single grid is the coarse one if `factor` is over 1, and otherwise is both."""
    bounds = [(v.encoding | v.attrs).get("bounds") for name, v in dataset.variables.items() if name != "time"]
    dataset = dataset.drop_vars([name for name in bounds if isinstance(name, str)], errors="ignore")
    rows, columns = (_new_names(dataset, both, source, factor) for both in zip(FINE, COARSE, strict=True))
    dims = {**rows, **columns}
    angles = {name: kind for name in dataset.variables if (kind := axes.angle_of(dataset, name))}
    places: dict[Hashable, xr.Variable] = {}
    for name in sorted(angles, key=lambda name: name in LAT_LON):  # The standard names come last, and so win.
        place = _with_dims(dataset[name].variable, dims)
        for grid, suffix in (FINE, ""), (COARSE, "_coarse"):
            places |= {angles[name] + suffix: place} if set() < set(place.dims) - {"time"} <= set(grid) else {}
    moved = [name for name in angles if name not in FINE + COARSE and set(dims) & set(dataset[name].dims)]
    dataset = _renamed(dataset.drop_vars(moved), dims, dims).assign_coords(places)
    if set(FINE) <= set(dataset.dims) and not set(COARSE) & set(dataset.dims):
        dataset = _with_a_coarse_copy(dataset)
    gridded = [field for field in dataset.values() if set(COARSE) <= set(field.dims)]
    members = [dim for dim in member_names(dataset) if any(field.sizes.get(dim, 1) > 1 for field in gridded)]
    names: Names = {members[0]: "input_member"} if members and "input_member" not in dataset.dims else {}
    return _renamed(dataset, names, names)


def _new_names(dataset: xr.Dataset, both: tuple[str, str], source: str, factor: int | None) -> Names:
    """Returns the dimensions along one axis, each with its new name. `both` holds the fine and the coarse name."""
    fine, coarse = both
    if set(both) <= set(dataset.dims):
        return {fine: fine, coarse: coarse}

    def fineness(dim: Hashable) -> tuple[int, ...]:
        fields = [field for field in dataset.values() if dim in field.dims]
        is_observed, varies = any(f.name == TARGET for f in fields), any(f.ndim > 2 for f in fields)
        return "coarse" not in str(dim), dataset.sizes[dim], is_observed, not varies, dim == fine

    spatial = (dim for dim in dataset.dims if dim not in ("time", *CASE_DIMS))
    found = sorted((dim for dim in spatial if axes.axes_of(dataset, dim) == {fine}), key=fineness)
    if len(found) > 2:
        users = {dim: [name for name, field in dataset.items() if dim in field.dims] for dim in found}
        raise InputError(f"{source} has {len(found)} grids: {users}. Put all the predictors on one coarse grid.")
    if len(found) == 1 and "coarse" not in str(found[0]) and factor in (None, 1):
        return {found[0]: fine}
    return dict(zip(found, (coarse, fine), strict=False))


def _with_a_coarse_copy(dataset: xr.Dataset) -> xr.Dataset:
    """Adds a coarse grid for a factor of 1. Every field that changes with time, except the target, moves to it."""
    to_coarse: Names = dict(zip(FINE, COARSE, strict=True))
    is_series = "time" in dataset.dims
    names = [name for name, field in dataset.items() if "time" in field.dims or not is_series]
    predictors = {n: _with_dims(dataset[n].variable, to_coarse) for n in names if n not in (TARGET, *TERRAIN)}
    places = [name for name in (*FINE, "lat", "lon") if name in dataset.coords]
    copies = {f"{name}_coarse": _with_dims(dataset[name].variable, to_coarse) for name in places}
    return dataset.assign(predictors).assign_coords(copies)


def _require_within_limits(dataset: xr.Dataset, source: str) -> None:
    fine, coarse, cases = (math.prod(dataset.sizes.get(dim, 1) for dim in dims) for dims in (FINE, COARSE, CASE_DIMS))
    fields = [field for field in dataset.values() if set(field.dims) <= {"time", *FINE, *COARSE, *CASE_DIMS}]
    values = sum(math.prod(size for dim, size in field.sizes.items() if dim != "time") for field in fields)
    counts = {"cells": max(fine, coarse), "cases": cases, "values": values}
    for (what, count), most in zip(counts.items(), (MOST_FINE_CELLS, MOST_CASES, MOST_VALUES), strict=True):
        if count > most:
            raise InputError(
                f"Each time of {source} has {count:,} {what}, and the limit is {most:,}. Cut out a smaller area, or "
                "split its leads and input members among files."
            )


def _is_constant(field: xr.DataArray) -> bool:
    """Compares only nine times, since the whole field may be too large to read."""
    first, *others = (field.variable.isel(time=n * (field.sizes["time"] - 1) // 8) for n in range(9))
    return all(first.equals(other) for other in others)


def _sorted_in_space(dataset: xr.Dataset) -> xr.Dataset:
    """Puts neighbouring cells side by side. Longitudes that are sorted from 0 to 360 cut a grid in two at Greenwich."""
    for dim, angle in zip(FINE + COARSE, LAT_LON, strict=True):
        name = angle if angle in dataset and dataset[angle].dims == (dim,) else dim
        if name in dataset and dataset[name].dtype.kind in "iuf":
            places = dataset[name].values.astype(float)
            steps = difference(name, np.diff(places))
            if np.isfinite(places).all() and (steps < 0).any() and (steps > 0).any():
                dataset = dataset.isel({dim: np.argsort(unwrapped(places) if name == angle else places)})
    return dataset


def _renamed(dataset: xr.Dataset, dims: Names, variables: Names) -> xr.Dataset:
    """Renames like xarray, but can also swap names, and can rename a dimension without its variable."""
    parts = (
        {variables.get(name, name): _with_dims(dataset[name].variable, dims) for name in names}
        for names in (dataset.data_vars, dataset.coords)
    )
    return xr.Dataset(*parts, attrs=dataset.attrs)  # type: ignore[misc]


def _with_dims(variable: xr.Variable, dims: Names) -> xr.Variable:
    variable = variable.to_base_variable().copy(deep=False)
    variable.dims = tuple(dims.get(dim, dim) for dim in variable.dims)
    return variable
