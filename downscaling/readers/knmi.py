"""Radar totals and nowcasts in KNMI's own layout of HDF5."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from downscaling.cf.calendars import seconds, shortest_step
from downscaling.cf.quantities import RAIN
from downscaling.errors import InputError
from downscaling.geometry.meshes import Rectilinear
from downscaling.readers import hdf5
from downscaling.readers.archives import Blob, on_disk
from downscaling.readers.records import Query, Record

TOTALS = ("ACCUMULATED_PRECIPITATION_[MM]", "ACCUMULATION_[MM]", "PRECIP_[MM]", "RAINFALL_[MM]")
MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")


def is_own(blob: Blob) -> bool:
    with h5py.File(on_disk(blob).name) as file:
        return all(name in file for name in ("overview", "geographic", "image1"))


def scan(blob: Blob, query: Query) -> Iterator[Record]:
    with h5py.File(on_disk(blob).name) as file:
        images = {name: hdf5.attributes(file[name]) for name in file if re.fullmatch(r"image\d+", name)}
        if not (rain := [name for name in images if images[name].get("image_geo_parameter") in TOTALS]):
            found = sorted({str(image.get("image_geo_parameter")) for image in images.values()})
            raise InputError(f"{blob.name} holds no rain, only {', '.join(found)}. Use a product of accumulations.")
        overview = hdf5.attributes(file["overview"])
        first, last = (_time(overview[f"product_datetime_{end}"]) for end in ("start", "end"))
        periods: list[tuple[int, int, int | None]] = [(first, last, None)]
        if len(rain) > 1:  # A nowcast, whose images follow each other with no gap.
            ends = [_time(images[name]["image_datetime_valid"]) for name in rain]
            periods = [(end - (shortest_step(np.array(ends)) or 0), end, first) for end in ends]
        for name, (start, end, issued) in zip(rain, periods, strict=True):
            hdf5.require_own_map(data := file[name]["image_data"], file, blob.name)
            load = functools.partial(hdf5.load, blob, data.name, *_calibration(file[name]["calibration"]), np.nan)
            yield Record(RAIN, "mm", start, end, _mesh(file, data.shape), blob.name, load, "total", issued=issued)


def _time(text: str) -> int:
    """The form is "26-AUG-2010;00:05:00.000", in English whatever the locale is."""
    day, month, year, hour, minute = re.split(r"[-;:]", text)[:5]
    return seconds(int(year), MONTHS.index(month.upper()) + 1, int(day), int(hour), int(minute))


def _calibration(group: Any) -> tuple[float, float, tuple[float, ...]]:
    """Returns the gain, the offset, and the stored values that are gaps."""
    found = hdf5.attributes(group)
    formula = re.fullmatch(r"GEO=([-\d.eE]+)\*PV\+?([-\d.eE]+)", found["calibration_formulas"].replace(" ", ""))
    if not formula:
        raise ValueError(f"its calibration is {found['calibration_formulas']!r}")
    gaps = tuple(float(found[f"calibration_{key}"]) for key in ("missing_data", "out_of_image"))
    return float(formula[1]), float(formula[2]), gaps


def _mesh(file: Any, shape: tuple[int, int]) -> Rectilinear:
    """The offsets count cells from the origin to the outer corner. Lengths are in km, even the Earth's radii."""
    place, projection = (hdf5.attributes(file[name]) for name in ("geographic", "geographic/map_projection"))
    if (place["geo_dim_pixel"], place["geo_pixel_def"]) != ("KM,KM", "LU"):
        raise ValueError(f"its cells are defined as {place['geo_dim_pixel']} from {place['geo_pixel_def']}")

    def in_metres(radius: re.Match[str]) -> str:
        return f"{radius[1]}{float(radius[2]) * (1000 if float(radius[2]) < 10_000 else 1)}"

    crs = re.sub(r"(\+[ab]=)([\d.]+)", in_metres, hdf5.plain_projection(projection["projection_proj4_params"]))
    y, x = (
        1000 * float(place[f"geo_pixel_size_{axis}"]) * (float(place[f"geo_{line}_offset"]) + 0.5 + np.arange(side))
        for axis, line, side in zip("yx", ("row", "column"), shape, strict=True)
    )
    return Rectilinear(crs, y, x)
