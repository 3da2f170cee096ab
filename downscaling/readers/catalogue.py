"""The records of any files, and what holds between files: running totals and repeats."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from downscaling.data import units
from downscaling.errors import InputError
from downscaling.geometry.regridding import WHOLE, Window
from downscaling.readers import archives, cf, grib, limits, nimrod, odim
from downscaling.readers.records import HOUR, PRODUCTS, Damaged, Query, Record, stamp

# The records of one data file, or what lists them for a span: a store may hold millions.
Part = list[Record] | Callable[[Query], Iterable[Record]]


def refuse(error: Damaged) -> None:
    raise error


def scan(path: Path, query: Query, on_damage: Callable[[Damaged], None] = refuse) -> Iterator[Record]:
    """The fields of a file that `query` asks for, however it is packed."""
    listing, damage = _listing(archives.blob_of(path), query._replace(span=Query().span))
    for error in damage:
        on_damage(error)
    for part in listing:
        try:
            for record in part(query) if callable(part) else part:
                limits.require_sound(record)
                if query.wants(record.name) and record.end >= query.span[0] and record.start <= query.span[1]:
                    yield record
        except Damaged as error:
            on_damage(error)


def product_name(text: str | None) -> str:
    name = re.sub(r"[\s_]+", "-", (text or "").strip().lower())
    if name and name not in PRODUCTS:
        choices = "; ".join(f"{product} for {meaning}" for product, meaning in PRODUCTS.items())
        raise InputError(f"There is no product {text!r}. Most files need none; for the others use {choices}.")
    return name


def lacking(paths: Sequence[Path], name: str, product: str, when: str = "") -> InputError:
    found = sorted({record.name for record in scan(paths[0], Query(product=product, most_times=1), lambda _: None)})
    others = ", ".join(found[:40]) or "no rain, and no other map that is read here"
    return InputError(
        f"There is no field {name!r} in {archives.mention(paths)}{when}; it has {others}. Give files that hold it."
    )


def settle(records: Iterable[Record]) -> list[Record]:
    """In order of time, each period once, and with running totals as the amounts since the one before."""
    copies: dict[tuple, list[Record]] = collections.defaultdict(list)
    for record in records:
        if record.doubt:
            raise InputError(record.doubt)
        copies[record.name, record.member, record.issued, record.start, record.end].append(record)
    settled, latest = [], dict[tuple, Record]()
    for record in sorted(map(_one_of, copies.values()), key=lambda record: (record.end, record.start)):
        run = record.name, record.member, record.issued, record.start
        before = latest.get(run) if record.kind == "running" else None
        if before and before.mesh != record.mesh:
            raise different_grids(before, record)
        latest[run] = record
        settled.append(dataclasses.replace(record, start=before.end, before=before) if before else record)
    return settled


def lead_hours(record: Record) -> float | None:
    return None if record.issued is None else (record.end - record.issued) / HOUR


def different_grids(first: Record, second: Record) -> InputError:
    return InputError(
        f"{first.name!r} is on two grids: {first.mesh} in {first.source}, and {second.mesh} in {second.source}. "
        "Use one of them at a time."
    )


@functools.lru_cache(16)  # A month's archive serves many days.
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
    if kind == "geotiff":
        raise InputError(f"{blob.name} is a GeoTIFF, which is read as terrain only. Give it as a recipe's terrain.")
    reader = odim if kind == "hdf5" and odim.is_odim(blob) else {"nimrod": nimrod, "grib": grib}.get(kind)
    return list(reader.scan(blob, query)) if reader else functools.partial(cf.scan, blob, kind=kind)


def _one_of(copies: list[Record]) -> Record:
    """Final data replaces preliminary data. Other repeats must agree, which is checked when they are read."""
    first, *others = [record for record in copies if not record.is_preliminary] or copies
    for other in others:
        if other.mesh != first.mesh:
            raise different_grids(first, other)
    return dataclasses.replace(first, load=functools.partial(_load_alike, first, others)) if others else first


def _load_alike(first: Record, others: Sequence[Record], window: Window = WHOLE) -> np.ndarray:
    values = first.load(window)
    spread = np.fmax.reduce(values, axis=None, initial=-np.inf) - np.fmin.reduce(values, axis=None, initial=np.inf)
    noise = 1e-3 * max(spread, 0) + (2e-6 if first.units == "m" else 0)  # Of packing, which differs by file.
    for other in others:
        again = units.convert(other.load(window), other.units, first.units, f"{other.name!r} in {other.source}")
        if not np.allclose(values, again, rtol=1e-5, atol=noise, equal_nan=True):
            raise InputError(
                f"{first.name!r} at {stamp(first.end, first.calendar)} comes twice with different values, in "
                f"{first.source} and {other.source}. Remove one of them."
            )
    return values
