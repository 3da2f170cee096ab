"""Radar composites in EUMETNET's ODIM HDF5, as OPERA and many national services write them."""

import functools
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
import pyproj

from downscaling.errors import InputError
from downscaling.geometry.meshes import GEOGRAPHIC, Rectilinear, transform
from downscaling.geometry.regridding import Window
from downscaling.readers.archives import Blob, on_disk
from downscaling.readers.records import RAIN, Query, Record, seconds

SCAN_MINUTES = 15  # OPERA's.
QUANTITIES = {"RATE": "mm/h", "ACRR": "mm"}


def is_odim(blob: Blob) -> bool:
    with blob.reading(), h5py.File(on_disk(blob).name) as file:
        return "what" in file and "dataset1" in file


def scan(blob: Blob, query: Query) -> Iterator[Record]:
    with blob.reading(KeyError, ValueError, pyproj.exceptions.ProjError), h5py.File(on_disk(blob).name) as file:
        groups = (file[outer][inner] for outer in file if outer.startswith("dataset") for inner in file[outer])
        fields = {
            group["data"].name: _attributes(group, "what")
            for group in groups
            if "data" in group and "quality" not in group.name
        }
        if not (rain := {name: what for name, what in fields.items() if what.get("quantity") in QUANTITIES}):
            found = sorted({str(what.get("quantity")) for what in fields.values()})
            raise InputError(f"{blob.name} holds no rain, only {', '.join(found)}. Use a product with RATE or ACRR.")
        for name, what in rain.items():
            where = _attributes(file[name].parent, "where")
            if "projdef" not in where:
                raise InputError(f"{blob.name} holds one radar's polar scans. Use a composite.")
            mesh = _mesh(
                *file[name].shape, *(where[key] for key in ("projdef", "UL_lon", "UL_lat", "yscale", "xscale"))
            )
            is_total = what["quantity"] == "ACRR"
            # A rate's start and end are only the window of its scans.
            start, end = (_time(what, key if is_total else "") for key in ("start", "end"))
            load = functools.partial(_load, blob, name, what)
            yield Record(
                RAIN, QUANTITIES[what["quantity"]], start, end, mesh, blob.name, load, scan_minutes=SCAN_MINUTES
            )


def _attributes(group: Any, kind: str) -> dict[str, Any]:
    """Those of inner groups override those of outer ones."""
    found = {} if group.name == "/" else _attributes(group.parent, kind)
    own = {key: np.ravel(value)[0] for key, value in (group[kind].attrs.items() if kind in group else [])}
    return found | {key: value.decode() if isinstance(value, bytes) else value for key, value in own.items()}


def _time(what: dict[str, Any], prefix: str) -> int:
    date, time = what[f"{prefix}date"], what[f"{prefix}time"]
    return seconds(*map(int, (date[:4], date[4:6], date[6:], time[:2], time[2:4], time[4:] or 0)))


@functools.lru_cache(8)
def _mesh(rows: int, columns: int, crs: str, lon: float, lat: float, dy: float, dx: float) -> Rectilinear:
    # Only plain parameters are passed on: others could make PROJ open files.
    crs = " ".join(
        part for part in crs.split() if not part.lstrip("+").startswith(("init", "nadgrids", "geoidgrids", "units"))
    )
    left, top = transform(np.array(lon), np.array(lat), GEOGRAPHIC, crs)  # The outer corner.
    return Rectilinear(crs, top - dy * (np.arange(rows) + 0.5), left + dx * (np.arange(columns) + 0.5), (dy, dx))


def _load(blob: Blob, name: str, what: dict[str, Any], window: Window) -> np.ndarray:
    with blob.reading(), h5py.File(on_disk(blob).name) as file:
        raw = file[name][window]
    values = np.where(raw == what.get("undetect"), 0, raw * float(what.get("gain", 1)) + float(what.get("offset", 0)))
    return np.where(raw == what.get("nodata"), np.nan, values).astype(np.float32)
