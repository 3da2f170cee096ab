"""What reading any file of rain takes: opening it, and making sure of its times, period and values."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from downscaling.data import units
from downscaling.errors import InputError

LEAST_RAIN = -0.02  # In mm/h. Packing leaves small negative values.
MOST_RAIN = 3000.0  # In mm over the period. Anything beyond these two marks a gap or has the wrong unit.
DAY = 86_400  # Seconds.
GAP_MARKS = np.array([-999, -999.9, -9999, -9999.9, -99999, -32767, -32768], np.float32)


def open_dataset(path: Path) -> xr.Dataset:
    """Opens a NetCDF file or a Zarr folder, reading no more than its coordinates."""
    if not path.exists():
        raise InputError(f"There is no {path}. Give the path of a NetCDF file or a Zarr folder.")
    try:
        raw = xr.open_dataset(path, engine="zarr" if path.is_dir() else "netcdf4", cache=False, decode_cf=False)
        for variable, key in itertools.product(raw.variables.values(), ("scale_factor", "add_offset")):
            if isinstance(variable.attrs.get(key), np.float32):  # In float32, 10 x 0.01 falls short of 0.1.
                variable.attrs[key] = float(str(variable.attrs[key]))
        return xr.decode_cf(raw, decode_timedelta=False)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot open {path} as NetCDF or Zarr ({error}). Copy or write it again.") from error


def require_dates(dataset: xr.Dataset | xr.DataArray, source: str) -> None:
    times = dataset.indexes.get("time")
    if not isinstance(times, pd.DatetimeIndex | xr.CFTimeIndex) or times.empty or times.hasnans:
        raise InputError(
            f"{source} needs a dimension 'time' with a date for each entry. "
            "Name it so, and give it CF units such as 'hours since 1970-01-01'."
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
    owners = {"the file": dataset} | {name: dataset[name] for name in names if name in dataset}
    stated = {name: owner.attrs["period_hours"] for name, owner in owners.items() if "period_hours" in owner.attrs}
    if not stated and (bounds := time_bounds(dataset)) is not None:
        ends = bounds.values
        lengths = np.diff(ends, axis=0).astype("m8[s]").astype(int)
        # Tools that sum 24 hourly fields may give the first and last stamps as bounds, 23 hours apart.
        if (length := lengths.max()) != lengths.min() or (length and max(length, DAY) % min(length, DAY)):
            raise InputError(
                f"The time bounds of {source} are {lengths.min() / 3600:g} to {length / 3600:g} hours apart. "
                "They must give one period that fits into days. Correct them, or set the attribute period_hours."
            )
        return float(length / 3600)
    try:
        hours = [float(value) for value in stated.values()]
    except (TypeError, ValueError):
        hours = [np.nan]
    if hours and not (min(hours) >= 0 and np.allclose(hours, hours[0], rtol=1e-3)):
        raise InputError(f"The rain of {source} needs one period, as a number of hours; it has {stated}.")
    return hours[0] if hours else None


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


def require_declared_gaps(values: np.ndarray, what: str) -> None:
    """Refuses an absurd value, or one of the usual marks of a gap that lies far below all the others."""
    flags = values[np.abs(values) > 1e19]
    lowest = np.fmin.reduce(values, axis=None, initial=0)
    if len(flags) or (lowest in GAP_MARKS and not ((values > lowest) & (values < lowest / 2)).any()):
        flag = flags[0] if len(flags) else lowest
        raise InputError(f"{what} has the value {flag:g}. If it marks a gap, declare it as _FillValue or use NaN.")
