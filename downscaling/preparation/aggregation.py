"""One field for one period, from whatever records lie within it."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from downscaling.cf.calendars import HOUR, MINUTE
from downscaling.geometry.meshes import Mesh
from downscaling.geometry.regridding import Regridder, Window
from downscaling.preparation.recipe import Mismatch, Recipe
from downscaling.readers.records import RAINS, Record, joined

NO_FILES = "is in none of the files"


class Incomplete(Exception):
    """The records do not fill the period. The message says how, in words that many periods can share."""

    def __init__(self, reason: str, is_empty: bool = False) -> None:
        super().__init__(reason)
        self.is_empty = is_empty


class _Piece(NamedTuple):
    weight: float
    records: Sequence[Record]  # Several for a radar's scans,
    least: int = 1  # of which a cell needs this many.


def over_period(
    records: Sequence[Record], end: int, recipe: Recipe, wanted_units: str, mover: Callable[[Mesh], Regridder]
) -> np.ndarray:
    """The mean of a rate, the sum of a total, or a snapshot. It is summed on the source's grid, and then regridded."""
    sums: dict[Mesh, np.ndarray] = {}
    for weight, parts, least in _pieces(records, end - recipe.period_hours * HOUR, end, recipe):
        first = parts[0]
        values = _mean(parts, least, mover(first.mesh).window)
        values = weight * first.convert(values, wanted_units)
        sums[first.mesh] = sums[first.mesh] + values if first.mesh in sums else values
    return np.sum([mover(mesh)(values) for mesh, values in sums.items()], axis=0)


def _pieces(records: Sequence[Record], start: int, end: int, recipe: Recipe) -> list[_Piece]:
    within = [record for record in records if start <= record.start and record.end <= end]
    if chain := _chain([record for record in within if record.hours], start, end):
        is_summed = chain[0].kind != "mean" and chain[0].name not in RAINS
        return [_Piece(1 if is_summed else record.hours / recipe.period_hours, [record]) for record in chain]
    snapshots = {record.end: record for record in within if not record.hours}
    if snapshots and within[0].name in RAINS:
        return [_scans(snapshots, hour, recipe) for hour in range(start, end, HOUR)]
    times = range(end, start, -HOUR * (recipe.inputs.snapshot_hours or recipe.period_hours))
    if all(time in snapshots for time in times):
        return [_Piece(1 / len(times), [snapshots[time]]) for time in times]
    if any(record.end > start and record.start < end for record in records):
        raise Incomplete("is not there for the whole period")
    raise Incomplete(NO_FILES, is_empty=True)


def _chain(records: Sequence[Record], start: int, end: int) -> list[Record]:
    """The fewest records that fill the period exactly, so that an hour and the day that holds it never both count."""
    routes: dict[int, list[Record]] = {start: []}
    for record in sorted(records, key=lambda record: record.start):
        if record.start in routes:
            route = [*routes[record.start], record]
            routes[record.end] = min(routes.get(record.end, route), route, key=len)
    return joined(routes.get(end, []))


def _scans(snapshots: dict[int, Record], hour: int, recipe: Recipe) -> _Piece:
    """Those from the start of the hour to just before its end, so that a day's files give its 24 hours."""
    by_mesh = collections.defaultdict(list)
    for time, record in snapshots.items():
        if hour <= time < hour + HOUR:
            by_mesh[record.mesh].append(record)
    if not (scans := max(by_mesh.values(), key=len, default=[])):
        raise Incomplete(
            "has an hour with no scans", is_empty=all(time >= hour + HOUR for time in snapshots) and len(snapshots) == 1
        )
    minutes: float = recipe.target.scan_minutes or scans[0].scan_minutes
    if not minutes:
        raise Mismatch(
            f"{scans[0].source} holds snapshots, and does not say how often. Give totals or means over periods.",
            "say how many minutes apart they are, with --config.target.scan_minutes=N",
        )
    if len(scans) > 1 and not recipe.target.scan_minutes:  # Products of one format differ, as ODIM's do.
        minutes = min(minutes, float(np.median(np.diff(sorted(scan.end for scan in scans)))) / MINUTE)
    least = math.ceil(recipe.target.least_scans * 60 / minutes - 1e-9)
    if len(scans) < least:
        raise Incomplete(f"has an hour with fewer than {least} scans")
    return _Piece(1 / recipe.period_hours, scans, least)


def _mean(records: Sequence[Record], least: int, window: Window) -> np.ndarray:
    total = records[0].read(window)
    if len(records) == 1:
        return total
    counts, total = (~np.isnan(total)).astype(np.min_scalar_type(len(records))), np.fmax(total, 0)
    for record in records[1:]:
        rain = record.read(window)
        counts += rain >= 0
        total += np.fmax(rain, 0, out=rain)
    return total / np.where(counts >= least, counts, np.float32(np.nan))
