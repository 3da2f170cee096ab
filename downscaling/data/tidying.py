"""Undoes what everyday uses of xarray, CDO and NCO do to the form of a paired dataset. It reads almost nothing."""

import math

import numpy as np
import xarray as xr

from downscaling.cf.axes import is_mapping
from downscaling.data.form import CASE_DIMS, COARSE, FINE, GEOGRAPHIC, TARGET, TERRAIN
from downscaling.data.grid import MOST_CELLS, difference, unwrapped
from downscaling.data.layout import with_named_grids
from downscaling.errors import InputError

HAD_TIMES = "had_times"  # In the encoding of a field that is static only as far as its own file tells.
MOST_CASES, MOST_VALUES = 10**5, 10**9  # At each time.


def tidy(dataset: xr.Dataset, source: str, factor: int | None) -> xr.Dataset:
    """Returns the same fields on the usual grids, with static ones as variables and no stray dimensions."""
    dataset = with_named_grids(dataset, source, factor)
    _require_within_limits(dataset, source)
    known = {"time", *FINE, *COARSE, *CASE_DIMS}
    dataset = dataset.squeeze([dim for dim, size in dataset.sizes.items() if size == 1 and dim not in known], drop=True)
    of_grid = [n for n, field in dataset.variables.items() if n in GEOGRAPHIC or is_mapping(field)]
    dataset = dataset.reset_coords([name for name in dataset.coords if name in (*of_grid, *TERRAIN)])
    for name, field in list(dataset.items()):
        is_fine = name != TARGET and set(field.dims) == {"time", *FINE}
        if "time" in field.dims and field.size and (name in of_grid or (is_fine and _is_constant(field))):
            dataset[name] = field.variable.isel(time=0)  # `xr.concat` repeats every variable along time.
            dataset[name].encoding[HAD_TIMES] = name not in TERRAIN
    dataset = _in_order(dataset.set_coords(of_grid))
    if "time" in dataset.coords and not dataset["time"].dims:  # As `.sel(time=...)` leaves it.
        varying = [name for name, field in dataset.items() if set(COARSE) <= set(field.dims) or name == TARGET]
        dataset = dataset.drop_vars([*varying, "time"]).assign(dataset[varying].expand_dims("time"))
    return dataset


def _require_within_limits(dataset: xr.Dataset, source: str) -> None:
    fine, coarse, cases = (math.prod(dataset.sizes.get(dim, 1) for dim in dims) for dims in (FINE, COARSE, CASE_DIMS))
    fields = [field for field in dataset.values() if set(field.dims) <= {"time", *FINE, *COARSE, *CASE_DIMS}]
    values = sum(math.prod(size for dim, size in field.sizes.items() if dim != "time") for field in fields)
    counts = ("cells", max(fine, coarse), MOST_CELLS), ("cases", cases, MOST_CASES), ("values", values, MOST_VALUES)
    for what, count, most in counts:
        if count > most:
            raise InputError(
                f"Each time of {source} has {count:,} {what}, and the limit is {most:,}. Cut out a smaller area, or "
                "split its leads and input members among files."
            )


def _is_constant(field: xr.DataArray) -> bool:
    """Judged by nine times, since the whole may be too large to read."""
    first, *others = (field.variable.isel(time=n * (field.sizes["time"] - 1) // 8) for n in range(9))
    return all(first.equals(other) for other in others)


def _in_order(dataset: xr.Dataset) -> xr.Dataset:
    """With neighbours side by side. Longitudes that are sorted from 0 to 360 cut a grid in two at Greenwich."""
    for dim, angle in zip(FINE + COARSE, GEOGRAPHIC, strict=True):
        name = angle if angle in dataset and dataset[angle].dims == (dim,) else dim
        if name in dataset and dataset[name].dtype.kind in "iuf":
            places = dataset[name].values.astype(float)
            steps = difference(name, np.diff(places))
            if np.isfinite(places).all() and (steps < 0).any() and (steps > 0).any():
                dataset = dataset.isel({dim: np.argsort(unwrapped(places) if name == angle else places)})
    return dataset
