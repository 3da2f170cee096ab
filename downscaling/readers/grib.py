"""GRIB, through ecCodes: ERA5, ERA5-Land, the IFS, Stage IV and MRMS. What a step means depends on the product."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from downscaling.errors import InputError
from downscaling.geometry.meshes import GEOGRAPHIC, Curvilinear, Mesh, Rectilinear, Reduced, rotated_pole
from downscaling.geometry.regridding import Window
from downscaling.readers import ecmwf
from downscaling.readers.archives import Blob, on_disk
from downscaling.readers.records import (
    DAY,
    HOUR,
    RAIN,
    Damaged,
    Query,
    Record,
    at_pressure,
    month_of,
    optional,
    seconds,
)

# Stage IV's own. GRIB1 rounds its step and names another radius, which moves cells by up to 4 km.
HRAP = Rectilinear(
    "+proj=stere +lat_0=90 +lat_ts=60 +lon_0=-105 +R=6371200",
    -7_617_605 + 4762.5 * np.arange(881),
    -1_902_531 + 4762.5 * np.arange(1121),
)
# By parameter number, the hours of MRMS's totals; 0 is its rate. ecCodes takes them all for snapshots.
MRMS_HOURS = {1: 0, 45: 0.25} | {
    first + n: h for first in (2, 9, 30, 37) for n, h in enumerate((1, 3, 6, 12, 24, 48, 72))
}
MRMS_SCAN_MINUTES = 2
MOST_CELLS = 2 * 10**8
_GAP = 1e36  # The default is 9999, which a real field can hold.

Keys = Callable[[str], Any]  # None for a key that a message lacks.
_meshes: dict[str, Mesh] = {}


def scan(blob: Blob, query: Query) -> list[Record]:
    eccodes, records, end = optional("eccodes", "grib", f"Reading {blob.name}"), [], 0
    local = on_disk(blob)
    with blob.reading(eccodes.GribInternalError, ValueError):
        for offset, size in eccodes.codes_extract_offsets_sizes(local.name, eccodes.CODES_PRODUCT_GRIB):
            with _message(blob, offset, size) as handle:
                keys, end = functools.partial(_key, eccodes, handle), offset + size
                if (name := _name(keys)) and query.wants(name):
                    load = functools.partial(_load, blob, offset, size)
                    mesh = _mesh(eccodes, handle, blob)
                    records.append(Record(name, mesh=mesh, source=blob.name, load=load, **_meaning(keys, name, blob)))
        with Path(local.name).open("rb") as file:
            file.seek(end)
            if b"GRIB" in file.read(4096):
                raise Damaged(blob.name, "its last message is incomplete")
    return [record for record in records if record.kind != "running" or record.end > record.start]


@contextlib.contextmanager
def _message(blob: Blob, offset: int, size: int) -> Iterator[Any]:
    import eccodes

    with blob.reading(eccodes.GribInternalError), Path(on_disk(blob).name).open("rb") as file:
        file.seek(offset)
        handle = eccodes.codes_new_from_message(file.read(size))
        try:
            yield handle
        finally:
            eccodes.codes_release(handle)


def _key(eccodes: Any, handle: Any, key: str) -> Any:
    name, _, kind = key.partition(":")
    return eccodes.codes_get(handle, name, int if kind else None) if eccodes.codes_is_defined(handle, name) else None


def _is_mrms(keys: Keys) -> bool:
    return keys("centre:i") == 161 and keys("discipline:i") == 209


def _is_ncep_rain(keys: Keys) -> bool:
    """In GRIB1, where ecCodes knows it from some sub-centres only."""
    return keys("centre") == "kwbc" and keys("indicatorOfParameter") == 61 and keys("table2Version") <= 3


def _name(keys: Keys) -> str | None:
    if _is_mrms(keys):
        return RAIN if keys("parameterCategory") == 6 and keys("parameterNumber") in MRMS_HOURS else None
    if _is_ncep_rain(keys):
        return RAIN
    name, levels = keys("cfVarName"), keys("typeOfLevel")
    name = keys("shortName") if name == "unknown" else name
    if name == "unknown":
        return None
    name, level = str(ecmwf.NAMES.get(name, name)), str(keys("level"))
    return {"isobaricInhPa": at_pressure(name, level), "hybrid": f"{name}_level{level}"}.get(levels, name)


def _meaning(keys: Keys, name: str, blob: Blob) -> dict[str, Any]:
    """The units, times and member of a message."""
    issued, end = (
        seconds(date // 10000, date // 100 % 100, date % 100, time // 100, time % 100)
        for date, time in ((keys(f"{kind}Date"), keys(f"{kind}Time")) for kind in ("data", "validity"))
    )
    if _is_mrms(keys):
        hours = MRMS_HOURS[keys("parameterNumber")]
        rain = {"units": "mm", "kind": "total"} if hours else {"units": "mm/h", "scan_minutes": MRMS_SCAN_MINUTES}
        return rain | {"start": end - round(hours * HOUR), "end": end}
    step, origin, stream = keys("stepType"), keys("marsClass"), keys("marsStream")
    is_total = step == "accum" or ecmwf.is_accumulated(name, keys("units"))  # GRIB1 calls the IFS's totals instant.
    first, last = keys("startStep:i"), keys("endStep:i")
    found = {
        "units": "mm" if _is_ncep_rain(keys) else keys("units"),
        "start": issued + (end - issued) * first // last if last and step in ("accum", "avg") else end,
        "end": end,
        "kind": "total" if is_total else "mean",
        "member": str(keys("number") or 0),
        "is_preliminary": keys("expver") == "0005",
        "is_along_grid": keys("uvRelativeToGrid") == 1,
    }
    if stream in ("mnth", "edmm"):
        return found | {"doubt": f"{blob.name} {ecmwf.DAILY_CYCLE}"}
    if stream in ("moda", "edmo"):
        start, end = month_of(end)
        return found | {"start": start, "end": end} | (ecmwf.per_day(keys("units")) if is_total else {})
    if origin == "l5":  # Its steps read 1-2, 2-3, yet its totals are since 00 UTC.
        return found | ({"start": (end - 1) // DAY * DAY, "kind": "running"} if is_total else {})
    is_stage4 = keys("centre") == "kwbc" and keys("gridType") == "polar_stereographic"
    if origin == "ea" or is_stage4:
        return found  # Analyses, though their totals are coded as forecasts.
    if is_total and (step != "accum" or not first):
        found |= {"start": issued, "kind": "running"}
    is_analysis = keys("marsType") in ("an", "4v") or keys("dataType") == "an"
    return found | {"issued": None if is_analysis else issued}


def _mesh(eccodes: Any, handle: Any, blob: Blob) -> Mesh:
    keys = functools.partial(_key, eccodes, handle)
    if (digest := keys("md5GridSection")) in _meshes:
        return _meshes[digest]
    kind, shape = keys("gridType"), (keys("Nj"), keys("Ni"))
    if keys("numberOfDataPoints") > MOST_CELLS:
        raise InputError(f"{blob.name} has fields of over {MOST_CELLS:,} cells, which is the limit. Cut out an area.")
    if kind == "reduced_gg" and (counts := eccodes.codes_get_array(handle, "pl")).sum() == keys("numberOfDataPoints"):
        mesh: Mesh = Reduced(np.array(list(eccodes.codes_get_gaussian_latitudes(keys("N")))), counts.astype(int))
    elif kind == "reduced_gg" or None in shape or keys("jPointsAreConsecutive") or keys("alternativeRowScanning"):
        raise InputError(
            f"{blob.name} is spectral, a part of a reduced grid, or otherwise not in rows ({kind}). Ask its "
            "provider for a regular grid."
        )
    elif kind == "polar_stereographic" and shape == HRAP.shape and keys("centre") == "kwbc":
        mesh = HRAP
    elif kind in ("regular_ll", "rotated_ll", "regular_gg"):
        mesh = _regular(keys, eccodes.codes_get_array(handle, "distinctLatitudes") if kind == "regular_gg" else None)
    else:
        lat, lon = (eccodes.codes_get_array(handle, key).reshape(shape) for key in ("latitudes", "longitudes"))
        mesh = Curvilinear(lat, lon)
    return _meshes.setdefault(digest, mesh)


def _regular(keys: Keys, uneven_latitudes: np.ndarray | None) -> Rectilinear:
    (first_y, last_y), (first_x, last_x) = (
        [keys(f"{axis}Of{end}GridPointInDegrees") for end in ("First", "Last")] for axis in ("latitude", "longitude")
    )
    y = np.linspace(first_y, last_y, keys("Nj"))
    if uneven_latitudes is not None:
        y = np.sort(uneven_latitudes)[:: 1 if first_y < last_y else -1]
    direction = -1 if keys("iScansNegatively") else 1
    x = first_x + direction * np.linspace(0, (direction * (last_x - first_x)) % 360 or 360, keys("Ni"))
    if keys("gridType") != "rotated_ll":
        return Rectilinear(GEOGRAPHIC, y, x)
    south_pole = keys("latitudeOfSouthernPoleInDegrees"), keys("longitudeOfSouthernPoleInDegrees")
    return Rectilinear(rotated_pole(-south_pole[0], south_pole[1] + 180), y, x)


def _load(blob: Blob, offset: int, size: int, window: Window) -> np.ndarray:
    import eccodes

    with _message(blob, offset, size) as handle:
        keys = functools.partial(_key, eccodes, handle)
        eccodes.codes_set(handle, "missingValue", _GAP)
        values = eccodes.codes_get_values(handle).reshape(_mesh(eccodes, handle, blob).shape)[window]
        return np.where(values < 0 if _is_mrms(keys) else values == _GAP, np.nan, values)
