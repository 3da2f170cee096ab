"""A forecast or observations as other programs write them, brought to one set of names."""

import dataclasses
import re
from collections.abc import Hashable, Iterator
from pathlib import Path

import numpy as np
import xarray as xr

from downscaling.data import reading, units
from downscaling.data.form import TARGET
from downscaling.data.opening import explained
from downscaling.errors import InputError
from verification.xarray import LEAD_NAMES, MEMBER_DIMS

ALIASES = {"latitude": "lat", "longitude": "lon"}
PERIOD_END = "period_end"  # The coordinate that is made from time bounds.
_BAD_BOUNDS = "The time bounds of {} need a start and an end for each time. Correct them."


@dataclasses.dataclass(frozen=True)
class Variable:
    """One variable of a file, not yet read."""

    array: xr.DataArray
    source: str  # Its name in messages.
    period_hours: float | None

    @property
    def units(self) -> str:
        return str(self.array.attrs.get("units", "")).strip()

    def series_dims(self) -> tuple[Hashable, ...]:
        """Those along which its dates run."""
        dims = self.array["valid_time"].dims if "valid_time" in self.array.coords else ("time",)
        return tuple(dim for dim in dims if dim not in lead_names(self.array))

    def cases(self, dims: list[Hashable]) -> Iterator[tuple[dict[Hashable, str], "Variable"]]:
        """Each combination of labels along `dims`, such as a lead time, with `time` as the valid time."""
        if repeated := [dim for dim in dims if not self.array[dim].to_index().is_unique]:
            raise InputError(f"A label of {repeated[0]!r} comes twice in {self.source}. Keep one of the two.")
        for place in np.ndindex(*(self.array.sizes[dim] for dim in dims)):
            labels = {dim: str(self.array[dim].values[index]) for dim, index in zip(dims, place, strict=True)}
            array = _at_valid_times(self.array.isel(dict(zip(dims, place, strict=True))), self.source)
            yield labels, dataclasses.replace(self, array=array)

    def read(self, rows: np.ndarray) -> xr.DataArray:
        with explained(f"Cannot read {self.source}"):
            array = self.array.isel(time=rows).load()
        reading.require_declared_gaps(array.values, self.source)
        if is_rain(array) and (trace := reading.trace_of(array)):
            array = array.copy(data=np.where(np.abs(array.values) <= trace, 0, array.values))
        return array


def find_forecast(dataset: xr.Dataset, path: Path, name: str | None, member_dim: str | None) -> Variable:
    """With the dimension `member`. A forecast that has none is taken for one member."""
    member_dims = {member_dim} if member_dim else set(MEMBER_DIMS)
    if member_dim and member_dim not in dataset.dims:
        raise InputError(f"{path} has no dimension {member_dim!r}; it has {list(dataset.dims)}. Correct --member-dim.")
    fields = _fields(dataset)
    ensembles = [field for field in fields if member_dims & set(dataset[field].dims)]
    variable = _variable(dataset, path, name or _only(ensembles or fields, path, "--variable"))
    found = [dim for dim in variable.array.dims if dim in member_dims]
    if len(found) > 1:
        raise InputError(f"{variable.source} has the dimensions {found}. Say which has the members with --member-dim.")
    if "member" in variable.array.dims and found != ["member"]:
        raise InputError(f"{variable.source} has a dimension 'member' beside {member_dim!r}. Select one label of it.")
    array = variable.array.drop_vars([*found, "member"], errors="ignore")
    return dataclasses.replace(
        variable, array=array.rename({found[0]: "member"}) if found else array.expand_dims("member")
    )


def find_observations(dataset: xr.Dataset, path: Path, name: str | None, forecast_name: Hashable) -> Variable:
    fields = [field for field in _fields(dataset) if all(dataset[field].sizes.get(dim, 1) == 1 for dim in MEMBER_DIMS)]
    if not (name or fields):
        raise InputError(f"{path} has no numeric variable without members. Give the forecast first, then observations.")
    namesakes = [field for field in fields if field == forecast_name]
    variable = _variable(dataset, path, name or _only(namesakes or fields, path, "--observed-variable"))
    return dataclasses.replace(variable, array=_at_valid_times(variable.array, variable.source))


def lead_names(array: xr.DataArray) -> list[Hashable]:
    """Of its coordinates that hold a duration."""
    coordinates = array.coords.items()
    return [n for n, c in coordinates if n in LEAD_NAMES or units.converts(str(c.attrs.get("units", "1")), "s")]


def is_rain(array: xr.DataArray) -> bool:
    """Heights and winds are in units that rain can have too, so for those the names must say it."""
    unit = str(array.attrs.get("units", "")).strip()
    names = " ".join(str(name) for name in (array.name, *map(array.attrs.get, ("standard_name", "long_name"))))
    is_named = re.search(r"precip|rain|^(tp|cp|pr|rr) ", names, re.IGNORECASE)
    return bool(units.rain_kind(unit) and (is_named or re.match(r"mm\W*[hd]|kg.*s", unit)))


def conversion(forecast: Variable, observed: Variable) -> tuple[float, float]:
    """The scale and the offset that bring the forecast to the units of the observations."""
    periods = [units.implied_period(variable.units, variable.period_hours) for variable in (forecast, observed)]
    if not reading.same_period(*periods):
        raise InputError(
            f"{forecast.source} is over {periods[0]:g} hours and {observed.source} over {periods[1]:g}. "
            "Sum or average one to the period of the other, or correct its attribute period_hours."
        )
    if forecast.units == observed.units:
        return 1.0, 0.0
    if missing := [variable.source for variable in (forecast, observed) if not variable.units]:
        raise InputError(f"{missing[0]} has no units, and the other has. Give it the attribute 'units'.")
    kinds = [units.rain_kind(variable.units) for variable in (forecast, observed)]
    if all(kinds):
        # Two depths are over one period, whatever it is. A depth beside a rate must say what its own is.
        hours = (1.0, 1.0) if kinds[0] == kinds[1] else (forecast.period_hours, observed.period_hours)
        scales = [units.rain_scale(v.units, h, v.source) for v, h in zip((forecast, observed), hours, strict=True)]
        return scales[0] / scales[1], 0.0
    zero, one = units.convert(np.array([0.0, 1.0]), forecast.units, observed.units, forecast.source)
    return float(one - zero), float(zero)


def _fields(dataset: xr.Dataset) -> list[Hashable]:
    """The numeric variables that could be scored: those that change with time, if any does."""
    bounds = {field.attrs.get("bounds", field.encoding.get("bounds")) for field in dataset.variables.values()}
    names = [name for name, field in dataset.items() if field.dims and field.dtype.kind in "iuf" and name not in bounds]
    names = [name for name in names if ALIASES.get(str(name), name) not in ("lat", "lon")]
    return [name for name in names if {"time", "valid_time"} & set(dataset[name].dims)] or names


def _only(names: list[Hashable], path: Path, flag: str) -> Hashable:
    if not names:
        raise InputError(f"{path} has no numeric variable to score. Check that it is the right file.")
    if TARGET not in names and len(names) > 1:
        raise InputError(f"Cannot tell which variable of {path} to score, among {names}. Name one with {flag}.")
    return TARGET if TARGET in names else names[0]


def _variable(dataset: xr.Dataset, path: Path, name: Hashable) -> Variable:
    if name not in dataset.data_vars or dataset[name].dtype.kind not in "iuf":
        raise InputError(f"{path} has no numeric variable {name!r}; it has {list(dataset)}. Name one of those.")
    source = f"{name!r} in {path}"
    if empty := [dim for dim, size in dataset[name].sizes.items() if not size]:
        raise InputError(f"{source} has nothing along {empty[0]!r}. Check the selection that it was written from.")
    array = _in_usual_names(dataset, name, source)
    if not is_rain(array):
        return Variable(array, source, None)
    period = reading.accumulation_period(dataset, [str(name)], str(path))
    if array.attrs.get("GRIB_stepType") == "accum" and lead_names(array) and period is None:
        raise InputError(
            f"{source} may hold totals since the start of its forecast. If so, take their differences; "
            "then give it the attribute period_hours."
        )
    return Variable(array, source, period)


def _in_usual_names(dataset: xr.Dataset, name: Hashable, source: str) -> xr.DataArray:
    """With its places, projection and periods as coordinates, and no dimension of length 1 but its times."""
    dataset = dataset.rename({old: new for old, new in ALIASES.items() if old in dataset and new not in dataset})
    projection = str(dataset[name].attrs.get("grid_mapping"))
    array = dataset.set_coords([c for c in ("lat", "lon", "valid_time", projection) if c in dataset])[name]
    if (bounds := reading.time_bounds(dataset)) is not None:
        if bounds.shape[:1] != (2,) or bounds.dims[0] in array.dims or not set(bounds.dims[1:]) <= set(array.dims):
            raise InputError(_BAD_BOUNDS.format(source))
        array = array.assign_coords({PERIOD_END: bounds[-1]})
    if "time" in array.coords and "valid_time" not in array.coords and array["time"].dims not in ((), ("time",)):
        array = array.rename(time="valid_time")  # As iris has it, along the starts and the leads.
    own_dims = {array[c].dims[0]: c for c in ("lat", "lon") if c in array.coords and array[c].ndim == 1}
    if len(own_dims) == 2:  # A grid, whatever its dimensions are called. Stations have both along one.
        array = array.swap_dims(own_dims).drop_vars(own_dims.keys() - {"lat", "lon"}, errors="ignore")
    return array.squeeze([dim for dim, size in array.sizes.items() if size == 1 and dim not in ("time", "valid_time")])


def _at_valid_times(array: xr.DataArray, source: str) -> xr.DataArray:
    """With a dimension `time` that has the valid times."""
    leads = lead_names(array)
    if "valid_time" in array.coords:
        times = array["valid_time"]
    elif "time" in array.coords:
        times = array["time"]
        meaning = times.attrs.get("standard_name")
        if meaning == "forecast_reference_time" or (leads and meaning != "time"):
            raise InputError(
                f"The 'time' of {source} may be when a forecast starts, not when it is valid. Add the coordinate "
                "'valid_time', or give 'time' the standard_name 'time' if it is the valid time."
            )
    else:
        raise InputError(f"{source} has no coordinate 'time' or 'valid_time'. Add one, even for a single field.")
    if times.ndim > 1:
        raise InputError(f"{source} has valid times along {times.dims}. Keep one series of them.")
    array = array.drop_vars(["time", "valid_time", *leads, *times.dims], errors="ignore")
    array = array.rename({times.dims[0]: "time"}) if times.dims else array.expand_dims("time")
    array = array.assign_coords(time=np.atleast_1d(times.values))
    if PERIOD_END in array.coords:
        if array[PERIOD_END].size != array.sizes["time"]:
            raise InputError(_BAD_BOUNDS.format(source))
        array = array.assign_coords({PERIOD_END: ("time", np.atleast_1d(array[PERIOD_END].values))})
    reading.require_dates(array, source)
    stamps, counts = np.unique(reading.as_stamps(array.indexes["time"]), return_counts=True)
    if counts.max() > 1:
        raise InputError(f"The time {stamps[counts.argmax()]} comes twice in {source}. Keep one of the two.")
    return array
