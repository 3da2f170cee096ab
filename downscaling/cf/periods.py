"""The accumulation period that each time of a variable stands for. It is never taken from the spacing of the times."""

import dataclasses
import re
from collections.abc import Hashable, Sequence
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr

from downscaling.cf import ecmwf, providers, totals, units
from downscaling.cf.calendars import DAY, HOUR, months_of, shortest_step
from downscaling.cf.declaration import LONGEST_PERIOD, Declaration
from downscaling.cf.quantities import rain_units
from downscaling.cf.times import Times
from downscaling.errors import InputError

# A running total is since its start, like the others of its run. A counter is one whose start is not known.
Kind = Literal["mean", "total", "running", "counter"]


@dataclasses.dataclass(frozen=True)
class Periods:
    """The periods of a variable. The arrays are in seconds, and have the shape of its `Times.stamps`."""

    starts: np.ndarray
    ends: np.ndarray
    units: str
    kind: Kind
    # What says so. With "attribute" only their length is stated, and the time stamps are taken for their ends.
    basis: Literal["bounds", "attribute", "declared", "provider", ""] = ""
    doubt: str = ""  # The error to raise if they are needed, since they are not known.
    is_disputed: bool = False  # Whether the doubt is that the file's statements cannot all be true.
    stated_hours: float | None = None  # The attribute `period_hours`, which is not rounded to seconds.
    is_analysis: bool = False  # Whether they are a reanalysis, even if they are coded as forecasts.

    @property
    def hours(self) -> np.ndarray:
        return (self.ends - self.starts) / HOUR

    @property
    def are_placed(self) -> bool:
        """Whether it is known when each period ends. A bare date, or its noon, often stands for that calendar day."""
        may_name_days = self.basis == "attribute" and self.hours.max() >= 24 and not (self.ends % (DAY // 2)).any()
        return bool(self.basis) and not may_name_days


def same_period(a: float | None, b: float | None) -> bool:
    """Returns whether two lengths in hours agree. One that is not known contradicts none."""
    return a is None or b is None or bool(np.isclose(a, b, rtol=1e-3))


def find_periods(
    dataset: xr.Dataset, names: Sequence[Hashable], times: Times, declared: Declaration, source: str, *, is_rain: bool
) -> Periods:
    """Returns the periods of the variables `names`, which share them. The first of those speaks for all.

    What the file states comes first, then what the user declares, and last what the provider's conventions imply.
    """
    field = dataset[names[0]] if names else xr.DataArray(0)
    unit = rain_units(field, declared if is_rain else Declaration())
    is_total = units.rain_kind(unit) == "depth" if is_rain else _is_accumulated(field, unit)
    case = _Case(dataset, field, times, declared, source, unit, is_rain, is_total)
    if is_total and (declared.product == "running-total" or field.encoding.get(providers.IS_RUNNING)):
        return case.running(is_from_start=declared.product == "running-total")
    hours = _attribute(case, [dataset[name] for name in names]) if is_rain or is_total else None
    stated = _stated(case, hours)
    found = stated if stated and not stated.doubt else _declared(case) or stated or _implied(case)
    if found.basis == "attribute" and (placed := _declared(case)) and np.allclose(placed.hours, found.hours):
        found = placed
    if isinstance(hours, float) and np.allclose(found.hours, hours, rtol=1e-2):
        found = dataclasses.replace(found, stated_hours=hours)
    return _agreed_with_units(found, case) if is_rain and not found.doubt else found


@dataclasses.dataclass(frozen=True)
class _Case:
    dataset: xr.Dataset
    field: xr.DataArray
    times: Times
    declared: Declaration
    source: str
    units: str
    is_rain: bool
    is_total: bool

    @property
    def stamps(self) -> np.ndarray:
        return self.times.stamps.values

    @property
    def methods(self) -> str:
        return str(self.field.attrs.get("cell_methods"))

    @property
    def is_mean(self) -> bool:
        return bool(re.search("time: (mean|sum)", self.methods)) or self.field.attrs.get("GRIB_stepType") == "avg"

    @property
    def has_period(self) -> bool:
        """Whether the values of a file that was converted from GRIB are over a period, and not at an instant."""
        step_type = self.field.attrs.get("GRIB_stepType")
        return self.is_total or step_type == "avg" or (self.is_rain and step_type != "instant")

    def periods(self, starts: np.ndarray, ends: np.ndarray, basis: str, **more: object) -> Periods:
        found = Periods(starts, ends, self.units, "total" if self.is_total else "mean")
        return dataclasses.replace(found, basis=basis, **more)  # type: ignore[arg-type]

    def ending(self, hours: float | np.ndarray, basis: str) -> Periods:
        return self.periods(self.stamps - np.rint(np.multiply(hours, HOUR)).astype(int), self.stamps, basis)

    def running(self, is_from_start: bool = True) -> Periods:
        if is_from_start and (starts := self.times.starts) is not None:
            return self.periods(starts.values, self.stamps, "declared", kind="running")
        ends = self.stamps if self.times.bounds is None else self.times.bounds.values[1]
        return self.periods(ends, ends, "declared", kind="counter")

    def asking(self, cause: str, *products: str, hours: float | None = None, is_disputed: bool = False) -> Periods:
        hours = hours or units.counted_hours(self.units) or (shortest_step(self.stamps) or 0) / HOUR
        doubt = self.declared.question(f"{self.source} {cause}", *products, hours=hours)
        return self.periods(self.stamps, self.stamps, "", doubt=doubt, is_disputed=is_disputed)


def _is_accumulated(field: xr.DataArray, unit: str) -> bool:
    is_summed = "time: sum" in str(field.attrs.get("cell_methods")) or field.attrs.get("GRIB_stepType") == "accum"
    return is_summed or ecmwf.is_accumulated(str(field.name), unit)


def _stated(case: _Case, hours: float | np.ndarray | None) -> Periods | None:
    """Returns what the time bounds and the attribute `period_hours` say, or None if they say nothing."""
    if case.times.bounds is None or ("time: point" in case.methods and not case.is_total):
        return None if hours is None else case.ending(hours, "attribute")
    starts, ends = case.times.bounds.values
    found = case.periods(starts, ends, "bounds" if case.times.has_linked_bounds else "provider")
    lengths, shortest, longest = ends - starts, found.hours.min(), found.hours.max()
    if hours is not None and np.allclose(found.hours, hours, rtol=1e-3):
        return found
    if hours is not None and (found.hours <= 1.5 * hours).any():
        # Tools that sum 24 hourly fields may give the first and the last stamp as bounds, 23 hours apart.
        ends = np.where(2 * found.hours >= hours, ends, case.stamps)
        return case.periods(ends - np.rint(np.multiply(hours, HOUR)).astype(int), ends, "attribute")
    is_declared = case.declared.hours is not None and np.allclose(found.hours, case.declared.hours)
    if is_declared and longest:
        return found
    if hours is not None:
        cause = f"has time bounds {shortest:g} hours apart, but its attribute period_hours is {np.min(hours):g}"
        cause += ". Tools keep that attribute when they sum over time"
        return case.asking(cause, "period", hours=float(shortest), is_disputed=True)
    if not longest and (case.is_mean or case.is_total):  # CDO gives the mean of one field its stamp as both bounds.
        return None
    if case.is_total and len(np.unique(starts)) < len(np.unique(ends)):
        return dataclasses.replace(found, kind="running")
    if (np.maximum(lengths, DAY) % np.clip(lengths, 1, DAY)).any():
        span = " to ".join(dict.fromkeys([f"{shortest:g}", f"{longest:g}"]))
        cause = f"has time bounds {span} hours apart, which do not fit into days, as tools leave when they sum hours"
        return case.asking(cause, "period", "daily", is_disputed=True)
    return found


def _attribute(case: _Case, fields: Sequence[xr.DataArray]) -> float | np.ndarray | None:
    if (each := case.field.coords.get("period_hours")) is not None and set(each.dims) <= set(case.times.dims):
        return each.variable.set_dims(case.times.stamps.sizes).values  # As `open_rainfall` gives periods that differ.
    owners = {"the file": case.dataset} | {str(field.name): field for field in fields}
    stated = {name: owner.attrs["period_hours"] for name, owner in owners.items() if "period_hours" in owner.attrs}
    try:
        hours = [float(value) for value in stated.values()]
    except (TypeError, ValueError):
        hours = [np.nan]
    if hours and not (0 <= min(hours) <= LONGEST_PERIOD and np.allclose(hours, hours[0], rtol=1e-3)):
        raise InputError(f"The rain of {case.source} needs one period, as a number of hours; it has {stated}.")
    return hours[0] if hours else None


def _declared(case: _Case) -> Periods | None:
    """Returns what the user has declared, or None if that does not concern this variable."""
    product, hours = case.declared.product, case.declared.hours
    if product in ("daily", "monthly"):
        return _of_calendar(case, product, "declared")
    if hours is None or not (case.is_rain or case.is_total or case.is_mean) or (case.is_total and not hours):
        return None
    if product == "start-stamped":
        return case.periods(case.stamps, case.stamps + round(hours * HOUR), "declared")
    found = case.ending(hours, "declared")
    if case.times.bounds is not None:  # They do not have the declared length, but their end is better than a stamp.
        starts, ends = case.times.bounds.values
        ends = np.where(2 * (ends - starts) >= hours * HOUR, ends, case.stamps)
        return case.periods(ends - round(hours * HOUR), ends, "declared")
    return found


def _of_calendar(case: _Case, product: str, basis: str) -> Periods:
    if product == "monthly":
        return case.periods(*months_of(case.stamps, case.times.calendar), basis)  # type: ignore[call-arg]
    # The Climate Data Store's daily statistics are stamped in a time zone that is so far ahead of UTC.
    shift = round(pd.Timedelta(str(case.times.valid.attrs.get("time_shift", 0))).total_seconds())
    starts = case.stamps // DAY * DAY - shift
    return case.periods(starts, starts + DAY, basis)


def _implied(case: _Case) -> Periods:
    """Returns what the conventions of the file's provider imply, or else asks the user."""
    declared, step_type = case.declared, str(case.field.attrs.get("GRIB_stepType", ""))
    if "time_shift" in case.times.valid.attrs:
        cause = "holds daily statistics, and does not say whether they are sums or means"
        found = case.asking(cause, "daily")
        means = f"; or {declared.option('product', 'daily')} with {declared.option('units', f'{case.units}/h')}"
        ending = f", as sums{means} if they are means of its hours." if case.is_rain and case.is_total else "."
        return dataclasses.replace(found, doubt=found.doubt.removesuffix(".") + ending)
    if product := providers.stated_product(case.dataset, case.field, case.stamps):
        if product == "half-hourly":
            return case.periods(case.stamps, case.stamps + HOUR // 2, "provider")
        return _of_calendar(case, product, "provider")
    is_declared_ecmwf = declared.product.startswith("era")
    is_accumulated = step_type == "accum" or (step_type == "instant" and case.is_total)  # GRIB1 calls the IFS's so.
    is_forecast = case.times.leads is not None and is_accumulated and not is_declared_ecmwf
    if is_forecast and totals.grows_along_runs(case.field, case.times, case.source):
        return dataclasses.replace(case.running(), basis="provider")
    if is_declared_ecmwf or ecmwf.is_from_ecmwf(case.dataset, case.field):
        return _of_ecmwf(case)
    if case.has_period and (case.is_rain or step_type):
        last = "running-total" if case.is_total else "snapshots"
        if case.times.leads is not None and case.is_total:
            return case.asking(ecmwf.FORECAST_DOUBT, "running-total", "period")
        cause = f"has no time bounds, so the period of {case.field.name!r} is not known"
        if units.counted_hours(case.units):
            cause = f"has no time bounds, so it is not known where each period of {case.field.name!r} ends"
        step = shortest_step(case.stamps)
        usual = ["monthly"] if (step or 0) >= 28 * DAY else ["daily"] if (step or 0) >= DAY else []
        usual = usual if step else ["hourly", "daily", "monthly"]
        return case.asking(cause, *usual, "period", "start-stamped", last)
    return case.periods(case.stamps, case.stamps, "provider" if step_type == "instant" else "")


def _of_ecmwf(case: _Case) -> Periods:
    kind: ecmwf.Kind = "total" if case.is_total else "mean" if case.has_period else "snapshot"
    found = ecmwf.find_product(case.dataset, case.field, case.times, case.declared, kind, case.source)
    if found.cause:
        doubtful = case.asking(found.cause, *found.choices)
        return doubtful if found.choices else dataclasses.replace(doubtful, doubt=f"{case.source} {found.cause}")
    if found.product == "era5-monthly":
        periods = _of_calendar(case, "monthly", "provider")
        return dataclasses.replace(periods, kind="mean", units=ecmwf.per_day(case.units)) if case.is_total else periods
    is_analysis = bool(case.declared.product) or len(np.unique(case.stamps)) == case.stamps.size
    if case.is_total and (hours := ecmwf.RESTART_HOURS.get(found.product)):
        starts = (case.stamps - 1) // (hours * HOUR) * hours * HOUR
        return case.periods(starts, case.stamps, "provider", kind="running", is_analysis=True)
    if not case.has_period:
        return case.periods(case.stamps, case.stamps, "provider", is_analysis=bool(case.declared.product))
    hours = ecmwf.hours_of_a_step(case.field)
    return dataclasses.replace(case.ending(hours, "provider"), is_analysis=is_analysis)


def _agreed_with_units(found: Periods, case: _Case) -> Periods:
    """Units such as "mm/3h" and "mm/month" name a period too, which must be the same one."""
    if (depth := units.without_month(found.units)) and (np.abs(found.hours / 24 - 29.5) < 2).all():
        return dataclasses.replace(found, units=depth, kind="total")
    counted = units.counted_hours(found.units)
    if counted and found.hours.any() and not case.declared.units and not np.allclose(found.hours, counted):
        doubt = (
            f"{case.field.name!r} in {case.source} is in {found.units!r}, but its periods are of "
            f"{found.hours.max():g} hours. Add {case.declared.option('units', 'mm')} if each value is the total of its "
            f"period, or {case.declared.option('units', f'mm/{counted:g}h')} if it is a mean rate."
        )
        return dataclasses.replace(found, doubt=doubt, is_disputed=True)
    return found
