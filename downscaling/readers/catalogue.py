"""Lists the records of files in any format, and resolves what spans several files: running totals and repeats."""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from downscaling.cf import units
from downscaling.cf.declaration import Declaration
from downscaling.cf.times import stamp
from downscaling.cf.units import RAIN
from downscaling.errors import InputError
from downscaling.geometry.regridding import WHOLE, Window
from downscaling.readers import archives, grib, netcdf, nimrod, radolan, rasters
from downscaling.readers.hdf5_radar import radar_reader
from downscaling.readers.netcdf import OpenDataset
from downscaling.readers.records import Damaged, Query, Record, require_valid
from downscaling.runtime.files import is_url

_READERS = {"nimrod": nimrod, "grib": grib, "radolan": radolan, "geotiff": rasters, "bil": rasters}
# A part is the records of one data file, or a function that lists them for a span, since a store may hold millions.
Part = list[Record] | Callable[[Query], Iterable[Record]]
Source = Path | OpenDataset
type Location = str | os.PathLike[str] | xr.Dataset | xr.DataArray
type Locations = Location | Iterable[Location]


def listed(given: Locations) -> list[Location]:
    return [given] if isinstance(given, str | os.PathLike | xr.Dataset | xr.DataArray) else list(given)


def find_sources(given: Locations, argument: str = "paths") -> list[Source]:
    """Returns the files of paths and patterns, and opens URLs and xarray objects, which it names after `argument`."""
    paths, opened = [], []
    for number, item in enumerate(listed(given)):
        if isinstance(item, xr.Dataset | xr.DataArray):
            opened.append(OpenDataset(item, f"{argument}[{number}] (an xarray {type(item).__name__})"))
        elif not isinstance(item, str | os.PathLike):
            raise InputError(f"{argument} cannot hold a {type(item).__name__}. Give paths, URLs or xarray objects.")
        elif is_url(item):
            opened.append(OpenDataset(str(item), str(item)))
        else:
            paths.append(item)
    return [*(archives.find_files(paths) if paths or not opened else []), *opened]


def refuse(error: Damaged) -> None:
    raise error


def scan(source: Source, query: Query, on_damage: archives.OnDamage = refuse) -> Iterator[Record]:
    """Yields the fields of a file that `query` asks for, however the file is packed."""
    any_time = query._replace(span=Query().span, without_members=frozenset())
    listing, damage = _listing(archives.blob_of(source), any_time) if isinstance(source, Path) else ([], [])
    for error in damage:
        on_damage(error)
    for part in listing if isinstance(source, Path) else [functools.partial(netcdf.scan, source)]:
        try:
            for record in part(query) if callable(part) else part:
                require_valid(record)
                is_timely = record.end >= query.span[0] and record.start <= query.span[1]
                if query.wants(record.name) and is_timely and record.member not in query.without_members:
                    yield record
        except Damaged as error:
            on_damage(error)


def missing_field(paths: Sequence[Source], name: str, declared: Declaration, when: str = "") -> InputError:
    """Returns the error for a field that none of the files has. It lists those that the first one does have."""
    query = Query(declared=dataclasses.replace(declared, variable=""), most_times=1)
    found = {record.name: record for record in scan(paths[0], query, lambda _: None)}
    others = ", ".join(sorted(found)[:40]) or "no rain, and no other map that is read here"
    remedy = "Give files that hold it."
    if name == RAIN and found:
        likely = [
            key for key in sorted(found) if units.rain_kind(unit := found[key].units) and re.search("mm|kg", unit)
        ]
        example = declared.option("variable", likely[0] if len(likely) == 1 else "NAME")
        remedy = f"Give files that hold it. If one of those is an amount or a rate of rain, add {example}."
    wanted = declared.variable if name == RAIN and declared.variable else name
    return InputError(f"There is no field {wanted!r} in {archives.mention(paths)}{when}; it has {others}. {remedy}")


def settle(records: Iterable[Record]) -> list[Record]:
    """Returns the records in order of time, each period once, with running totals as the amounts between them."""
    copies: dict[tuple, list[Record]] = collections.defaultdict(list)
    for record in _preferred(records):
        if record.doubt:
            raise InputError(record.doubt)
        copies[_period_of(record)].append(record)
    settled, latest = dict[tuple, Record](), dict[tuple, Record]()
    for record in sorted(map(_merge_copies, copies.values()), key=lambda record: (record.end, record.start)):
        run = record.name, record.member, record.issued, None if record.kind == "counter" else record.start
        before, latest[run] = latest.get(run) if record.is_running else None, record
        if before and before.grid != record.grid:
            raise different_grids(before, record)
        if before:
            record = dataclasses.replace(record, start=before.end, before=before)
        # GFS gives each period twice. The total that started later is the smaller, and so has less packing noise.
        if record.hours or record.kind not in ("running", "counter"):
            settled[_period_of(record)] = record
    return sorted(settled.values(), key=lambda record: (record.end, record.start))


def _preferred(records: Iterable[Record]) -> list[Record]:
    """Returns the best form of each field, such as its totals where there are rates too."""
    records, ranks = list(records), dict[str, int]()
    for record in records:
        ranks[record.name] = min(record.rank, ranks.get(record.name, record.rank))
    return [record for record in records if record.rank == ranks[record.name]]


def _period_of(record: Record) -> tuple:
    return record.name, record.member, record.issued, record.start, record.end


def different_grids(first: Record, second: Record) -> InputError:
    return InputError(
        f"{first.name!r} is on two grids: {first.grid} in {first.source}, and {second.grid} in {second.source}. "
        "Use one of them at a time."
    )


@functools.lru_cache(16)  # A month's archive is read for many days.
def _listing(file: archives.Blob, query: Query) -> tuple[list[Part], list[Damaged]]:
    parts, damage = list[Part](), list[Damaged]()
    for kind, blob in archives.unpack(file, damage.append):
        try:
            with blob.reading():
                parts.append(_part(kind, blob, query))
        except Damaged as error:
            damage.append(error)
    return parts, damage


def _part(kind: str, blob: archives.Blob, query: Query) -> Part:
    reader = radar_reader(blob) if kind == "hdf5" else _READERS[kind].scan if kind in _READERS else None
    return list(reader(blob, query)) if reader else functools.partial(netcdf.scan, blob, kind=kind)


def _merge_copies(copies: list[Record]) -> Record:
    """Returns one record, of final data if there is any. Other repeats must agree, which is checked on reading."""
    first, *others = [record for record in copies if not record.is_preliminary] or copies
    for other in others:
        if other.grid != first.grid:
            raise different_grids(first, other)
    return dataclasses.replace(first, load=functools.partial(_load_and_compare, first, others)) if others else first


def _load_and_compare(first: Record, others: Sequence[Record], window: Window = WHOLE) -> np.ndarray:
    values = first.load(window)
    spread = np.fmax.reduce(values, axis=None, initial=-np.inf) - np.fmin.reduce(values, axis=None, initial=np.inf)
    noise = 1e-3 * max(spread, 0) + (2e-6 if first.units == "m" else 0)  # Packing differs between files.
    for other in others:
        again = units.convert(other.load(window), other.units, first.units, f"{other.name!r} in {other.source}")
        if not np.allclose(values, again, rtol=1e-5, atol=noise, equal_nan=True):
            raise InputError(
                f"{first.name!r} at {stamp(first.end, first.calendar)} comes twice with different values, in "
                f"{first.source} and {other.source}. Remove one of them."
            )
    return values
