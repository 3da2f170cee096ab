"""Gives the grids, times and members of a dataset the names in `form`, whatever its writer called them."""

import re
from collections.abc import Hashable, Mapping

import xarray as xr

from downscaling.data.form import CASE_DIMS, COARSE, FINE, GEOGRAPHIC, MEMBER_DIMS, TARGET, TERRAIN
from downscaling.errors import InputError

AXIS_WORDS = {  # Any word of a name will do: "lat_2", "coarse_lat", "south_north", "projection_y_coordinate".
    "y": {"y", "lat", "latitude", "rlat", "north", "northing", "j", "nj", "ny", "yc", "row"},
    "x": {"x", "lon", "longitude", "rlon", "east", "easting", "i", "ni", "nx", "xc", "col", "column"},
}
ANGLES = {"lat": ("latitude", r"degrees?_?(north|N)"), "lon": ("longitude", r"degrees?_?(east|E)")}
START_WORDS, LEADS = {"reference", "reftime", "init", "start"}, ("step", "forecast_period", "lead_time", "leadtime")
Names = Mapping[Hashable, Hashable]


def with_valid_times(dataset: xr.Dataset, source: str) -> xr.Dataset:
    """With the valid times as `time`, which is a scalar if the dataset has no dimension for it."""
    dataset = _on_one_series(dataset, source)
    dates = [name for name, found in dataset.variables.items() if _is_dates(found) and found.ndim < 2]
    name = "valid_time" if "valid_time" in dataset else dates[0] if len(dates) == 1 else "time"
    if name not in dataset or not _is_dates(dataset[name].variable):
        return dataset
    if name != "valid_time" and TARGET not in dataset:
        _require_no_start(dataset, name, source)
    if name == "time" or ("time" in dataset and _is_time_valid(dataset, dataset[name].variable)):
        return dataset.set_coords("time")
    if sum(size > 1 for size in dataset[name].shape) > 1:
        raise InputError(
            f"{name!r} in {source} runs along {dataset[name].dims}. Keep one start or one step; or index the "
            "predictors by the valid time as 'time', with the steps as 'lead_time'."
        )
    along = max(dataset[name].dims, key=lambda dim: dataset.sizes[dim], default=None)
    spare = [dim for dim in {*dataset[name].dims, "time"} - {along} if dataset.sizes.get(dim) == 1]
    dataset = dataset.squeeze(spare).drop_vars("time", errors="ignore").set_coords(name)
    return renamed(dataset, {along: "time"}, {name: "time"})


def with_named_grids(dataset: xr.Dataset, source: str, factor: int | None) -> xr.Dataset:
    """A lone grid is the coarse one if a model's `factor` is over 1, and else it stands for both."""
    bounds = [(v.encoding | v.attrs).get("bounds") for name, v in dataset.variables.items() if name != "time"]
    dataset = dataset.drop_vars([name for name in bounds if isinstance(name, str)], errors="ignore")
    dims = {old: new for both in zip(FINE, COARSE, strict=True) for old, new in _roles(dataset, both, source, factor)}
    angles = {name: kind for name in dataset.variables if (kind := _angle(dataset, name))}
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
    members = [dim for dim in MEMBER_DIMS if any(field.sizes.get(dim, 1) > 1 for field in gridded)]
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


def _is_dates(variable: xr.Variable) -> bool:
    if variable.dtype.kind == "O" and variable.size:
        return hasattr(variable[(0,) * variable.ndim].values.item(), "calendar")
    return variable.dtype.kind == "M"


def _require_no_start(dataset: xr.Dataset, name: Hashable, source: str) -> None:
    is_start = START_WORDS & _words(name, dataset[name].attrs.get("standard_name"))
    leads = [lead for lead in LEADS if lead in dataset and dataset[lead].values.astype(bool).any()]
    if is_start and leads:
        raise InputError(
            f"{name!r} in {source} is when a forecast starts, and {leads[0]!r} says that it is valid later. Add their "
            "sum as the coordinate 'valid_time'."
        )


def _is_time_valid(dataset: xr.Dataset, valid: xr.Variable) -> bool:
    """Or is it when a forecast starts? Observations have no start, so beside them it must be marked as one."""
    time = dataset["time"].variable
    is_observed = TARGET in dataset and "time" in dataset[TARGET].dims
    is_start = time.attrs.get("standard_name") == "forecast_reference_time"
    is_stray = valid.size == 1 < time.size
    return _is_dates(time) and (is_stray or (is_observed and not is_start) or bool((valid == time).all()))


def _on_one_series(dataset: xr.Dataset, source: str) -> xr.Dataset:
    """Merging ERA5 with observations leaves its fields along `valid_time`, and theirs along `time`."""
    maps = [field for field in dataset.values() if field.ndim > 2]
    series = [dim for dim in dataset.indexes if _is_dates(dataset[dim].variable) and any(dim in f.dims for f in maps)]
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

    found = sorted((dim for dim in dataset.dims if _axes(dataset, dim) == {fine}), key=fineness)
    if len(found) > 2:
        users = {dim: [name for name, field in dataset.items() if dim in field.dims] for dim in found}
        raise InputError(f"{source} has {len(found)} grids: {users}. Put all the predictors on one coarse grid.")
    if len(found) == 1 and "coarse" not in str(found[0]) and factor in (None, 1):
        return [(found[0], fine)]
    return list(zip(found, (coarse, fine), strict=False))


def _axes(dataset: xr.Dataset, dim: Hashable) -> set[str]:
    """Which of y and x a dimension may be, by its name, or else by the CF attributes of what runs along it."""
    if dim in ("time", *CASE_DIMS):
        return set()
    along = [name for name, found in dataset.variables.items() if found.dims == (dim,)]
    marks = [dataset[name].attrs.get(key, "") for name in along for key in ("axis", "standard_name")]
    clues = [dim], [*marks, *(_angle(dataset, name) for name in along)]
    axes = ({axis for axis in AXIS_WORDS if AXIS_WORDS[axis] & _words(*texts)} for texts in clues)
    return next(filter(None, axes), set())


def _angle(dataset: xr.Dataset, name: Hashable) -> str | None:
    """Either "lat" or "lon", for a coordinate that is truly one. Those of a rotated grid are not."""
    found = dataset.variables[name]
    standard_name, units = (str(found.attrs.get(key, "")) for key in ("standard_name", "units"))
    is_coordinate = name in dataset.coords or name in GEOGRAPHIC or found.ndim == 1
    if is_coordinate and found.dtype.kind in "iuf" and "grid" not in _words(name, standard_name):
        for kind, (long, unit) in ANGLES.items():
            if {kind, long} & _words(name) or standard_name == long or re.fullmatch(unit, units):
                return kind
    return None


def _words(*texts: object) -> set[str]:
    return {word for text in texts for word in re.findall("[a-z]+", str(text).lower())}


def _with_a_coarse_copy(dataset: xr.Dataset) -> xr.Dataset:
    """For a factor of 1. All that changes with time is a predictor, but for the target."""
    to_coarse: Names = dict(zip(FINE, COARSE, strict=True))
    is_series = "time" in dataset.dims
    names = [name for name, field in dataset.items() if "time" in field.dims or not is_series]
    predictors = {n: _along(dataset[n].variable, to_coarse) for n in names if n not in (TARGET, *TERRAIN)}
    places = [name for name in (*FINE, "lat", "lon") if name in dataset.coords]
    copies = {f"{name}_coarse": _along(dataset[name].variable, to_coarse) for name in places}
    return dataset.assign(predictors).assign_coords(copies)
