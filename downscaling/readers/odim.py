"""Radar composites in EUMETNET's ODIM HDF5, as OPERA and many national services write them."""

import functools
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from downscaling.cf.calendars import seconds
from downscaling.cf.quantities import RAIN
from downscaling.errors import InputError
from downscaling.geometry.meshes import GEOGRAPHIC, Rectilinear, transform
from downscaling.readers import hdf5
from downscaling.readers.archives import Blob, on_disk
from downscaling.readers.records import Query, Record

SCAN_MINUTES = 15  # OPERA's. Scans that are closer together show that a product has more.
CORNER_CELLS = 5
QUANTITIES = {"RATE": "mm/h", "ACRR": "mm"}


def is_own(blob: Blob) -> bool:
    with h5py.File(on_disk(blob).name) as file:
        return "what" in file and "dataset1" in file


def scan(blob: Blob, query: Query) -> Iterator[Record]:
    with h5py.File(on_disk(blob).name) as file:
        groups = (file[outer][inner] for outer in file if outer.startswith("dataset") for inner in file[outer])
        fields = {
            group["data"]: _attributes(group, "what")
            for group in groups
            if isinstance(group, h5py.Group) and "data" in group and "quality" not in group.name
        }
        if not (rain := {data: what for data, what in fields.items() if what.get("quantity") in QUANTITIES}):
            found = sorted({str(what.get("quantity")) for what in fields.values()})
            raise InputError(f"{blob.name} holds no rain, only {', '.join(found)}. Use a product with RATE or ACRR.")
        for data, what in rain.items():
            hdf5.require_own_map(data, file, blob.name)
            yield _record(blob, data, what)


def _record(blob: Blob, data: Any, what: dict[str, Any]) -> Record:
    if "projdef" not in (where := _attributes(data.parent, "where")):
        raise InputError(f"{blob.name} holds one radar's polar scans. Use a composite.")
    gain, offset = float(what.get("gain", 1)), float(what.get("offset", 0))
    if not gain or not np.isfinite(gain + offset):
        raise ValueError(f"it has a gain of {gain} and an offset of {offset}")
    mesh = _mesh(
        *data.shape, where["projdef"], *(float(where[key]) for key in ("UL_lon", "UL_lat", "yscale", "xscale"))
    )
    if "LR_lon" in where and not _ends_at(mesh, float(where["LR_lon"]), float(where["LR_lat"])):
        raise InputError(
            f"The corners of {blob.name} do not fit its xscale and yscale, so its place is not known. Correct them: "
            "UL is the north-western corner, and the scales are in metres."
        )
    # A rate's start and end are only the window of its scans.
    start, end = (_time(what, key if what["quantity"] == "ACRR" else "") for key in ("start", "end"))
    undetect, nodata = (float(what.get(key, np.nan)) for key in ("undetect", "nodata"))
    load = functools.partial(hdf5.load, blob, data.name, gain, offset, (nodata,), undetect)
    return Record(RAIN, QUANTITIES[what["quantity"]], start, end, mesh, blob.name, load, scan_minutes=SCAN_MINUTES)


def _attributes(group: Any, kind: str) -> dict[str, Any]:
    """Those of inner groups override those of outer ones."""
    found = {} if group.name == "/" else _attributes(group.parent, kind)
    return found | (hdf5.attributes(group[kind]) if kind in group else {})


def _time(what: dict[str, Any], prefix: str) -> int:
    date, time = what[f"{prefix}date"], what[f"{prefix}time"]
    return seconds(*map(int, (date[:4], date[4:6], date[6:], time[:2], time[2:4], time[4:] or 0)))


def _ends_at(mesh: Rectilinear, lon: float, lat: float) -> bool:
    """Returns whether the lower right corner is where the file says. Writers differ about it by a cell or two."""
    corner = transform(np.array(lon), np.array(lat), GEOGRAPHIC, mesh.crs)
    slack = CORNER_CELLS * np.ptp(mesh.x) / max(len(mesh.x) - 1, 1)
    return len(mesh.x) < 2 or bool(np.hypot(corner[0] - mesh.x[-1], corner[1] - mesh.y[-1]) <= slack)


@functools.lru_cache(8)
def _mesh(rows: int, columns: int, crs: str, lon: float, lat: float, dy: float, dx: float) -> Rectilinear:
    crs = hdf5.plain_projection(crs)
    left, top = transform(np.array(lon), np.array(lat), GEOGRAPHIC, crs)  # The outer corner.
    return Rectilinear(crs, top - dy * (np.arange(rows) + 0.5), left + dx * (np.arange(columns) + 0.5), (dy, dx))
