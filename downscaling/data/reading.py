"""What reading any file of rain takes: making sure of its times, period and values."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from downscaling.data import units
from downscaling.data.opening import explained
from downscaling.errors import InputError

LEAST_RAIN = -0.02  # In mm/h. Packing leaves small negative values.
MOST_RAIN = 3000.0  # In mm over the period. Anything beyond these two marks a gap or has the wrong unit.
DAY = 86_400  # Seconds.
LOW_MARKS = (-99, -99.9, -99.99, -888, -999, -999.9, -999.99, -8888, -9999, -9999.9, -99999, -32767, -32768, -9.99e8)
GAP_MARKS = (*LOW_MARKS, 9999, 9999.9, 32767, 65535, 99999, 1e15)
RAIN_MARKS = (*GAP_MARKS, 999, 999.9)


def packing_step(field: xr.DataArray) -> float:
    """In its own units; 0 if it is not packed into integers."""
    is_packed = np.dtype(field.encoding.get("dtype", float)).kind in "iu"
    return abs(float(field.encoding.get("scale_factor", 0))) * is_packed


def trace_of(rain: xr.DataArray) -> float:
    """The most that no rain can have become in packing with an offset."""
    return 0.501 * packing_step(rain) if rain.encoding.get("add_offset") else 0.0


def require_dates(dataset: xr.Dataset | xr.DataArray, source: str) -> None:
    times = dataset.indexes.get("time")
    if not isinstance(times, pd.DatetimeIndex | xr.CFTimeIndex) or times.empty or times.hasnans:
        raise InputError(
            f"{source} needs a dimension 'time' with a date for each entry. "
            "Name it so, and give it CF units such as 'hours since 1970-01-01', as 'cdo -r copy' does."
        )


def as_stamps(times: pd.DatetimeIndex | xr.CFTimeIndex) -> np.ndarray:
    """ISO 8601 text, which sorts and compares alike in every calendar."""
    return np.array([time.isoformat()[:19] for time in times.round("s")], "U19")


def time_bounds(dataset: xr.Dataset) -> xr.Variable | None:
    """`[2, ...]`: the start and the end of the period of each time, if the file has them."""
    for time in (dataset[name] for name in ("valid_time", "time") if name in dataset.variables):
        if (name := (time.attrs | time.encoding).get("bounds")) in dataset.variables:
            return dataset[name].variable.transpose(..., *time.dims, missing_dims="ignore")
    return None


def accumulation_period(dataset: xr.Dataset, names: Sequence[str], source: str) -> float | None:
    """In hours, of the rain fields `names`: 0 for snapshots, and None if the file does not say."""
    fields = {name: dataset[name] for name in names if name in dataset}
    owners = {"the file": dataset} | fields
    stated = {name: owner.attrs["period_hours"] for name, owner in owners.items() if "period_hours" in owner.attrs}
    with explained(f"Cannot read the time bounds of {source}"):
        bounds = time_bounds(dataset)
        lengths = None if bounds is None else np.diff(bounds.values, axis=0).astype("m8[s]").astype(int)
    if stated:
        return _stated_period(stated, 0 if lengths is None else lengths.min() / 3600, source)
    if lengths is None:
        return None
    # Tools that sum 24 hourly fields may give the first and last stamps as bounds, 23 hours apart.
    if (length := lengths.max()) != lengths.min() or (length and max(length, DAY) % min(length, DAY)):
        raise InputError(
            f"The time bounds of {source} are {lengths.min() / 3600:g} to {length / 3600:g} hours apart. "
            "They must give one period that fits into days. Correct them, or set the attribute period_hours."
        )
    # And CDO gives the mean of one field its stamp as both bounds.
    is_mean = any(re.search("time: (mean|sum)", str(field.attrs.get("cell_methods"))) for field in fields.values())
    return None if is_mean and not length else float(length / 3600)


def _stated_period(stated: Mapping[str, Any], bounded_hours: float, source: str) -> float:
    try:
        hours = [float(value) for value in stated.values()]
    except (TypeError, ValueError):
        hours = [np.nan]
    if not (min(hours) >= 0 and np.allclose(hours, hours[0], rtol=1e-3)):
        raise InputError(f"The rain of {source} needs one period, as a number of hours; it has {stated}.")
    if bounded_hours > 1.5 * hours[0]:
        raise InputError(
            f"The time bounds of {source} are {bounded_hours:g} hours apart, but period_hours is {hours[0]:g} on "
            f"{list(stated)}. Tools keep that attribute when they sum over time: correct it."
        )
    return hours[0]


def same_period(a: float | None, b: float | None) -> bool:
    """A period that is not known contradicts none."""
    return a is None or b is None or bool(np.isclose(a, b, rtol=1e-3))


def require_rain(values: np.ndarray, found_units: str, period_hours: float | None, what: str) -> None:
    """Refuses values that no rain can have. `what` names them in the error."""
    scale = units.rain_scale(found_units, period_hours, what)
    least, most = LEAST_RAIN / scale, MOST_RAIN / units.nominal_hours(found_units, period_hours) / scale
    if (impossible := (values < least) | (values > most)).any():
        raise InputError(
            f"{what} has the value {values[impossible][0]:g} {found_units}, which cannot be rain. If it marks a "
            "gap, declare it as _FillValue or replace it with NaN; if not, correct the units."
        )
    require_declared_gaps(values, what, RAIN_MARKS)


def require_declared_gaps(values: np.ndarray, what: str, marks: Sequence[float] = GAP_MARKS) -> None:
    """Refuses an absurd value, or one of the usual marks of a gap that lies far beyond all values but such marks."""

    def are_marks(found: np.ndarray) -> bool:
        return bool(np.isclose(np.unique(found)[:, None], marks, rtol=2e-6).any(axis=1).all())  # Packing rounds them.

    for sign, extreme in (-1, np.fmin), (1, np.fmax):
        end = extreme.reduce(values, axis=None, initial=0)
        is_gap = abs(end) > 1e19
        if not is_gap and are_marks(end):
            is_far = sign * values > sign * end / 2
            # A lone pressure may be 99999 Pa.
            is_gap = are_marks(values[is_far]) and (sign < 0 or not (is_far | np.isnan(values)).all())
        if is_gap:
            raise InputError(f"{what} has the value {end:g}. If it marks a gap, declare it as _FillValue or use NaN.")
