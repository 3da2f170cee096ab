"""Reads GRIB through ecCodes: which fields a file has, their grids, and what their steps mean in each product."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from downscaling.cf import providers
from downscaling.cf.declaration import Declaration
from downscaling.cf.times import DAY, HOUR, month_of, seconds
from downscaling.cf.units import RAIN
from downscaling.errors import InputError
from downscaling.geometry.grids import GEOGRAPHIC, Curvilinear, Grid, Rectilinear, Reduced, rotated_pole
from downscaling.geometry.regridding import Window
from downscaling.limits import MOST_GAUSSIAN_ROWS, require_at_most, require_shape
from downscaling.readers import grib_decoder
from downscaling.readers.archives import Blob, on_disk
from downscaling.readers.grib_decoder import ByteRange, call
from downscaling.readers.records import Damaged, Query, Record, at_pressure, import_optional

# This is Stage IV's grid. GRIB1 rounds its step and names another radius, which moves cells by up to 4 km.
HRAP = Rectilinear(
    "+proj=stere +lat_0=90 +lat_ts=60 +lon_0=-105 +R=6371200",
    -7_617_605 + 4762.5 * np.arange(881),
    -1_902_531 + 4762.5 * np.arange(1121),
)
_GRID_KEYS = (
    "numberOfDataPoints Ni Nj N angleOfRotationInDegrees jPointsAreConsecutive alternativeRowScanning iScansNegatively "
    "latitudeOfFirstGridPointInDegrees latitudeOfLastGridPointInDegrees latitudeOfSouthernPoleInDegrees "
    "longitudeOfFirstGridPointInDegrees longitudeOfLastGridPointInDegrees longitudeOfSouthernPoleInDegrees"
)

Keys = dict[str, Any]  # A key that a message lacks is None.
_grids: dict[str, Grid] = {}

# These are the hours of MRMS's totals by parameter number, with 0 for its rate. ecCodes takes them all for snapshots.
MRMS_HOURS = {1: 0, 45: 0.25} | {
    first + n: h for first in (2, 9, 30, 37) for n, h in enumerate((1, 3, 6, 12, 24, 48, 72))
}
MRMS_SCAN_MINUTES = 2
NCEP, ECMWF, STAGE4_PROCESS = 7, 98, 182
# GRIB2's plain product templates hold one forecast, member or analysis. Derived ones hold a statistic of members.
PLAIN_TEMPLATES, DERIVED_TEMPLATES = (0, 1, 8, 11, 60, 61, 70, 71, 72, 73), (2, 3, 4, 12, 13, 14)
STATISTICS = {5: "probability", 9: "probability", 6: "centile", 10: "centile", 7: "error", 15: "spatial_statistic"}
MEANS_OF_MEMBERS = (0, 1, 6)
RATES = ("prate", "tprate", "avg_tprate", "mtpr")  # They are the rain of files that have no totals.
NAMES = providers.NAMES | {"acpcp": "cp"} | dict.fromkeys(RATES, RAIN)
_NAME_KEYS = (
    "edition centre:i discipline:i parameterCategory parameterNumber indicatorOfParameter table2Version cfVarName "
    "typeOfLevel level productDefinitionTemplateNumber:i derivedForecast:i marsType stepType"
)
_MEANING_KEYS = (
    "dataDate dataTime validityDate validityTime startStep:i endStep:i units number expver uvRelativeToGrid "
    "marsClass marsStream dataType generatingProcessIdentifier:i gridType md5GridSection "
    "lengthOfTimeRange indicatorOfUnitForTimeRange:i"
)


def _find_grid(message: ByteRange, keys: Keys, blob: Blob) -> Grid:
    """Returns the grid of a message whose `keys` include its centre, its gridType and md5GridSection."""
    if (md5 := keys["md5GridSection"]) not in _grids:
        _grids[md5] = _grid(message, keys | call(grib_decoder.keys, message, _GRID_KEYS), blob)
    return _grids[md5]


def _grid(message: ByteRange, keys: Keys, blob: Blob) -> Grid:
    kind, shape, cells = keys["gridType"], (keys["Nj"], keys["Ni"]), keys["numberOfDataPoints"]
    array = functools.partial(call, grib_decoder.array, message)
    require_at_most(2 * (keys["N"] or 0), MOST_GAUSSIAN_ROWS, "Gaussian latitudes", blob.name)
    if kind == "reduced_gg" and (counts := array("pl")).sum() == cells and len(counts) == 2 * keys["N"]:
        require_shape((1, cells), blob.name)
        if counts.min() < 1:
            raise Damaged(blob.name, "a row of its grid is empty")
        return Reduced(call(grib_decoder.gaussian_latitudes, message), counts.astype(int))
    if keys["angleOfRotationInDegrees"]:  # Libraries disagree on its direction, and no product in use has one.
        raise InputError(f"{blob.name} is on a grid that is turned about its rotated pole. Regrid it first.")
    if kind.startswith("reduced") or None in shape or keys["jPointsAreConsecutive"] or keys["alternativeRowScanning"]:
        raise InputError(
            f"{blob.name} is spectral, icosahedral, a part of a reduced grid, or otherwise not in rows ({kind}). Ask "
            "its provider for a regular grid, or regrid it with CDO."
        )
    if shape[0] * shape[1] != cells:
        raise Damaged(blob.name, f"its grid of {shape[0]}x{shape[1]} has {cells} cells")
    require_shape(shape, blob.name)
    if kind == "polar_stereographic" and shape == HRAP.shape and keys["centre"] == NCEP:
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


def scan(blob: Blob, query: Query) -> Iterator[Record]:
    import_optional("eccodes", "grib", f"Reading {blob.name}")
    local = on_disk(blob)
    for message, keys in _fields(Path(local.name), blob):
        if keys["cfVarName"] == "unknown":  # Short names are slow to look up, so this is the only use of them.
            keys["cfVarName"] = call(grib_decoder.keys, message, "shortName")["shortName"]
        if not (names := [name for name in _names(keys, query) if query.wants(name)]):
            continue
        keys |= call(grib_decoder.keys, message, _MEANING_KEYS)
        grid = _find_grid(message, keys, blob)
        load = functools.partial(_load, blob, message, grid.shape, _is_mrms(keys))
        for name in names:
            record = Record(name, grid=grid, source=blob.name, load=load, **_meaning(keys, name, grid, blob, query))
            is_from_start = record.kind == "running" or (record.rank and record.issued == record.end)
            if record.end != record.start or not is_from_start:  # At step 0 nothing has fallen yet.
                yield record


def _fields(path: Path, blob: Blob) -> Iterator[tuple[ByteRange, Keys]]:
    """Yields each field of each message, with the keys that name it."""
    most = blob.budget.most_parts + 1
    places = call(grib_decoder.messages, ByteRange(str(path), 0, path.stat().st_size), most)
    blob.spend("messages", parts=(total := len(places)))
    with path.open("rb") as file:
        file.seek(sum(places[-1]) if places else 0)
        if b"GRIB" in file.read(4096):
            raise Damaged(blob.name, "its last message is incomplete")
    for message in (ByteRange(str(path), *place) for place in places):
        keys = call(grib_decoder.keys, message, _NAME_KEYS)
        if keys["edition"] == 1 or (count := call(grib_decoder.count_fields, message, most)) == 1:
            yield message, keys
            continue
        blob.spend("messages", parts=(total := total + count - 1))
        for field in (message._replace(field=number) for number in range(count)):
            yield field, call(grib_decoder.keys, field, _NAME_KEYS)


def _is_mrms(keys: Keys) -> bool:
    return keys["centre"] == 161 and keys["discipline"] == 209


def _is_unnamed_total(keys: Keys) -> bool:
    """Returns whether a message is a total of rain in mm, which ecCodes may not name so for every centre."""
    if keys["edition"] == 1:
        return keys["centre"] == NCEP and keys["indicatorOfParameter"] == 61 and keys["table2Version"] <= 3
    is_rain = (keys["discipline"], keys["parameterCategory"]) == (0, 1) and keys["parameterNumber"] in (7, 8, 52)
    return is_rain and keys["stepType"] == "accum" and keys["cfVarName"] != "tp"


def _names(keys: Keys, query: Query) -> list[str]:
    """Returns the names that a field goes by. A statistic has a suffix, so that it never passes for the field."""
    if _is_mrms(keys):
        return [RAIN] if keys["parameterCategory"] == 6 and keys["parameterNumber"] in MRMS_HOURS else []
    if (own := "tp" if _is_unnamed_total(keys) else keys["cfVarName"]) == "unknown":
        return []
    name, variable = str(NAMES.get(own, own)), query.declared.variable
    is_rain = name == RAIN or own == variable
    if statistic := _statistic(keys, is_rain):
        return [f"{name}_{statistic}"]
    if is_rain and variable not in ("", RAIN):
        return [RAIN] if own == variable else []
    level = str(keys["level"])
    name = {"isobaricInhPa": at_pressure(name, level), "hybrid": f"{name}_level{level}"}.get(keys["typeOfLevel"], name)
    return [name, own] if own in (*RATES, "acpcp") else [name]


def _statistic(keys: Keys, is_rain: bool) -> str:
    """Returns what a message gives of its field, such as a probability, or nothing if it gives the field itself."""
    template = keys["productDefinitionTemplateNumber"] if keys["edition"] == 2 else 0
    if template in DERIVED_TEMPLATES and keys["derivedForecast"] not in MEANS_OF_MEMBERS:
        return "spread" if keys["derivedForecast"] in (2, 3, 4) else "statistic"
    if template not in PLAIN_TEMPLATES + DERIVED_TEMPLATES and (is_rain or template in STATISTICS):
        return STATISTICS.get(template, "statistic")
    if keys["marsType"] in ("es", "ep", "efi", "sot", "taes"):
        return {"es": "spread", "ep": "probability"}.get(keys["marsType"], "statistic")
    step = str(keys["stepType"])
    return step if is_rain and step not in ("accum", "instant") and not step.startswith("avg") else ""


def _meaning(keys: Keys, name: str, grid: Grid, blob: Blob, query: Query) -> dict[str, Any]:
    """Returns the units, times and member of a message."""
    issued, end = (
        seconds(date // 10000, date // 100 % 100, date % 100, time // 100, time % 100)
        for date, time in ((keys[f"{kind}Date"], keys[f"{kind}Time"]) for kind in ("data", "validity"))
    )
    if _is_mrms(keys):
        hours = MRMS_HOURS[keys["parameterNumber"]]
        rain = {"units": "mm", "kind": "total"} if hours else {"units": "mm/h", "scan_minutes": MRMS_SCAN_MINUTES}
        return rain | {"start": end - round(hours * HOUR), "end": end}
    step, origin, stream = keys["stepType"], keys["marsClass"], keys["marsStream"]
    unit = (query.declared.units if name == RAIN else "") or ("mm" if _is_unnamed_total(keys) else keys["units"])
    is_rate = keys["cfVarName"] in RATES and not _is_unnamed_total(keys)
    # GRIB1 calls the IFS's totals instant.
    is_total = step == "accum" or (providers.is_accumulated(name, keys["units"]) and not is_rate)
    first, last = keys["startStep"], keys["endStep"]
    found = {
        "units": unit,
        "start": issued + (end - issued) * first // last if last and step in ("accum", "avg") else end,
        "end": end,
        "kind": "total" if is_total else "mean",
        "member": str(keys["number"] or 0),
        "is_preliminary": keys["expver"] == "0005",
        "is_along_grid": keys["uvRelativeToGrid"] == 1,
        "rank": (1 + (step == "instant")) * is_rate * (name == RAIN),
    }
    if last - first > 2**31 and keys["indicatorOfUnitForTimeRange"] == 1:  # Canada's analyses count hours backwards.
        return found | {"start": end - (2**32 - keys["lengthOfTimeRange"]) * HOUR}
    if stream in ("mnth", "edmm"):
        return found | {"doubt": f"{blob.name} {providers.DAILY_CYCLE}"}
    if stream in ("moda", "edmo"):
        start, end = month_of(end)
        found |= {"kind": "mean", "units": providers.per_day(unit)} if is_total else {}
        return found | {"start": start, "end": end}
    if origin == "l5":  # Its steps read 1-2, 2-3, yet its totals are since 00 UTC.
        return found | ({"start": (end - 1) // DAY * DAY, "kind": "running"} if is_total else {})
    is_stage4 = keys["generatingProcessIdentifier"] == STAGE4_PROCESS or (grid is HRAP and not first)
    if origin == "ea" or (is_stage4 and keys["centre"] == NCEP):
        return found  # These are analyses, though their totals are coded as forecasts.
    if is_total and step != "accum" and name == RAIN and keys["centre"] != ECMWF:
        return found | _of_no_period(query.declared, issued, end, blob)
    if keys["marsType"] in ("an", "4v") or keys["dataType"] == "an":
        return found | ({"start": issued, "kind": "running"} if is_total and found["start"] == end else {})
    if is_total and (step != "accum" or not first or query.declared.product == "running-total"):
        found |= {"start": issued, "kind": "running", "is_stated": step == "accum" and not first}
    return found | {"issued": issued}


def _of_no_period(declared: Declaration, issued: int, end: int, blob: Blob) -> dict[str, Any]:
    """Returns the period of a total that its message codes as a value at an instant."""
    if declared.product == "running-total" or (end == issued and not declared.hours and not declared.variable):
        return {"start": issued, "kind": "running", "issued": issued, "is_stated": False}
    if declared.hours and declared.product in ("", "hourly"):
        return {"start": end - round(declared.hours * HOUR), "issued": issued if end > issued else None}
    return {"doubt": declared.question(f"{blob.name} has totals with no period", "running-total", "period")}


def _load(blob: Blob, message: ByteRange, shape: tuple[int, int], is_mrms: bool, window: Window) -> np.ndarray:
    with blob.reading():
        local = on_disk(blob)  # A packed file's copy may have been made again since.
        ends = [part.indices(side) for part, side in zip(window, shape, strict=True)]
        values = call(grib_decoder.values, message._replace(path=local.name), shape, ends)
    if is_mrms:
        values[values < 0] = np.nan
    return values
