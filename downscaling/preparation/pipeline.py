"""Makes, resumes or extends a paired dataset, and prepares a forecast's inputs as those of training were."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import xarray as xr
from ml_collections import ConfigDict

from downscaling.cf.times import HOUR, stamp
from downscaling.cf.units import RAIN
from downscaling.data.alignment import check_alignment
from downscaling.data.region import open_regions
from downscaling.data.schema import COARSE_RAIN, TARGET
from downscaling.errors import InputError, in_python_terms
from downscaling.preparation.fields import NO_FILES, NO_INPUTS, NO_LEAD, make_chunk
from downscaling.preparation.plan import (
    Chunk,
    FieldSummary,
    FileSurvey,
    Plan,
    fingerprint_source,
    make_chunks,
    make_plan,
    predictors,
    queries,
    require_fields,
    require_possible,
    survey_file,
)
from downscaling.preparation.recipe import Mismatch, Recipe, grids_of, read_recipe, stored_recipe
from downscaling.preparation.store import Result, Store, remove_dataset
from downscaling.preparation.workers import IN_PROCESS, Workers, open_workers
from downscaling.readers.catalogue import Locations, Source, find_sources, listed
from downscaling.readers.netcdf import OpenDataset, close_files
from downscaling.readers.terrain import read_terrain
from downscaling.runtime import files
from downscaling.runtime.progress import log
from downscaling.runtime.resuming import fingerprint
from downscaling.settings import comma_separated

FILES_AT_ONCE, MOST_LISTED = 8, 4
_PATHS = {"target": "target.paths", "inputs": "inputs.paths", "elevation": "terrain.elevation", "land": "terrain.land"}
_KEYWORDS = (
    "grid.box",
    "grid.resolution",
    "grid.factor",
    "period_hours",
    "inputs.variables",
    "dates",
    "output",
    "workers",
)
Given = Mapping[str, Sequence[Any]]  # Paths, URLs and xarray objects, by the names of `prepare`'s arguments.


def prepare(
    target: Locations | None = None,
    inputs: Locations | None = None,
    *,
    box: Sequence[float] | None = None,
    resolution: float | None = None,
    factor: int | None = None,
    period_hours: int | None = None,
    variables: str | Sequence[str] | None = None,
    dates: str | None = None,
    elevation: Locations | None = None,
    land: Locations | None = None,
    output: str | Path | None = None,
    config: str | Path | ConfigDict | Recipe = "prepare_own_region",
    overrides: Mapping[str, Any] | None = None,
    workers: int | None = 1,
    scheduler: str | None = None,
    report: Callable[[str], None] | None = None,
) -> xr.Dataset:
    """Returns a paired dataset of fine rain and coarse predictors, on nested grids and over the same periods.

    An argument that is not given takes its value from `overrides`, or else from `config`. The account of the work
    goes to the logger "downscaling". Times that are left out are one warning there.

    Args:
        target: The fine rain, as paths, patterns, URLs of Zarr stores or xarray objects, either one or a list.
            Without it the dataset has inputs only. A DataArray that has no name is taken to be rain.
        inputs: The coarse fields, in the same forms.
        box: The outer edges in degrees: south, north, west and east.
        resolution: The side of a fine cell, in degrees.
        factor: The number of fine cells along the side of a coarse cell.
        period_hours: The accumulation period of the result, which must divide 24.
        variables: The names of the predictors, with any pressure level in hPa, such as `["tp", "sp", "u700"]`.
        dates: Ranges of the periods' starts, such as `"2016/2018,2020-06"`.
        elevation: GeoTIFF tiles of elevation, or a model's surface geopotential.
        land: WorldCover's tiles, or a model's land-sea mask.
        output: A NetCDF file to write, resume or extend, from which the result is read lazily. Without it the result
            is held in memory, and the recipe's own `output` is not used.
        config: A recipe's name, such as `"prepare_cooper:uk"`, its file, or a `ConfigDict` from `recipe.base()`.
        overrides: Values for any other fields of the recipe, such as `{"inputs.leads": "6/18"}`.
        workers: The number of processes, or None for one on each core. With several, a script needs a `__main__`
            guard. If any xarray object is given, all the work is done in the calling process.
        scheduler: The address of a Dask cluster to use in place of local processes.
        report: A function, such as `print`, that is given the account of the work in place of the log.

    Raises:
        InputError: If the data cannot make the dataset, or the coarse rain fits clearly better shifted or flipped.
    """
    if not isinstance(dates, str | int | None):  # A pair could be one range or two dates.
        raise InputError(f'dates cannot be {dates!r}. Give text, such as "2016/2020" for a range.')
    sources = zip(_PATHS, (target, inputs, elevation, land), strict=True)
    given = {role: listed(items) for role, items in sources if items is not None}
    fields: dict[str, Any] = {"grid.box": box, "grid.resolution": resolution, "grid.factor": factor, "dates": dates}
    fields |= {"period_hours": period_hours, "inputs.variables": variables, "output": output}
    for role, items in given.items():  # An xarray object stands for the file that it was opened from, if any.
        fields[_PATHS[role]] = dict.fromkeys(
            f"<xarray>{one.encoding.get('source', '')}" if hasattr(one, "encoding") else str(one) for one in items
        )
    fields = {**(overrides or {}), **{name: value for name, value in fields.items() if value is not None}}
    with contextlib.ExitStack() as stack:
        if not isinstance(config, Recipe):  # The command gives a checked recipe, and its errors keep its own options.
            stack.enter_context(in_python_terms(*_KEYWORDS))
        if is_temporary := not fields.get("output"):
            fields["output"] = Path(stack.enter_context(tempfile.TemporaryDirectory()), "prepared.nc")
        recipe = read_recipe(config, fields)
        stack.callback(close_files)  # Otherwise the caller could not overwrite the files that were read.
        path = prepare_and_check(recipe, stack.enter_context(open_workers(workers, scheduler)), given, report)
        # With its usual lock, xarray shares handles by path, so a file that was extended would seem unchanged. Two
        # separate handles on one file can crash netCDF4, but h5netcdf allows them and has h5py's own lock.
        dataset = (xr.load_dataset if is_temporary else xr.open_dataset)(path, engine="h5netcdf", lock=False)
    for encoding in [dataset.encoding, *(one.encoding for one in dataset.variables.values())] if is_temporary else []:
        encoding.pop("source", None)
    return dataset


def prepare_and_check(recipe: Recipe, workers: Workers, given: Given, report: Callable[[str], None] | None) -> Path:
    tell, warn = report or log.info, report or log.warning
    account, path = run_recipe(recipe, workers, given), Path(recipe.output).expanduser()
    (warn if re.search("(?m)^(Left out|Kept as NaN|Skipped)", account) else tell)(account)
    (region,) = open_regions([path])
    with contextlib.closing(region):
        tell(f"{path}: {region.grid.describe()}.")
        if not {TARGET, COARSE_RAIN} <= set(region.files[0].dataset):
            return path
        alignment = check_alignment(region)
    if alignment.fault and recipe.on_misalignment == "stop":
        raise InputError(
            f"The dataset is not fit for training. {alignment} Check the files' times and coordinates, and "
            "config.day_start. If they are right, set --config.on_misalignment=warn. Any output file has been written."
        )
    (warn if alignment.fault else tell)(str(alignment))
    return path


def run_recipe(
    recipe: Recipe, workers: Workers, given: Given, is_forecast: bool = False, allows_holes: bool = True
) -> str:
    """Writes `recipe.output`, and returns an account of its times.

    `given` replaces the recipe's own paths. In a forecast, no member may lack a field. Unless `allows_holes`, it is an
    error if the files have only some of the fields for a time that lies between others.
    """
    require_possible(recipe)
    paths = {role: given.get(role, comma_separated(attrgetter(name)(recipe))) for role, name in _PATHS.items()}
    target, inputs, elevation, land = (find_sources(items, role) if items else [] for role, items in paths.items())
    path = Path(recipe.output).expanduser()
    if any(isinstance(one, OpenDataset) and not re.match("(?!memory:).", one.url) for one in target + inputs):
        workers = IN_PROCESS  # Other processes cannot see this one's memory.
    with files.exclusively(path):
        of_inputs, held = _survey(recipe, inputs, workers, "inputs")
        of_target, held_rain = _survey(recipe, target, workers, "target") if target else ([], {})
        plan = dataclasses.replace(make_plan(recipe, of_target, of_inputs, held), needs_all_members=is_forecast)
        surveys = of_target + of_inputs
        terrain = {fingerprint_source(file, "elevation") for file in elevation}
        terrain |= {fingerprint_source(file, "land") for file in land}
        store = Store(path, plan, terrain | {survey.fingerprint for survey in surveys})
        chunks, damage = make_chunks(plan, of_target, of_inputs), [note for survey in surveys for note in survey.damage]
        if terrain and not store.has("terrain", terrain):
            log.info("Reading the terrain.")
            static = read_terrain(elevation, land, plan.grids.fine, recipe.terrain.method)
            store.add("terrain", (), terrain, Result(static=static))
        if plan.shared and len(plan.members) > 1:
            log.info("Every member takes %s from member 0, since no other has it.", ", ".join(sorted(plan.shared)))
        remaining = [chunk for chunk in chunks if not store.has(chunk.key, chunk.fingerprints)]
        if len(remaining) < len(chunks):
            log.info("%d of %d chunks are already done.", len(chunks) - len(remaining), len(chunks))
        has_objects = any(isinstance(one, OpenDataset) and not one.url for one in target + inputs)
        if has_objects and (count := len(store.places.keys() & {end for chunk in remaining for end in chunk.ends})):
            log.warning("Warning: up to %d times of %s are made again, from the xarray objects given now.", count, path)
        for chunk, result in workers.run(functools.partial(make_chunk, plan), remaining, "Preparing"):
            store.add(chunk.key, chunk.ends, chunk.fingerprints, result)
            damage += result.damage
        account = _account(plan, store, chunks, damage)
        if not store.places.keys() - store.notes.keys():
            raise _nothing_complete(recipe, account, [*held.items(), *held_rain.items()])
        store.finish()
        if not allows_holes:
            _require_no_holes(plan, store)
    return account


def _nothing_complete(recipe: Recipe, account: str, held: Sequence[tuple[str, FieldSummary]]) -> InputError:
    examples = "; ".join(f"{name}: {summary.example}" for name, summary in held[-MOST_LISTED:])
    leads = f" Its leads are {recipe.inputs.leads} hours, which --config.inputs.leads=LOW/HIGH changes."
    return Mismatch(
        f"No period of {recipe.period_hours} hours is complete. {account} The files have periods such as these: "
        f"{examples}. One of the recipe's periods starts at {recipe.day_start:02d} UTC."
        f"{leads * bool(recipe.inputs.leads)} Give files that fill its periods.",
        "change --config.period_hours, --config.day_start or --config.inputs.snapshot_hours",
    )


def _require_no_holes(plan: Plan, store: Store) -> None:
    """Raises `InputError` for unfilled periods that the files reach beyond. Times that merely lie apart are fine."""
    period = plan.recipe.period_hours * HOUR

    def is_unfilled(end: int) -> bool:
        return end not in store.places and store.notes.get(end, NO_INPUTS) not in (NO_INPUTS, NO_LEAD)

    # A run may begin or end within one period. Only the recipe's leads can show that more is missing at its start.
    firsts = [(min(store.places), -period)] if plan.recipe.inputs.leads else []
    for end, step in [*firsts, *((end, period) for end in sorted(store.places))]:
        holes = sorted(itertools.takewhile(is_unfilled, itertools.count(end + step, step)))
        if len(holes) > 1 or (holes and holes[0] + step in store.places):
            raise InputError(
                f"The inputs are incomplete for {_describe_ends(holes, plan)}: {store.notes[holes[0]]}. Download "
                "what is missing, or continue without those times by adding --allow=missing-times."
            )


def _survey(
    recipe: Recipe, paths: Sequence[Source], workers: Workers, role: str
) -> tuple[list[FileSurvey], dict[str, FieldSummary]]:
    grids, is_target = grids_of(recipe.grid, recipe.inputs.via), role == "target"
    region, query = grids.fine if is_target else grids.coarse, queries(recipe)[not is_target]
    fields = [RAIN] if is_target else list(predictors(recipe.inputs.variables).values())
    survey = functools.partial(survey_file, query, region, role, recipe.on_damage == "skip")
    groups = [paths[start : start + FILES_AT_ONCE] for start in range(0, len(paths), FILES_AT_ONCE)]
    results = workers.run(functools.partial(_apply_to_each, survey), groups, f"Surveying the {role}")
    surveys = sorted((one for _, found in results for one in found), key=lambda one: Path(str(one.path)))
    return surveys, require_fields(surveys, fields, region, query, recipe.period_hours)


def _apply_to_each(survey: Callable[[Source], FileSurvey], paths: Sequence[Source]) -> list[FileSurvey]:
    return list(map(survey, paths))


def _account(plan: Plan, store: Store, chunks: Sequence[Chunk], damage: Sequence[str]) -> str:
    groups = collections.defaultdict(list)
    current = {end for chunk in chunks for end in chunk.ends if chunk.reaches(end)} - store.kept
    first, last = min(store.places, default=-math.inf), max(store.places, default=math.inf)
    for end in sorted(store.places.keys() | store.notes.keys()):
        note = store.notes.get(end)
        if end in store.places:
            used = "Used" if end in current else "Kept from an earlier run, whose files or dates are no longer given"
            groups["Kept as NaN" if note else used, note].append(end)
        elif plan.recipe.dates or first < end < last or NO_FILES not in str(note):  # Others were only tried.
            groups["Left out", note].append(end)
    lines = [
        f"{verdict}{f', since {note}' if note else ''}: {_describe_ends(ends, plan)}."
        for (verdict, note), ends in sorted(groups.items(), key=lambda group: group[0][0] != "Used")
    ]
    return "\n".join([*lines, *(f"Skipped: {note}" for note in damage)])


def _describe_ends(ends: Sequence[int], plan: Plan) -> str:
    period = plan.recipe.period_hours * HOUR
    runs = [[end for _, end in run] for _, run in itertools.groupby(enumerate(ends), lambda n: n[1] - n[0] * period)]
    texts = [" to ".join(stamp(end, plan.calendar) for end in dict.fromkeys([run[0], run[-1]])) for run in runs]
    if len(texts) > MOST_LISTED:
        texts[MOST_LISTED - 1 : -1] = [f"{len(texts) - MOST_LISTED} more ranges"]
    return f"{len(ends):,} period{'s' * (len(ends) > 1)}, ending {', '.join(texts)}"


@contextlib.contextmanager
def prepared_inputs(
    recipes: Mapping[str, str],
    region: str | None,
    used: Sequence[str],
    patterns: Sequence[Any],
    output: Path,
    overrides: Mapping[str, str] | None = None,
    allows_holes: bool = False,
) -> Iterator[Path]:
    """Yields the path of a paired dataset of the `used` predictors, which is beside `output` until the block ends.

    If the job is stopped or killed, the dataset stays there, so that the same command resumes it.
    """
    if region not in recipes and (region or len(recipes) != 1):
        raise InputError(f"The model has recipes for the regions {', '.join(recipes)}. Choose one with --region=NAME.")
    recipe, paths = stored_recipe(recipes[region or next(iter(recipes))], overrides or {}), find_sources(patterns)
    variables = [name for name in predictors(recipe.inputs.variables) if {name, f"{name}_spread"} & set(used)]
    if not variables:
        raise InputError(f"The model's recipe makes none of its predictors, {used}. Give inputs as a paired dataset.")
    key = fingerprint(recipe.treatment(), used, [fingerprint_source(path, "inputs") for path in paths])
    path = output.with_name(f".{output.name}.inputs-{key}.nc")
    inputs = dataclasses.replace(recipe.inputs, variables=",".join(variables))
    recipe = dataclasses.replace(recipe, inputs=inputs, output=str(path))
    try:
        log.info(run_recipe(recipe, IN_PROCESS, {"inputs": patterns}, is_forecast=True, allows_holes=allows_holes))
        yield path
    except InputError as error:
        remove_dataset(path)
        if isinstance(error, Mismatch):
            raise InputError(error.message) from error
        raise
    remove_dataset(path)
