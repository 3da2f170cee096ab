"""Opens a NetCDF file or a Zarr folder, and decodes its packing, gaps and dates."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import pandas as pd
import xarray as xr

from downscaling.cf import axes, chunks, gaps, limits, providers
from downscaling.cf.calendars import is_dates
from downscaling.cf.times import bounds_names
from downscaling.errors import InputError


@contextlib.contextmanager
def explained(failure: str) -> Iterator[None]:
    """Turns any error into an `InputError`. What the libraries raise on a damaged file depends on its format."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{failure} ({error}). Copy or write it again.") from error


def open_dataset(path: Path) -> xr.Dataset:
    """Opens a NetCDF file or a Zarr folder that a user has named, reading no more than its coordinates."""
    if not path.exists():
        raise InputError(f"There is no {path}. Give the path of a NetCDF file or a Zarr folder.")
    if path.is_file() and not is_netcdf(path):
        raise InputError(
            f"Cannot open {path} as NetCDF or Zarr, since it is in another format. Convert it with xarray or, if it "
            "is a provider's file, with 'python -m downscaling prepare'."
        )
    with explained(f"Cannot open {path} as NetCDF or Zarr"):
        return open_decoded(path, str(path))


def is_netcdf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4).startswith((b"CDF", b"\x89HDF"))


def open_decoded(path: Path, source: str) -> xr.Dataset:
    """Does the same for a file that messages call `source`, and leaves the errors of a damaged one to the caller."""
    options: dict[str, Any] = {"engine": "zarr"}
    if path.is_file():
        with netCDF4.Dataset(path) as file:
            group, attributes = providers.data_group(file), file.__dict__
        options = {"engine": "netcdf4", "group": group}
    with warnings.catch_warnings(action="ignore"):
        raw = xr.open_dataset(path, cache=False, decode_cf=False, create_default_indexes=False, **options)
        _require_within_limits(raw, source)
        if path.is_file():
            _require_whole(path)
            raw.attrs = attributes | raw.attrs
        for variable in raw.variables.values():
            variable.encoding["group"] = options.get("group")
        dataset = decoded(raw, source)
    dataset.set_close(raw.close)
    return dataset


def decoded(dataset: xr.Dataset, source: str) -> xr.Dataset:
    """Returns the dataset unpacked, masked and dated by whichever CF attributes it still has. It reads no field."""
    zoned = {name: index for name, index in dataset.indexes.items() if isinstance(index.dtype, pd.DatetimeTZDtype)}
    dataset = dataset.copy().assign_coords({name: index.tz_convert(None) for name, index in zoned.items()})
    time_dims = {dim for variable in dataset.variables.values() if _is_time(variable) for dim in variable.dims}
    fields = [name for name, field in dataset.items() if field.dtype.kind in "iuf" and not _is_time(field.variable)]
    dataset = dataset.assign({name: chunks.quick_to_read(dataset.variables[name], time_dims) for name in fields})
    for name, variable in dataset.variables.items():
        _mend_packing(variable, f"{name!r} in {source}")
    with warnings.catch_warnings(action="ignore"):
        dataset = xr.decode_cf(providers.with_calendars(dataset), decode_times=False, decode_timedelta=False)
        dataset = _with_dates(dataset)
    # The valid range of a coordinate is often wrong, as when longitudes have been moved from 0-360 to start at -180.
    fields = [name for name in fields if name in dataset.data_vars and not axes.angle_of(dataset, name)]
    masked = {name: gaps.within_valid_range(dataset.variables[name], f"{name!r} in {source}") for name in fields}
    return providers.in_cf_form(dataset.assign(masked), source)


def _is_time(variable: xr.Variable) -> bool:
    return (
        " since " in str(variable.attrs.get("units"))
        or variable.dtype.kind == "M"
        or (variable.ndim == 1 and is_dates(variable))
    )


def _require_within_limits(raw: xr.Dataset, source: str) -> None:
    """Decoding reads the coordinate of every dimension at once."""
    for name, variable in raw.variables.items():
        is_time = name == "time" or " since " in str(variable.attrs.get("units"))
        if is_time and variable.size > limits.MOST_TIMES * max(variable.ndim, 1):  # Bounds have two for each time.
            raise InputError(
                f"{source} claims {variable.size:,} times along its dimensions. Keep at most {limits.MOST_TIMES:,}."
            )
    limits.require_at_most(sum(raw.sizes.values()), limits.LONGEST_AXIS, "entries along its dimensions", source)


def _mend_packing(variable: xr.Variable, what: str) -> None:
    """Changes the attributes that tools leave in a form which would decode to wrong values."""
    attributes = variable.attrs
    variable.encoding = {key: value for key, value in variable.encoding.items() if key not in attributes}
    for key in ("scale_factor", "add_offset"):
        if not np.isfinite(attributes.get(key, 0)).all():  # As NCO leaves it, from a field with NaN.
            raise InputError(f"{what} has a {key} of NaN. Pack it again, with a numeric _FillValue.")
        if isinstance(attributes.get(key), np.float32):  # In float32, 10 x 0.01 falls short of 0.1.
            attributes[key] = float(str(attributes[key]))
    if variable.dtype.kind == "f" and (keys := {"_FillValue", "missing_value"} & set(attributes)):
        marks = [np.asarray(attributes[key], float) for key in keys]
        # NCO leaves a float64 fill value on float32 values, and CDO a float32 one among float64 values.
        with np.errstate(over="ignore"):
            both = np.hstack([*marks, *(mark.astype(np.float32) for mark in marks)]).astype(variable.dtype)
        attributes["missing_value"] = np.unique(both)


def _with_dates(dataset: xr.Dataset) -> xr.Dataset:
    """A variable whose dates cannot be decoded keeps its numbers, since the wanted fields may not use it."""
    variables = {name: v for name, v in dataset.variables.items() if " since " in str(v.attrs.get("units"))}
    for name, time in list(variables.items()):
        for key in dataset.variables.keys() & bounds_names(name, time):  # Bounds inherit the units and the calendar.
            variables[key] = bounds = dataset.variables[key].copy(deep=False)
            inherited = ["calendar"] if " since " in str(bounds.attrs.get("units")) else ["calendar", "units"]
            bounds.attrs |= {part: time.attrs[part] for part in inherited if part in time.attrs}
    dates = {}
    for name, variable in variables.items():
        with contextlib.suppress(ValueError, OverflowError, TypeError, AttributeError):
            dates[name] = xr.coders.CFDatetimeCoder().decode(variable.to_base_variable(), name).load()
    coords = {name: dates.pop(name) for name in list(dates) if name in dataset.coords}
    return dataset.assign_coords(coords).assign(dates)


def _require_whole(path: Path) -> None:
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
