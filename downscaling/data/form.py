"""The names in a paired dataset, and how to undo what everyday xarray operations do to its form."""

import xarray as xr

TARGET, COARSE_RAIN = "precipitation", "precipitation_coarse"
RAIN_FIELDS = (TARGET, COARSE_RAIN, "tp", "cp")
FINE, COARSE = ("y", "x"), ("y_coarse", "x_coarse")
GEOGRAPHIC = ("lat", "lon", "lat_coarse", "lon_coarse")
CASE_DIMS = ("lead_time", "input_member")  # Each combination of them is another set of inputs for the same time.


def tidy(dataset: xr.Dataset) -> xr.Dataset:
    """The same fields, with static ones as variables, the grid as coordinates, and no stray dimensions."""
    known = {"time", *FINE, *COARSE, *CASE_DIMS}
    dataset = dataset.squeeze([dim for dim, size in dataset.sizes.items() if size == 1 and dim not in known], drop=True)
    of_grid = [n for n, field in dataset.variables.items() if n in GEOGRAPHIC or "grid_mapping_name" in field.attrs]
    dataset = dataset.reset_coords(
        [name for name in dataset.coords if name in (*of_grid, "elevation", "land_fraction")]
    )
    for name, field in list(dataset.items()):
        is_fine = name != TARGET and set(field.dims) == {"time", *FINE}
        if "time" in field.dims and field.size and (name in of_grid or (is_fine and _is_constant(field))):
            dataset[name] = field.variable.isel(time=0)  # `xr.concat` repeats every variable along time.
    dataset = dataset.set_coords(of_grid)
    if "time" in dataset.coords and not dataset["time"].dims:  # As `.sel(time=...)` leaves it.
        varying = [name for name, field in dataset.items() if set(COARSE) <= set(field.dims) or name == TARGET]
        dataset = dataset.drop_vars([*varying, "time"]).assign(dataset[varying].expand_dims("time"))
    return dataset


def _is_constant(field: xr.DataArray) -> bool:
    """Judged by nine times, since the whole may be too large to read."""
    first, *others = (field.variable.isel(time=n * (field.sizes["time"] - 1) // 8) for n in range(9))
    return all(first.equals(other) for other in others)
