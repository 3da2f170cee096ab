"""The period that each time of a NetCDF or Zarr variable stands for. It is never taken from the spacing of stamps."""

import functools
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import cftime
import numpy as np
import xarray as xr

from downscaling.data import units
from downscaling.geometry.meshes import Mesh
from downscaling.readers import ecmwf, limits
from downscaling.readers.records import CALENDARS, DAY, EPOCH, HOUR, RAINS, ask_for_product

_ALWAYS = {"start": "0001-01-01", "stop": "9999-12-31"}


class Context(NamedTuple):
    source: str
    name: str
    mesh: Mesh
    is_ensemble: bool
    product: str  # As the user declares it.
    rain: Callable[[int], np.ndarray] | None  # ECMWF's `tp` at one time, if the file has it.


class Timing(NamedTuple):
    starts: np.ndarray
    ends: np.ndarray
    meaning: dict[str, Any]  # The units, kind, calendar and doubt of the records.
    preliminary: Container[int] = ()  # The numbers of those times.
    is_valid: np.ndarray | bool = True


def find_time(dataset: xr.Dataset, field: xr.DataArray) -> xr.DataArray | None:
    names = ["valid_time", "time", *(key for key in field.coords if field[key].attrs.get("standard_name") == "time")]
    found = (dataset[key] for key in names if key in dataset.variables and set(dataset[key].dims) <= set(field.dims))
    return next((time for time in found if " since " in str(time.attrs.get("units"))), None)


def find_timing(dataset: xr.Dataset, field: xr.DataArray, time: xr.DataArray | None, context: Context) -> Timing:
    meaning: dict[str, Any] = {"units": str(field.attrs.get("units", "")).strip()}
    if time is None:
        doubt = f"{field.name!r} in {context.source} has no dates. Give it a coordinate 'time' with CF units."
        return Timing(np.zeros(1, int), np.zeros(1, int), meaning | {"doubt": doubt})
    is_imerg = (
        "precipitationCal" in dataset
        or "DimensionNames" in field.attrs
        or "IMERG" in str(dataset.attrs.get("FileHeader"))
    )
    calendar = str(time.attrs.get("calendar", "standard")).lower()
    calendar = "standard" if is_imerg else calendar  # It says "julian", and means ordinary dates.
    meaning["calendar"] = CALENDARS.get(calendar, calendar)
    is_rain, methods = context.name in RAINS, str(field.attrs.get("cell_methods"))
    is_total = units.rain_kind(meaning["units"]) == "depth" if is_rain else "time: sum" in methods
    meaning["kind"] = "total" if is_total else "mean"
    to_seconds = functools.partial(_seconds, time=time, calendar=calendar, source=context.source)
    stamps, stated = to_seconds(time).ravel(), (dataset.attrs | field.attrs).get("period_hours")
    if time.attrs.get("bounds") in dataset.variables and "time: point" not in methods:
        bounds = to_seconds(dataset[time.attrs["bounds"]].transpose(*time.dims, ...)).reshape(len(stamps), 2)
        lengths = np.ptp(bounds, axis=1)
        if not (np.maximum(lengths, DAY) % np.clip(lengths, 1, DAY)).any():
            return Timing(bounds.min(axis=1), bounds.max(axis=1), meaning)
        cause = "has time bounds that do not fit into days, as tools leave when they sum hours"
    elif ecmwf.is_from_ecmwf(dataset, field) and not stated and context.product not in ("hourly", "daily"):
        return _of_ecmwf(dataset, field, stamps, meaning, context)
    elif is_imerg:
        return Timing(stamps, stamps + round(HOUR * (units.implied_period(meaning["units"], None) or 0.5)), meaning)
    elif context.product.startswith("era5"):
        return _of_ecmwf(dataset, field, stamps, meaning, context)
    else:
        cause = "has no time bounds, so the period of its rain is not known" if is_rain else ""
    if stated is not None and (is_rain or is_total):
        return Timing(stamps - round(float(stated) * HOUR), stamps, meaning)
    if context.product == "daily" or dataset.attrs.get("frequency") == "day":
        return Timing(stamps // DAY * DAY, stamps // DAY * DAY + DAY, meaning)
    if context.product == "hourly" and (is_rain or is_total or ecmwf.is_accumulated(context.name, meaning["units"])):
        return Timing(stamps - HOUR, stamps, meaning)
    if cause and (context.product != "snapshots" or is_total):
        meaning["doubt"] = ask_for_product(context.source, cause, "hourly", "daily", "snapshots", "era5", "era5-land")
    return Timing(stamps, stamps, meaning)


def _of_ecmwf(
    dataset: xr.Dataset, field: xr.DataArray, stamps: np.ndarray, meaning: dict[str, Any], context: Context
) -> Timing:
    step = str(field.attrs.get("GRIB_stepType", ""))
    is_total = step == "accum" or ecmwf.is_accumulated(context.name, meaning["units"])
    rain = context.rain if is_total else None
    product, doubt, doubt_of_totals = ecmwf.find_product(step, stamps, context.mesh, rain, context.source)
    doubt = doubt or (doubt_of_totals if is_total else "")
    if "step" in field.coords and field["step"].values.any():
        doubt = f"{context.source} holds forecasts, which are read from GRIB only. Give the original file."
    elif context.product.startswith("era5") and doubt and ecmwf.DAILY_CYCLE not in doubt:
        product, doubt = context.product, ""
    elif context.product.startswith("era5") and context.product != product and is_total and not doubt:
        doubt = (
            f"{context.source} is declared as {context.product}, but its content is that of {product}. Leave the "
            "product out, or give 'hourly' if each value is that of one hour."
        )
    starts, ends = ecmwf.periods(product, stamps, is_total, step == "avg", context.is_ensemble)
    meaning = meaning | {"doubt": doubt}
    if is_total:
        kinds = {"era5": {"kind": "total"}, "era5-land": {"kind": "running"}}
        meaning |= kinds.get(product) or ecmwf.per_day(meaning["units"])
    versions = dataset["expver"].values.astype(int) if "expver" in field.coords and "expver" not in field.dims else 1
    preliminary = set(np.flatnonzero(np.broadcast_to(versions == 5, stamps.shape)).tolist())
    # The ARCO store has room for times that it does not hold yet.
    first, last = (np.datetime64(str(dataset.attrs.get(f"valid_time_{end}", day))[:10]) for end, day in _ALWAYS.items())
    days = stamps.astype("M8[s]").astype("M8[D]")
    return Timing(starts, ends, meaning, preliminary, (days >= first) & (days <= last))


def _seconds(values: xr.DataArray, time: xr.DataArray, calendar: str, source: str) -> np.ndarray:
    """To the minute, since days in floating point are no more exact."""
    limits.require_at_most(values.size, limits.LONGEST_AXIS, "times", source)
    zero, one = cftime.num2date([0, 1], time.attrs["units"], calendar)
    found = cftime.date2num(zero, EPOCH, calendar) + (one - zero).total_seconds() * values.values.astype(float)
    if not ((found >= limits.EARLIEST) & (found <= limits.LATEST)).all():
        raise ValueError("some of its times are missing, or outside the years 1 to 9999")
    return 60 * np.rint(found / 60).astype(int)
