"""A first look at every file: its fingerprint, its times and fields, and whether the recipe can be made from it."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import fsspec

from downscaling.cf.times import stamp
from downscaling.cf.units import RAIN
from downscaling.data.schema import COARSE_RAIN
from downscaling.errors import InputError
from downscaling.geometry.grids import Rectilinear
from downscaling.preparation.recipe import Mismatch, cover
from downscaling.readers import catalogue
from downscaling.readers.catalogue import Source
from downscaling.readers.netcdf import OpenDataset, field_name
from downscaling.readers.records import Query
from downscaling.runtime.resuming import fingerprint
from downscaling.settings import comma_separated

SAMPLE_BYTES = 2**15
MOST_LISTED_CHUNKS = 10**5  # It would take too long to list a larger store, so only its top folder is listed.


def fingerprint_source(source: Source, role: str) -> str:
    """Returns a fingerprint that changes if a file changes or gets another role, but not if its folder moves."""
    if isinstance(source, OpenDataset):  # If its content cannot be known without reading it, it is never current.
        return fingerprint(role, (_listing(source) if source.url else _content_hash(source)) or source.token)
    entries = [source, *sorted(source.rglob("*"))]
    status = fingerprint([(entry.name, entry.stat().st_size, int(entry.stat().st_mtime)) for entry in entries])
    return status[:12] + fingerprint(role, _sample(source) if source.is_file() else "")[:8]


def _listing(store: OpenDataset) -> str:
    """Returns the sizes and dates of a store's objects, or nothing if its file system does not give dates."""
    chunks = sum(v.size // math.prod(v.encoding.get("chunks") or [1]) for v in store.raw.variables.values())
    with store.reading(), contextlib.suppress(OSError, NotImplementedError):
        system, root = fsspec.url_to_fs(store.url, use_listings_cache=False)
        found = system.find(root, maxdepth=1 if chunks > MOST_LISTED_CHUNKS else None, detail=True)
        if found and all(entry.keys() - {"name", "size", "type"} for entry in found.values()):
            return str([dict(store.raw.sizes), *sorted(found.items())])
    return ""


def _content_hash(source: OpenDataset) -> str:
    """Returns a hash of all the values and attributes of a dataset, or nothing if any of its values are lazy."""
    if not all(variable._in_memory for variable in source.raw.variables.values()):
        return ""
    arrays = (variable.values for variable in source.raw.variables.values())
    values = [repr(array.tolist()) if array.dtype.hasobject else array for array in arrays]
    return fingerprint(
        repr(source.raw.to_dict(data=False, encoding=True)), list(map(str, source.raw.variables)), values
    )


def _sample(path: Path) -> str:
    """Returns a file's start and end, since files of one product often have the same size and time of change."""
    with path.open("rb") as file:
        start = file.read(SAMPLE_BYTES)
        file.seek(max(file.seek(0, os.SEEK_END) - SAMPLE_BYTES, 0))
        return (start + file.read()).hex()


class FieldSummary(NamedTuple):
    """What one file has of one field."""

    units: str
    shortest_hours: float
    example: str  # A description of one of its periods, for messages.


@dataclasses.dataclass
class FileSurvey:
    """What a file has of the wanted fields that reach the region."""

    path: Source
    fingerprint: str
    start: int = 2**62
    end: int = -(2**62)
    calendars: set[str] = dataclasses.field(default_factory=set)
    members: set[tuple[str, str]] = dataclasses.field(default_factory=set)  # Pairs of a field and a member.
    fields: dict[str, FieldSummary] = dataclasses.field(default_factory=dict)
    model: tuple[tuple[str, str], ...] = ()  # The attributes that name the climate model which made it.
    elsewhere: str = ""  # A description of any grid in it that misses the region.
    damage: list[str] = dataclasses.field(default_factory=list)


def predictors(variables: str) -> dict[str, str]:
    """Returns the readers' name for each predictor, by its name in the dataset."""
    fields = {name: RAIN if name == COARSE_RAIN else field_name(name) for name in comma_separated(variables)}
    return {COARSE_RAIN if field == RAIN else name: field for name, field in fields.items()}


def winds_of(field: str) -> tuple[str, ...]:
    """Returns the wind components that are needed to rotate a wind or to derive a vorticity, if `field` is one."""
    level = re.fullmatch(r"(?:u|v|vo)(\d[\d.]*|as)", field)
    return (f"u{level[1]}", f"v{level[1]}") if level else ()


def survey_file(query: Query, region: Rectilinear, role: str, skips_damage: bool, path: Source) -> FileSurvey:
    """Returns the survey of a file. `role` is "target" or "inputs", and inputs must cover the whole region."""
    found = FileSurvey(path, fingerprint_source(path, role))
    on_damage = (lambda error: found.damage.append(str(error))) if skips_damage else catalogue.refuse
    for record in catalogue.scan(path, query, on_damage):
        if not (share := cover(record.grid, region)):
            found.elsewhere = found.elsewhere or str(record.grid)
            continue
        if record.doubt:
            raise InputError(record.doubt)
        if role == "inputs" and share < 1:
            raise Mismatch(
                f"{record.source} ({record.grid}) covers only {share:.0%} of the region ({region}). Download a larger "
                "area.",
                "shrink --config.grid.box",
            )
        found.start, found.end = min(found.start, record.start), max(found.end, record.end)
        found.calendars.add(record.calendar)
        found.members.add((record.name, record.member))
        found.model = record.model
        hours = 0 if record.is_running else record.hours  # What a running total gives depends on the others.
        if record.name not in found.fields or hours < found.fields[record.name].shortest_hours:
            example = f"{record.hours:g} hours to {stamp(record.end, record.calendar)} in {record.source}"
            found.fields[record.name] = FieldSummary(record.read_units, hours, example)
    return found


def require_fields(
    surveys: Sequence[FileSurvey], fields: Sequence[str], region: Rectilinear, query: Query, period_hours: int
) -> dict[str, FieldSummary]:
    """Returns the summary with the shortest periods for each field. Raises `InputError` if one cannot be made."""
    held: dict[str, FieldSummary] = {}
    for name, summary in (item for survey in surveys for item in survey.fields.items()):
        if summary.shortest_hours > 24:
            raise _too_long(name, summary, period_hours)
        first = held.setdefault(name, summary)
        held[name] = min(first, summary, key=lambda one: one.shortest_hours)._replace(units=first.units)
    if not held and (outside := next((survey for survey in surveys if survey.elsewhere), None)):
        raise Mismatch(
            f"The region ({region}) is outside {outside.path} ({outside.elsewhere}). Give files that cover it.",
            "correct --config.grid.box, which is SOUTH,NORTH,WEST,EAST",
        )
    for field in fields:
        parts = [field] if field in held or not field.startswith("vo") else winds_of(field) or [field]
        for part in parts:
            if part not in held:
                when = "" if query.span == Query().span else " within config.dates"
                raise catalogue.missing_field([survey.path for survey in surveys], part, query.declared, when)
            if held[part].shortest_hours > period_hours:
                raise _too_long(part, held[part], period_hours)
    return held


def _too_long(name: str, summary: FieldSummary, period_hours: int) -> InputError:
    kind = "are monthly or longer means" if summary.shortest_hours >= 28 * 24 else "are too long"
    return Mismatch(
        f"The periods of {name!r} {kind}, such as the {summary.example}, but the recipe's are of {period_hours} hours. "
        "Give files of periods that short.",
        "set a longer --config.period_hours",
    )
