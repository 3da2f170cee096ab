"""`compare`: applies every trained model to every region, and evaluates them together."""

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from downscaling.cf.declaration import FIELDS
from downscaling.cf.periods import same_period
from downscaling.config import flatten, override
from downscaling.data.region import Region, fingerprint_predictors, fingerprint_values, join, same_place
from downscaling.data.splits import within
from downscaling.errors import InputError
from downscaling.evaluation.results import Task, run_tasks
from downscaling.evaluation.scoring import Forecast, RegionScoring, plan_scoring
from downscaling.evaluation.tables import OWN_INPUTS
from downscaling.experiment.inputs import open_data
from downscaling.experiment.stages import Experiment
from downscaling.experiment.workdir import CHANGEABLE, Workdir
from downscaling.forecasting.model import Model
from downscaling.forecasting.storage import load
from downscaling.forecasting.writing import FINGERPRINT, forecast_fingerprint, is_current, write_forecast
from downscaling.runtime import cluster, files
from downscaling.runtime.progress import log
from downscaling.runtime.resuming import fingerprint
from downscaling.settings import BASELINES, RESERVED_NAMES, EvaluateSettings

RECORD = "comparison.json"

type Inputs = dict[str, tuple[ComparedModel, Region]]  # By its name in the results, each model with its inputs.


def compare(roots: Sequence[Path], folder: Path | None, overrides: Mapping[str, str], scores: bool = True) -> None:
    """Writes one report with its tables. Without `scores` it only draws the forecasts that are missing.

    `overrides` are for `sample.*` and `evaluate.*`, whose other values are those of the first work directory.
    """
    if "evaluate.ablation" in overrides:
        raise InputError("A comparison trains no ablation. Give an experiment's folder ablation/ as one more model.")
    workdirs = name_workdirs(roots)
    joined = "+".join(workdirs)
    folder = folder or Path("runs", f"compare-{joined if len(joined) <= 80 else _shortened(list(workdirs))}")
    with contextlib.ExitStack() as stack:
        compared = []
        for name, root in workdirs.items():
            compared.append(cluster.leader_first(functools.partial(ComparedModel.open, name, root, overrides)))
            if experiment := compared[-1].experiment:
                stack.callback(experiment.data.close)
        if not (experiments := {one.name: one.experiment for one in compared if one.experiment}):
            raise InputError(f"{roots[0]} is only a model, with no data to test it on. Add a whole work directory.")
        stack.enter_context(cluster.held_by_leader(lambda: _claim(folder, workdirs)))
        notes: list[str] = []
        plans = cluster.leader_first(lambda: _plan(compared, list(experiments.values()), notes))
        cluster.by_leader(lambda: _begin(folder, workdirs))
        tasks = [_task(scoring, inputs, folder) for scoring, inputs in plans]
        if not scores:
            return
        warnings = [f"{name}: {warning}" for name, one in experiments.items() for warning in one.warnings]
        with run_tasks(tasks, folder, {one.name: one.model for one in compared}, notes, warnings) as evaluation:
            if evaluation:
                print(f"Scores on the test split:\n\n{evaluation}")
                evaluation.write(folder)


@dataclasses.dataclass(frozen=True, eq=False)
class ComparedModel:
    """A model with its name in the results, and its experiment unless the user gave only the folder `model/`."""

    name: str
    model: Model
    experiment: Experiment | None

    @classmethod
    def open(cls, name: str, root: Path, overrides: Mapping[str, str]) -> "ComparedModel":
        model, workdir = load(root), Workdir(root)
        if not workdir.record.exists():
            return cls(name, model, None)
        config = override(workdir.saved_config(model.family), overrides)
        try:
            data = open_data(config, workdir)
        except InputError as error:
            raise InputError(
                f"Cannot open the data of {root}. {error} If it has moved, run that experiment with --mode=sample and "
                f"its new --config.data.paths; or compare {workdir.model} alone."
            ) from error
        record = data.record
        try:
            workdir.check_data(record)
        except InputError as error:  # Its own advice is for training.
            raise InputError(
                f"The data of {root} has changed since it was trained. Restore it, or compare {workdir.model} alone."
            ) from error
        return cls(name, (experiment := Experiment(config, workdir, data)).load(), experiment)

    def own_test_times(self, place: Region) -> Region | None:
        """Returns the times that its experiment forecasts at that place, if it was trained there."""
        tested = self.experiment.times("test") if self.experiment else []
        return next((region for region in tested if same_place(region.files[0], place.files[0])), None)

    def has_seen(self, region: Region) -> np.ndarray:
        return within(region.stamps, self.model.dates_seen(region.grid)["any"])

    def method(self, *ignored: str) -> Hashable:
        """Returns a fingerprint of how it was trained, apart from its data and the `ignored` settings."""
        if not self.experiment:
            return self.name
        ignored = (*ignored, *CHANGEABLE, "data.synthetic_regions")
        fields = {k: v for k, v in flatten(self.experiment.config.to_dict()).items() if not k.startswith(ignored)}
        length = self.model.history["steps"], self.model.history["patience"]
        return fingerprint(self.model.family.name, fields, length, self.model.sampling)

    def forecast(self, dataset: Region, scoring: RegionScoring, folder: Path, name: str) -> Forecast:
        """Returns the experiment's own forecast if that is current and has enough, or else one that is drawn now."""
        model, region, members = self.model, scoring.region, scoring.members
        inputs, own = _at(dataset, region), self.own_test_times(region)
        has_all = own and own.files == inputs.files and np.isin(inputs.stamps, own.stamps).all()
        if self.experiment and own and has_all and (path := self.experiment.current_forecast(model, own, members)):
            log.info("Using %s.", path)
            return Forecast.in_files({path: own}, scale=own.target.scale / region.target.scale)
        path, draw = folder / "forecasts" / name / f"{region.name}.nc", (members, model.history["seed"])
        static = {key: unit for key, unit in model.schema.static.items() if key in inputs.static_units}
        values = fingerprint_values(inputs, model.schema.predictors, static, folder / "cache")
        if not is_current(path, wanted := forecast_fingerprint(model, inputs, values, *draw, region.target.units)):
            write_forecast(path, model, inputs, *draw, region.target.units, {FINGERPRINT: wanted})
        return Forecast.in_files({path: inputs})


def name_workdirs(roots: Sequence[Path]) -> dict[str, Path]:
    """Names each by the shortest end of its path that tells it apart. One that is given twice counts once."""
    paths = list(dict.fromkeys(root.resolve() for root in roots))
    parts = [path.parts[:-1] if path.name == "model" else path.parts for path in paths]
    names = [files.safe_name(part[-1]) for part in parts]
    for length in range(2, max(map(len, parts)) + 1):
        counts = collections.Counter([*names, *RESERVED_NAMES])
        names = [
            files.safe_name("-".join(part[-length:])) if counts[name] > 1 or name.endswith(OWN_INPUTS) else name
            for name, part in zip(names, parts, strict=True)
        ]
    if len({*names, *BASELINES}) < len(paths) + len(BASELINES) or any(name.endswith(OWN_INPUTS) for name in names):
        raise InputError(f"The work directories need names of their own, in letters and digits: got {names}.")
    return dict(zip(names, paths, strict=True))


def _plan(
    compared: Sequence[ComparedModel], experiments: Sequence[Experiment], notes: list[str]
) -> list[tuple[RegionScoring, Inputs]]:
    """Checks all that can be checked before anything is drawn, and adds to `notes` what it had to decide.

    The dataset of each region is that of the first model that was trained there.
    """
    members, settings = min(one.settings.sample.members for one in experiments), experiments[0].settings.evaluate
    hosts: dict[str, tuple[Experiment, Region]] = {}
    for one in compared:
        for times in one.experiment.times("test") if one.experiment else []:
            if one.experiment and not any(same_place(times.files[0], known.files[0]) for _, known in hosts.values()):
                hosts[f"{times.name}-{one.name}" if times.name in hosts else times.name] = one.experiment, times
    return [_plan_region(name, *host, compared, members, settings, notes) for name, host in hosts.items()]


def _plan_region(
    name: str,
    host: Experiment,
    times: Region,
    compared: Sequence[ComparedModel],
    members: int,
    settings: EvaluateSettings,
    notes: list[str],
) -> tuple[RegionScoring, Inputs]:
    inputs: Inputs = {}
    earlier_notes, is_unseen = len(notes), np.ones(len(times), bool)
    for one in compared:
        try:
            inputs |= {key: (one, dataset) for key, dataset in _choose_inputs(one, times, notes).items()}
        except InputError as error:
            notes.append(f"{one.name} is not tested in {name}. {error}")
            log.info("%s", notes[-1])
            continue
        if count := sum(seen := one.has_seen(times)):
            notes.append(f"{count} of the {len(times)} test times of {name} are left out: {one.name} has seen them.")
            is_unseen &= ~seen
    if not is_unseen.any() or not inputs:
        causes = " ".join(notes[earlier_notes:])
        raise InputError(f"Nothing is left to score in {name}. {causes} Give the models the same test split.")
    known = sorted({key for one, _ in inputs.values() for key in one.model.schema.predictors})
    predictors = {key: times.predictor_units[key] for key in known if all(key in f.predictors for f in times.files)}
    external = {field: getattr(host.settings.evaluate, field) for field in ("forecasts", "leads", *FIELDS)}
    training, settings = host.data.regions[times.name]["train"], dataclasses.replace(settings, **external)
    scoring = plan_scoring(times[is_unseen], training, predictors, members, settings, list(inputs))
    return dataclasses.replace(scoring, region=dataclasses.replace(scoring.region, name=name)), inputs


def _choose_inputs(one: ComparedModel, times: Region, notes: list[str]) -> dict[str, Region]:
    """Returns a model's inputs in a region, by name. If it was trained there on others, it also gets its own."""
    name, model, predictors = one.name, one.model, one.model.schema.predictors
    if one.has_seen(times).all():
        raise InputError("It has seen all the test times.")
    if model.schema.factor != times.grid.factor:
        raise InputError(f"Its factor is {model.schema.factor}, and the region's is {times.grid.factor}.")
    if not same_period(*(periods := (model.schema.target.implied_period, times.target.implied_period))):
        raise InputError(f"Its rain is over {periods[0]:g} hours, and the region's is over {periods[1]:g}.")
    shared, own = times, one.own_test_times(times)
    if any(domain.grid.matches(times.grid) for domain in model.domains.values()):  # It keeps its own static fields.
        shared = dataclasses.replace(times, files=tuple(file.without(file.static) for file in times.files))
    if not own or len(own := _at(own, times)) < len(times) or own.case_labels != times.case_labels:
        model.check(shared)
        if own is not None:
            notes.append(f"{name} is driven by {times.source}, since its own data lacks some of the times or leads.")
        return {name: shared}
    model.check(own)
    if not all(key in file.predictors for key in predictors for file in times.files):
        notes.append(f"{name} is driven by {own.source}, which has all its predictors.")
    elif own.files != times.files and len({fingerprint_predictors(r, predictors) for r in (own, times)}) > 1:
        model.check(shared)
        notes.append(f"{name} was trained on other inputs than those of {times.name}. {name}{OWN_INPUTS} has its own.")
        return {name: shared, name + OWN_INPUTS: own}
    return {name: own}


def _task(scoring: RegionScoring, inputs: Inputs, folder: Path) -> Task:
    """Draws a region's forecasts, and finds the models that were trained there and differ in only one way."""
    forecasts = {name: one.forecast(dataset, scoring, folder, name) for name, (one, dataset) in inputs.items()}
    local = [one for name, (one, _) in inputs.items() if name == one.name and one.own_test_times(scoring.region)]

    def weather(one: ComparedModel) -> Hashable:  # The transforms hold the statistics of the predictors.
        return fingerprint(one.model.transforms.predictors, list(one.model.history["dates_seen"].values()))

    static = {one.name: fingerprint([domain.static for domain in one.model.domains.values()]) for one in local}
    alike = _groups(local, lambda one: (one.method(), weather(one)))
    orographies = [names for names in alike if len({static[name] for name in names}) == len(names)]
    repeats = _groups(
        local, lambda one: (one.method("seed"), one.experiment and fingerprint(one.experiment.data.record))
    )
    variants = {name for names in orographies + repeats for name in names[1:]}
    featured = [one.name for one in local if one.name not in variants]
    featured += [name for name, (one, _) in inputs.items() if not one.experiment]
    return Task(scoring, forecasts, featured, groups=(orographies, repeats))


def _groups(compared: Sequence[ComparedModel], key: Callable[[ComparedModel], Hashable]) -> list[list[str]]:
    """Returns the names of the models in each group of two or more that have the same key."""
    groups = collections.defaultdict(list)
    for one in compared:
        groups[key(one)].append(one.name)
    return [names for names in groups.values() if len(names) > 1]


def _at(dataset: Region, times: Region) -> Region:
    """Returns whichever of these times the dataset's files have."""
    whole = join(dataset.name, dataset.files)
    return whole[np.isin(whole.stamps, times.stamps)]


@contextlib.contextmanager
def _claim(folder: Path, workdirs: Mapping[str, Path]) -> Iterator[None]:
    """Locks the folder, which must be new or hold a comparison of some of the same models."""
    record = folder / RECORD
    is_ours = record.exists() and set(files.read_json(record).get("workdirs", ())) & set(_relative(workdirs, folder))
    if not is_ours and folder.exists() and any(path.name != ".lock" for path in folder.iterdir()):
        raise InputError(f"{folder} holds other files, or a comparison of other models. Choose another --output.")
    with files.lock(folder / ".lock", f"Another job is using {folder}. Wait for it, or choose another --output."):
        yield


def _begin(folder: Path, workdirs: Mapping[str, Path]) -> None:
    """Removes earlier results before it changes the record, so that a stopped run cannot leave them under it."""
    for results in folder, folder / "figures":
        files.replace_listed(results, {})
    files.write_json(folder / RECORD, {"workdirs": _relative(workdirs, folder)})


def _relative(workdirs: Mapping[str, Path], folder: Path) -> list[str]:
    return [os.path.relpath(path, folder.resolve()) for path in workdirs.values()]


def _shortened(names: Sequence[str]) -> str:
    return f"{names[0][:50]}+{fingerprint(names)[:8]}"
