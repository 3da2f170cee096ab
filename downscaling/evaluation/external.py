"""Somebody else's forecast, such as the IFS ensemble, as a baseline on a region's fine grid."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr

from downscaling.cf.declaration import Declaration, declared_in
from downscaling.cf.periods import same_period
from downscaling.cf.times import as_stamps
from downscaling.data.region import Region
from downscaling.data.schema import FINE, TARGET
from downscaling.errors import InputError
from downscaling.readers.archives import find_files
from downscaling.runtime import files
from downscaling.runtime.progress import log
from downscaling.runtime.resuming import fingerprint_files
from downscaling.settings import BASELINES, EvaluateSettings, comma_separated


@dataclasses.dataclass(frozen=True)
class ExternalForecast:
    source: str  # Its name in messages.
    fingerprint: str  # Changes with its files.
    by_lead: dict[int, xr.DataArray]  # For each lead of the region, `(time, input_member, ...)` by ISO 8601 text.

    @property
    def members(self) -> int:
        return min(rain.sizes["input_member"] for rain in self.by_lead.values())

    def has(self, region: Region) -> np.ndarray:
        return np.all([np.isin(region.ends, rain["time"]) for rain in self.by_lead.values()], axis=0)

    def ensembles(self, region: Region, members: int) -> Iterator[np.ndarray]:
        """`[M, H, W]` in mm/h for each case, NaN where the forecast does not reach."""
        from downscaling.readers.arrays import regrid

        like = region.files[0].dataset[TARGET]
        for end in region.ends:
            for lead, _ in region.case_labels:
                rain = self.by_lead[lead].sel(time=end).isel(input_member=slice(members))
                yield np.maximum(region.grid.orient(regrid(rain, like)).transpose(..., *FINE).values, 0)


def open_external(region: Region, settings: EvaluateSettings, taken: Sequence[str]) -> dict[str, ExternalForecast]:
    """The forecasts of `evaluate.forecasts`, checked against `region`. No name may be among those `taken`."""
    found: dict[str, ExternalForecast] = {}
    declared = declared_in(settings, "--config.evaluate.")
    for label, _, text in (item.partition("=") for item in comma_separated(settings.forecasts)):
        if (name := files.safe_name(label)) in (*BASELINES, *taken, *found, "observed"):
            raise InputError(f"config.evaluate.forecasts uses the name {name!r}, which is taken. Choose another.")
        path, _, member = text.strip().replace("{region}", region.name).partition("#")
        leads = {lead for lead, _ in region.case_labels}
        windows = {lead: _window(settings.leads, lead if len(leads) > 1 else None) for lead in leads}
        by_lead = {lead: _open(path, member, window, region, declared) for lead, window in windows.items()}
        found[name] = ExternalForecast(path, fingerprint_files(*find_files(path)), by_lead)
        if not (has := found[name].has(region)).any():
            raise InputError(
                f"{path} has none of the times of {region.source} from {region.ends[0]} to {region.ends[-1]}. Add "
                "them, and check config.evaluate.leads and that both are stamped at the end of each period."
            )
        if np.isnan(next(found[name].ensembles(region[has], 1))).all():
            raise InputError(f"{path} has no value on the grid of {region.source} ({region.grid.describe()}). Drop it.")
    return found


def shared_times(region: Region, external: dict[str, ExternalForecast]) -> np.ndarray:
    """Which times of the region they all have."""
    is_shared = np.ones(len(region), bool)
    for forecast in external.values():
        if not (has := forecast.has(region)).all():
            log.info("%s lacks %d of %d times, which are left out for all.", forecast.source, sum(~has), len(has))
        is_shared &= has
    if not is_shared.any():
        raise InputError(f"The forecasts {list(external)} have no time of {region.source} in common. Compare fewer.")
    return is_shared


def common_size(members: int, external: dict[str, ExternalForecast]) -> int:
    """The plain CRPS favours a large ensemble, so all are cut to the smallest."""
    return min([members, *(forecast.members for forecast in external.values() if forecast.members > 1)])


def _window(leads: str, own_lead: int | None) -> tuple[float, float] | None:
    if leads:
        return float(leads.partition("/")[0]), float(leads.partition("/")[2])
    return None if own_lead is None else (own_lead / 3600, own_lead / 3600)


def _open(
    path: str, member: str, leads: tuple[float, float] | None, region: Region, declared: Declaration
) -> xr.DataArray:
    from downscaling.readers.arrays import open_declared  # The readers are slow to import.

    if not {"lat", "lon"} <= set(region.grid.coords.coords):
        raise InputError(f"{region.source} has no lat and lon to interpolate {path} to. Add them.")
    try:
        rain = open_declared(path, TARGET, declared, leads)
    except InputError as error:
        raise InputError(f"In config.evaluate.forecasts: {error}") from error
    period = region.target.implied_period
    periods = np.broadcast_to(rain.coords.get("period_hours", rain.attrs["period_hours"]), rain.sizes["time"])
    if not any(is_alike := [same_period(hours, period) for hours in periods]):
        raise InputError(
            f"The rain of {path} has a period of {periods[0]:g} hours, and that of {region.source} {period:g}. "
            "Sum it to that period, or correct its time bounds or its attribute period_hours."
        )
    rain = rain.assign_coords(time=as_stamps(rain.indexes["time"])).isel(time=np.flatnonzero(is_alike))
    if "input_member" not in rain.dims:
        rain = rain.expand_dims(input_member=["one, with no label"], axis=1)
    labels = rain["input_member"].values.astype(str).tolist()
    if member and member not in labels:
        raise InputError(f"{path} has no member {member!r}; it has {', '.join(labels)}. Name one of those after #.")
    return rain.isel(input_member=[labels.index(member)]) if member else rain
