"""Opens a user's NetCDF file or Zarr folder, and decodes it."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from downscaling.errors import InputError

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
        dataset = decoded(raw, str(path))
    dataset.set_close(raw.close)
    return dataset


def decoded(dataset: xr.Dataset, source: str) -> xr.Dataset:
    """Unpacked, masked and dated by its CF attributes, if it still has any."""
    zoned = {name: index for name, index in dataset.indexes.items() if isinstance(index.dtype, pd.DatetimeTZDtype)}
    dataset = dataset.copy().assign_coords({name: index.tz_convert(None) for name, index in zoned.items()})
    for name, variable in dataset.variables.items():
        attributes = variable.attrs
        variable.encoding = {key: value for key, value in variable.encoding.items() if key not in attributes}
        for key in ("scale_factor", "add_offset"):
            if not np.isfinite(attributes.get(key, 0)).all():  # As NCO leaves it, from a field with NaN.
                raise InputError(f"{name!r} in {source} has a {key} of NaN. Pack it again, with a numeric _FillValue.")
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
