"""Gives the grids, times and members of a paired dataset the names in `form`, whatever its writer called them."""

from collections.abc import Hashable, Mapping

import numpy as np
import xarray as xr

from downscaling.cf import axes, lazy
from downscaling.cf.calendars import is_dates
from downscaling.cf.members import member_names
from downscaling.cf.times import Times
from downscaling.data.form import CASE_DIMS, COARSE, FINE, GEOGRAPHIC, TARGET, TERRAIN
from downscaling.errors import InputError

Names = Mapping[Hashable, Hashable]


def along_time(dataset: xr.Dataset, times: Times, source: str) -> xr.Dataset:
    """Returns the dataset with its valid times as `time`, which is a scalar if it has no dimension for them.

    The valid times of several starts and several leads become one series, in the order of `times.valid.values.flat`.
    """
    valid, dims = times.valid, times.valid.dims
    leads = [dim for dim in times.dims if dim not in dims]  # A dimension of leads for each valid time.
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
    return renamed(dataset, names, names).assign_coords(time=time)


def with_named_grids(dataset: xr.Dataset, source: str, factor: int | None) -> xr.Dataset:
    """A lone grid is the coarse one if a model's `factor` is over 1, and else it stands for both."""
    bounds = [(v.encoding | v.attrs).get("bounds") for name, v in dataset.variables.items() if name != "time"]
    dataset = dataset.drop_vars([name for name in bounds if isinstance(name, str)], errors="ignore")
    dims = {old: new for both in zip(FINE, COARSE, strict=True) for old, new in _roles(dataset, both, source, factor)}
    angles = {name: kind for name in dataset.variables if (kind := axes.angle_of(dataset, name))}
    places: dict[Hashable, xr.Variable] = {}
    for name in sorted(angles, key=lambda name: name in GEOGRAPHIC):  # The usual names come last, and so prevail.
        place = _along(dataset[name].variable, dims)
        for grid, suffix in (FINE, ""), (COARSE, "_coarse"):
            places |= {angles[name] + suffix: place} if set() < set(place.dims) - {"time"} <= set(grid) else {}
    moved = [name for name in angles if name not in FINE + COARSE and set(dims) & set(dataset[name].dims)]
    dataset = renamed(dataset.drop_vars(moved), dims, dims).assign_coords(places)
    if set(FINE) <= set(dataset.dims) and not set(COARSE) & set(dataset.dims):
        dataset = _with_a_coarse_copy(dataset)
    gridded = [field for field in dataset.values() if set(COARSE) <= set(field.dims)]
    members = [dim for dim in member_names(dataset) if any(field.sizes.get(dim, 1) > 1 for field in gridded)]
    names: Names = {members[0]: "input_member"} if members and "input_member" not in dataset.dims else {}
    return renamed(dataset, names, names)


def renamed(dataset: xr.Dataset, dims: Names, variables: Names) -> xr.Dataset:
    """Unlike xarray's own, it can swap names, and can part a dimension from the variable that had its name."""
    parts = (
        {variables.get(name, name): _along(dataset[name].variable, dims) for name in names}
        for names in (dataset.data_vars, dataset.coords)
    )
    return xr.Dataset(*parts, attrs=dataset.attrs)  # type: ignore[misc]


def _along(variable: xr.Variable, dims: Names) -> xr.Variable:
    variable = variable.to_base_variable().copy(deep=False)
    variable.dims = tuple(dims.get(dim, dim) for dim in variable.dims)
    return variable


def on_one_series(dataset: xr.Dataset, source: str) -> xr.Dataset:
    """Merging ERA5 with observations leaves its fields along `valid_time`, and theirs along `time`."""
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
            dataset = renamed(in_step, {other: main}, {})
        elif len(theirs) == 1 and not (is_apart and len(ours) == 1):
            dataset = dataset.squeeze(other, drop=is_apart)
        elif is_apart:
            names = [[field.name for field in maps if dim in field.dims] for dim in (main, other)]
            raise InputError(
                f"In {source}, {names[0]} are along {main!r}, and {names[1]} at other times along {other!r}. "
                "Keep the times that both have, on one dimension."
            )
    return dataset


def _roles(dataset: xr.Dataset, both: tuple[str, str], source: str, factor: int | None) -> list[tuple[Hashable, str]]:
    """The dimensions along one axis, each with its name among `both`, the fine and the coarse."""
    fine, coarse = both
    if set(both) <= set(dataset.dims):
        return [(fine, fine), (coarse, coarse)]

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
        return [(found[0], fine)]
    return list(zip(found, (coarse, fine), strict=False))


def _with_a_coarse_copy(dataset: xr.Dataset) -> xr.Dataset:
    """For a factor of 1. All that changes with time is a predictor, but for the target."""
    to_coarse: Names = dict(zip(FINE, COARSE, strict=True))
    is_series = "time" in dataset.dims
    names = [name for name, field in dataset.items() if "time" in field.dims or not is_series]
    predictors = {n: _along(dataset[n].variable, to_coarse) for n in names if n not in (TARGET, *TERRAIN)}
    places = [name for name in (*FINE, "lat", "lon") if name in dataset.coords]
    copies = {f"{name}_coarse": _along(dataset[name].variable, to_coarse) for name in places}
    return dataset.assign(predictors).assign_coords(copies)
