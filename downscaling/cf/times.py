"""Converts dates in any CF calendar, and finds a dataset's valid times, forecast starts, leads and time bounds."""

import dataclasses
import datetime
import functools
import re
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from downscaling.cf import units
from downscaling.cf.axes import words
from downscaling.errors import InputError

MINUTE, HOUR, DAY = 60, 3600, 86_400
EPOCH = "seconds since 1970-01-01"
EARLIEST, LATEST = -63 * 10**9, 256 * 10**9  # These seconds lie outside the years 1 to 9999 in every calendar.
_SYNONYMS = {"gregorian": "standard", "proleptic_gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}

START = "forecast_reference_time"
LEAD_NAMES = ("step", "lead", "lead_time", "leadtime", "forecast_period", "prediction_timedelta")
START_WORDS = {"reference", "reftime", "init", "initial", "initialization", "initialisation", "start", "issue", "base"}
LONGEST_LEAD = 400 * DAY  # A climate run also has a start, but it is not a forecast.
BAD_BOUNDS = "The time bounds of {} need a start and an end for each time. Correct them."


def is_dates(variable: xr.Variable) -> bool:
    if variable.dtype.kind == "O" and variable.size:
        return isinstance(variable[(0,) * variable.ndim].values.item(), cftime.datetime)
    return variable.dtype.kind == "M"


def calendar_of(dates: xr.Variable) -> str:
    """Returns one name for each calendar, whichever of its synonyms the file uses."""
    name = "standard" if dates.dtype.kind == "M" else dates.values.flat[0].calendar
    return _SYNONYMS.get(name, name)


def cf_calendar(calendar: str) -> str:
    return "proleptic_gregorian" if calendar == "standard" else calendar


def to_seconds(dates: xr.Variable) -> xr.Variable:
    """Returns dates as seconds since 1970, rounded to the minute because floating-point days are no more exact."""
    values = dates.values
    if dates.dtype.kind == "M":
        found = np.where(np.isnat(values), np.nan, values.astype("M8[s]").astype(np.int64))
    else:
        found = np.asarray(cftime.date2num(values, EPOCH, values.flat[0].calendar), float)
    if not ((found >= EARLIEST) & (found <= LATEST)).all():
        raise ValueError("some of its times are missing, or outside the years 1 to 9999")
    return xr.Variable(dates.dims, MINUTE * np.rint(found / MINUTE).astype(np.int64))


def to_dates(times: Any, calendar: str) -> np.ndarray:
    """Converts seconds since 1970 as xarray would: to `datetime64` if they fit in it, and else to cftime dates."""
    times = np.asarray(times, np.int64)
    if calendar == "standard" and np.abs(times).max(initial=0) < 2**63 / 1e9:
        return times.astype("M8[s]").astype("M8[ns]")
    return np.asarray(dates(times, calendar))


def dates(times: Any, calendar: str) -> Any:
    """Converts seconds since 1970 to cftime dates."""
    return cftime.num2date(times, EPOCH, cf_calendar(calendar))


def seconds(*fields: Any, calendar: Any = "standard") -> int:
    """Returns the seconds since 1970 of a year, month, day and so on."""
    if calendar == "standard":  # This is many times faster than cftime.
        return int(datetime.datetime(*fields).replace(tzinfo=datetime.UTC).timestamp())
    return int(cftime.date2num(functools.partial(cftime.datetime, calendar=calendar)(*fields), EPOCH))


def stamp(time: int, calendar: str) -> str:
    """Formats seconds since 1970 to the minute, for messages."""
    return str(dates(time, calendar).isoformat()[:16])


def as_stamps(times: Any) -> np.ndarray:
    """Returns a series of dates as ISO 8601 text, which sorts and compares alike in every calendar."""
    index = times if isinstance(times, pd.Index) else xr.IndexVariable("time", times).to_index()
    if isinstance(index, pd.DatetimeIndex):
        return np.datetime_as_string(index.round("s").values, "s").astype("U19")
    return np.array([time.isoformat()[:19] for time in index.round("s")], "U19")  # type: ignore[attr-defined]


def month_of(time: int, calendar: str = "standard") -> tuple[int, int]:
    """Returns the start and the end of the month that holds a time."""
    date = dates(time, calendar)
    following = date.year + date.month // 12, date.month % 12 + 1
    return seconds(date.year, date.month, 1, calendar=calendar), seconds(*following, 1, calendar=calendar)


def months_of(times: np.ndarray, calendar: str = "standard") -> np.ndarray:
    """Returns `[2, ...]`: the start and the end of the month that holds each time."""
    return np.array([month_of(time, calendar) for time in times.ravel().tolist()]).T.reshape(2, *times.shape)


def shortest_step(times: np.ndarray) -> int | None:
    """Returns the seconds between the closest two different times, or None if there is only one."""
    steps = np.diff(np.unique(times))
    return int(steps.min()) if len(steps) else None


@dataclasses.dataclass(frozen=True)
class Times:
    """The times of some fields. Except for `valid`, they are in seconds. `stamps` and `leads` share dimensions."""

    valid: xr.Variable  # The valid times as dates.
    stamps: xr.Variable  # The valid times as seconds since 1970.
    leads: xr.Variable | None  # The time since the start of each forecast. It is None if they are not forecasts.
    bounds: xr.Variable | None  # An extra first dimension holds the start and the end.
    names: tuple[Hashable, ...]  # The variables that state the times. Any that holds the valid times comes first.
    has_linked_bounds: bool = False  # Whether the attribute `bounds` names the bounds, as CF requires.

    @functools.cached_property
    def calendar(self) -> str:
        return calendar_of(self.valid)

    @property
    def dims(self) -> tuple[Hashable, ...]:
        return self.stamps.dims

    @property
    def starts(self) -> xr.Variable | None:
        """The start of the forecast of each valid time, in seconds."""
        return None if self.leads is None else self.stamps - self.leads

    def isel(self, index: Mapping[Hashable, Any]) -> "Times":
        parts = {name: part for name, part in vars(self).items() if isinstance(part, xr.Variable)}
        chosen: dict[str, Any] = {name: part.isel(index, missing_dims="ignore") for name, part in parts.items()}
        return dataclasses.replace(self, **chosen)

    @property
    def run_dim(self) -> Hashable | None:
        """The dimension along which the times of one run follow each other, if they have one."""
        if (starts := self.starts) is None:
            return self.dims[0] if len(self.dims) == 1 else None
        found = [dim for axis, dim in enumerate(self.dims) if not np.ptp(starts.values, axis).any()]
        return max(found, key=lambda dim: self.stamps.sizes[dim], default=None)


def find_times(
    dataset: xr.Dataset, source: str, dims: Collection[Hashable] | None = None, *, trusts: Collection[str] = ()
) -> Times | None:
    """Returns the times of the fields on `dims`, or of the whole dataset, or None if it has no dates.

    A plain `time` may be a valid time or a forecast's start. It counts as the valid time if `trusts` has
    "observations", since observations lie along it, or has "lead_time" and the lead has that name.
    """
    usable = {
        name: variable
        for name, variable in dataset.variables.items()
        if dims is None or all(dim in dims or size == 1 for dim, size in variable.sizes.items())
    }
    every_bound = {key for name, variable in dataset.variables.items() for key in bounds_names(name, variable)}
    dates = {name: v for name, v in usable.items() if name not in every_bound and v.ndim < 3 and is_dates(v)}
    period_start = next((name for name, variable in dates.items() if _starts_a_period(variable)), None)
    dates.pop(period_start, None)
    # If a file has several time axes, the field's dimensions show which one applies.
    if dims is not None and any(set(v.dims) & set(dims) for v in dates.values()):
        dates = {name: v for name, v in dates.items() if set(v.dims) <= set(dims)}
    lead_name = next((name for name, variable in usable.items() if _is_lead(name, variable)), None)
    valid_name, start_name = _choose(dates, "observations" in trusts)
    if valid_name is None and start_name is None:
        return None

    start = None if start_name is None else to_seconds(dates[start_name])
    if valid_name is not None:
        valid, stamps = dates[valid_name].to_base_variable(), to_seconds(dates[valid_name])
    if valid_name is not None and start is not None and set(start.dims) <= set(stamps.dims) | _single(start):
        leads = stamps - start.squeeze(list(set(start.dims) - set(stamps.dims)))
    else:
        leads = None if lead_name is None else _lead_seconds(usable[lead_name], lead_name, valid_name, source)
    if valid_name is None:
        assert start is not None
        if leads is None and not _is_analysis(dataset):
            raise InputError(
                f"{start_name!r} in {source} is when a forecast starts, and nothing says when it is valid. Add the "
                "coordinate 'valid_time'; or, if this is the valid time, give it that name."
            )
        stamps = start if leads is None else start + leads
        valid = xr.Variable(stamps.dims, to_dates(stamps.values, calendar_of(dates[start_name])))
    elif start is None and leads is not None and leads.values.any() and not (set(trusts) & {"observations", lead_name}):
        _require_valid(valid_name, valid, lead_name, leads, source)

    if leads is not None and not 0 < np.abs(leads.values).max(initial=0) <= LONGEST_LEAD:
        leads = None
    if leads is not None:
        leads = leads.squeeze(list(_single(leads) - set(stamps.dims)))
        sizes = dict(stamps.sizes) | dict(leads.sizes)
        stamps, leads = stamps.set_dims(sizes), leads.set_dims(sizes)
    bounds, bounds_name = _find_bounds(dataset, valid_name, period_start, source)
    if bounds is not None:
        bounds = bounds.set_dims({bounds.dims[0]: 2, **stamps.sizes})
    is_linked = valid_name is not None and bounds_name == _linked_bounds(dates[valid_name]) is not None
    names = tuple(name for name in (valid_name, start_name, lead_name, bounds_name) if name is not None)
    return Times(valid, stamps, leads, bounds, names, is_linked)


def bounds_names(name: Hashable, variable: xr.Variable) -> list[str]:
    """Returns the names that a variable's bounds may have. Some files have bounds, but no attribute that names them."""
    return [linked] if (linked := _linked_bounds(variable)) else [f"{name}_bnds", f"{name}_bounds"]


def duration_names(array: xr.DataArray) -> list[Hashable]:
    """Returns the coordinates that hold a lead or any other duration."""
    return [
        name
        for name, coord in array.coords.items()
        if _is_lead(name, coord.variable) or units.converts(str(coord.attrs.get("units", "1")), "s")
    ]


def _choose(dates: dict[Hashable, xr.Variable], is_observed: bool) -> tuple[Hashable | None, Hashable | None]:
    """Returns the names of the variables that hold the valid times and the forecast starts."""
    starts = [name for name, variable in dates.items() if _is_start(name, variable)]
    if "valid_time" in dates and "time" in dates and "time" not in starts:
        valid, time = dates["valid_time"], dates["time"]
        # ERA5's stamp may be left over from a selection, and observations have no start.
        if valid.size == 1 < time.size or is_observed or bool((valid == time).all()):
            return "time", next(iter(starts), None)
        starts.insert(0, "time")
    others = [name for name in dates if name not in starts]
    marked = [name for name in others if dates[name].attrs.get("standard_name") == "time"]
    series = [name for name in others if dates[name].dims == (name,)]
    named = [name for name in ("valid_time", "time") if name in others]
    valid_name = next((found[0] for found in (named[:1], marked, series, others) if len(found) == 1), None)
    if valid_name is None and is_observed and starts:
        return starts[0], None
    return valid_name, next(iter(starts), None)


def _is_start(name: Hashable, variable: xr.Variable) -> bool:
    meaning = str(variable.attrs.get("standard_name"))
    is_named = bool(START_WORDS & words(name)) and meaning != "time"
    return name != "valid_time" and (meaning == START or is_named)


def _starts_a_period(variable: xr.Variable) -> bool:
    return bool(re.search("start of (the )?accumulation", str(variable.attrs.get("long_name")).lower()))


def _is_lead(name: Hashable, variable: xr.Variable) -> bool:
    is_marked = name in LEAD_NAMES or str(variable.attrs.get("standard_name")) == "forecast_period"
    return is_marked and variable.ndim < 3 and variable.dtype.kind in "iufm"


def _is_analysis(dataset: xr.Dataset) -> bool:
    """Returns whether all GRIB fields are analyses, whose valid time cfgrib also calls a reference time."""
    return {str(field.attrs["GRIB_dataType"]) for field in dataset.values() if "GRIB_dataType" in field.attrs} == {"an"}


def _single(variable: xr.Variable) -> set[Hashable]:
    return {dim for dim, size in variable.sizes.items() if size == 1}


def lead_seconds(lead: xr.Variable, what: str) -> xr.Variable:
    """Returns leads in whole seconds. Numbers with no units are hours."""
    if lead.dtype.kind == "m":
        found = lead.values / np.timedelta64(1, "s")
    else:
        found = units.convert(lead.values.astype(float), str(lead.attrs.get("units", "h")), "s", what)
    if not np.isfinite(found).all():
        raise InputError(f"{what} has gaps. Give every lead a value.")
    return xr.Variable(lead.dims, np.rint(found).astype(np.int64))


def _lead_seconds(lead: xr.Variable, name: Hashable, valid_name: Hashable | None, source: str) -> xr.Variable:
    has_units = lead.dtype.kind == "m" or "units" in lead.attrs or name == "lead_time"
    if valid_name is None and not has_units and lead.any():
        raise InputError(f"{name!r} in {source} has no units, so the valid times are unknown. Add units, such as 'h'.")
    return lead_seconds(lead, f"{name!r} in {source}")


def _require_valid(name: Hashable, time: xr.Variable, lead_name: Hashable, leads: xr.Variable, source: str) -> None:
    """Raises `InputError` if `time` may be a forecast's start. Files with a lead use that name in both senses."""
    is_series = bool(leads.dims) and set(leads.dims) <= set(time.dims)
    if not (name == "valid_time" or time.attrs.get("standard_name") == "time" or is_series):
        raise InputError(
            f"{name!r} in {source} may be when a forecast starts or when it is valid, since there is also "
            f"{lead_name!r}. Add the coordinate 'valid_time', or give {name!r} the standard_name 'time' if it is the "
            f"valid time and {START!r} if it is the start."
        )


def _linked_bounds(variable: xr.Variable) -> str | None:
    name = variable.attrs.get("bounds", variable.encoding.get("bounds"))
    return name if isinstance(name, str) else None


def _find_bounds(
    dataset: xr.Dataset, name: Hashable | None, period_start: Hashable | None, source: str
) -> tuple[xr.Variable | None, Hashable | None]:
    if name is None:
        return None, None
    time = dataset.variables[name]
    if (key := next((key for key in bounds_names(name, time) if key in dataset.variables), None)) is None:
        if period_start is None:
            return None, None
        return xr.Variable.concat([to_seconds(dataset.variables[period_start]), to_seconds(time)], "side"), period_start
    bounds = dataset.variables[key]
    *repeats, side = [dim for dim in bounds.dims if dim not in time.dims] or [None]
    bounds = bounds.isel(dict.fromkeys(repeats, 0))  # xarray repeats every variable along a new dimension.
    is_usable = bounds.sizes.get(side) == 2 and bounds.size == 2 * time.size and is_dates(bounds)
    if not is_usable and _linked_bounds(time):
        raise InputError(BAD_BOUNDS.format(source))
    if not is_usable:
        return None, None
    ends = np.sort(to_seconds(bounds).set_dims((side, *time.dims)).values, axis=0)
    stamps = to_seconds(time).values
    if not _linked_bounds(time) and not ((ends[0] <= stamps) & (stamps <= ends[1])).all():
        return None, None  # These bounds were left over from other times.
    return xr.Variable(("side", *time.dims), ends), key
