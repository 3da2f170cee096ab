"""Dates in any CF calendar: as whole seconds since 1970, as ISO 8601 text, and as xarray holds them."""

import datetime
import functools
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

MINUTE, HOUR, DAY = 60, 3600, 86_400
EPOCH = "seconds since 1970-01-01"
EARLIEST, LATEST = -63 * 10**9, 256 * 10**9  # In seconds: beyond the years 1 and 9999 of every calendar.
_SYNONYMS = {"gregorian": "standard", "proleptic_gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}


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
    """Returns the dates to the nearest minute, since days in floating point are no more exact."""
    values = dates.values
    if dates.dtype.kind == "M":
        found = np.where(np.isnat(values), np.nan, values.astype("M8[s]").astype(np.int64))
    else:
        found = np.asarray(cftime.date2num(values, EPOCH, values.flat[0].calendar), float)
    if not ((found >= EARLIEST) & (found <= LATEST)).all():
        raise ValueError("some of its times are missing, or outside the years 1 to 9999")
    return xr.Variable(dates.dims, MINUTE * np.rint(found / MINUTE).astype(np.int64))


def to_dates(times: Any, calendar: str) -> np.ndarray:
    """Returns seconds as xarray would decode them: `datetime64` where that type can hold them, and else cftime's."""
    times = np.asarray(times, np.int64)
    if calendar == "standard" and np.abs(times).max(initial=0) < 2**63 / 1e9:
        return times.astype("M8[s]").astype("M8[ns]")
    return np.asarray(dates(times, calendar))


def dates(times: Any, calendar: str) -> Any:
    return cftime.num2date(times, EPOCH, cf_calendar(calendar))


def seconds(*fields: Any, calendar: Any = "standard") -> int:
    """Returns the seconds since 1970 of a year, month, day and so on."""
    if calendar == "standard":  # Many times as quick.
        return int(datetime.datetime(*fields).replace(tzinfo=datetime.UTC).timestamp())
    return int(cftime.date2num(functools.partial(cftime.datetime, calendar=calendar)(*fields), EPOCH))


def stamp(time: int, calendar: str) -> str:
    """Returns a time to the minute, for messages."""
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
