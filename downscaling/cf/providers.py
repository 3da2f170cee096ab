"""What some providers write in place of CF's conventions."""

import re
from typing import Any

import numpy as np
import xarray as xr

from downscaling.cf.calendars import DAY, HOUR, MINUTE, shortest_step
from downscaling.cf.lazy import Key, computed
from downscaling.cf.quantities import RAIN
from downscaling.errors import InputError

IMERG_GROUP = "Grid"
VALID = {"standard_name": "time"}
IS_RUNNING = "is_running_total"  # In the encoding of a variable that its format defines as one.


def data_group(file: Any) -> str | None:
    """Returns the group of a NetCDF file that holds its fields, or None for the root."""
    return IMERG_GROUP if IMERG_GROUP in file.groups else None


def with_calendars(dataset: xr.Dataset) -> xr.Dataset:
    """IMERG and GPCP say "julian", and mean ordinary dates. Only ordinary dates can have an ISO 8601 coverage."""
    if _is_imerg(dataset) or "time_coverage_start" in dataset.attrs:
        for variable in dataset.variables.values():
            if str(variable.attrs.get("calendar")).lower() == "julian":
                variable.attrs["calendar"] = "standard"
    return dataset


def in_cf_form(dataset: xr.Dataset, source: str) -> xr.Dataset:
    return _from_wrf(dataset, source) if "Times" in dataset.variables and "RAINNC" in dataset else dataset


def stated_product(dataset: xr.Dataset, field: xr.DataArray, stamps: np.ndarray) -> str:
    """Returns the product that a file's own attributes name, or "half-hourly" for IMERG's periods, or nothing.

    Tools keep such attributes when they sum over time, so they count only where the time stamps agree with them.
    """
    attributes, step = dataset.attrs | field.attrs, shortest_step(stamps)
    frequency = str(attributes.get("frequency", attributes.get("time_step")))  # CMIP's and CHIRPS's.
    is_imerg_day = (
        _is_imerg(dataset)
        and str(attributes.get("BeginTime")).startswith("00:00")
        and (str(attributes.get("BeginDate")) == str(attributes.get("EndDate", "")))
    )
    if (frequency == "day" and step == DAY) or (is_imerg_day and step in (None, DAY)):
        return "daily"
    if frequency in ("mon", "month") and 28 * DAY <= (step or 0) <= 31 * DAY:
        return "monthly"
    if _is_imerg(dataset) and step in (None, 30 * MINUTE) and _is_half_hourly(dataset, field, stamps):
        return "half-hourly"
    return ""


def _is_imerg(dataset: xr.Dataset) -> bool:
    has_header = any("IMERG" in str(text) for key, text in dataset.attrs.items() if re.search("Header|title", str(key)))
    return has_header or any("DimensionNames" in variable.attrs for variable in dataset.variables.values())


def _is_half_hourly(dataset: xr.Dataset, field: xr.DataArray, stamps: np.ndarray) -> bool:
    if not re.fullmatch(r"mm\s*/\s*hr?", str(field.attrs.get("units")).strip()):
        return False
    headers = " ".join(str(text) for key, text in dataset.attrs.items() if str(key).endswith("FileHeader"))
    if interval := re.search(r"TimeInterval=(\w+)", headers):
        return interval[1] == "HALF_HOUR"
    # No tool keeps the native group when it sums over time. The only other native product is monthly.
    is_native = str(field.encoding.get("group")).strip("/") == IMERG_GROUP
    starts_a_month = (stamps.astype("M8[s]") == stamps.astype("M8[s]").astype("M8[M]")).all()
    return stamps.size > 1 or bool((stamps % HOUR).any()) or (is_native and not starts_a_month)


def _from_wrf(dataset: xr.Dataset, source: str) -> xr.Dataset:
    """WRF gives its times as text, and its rain as several running totals."""
    texts = [*dataset["Times"].values.astype(str).ravel(), str(dataset.attrs.get("SIMULATION_START_DATE", "NaT"))]
    *times, start = np.array([text.strip().replace("_", "T") for text in texts], "M8[s]")
    coords: dict[Any, Any] = {"time": (dataset["Times"].dims, np.reshape(times, dataset["Times"].shape), VALID)}
    coords |= {} if np.isnat(start) else {"forecast_reference_time": start}
    for name in dataset.variables.keys() & {"XLAT", "XLONG"}:
        first, last = (dataset.variables[name].isel({"Time": n}, missing_dims="ignore") for n in (0, -1))
        if not first.equals(last):
            raise InputError(f"{source} is of a nest that moves. Give a domain that stays in place.")
        coords[name] = first
    weights = dict.fromkeys(["RAINNC", "RAINC", "RAINSH"], 1.0)
    weights |= dict.fromkeys(["I_RAINNC", "I_RAINC"], max(float(dataset.attrs.get("BUCKET_MM", 0)), 0))  # Full buckets.
    parts = [(dataset.variables[name], weight) for name, weight in weights.items() if name in dataset and weight]

    def read(key: Key) -> np.ndarray:
        return np.sum([weight * part[key].values.astype(float) for part, weight in parts], axis=0)

    rain = computed(parts[0][0], read, float)
    rain.attrs, rain.encoding = (
        {"units": "mm", "standard_name": "lwe_thickness_of_precipitation_amount"},
        {IS_RUNNING: True},
    )
    dataset = dataset.drop_vars(["Times", "XTIME"], errors="ignore").assign_coords(coords)
    return dataset if RAIN in dataset else dataset.assign({RAIN: rain})
