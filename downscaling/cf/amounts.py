"""Converts a dataset's running totals to the amount in each accumulation period, and keeps its dimensions."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np
import xarray as xr

from downscaling.cf import totals, units
from downscaling.cf.declaration import Declaration
from downscaling.cf.periods import Periods, find_periods, same_period
from downscaling.cf.times import HOUR, Times
from downscaling.cf.units import rain_units
from downscaling.errors import InputError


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
