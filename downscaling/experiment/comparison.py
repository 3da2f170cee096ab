"""The trained models of a comparison, and how they are related.

Which regions a comparison has, which times are fair in each, and which inputs each model gets there.

From work directories to one report, and the tables of Cooper et al. as CSV.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from downscaling.cf.declaration import FIELDS
from downscaling.cf.periods import same_period
from downscaling.config import flatten, override
from downscaling.data.region import Region, fingerprint_predictors, fingerprint_values, join, same_place
from downscaling.data.splits import spans_of, within
from downscaling.data.transforms import fields_of
from downscaling.errors import InputError
from downscaling.evaluation import cooper2023, tables
from downscaling.evaluation.scorecard import Scorecard
from downscaling.evaluation.scoring import UNFINISHED, Forecast, RegionScoring, plan_scoring
from downscaling.experiment import stages
from downscaling.experiment.stages import Experiment
from downscaling.experiment.workdir import CHANGEABLE, Workdir
from downscaling.forecasting.model import Model
from downscaling.forecasting.storage import load_model
from downscaling.forecasting.writing import forecast_fingerprint, is_current, write_forecast
from downscaling.runtime import cluster, files
from downscaling.runtime.progress import log
from downscaling.runtime.resuming import fingerprint
from downscaling.settings import BASELINES, EvaluateSettings
from downscaling.training import fine_tuning
from downscaling.training.logs import read_log

OWN_INPUTS = "_own_inputs"

RECORD = "comparison.json"


@dataclasses.dataclass(frozen=True, eq=False)
class ComparedModel:
    name: str
    model: Model
    experiment: Experiment | None  # None if there is only `model/`.

    def own_test_times(self, place: Region) -> Region | None:
        """Those that it forecasts by itself, if it was trained there."""
        tested = self.experiment.times("test") if self.experiment else []
        return next((region for region in tested if same_place(region.first, place.first)), None)

    def has_seen(self, region: Region) -> list[bool]:
        """For each time: was it trained on, anywhere, or validated on in an area that overlaps?

        A checkpoint that was chosen on distant weather knows nothing of this region's, and the years of Cooper et al.
        need that much.
        """
        spans = []
        for site, seen in self.model.history["dates_seen"].items():
            spans += spans_of(seen["train"])
            spans += spans_of(seen["validation"]) if self.model.sites[site].grid.may_overlap(region.grid.bounds) else []
        return (within(region.stamps, spans) | fine_tuning.was_seen_before(self.model, region)).tolist()

    def recipe(self, *ignored: str) -> Hashable:
        """How it was trained, its data apart."""
        if not self.experiment:
            return self.name
        ignored = (*ignored, *CHANGEABLE, "data.synthetic_regions")
        fields = {k: v for k, v in flatten(self.experiment.config.to_dict()).items() if not k.startswith(ignored)}
        length = self.model.history["steps"], self.model.history.get("patience", 0)
        return fingerprint(self.model.family.name, fields, length, self.model.sampling)


def open_compared_model(name: str, root: Path, overrides: Mapping[str, str]) -> ComparedModel:
    model, workdir = load_model(root), Workdir(root)
    if not workdir.record.exists():
        return ComparedModel(name, model, None)
    config = override(workdir.saved_config(model.family), overrides)
    try:
        study = stages.open_data(config.settings, workdir)
    except InputError as error:
        raise InputError(
            f"Cannot open the data of {root}. {error} If it has moved, run that experiment with --mode=sample and "
            f"its new --config.data.paths; or compare {workdir.model} alone."
        ) from error
    identity = study.identity
    try:
        workdir.check_data(identity)
    except InputError as error:  # Its advice is for training.
        raise InputError(
            f"The data of {root} has changed since it was trained. Restore it, or compare {workdir.model} alone."
        ) from error
    model = dataclasses.replace(model, sampling=config.sections.get("sampler"))  # It may have changed since training.
    return ComparedModel(name, model, Experiment(config, workdir, study))


def name_workdirs(roots: Sequence[Path]) -> dict[str, Path]:
    """By the shortest ends of their paths that tell them apart. One that is given twice counts once."""
    paths = list(dict.fromkeys(root.resolve() for root in roots))
    parts = [path.parts[:-1] if path.name == "model" else path.parts for path in paths]
    names = [files.safe_name(part[-1]) for part in parts]
    for length in range(2, max(map(len, parts)) + 1):
        counts = collections.Counter([*names, *BASELINES, "observed"])
        names = [
            files.safe_name("-".join(part[-length:])) if counts[name] > 1 or name.endswith(OWN_INPUTS) else name
            for name, part in zip(names, parts, strict=True)
        ]
    if len({*names, *BASELINES}) < len(paths) + len(BASELINES) or any(name.endswith(OWN_INPUTS) for name in names):
        raise InputError(f"The work directories need names of their own, in letters and digits: got {names}.")
    return dict(zip(names, paths, strict=True))


def repeats(entries: Sequence[ComparedModel]) -> list[list[ComparedModel]]:
    """The groups whose members differ in their seed alone."""
    return groups(entries, lambda e: (e.recipe("seed"), e.experiment and fingerprint(e.experiment.study.fingerprints)))


def groups(entries: Sequence[ComparedModel], key: Callable[[ComparedModel], Hashable]) -> list[list[ComparedModel]]:
    """Those of two or more with one key, in the order given."""
    keys = [key(entry) for entry in entries]
    found = (list(itertools.compress(entries, (other == one for other in keys))) for one in dict.fromkeys(keys))
    return [group for group in found if len(group) > 1]


class Runner(NamedTuple):
    """A model, and the dataset that drives it."""

    entry: ComparedModel
    inputs: Region


@dataclasses.dataclass(frozen=True)
class Contest:
    """Of one region, whose dataset is that of the first model to have been trained there."""

    trial: RegionScoring
    runners: dict[str, Runner]  # By their names in the results.
    notes: list[str]
    folder: Path  # Of the comparison.

    def forecast(self, name: str) -> Forecast:
        """The model's own file, if that is current and has enough; or else one that is drawn now."""
        (entry, dataset), region, members = self.runners[name], self.trial.region, self.trial.members
        inputs, own = _at(dataset, region), entry.own_test_times(region)
        has_all = own and own.files == inputs.files and np.isin(inputs.stamps, own.stamps).all()
        if (
            entry.experiment
            and own
            and has_all
            and (path := entry.experiment.current_forecast(entry.model, own, members))
        ):
            log.info("Using %s.", path)
            return Forecast.in_file(path, own, own.first.rain_scale / region.first.rain_scale)
        model, path = entry.model, self.folder / "forecasts" / name / f"{region.name}.nc"
        static = {key: unit for key, unit in fields_of(model.transforms.static).items() if key in inputs.first.static}
        data = fingerprint_values(inputs, fields_of(model.transforms.predictors), static, self.folder / "cache")
        request = forecast_fingerprint(model, inputs, data, members, model.history["seed"], region.rain_units)
        if not is_current(path, request):
            write_forecast(path, model, inputs, members, model.history["seed"], region.rain_units, {"request": request})
        return Forecast.in_file(path, inputs)

    def at_home(self) -> list[ComparedModel]:
        """The models that were trained here."""
        entries = (runner.entry for name, runner in self.runners.items() if name == runner.entry.name)
        return [entry for entry in entries if entry.own_test_times(self.trial.region)]

    def orography_groups(self) -> list[list[ComparedModel]]:
        """The models that were trained here alike, on the same weather, and differ in their static fields."""

        def static(entry: ComparedModel) -> Hashable:
            return tuple(site.static.tobytes() for site in entry.model.sites.values())

        def all_else(entry: ComparedModel) -> Hashable:
            periods = [list(seen.values()) for seen in entry.model.history["dates_seen"].values()]
            return entry.recipe(), fingerprint(entry.model.transforms.predictors, periods)  # They hold its statistics.

        return [group for group in groups(self.at_home(), all_else) if len(set(map(static, group))) == len(group)]


def plan_contests(
    entries: Sequence[ComparedModel], members: int, settings: EvaluateSettings, folder: Path
) -> list[Contest]:
    """Checks all that can be checked before anything is drawn."""
    hosts: dict[str, tuple[Experiment, Region]] = {}
    for entry in entries:
        for times in entry.experiment.times("test") if entry.experiment else []:
            if entry.experiment and not any(same_place(times.first, known.first) for _, known in hosts.values()):
                hosts[f"{times.name}-{entry.name}" if times.name in hosts else times.name] = entry.experiment, times
    return [_plan(name, *host, entries, members, settings, folder) for name, host in hosts.items()]


def _plan(
    name: str,
    host: Experiment,
    times: Region,
    entries: Sequence[ComparedModel],
    members: int,
    settings: EvaluateSettings,
    folder: Path,
) -> Contest:
    runners, notes, is_fair = dict[str, Runner](), [], np.ones(len(times), bool)
    for entry in entries:
        try:
            found, note = _runners(entry, times)
        except InputError as error:
            notes.append(f"{entry.name} is not tried in {name}. {error}")
            log.info("%s", notes[-1])
            continue
        runners |= found
        notes += [note] if note else []
        if count := sum(seen := entry.has_seen(times)):
            notes.append(f"{count} of the {len(times)} test times of {name} are left out: {entry.name} has seen them.")
            is_fair &= np.logical_not(seen)
    if not is_fair.any() or not runners:
        raise InputError(f"Nothing is left to score in {name}. {' '.join(notes)} Give the models one test period.")
    known = {key: unit for runner in runners.values() for key, unit in _predictors(runner.entry).items()}
    predictors = {k: times.first.predictors[k] for k in sorted(known) if all(k in f.predictors for f in times.files)}
    own = host.settings.evaluate
    settings = dataclasses.replace(settings, **{name: getattr(own, name) for name in ("forecasts", "leads", *FIELDS)})
    training, region = host.study.regions[times.name]["train"], times[is_fair]
    trial = plan_scoring(region, training, predictors, members, settings, list(runners))
    return Contest(
        dataclasses.replace(trial, region=dataclasses.replace(trial.region, name=name)), runners, notes, folder
    )


def _runners(entry: ComparedModel, times: Region) -> tuple[dict[str, Runner], str]:
    """By name, with any note. A model that was trained here on other inputs is also run on its own."""
    model, predictors = entry.model, _predictors(entry)
    if all(entry.has_seen(times)):
        raise InputError("It has seen all the test times.")
    if model.factor != times.grid.factor:
        raise InputError(f"Its factor is {model.factor}, and the region's {times.grid.factor}.")
    periods = model.implied_period, times.first.implied_period
    if not same_period(*periods):
        raise InputError(f"Its rain is over {periods[0]:g} hours, and the region's over {periods[1]:g}.")
    is_at_home = any(site.grid.matches(times.grid) for site in model.sites.values())
    shared, own = _without_static(times) if is_at_home else times, entry.own_test_times(times)
    if not own or len(own := _at(own, times)) < len(times) or own.first.case_labels != times.first.case_labels:
        model.check(shared)
        note = f"{entry.name} is driven by {times.source}, since its own data lacks some of the times or leads."
        return {entry.name: Runner(entry, shared)}, "" if own is None else note
    model.check(own)
    if not all(name in file.predictors for name in predictors for file in times.files):
        return {
            entry.name: Runner(entry, own)
        }, f"{entry.name} is driven by {own.source}, which has all its predictors."
    if own.files == times.files or fingerprint_predictors(own, predictors) == fingerprint_predictors(times, predictors):
        return {entry.name: Runner(entry, own)}, ""
    model.check(shared)
    note = f"{entry.name} was trained on other inputs than those of {times.name}. {entry.name}{OWN_INPUTS} has its own."
    return {entry.name: Runner(entry, shared), entry.name + OWN_INPUTS: Runner(entry, own)}, note


def _without_static(region: Region) -> Region:
    """So that a model takes those that it was trained with."""
    return dataclasses.replace(region, files=tuple(file.without(file.static) for file in region.files))


def _at(dataset: Region, times: Region) -> Region:
    """Whichever of these times its files have."""
    whole = join(dataset.name, dataset.files)
    return whole[np.isin(whole.stamps, times.stamps)]


def _predictors(entry: ComparedModel) -> dict[str, str]:
    return dict(fields_of(entry.model.transforms.predictors))


def compare(roots: Sequence[Path], folder: Path | None, overrides: Mapping[str, str], scores: bool = True) -> None:
    """`overrides` are for `sample.*` and `evaluate.*`, whose other values are those of the first work directory.

    Without `scores` it only draws the forecasts that are missing.
    """
    if "evaluate.ablation" in overrides:
        raise InputError("A comparison trains no ablation. Give an experiment's folder ablation/ as one more model.")
    workdirs = name_workdirs(roots)
    folder = folder or Path("runs", f"compare-{_joined(list(workdirs))}")
    with contextlib.ExitStack() as stack:
        entries = []
        for name, root in workdirs.items():
            entries.append(cluster.leader_first(functools.partial(open_compared_model, name, root, overrides)))
            if experiment := entries[-1].experiment:
                stack.callback(experiment.study.close)
        if not (experiments := [entry.experiment for entry in entries if entry.experiment]):
            raise InputError(f"{roots[0]} is a bare model, with no data to try it on. Add a whole work directory.")
        members = min(experiment.settings.sample.members for experiment in experiments)
        settings = experiments[0].settings.evaluate
        stack.enter_context(cluster.held_by_leader(lambda: _claim(folder, workdirs)))
        contests = cluster.leader_first(lambda: plan_contests(entries, members, settings, folder))
        cluster.by_leader(lambda: _begin(folder, workdirs))
        forecasts = [{name: contest.forecast(name) for name in contest.runners} for contest in contests]
        if not scores:
            return
        cards = [c.trial.score(models, folder / UNFINISHED) for c, models in zip(contests, forecasts, strict=True)]
        cluster.by_leader(lambda: _write(entries, contests, [card for card in cards if card], folder, settings.figures))


@contextlib.contextmanager
def _claim(folder: Path, workdirs: Mapping[str, Path]) -> Iterator[None]:
    """The folder must be new, or hold a comparison of some of the same models."""
    record = folder / RECORD
    is_ours = record.exists() and set(files.read_json(record).get("workdirs", ())) & set(_relative(workdirs, folder))
    if not is_ours and folder.exists() and any(path.name != ".lock" for path in folder.iterdir()):
        raise InputError(f"{folder} holds other files, or a comparison of other models. Choose another --output.")
    with files.lock(folder / ".lock", f"Another job is using {folder}. Wait for it, or choose another --output."):
        yield


def _begin(folder: Path, workdirs: Mapping[str, Path]) -> None:
    """Earlier results go before the record changes, so that they cannot pass for these if this run is stopped."""
    for results in folder, folder / "figures":
        files.replace_listed(results, {})
    files.write_json(folder / RECORD, {"workdirs": _relative(workdirs, folder)})


def _relative(workdirs: Mapping[str, Path], folder: Path) -> list[str]:
    return [os.path.relpath(path, folder.resolve()) for path in workdirs.values()]


def _write(
    entries: Sequence[ComparedModel],
    contests: Sequence[Contest],
    cards: Sequence[Scorecard],
    folder: Path,
    figures: str,
) -> None:
    from downscaling.evaluation.report.page import Report, Section, render_report  # Matplotlib is slow to import.

    theirs, notes = _published(entries, cards), [note for contest in contests for note in contest.notes]
    sections, orographies, runs = [], list[tables.Group](), list[tables.Group]()
    for contest, card in zip(contests, cards, strict=True):
        at_home = contest.at_home()
        kinds = contest.orography_groups(), repeats(at_home)
        for found, groups in zip((orographies, runs), kinds, strict=True):
            found += [(card, [entry.name for entry in group]) for group in groups]
        variants = {entry.name for groups in kinds for group in groups for entry in group[1:]}
        visitors = [entry.name for entry in entries if not entry.experiment and entry.name in card.models]
        featured = [entry.name for entry in at_home if entry.name not in variants] + visitors or list(card.models)
        sections.append(
            Section(card, tables.region_table(card, theirs), featured, list(contest.trial.predictors), None)
        )
    found_tables = tables.cross_tables(cards, theirs)
    found_tables += [tables.orography_table(orographies, theirs)] if orographies else []
    found_tables += [tables.repeats_table(runs, theirs)] if runs else []
    notes += [cooper2023.NOTE] if theirs else []
    experiments = {entry.name: entry.experiment for entry in entries if entry.experiment}
    logs = {name: rows for name, one in experiments.items() if (rows := read_log(one.workdir.metrics))}
    warnings = [f"{name}: {warning}" for name, one in experiments.items() for warning in one.warnings]
    models = {entry.name: entry.model for entry in entries}
    page, pictures = render_report(Report(models, logs, sections, found_tables, warnings, notes), figures)
    texts = {f"{table.name}.csv": table.to_csv() for table in found_tables}
    texts["scores.csv"] = tables.to_csv({card.region.name: card.scores for card in cards})
    texts |= {"differences.csv": tables.differences_to_csv(cards), "report.html": page}
    files.replace_listed(folder / "figures", pictures)
    files.replace_listed(folder, {name: text.encode() for name, text in texts.items()})
    files.remove(folder / UNFINISHED)
    print(tables.cards_to_text("test", cards))
    log.info("Wrote %s.", folder / "report.html")


def _published(entries: Sequence[ComparedModel], cards: Sequence[Scorecard]) -> tables.Published:
    theirs: dict[str, str] = {}
    for entry in entries:
        theirs[entry.name] = cooper2023.model_name(entry.model, list(theirs.values()))
    theirs |= {name + OWN_INPUTS: model + OWN_INPUTS for name, model in theirs.items()}
    return cooper2023.beside(cards, theirs)


def _joined(names: Sequence[str]) -> str:
    whole = "+".join(names)
    return whole if len(whole) <= 80 else f"{names[0][:50]}+{fingerprint(names)[:8]}"
