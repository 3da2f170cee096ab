"""What ECMWF's products mean. Their NetCDF has no time bounds, and seldom says which product it is."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from downscaling.geometry.meshes import Mesh, Rectilinear
from downscaling.readers.records import DAY, HOUR, RAIN, ask_for_product, month_of

NAMES = {  # Short names, and the long ones of the ARCO store.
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
DAILY_CYCLE = "holds monthly means by hour of the day, which are no real hours. Use hourly data."
LAND_SPACING = 0.1
PAIRS_TO_JUDGE_BY = 60
PACKING_NOISE = 2e-5  # In m: above the step of 16 bits over a range of 1 m.


def is_accumulated(name: str, units: str) -> bool:
    return name in ACCUMULATED or units == "J m**-2"


def per_day(units: str) -> dict[str, Any]:
    """A monthly mean of a total is that of one day."""
    return {"kind": "mean", "units": f"{units.removesuffix(' of water equivalent')} day-1"}


def is_from_ecmwf(dataset: xr.Dataset, field: xr.DataArray) -> bool:
    signs = "grib_to_netcdf" in str(dataset.attrs.get("history")), dataset.attrs.get("GRIB_centre") == "ecmf"
    return any(signs) or "valid_time_start" in dataset.attrs or "GRIB_paramId" in field.attrs


def find_product(
    step_type: str, stamps: np.ndarray, mesh: Mesh, rain: Callable[[int], np.ndarray] | None, source: str
) -> tuple[str, str, str]:
    """The product, why it is in doubt for all fields if it is, and the same for totals. `rain` reads one time."""
    if step_type in ("avgad", "avgua", "avgid"):
        return "era5-monthly", "", ""
    if step_type.startswith("avg") and step_type != "avg":
        return "era5", f"{source} {DAILY_CYCLE}", ""
    if not step_type and all(stamp - month_of(stamp)[0] < DAY for stamp in stamps.tolist()):
        cause = "has only the first day of each month, as monthly means do"
        if len(set(stamps % DAY)) == 1:
            return "era5", ask_for_product(source, cause, "era5-monthly", "era5", "era5-land"), ""
        return (
            "era5",
            ask_for_product(source, f"{cause} by hour of the day, which are of no use", "era5", "era5-land"),
            "",
        )
    steps = np.abs(np.diff(np.r_[mesh.y[:2], np.nan, mesh.x[:2]])) if isinstance(mesh, Rectilinear) else np.zeros(0)
    is_coarser = bool(np.nanmax(steps, initial=0) > 1.5 * LAND_SPACING)
    behaviour = _behaviour(stamps, rain) if rain else "unknown"
    has_sea = rain is not None and 0 < np.isnan(rain(0)).mean() < 1
    if behaviour == "falls" or (is_coarser and behaviour == "unknown" and not has_sea):
        return "era5", "", ""
    if not is_coarser and (behaviour == "grows daily" or (behaviour == "unknown" and has_sea)):
        return "era5-land", "", ""
    cause = "does not show whether its totals are of one hour, since 00 UTC or since a forecast's start"
    return "era5", "", ask_for_product(source, cause, "era5", "era5-land") + " Forecasts are read from GRIB only."


def periods(
    product: str, stamps: np.ndarray, is_total: bool, is_mean: bool, is_ensemble: bool
) -> tuple[np.ndarray, np.ndarray]:
    if product == "era5-monthly":
        return tuple(np.array([month_of(stamp) for stamp in stamps.tolist()]).T)
    if product == "era5-land" and is_total:
        return (stamps - 1) // DAY * DAY, stamps
    return stamps - (is_total or is_mean) * (3 if is_ensemble else 1) * HOUR, stamps


def _behaviour(stamps: np.ndarray, rain: Callable[[int], np.ndarray]) -> str:
    """Whether rain ever "falls" back within a day, or only "grows", or "grows daily" and starts again; or "unknown"."""
    order = np.argsort(stamps)
    is_same_day = np.diff((stamps[order] - 1) // DAY) == 0
    pairs = np.c_[order[:-1], order[1:]]

    def judge(candidates: np.ndarray) -> tuple[bool, int]:
        """Whether any falls, and how many were wet enough to."""
        wet = 0
        for first, second in np.random.default_rng(0).permutation(candidates)[:PAIRS_TO_JUDGE_BY]:
            earlier, later = rain(first), rain(second)
            if (later < earlier - PACKING_NOISE).any():
                return True, wet
            wet += bool((earlier > 3 * PACKING_NOISE).any())
        return False, wet

    falls, wet = judge(pairs[is_same_day])
    if falls or wet < 4:
        return "falls" if falls else "unknown"
    restarts, wet = judge(pairs[~is_same_day])
    return "grows daily" if restarts or not wet else "grows"
