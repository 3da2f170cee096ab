"""When each row of a paired dataset holds: its accumulation period, and the lead of its forecast."""

import dataclasses

import numpy as np
import xarray as xr

from downscaling.cf import units
from downscaling.cf.amounts import Amounts, as_amounts
from downscaling.cf.calendars import as_stamps, to_dates
from downscaling.cf.declaration import Declaration
from downscaling.cf.times import find_times
from downscaling.data.form import COARSE_RAIN, RAIN_FIELDS, TARGET
from downscaling.data.layout import along_time, on_one_series
from downscaling.errors import InputError


@dataclasses.dataclass(frozen=True)
class Timing:
    """The arrays have an entry for each time, in seconds."""

    calendar: str
    period_hours: float | None  # The one that the values are converted with. It is 0 for snapshots.
    known_hours: float | None  # The same, or else the one that a rate has by its provider's conventions.
    doubt: str  # The error to raise if a period is needed and none is known.
    bounds: np.ndarray | None  # [2, time], if it is known when the periods end.
    has_own_bounds: bool  # Whether those follow from more than the attribute `period_hours`.
    leads: np.ndarray | None  # If each time has one lead, and not a dimension of them.

    def bound(self, side: int) -> np.ndarray | None:
        """Returns the periods' starts or ends as ISO 8601 text, if the file has bounds of its own."""
        if self.bounds is None or not self.has_own_bounds:
            return None
        return as_stamps(to_dates(self.bounds[side], self.calendar))


def with_timing(dataset: xr.Dataset, declared: Declaration, source: str, rain: str) -> tuple[xr.Dataset, Timing]:
    """Returns the dataset along `time`, with no running totals. `rain` is the variable that `declared` is about."""
    dataset = on_one_series(dataset, source)
    is_observed = TARGET in dataset and "time" in (*dataset[TARGET].dims, *dataset[TARGET].coords)
    has_times = all(variable.size for variable in dataset.variables.values() if variable.dtype.kind in "MO")
    trusts = ("lead_time", "observations")[: 1 + is_observed]
    has_gaps = any(variable.isnull().any() for variable in dataset.variables.values() if variable.dtype.kind == "M")
    if has_gaps or not has_times or not (times := find_times(dataset, source, trusts=trusts)):
        raise InputError(
            f"{source} needs a dimension 'time' with a date for each entry. "
            "Name it so, and give it CF units such as 'hours since 1970-01-01', as 'cdo -r copy' does."
        )
    present = (name for name in dict.fromkeys([rain, COARSE_RAIN, *RAIN_FIELDS]) if name in dataset)
    rains = [name for name in present if units.rain_kind(str(dataset[name].attrs.get("units", "")).strip())]
    found = as_amounts(dataset, rains, times, declared, source)
    return along_time(found.dataset, found.times, source), _timing(found, rains, source)


def _timing(found: Amounts, rains: list[str], source: str) -> Timing:
    times, periods = found.times, found.periods
    each_time = {dim: 0 for dim in times.dims if dim not in times.valid.dims}

    def by_time(values: np.ndarray) -> np.ndarray:
        return xr.Variable(times.dims, values).isel(each_time).transpose(*times.valid.dims).values.ravel()

    found_units = (str(found.dataset[name].attrs["units"]) for name in rains)
    needs_period = any(units.rain_kind(unit) == "depth" or units.counted_hours(unit) for unit in found_units)
    # A provider's conventions are about its own files, so they do not make a user's rates into snapshots or months.
    is_implied = periods.basis == "provider" and not needs_period
    is_usable = not is_implied or (periods.hours.min() > 0 and not np.ptp(periods.hours))
    hours = found.common_hours(source) if is_usable else None
    has_bounds = bool(hours) and (periods.are_placed or times.bounds is not None)
    has_leads = times.leads is not None and not each_time and not periods.is_analysis
    return Timing(
        times.calendar,
        None if is_implied else hours,
        hours,
        periods.doubt,
        np.array([by_time(periods.starts), by_time(periods.ends)]) if has_bounds else None,
        periods.basis != "attribute" or times.bounds is not None,
        by_time(times.leads.values) if has_leads and times.leads is not None else None,
    )
