"""Finds the accumulation period of each time of a variable, and turns running totals into the amount in each.

A period is never taken from the spacing of the times.
"""

import dataclasses
import re
from collections.abc import Hashable, Sequence
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr

from downscaling.cf import providers, totals, units
from downscaling.cf.declaration import Declaration
from downscaling.cf.times import DAY, HOUR, Times, months_of, shortest_step, stamp
from downscaling.cf.units import rain_units
from downscaling.errors import InputError
from downscaling.limits import LONGEST_PERIOD

# A "running" total accumulates from the start of its run. A "counter" is a running total whose start is not known.
Kind = Literal["mean", "total", "running", "counter"]


@dataclasses.dataclass(frozen=True)
class Periods:
    """The accumulation periods of a variable. The arrays are in seconds, and have the shape of `Times.stamps`."""

    starts: np.ndarray
    ends: np.ndarray
    units: str
    kind: Kind
    # The basis is the source of the periods. An "attribute" states only their length, so they end at the time stamps.
    basis: Literal["bounds", "attribute", "declared", "provider", ""] = ""
    doubt: str = ""  # If the periods are not known, this is the message for a caller that needs them.
    is_disputed: bool = False  # Whether the doubt is that the file contradicts itself or the declaration.
    stated_hours: float | None = None  # The attribute `period_hours`, which is not rounded to seconds.
    is_analysis: bool = False  # Whether the values are a reanalysis, even if they are coded as forecasts.

    @property
    def hours(self) -> np.ndarray:
        return (self.ends - self.starts) / HOUR

    @property
    def are_placed(self) -> bool:
        """Whether it is known when each period ends. A bare date, or its noon, often stands for that calendar day."""
        may_name_days = self.basis == "attribute" and self.hours.max() >= 24 and not (self.ends % (DAY // 2)).any()
        return bool(self.basis) and not may_name_days


def same_period(a: float | None, b: float | None) -> bool:
    """Returns whether two lengths in hours agree. An unknown length (None) agrees with any other."""
    return a is None or b is None or bool(np.isclose(a, b, rtol=1e-3))


def find_periods(
    dataset: xr.Dataset, names: Sequence[Hashable], times: Times, declared: Declaration, source: str, *, is_rain: bool
) -> Periods:
    """Returns the periods of the variables `names`, which share them. They are found from the first variable.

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
    if not is_rain or found.doubt:
        return found
    found = _with_monthly_units(found)
    doubt = _against_declaration(found, case) or _against_units(found, case) or _partial_sum(found, case)
    return dataclasses.replace(found, doubt=doubt, is_disputed=bool(doubt))


@dataclasses.dataclass(frozen=True)
class _Case:
    """A variable, with all that is needed to find its periods."""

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

    def was_reduced(self, methods: str) -> bool:
        """Returns whether the file's history has one of CDO's statistics over time, such as "daysum"."""
        operator = rf"\bcdo\b.*\b(tim|timsel|run|hour|day|mon|seas|year)({methods})\b"
        return bool(re.search(operator, str(self.dataset.attrs.get("history"))))

    def periods(self, starts: np.ndarray, ends: np.ndarray, basis: str, **more: object) -> Periods:
        found = Periods(starts, ends, self.units, "total" if self.is_total else "mean")
        return dataclasses.replace(found, basis=basis, **more)  # type: ignore[arg-type]

    def ending(self, hours: float | np.ndarray, basis: str, bounds: xr.Variable | None = None) -> Periods:
        """Returns periods of `hours`. They end at the stamps, or at the `bounds` if those span at least half of it."""
        lengths, ends = np.multiply(hours, HOUR), self.stamps
        if bounds is not None:
            ends = np.where(2 * (bounds.values[1] - bounds.values[0]) >= lengths, bounds.values[1], ends)
        return self.periods(ends - np.rint(lengths).astype(int), ends, basis)

    def running(self, is_from_start: bool = True) -> Periods:
        if is_from_start and (starts := self.times.starts) is not None:
            return self.periods(starts.values, self.stamps, "declared", kind="running")
        ends = self.stamps if self.times.bounds is None else self.times.bounds.values[1]
        return self.periods(ends, ends, "declared", kind="counter")

    def asking(self, cause: str, *products: str, hours: float | None = None, is_disputed: bool = False) -> Periods:
        if hours is None:
            hours = units.counted_hours(self.units) or (shortest_step(self.stamps) or 0) / HOUR
        doubt = self.declared.question(f"{self.source} {cause}", *products, hours=hours)
        return self.periods(self.stamps, self.stamps, "", doubt=doubt, is_disputed=is_disputed)


def _is_accumulated(field: xr.DataArray, unit: str) -> bool:
    is_summed = "time: sum" in str(field.attrs.get("cell_methods")) or field.attrs.get("GRIB_stepType") == "accum"
    return is_summed or providers.is_accumulated(str(field.name), unit)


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
        return case.ending(hours, "attribute", case.times.bounds)
    is_declared = case.declared.hours is not None and np.allclose(found.hours, case.declared.hours)
    if is_declared and longest:
        return found
    if hours is not None:
        cause = f"has time bounds {shortest:g} hours apart, but its attribute period_hours is {np.min(hours):g}"
        cause += ". Tools keep that attribute when they sum over time"
        return case.asking(cause, "period", hours=float(shortest), is_disputed=True)
    if not longest and (case.is_mean or case.is_total):  # For one field, CDO sets both bounds to its stamp.
        return None
    if case.is_total and len(np.unique(starts)) < len(np.unique(ends)):
        return dataclasses.replace(found, kind="running")
    if (np.maximum(lengths, DAY) % np.clip(lengths, 1, DAY)).any() or _may_be_stamps(case, starts, ends):
        span = " to ".join(dict.fromkeys([f"{shortest:g}", f"{longest:g}"]))
        cause = f"has time bounds {span} hours apart, which may be only the first and last stamps that a tool summed"
        step = float(np.median(np.diff(np.sort(ends, None)))) / HOUR if ends.size > 1 else 0
        calendar = ["monthly"] if longest > 24 * 26 else ["daily"] if 12 <= longest <= 24 else []
        likely = step if longest < step < 28 * 24 else 0
        return case.asking(cause, "period", "start-stamped", *calendar, hours=likely, is_disputed=True)
    return found


def _may_be_stamps(case: _Case, starts: np.ndarray, ends: np.ndarray) -> bool:
    """Returns whether the bounds may be the first and last stamps of a sum, as CDO writes if its input has none."""
    if not case.was_reduced("sum|mean|avg") or (starts.ravel()[1:] == ends.ravel()[:-1]).any():
        return False
    first, last = months_of(starts, case.times.calendar)
    return not ((ends - starts == DAY) | ((starts == first) & (ends == last))).all()


def _attribute(case: _Case, fields: Sequence[xr.DataArray]) -> float | np.ndarray | None:
    if (each := case.field.coords.get("period_hours")) is not None and set(each.dims) <= set(case.times.dims):
        return each.variable.set_dims(case.times.stamps.sizes).values  # `open_rainfall` writes this if periods differ.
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
    if hours and case.times.bounds is not None and np.ptp(case.times.bounds.values, axis=0).max() > 1.5 * hours * HOUR:
        return None  # Bounds may be too short, but no tool makes them too long.
    if product in ("daily", "monthly"):
        return _of_calendar(case, product, "declared")
    if hours is None or not (case.is_rain or case.is_total or case.is_mean) or (case.is_total and not hours):
        return None
    if product == "start-stamped":
        starts = case.stamps if case.times.bounds is None else case.times.bounds.values[0]
        return case.periods(starts, starts + round(hours * HOUR), "declared")
    return case.ending(hours, "declared", case.times.bounds)


def _of_calendar(case: _Case, product: str, basis: str) -> Periods:
    if product == "monthly":
        return case.periods(*months_of(case.stamps, case.times.calendar), basis)  # type: ignore[call-arg]
    # The Climate Data Store stamps its daily statistics in a time zone that is `time_shift` ahead of UTC.
    shift = round(pd.Timedelta(str(case.times.valid.attrs.get("time_shift", 0))).total_seconds())
    starts = case.stamps // DAY * DAY - shift
    return case.periods(starts, starts + DAY, basis)


def _implied(case: _Case) -> Periods:
    """Returns the periods that the provider's conventions imply, or else periods whose `doubt` asks the user."""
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
    # In GRIB1, the IFS's totals have the step type "instant".
    is_accumulated = step_type == "accum" or (step_type == "instant" and case.is_total)
    is_forecast = case.times.leads is not None and is_accumulated and not is_declared_ecmwf
    if is_forecast and totals.grows_along_runs(case.field, case.times, case.source):
        return dataclasses.replace(case.running(), basis="provider")
    if is_declared_ecmwf or providers.is_from_ecmwf(case.dataset, case.field):
        return _of_ecmwf(case)
    if case.has_period and (case.is_rain or step_type):
        last = "running-total" if case.is_total else "snapshots"
        if case.times.leads is not None and case.is_total:
            return case.asking(providers.FORECAST_DOUBT, "running-total", "period")
        cause = f"has no time bounds, so the period of {case.field.name!r} is not known"
        if units.counted_hours(case.units):
            cause = f"has no time bounds, so it is not known where each period of {case.field.name!r} ends"
        step = shortest_step(case.stamps)
        usual = ["monthly"] if (step or 0) >= 28 * DAY else ["daily"] if (step or 0) >= DAY else []
        usual = usual if step else ["hourly", "daily", "monthly"]
        return case.asking(cause, *usual, "period", "start-stamped", last)
    return case.periods(case.stamps, case.stamps, "provider" if step_type == "instant" else "")


def _of_ecmwf(case: _Case) -> Periods:
    kind: providers.Kind = "total" if case.is_total else "mean" if case.has_period else "snapshot"
    found = providers.find_product(case.dataset, case.field, case.times, case.declared, kind, case.source)
    if found.cause:
        doubtful = case.asking(found.cause, *found.choices)
        return doubtful if found.choices else dataclasses.replace(doubtful, doubt=f"{case.source} {found.cause}")
    if found.product == "era5-monthly":
        periods = _of_calendar(case, "monthly", "provider")
        daily_units = providers.per_day(case.units)
        return dataclasses.replace(periods, kind="mean", units=daily_units) if case.is_total else periods
    is_analysis = bool(case.declared.product) or len(np.unique(case.stamps)) == case.stamps.size
    if case.is_total and (hours := providers.RESTART_HOURS.get(found.product)):
        starts = (case.stamps - 1) // (hours * HOUR) * hours * HOUR
        return case.periods(starts, case.stamps, "provider", kind="running", is_analysis=True)
    if not case.has_period:
        return case.periods(case.stamps, case.stamps, "provider", is_analysis=bool(case.declared.product))
    hours = providers.hours_of_a_step(case.field)
    return dataclasses.replace(case.ending(hours, "provider"), is_analysis=is_analysis)


def _with_monthly_units(found: Periods) -> Periods:
    """Treats "mm/month" as a total in mm if the periods are months."""
    depth = units.without_month(found.units)
    return dataclasses.replace(found, units=depth, kind="total") if depth and _are_months(found).all() else found


def _are_months(found: Periods) -> np.ndarray:
    return np.abs(found.hours / 24 - 29.5) < 2


def _against_declaration(found: Periods, case: _Case) -> str:
    """Returns an error message if the file states other periods than the user has declared, and otherwise ""."""
    hours, is_monthly = case.declared.hours, case.declared.product == "monthly"
    if found.kind == "running" or not found.basis or (hours is None and not is_monthly):
        return ""
    if (_are_months(found) if hours is None else np.isclose(found.hours, hours, rtol=1e-3)).any():
        return ""
    return (
        f"{case.source} states periods of {found.hours.max():g} hours, but {'months' if is_monthly else f'{hours:g}'} "
        "are declared. Leave the option out; or, if the file is wrong, remove its time bounds and its attribute "
        "period_hours, which tools keep when they sum over time."
    )


def _partial_sum(found: Periods, case: _Case) -> str:
    """Returns an error message if a sum has fewer terms than the others, as CDO's first and last often do."""
    if found.basis != "declared" or case.times.bounds is None or not case.was_reduced("sum"):
        return ""
    lacking = (found.ends - found.starts - np.ptp(case.times.bounds.values, axis=0)).ravel()
    if not np.ptp(lacking):
        return ""
    time = stamp(int(case.stamps.ravel()[lacking.argmax()]), case.times.calendar)
    return f"By its time bounds, the sum at {time} in {case.source} covers only a part of its period. Drop that time."


def _against_units(found: Periods, case: _Case) -> str:
    """Returns an error message if the units do not fit the periods. Tools keep old units when they sum or average."""
    if case.declared.units or not found.hours.any() or not (kind := units.rain_kind(found.units)):
        return ""
    counted, longest = units.counted_hours(found.units), found.hours.max()
    rates, depth = [found.units], found.units if kind == "depth" else "mm"
    is_summed_rate = kind == "rate" and "time: sum" in case.methods and found.units == case.units
    if counted and not np.allclose(found.hours, counted):
        cause = f"its periods are {longest:g} hours long"
    elif is_summed_rate and not units.is_per(found.units, longest):
        cause = f"it is a sum over {longest:g} hours"
    elif kind == "depth" and "time: mean" in case.methods and (longest > 24 or case.was_reduced("mean|avg")):
        cause, rates = f"it is a mean over {longest:g} hours", [f"{depth}/h", f"{depth}/day"]
    else:
        return ""
    means = "".join(f"; or {case.declared.option('units', rate)} if it is a mean in {rate}" for rate in rates)
    return (
        f"{case.field.name!r} in {case.source} is in {found.units!r}, but {cause}. Correct its units, or add "
        f"{case.declared.option('units', depth)} if each value is the total of its period{means}."
    )


@dataclasses.dataclass(frozen=True)
class Amounts:
    """A dataset with no running totals, and its times and periods."""

    dataset: xr.Dataset
    times: Times
    periods: Periods

    def common_hours(self, source: str) -> float | None:
        """Returns the length that all periods share: 0 for snapshots, and None if it is not known."""
        if not self.periods.basis:
            return None
        shortest, longest = float(self.periods.hours.min()), float(self.periods.hours.max())
        if not same_period(shortest, longest):
            cause = f"The periods of {source} are {shortest:g} to {longest:g} hours long"
            raise InputError(f"{cause}. Select times whose periods have the same length.")
        return self.periods.stated_hours or longest


def with_declared_units(dataset: xr.Dataset, name: Hashable, declared: Declaration) -> xr.Dataset:
    return _with_units(dataset, name, rain_units(dataset[name], declared))


def _with_units(dataset: xr.Dataset, name: Hashable, unit: str) -> xr.Dataset:
    dataset = dataset.copy()
    dataset.variables[name].attrs |= {"units": unit} if unit else {}
    return dataset


def as_amounts(
    dataset: xr.Dataset, rains: Sequence[Hashable], times: Times, declared: Declaration, source: str
) -> Amounts:
    """Finds the periods that the variables `rains` share, and replaces any running totals by their differences.

    Unknown periods are not an error here, since a rate can often be used without one.
    """
    depths = [name for name in rains if units.rain_kind(rain_units(dataset[name], Declaration())) == "depth"]
    names = list(dict.fromkeys([*depths, *rains]))
    # The declared units apply only to the first of `rains`, where they override the units in the file.
    plain = declared if names[:1] == list(rains[:1]) else dataclasses.replace(declared, units="")
    periods = find_periods(dataset, names, times, plain, source, is_rain=True)
    if periods.is_disputed:
        raise InputError(periods.doubt)
    for name in names[:1]:
        dataset = _with_units(dataset, name, periods.units)
    if periods.kind not in ("running", "counter"):
        return Amounts(dataset, times, periods)
    others = [name for name, field in dataset.items() if name not in rains and set(times.dims) < set(field.dims)]
    kinds = {name: find_periods(dataset, [name], times, plain, source, is_rain=False).kind for name in others}
    running = [name for name in others if kinds[name] == periods.kind]
    return _differenced(Amounts(dataset, times, periods), depths, running, source)


def _differenced(found: Amounts, rains: Sequence[Hashable], others: Sequence[Hashable], source: str) -> Amounts:
    dataset, times, periods = found.dataset, found.times, found.periods
    ends, dim = xr.Variable(times.dims, periods.ends), times.run_dim
    starts = xr.Variable(times.dims, periods.starts)
    if periods.kind == "counter":  # The first total is only a baseline. It gets a period of 1 s, and is dropped below.
        starts = (ends if dim is None else ends.min([dim]) - 1).set_dims(ends.sizes)
    earlier = totals.earlier_steps(starts, ends, dim, source)
    if dim is not None:
        for name in (*rains, *others):
            field = dataset.variables[name]
            millimetre = 1 / units.rain_scale(field.attrs["units"], 1) if name in rains else 0.0
            amounts = totals.differenced(field, dim, earlier, millimetre, f"{name!r} in {source}")
            dataset = dataset.assign({name: amounts})
        before = ends.isel({dim: np.maximum(earlier, 0)})
        starts = before.where(xr.Variable([dim], earlier >= 0), starts).transpose(*times.dims)
    is_intact = (ends - starts >= HOUR // 60).all([other for other in times.dims if other != dim])
    if not is_intact.any():
        raise InputError(f"{source} has a single running total. Give the one before it too.")
    kept = {} if dim is None else {dim: np.flatnonzero(is_intact)}
    periods = dataclasses.replace(periods, starts=starts.isel(kept).values, ends=ends.isel(kept).values, kind="total")
    return Amounts(dataset.isel(kept), times.isel(kept), periods)
