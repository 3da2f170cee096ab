"""What reading any file of rain takes: opening it, and making sure of its times, period and values."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from downscaling.data import units
from downscaling.errors import InputError

LEAST_RAIN = -0.02  # In mm/h. Packing leaves small negative values.
MOST_RAIN = 3000.0  # In mm over the period. Anything beyond these two marks a gap or has the wrong unit.
DAY = 86_400  # Seconds.
GAP_MARKS = np.array([-99.9, -99.99, -999, -999.9, -999.99, -9999, -9999.9, -99999, -32767, -32768, -9.99e8], "f4")
GAP_MARKS = np.append(GAP_MARKS, np.array([9999, 32767, 65535, 99999, 1e15], "f4"))
MOST_LABELS = 5 * 10**6  # Along a dimension that has a coordinate. That is five centuries of hours.


@contextlib.contextmanager
def explained(failure: str) -> Iterator[None]:
    """For reading a user's file. What the libraries raise on a damaged one depends on its format and its codec."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{failure} ({error}). Copy or write it again.") from error


def open_dataset(path: Path) -> xr.Dataset:
    """Opens a NetCDF file or a Zarr folder, reading no more than its coordinates."""
    if not path.exists():
        raise InputError(f"There is no {path}. Give the path of a NetCDF file or a Zarr folder.")
    with explained(f"Cannot open {path} as NetCDF or Zarr"), warnings.catch_warnings(action="ignore"):
        engine = "zarr" if path.is_dir() else "netcdf4"
        raw = xr.open_dataset(path, engine=engine, cache=False, decode_cf=False, create_default_indexes=False)
        for name, variable in raw.variables.items():
            if name in raw.dims and variable.size > MOST_LABELS:
                raise InputError(f"{name!r} in {path} has {variable.size:,} entries. Keep at most {MOST_LABELS:,}.")
        if path.is_file():
            require_whole(path)
        dataset = decoded(raw)
    dataset.set_close(raw.close)
    return dataset


def decoded(dataset: xr.Dataset) -> xr.Dataset:
    """Unpacked, masked and dated by its CF attributes, if it still has any."""
    dataset = dataset.copy()
    for variable in dataset.variables.values():
        attributes = variable.attrs
        variable.encoding = {key: value for key, value in variable.encoding.items() if key not in attributes}
        for key in ("scale_factor", "add_offset"):
            if isinstance(attributes.get(key), np.float32):  # In float32, 10 x 0.01 falls short of 0.1.
                attributes[key] = float(str(attributes[key]))
        if variable.dtype.kind == "f" and (keys := {"_FillValue", "missing_value"} & set(attributes)):
            marks = [np.asarray(attributes[key], float) for key in keys]
            # NCO leaves a float64 mark on float32 values, and CDO a float32 one among float64 values.
            with np.errstate(over="ignore"):
                both = np.hstack([*marks, *(mark.astype(np.float32) for mark in marks)]).astype(variable.dtype)
            attributes["missing_value"] = np.unique(both)
    with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
        return xr.decode_cf(dataset, decode_timedelta=False)


def require_whole(path: Path) -> None:
    """Raises `ValueError` for a classic file that is cut short, where the NetCDF library would read zeros."""
    with path.open("rb") as file:
        mark = file.read(4)
    if mark == b"CDF\x05":  # SciPy cannot read it, so a cut no longer than the header goes unseen.
        with xr.open_dataset(path, engine="netcdf4", decode_cf=False, create_default_indexes=False) as raw:
            if path.stat().st_size < raw.nbytes:
                raise ValueError("it is cut short")
    if mark in (b"CDF\x01", b"CDF\x02"):
        from scipy.io import netcdf_file

        # The error's traceback holds the half-open file, which warns when it goes.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
            return netcdf_file(path, mmap=True).close()
        raise ValueError("it is cut short, or its header is impossible")
    return None


def trace_of(rain: xr.DataArray) -> float:
    """The most that no rain can have become in packing with an offset, in the field's own units."""
    return 0.501 * abs(float(rain.encoding.get("scale_factor", 0))) if rain.encoding.get("add_offset") else 0.0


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
    """Refuses an absurd value, or one of the usual marks of a gap that lies far beyond all the others."""
    for sign, extreme in (-1, np.fmin), (1, np.fmax):
        end = extreme.reduce(values, axis=None, initial=0)
        is_mark = abs(end) > 1e19
        if not is_mark and np.float32(end) in GAP_MARKS:
            others = values[sign * values < sign * end]
            is_mark = not (sign * others > sign * end / 2).any() and bool(len(others) or sign < 0)
        if is_mark:
            raise InputError(f"{what} has the value {end:g}. If it marks a gap, declare it as _FillValue or use NaN.")
