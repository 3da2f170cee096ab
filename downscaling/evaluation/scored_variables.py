"""The forecast and the observations that `score` is given, as `cf` interprets them."""

import dataclasses
from collections.abc import Hashable, Iterator
from pathlib import Path

import numpy as np
import xarray as xr

from downscaling.cf import axes, opening, providers, units
from downscaling.cf.declaration import Declaration
from downscaling.cf.periods import Periods, as_amounts, same_period, with_declared_units
from downscaling.cf.times import (
    HOUR,
    Times,
    as_stamps,
    calendar_of,
    duration_names,
    find_times,
    is_dates,
    to_dates,
    to_seconds,
)
from downscaling.cf.units import RAIN
from downscaling.errors import InputError

VALID, PERIOD_END = "valid_time", "period_end"  # These coordinates replace all of a file's own times.


@dataclasses.dataclass(frozen=True)
class Variable:
    """One variable of a file, not yet read."""

    array: xr.DataArray
    source: str  # The name that messages give it.
    declared: Declaration
    calendar: str
    periods: Periods | None  # This is None unless it is rain.
    period_hours: float | None

    @property
    def units(self) -> str:
        return str(self.array.attrs.get("units", "")).strip()

    def series_dims(self) -> tuple[Hashable, ...]:
        """Returns the dimensions along which its dates run."""
        return tuple(dim for dim in self.array[VALID].dims if dim not in duration_names(self.array))

    def cases(self, dims: list[Hashable]) -> Iterator[tuple[dict[Hashable, str], "Variable"]]:
        """Yields each combination of labels along `dims`, such as a lead time, with `time` as the valid time."""
        if repeated := [dim for dim in dims if not self.array[dim].to_index().is_unique]:
            raise InputError(f"A label of {repeated[0]!r} comes twice in {self.source}. Keep one of the two.")
        for place in np.ndindex(*(self.array.sizes[dim] for dim in dims)):
            labels = {dim: str(self.array[dim].values[index]) for dim, index in zip(dims, place, strict=True)}
            array = _along_time(self.array.isel(dict(zip(dims, place, strict=True))), self.source)
            yield labels, dataclasses.replace(self, array=array)

    def read(self, rows: np.ndarray) -> xr.DataArray:
        with opening.explained(f"Cannot read {self.source}"):
            array = self.array.isel(time=rows).load()
        opening.require_declared_gaps(array.values, self.source)
        if self.periods and (trace := opening.trace_of(array)):
            array = array.copy(data=np.where(np.abs(array.values) <= trace, 0, array.values))
        return array


def open_scored(path: Path, declared: Declaration) -> tuple[xr.Dataset, Declaration]:
    """Opens a file, and returns what is still to be declared about it. Other formats give their rain, in mm/h."""
    if not path.is_file() or (opening.is_netcdf(path) and not _is_radar(path)):
        return opening.open_dataset(path), declared
    from downscaling.readers.arrays import open_declared  # The readers are slow to import.

    rain = open_declared(path, RAIN, declared)
    lengths = np.broadcast_to(rain.coords.get("period_hours", rain.attrs["period_hours"]), rain.sizes["time"])
    ends = to_seconds(rain["time"].variable).values
    bounds = to_dates(np.c_[ends - np.rint(HOUR * lengths), ends], calendar_of(rain["time"].variable))
    rain = rain.rename({"input_member": "member"} if "input_member" in rain.dims else {})
    rain["time"].attrs["bounds"] = "time_bounds"
    return rain.to_dataset().assign(time_bounds=(("time", "side"), bounds)), Declaration(prefix=declared.prefix)


def _is_radar(path: Path) -> bool:
    from downscaling.readers.archives import blob_of
    from downscaling.readers.catalogue import radar_reader

    return radar_reader(blob_of(path)) is not None


def find_forecast(dataset: xr.Dataset, path: Path, declared: Declaration, member_dim: str | None) -> Variable:
    """Returns the forecast with the dimension `member`. A forecast without members counts as one member."""
    if member_dim and member_dim not in dataset.dims:
        raise InputError(f"{path} has no dimension {member_dim!r}; it has {list(dataset.dims)}. Correct --member-dim.")
    member_dims: set[Hashable] = {member_dim} if member_dim else {*axes.member_names(dataset)} - {"input_member"}
    fields = _fields(dataset)
    ensembles = [field for field in fields if member_dims & set(dataset[field].dims)]
    variable = _variable(
        dataset, path, declared.variable or _choose_variable(dataset, ensembles or fields, path, declared), declared
    )
    found = [dim for dim in variable.array.dims if dim in member_dims]
    if len(found) > 1:
        raise InputError(f"{variable.source} has the dimensions {found}. Say which has the members with --member-dim.")
    if "member" in variable.array.dims and found != ["member"]:
        raise InputError(f"{variable.source} has a dimension 'member' beside {member_dim!r}. Select one label of it.")
    array = variable.array.drop_vars([*found, "member"], errors="ignore")
    return dataclasses.replace(
        variable, array=array.rename({found[0]: "member"}) if found else array.expand_dims("member")
    )


def find_observations(dataset: xr.Dataset, path: Path, declared: Declaration, forecast_name: Hashable) -> Variable:
    dims = axes.MEMBER_DIMS
    fields = [field for field in _fields(dataset) if all(dataset[field].sizes.get(dim, 1) == 1 for dim in dims)]
    if not (declared.variable or fields):
        raise InputError(f"{path} has no numeric variable without members. Give the forecast first, then observations.")
    alike = [field for field in fields if field == forecast_name]
    name = declared.variable or _choose_variable(dataset, alike or fields, path, declared)
    variable = _variable(dataset, path, name, declared, trusts=["observations"])
    return dataclasses.replace(variable, array=_along_time(variable.array, variable.source))


def conversion(forecast: Variable, observed: Variable) -> tuple[float, float]:
    """Returns the scale and the offset that bring the forecast to the units of the observations."""
    pair = forecast, observed
    periods = [units.implied_period(variable.units, variable.period_hours) for variable in pair]
    if not same_period(*periods):
        raise InputError(
            f"{forecast.source} is over {periods[0]:g} hours and {observed.source} over {periods[1]:g}. "
            "Sum or average one to the period of the other, or correct its attribute period_hours."
        )
    if forecast.units == observed.units:
        return 1.0, 0.0
    if missing := [variable for variable in pair if not variable.units]:
        option = missing[0].declared.option("units", "UNITS")
        raise InputError(f"{missing[0].source} has no units, but the other file has. Give them, with {option}.")
    kinds = [units.rain_kind(variable.units) for variable in pair]
    if all(kinds):
        # Two depths have the same period, which cancels. A depth that is compared with a rate must state its period.
        hours = (1.0, 1.0) if kinds[0] == kinds[1] else (forecast.period_hours, observed.period_hours)
        for variable, kind, length in zip(pair, kinds, hours, strict=True):
            if kind == "depth" and not length and variable.periods:
                raise InputError(f"{variable.source} has no accumulation period. {variable.periods.doubt}")
        scales = [units.rain_scale(v.units, h, v.source) for v, h in zip(pair, hours, strict=True)]
        return scales[0] / scales[1], 0.0
    zero, one = units.convert(np.array([0.0, 1.0]), forecast.units, observed.units, forecast.source)
    return float(one - zero), float(zero)


def _fields(dataset: xr.Dataset) -> list[Hashable]:
    """Returns the numeric variables that could be scored: those that change with time, if any does."""
    bounds = {field.attrs.get("bounds", field.encoding.get("bounds")) for field in dataset.variables.values()}
    names = [name for name, field in dataset.items() if field.dims and field.dtype.kind in "iuf" and name not in bounds]
    names = [name for name in names if not axes.angle_of(dataset, name)]
    time_dims = {one.dims[0] for one in dataset.variables.values() if one.ndim == 1 and is_dates(one)}
    names = [name for name in names if not str(name).endswith(("_bnds", "_bounds"))]
    return [name for name in names if time_dims & set(dataset[name].dims)] or names


def _choose_variable(dataset: xr.Dataset, names: list[Hashable], path: Path, declared: Declaration) -> Hashable:
    if not names:
        raise InputError(f"{path} has no numeric variable to score. Check that it is the right file.")
    found = names[0] if len(names) == 1 else units.find_rain(dataset, names, declared, str(path))
    if found is None and RAIN not in names:
        option = declared.option("variable", "NAME")
        raise InputError(f"Cannot tell which variable of {path} to score, among {names}. Name one with {option}.")
    return RAIN if found is None else found


def _variable(
    dataset: xr.Dataset, path: Path, name: Hashable, declared: Declaration, trusts: list[str] | None = None
) -> Variable:
    if name not in dataset.data_vars or dataset[name].dtype.kind not in "iuf":
        raise InputError(f"{path} has no numeric variable {name!r}; it has {list(dataset)}. Name one of those.")
    source = f"{name!r} in {path}"
    if empty := [dim for dim, size in dataset[name].sizes.items() if not size]:
        raise InputError(f"{source} has nothing along {empty[0]!r}. Check the selection that it was written from.")
    dataset = with_declared_units(dataset, name, declared)
    with opening.explained(f"Cannot read the times of {source}"):
        times = find_times(dataset, source, dataset[name].dims, trusts=trusts or ())
    if not times:
        raise InputError(
            f"{source} has no coordinate 'time' or 'valid_time' with dates. Add one, even for a single field, with "
            "CF units such as 'hours since 1970-01-01'."
        )
    is_declared = bool(declared.product or declared.period_hours is not None)
    if not (
        units.resembles_rain(dataset[name]) or (is_declared and units.rain_kind(dataset[name].attrs.get("units", "")))
    ):
        ends = None if times.bounds is None else times.bounds.values[1]
        return Variable(_in_usual_names(dataset, name, times, ends), source, declared, times.calendar, None, None)
    units.require_plain_rain(dataset[name], declared, str(path))
    found = as_amounts(dataset, [name], times, declared, source)
    may_be_running = (
        providers.is_from_ecmwf(dataset, dataset[name]) or dataset[name].attrs.get("GRIB_stepType") == "accum"
    )
    if found.periods.doubt and may_be_running and units.rain_kind(found.periods.units) == "depth":
        raise InputError(found.periods.doubt)  # They may be running totals, which even another depth would not match.
    array = _in_usual_names(found.dataset, name, found.times, found.periods.ends if found.periods.basis else None)
    return Variable(array, source, declared, times.calendar, found.periods, found.common_hours(source))


def _in_usual_names(dataset: xr.Dataset, name: Hashable, times: Times, ends: np.ndarray | None) -> xr.DataArray:
    """Returns a variable with its places, mapping and times as coordinates, and with no other dimension of length 1."""
    field, places = dataset[name], axes.find_places(dataset, dataset[name])
    coords = {key: coord.variable for key, coord in field.coords.items() if not is_dates(coord.variable)}
    coords = {key: coord for key, coord in coords.items() if not axes.angle_of(dataset, key) or not coord.dims}
    if (mapping := axes.find_mapping(dataset, field)) is not None:
        coords[mapping] = dataset.variables[mapping]
    coords |= {kind: dataset.variables[key].to_base_variable() for kind, key in places.items()}
    own = {dim: 0 for dim in times.dims if dim not in times.valid.dims}
    absent = {dim: 0 for dim in times.valid.dims if dim not in field.dims}
    coords[VALID] = times.valid.isel(absent)
    if ends is not None:
        coords[PERIOD_END] = xr.Variable(times.dims, to_dates(ends, times.calendar)).isel(own | absent)
    array = xr.DataArray(field.variable, coords, name=name)
    array.encoding = field.encoding
    own_dims = {array[kind].dims[0]: kind for kind in places if array[kind].ndim == 1}
    if len(own_dims) == 2:  # It is a grid. Stations have their latitude and longitude along one dimension.
        array = array.swap_dims(own_dims).drop_vars(own_dims.keys() - {"lat", "lon"}, errors="ignore")
    return array.squeeze([dim for dim, size in array.sizes.items() if size == 1 and dim not in array[VALID].dims])


def _along_time(array: xr.DataArray, source: str) -> xr.DataArray:
    """Returns the array with a dimension `time` that has the valid times."""
    array = array.squeeze([dim for dim in array[VALID].dims if array.sizes[dim] == 1 < array[VALID].ndim])
    if (times := array[VALID]).ndim > 1:
        raise InputError(f"{source} has valid times along {times.dims}. Keep one series of them.")
    ends = {PERIOD_END: ("time", np.atleast_1d(array[PERIOD_END].values))} if PERIOD_END in array.coords else {}
    array = array.drop_vars([VALID, PERIOD_END, "period_hours", *duration_names(array), *times.dims], errors="ignore")
    array = array.rename({times.dims[0]: "time"}) if times.dims else array.expand_dims("time")
    array = array.assign_coords(ends | {"time": np.atleast_1d(times.values)})
    stamps, counts = np.unique(as_stamps(array.indexes["time"]), return_counts=True)
    if counts.max() > 1:
        raise InputError(f"The time {stamps[counts.argmax()]} comes twice in {source}. Keep one of the two.")
    return array
