"""Reads the Met Office's NIMROD format, in which each big-endian record is a header of 512 bytes and one field."""

import functools
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from downscaling.cf import units
from downscaling.cf.times import seconds
from downscaling.cf.units import RAIN
from downscaling.errors import InputError
from downscaling.geometry.grids import BRITISH_NATIONAL_GRID, GEOGRAPHIC, Rectilinear
from downscaling.geometry.regridding import Window
from downscaling.limits import require_shape
from downscaling.readers.archives import Blob
from downscaling.readers.records import Damaged, Query, Record

UNSET = -32767
SCAN_MINUTES = 5
RAIN_CODES = (61, 63, 213, 214)  # The field codes of amounts and rates, from models and from radar.
EXTREMES = 4096 | 8192  # The bits of the averaging type that mark a minimum and a maximum.
SPREAD = -99  # This stands in place of a member's number in a field of spread.
_FIELDS = {  # The offsets count the four bytes of length before the header.
    "length": (">u4", 0),
    "time": ("(6,)>i2", 4),
    "type": (">i2", 26),
    "item_size": (">i2", 28),
    "grid": (">i2", 32),
    "shape": ("(2,)>i2", 34),
    "field_code": (">i2", 40),
    "origin": (">i2", 50),
    "missing_integer": (">i2", 52),
    "period_minutes": (">i2", 54),
    "member": (">i2", 60),
    "averaging": (">i2", 64),
    "axes": ("(4,)>f4", 74),  # The first row's y, the step between rows, and the same for columns.
    "missing_float": (">f4", 90),
    "units": ("S8", 358),
    "title": ("S24", 390),
    "threshold_type": (">i2", 414),  # It is set for probabilities and centiles.
    "period_seconds": (">i2", 514),
    "lengths": ("(2,)>u4", 516),  # The length of the header again, and that of the data.
}
HEADER = np.dtype(_FIELDS)  # type: ignore[call-overload]
_TYPES = {(0, 4): ">f4", (1, 1): "i1", (1, 2): ">i2", (1, 4): ">i4", (2, 1): "u1"}


def scan(blob: Blob, query: Query) -> Iterator[Record]:
    """Yields rates and totals of rain. A radar composite is a file's only field, so only its header is unpacked."""
    offset, count = 0, 0
    with blob.open() as stream:
        while head := stream.read(HEADER.itemsize):
            header = _checked(head, blob)
            if record := _record(header, blob, offset):
                yield record
            if b"composite" in header["title"].lower() and not blob.path and not offset:
                return
            offset, count = offset + HEADER.itemsize + int(header["lengths"][1]) + 4, count + 1
            blob.spend("content", offset, count)
            stream.seek(offset - 4)
            _require_end(stream, header, blob)


def _checked(head: bytes, blob: Blob) -> Any:
    if len(head) < HEADER.itemsize:
        raise Damaged(blob.name, "it ends within a header")
    header = np.frombuffer(head, HEADER)[0]
    size = int(header["shape"].astype(int).prod()) * int(header["item_size"])
    is_known = (header["type"], header["item_size"]) in _TYPES and header["shape"].min() > 0
    if not is_known or [header["length"], *header["lengths"]] != [512, 512, size]:
        raise Damaged(blob.name, "its header contradicts its length")
    require_shape(header["shape"].tolist(), blob.name)
    return header


def _require_end(stream: IO[bytes], header: Any, blob: Blob) -> None:
    if stream.read(4) != int(header["lengths"][1]).to_bytes(4):
        raise Damaged(blob.name, "a field is incomplete")


def _record(header: Any, blob: Blob, offset: int) -> Record | None:
    # The scale comes from the units: composites leave the header's own at 0.
    found = re.fullmatch(r"(mm(?:/hr?)?)(?:\*([1-9]\d*))?", header["units"].split(b"\0")[0].decode("latin-1").strip())
    minutes = int(header["period_minutes"])
    period = int(header["period_seconds"]) if minutes == -UNSET else 60 * max(minutes, 0)
    is_total = found is not None and units.rain_kind(found[1]) == "depth"
    if not found or is_total != (period > 0) or not _is_plain_rain(header):  # A rate with a period is an extreme.
        return None
    if header["grid"] not in (0, 1) or header["origin"] not in (0, 1):
        raise InputError(f"{blob.name} is on a grid that is not read here. Use a National Grid or latitude product.")
    end = seconds(*header["time"][:5].tolist(), max(int(header["time"][5]), 0))
    grid = _grid(int(header["grid"]), int(header["origin"]), *header["shape"].tolist(), *header["axes"].tolist())
    load = functools.partial(_load, blob, offset, header, int(found[2] or 1))
    return Record(RAIN, found[1], end - period, end, grid, blob.name, load, scan_minutes=SCAN_MINUTES)


def _is_plain_rain(header: Any) -> bool:
    is_extreme = header["averaging"] > 0 and header["averaging"] & EXTREMES
    is_statistic = is_extreme or header["member"] == SPREAD or header["threshold_type"] > 0
    return header["field_code"] in RAIN_CODES and not is_statistic


@functools.lru_cache(8)
def _grid(grid: int, origin: int, rows: int, columns: int, y: float, dy: float, x: float, dx: float) -> Rectilinear:
    down = y + np.arange(rows) * (dy if origin else -dy)
    return Rectilinear(GEOGRAPHIC if grid else BRITISH_NATIONAL_GRID, down, x + np.arange(columns) * dx, (dy, dx))


def _load(blob: Blob, offset: int, header: Any, divisor: int, window: Window) -> np.ndarray:
    with blob.reading(), blob.open() as stream:
        stream.seek(offset + HEADER.itemsize)
        data = stream.read(int(header["lengths"][1]))
        _require_end(stream, header, blob)
        stream.read(1)  # A gzip's checksum is tested at its end.
    raw = np.frombuffer(data, _TYPES[header["type"], header["item_size"]]).reshape(header["shape"])[window]
    values = raw.astype(np.float32)
    values[values == header["missing_integer" if header["type"] else "missing_float"]] = np.nan
    values /= divisor
    return values
