"""Which values are gaps, and which values no field can have."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from downscaling.cf import units
from downscaling.cf.lazy import Key, computed
from downscaling.errors import InputError

LEAST_RAIN = -0.02  # In mm/h. Packing leaves small negative values.
MOST_RAIN = 3000.0  # In mm over the period. Anything beyond these two marks a gap or has the wrong unit.
LOW_MARKS = (-99, -99.9, -99.99, -888, -999, -999.9, -999.99, -8888, -9999, -9999.9, -99999, -32767, -32768, -9.99e8)
GAP_MARKS = (*LOW_MARKS, 9999, 9999.9, 32767, 65535, 99999, 1e15)
RAIN_MARKS = (*GAP_MARKS, 999, 999.9)
MOST_FLAGS = 16  # More different values than this outside a valid range are measurements, and not flags.
_RANGE = ("valid_range", "valid_min", "valid_max")


def packing_step(field: xr.DataArray | xr.Variable) -> float:
    """Returns the step between packed values, in the field's own units. It is 0 if they are not packed."""
    return abs(float(field.encoding.get("scale_factor", 0))) * _is_stored_as_integers(field)


def trace_of(rain: xr.DataArray) -> float:
    """Returns the largest value that a dry cell can have got from packing with an offset."""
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
    """Returns the limits in unpacked units, widened by what rounding can add."""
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
        scale, offset = (
            float(field.encoding.get(key, usual)) for key, usual in (("scale_factor", 1), ("add_offset", 0))
        )
        ends = (ends * scale + offset)[:: 1 if scale > 0 else -1]
    slack = 0.5 * packing_step(field) + 2e-7 * np.abs(ends)
    return (float(ends[0] - slack[0]), float(ends[1] + slack[1])) if ends[0] < ends[1] else None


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
