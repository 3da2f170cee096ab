"""GRIB, through ecCodes: ERA5, ERA5-Land, the IFS, Stage IV and MRMS. What a step means depends on the product."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from downscaling.errors import InputError
from downscaling.geometry.meshes import GEOGRAPHIC, Curvilinear, Mesh, Rectilinear, Reduced, rotated_pole
from downscaling.geometry.regridding import Window
from downscaling.readers import ecmwf, grib_decoder
from downscaling.readers.archives import Blob, on_disk
from downscaling.readers.grib_decoder import Stretch, call
from downscaling.readers.limits import require_at_most, require_shape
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
MOST_GAUSSIAN_ROWS = 16_000  # Their latitudes take the square of that to compute. The IFS has 2,560.
# The keys that each step asks for.
_NAMING = (
    "centre:i discipline:i parameterCategory parameterNumber indicatorOfParameter table2Version cfVarName "
    "typeOfLevel level"
)
_MEANING = (
    "dataDate dataTime validityDate validityTime stepType startStep:i endStep:i units number expver uvRelativeToGrid "
    "marsClass marsStream marsType dataType gridType md5GridSection"
)
_PLACING = (
    "numberOfDataPoints Ni Nj N jPointsAreConsecutive alternativeRowScanning iScansNegatively "
    "latitudeOfFirstGridPointInDegrees latitudeOfLastGridPointInDegrees latitudeOfSouthernPoleInDegrees "
    "longitudeOfFirstGridPointInDegrees longitudeOfLastGridPointInDegrees longitudeOfSouthernPoleInDegrees"
)
_NCEP = 7

Keys = dict[str, Any]  # None for a key that a message lacks.
_meshes: dict[str, Mesh] = {}


def scan(blob: Blob, query: Query) -> Iterator[Record]:
    optional("eccodes", "grib", f"Reading {blob.name}")
    local = on_disk(blob)
    for message in _messages(Path(local.name), blob):
        keys = call(grib_decoder.keys, message, _NAMING)
        if keys["cfVarName"] == "unknown":  # Only then, since names are slow to look up.
            keys["cfVarName"] = call(grib_decoder.keys, message, "shortName")["shortName"]
        if (name := _name(keys)) and query.wants(name):
            keys |= call(grib_decoder.keys, message, _MEANING)
            if (digest := keys["md5GridSection"]) not in _meshes:
                _meshes[digest] = _mesh(message, keys | call(grib_decoder.keys, message, _PLACING), blob)
            mesh = _meshes[digest]
            load = functools.partial(_load, blob, message, mesh.shape, _is_mrms(keys))
            record = Record(name, mesh=mesh, source=blob.name, load=load, **_meaning(keys, name, blob))
            if record.kind != "running" or record.end != record.start:
                yield record


def _messages(path: Path, blob: Blob) -> list[Stretch]:
    places = call(grib_decoder.messages, Stretch(str(path), 0, path.stat().st_size), blob.allowance.most_parts + 1)
    blob.spend("messages", parts=len(places))
    with path.open("rb") as file:
        file.seek(sum(places[-1]) if places else 0)
        if b"GRIB" in file.read(4096):
            raise Damaged(blob.name, "its last message is incomplete")
    return [Stretch(str(path), *place) for place in places]


def _is_mrms(keys: Keys) -> bool:
    return keys["centre"] == 161 and keys["discipline"] == 209


def _is_ncep_rain(keys: Keys) -> bool:
    """In GRIB1, where ecCodes knows it from some sub-centres only."""
    return keys["centre"] == _NCEP and keys["indicatorOfParameter"] == 61 and keys["table2Version"] <= 3


def _name(keys: Keys) -> str | None:
    if _is_mrms(keys):
        return RAIN if keys["parameterCategory"] == 6 and keys["parameterNumber"] in MRMS_HOURS else None
    if _is_ncep_rain(keys):
        return RAIN
    name, levels = keys["cfVarName"], keys["typeOfLevel"]
    if name == "unknown":
        return None
    name, level = str(ecmwf.NAMES.get(name, name)), str(keys["level"])
    return {"isobaricInhPa": at_pressure(name, level), "hybrid": f"{name}_level{level}"}.get(levels, name)


def _meaning(keys: Keys, name: str, blob: Blob) -> dict[str, Any]:
    """The units, times and member of a message."""
    issued, end = (
        seconds(date // 10000, date // 100 % 100, date % 100, time // 100, time % 100)
        for date, time in ((keys[f"{kind}Date"], keys[f"{kind}Time"]) for kind in ("data", "validity"))
    )
    if _is_mrms(keys):
        hours = MRMS_HOURS[keys["parameterNumber"]]
        rain = {"units": "mm", "kind": "total"} if hours else {"units": "mm/h", "scan_minutes": MRMS_SCAN_MINUTES}
        return rain | {"start": end - round(hours * HOUR), "end": end}
    step, origin, stream = keys["stepType"], keys["marsClass"], keys["marsStream"]
    is_total = step == "accum" or ecmwf.is_accumulated(name, keys["units"])  # GRIB1 calls the IFS's totals instant.
    first, last = keys["startStep"], keys["endStep"]
    found = {
        "units": "mm" if _is_ncep_rain(keys) else keys["units"],
        "start": issued + (end - issued) * first // last if last and step in ("accum", "avg") else end,
        "end": end,
        "kind": "total" if is_total else "mean",
        "member": str(keys["number"] or 0),
        "is_preliminary": keys["expver"] == "0005",
        "is_along_grid": keys["uvRelativeToGrid"] == 1,
    }
    if stream in ("mnth", "edmm"):
        return found | {"doubt": f"{blob.name} {ecmwf.DAILY_CYCLE}"}
    if stream in ("moda", "edmo"):
        start, end = month_of(end)
        return found | {"start": start, "end": end} | (ecmwf.per_day(keys["units"]) if is_total else {})
    if origin == "l5":  # Its steps read 1-2, 2-3, yet its totals are since 00 UTC.
        return found | ({"start": (end - 1) // DAY * DAY, "kind": "running"} if is_total else {})
    is_stage4 = keys["centre"] == _NCEP and keys["gridType"] == "polar_stereographic"
    if origin == "ea" or is_stage4:
        return found  # Analyses, though their totals are coded as forecasts.
    if is_total and (step != "accum" or not first):
        found |= {"start": issued, "kind": "running"}
    is_analysis = keys["marsType"] in ("an", "4v") or keys["dataType"] == "an"
    return found | {"issued": None if is_analysis else issued}


def _mesh(message: Stretch, keys: Keys, blob: Blob) -> Mesh:
    kind, shape, cells = keys["gridType"], (keys["Nj"], keys["Ni"]), keys["numberOfDataPoints"]
    array = functools.partial(call, grib_decoder.array, message)
    require_at_most(2 * (keys["N"] or 0), MOST_GAUSSIAN_ROWS, "Gaussian latitudes", blob.name)
    if kind == "reduced_gg" and (counts := array("pl")).sum() == cells and len(counts) == 2 * keys["N"]:
        require_shape((1, cells), blob.name)
        if counts.min() < 1:
            raise Damaged(blob.name, "a row of its grid is empty")
        return Reduced(call(grib_decoder.gaussian_latitudes, message), counts.astype(int))
    if kind.startswith("reduced") or None in shape or keys["jPointsAreConsecutive"] or keys["alternativeRowScanning"]:
        raise InputError(
            f"{blob.name} is spectral, a part of a reduced grid, or otherwise not in rows ({kind}). Ask its "
            "provider for a regular grid."
        )
    if shape[0] * shape[1] != cells:
        raise Damaged(blob.name, f"its grid of {shape[0]}x{shape[1]} has {cells} cells")
    require_shape(shape, blob.name)
    if kind == "polar_stereographic" and shape == HRAP.shape and keys["centre"] == _NCEP:
        return HRAP
    if kind in ("regular_ll", "rotated_ll", "regular_gg"):
        return _regular(keys, array("distinctLatitudes") if kind == "regular_gg" else None)
    return Curvilinear(array("latitudes").reshape(shape), array("longitudes").reshape(shape))


def _regular(keys: Keys, uneven_latitudes: np.ndarray | None) -> Rectilinear:
    (first_y, last_y), (first_x, last_x) = (
        [keys[f"{axis}Of{end}GridPointInDegrees"] for end in ("First", "Last")] for axis in ("latitude", "longitude")
    )
    y = np.linspace(first_y, last_y, keys["Nj"])
    if uneven_latitudes is not None:
        y = np.sort(uneven_latitudes)[:: 1 if first_y < last_y else -1]
    direction = -1 if keys["iScansNegatively"] else 1
    x = first_x + direction * np.linspace(0, (direction * (last_x - first_x)) % 360 or 360, keys["Ni"])
    if keys["gridType"] != "rotated_ll":
        return Rectilinear(GEOGRAPHIC, y, x)
    south_pole = keys["latitudeOfSouthernPoleInDegrees"], keys["longitudeOfSouthernPoleInDegrees"]
    return Rectilinear(rotated_pole(-south_pole[0], south_pole[1] + 180), y, x)


def _load(blob: Blob, message: Stretch, shape: tuple[int, int], is_mrms: bool, window: Window) -> np.ndarray:
    with blob.reading():
        local = on_disk(blob)  # A packed file's copy may have been made again since.
        ends = [part.indices(side) for part, side in zip(window, shape, strict=True)]
        values = call(grib_decoder.values, message._replace(path=local.name), shape, ends)
    if is_mrms:
        values[values < 0] = np.nan
    return values
