"""The conventions that IMERG, WRF, ECMWF and other providers use in place of CF's."""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr

from downscaling.cf import axes, totals
from downscaling.cf.axes import find_members
from downscaling.cf.declaration import Declaration
from downscaling.cf.lazy import Key, computed
from downscaling.cf.times import DAY, HOUR, MINUTE, Times, month_of, shortest_step
from downscaling.cf.units import RAIN
from downscaling.errors import InputError

IMERG_GROUP = "Grid"
VALID = {"standard_name": "time"}
IS_RUNNING = "is_running_total"  # This key is set in a variable's encoding if its format makes it a running total.

NAMES = {  # The keys are ECMWF's short names, and the long names of the ARCO store.
    "tp": RAIN,
    "total_precipitation": RAIN,
    "convective_precipitation": "cp",
    "surface_pressure": "sp",
    "mean_sea_level_pressure": "msl",
    "toa_incident_solar_radiation": "tisr",
    "convective_available_potential_energy": "cape",
    "total_column_cloud_liquid_water": "tclw",
    "total_column_water_vapour": "tcwv",
    "u_component_of_wind": "u",
    "v_component_of_wind": "v",
    "temperature": "t",
    "specific_humidity": "q",
    "geopotential": "z",
    "geopotential_at_surface": "z",
    "2m_temperature": "t2m",
    "land_sea_mask": "lsm",
}
ACCUMULATED = (RAIN, "cp", "lsp", "sf", "csf", "lsf", "e", "pev", "ro", "sro", "ssro", "smlt", "es")
RESTART_HOURS = {"era5-land": 24, "era-interim": 12}  # The running totals restart at this interval, from 00 UTC.
DAILY_CYCLE = "holds monthly means by hour of the day, which are not real hours. Use hourly data."
FORECAST_DOUBT = "holds a forecast, and does not show whether it has totals since the start or of each step"
LAND_SPACING = 0.1
PACKING_NOISE = 2e-5  # The unit is m. It exceeds the step of 16-bit packing over a range of 1 m.

Kind = Literal["total", "mean", "snapshot"]


def data_group(file: Any) -> str | None:
    """Returns the group of a NetCDF file that holds its fields, or None for the root."""
    return IMERG_GROUP if IMERG_GROUP in file.groups else None


def with_calendars(dataset: xr.Dataset) -> xr.Dataset:
    """Corrects IMERG's and GPCP's "julian" calendar in place. An ISO 8601 time coverage implies standard dates."""
    if _is_imerg(dataset) or "time_coverage_start" in dataset.attrs:
        for variable in dataset.variables.values():
            if str(variable.attrs.get("calendar")).lower() == "julian":
                variable.attrs["calendar"] = "standard"
    return dataset


def in_cf_form(dataset: xr.Dataset, source: str) -> xr.Dataset:
    """Returns WRF output with CF's times and rain, and any other dataset unchanged."""
    return _from_wrf(dataset, source) if "Times" in dataset.variables and "RAINNC" in dataset else dataset


def stated_product(dataset: xr.Dataset, field: xr.DataArray, stamps: np.ndarray) -> str:
    """Returns the product that a file's own attributes name, or "half-hourly" for IMERG's periods, or "".

    Tools keep such attributes when they sum over time, so they count only where the time stamps agree with them.
    """
    attributes, step = dataset.attrs | field.attrs, shortest_step(stamps)
    frequency = str(attributes.get("frequency", attributes.get("time_step")))  # CMIP and CHIRPS use these.
    is_one_day = str(attributes.get("BeginDate")) == str(attributes.get("EndDate", ""))
    is_imerg_day = _is_imerg(dataset) and is_one_day and str(attributes.get("BeginTime")).startswith("00:00")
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
    """Converts WRF's times, which are text, and adds up its several running totals of rain."""
    texts = [*dataset["Times"].values.astype(str).ravel(), str(dataset.attrs.get("SIMULATION_START_DATE", "NaT"))]
    *times, start = np.array([text.strip().replace("_", "T") for text in texts], "M8[s]")
    coords: dict[Any, Any] = {"time": (dataset["Times"].dims, np.reshape(times, dataset["Times"].shape), VALID)}
    coords |= {} if np.isnat(start) else {"forecast_reference_time": start}
    for name in dataset.variables.keys() & {"XLAT", "XLONG"}:
        first, last = (dataset.variables[name].isel({"Time": n}, missing_dims="ignore") for n in (0, -1))
        if not first.equals(last):
            raise InputError(f"{source} comes from a moving nest. Give the output of a nest that stays in place.")
        coords[name] = first
    weights = dict.fromkeys(["RAINNC", "RAINC", "RAINSH"], 1.0)  # I_RAINNC and I_RAINC count full buckets.
    weights |= dict.fromkeys(["I_RAINNC", "I_RAINC"], max(float(dataset.attrs.get("BUCKET_MM", 0)), 0))
    parts = [(dataset.variables[name], weight) for name, weight in weights.items() if name in dataset and weight]

    def read(key: Key) -> np.ndarray:
        return np.sum([weight * part[key].values.astype(float) for part, weight in parts], axis=0)

    rain = computed(parts[0][0], read, float)
    rain.attrs = {"units": "mm", "standard_name": "lwe_thickness_of_precipitation_amount"}
    rain.encoding = {IS_RUNNING: True}
    dataset = dataset.drop_vars(["Times", "XTIME"], errors="ignore").assign_coords(coords)
    return dataset if RAIN in dataset else dataset.assign({RAIN: rain})


class Finding(NamedTuple):
    """The product that a file holds or, if that is unclear, the cause and the products that it may be."""

    product: str = ""
    cause: str = ""
    choices: tuple[str, ...] = ()


def is_accumulated(name: str, units: str) -> bool:
    return NAMES.get(name, name) in ACCUMULATED or units == "J m**-2"


def per_day(units: str) -> str:
    """Returns the units of ECMWF's monthly mean of a total, which is an amount per day."""
    return f"{units.removesuffix(' of water equivalent')} day-1"


def is_from_ecmwf(dataset: xr.Dataset, field: xr.DataArray) -> bool:
    """Returns whether a field is ECMWF's. Their converters also handle other centres' files, and name the centre."""
    has_keys = {name: any(str(key).startswith("GRIB_") for key in one.attrs) for name, one in dataset.items()}
    if field.name not in (*NAMES, *ACCUMULATED) and not has_keys.get(field.name) and any(has_keys.values()):
        return False  # This field comes from elsewhere, and was merged with ECMWF's.
    if "GRIB_centre" in dataset.attrs:
        return str(dataset.attrs["GRIB_centre"]) == "ecmf"
    is_in_own_units = str(field.attrs.get("units")) != "kg m**-2" or NAMES.get(str(field.name)) != RAIN
    is_converted = "grib_to_netcdf" in str(dataset.attrs.get("history")) or "GRIB_paramId" in field.attrs
    return "valid_time_start" in dataset.attrs or (is_converted and is_in_own_units)


def hours_of_a_step(field: xr.DataArray) -> int:
    """Returns the accumulation period of ERA5's totals, which is longer in its ensemble."""
    members = find_members(xr.Dataset(), field)
    return 3 if members.keys() - {"", "0"} or str(field.attrs.get("GRIB_dataType")) in ("em", "es") else 1


def find_product(
    dataset: xr.Dataset, field: xr.DataArray, times: Times, declared: Declaration, kind: Kind, source: str
) -> Finding:
    """Identifies ECMWF's product from the times, grid and rain, since their NetCDF has no bounds and seldom says."""
    step_type, product = str(field.attrs.get("GRIB_stepType", "")), declared.product
    if step_type in ("avgad", "avgua", "avgid"):
        return Finding("era5-monthly")
    if step_type.startswith("avg") and step_type != "avg":
        return Finding(cause=DAILY_CYCLE)
    found = _inferred(dataset, field, times, kind, source)
    if not product.startswith("era"):
        return found
    if kind == "total" and found.product not in ("", product):
        remedy = f"Leave the product out, or add {declared.option('product', 'hourly')} if each value is for one hour."
        return Finding(cause=f"is declared as {product}, but its content is that of {found.product}. {remedy}")
    return Finding(product)


def _inferred(dataset: xr.Dataset, field: xr.DataArray, times: Times, kind: Kind, source: str) -> Finding:
    stamps, step_type = times.stamps.values.ravel(), str(field.attrs.get("GRIB_stepType", ""))
    if not step_type and all(stamp - month_of(stamp)[0] < DAY for stamp in stamps.tolist()):
        cause = "has only the first day of each month, as monthly means do"
        if len(set(stamps % DAY)) == 1:
            return Finding("", cause, ("era5-monthly", "era5", "era5-land"))
        return Finding("", f"{cause} by hour of the day, which cannot be used", ("era5", "era5-land"))
    if kind == "snapshot":
        return Finding("era5")
    is_total = kind == "total"
    is_consecutive = shortest_step(stamps) == hours_of_a_step(field) * HOUR
    names = [name for name in dataset if NAMES.get(str(name)) == RAIN and dataset[name].dims == field.dims]
    rain = totals.map_reader(dataset[names[0]], times, source) if names and is_total else None
    behaviour = _behaviour(stamps, rain) if rain else "unknown"
    has_sea = behaviour == "unknown" and rain is not None and 0 < np.isnan(rain(0)).mean() < 1
    is_coarser = axes.spacing_in_degrees(dataset) > 1.5 * LAND_SPACING
    if is_consecutive and (behaviour == "falls" or not is_total):
        return Finding("era5")
    if times.leads is not None and is_total:
        return Finding("", FORECAST_DOUBT, ("running-total", "period", "era5"))
    if is_consecutive and is_coarser and behaviour == "unknown" and not has_sea:
        return Finding("era5")
    if not is_coarser and (behaviour == "grows daily" or (is_consecutive and has_sea)):
        return Finding("era5-land")
    if is_consecutive or behaviour.startswith("grows"):
        cause = "does not show whether its totals are for one hour, since 00 UTC or since a forecast's start"
        return Finding("", cause, ("hourly", "era5-land", "running-total", "era-interim"))
    cause = "does not show whether it holds sampled hours or sums, since no two of its times are an hour apart"
    is_daily = (shortest_step(stamps) or DAY) >= DAY
    return Finding("", cause, ("era5", *["daily"] * is_daily, "period", "era5-land", "era-interim", "running-total"))


def _behaviour(stamps: np.ndarray, rain: Callable[[int], np.ndarray]) -> str:
    """Returns "falls" if rain decreases within a day, "grows daily" if it restarts each day, "grows" or "unknown"."""
    order = np.argsort(stamps)
    is_same_day = np.diff((stamps[order] - 1) // DAY) == 0
    pairs = np.c_[order[:-1], order[1:]]

    def judge(candidates: np.ndarray) -> tuple[bool, float]:
        """Returns whether any pair falls, and the strength of the evidence that none does. 1 is enough."""
        evidence = 0.0
        for first, second in np.random.default_rng(0).permutation(candidates)[: totals.SAMPLED_PAIRS]:
            earlier, later = rain(first), rain(second)
            if (later < earlier - PACKING_NOISE).any():
                return True, evidence
            wet = np.unique(earlier[earlier > 3 * PACKING_NOISE])
            evidence += max(0.25, len(wet) / 20) if len(wet) else 0
        return False, evidence

    falls, evidence = judge(pairs[is_same_day])
    if falls or evidence < 1:
        return "falls" if falls else "unknown"
    restarts, evidence = judge(pairs[~is_same_day])
    return "grows daily" if restarts or not evidence else "grows"
