"""Small files in the providers' formats, written with none of the readers' code."""

import datetime

import eccodes
import h5py
import numpy as np
import pandas as pd
import pyproj
import rasterio
import xarray as xr

from benchmarks import nimrod_files

TO_NATIONAL_GRID = pyproj.Transformer.from_crs(4326, 27700, always_xy=True)
HRAP = pyproj.Proj("+proj=stere +lat_0=90 +lat_ts=60 +lon_0=-105 +R=6371200")
LAT, LON = np.arange(53, 50.9, -0.25), np.arange(-1, 1.1, 0.25)


def message(values, time, name="tp", sample="regular_ll_sfc_grib1", lat=LAT, lon=LON, **keys):
    handle = eccodes.codes_grib_new_from_samples(sample)
    grid = {"Nj": len(lat), "Ni": len(lon), "jScansPositively": int(lat[0] < lat[-1])}
    for axis, letter, points in ("latitude", "j", lat), ("longitude", "i", lon):
        grid |= {f"{axis}Of{end}GridPointInDegrees": float(points[n]) for end, n in [("First", 0), ("Last", -1)]}
        grid[f"{letter}DirectionIncrementInDegrees"] = float(abs(points[1] - points[0]))
    time = pd.Timestamp(time)
    first = (grid if "_ll_" in sample else {}) | {"dataDate": int(f"{time:%Y%m%d}"), "dataTime": int(f"{time:%H%M}")}
    for key, value in (first | ({"shortName": name} if name else {}) | keys | {"bitsPerValue": 24}).items():
        eccodes.codes_set(handle, key, value)
    if np.isnan(values).any():
        eccodes.codes_set(handle, "bitmapPresent", 1)
    shape = grid["Nj"] * grid["Ni"] if np.ndim(values) == 0 else np.size(values)
    eccodes.codes_set_values(handle, np.resize(np.nan_to_num(values, nan=9999.0), shape).astype(float))
    data = eccodes.codes_get_message(handle)
    eccodes.codes_release(handle)
    return data


def ifs(values, issued, step, name="tp", number=0, **keys):
    kind = {"marsStream": "enfo", "marsType": "pf" if number else "cf", "number": number}
    return message(values, issued, name, **{"marsClass": "od"} | kind | {"stepType": "instant", "step": step} | keys)


def stage4(depth, end, hours, shape=(881, 1121)):
    grid = {"Nx": shape[1], "Ny": shape[0], "latitudeOfFirstGridPointInDegrees": 23.117, "DxInMetres": 4763}
    grid |= {"longitudeOfFirstGridPointInDegrees": -119.023, "DyInMetres": 4763, "jScansPositively": 1}
    keys = {"centre": 7, "table2Version": 2, "indicatorOfParameter": 61, "timeRangeIndicator": 4, "P1": 0, "P2": hours}
    start, sample = pd.Timestamp(end) - pd.Timedelta(hours=hours), "polar_stereographic_sfc_grib1"
    return message(np.broadcast_to(depth, shape), start, None, sample, deleteLocalDefinition=1, **grid, **keys)


def mrms(values, time, parameter):
    keys = {"centre": 161, "discipline": 209, "parameterCategory": 6, "parameterNumber": parameter}
    return message(values, time, None, "regular_ll_sfc_grib2", lon=LON % 360, **keys)


def era5(times, lat=LAT, lon=LON, old=False, **fields):
    """Fields are `[time, lat, lon]`, or anything that broadcasts to it."""
    units = {"tp": "m", "cp": "m", "tisr": "J m**-2", "sp": "Pa", "cape": "J kg**-1", "u": "m s**-1", "v": "m s**-1"}
    coords = {"time" if old else "valid_time": pd.DatetimeIndex(times), "latitude": lat, "longitude": lon}
    dataset = xr.Dataset(coords=coords, attrs={"history": "by grib_to_netcdf"} if old else {"GRIB_centre": "ecmf"})
    for name, values in fields.items():
        step = {} if old else {"GRIB_stepType": "accum" if name in ("tp", "cp", "tisr") else "instant"}
        values = np.broadcast_to(values, (len(times), len(lat), len(lon))).astype(np.float32)
        dataset[name] = list(coords), values, {"units": units.get(name, "kg m**-2")} | step
    return dataset


def climate(name, values, units, first_day, axes, pole=None, calendar="360_day", **coords):
    """Daily means at noon, with bounds. `values` is `[time, y, x]`."""
    days = np.arange(len(values))
    dims = ("grid_latitude", "grid_longitude") if pole else ("latitude", "longitude")
    time = {"units": f"days since {first_day}", "calendar": calendar, "bounds": "time_bnds"}
    dataset = xr.Dataset(
        {
            name: (("time", *dims), np.float32(values), {"units": units}),
            "time_bnds": (("time", "bnds"), np.c_[days, days + 1]),
        },
        {"time": ("time", days + 0.5, time)} | dict(zip(dims, axes, strict=True)) | coords,
        {"source": "Data from Met Office Unified Model"},
    )
    if pole:
        mapping = dict(zip(["grid_north_pole_latitude", "grid_north_pole_longitude"], pole, strict=True))
        dataset["pole"] = (), 0, mapping | {"grid_mapping_name": "rotated_latitude_longitude"}
        dataset[name].attrs["grid_mapping"] = "pole"
    return dataset


def radar_day(path, day, rain, skipped=()):
    """200 km round 52 N 0 E, in cells of 2 km. `rain(time, lon, lat)` is in mm/h."""
    east, north = np.round(TO_NATIONAL_GRID.transform(0, 52))
    x, y = np.meshgrid(east + 2000 * np.arange(-50, 50), north - 2000 * np.arange(-50, 50))
    places = TO_NATIONAL_GRID.transform(x, y, direction="INVERSE")
    times = [
        datetime.datetime.fromisoformat(day) + datetime.timedelta(minutes=5 * n) for n in range(288) if n not in skipped
    ]
    scans = [(time, nimrod_files.composite(rain(time, *places), time, (y[0, 0], x[0, 0]), 2000)) for time in times]
    return nimrod_files.write_day(path, scans[::-1])


def odim(path, raw, quantity, inner):
    with h5py.File(path, "w") as file:
        file["dataset1/data1/data"] = raw
        coding = {"quantity": quantity, "gain": 0.5, "offset": -0.5, "nodata": 255.0, "undetect": 0.0}
        window = {"startdate": "20240101", "starttime": "110000", "enddate": "20240101", "endtime": "130000"}
        where = {"projdef": "+proj=laea +lat_0=55 +lon_0=10 +units=m +ellps=WGS84", "UL_lon": 10.0, "UL_lat": 55.0}
        groups = [("what", {"date": "20240101", "time": "120000"}), ("where", where | {"xscale": 2e3, "yscale": 2e3})]
        for name, attributes in [*groups, ("dataset1/what", window), (f"dataset1/{'data1/' * inner}what", coding)]:
            file.require_group(name).attrs.update(
                {k: np.bytes_(v) if isinstance(v, str) else v for k, v in attributes.items()}
            )
    return path


def geotiff(path, values, north, west, step, nodata=None):
    place = {"crs": "EPSG:4326", "transform": rasterio.Affine(step, 0, west, 0, -step, north), "nodata": nodata}
    with rasterio.open(path, "w", "GTiff", *values.shape[::-1], 1, dtype=values.dtype, **place) as file:
        file.write(values, 1)
    return path


def imerg(path, rain, start):
    """`rain` is `[lon, lat]`, from 51 N 0 E."""
    seconds = (pd.Timestamp(start) - pd.Timestamp("1980-01-06")).total_seconds()
    time = "time", [seconds], {"units": "seconds since 1980-01-06 00:00:00 UTC", "calendar": "julian"}
    attributes = {"units": "mm/hr", "DimensionNames": "time,lon,lat", "_FillValue": -9999.9}
    lon, lat = (first + 0.1 * np.arange(side) for first, side in zip([0.05, 51.05], np.shape(rain), strict=True))
    field = ("time", "lon", "lat"), np.array([rain], float), attributes
    xr.Dataset({"precipitation": field}, {"time": time, "lon": lon, "lat": lat}).to_netcdf(path, group="Grid")
