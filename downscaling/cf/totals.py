"""Recognises running totals, and computes the amounts between them."""

from collections.abc import Callable, Hashable

import numpy as np
import xarray as xr

from downscaling import limits
from downscaling.cf.axes import member_names
from downscaling.cf.lazy import Key, computed, indices
from downscaling.cf.times import Times
from downscaling.errors import InputError

SAMPLED_PAIRS = 60  # At most this many pairs of consecutive times are read to recognise a running total.
FEWEST_WET_CELLS = 16  # The pairs together need this many wet cells to show that values never fall.
NOISE = 0.01  # Packing moves a total by at most this share of the largest one.


def map_reader(field: xr.DataArray, times: Times, source: str) -> Callable[[int], np.ndarray]:
    """Returns a function that reads the first member of a field at one time, given the flat index of that time."""
    first_member = {name: 0 for name in member_names(field) if name in field.dims}

    def read(number: int) -> np.ndarray:
        place = dict(zip(times.dims, np.unravel_index(number, times.stamps.shape), strict=True))
        found = field.variable.isel(first_member | place, missing_dims="ignore")
        limits.require_shape(found.shape, source)
        return (found.max("expver") if "expver" in found.dims else found).values

    return read


def grows_along_runs(field: xr.DataArray, times: Times, source: str) -> bool:
    """Returns whether the values of each forecast rise from step to step and never fall, as only running totals do."""
    if (dim := times.run_dim) is None or dim not in field.dims:
        return False
    axis, read = times.dims.index(dim), map_reader(field, times, source)
    runs = np.moveaxis(np.arange(times.stamps.size).reshape(times.stamps.shape), axis, -1)
    runs = np.take_along_axis(runs, np.argsort(times.stamps.values.ravel()[runs]), -1)
    pairs = np.c_[runs[..., :-1].ravel(), runs[..., 1:].ravel()]
    wet_cells, rises, is_dry = 0, list[bool](), True
    for first, second in np.random.default_rng(0).permutation(pairs)[:SAMPLED_PAIRS].tolist():
        earlier, later = read(first), read(second)
        noise = NOISE * np.fmax.reduce(later, axis=None, initial=0)
        if (later < earlier - noise).any():
            return False
        is_dry &= not noise
        if wet := int((earlier > 3 * noise).sum()):
            wet_cells, rises = wet_cells + wet, [*rises, bool((later > earlier).any())]
    is_all_dry = is_dry and 0 < len(pairs) <= SAMPLED_PAIRS  # Then every interpretation gives the same amounts.
    return is_all_dry or (wet_cells >= FEWEST_WET_CELLS and 2 * sum(rises) > len(rises))


def amount_between(earlier: np.ndarray, later: np.ndarray, millimetre: float, what: str) -> np.ndarray:
    """Returns the difference of two running totals. Raises `InputError` if a total of rain falls by more than noise.

    For rain, `millimetre` is 1 mm in the units of the totals. For other totals, which may fall, it is 0.
    """
    amount = later - earlier
    noise = 5 * NOISE * np.fmax.reduce(earlier, axis=None, initial=0) + 0.1 * millimetre
    if millimetre and (amount < -noise).any():
        raise InputError(
            f"{what} is read as a running total, but it falls by up to {-np.nanmin(amount) / millimetre:.3g} mm. If "
            "it restarts, give each run in a file of its own with its forecast_reference_time, or give the original "
            "GRIB file. If it is not a running total, declare its product."
        )
    return np.maximum(amount, 0) if millimetre else amount


def earlier_steps(starts: xr.Variable, ends: xr.Variable, dim: Hashable | None, what: str) -> np.ndarray:
    """Returns, for each step along `dim`, the index of the previous step of the same run, or -1 if there is none."""
    if dim is None and ends.size > 1:
        raise InputError(
            f"{what} has running totals, but the steps of a run are not on one dimension. Put them on one."
        )
    if dim is None:
        return np.array([-1])
    starts_along, ends_along = (
        times.transpose(dim, ...).values.reshape(times.sizes[dim], -1)[:, 0] for times in (starts, ends)
    )
    order = np.lexsort([ends_along, starts_along])
    earlier = np.full(len(order), -1)
    follows = (np.diff(starts_along[order]) == 0) & (ends_along[order] > starts_along[order])[:-1]
    earlier[order[1:][follows]] = order[:-1][follows]
    return earlier


def differenced(field: xr.Variable, dim: Hashable, earlier: np.ndarray, millimetre: float, what: str) -> xr.Variable:
    """Returns the amount of each step along `dim`, lazily. `earlier` is the result of `earlier_steps`."""
    axis = field.dims.index(dim)

    def read(key: Key) -> np.ndarray:
        rows = earlier[indices(key, field.shape)[axis]]
        later = field[key].values.astype(float)
        before = field[(*key[:axis], np.maximum(rows, 0), *key[axis + 1 :])].values
        has_earlier = np.expand_dims(rows >= 0, [n for n in range(field.ndim) if n != axis])
        return amount_between(np.where(has_earlier, before, 0), later, millimetre, what)

    amounts = computed(field, read, float)
    amounts.encoding = {}
    return amounts
