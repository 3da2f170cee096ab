"""Opens NetCDF and Zarr data, decodes its packing, gaps and dates, and rejects values that cannot be real."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import pandas as pd
import xarray as xr

from downscaling import limits
from downscaling.cf import axes, lazy, providers, units
from downscaling.cf.lazy import Key, computed
from downscaling.cf.times import bounds_names, is_dates
from downscaling.errors import InputError
from downscaling.runtime.files import is_url

LEAST_RAIN = -0.02  # The unit is mm/h. Packing leaves small negative values.
MOST_RAIN = 3000.0  # The unit is mm per period. A value outside these limits is a fill value or has the wrong unit.
# Providers often use these fill values without declaring them.
LOW_FILL_VALUES = (
    -99,
    -99.9,
    -99.99,
    -888,
    -999,
    -999.9,
    -999.99,
    -8888,
    -9999,
    -9999.9,
    -99999,
    -32767,
    -32768,
    -9.99e8,
)
FILL_VALUES = (*LOW_FILL_VALUES, 9999, 9999.9, 32767, 65535, 99999, 1e15)
RAIN_FILL_VALUES = (*FILL_VALUES, 999, 999.9)
MOST_FLAGS = 16  # If more distinct values than this lie outside a valid range, they are measurements and not flags.
_RANGE = ("valid_range", "valid_min", "valid_max")


@contextlib.contextmanager
def explained(failure: str, remedy: str = "The data may be damaged, or in an unsupported form.") -> Iterator[None]:
    """Re-raises errors as `InputError`. It catches every type, since each format's library raises different ones."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{failure} ({error}). {remedy}") from error


def open_dataset(location: Path | str) -> xr.Dataset:
    """Opens a NetCDF file, a Zarr folder or the fsspec URL of a Zarr store, reading no more than its coordinates."""
    if is_url(location):
        with explained(f"Cannot open {location} as Zarr", "Check the URL, and install fsspec's package for it."):
            return open_decoded(str(location), str(location))
    path = Path(location).expanduser()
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


def open_decoded(path: Path | str, source: str) -> xr.Dataset:
    """Opens and decodes NetCDF or Zarr data that messages call `source`. The caller handles the libraries' errors."""
    options: dict[str, Any] = {"engine": "zarr"}
    is_file = isinstance(path, Path) and path.is_file()
    if is_file:
        with netCDF4.Dataset(path) as file:
            group, attributes = providers.data_group(file), file.__dict__
        options = {"engine": "netcdf4", "group": group}
    with warnings.catch_warnings(action="ignore"):
        raw = xr.open_dataset(path, cache=False, decode_cf=False, create_default_indexes=False, **options)
        _require_within_limits(raw, source)
        if is_file:
            _require_whole(Path(path))
            raw.attrs = attributes | raw.attrs
        for variable in raw.variables.values():
            variable.encoding["group"] = options.get("group")
        dataset = decoded(raw, source)
    dataset.set_close(raw.close)
    return dataset


def decoded(dataset: xr.Dataset, source: str) -> xr.Dataset:
    """Returns the dataset with packing, gaps and dates decoded from its remaining CF attributes. It reads no field."""
    zoned = {name: index for name, index in dataset.indexes.items() if isinstance(index.dtype, pd.DatetimeTZDtype)}
    dataset = dataset.copy().assign_coords({name: index.tz_convert(None) for name, index in zoned.items()})
    time_dims = {dim for variable in dataset.variables.values() if _is_time(variable) for dim in variable.dims}
    fields = [name for name, field in dataset.items() if field.dtype.kind in "iuf" and not _is_time(field.variable)]
    dataset = dataset.assign({name: lazy.quick_to_read(dataset.variables[name], time_dims) for name in fields})
    for name, variable in dataset.variables.items():
        _correct_packing(variable, f"{name!r} in {source}")
    with warnings.catch_warnings(action="ignore"):
        dataset = xr.decode_cf(providers.with_calendars(dataset), decode_times=False, decode_timedelta=False)
        dataset = _with_dates(dataset)
    # The valid range of a coordinate is often wrong, as when longitudes have been moved from 0-360 to start at -180.
    fields = [name for name in fields if name in dataset.data_vars and not axes.angle_of(dataset, name)]
    masked = {name: within_valid_range(dataset.variables[name], f"{name!r} in {source}") for name in fields}
    return providers.in_cf_form(dataset.assign(masked), source)


def _is_time(variable: xr.Variable) -> bool:
    has_time_units = " since " in str(variable.attrs.get("units"))
    return has_time_units or variable.dtype.kind == "M" or (variable.ndim == 1 and is_dates(variable))


def _require_within_limits(raw: xr.Dataset, source: str) -> None:
    """Checks the sizes before decoding, which reads the coordinates of all dimensions at once."""
    for name, variable in raw.variables.items():
        is_time = name == "time" or " since " in str(variable.attrs.get("units"))
        if is_time and variable.size > limits.MOST_TIMES * max(variable.ndim, 1):  # Bounds have two for each time.
            raise InputError(
                f"{source} claims {variable.size:,} times along its dimensions. Keep at most {limits.MOST_TIMES:,}."
            )
    limits.require_at_most(sum(raw.sizes.values()), limits.LONGEST_AXIS, "entries along its dimensions", source)


def _correct_packing(variable: xr.Variable, what: str) -> None:
    """Corrects, in place, the attributes that some tools write in a form that would decode to wrong values."""
    attributes = variable.attrs
    variable.encoding = {key: value for key, value in variable.encoding.items() if key not in attributes}
    for key in ("scale_factor", "add_offset"):
        if not np.isfinite(attributes.get(key, 0)).all():  # NCO writes this when it packs a field that has NaN.
            raise InputError(f"{what} has a {key} of NaN. Pack it again, with a numeric _FillValue.")
        if isinstance(attributes.get(key), np.float32):  # In float32, 10 x 0.01 falls short of 0.1.
            attributes[key] = float(str(attributes[key]))
    if variable.dtype.kind == "f" and (keys := {"_FillValue", "missing_value"} & set(attributes)):
        fills = [np.asarray(attributes[key], float) for key in keys]
        # NCO leaves a float64 fill value on float32 values, and CDO a float32 one among float64 values.
        with np.errstate(over="ignore"):
            both = np.hstack([*fills, *(fill.astype(np.float32) for fill in fills)]).astype(variable.dtype)
        attributes["missing_value"] = np.unique(both)


def _with_dates(dataset: xr.Dataset) -> xr.Dataset:
    """Decodes dates. A variable that cannot be decoded keeps its numbers, since the wanted fields may not use it."""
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
        magic = file.read(4)
    if magic == b"CDF\x05":  # SciPy cannot read this format, so a loss smaller than the header is not detected.
        with xr.open_dataset(path, engine="netcdf4", decode_cf=False, create_default_indexes=False) as raw:
            if path.stat().st_size < raw.nbytes:
                raise ValueError("it is cut short")
    if magic in (b"CDF\x01", b"CDF\x02"):
        from scipy.io import netcdf_file

        # The error's traceback holds the half-open file, which warns when it is garbage-collected.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
            return netcdf_file(path, mmap=True).close()
        raise ValueError("it is cut short, or its header is invalid")
    return None


def packing_step(field: xr.DataArray | xr.Variable) -> float:
    """Returns the step between packed values, in the field's own units. It is 0 if they are not packed."""
    return abs(float(field.encoding.get("scale_factor", 0))) * _is_stored_as_integers(field)


def trace_of(rain: xr.DataArray) -> float:
    """Returns the largest value that a dry cell can have after packing with an offset."""
    return 0.501 * packing_step(rain) if rain.encoding.get("add_offset") else 0.0


def within_valid_range(field: xr.Variable, what: str) -> xr.Variable:
    """Returns an unpacked field with NaN outside its valid range (CF 2.5.1), which xarray itself ignores."""
    if not (limits := _valid_range(field)):
        return field
    dtype, flags = np.result_type(field.dtype, np.float32), set[float]()

    def read(key: Key) -> np.ndarray:
        values = field[key].values.astype(dtype)
        is_invalid = (values < limits[0]) | (values > limits[1])
        flags.update([] if _is_stored_as_integers(field) else np.unique(values[is_invalid])[: MOST_FLAGS + 1])
        if len(flags) > MOST_FLAGS:
            raise InputError(
                f"{what} has many different values outside its valid range, {limits[0]:.6g} to {limits[1]:.6g}. Tools "
                "keep that range when they convert or sum values. Remove the attributes valid_range, valid_min and "
                "valid_max, and replace any invalid values with NaN."
            )
        values[is_invalid] = np.nan
        return values

    masked = computed(field, read, dtype)
    masked.attrs = {key: value for key, value in field.attrs.items() if key not in _RANGE}
    return masked


def _is_stored_as_integers(field: xr.DataArray | xr.Variable) -> bool:
    return np.dtype(field.encoding.get("dtype", field.dtype)).kind in "iu"


def _valid_range(field: xr.Variable) -> tuple[float, float] | None:
    """Returns the valid range in unpacked units, widened to allow for rounding."""
    given = {key: np.ravel(field.attrs[key]) for key in _RANGE if key in field.attrs}
    given = {key: ends for key, ends in given.items() if ends.dtype.kind in "iuf" and ends.size == 1 + ("range" in key)}
    if not given:
        return None
    is_integer = all(ends.dtype.kind in "iu" for ends in given.values())
    if is_integer and str(field.encoding.get("_Unsigned")).lower() == "true":
        given = {key: ends.astype(f"u{np.dtype(field.encoding['dtype']).itemsize}") for key, ends in given.items()}
    ends = np.r_[given.get("valid_min", -np.inf), given.get("valid_max", np.inf)]
    ends = np.asarray(given.get("valid_range", ends), float)
    # CF gives the range in packed units. Files that give it unpacked, as NCEP's do, give it as floating-point numbers.
    if is_integer or not _is_stored_as_integers(field):
        scale, offset = float(field.encoding.get("scale_factor", 1)), float(field.encoding.get("add_offset", 0))
        ends = (ends * scale + offset)[:: 1 if scale > 0 else -1]
    slack = 0.5 * packing_step(field) + 2e-7 * np.abs(ends)
    return (float(ends[0] - slack[0]), float(ends[1] + slack[1])) if ends[0] < ends[1] else None


def require_rain(values: np.ndarray, found_units: str, period_hours: float | None, what: str) -> None:
    """Raises `InputError` for values that cannot be rain. `what` names them in the error."""
    scale = units.rain_scale(found_units, period_hours, what)
    least, most = LEAST_RAIN / scale, MOST_RAIN / units.nominal_hours(found_units, period_hours) / scale
    if (impossible := (values < least) | (values > most)).any():
        raise InputError(
            f"{what} has the value {values[impossible][0]:g} {found_units}, which cannot be rain. If it is a fill "
            "value, declare it as _FillValue or replace it with NaN. Otherwise correct the units."
        )
    require_declared_gaps(values, what, RAIN_FILL_VALUES)


def require_declared_gaps(values: np.ndarray, what: str, fills: Sequence[float] = FILL_VALUES) -> None:
    """Raises `InputError` for a huge value, or for one of the fill values `fills` that is far from all real values."""

    def are_fills(found: np.ndarray) -> bool:
        return bool(np.isclose(np.unique(found)[:, None], fills, rtol=2e-6).any(axis=1).all())  # Packing rounds them.

    for sign, extreme in (-1, np.fmin), (1, np.fmax):
        end = extreme.reduce(values, axis=None, initial=0)
        is_gap = abs(end) > 1e19
        if not is_gap and are_fills(end):
            is_far = sign * values > sign * end / 2
            # A field with no smaller values may be a real pressure of 99999 Pa.
            is_gap = are_fills(values[is_far]) and (sign < 0 or not (is_far | np.isnan(values)).all())
        if is_gap:
            raise InputError(f"{what} has the value {end:g}. If it means a gap, declare it as _FillValue or use NaN.")
