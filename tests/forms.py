"""A paired dataset as people really write it. Each form changes a clean one in a way that must change no result."""

import numpy as np
import xarray as xr

from downscaling.data.schema import LAT_LON

BACKWARDS = slice(None, None, -1)


def in_units(dataset, name, new_units, scale):
    return dataset.assign({name: (dataset[name] * scale).assign_attrs(units=new_units)})


def with_bounds(dataset, hours):
    bounds = np.stack([dataset["time"] - np.timedelta64(hours, "h"), dataset["time"]], axis=1)
    dataset = dataset.assign(time_bounds=(("time", "ends"), bounds)).drop_attrs(deep=False)
    dataset["time"].attrs["bounds"], dataset["time"].encoding["units"] = "time_bounds", "hours since 2000-01-01"
    return dataset


def on_own_dims(dataset, fine=("lat", "lon"), coarse=("lat_coarse", "lon_coarse")):
    dataset = dataset.swap_dims(y="lat", x="lon", y_coarse="lat_coarse", x_coarse="lon_coarse")
    return dataset.rename(dict(zip(LAT_LON, "abcd", strict=True))).rename(dict(zip("abcd", fine + coarse, strict=True)))


def encoded(dataset, **encoding):
    for name in "precipitation", "sp":
        dataset[name].encoding |= encoding
    return dataset


def packed(dataset):
    """Into 16 bits, with no level at exactly no rain: one field's lies above that, and the other's below."""
    for name, shift in ("precipitation", 0.4), ("precipitation_coarse", -0.4), ("sp", 0):
        low, high = float(dataset[name].min()) * (name == "sp"), float(dataset[name].max())
        step = (high - low) / 65000
        dataset[name].encoding = {"dtype": "i2", "scale_factor": step, "add_offset": low + (32500 + shift) * step}
        dataset[name].encoding["_FillValue"] = -32767
    return dataset


def with_missing_value(dataset):
    """In float64, as `ncatted` leaves it."""
    rain = dataset["precipitation"].fillna(np.float32(-999.9)).assign_attrs(missing_value=-999.9)
    return dataset.assign(precipitation=rain)


def with_cell_bounds_and_a_mapping(dataset):
    edges = {f"{n}_bnds": ((*dataset[n].dims, "bnds"), dataset[n].values[:, None] + [-1, 1]) for n in LAT_LON}
    dataset = dataset.assign_coords({name: dataset[name].assign_attrs(bounds=f"{name}_bnds") for name in LAT_LON})
    corners = ("y", "x", "vertices"), np.zeros((*dataset["elevation"].shape, 4))
    return dataset.assign(**edges, corners=corners, crs=((), b" ", {"grid_mapping_name": "latitude_longitude"}))


def as_a_forecast(dataset):
    """As cfgrib has it, where `time` is the start."""
    start = (dataset["time"] - np.timedelta64(12, "h")).assign_attrs(standard_name="forecast_reference_time")
    return dataset.assign_coords(time=start, valid_time=("time", dataset["time"].values), step=np.timedelta64(12, "h"))


def merged_with_era5(dataset):
    coarse = [name for name in dataset if "y_coarse" in dataset[name].dims]
    era5 = dataset[coarse].rename(time="valid_time").isel(valid_time=BACKWARDS, y_coarse=BACKWARDS)
    return on_own_dims(xr.merge([dataset.drop_dims("y_coarse"), era5]), coarse=("latitude", "longitude"))


def awkward(dataset):
    """With constant fields and one that is NaN over the sea, and in each split a dry time and an unobserved one."""
    dataset["tisr"][:], dataset["cp"][:], dataset["elevation"][:] = 5.0, 0.0, 0.0
    dataset["tcwv"][:, :2] = np.nan
    dataset["precipitation"][::3], dataset["precipitation"][1::3] = 0.0, np.nan
    return dataset


FORMS = {
    "as it is": lambda d: d,
    "transposed": lambda d: d.transpose("x", "x_coarse", "time", ...),
    "north first": lambda d: d.isel(y=BACKWARDS, y_coarse=BACKWARDS),
    "only the coarse grid north first": lambda d: d.isel(y_coarse=BACKWARDS),
    "east first": lambda d: d.isel(x=BACKWARDS),
    "longitudes to 360": lambda d: d.assign_coords(lon_coarse=d["lon_coarse"] % 360),
    "2-D coordinates": lambda d: d.assign_coords(lat=d["lat"].variable + 0 * d["lon"].variable).isel(y=BACKWARDS),
    "coordinates as variables": lambda d: d.reset_coords(),
    "concatenated": lambda d: xr.concat(
        [d.reset_coords().isel(time=t) for t in (slice(2), slice(2, None))], "time", "all"
    ),
    "elevation as a coordinate": lambda d: d.set_coords("elevation"),
    "north first, with NaN in lat": lambda d: d.assign_coords(lat=d["lat"].where(d["y"] > 0)).isel(y=BACKWARDS),
    "north first, with indices and one lat": lambda d: (
        d.drop_vars("lat_coarse").isel(y=BACKWARDS, y_coarse=BACKWARDS).assign_coords(y=range(10), y_coarse=range(5))
    ),
    "projected, in opposite directions": lambda d: (
        d.assign_coords(y=range(10), y_coarse=range(5)).drop_vars(["lat", "lat_coarse"]).isel(y=BACKWARDS)
    ),
    "a lead for each time": lambda d: d.assign_coords(lead_time=("time", range(d.sizes["time"]))),
    "times out of order": lambda d: d.isel(time=np.random.default_rng(0).permutation(d.sizes["time"])),
    "variables in another order": lambda d: d[list(d)[::-1]],
    "a level of length one": lambda d: d.assign(u700=d["u700"].expand_dims(level=[700])),
    "hPa": lambda d: in_units(d, "sp", "hPa", 0.01),
    "km": lambda d: in_units(d, "elevation", "km", 0.001),
    "a member of length one": lambda d: d.expand_dims(number=[0]),
    "lat and lon as dimensions": on_own_dims,
    "latitude and longitude": lambda d: on_own_dims(
        d, ("latitude", "longitude"), ("coarse_latitude", "coarse_longitude")
    ),
    "the short names for the coarse grid": lambda d: on_own_dims(d, ("latitude", "longitude"), ("lat", "lon")),
    "numbered as by CDO": lambda d: on_own_dims(d, ("lat_2", "lon_2"), ("lat", "lon")).isel(lat=BACKWARDS),
    "y and x for the coarse grid": lambda d: d.rename(y="y_2", x="x_2").rename(y_coarse="y", x_coarse="x"),
    "known by their units alone": lambda d: (
        on_own_dims(d, ("p", "q"), ("r", "s")).isel(p=BACKWARDS).transpose("s", ...)
    ),
    "rotated": lambda d: d.rename(y="rlat", x="rlon").assign_coords(rlat=-np.arange(d.sizes["y"])),
    "latitude along y, north first": lambda d: d.rename(lat="latitude", lon="longitude").isel(y=BACKWARDS),
    "columns cut in two": lambda d: d.roll(x=4, x_coarse=2, roll_coords=True),
    "valid_time": lambda d: d.rename(time="valid_time"),
    "date": lambda d: d.rename(time="date"),
    "starts and valid times": as_a_forecast,
    "merged with ERA5": merged_with_era5,
    "a time twice, with the same values": lambda d: d.isel(time=[1, *range(d.sizes["time"]), 1]),
    "float64": lambda d: encoded(d, dtype="f8"),
    "a _FillValue": lambda d: encoded(d, _FillValue=-999.0),
    "bounds and a grid mapping": with_cell_bounds_and_a_mapping,
    "a note in each cell": lambda d: d.assign(note=xr.full_like(d["elevation"], "a", str)),
    "mm": lambda d: in_units(d, "precipitation_coarse", "mm", 1),
    "mm/day": lambda d: in_units(d, "precipitation", "mm/day", 24),
    "per cent": lambda d: in_units(d, "land_fraction", "%", 100),
    "projected and north first, beside a coarse lat": lambda d: (
        d.drop_vars("lat").assign_coords(y=("y", 1e3 * np.arange(10), {"units": "m"})).isel(y=BACKWARDS)
    ),
    "projected with no units, on the coarse grid alone": lambda d: (
        d.drop_vars("lat_coarse").assign_coords(y_coarse=2.5 * np.arange(5)).isel(y_coarse=BACKWARDS)
    ),
    "a flux": lambda d: in_units(d, "precipitation", "kg m**-2 s**-1", 1 / 3600),
    "mm a day": lambda d: in_units(d, "precipitation_coarse", "mm d-1", 24),
    "metres over time bounds": lambda d: with_bounds(in_units(d, "precipitation", "m", 0.003), 3),
}
