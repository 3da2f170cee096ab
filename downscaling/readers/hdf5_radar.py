"""Reads radar in HDF5: composites in EUMETNET's ODIM layout, such as OPERA's, and KNMI's totals and nowcasts."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np

from downscaling.cf.times import seconds, shortest_step
from downscaling.cf.units import RAIN
from downscaling.errors import InputError
from downscaling.geometry.grids import GEOGRAPHIC, Rectilinear, transform
from downscaling.geometry.regridding import Window
from downscaling.limits import require_shape
from downscaling.readers.archives import Blob, on_disk
from downscaling.readers.records import Query, Record

OPERA_MINUTES = 15  # The minutes between OPERA's scans. Scans that are closer show that a product has more.
CORNER_CELLS = 5  # A stated corner may be this many cells from the computed one.
QUANTITIES = {"RATE": "mm/h", "ACRR": "mm"}
KNMI_TOTALS = ("ACCUMULATED_PRECIPITATION_[MM]", "ACCUMULATION_[MM]", "PRECIP_[MM]", "RAINFALL_[MM]")
MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")


def radar_reader(blob: Blob) -> Callable[[Blob, Query], Iterator[Record]] | None:
    """Returns the reader of an HDF5 file that is in a radar's own layout, or None for any other file."""
    layouts = {scan_odim: ("what", "dataset1"), scan_knmi: ("overview", "geographic", "image1")}
    with blob.reading():
        if not h5py.is_hdf5(on_disk(blob).name):
            return None
        with h5py.File(on_disk(blob).name) as file:
            return next((scan for scan, groups in layouts.items() if all(name in file for name in groups)), None)


def attributes(group: Any) -> dict[str, Any]:
    """Returns the first value of each attribute, with text decoded. Writers store single values in several ways."""
    found = {key: np.ravel(value)[0] for key, value in group.attrs.items() if np.size(value)}
    return {key: value.decode() if isinstance(value, bytes) else value for key, value in found.items()}


def plain_projection(text: str) -> str:
    """Returns only the plain parameters of a PROJ string, since others could make PROJ open files."""
    return " ".join(re.findall(r"(?<!\S)(?!\+?(?:init|\w*grids|file|model|units))[\w.,+=:-]+(?!\S)", text))


def require_own_map(data: Any, file: Any, source: str) -> None:
    if data.file != file or data.external or data.is_virtual:
        raise InputError(f"{source} takes its values from other files. Use one that holds them.")
    if data.ndim != 2 or data.dtype.kind not in "iuf":
        raise ValueError(f"it holds {data.dtype} of the shape {data.shape}")
    require_shape(data.shape, source)


def _load_map(
    blob: Blob, name: str, gain: float, offset: float, gaps: tuple[float, ...], dry: float, window: Window
) -> np.ndarray:
    """Returns the values of a dataset, in which the stored values `gaps` are missing and `dry` is no rain."""
    with blob.reading(), h5py.File(on_disk(blob).name) as file:
        raw = file[name][window]
    return np.where(np.isin(raw, gaps), np.nan, np.where(raw == dry, 0, raw * gain + offset)).astype(np.float32)


def scan_odim(blob: Blob, query: Query) -> Iterator[Record]:
    with h5py.File(on_disk(blob).name) as file:
        groups = (file[outer][inner] for outer in file if outer.startswith("dataset") for inner in file[outer])
        fields = {
            group["data"]: _odim_attributes(group, "what")
            for group in groups
            if isinstance(group, h5py.Group) and "data" in group and "quality" not in group.name
        }
        if not (rain := {data: what for data, what in fields.items() if what.get("quantity") in QUANTITIES}):
            found = sorted({str(what.get("quantity")) for what in fields.values()})
            raise InputError(f"{blob.name} holds no rain, only {', '.join(found)}. Use a product with RATE or ACRR.")
        for data, what in rain.items():
            require_own_map(data, file, blob.name)
            yield _odim_record(blob, data, what)


def _odim_record(blob: Blob, data: Any, what: dict[str, Any]) -> Record:
    if "projdef" not in (where := _odim_attributes(data.parent, "where")):
        raise InputError(f"{blob.name} holds one radar's polar scans. Use a composite.")
    gain, offset = float(what.get("gain", 1)), float(what.get("offset", 0))
    if not gain or not np.isfinite(gain + offset):
        raise ValueError(f"it has a gain of {gain} and an offset of {offset}")
    place = (float(where[key]) for key in ("UL_lon", "UL_lat", "yscale", "xscale"))
    grid = _odim_grid(*data.shape, where["projdef"], *place)
    if "LR_lon" in where and not _ends_at(grid, float(where["LR_lon"]), float(where["LR_lat"])):
        raise InputError(
            f"The corners of {blob.name} do not fit its xscale and yscale, so its place is not known. Correct them: "
            "UL is the north-western corner, and the scales are in metres."
        )
    # A rate's start and end are only the window of its scans.
    start, end = (_odim_time(what, key if what["quantity"] == "ACRR" else "") for key in ("start", "end"))
    undetect, nodata = (float(what.get(key, np.nan)) for key in ("undetect", "nodata"))
    load = functools.partial(_load_map, blob, data.name, gain, offset, (nodata,), undetect)
    return Record(RAIN, QUANTITIES[what["quantity"]], start, end, grid, blob.name, load, scan_minutes=OPERA_MINUTES)


def _odim_attributes(group: Any, kind: str) -> dict[str, Any]:
    """Returns a group's attributes of one kind. Those of inner groups override those of outer ones."""
    found = {} if group.name == "/" else _odim_attributes(group.parent, kind)
    return found | (attributes(group[kind]) if kind in group else {})


def _odim_time(what: dict[str, Any], prefix: str) -> int:
    date, time = what[f"{prefix}date"], what[f"{prefix}time"]
    return seconds(*map(int, (date[:4], date[4:6], date[6:], time[:2], time[2:4], time[4:] or 0)))


def _ends_at(grid: Rectilinear, lon: float, lat: float) -> bool:
    """Returns whether the lower right corner is where the file says. Writers differ about it by a cell or two."""
    corner = transform(np.array(lon), np.array(lat), GEOGRAPHIC, grid.crs)
    slack = CORNER_CELLS * np.ptp(grid.x) / max(len(grid.x) - 1, 1)
    return len(grid.x) < 2 or bool(np.hypot(corner[0] - grid.x[-1], corner[1] - grid.y[-1]) <= slack)


@functools.lru_cache(8)
def _odim_grid(rows: int, columns: int, crs: str, lon: float, lat: float, dy: float, dx: float) -> Rectilinear:
    crs = plain_projection(crs)
    left, top = transform(np.array(lon), np.array(lat), GEOGRAPHIC, crs)  # The outer corner.
    return Rectilinear(crs, top - dy * (np.arange(rows) + 0.5), left + dx * (np.arange(columns) + 0.5), (dy, dx))


def scan_knmi(blob: Blob, query: Query) -> Iterator[Record]:
    with h5py.File(on_disk(blob).name) as file:
        images = {name: attributes(file[name]) for name in file if re.fullmatch(r"image\d+", name)}
        if not (rain := [name for name in images if images[name].get("image_geo_parameter") in KNMI_TOTALS]):
            found = sorted({str(image.get("image_geo_parameter")) for image in images.values()})
            raise InputError(f"{blob.name} holds no rain, only {', '.join(found)}. Use a product of accumulations.")
        overview = attributes(file["overview"])
        first, last = (_knmi_time(overview[f"product_datetime_{end}"]) for end in ("start", "end"))
        periods: list[tuple[int, int, int | None]] = [(first, last, None)]
        if len(rain) > 1:  # A nowcast, whose images follow each other with no gap.
            ends = [_knmi_time(images[name]["image_datetime_valid"]) for name in rain]
            periods = [(end - (shortest_step(np.array(ends)) or 0), end, first) for end in ends]
        for name, (start, end, issued) in zip(rain, periods, strict=True):
            require_own_map(data := file[name]["image_data"], file, blob.name)
            load = functools.partial(_load_map, blob, data.name, *_knmi_calibration(file[name]["calibration"]), np.nan)
            yield Record(RAIN, "mm", start, end, _knmi_grid(file, data.shape), blob.name, load, "total", issued=issued)


def _knmi_time(text: str) -> int:
    """Returns the seconds of a time such as "26-AUG-2010;00:05:00.000", which is in English in any locale."""
    day, month, year, hour, minute = re.split(r"[-;:]", text)[:5]
    return seconds(int(year), MONTHS.index(month.upper()) + 1, int(day), int(hour), int(minute))


def _knmi_calibration(group: Any) -> tuple[float, float, tuple[float, ...]]:
    """Returns the gain, the offset, and the stored values that are gaps."""
    found = attributes(group)
    formula = re.fullmatch(r"GEO=([-\d.eE]+)\*PV\+?([-\d.eE]+)", found["calibration_formulas"].replace(" ", ""))
    if not formula:
        raise ValueError(f"its calibration is {found['calibration_formulas']!r}")
    gaps = tuple(float(found[f"calibration_{key}"]) for key in ("missing_data", "out_of_image"))
    return float(formula[1]), float(formula[2]), gaps


def _knmi_grid(file: Any, shape: tuple[int, int]) -> Rectilinear:
    """Returns the grid. Offsets count cells from the origin to the outer corner, and even the radii are in km."""
    place, projection = (attributes(file[name]) for name in ("geographic", "geographic/map_projection"))
    if (place["geo_dim_pixel"], place["geo_pixel_def"]) != ("KM,KM", "LU"):
        raise ValueError(f"its cells are defined as {place['geo_dim_pixel']} from {place['geo_pixel_def']}")

    def in_metres(radius: re.Match[str]) -> str:
        return f"{radius[1]}{float(radius[2]) * (1000 if float(radius[2]) < 10_000 else 1)}"

    crs = re.sub(r"(\+[ab]=)([\d.]+)", in_metres, plain_projection(projection["projection_proj4_params"]))
    y, x = (
        1000 * float(place[f"geo_pixel_size_{axis}"]) * (float(place[f"geo_{line}_offset"]) + 0.5 + np.arange(side))
        for axis, line, side in zip("yx", ("row", "column"), shape, strict=True)
    )
    return Rectilinear(crs, y, x)
