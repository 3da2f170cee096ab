"""When a forecast holds: its valid times, their bounds, and the starts, leads and members of its inputs."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from downscaling.cf import members
from downscaling.cf.calendars import EPOCH, HOUR, cf_calendar, to_dates, to_seconds
from downscaling.cf.times import START, lead_seconds
from downscaling.data.region import Region
from downscaling.errors import InputError

BOUNDS = "time_bounds"
_LEAD = {"standard_name": "forecast_period", "long_name": "time from the start of the forecast to its valid time"}
_START = {"standard_name": START, "long_name": "start of the forecast"}


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The leading dimensions of a forecast. A *row* is one time of its inputs."""

    sizes: dict[str, int]  # Of the dimensions that the rows fill: `time`, or the starts and the leads.
    places: np.ndarray  # [row, dimension]
    cases: dict[str, int]  # Of the dimensions within a row.
    coords: xr.Dataset
    calendar: str

    @property
    def encoding(self) -> dict[Hashable, Any]:
        """How the dates are stored. CF 1.8 has no 64-bit integers, and whole seconds are exact in float64."""
        form = {"units": EPOCH, "calendar": cf_calendar(self.calendar), "dtype": "float64", "_FillValue": None}
        return {name: dict(form) for name in ("time", BOUNDS, START) if name in self.coords}

    def title(self, index: dict[str, int]) -> str:
        """Returns the period of one field in words, with its lead if it has one."""
        one = self.coords.isel(index)
        ends = one[BOUNDS].values if BOUNDS in one else np.atleast_1d(one["time"].values)
        text = " to ".join(time.isoformat(" ")[:16] for time in xr.IndexVariable("time", ends).to_index())
        if "lead_time" not in one:
            return text
        return f"{text}\nlead {lead_seconds(one['lead_time'].variable, 'The lead').values / HOUR:g} h"


def timeline_of(region: Region) -> Timeline:
    """Returns the timeline of a forecast from these inputs.

    It runs along `time`. Only where several starts share a valid time does it run along the starts and the leads.
    """
    file, times, leads, bounds = region.first, region.times(), region.leads, region.bounds
    calendar, stamps = file.timing.calendar, to_seconds(times)
    coords: dict[str, Any] = {dim: _case_labels(dim, labels) for dim, labels in file.cases.items()}
    sizes, places = {"time": len(region)}, np.arange(len(region))[:, None]
    offsets = None if bounds is None else xr.Variable(("time", "bounds"), bounds) - stamps
    if len(set(region.stamps)) < len(region):
        (starts, rows), (steps, columns) = (np.unique(a, return_inverse=True) for a in (stamps.values - leads, leads))
        sizes, places = {START: len(starts), "lead_time": len(steps)}, np.c_[rows, columns]
        stamps = xr.Variable(START, starts) + xr.Variable("lead_time", steps)
        times = xr.Variable(stamps.dims, to_dates(stamps.values, calendar), times.attrs)
        coords[START] = START, to_dates(starts, calendar), _START
        coords["lead_time"] = "lead_time", steps / HOUR, _LEAD | {"units": "hours"}
        if offsets is not None and np.ptp(offsets.values, axis=0).any():
            raise InputError(
                f"The files of {region.source} are stamped at different ends of their periods. Use one way."
            )
        offsets = None if offsets is None else offsets[0]
    elif "lead_time" in coords or leads.any():
        if "lead_time" not in coords:
            coords["lead_time"] = xr.Variable("time", leads / HOUR, _LEAD | {"units": "hours"})
        issued = stamps - lead_seconds(coords["lead_time"], f"'lead_time' in {region.source}")
        coords[START] = issued.dims, to_dates(issued.values, calendar), _START
    if offsets is not None:
        ends = stamps + offsets
        coords[BOUNDS] = ends.dims, to_dates(ends.values, calendar)
        times.attrs = times.attrs | {"bounds": BOUNDS}
    if len(labels := {member for row in region.labels() for _, member in row}) == 1 and labels != {"0"}:
        coords.setdefault(
            "input_member", _case_labels("input_member", xr.Variable((), members.member_coordinate([*labels])[0]))
        )
    cases = {dim: len(labels) for dim, labels in file.cases.items()}
    return Timeline(sizes, places, cases, xr.Dataset(coords=coords | {"time": times}), calendar)


def _case_labels(dim: str, labels: xr.Variable) -> xr.Variable:
    """Returns the user's own leads or input members, in a form that CF allows."""
    values = labels.values
    if values.dtype.kind in "iu" and np.abs(values).max() < 2**31:
        values = values.astype(np.int32)
    if dim == "input_member":
        return xr.Variable(labels.dims, values, {"long_name": "member of the input ensemble"})
    unit = {} if values.dtype.kind == "m" else {"units": labels.attrs.get("units", "hours")}
    stored_as = {"dtype": labels.attrs["dtype"]} if "dtype" in labels.attrs else {}  # How xarray marks durations.
    return xr.Variable(labels.dims, values, _LEAD | unit | stored_as)
