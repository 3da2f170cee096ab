"""Makes the target and the predictors of a chunk, period by period, from the records that lie within each."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from downscaling.cf import units
from downscaling.cf.times import HOUR, MINUTE, stamp
from downscaling.cf.units import RAIN
from downscaling.data.schema import TARGET
from downscaling.errors import InputError
from downscaling.geometry.grids import GEOGRAPHIC, Curvilinear, Grid, Rectilinear, rotate_winds, vorticity
from downscaling.geometry.regridding import Regridder, Window
from downscaling.preparation.plan import Chunk, FileSurvey, Plan, predictors, queries, winds_of
from downscaling.preparation.recipe import Mismatch, Recipe, cover, regridder_for
from downscaling.preparation.store import Result, pack
from downscaling.readers import catalogue
from downscaling.readers.records import RAINS, Damaged, Query, Record, joined
from downscaling.settings import comma_separated

NO_FILES = "is in none of the files"
NO_INPUTS, NO_LEAD = f"that time {NO_FILES}", "no forecast has a lead in config.inputs.leads"

Fields = dict[str, np.ndarray]
Lookup = Callable[[str], Sequence[Record]]  # It returns the records of a named field, for one member and forecast.


class Incomplete(Exception):
    """The records do not fill the period. The message says how, in words that many periods can share."""

    def __init__(self, reason: str, is_empty: bool = False) -> None:
        super().__init__(reason)
        self.is_empty = is_empty


class _Piece(NamedTuple):
    weight: float
    records: Sequence[Record]  # There are several only for a radar's scans.
    least: int = 1  # The number of records that a cell needs.


def over_period(
    records: Sequence[Record], end: int, recipe: Recipe, wanted_units: str, regridder_of: Callable[[Grid], Regridder]
) -> np.ndarray:
    """Returns the mean of a rate, the sum of a total, or a snapshot. It sums on the source's grid, then regrids."""
    sums: dict[Grid, np.ndarray] = {}
    for weight, parts, least in _pieces(records, end - recipe.period_hours * HOUR, end, recipe):
        first = parts[0]
        values = weight * first.convert(_mean(parts, least, regridder_of(first.grid).window), wanted_units)
        sums[first.grid] = sums[first.grid] + values if first.grid in sums else values
    return np.sum([regridder_of(grid)(values) for grid, values in sums.items()], axis=0)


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
    """Returns the fewest records that fill the period exactly, so that an hour and its day never both count."""
    routes: dict[int, list[Record]] = {start: []}
    for record in sorted(records, key=lambda record: record.start):
        if record.start in routes:
            route = [*routes[record.start], record]
            routes[record.end] = min(routes.get(record.end, route), route, key=len)
    return joined(routes.get(end, []))


def _scans(snapshots: dict[int, Record], hour: int, recipe: Recipe) -> _Piece:
    """Returns the scans from the start of an hour to just before its end, so that a day's files give 24 hours."""
    by_grid = collections.defaultdict(list)
    for time, record in snapshots.items():
        if hour <= time < hour + HOUR:
            by_grid[record.grid].append(record)
    if not (scans := max(by_grid.values(), key=len, default=[])):
        raise Incomplete("has an hour with no scans", is_empty=len(snapshots) == 1 and min(snapshots) >= hour + HOUR)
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


def make_chunk(plan: Plan, chunk: Chunk) -> Result:
    result, span = Result(), (chunk.ends[0] - plan.recipe.period_hours * HOUR, chunk.ends[-1])
    target, inputs = (
        _RecordIndex(plan, surveys, query._replace(span=span), grid, result.damage)
        for surveys, query, grid in zip(
            (chunk.target, chunk.inputs), queries(plan.recipe), (plan.grids.fine, plan.grids.coarse), strict=True
        )
    )
    for end in chunk.ends:
        try:
            fields, issued = _inputs(plan, inputs, end)
            if TARGET in plan.variables:
                fields[TARGET], problem = _target(plan, target, end)
                result.notes |= {end: f"the target {problem}"} if problem else {}
            result.starts |= {} if issued is None else {end: issued}
            result.fields[end] = {name: pack(values) for name, values in fields.items()}
        except Incomplete as error:
            result.notes[end] = str(error)
        except Damaged as error:
            if plan.recipe.on_damage == "stop":
                raise
            result.notes[end] = str(error)
    return result


class _RecordIndex:
    """The records of some files that reach a grid, by their field, member and forecast."""

    def __init__(
        self, plan: Plan, surveys: Sequence[FileSurvey], query: Query, grid: Rectilinear, damage: list[str]
    ) -> None:
        on_damage = catalogue.refuse if plan.recipe.on_damage == "stop" else lambda _: None  # The survey has noted it.
        records = (record for survey in surveys for record in catalogue.scan(survey.path, query, on_damage))
        kept = (_adapted(record, plan, damage) for record in records if cover(record.grid, grid))
        self._records = collections.defaultdict[tuple, list[Record]](list)
        self.forecasts = collections.defaultdict[int, set[int]](set)  # The starts of the forecasts for each valid time.
        for record in catalogue.settle(kept):
            self._records[record.name, record.member, record.issued].append(record)
            if record.issued is not None:
                self.forecasts[record.end].add(record.issued)

    def lookup(self, member: str, issued: int | None) -> Lookup:
        """Returns the lookup of a member's forecast. A field with no member or no forecast is used for all."""
        keys = [(owner, start) for owner in (member, "") for start in (issued, None)]
        return lambda name: next((self._records[name, *key] for key in keys if (name, *key) in self._records), [])

    def reaches(self, start: int, end: int) -> bool:
        return any(one.end > start and (one.start < end or one.end == end) for one in self.of_member(None))

    def of_member(self, member: str | None) -> list[Record]:
        return [record for key, found in self._records.items() if member in (None, key[1]) for record in found]


def _adapted(record: Record, plan: Plan, damage: list[str]) -> Record:
    """Returns the record with no member if all share it. If damage is skipped, a damaged scan counts as missing."""

    def load(window: Window) -> np.ndarray:
        try:
            return record.load(window)
        except Damaged as error:
            damage.append(str(error))
            return np.broadcast_to(np.float32(np.nan), record.grid.shape)[window].copy()

    is_shared = len(plan.members) == 1 or record.name in plan.shared
    may_skip = plan.recipe.on_damage == "skip" and record.name == RAIN and not record.hours
    return dataclasses.replace(
        record, member="" if is_shared else record.member, load=load if may_skip else record.load
    )


def _target(plan: Plan, index: _RecordIndex, end: int) -> tuple[np.ndarray, str]:
    """Returns the target and, if it is NaN because it is incomplete, the reason."""
    variable, fields, problems = plan.variables[TARGET], [], []
    to_grid = functools.partial(regridder_for, target=plan.grids.fine, method=plan.recipe.target.method)
    for member in plan.members if "input_member" in variable.dims else [None]:
        try:
            fields.append(over_period(index.of_member(member), end, plan.recipe, variable.units, to_grid))
        except Incomplete as error:
            fields.append(np.full(plan.grids.fine.shape, np.nan))
            problems.append(error)
    if len(problems) == len(fields) and all(error.is_empty for error in problems):
        raise Incomplete(f"the target {NO_FILES}")
    return np.array(fields), str(problems[0]) if problems else ""


def _inputs(plan: Plan, index: _RecordIndex, end: int) -> tuple[Fields, int | None]:
    """Returns each predictor as `[lead, member, h, w]`, or its statistics, and the start of the first forecast."""
    try:
        leads, starts = zip(*(_forecast(plan, index, end, one) for one in plan.recipe.inputs.windows), strict=True)
    except Incomplete:
        if index.reaches(end - plan.recipe.period_hours * HOUR, end):
            raise
        raise Incomplete(NO_INPUTS) from None
    fields = {name: np.array([lead[name] for lead in leads]) for name in leads[0]}
    if plan.recipe.inputs.ensemble == "members":
        return fields, starts[0]
    spreads = {f"{name}_spread": values.std(axis=1, ddof=1) for name, values in fields.items()}
    return {name: values.mean(axis=1) for name, values in fields.items()} | spreads, starts[0]


def _forecast(plan: Plan, index: _RecordIndex, end: int, window: tuple[float, float]) -> tuple[Fields, int | None]:
    """Returns the fields and the start of the latest forecast in the window that is complete, or of an analysis."""
    starts = sorted((s for s in index.forecasts[end] if window[0] <= (end - s) / HOUR <= window[1]), reverse=True)
    if len(starts) > 1 and not plan.recipe.inputs.leads:
        leads = [f"{(end - start) / HOUR:g}" for start in starts]
        longest = max((time - min(issued) for time, issued in index.forecasts.items() if issued)) / HOUR
        raise InputError(
            f"The inputs have forecasts for {stamp(end, plan.calendar)} at leads of {', '.join(leads)} hours. Choose "
            f"the shortest and the longest lead to use, as in --config.inputs.leads=0/{math.ceil(longest)}. Each time "
            "then takes its latest forecast among those."
        )
    if not starts and plan.recipe.inputs.leads:
        runs = (one.issued for one in index.of_member(None) if one.issued is not None and one.start < end < one.end)
        is_skipped = any(window[0] <= (end - issued) / HOUR <= window[1] for issued in runs)
        raise Incomplete("the forecast has no step that ends then" if is_skipped else NO_LEAD)
    problems, fields = [], predictors(plan.recipe.inputs.variables)
    for issued in starts or [None]:  # type: ignore[list-item]
        try:
            return {name: _by_member(plan, index, end, issued, name, fields[name]) for name in fields}, issued
        except Incomplete as error:
            problems.append(error)
    if plan.needs_all_members and (partial := next((e for e in problems if isinstance(e, _MembersMissing)), None)):
        left_out = ",".join([*comma_separated(plan.recipe.inputs.without_members), *partial.members])
        raise InputError(
            f"In the period that ends at {stamp(end, plan.calendar)}, {partial}. Download what is missing, or continue "
            f"without {'them' if partial.members[1:] else 'it'} by adding --config.inputs.without_members={left_out}."
        )
    raise problems[0]


class _MembersMissing(Incomplete):
    """Some members lack a field that the others have."""

    def __init__(self, cause: Incomplete, members: Sequence[str]) -> None:
        super().__init__(f"{cause} for member{'s' * (len(members) > 1)} {', '.join(members)}")
        self.members = members


def _by_member(plan: Plan, index: _RecordIndex, end: int, issued: int | None, name: str, field: str) -> np.ndarray:
    values, problems = [], {}
    for member in plan.members:
        try:
            values.append(_predictor(plan, index.lookup(member, issued), end, name, field))
        except Incomplete as error:
            problems[member] = error
    if first := next(iter(problems.values()), None):
        raise _MembersMissing(first, list(problems)) if values else first
    return np.array(values)


def _predictor(plan: Plan, lookup: Lookup, end: int, name: str, field: str) -> np.ndarray:
    grids, inputs, wanted_units = plan.grids, plan.recipe.inputs, plan.variables[name].units
    is_derived = field.startswith("vo") and bool(winds_of(field)) and not lookup(field)
    grid = grids.working if inputs.via or is_derived else grids.coarse
    to_grid = functools.partial(regridder_for, target=grid, method="conservative" if inputs.via else inputs.method)

    def read(part: str, part_units: str) -> np.ndarray:
        try:
            return over_period(lookup(part), end, plan.recipe, part_units, to_grid)
        except Incomplete as error:
            raise Incomplete(f"the input {'rain' if part == RAIN else part} {error}") from None

    if is_derived or (field in winds_of(field) and _wind_axes(lookup(field)) != GEOGRAPHIC):
        u, v = (read(part, "m s-1") for part in winds_of(field))
        u, v = rotate_winds(u, v, _wind_axes(lookup(winds_of(field)[0])), grid, grid.crs if is_derived else GEOGRAPHIC)
        values, found_units = (vorticity(u, v, grid), "s-1") if is_derived else (u if field[0] == "u" else v, "m s-1")
        values = units.convert(values, found_units, wanted_units, name)
    else:
        values = read(field, wanted_units)
    if grid is not grids.coarse:
        back = regridder_for(grid, grids.coarse, inputs.method if inputs.via else "nearest")
        values = back(values[back.window])
    if np.isnan(values).all():
        raise Incomplete(f"the input {name} is missing all over the region")
    return values


def _wind_axes(records: Sequence[Record]) -> str:
    """Returns the coordinate system along whose axes a wind's components lie."""
    if not records or not records[0].is_along_grid:
        return GEOGRAPHIC
    if isinstance(records[0].grid, Curvilinear):
        raise InputError(
            f"The winds of {records[0].source} lie along a grid with no mapping. Give eastward and northward ones."
        )
    return records[0].grid.crs
