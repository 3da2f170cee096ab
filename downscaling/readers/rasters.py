"""Reads rasters through rasterio: rain such as CHIRPS and PRISM in GeoTIFF or BIL, and tiles of terrain."""

import contextlib
import dataclasses
import functools
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from downscaling.cf import opening, units
from downscaling.cf.declaration import Declaration
from downscaling.cf.periods import find_periods
from downscaling.cf.times import HOUR, find_times, seconds, to_dates
from downscaling.cf.units import RAIN
from downscaling.errors import InputError
from downscaling.geometry.grids import GEOGRAPHIC, Rectilinear
from downscaling.geometry.regridding import Window
from downscaling.limits import MOST_PIXELS, require_shape
from downscaling.readers.archives import Blob, on_disk
from downscaling.readers.records import Query, Record, import_optional, require_on_earth

UNDECLARED_FILL_VALUE = -9999  # CHIRPS and others use it with no nodata value.
PRISM_DAY_ENDS = 12 * HOUR  # A PRISM day is named after the date on which it ends, at 12 UTC.
# Only dates that start with the year are read, since no other order can be told from the digits.
_DATE = re.compile(
    r"(?<!\d)((?:18|19|2\d)\d\d)([-._]?)(0[1-9]|1[0-2])\2(0[1-9]|[12]\d|3[01])"
    r"(?:[-._T ]?S?([01]\d|2[0-3])(?:[-._:]?([0-5]\d)(?:[-._:]?[0-5]\d)?)?(?!km|deg|m|arc|p\d))?(?!\d)"
)
_LEAD = re.compile(r"(?i)(?<![a-z])(f|fh|fhr|step|lead)[-_]?\d{2,3}(?!\d)|\+\d{1,3}h")
_MONTH = re.compile(r"(?<!\d)((?:18|19|2\d)\d\d)[-._]?(0[1-9]|1[0-2])(?![-._]?\d)")


@contextlib.contextmanager
def open_raster(blob: Blob) -> Iterator[Any]:
    rasterio = import_optional("rasterio", "geotiff", f"Reading {blob.name}")
    local, driver = (_with_side_files(blob), "EHdr") if blob.side_files else (on_disk(blob), "GTiff")
    path = Path(local.name, "raster.bil") if blob.side_files else local.name
    # GDAL's cache would take a twentieth of the memory, though few blocks are read twice.
    with blob.reading(), rasterio.Env(GDAL_CACHEMAX=128 * 2**20), rasterio.open(path, driver=driver) as raster:
        require_shape(raster.shape, blob.name, MOST_PIXELS)
        require_shape(raster.block_shapes[0], f"A block of {blob.name}")
        size = raster.count * raster.height * raster.width * np.dtype(raster.dtypes[0]).itemsize
        if blob.side_files and Path(path).stat().st_size < size:  # GDAL would read zeros.
            raise EOFError("it is shorter than its header says")
        yield raster


def raster_grid(raster: Any, source: str) -> Rectilinear:
    place = raster.transform
    if not raster.crs or place.b or place.d:
        raise InputError(f"{source} has no coordinate system, or is rotated within it. Reproject it with gdalwarp.")
    y, x = place.f + place.e * (np.arange(raster.height) + 0.5), place.c + place.a * (np.arange(raster.width) + 0.5)
    crs = GEOGRAPHIC if raster.crs.is_geographic else raster.crs.to_wkt()
    grid = Rectilinear(crs, y, x, (abs(place.e), abs(place.a)))
    require_on_earth(grid, source)
    return grid


def scan(blob: Blob, query: Query) -> Iterator[Record]:
    """Yields each band as the rain of one time. A raster seldom says what it holds, so most need a declaration."""
    if not query.wants(RAIN):
        return
    with open_raster(blob) as raster:
        require_shape(raster.shape, blob.name)
        grid, dataset = raster_grid(raster, blob.name), _described(raster, blob, query.declared)
    declared, (name,) = dataclasses.replace(query.declared, units=""), dataset
    if not (times := find_times(dataset, blob.name, ["band"])):
        raise InputError(
            f"{blob.name} has no date for each band. Put the date in the file's name, or in each band's description, "
            "as 2020-01-31 or 20200131T0600, with no lead. If it is terrain, give it as a recipe's terrain."
        )
    units.require_plain_rain(dataset[name], declared, blob.name)
    periods = find_periods(dataset, [name], times, declared, blob.name, is_rain=True)
    is_prism_day = _is_prism(blob) and periods.basis and np.allclose(periods.hours, 24)
    shift = times.stamps.values + PRISM_DAY_ENDS - periods.ends if is_prism_day else 0
    note = " They are taken to be in mm, since the file gives no units." * dataset[name].encoding["has_no_units"]
    meaning: dict[str, Any] = {"kind": periods.kind, "calendar": times.calendar, "is_stated": False}
    meaning["doubt"] = periods.doubt and periods.doubt + note
    for band, (start, end) in enumerate(zip(periods.starts + shift, periods.ends + shift, strict=True), 1):
        load = functools.partial(_load, blob, band)
        yield Record(RAIN, periods.units, int(start), int(end), grid, blob.name, load, **meaning)


def is_dated(blob: Blob) -> bool:
    """Returns whether a raster has a time, as rain has and terrain has not."""
    with open_raster(blob) as raster:
        return _band_times(raster, blob, Declaration()) is not None and "_gmted_" not in blob.file_name


def _described(raster: Any, blob: Blob, declared: Declaration) -> xr.Dataset:
    """Returns what a raster says about itself, as a dataset in CF's terms with no values."""
    tags, name = raster.tags() | raster.tags(1), raster.tags(1).get("NETCDF_VARNAME", RAIN)
    attributes = {k: tags[k] for k in ("standard_name", "long_name", "cell_methods", "period_hours") if k in tags}
    attributes.setdefault("long_name", raster.descriptions[0] or blob.file_name)
    unit = declared.units or raster.units[0] or tags.get("units", "")
    if other := re.match(r"(?i)prism_(?!ppt_)([a-z]+)_", blob.file_name):
        raise InputError(f"{blob.name} holds no rain, only PRISM's {other[1]}. Use its ppt.")
    if "GRIB_ELEMENT" in tags:
        raise InputError(f"{blob.name} was converted from GRIB, and has lost what its values mean. Give the GRIB file.")
    if units.names_another(blob.file_name):
        raise InputError(f"{blob.name} is named like a statistic or snow. Leave it out; or rename it, if it is rain.")
    is_rain = units.names_rain(f"{blob.file_name} {raster.descriptions[0]} {tags.get('NETCDF_VARNAME')}")
    # Whole numbers with no scale are often tenths of a mm, so only real numbers may go without units.
    is_real = np.dtype(raster.dtypes[0]).kind == "f" or raster.scales[0] != 1
    attributes["units"] = unit or "mm" * (is_real and is_rain)
    field = xr.Variable("band", np.zeros(raster.count), attributes, {"has_no_units": not unit})
    times = _band_times(raster, blob, declared)
    return xr.Dataset({name: field}, {} if times is None else {"time": times})


def _band_times(raster: Any, blob: Blob, declared: Declaration) -> xr.Variable | None:
    bands, tags = [raster.tags(band) for band in raster.indexes], raster.tags()
    for dim in "valid_time", "time":  # GDAL writes these tags when it converts NetCDF.
        if f"{dim}#units" in tags and all(f"NETCDF_DIM_{dim}" in band for band in bands):
            attributes = {key: tags[f"{dim}#{key}"] for key in ("units", "calendar") if f"{dim}#{key}" in tags}
            numbers = xr.Dataset({"time": ("band", [float(band[f"NETCDF_DIM_{dim}"]) for band in bands], attributes)})
            return opening.decoded(numbers, blob.name).variables["time"]
    found = [_date_in(text or "", declared) for text in raster.descriptions]
    if raster.count == 1 and found == [None]:
        found = [_date_in(blob.file_name, declared)]
    return None if None in found else xr.Variable("band", to_dates(found, "standard"))


def _date_in(text: str, declared: Declaration) -> int | None:
    """Returns the time in a name, or None if it has none or several. Beside a lead, it may be a forecast's start."""
    if _LEAD.search(text):
        return None
    found = {(year, month, day, hour, minute) for year, _, month, day, hour, minute in _DATE.findall(text)}
    if not found and declared.product == "monthly":
        found = {(year, month, "1", "", "") for year, month in _MONTH.findall(text)}
    return seconds(*(int(part or 0) for part in found.pop())) if len(found) == 1 else None


def _is_prism(blob: Blob) -> bool:
    return blob.file_name.lower().startswith("prism_ppt_")


@functools.lru_cache(4)
def _with_side_files(blob: Blob) -> tempfile.TemporaryDirectory[str]:
    """Returns a folder with a BIL and its side files, under fixed names. It lasts as long as this object does."""
    folder = tempfile.TemporaryDirectory(prefix="unpacked-")
    for suffix, part in {".bil": blob, **blob.side_files}.items():
        shutil.copyfile(on_disk(part).name, Path(folder.name, f"raster{suffix}"))
    return folder


def _load(blob: Blob, band: int, window: Window) -> np.ndarray:
    with open_raster(blob) as raster:
        rows, columns = (part.indices(side) for part, side in zip(window, raster.shape, strict=True))
        raw = raster.read(band, window=(rows[:2], columns[:2]), masked=True)[:: rows[2], :: columns[2]]
        values = np.ma.masked_equal(raw.astype(float), UNDECLARED_FILL_VALUE).filled(np.nan)
        values = values * raster.scales[band - 1] + raster.offsets[band - 1]
    opening.require_declared_gaps(values, blob.name, opening.RAIN_FILL_VALUES)
    return values
