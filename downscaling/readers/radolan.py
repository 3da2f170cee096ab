"""Reads the German Weather Service's RADOLAN and RADVOR composites, which wradlib decodes."""

import datetime
import functools
import io
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from downscaling.cf.units import RAIN
from downscaling.errors import InputError
from downscaling.geometry.grids import Rectilinear
from downscaling.geometry.regridding import Window
from downscaling.limits import MOST_RADOLAN_BYTES, require_shape
from downscaling.readers.archives import Blob
from downscaling.readers.records import Query, Record, import_optional

# These products are totals in mm over the period that ends at their time.
TOTALS = "RY RZ YW RW RH RB RL RU RV RQ EY EZ EH EB EW SQ SH SF W1 W2 W3 W4".split()  # noqa: SIM905
HEADER_BYTES = 4096  # This is more than any header has.
FIRST_ON_WGS84 = 5  # Earlier versions of the format are on a sphere.


def scan(blob: Blob, query: Query) -> Iterator[Record]:
    header = _decoded(blob, HEADER_BYTES, loaddata=False)[1]
    if header["producttype"] not in TOTALS:
        raise InputError(f"{blob.name} holds no rain, only RADOLAN's {header['producttype']}. Use RW, RY, YW or SF.")
    require_shape((header["nrow"], header["ncol"]), blob.name, MOST_RADOLAN_BYTES // 2)
    made = int(header["datetime"].replace(tzinfo=datetime.UTC).timestamp())
    end, issued = made + 60 * header.get("predictiontime", 0), made if "predictiontime" in header else None
    grid = _grid(header["nrow"], header["ncol"], header.get("formatversion", 0) >= FIRST_ON_WGS84)
    load = functools.partial(_load, blob)
    yield Record(RAIN, "mm", end - header["intervalseconds"], end, grid, blob.name, load, "total", issued=issued)


def _decoded(blob: Blob, size: int, **options: Any) -> tuple[np.ndarray, dict[str, Any]]:
    wradlib = import_optional("wradlib", "radar", f"Reading {blob.name}")
    with blob.open() as stream, warnings.catch_warnings(action="ignore"):
        return wradlib.io.read_radolan_composite(io.BytesIO(stream.read(size)), missing=np.nan, **options)


@functools.lru_cache(8)
def _grid(rows: int, columns: int, is_on_wgs84: bool) -> Rectilinear:
    import wradlib

    crs = wradlib.georef.create_crs("dwd-radolan-wgs84" if is_on_wgs84 else "dwd-radolan-sphere")
    x, y = wradlib.georef.get_radolan_coordinates(rows, columns, crs=crs, mode="center")
    return Rectilinear(crs.to_wkt(), y[:rows], x[:columns])


def _load(blob: Blob, window: Window) -> np.ndarray:
    with blob.reading():
        values, header = _decoded(blob, MOST_RADOLAN_BYTES)
        values.flat[header["cluttermask"]] = np.nan
    return values[window].astype(np.float32)
