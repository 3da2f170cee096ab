"""Surveys every file, and from that plans what a dataset will hold and the chunks of time that it is made in."""

import collections
import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import numpy as np

from downscaling.cf.axes import member_order
from downscaling.cf.declaration import declared_in
from downscaling.cf.times import DAY, HOUR, dates, seconds, stamp
from downscaling.cf.units import RAIN
from downscaling.data.schema import COARSE, COARSE_RAIN, FINE, TARGET
from downscaling.data.splits import Span, parse_ranges, within
from downscaling.errors import InputError
from downscaling.geometry.grids import Rectilinear
from downscaling.limits import MOST_PREPARED_TIMES, MOST_PREPARED_VALUES
from downscaling.preparation.recipe import Mismatch, Recipe, RecipeGrids, cover, grids_of
from downscaling.readers import catalogue
from downscaling.readers.catalogue import Source
from downscaling.readers.netcdf import OpenDataset, field_name
from downscaling.readers.records import RAINS, Query
from downscaling.runtime.resuming import fingerprint
from downscaling.settings import comma_separated

SAMPLE_BYTES = 2**15
MOST_LISTED_CHUNKS = 10**5  # It would take too long to list a larger store, so only its top folder is listed.

CHUNK_VALUES = 2**25
# The dataset uses these names itself.
RESERVED = {*FINE, *COARSE, "lat", "lon", "lat_coarse", "lon_coarse", "crs", "time", "time_bounds", "bounds"}
RESERVED |= {"lead_time", "input_member", "preparation", "realization", "forecast_reference_time"}


def fingerprint_source(source: Source, role: str) -> str:
    """Returns a fingerprint that changes if a file changes or gets another role, but not if its folder moves."""
    if isinstance(source, OpenDataset):  # If its content cannot be known without reading it, it is never current.
        return fingerprint(role, (_listing(source) if source.url else _content_hash(source)) or source.token)
    entries = [source, *sorted(source.rglob("*"))]
    status = fingerprint([(entry.name, entry.stat().st_size, int(entry.stat().st_mtime)) for entry in entries])
    return status[:12] + fingerprint(role, _sample(source) if source.is_file() else "")[:8]


def _listing(store: OpenDataset) -> list[Any]:
    """Returns the sizes and dates of a store's objects, or nothing if its file system does not give dates."""
    chunks = sum(v.size // math.prod(v.encoding.get("chunks") or [1]) for v in store.raw.variables.values())
    with store.reading(), contextlib.suppress(OSError, NotImplementedError):
        system, root = fsspec.url_to_fs(store.url, use_listings_cache=False)
        found = system.find(root, maxdepth=1 if chunks > MOST_LISTED_CHUNKS else None, detail=True)
        if found and all(entry.keys() - {"name", "size", "type"} for entry in found.values()):
            entries = {name: {key: str(value) for key, value in entry.items()} for name, entry in found.items()}
            return [list(store.raw.sizes.items()), entries]
    return []


def _content_hash(source: OpenDataset) -> str:
    """Returns a hash of all the values and attributes of a dataset, or nothing if any of its values are lazy."""
    if not all(variable._in_memory for variable in source.raw.variables.values()):
        return ""
    arrays = (variable.values for variable in source.raw.variables.values())
    values = [array.astype(str) if array.dtype.hasobject else array for array in arrays]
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


class Variable(NamedTuple):
    dims: tuple[str, ...]  # The dimensions after time.
    units: str


@dataclasses.dataclass(frozen=True)
class Plan:
    recipe: Recipe
    calendar: str
    members: tuple[str, ...]  # The inputs' members. Unless they are an ensemble there is one, with no name.
    shared: frozenset[str]  # Fields that only the control or the deterministic run has. All members use them.
    variables: dict[str, Variable]
    lone_member: str = ""  # The label of the only member, if the files give it one.
    model: tuple[tuple[str, str], ...] = ()  # The attributes that name the climate model of the inputs.
    needs_all_members: bool = False  # Whether a time that only some members have is an error, and is not left out.

    @property
    def grids(self) -> RecipeGrids:
        return grids_of(self.recipe.grid, self.recipe.inputs.via)

    def shape(self, name: str) -> tuple[int, ...]:
        sizes = {"lead_time": len(self.recipe.inputs.windows), "input_member": len(self.members)}
        sizes |= dict(zip(FINE + COARSE, self.grids.fine.shape + self.grids.coarse.shape, strict=True))
        return tuple(sizes[dim] for dim in self.variables[name].dims)

    @property
    def values_per_time(self) -> int:
        return sum(math.prod(self.shape(name)) for name in self.variables)

    def description(self) -> dict[str, object]:
        """Returns what all the times of one dataset must have in common."""
        variables = [f"{name}({', '.join(dims)}) in {units}" for name, (dims, units) in self.variables.items()]
        found = {"calendar": self.calendar, "set of members": self.members, "set of variables": "; ".join(variables)}
        return self.recipe.treatment() | found


@dataclasses.dataclass(frozen=True)
class Chunk:
    ends: tuple[int, ...]
    target: tuple[FileSurvey, ...]
    inputs: tuple[FileSurvey, ...]

    @property
    def key(self) -> str:
        return fingerprint(self.ends)

    def reaches(self, end: int) -> bool:
        """Returns whether its files reach a time. A radar's last scan comes before the end of its hour."""
        parts = self.target or self.inputs, self.inputs
        return all(any(survey.start <= end <= survey.end + HOUR for survey in part) for part in parts)

    @property
    def fingerprints(self) -> set[str]:
        return {survey.fingerprint for survey in self.target + self.inputs}


def require_possible(recipe: Recipe) -> None:
    """Raises `InputError` for the faults of a recipe that need the readers to find them, but need no file."""
    names, terrain = predictors(recipe.inputs.variables), recipe.terrain
    static = {"elevation": terrain.elevation, "land_fraction": terrain.land}
    taken = RESERVED | {name for name, paths in static.items() if paths}
    if clashes := sorted(taken & names.keys()):
        raise InputError(f"config.inputs.variables has {clashes[0]!r}, which the dataset uses itself. Leave it out.")
    _require_few_values(len(names) * len(recipe.inputs.windows) * math.prod(recipe.grid.coarse_shape))
    if years := _years(recipe):
        if years[0] < 1 or years[1] > 9999 or any(start > f"{end}~" for start, end in _ranges(recipe)):
            raise InputError(f"config.dates is {recipe.dates!r:.200}. Give START/END in order, in the years 1 to 9998.")
        _require_few_times((years[1] - years[0]) * 366 * DAY, recipe, "config.dates spans")
    queries(recipe)  # This checks the declared products.


def queries(recipe: Recipe) -> tuple[Query, Query]:
    """Returns the queries for the target and for the inputs. Their spans are wide enough for any calendar."""
    fields, span = predictors(recipe.inputs.variables).values(), Query().span
    if years := _years(recipe):
        ends = [seconds(year, 1, 1, calendar=c) for year in years for c in ("360_day", "all_leap")]
        span = min(ends) - DAY, max(ends) + DAY
    names = frozenset([*fields, *(wind for field in fields for wind in winds_of(field))])
    target, inputs = declared_in(recipe.target, "--config.target."), declared_in(recipe.inputs, "--config.inputs.")
    left_out = frozenset(comma_separated(recipe.inputs.without_members))
    return Query(frozenset([RAIN]), span, target), Query(names, span, inputs, without_members=left_out)


def make_plan(
    recipe: Recipe, target: Sequence[FileSurvey], inputs: Sequence[FileSurvey], held: dict[str, FieldSummary]
) -> Plan:
    calendars = {calendar: survey.path for survey in [*target, *inputs] for calendar in survey.calendars}
    if len(calendars) > 1:
        found = "; ".join(f"{path} has {calendar}" for calendar, path in calendars.items())
        raise InputError(f"The files have different calendars, so their days do not pair: {found}. Use one model's.")
    (runs, _), (members, shared) = _members(target), _members(inputs)
    is_summarised = recipe.inputs.ensemble == "statistics"
    if runs and max(len(runs), len(members)) > 1 and (runs != members or is_summarised):
        raise InputError(
            f"The target has the members {runs}, and the inputs {members}. Each run's rain belongs with its own "
            "fields. Give the same members for both, and keep config.inputs.ensemble at 'members'."
        )
    if is_summarised and len(members) < 2:
        raise Mismatch(
            f"{inputs[0].path} holds no ensemble to take a spread of. Give all its members.",
            "set --config.inputs.ensemble=members",
        )
    rain_units = "mm/day" if recipe.period_hours == 24 else "mm/h"
    cases = ("lead_time",) * recipe.inputs.keeps_leads + ("input_member",) * (len(members) > 1 and not is_summarised)
    variables = {TARGET: Variable(("input_member",) * (len(runs) > 1) + FINE, rain_units)} if target else {}
    for name, field in predictors(recipe.inputs.variables).items():
        units = rain_units if field in RAINS else held[field].units if field in held else "s-1"
        variables |= dict.fromkeys([name, f"{name}_spread"][: 1 + is_summarised], Variable(cases + COARSE, units))
    lone_member = members[0] if len(members) == 1 else ""
    model = next((survey.model for survey in inputs if survey.model), ())
    plan = Plan(recipe, next(iter(calendars)), members if members[1:] else ("",), shared, variables, lone_member, model)
    _require_few_values(plan.values_per_time)
    return plan


def make_chunks(plan: Plan, target: Sequence[FileSurvey], inputs: Sequence[FileSurvey]) -> list[Chunk]:
    """Returns the chunks. Their bounds are fixed in time, so new files change only the chunks that they reach."""
    period, origin = plan.recipe.period_hours * HOUR, plan.recipe.day_start * HOUR
    length = period * next(size for size in (96, 24, 4, 1) if size == 1 or size * plan.values_per_time <= CHUNK_VALUES)
    parts = [[survey for survey in part if survey.fields] for part in (target, inputs)]
    ends = _ends(plan, [part for part in parts if part])
    reaching = [collections.defaultdict[int, list[FileSurvey]](list) for _ in parts]
    for found, surveys in zip(reaching, parts, strict=True):
        for survey in surveys:
            start, end = max(survey.start, ends[0] - period), min(survey.end, ends[-1])
            for number in range((start - origin - 1) // length, (end - origin) // length + 1):
                found[number].append(survey)
    numbers, firsts = np.unique((ends - origin - 1) // length, return_index=True)
    return [
        Chunk(tuple(part.tolist()), tuple(reaching[0][number]), tuple(reaching[1][number]))
        for number, part in zip(numbers.tolist(), np.split(ends, firsts[1:]), strict=True)
    ]


def _members(surveys: Sequence[FileSurvey]) -> tuple[tuple[str, ...], frozenset[str]]:
    """Returns the members, and the fields that have only member 0 where others have several."""
    by_field = collections.defaultdict[str, set[str]](set)
    for name, member in (pair for survey in surveys for pair in survey.members):
        by_field[name] |= {member} - {""}
    shared = frozenset(name for name in by_field if by_field[name] == {"0"})
    members = set().union(*(by_field[name] for name in by_field.keys() - shared))
    return tuple(sorted(members, key=member_order)), shared


def _ranges(recipe: Recipe) -> list[Span]:
    return parse_ranges("config.dates", recipe.dates, [""])[""]


def _years(recipe: Recipe) -> tuple[int, int] | None:
    """Returns the first year of `dates`, and the year after its last."""
    ranges = _ranges(recipe)
    return (min(int(start[:4]) for start, _ in ranges), max(int(end[:4]) for _, end in ranges) + 1) if ranges else None


def _require_few_times(span: int, recipe: Recipe, subject: str) -> None:
    if span / (recipe.period_hours * HOUR) > MOST_PREPARED_TIMES:
        raise InputError(f"{subject} over {MOST_PREPARED_TIMES:,} periods. Choose fewer with --config.dates=START/END.")


def _require_few_values(count: int) -> None:
    if count > MOST_PREPARED_VALUES:
        raise InputError(
            f"Each time would have {count:,} values, and the limit is {MOST_PREPARED_VALUES:,}. Give a smaller "
            "config.grid.box, or fewer variables, leads or members."
        )


def _ends(plan: Plan, parts: Sequence[Sequence[FileSurvey]]) -> np.ndarray:
    """Returns the ends of the periods in `dates`, or else of those that both the target and the inputs span."""
    recipe, period = plan.recipe, plan.recipe.period_hours * HOUR
    spans = np.array([(min(s.start for s in part), max(s.end for s in part)) for part in parts])
    first, last = spans[:, 0].max(), spans[:, 1].min()
    if years := _years(recipe):
        first, last = (seconds(year, 1, 1, calendar=plan.calendar) for year in years)
        first += 1
    _require_few_times(last - first, recipe, f"{parts[0][0].path} and the other files span")
    ends = np.arange(first + (recipe.day_start * HOUR - first) % period, last + period + 1, period)
    if years:
        starts = np.array([date.isoformat() for date in dates(ends - period, plan.calendar)])
        ends = ends[within(starts, _ranges(recipe))]
    if not len(ends) or spans[:, 0].max() > spans[:, 1].min() + period:
        found = " and ".join(
            f"{part[0].path} etc. from {dates(a, plan.calendar)} to {dates(b, plan.calendar)}"
            for part, (a, b) in zip(parts, spans, strict=True)
        )
        raise InputError(
            f"The target, the inputs and config.dates have no time in common: there is {found}. "
            "Give files of the same times."
        )
    return ends
