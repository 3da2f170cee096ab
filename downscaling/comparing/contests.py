"""Which regions a comparison has, which times are fair in each, and which inputs each model gets there."""

import dataclasses
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from downscaling import files
from downscaling.cf.declaration import FIELDS
from downscaling.cf.periods import same_period
from downscaling.comparing.entries import OWN_INPUTS, Entry, groups
from downscaling.data.fingerprint import fingerprint, inputs_digest
from downscaling.data.joining import join, same_place
from downscaling.data.region import Region
from downscaling.data.transforms import fields_of
from downscaling.errors import InputError
from downscaling.evaluation.trial import Forecast, Trial, plan_trial
from downscaling.experiment import Experiment
from downscaling.forecasting.writing import is_current, request_of, write_forecast
from downscaling.progress import log
from downscaling.settings import EvaluateSettings


class Runner(NamedTuple):
    """A model, and the dataset that drives it."""

    entry: Entry
    inputs: Region


@dataclasses.dataclass(frozen=True)
class Contest:
    """Of one region, whose dataset is that of the first model to have been trained there."""

    trial: Trial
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
        data = fingerprint(inputs, fields_of(model.transforms.predictors), static, self.folder / "cache")
        request = request_of(model, inputs, data, members, model.history["seed"], region.rain_units)
        if not is_current(path, request):
            write_forecast(path, model, inputs, members, model.history["seed"], region.rain_units, {"request": request})
        return Forecast.in_file(path, inputs)

    def at_home(self) -> list[Entry]:
        """The models that were trained here."""
        entries = (runner.entry for name, runner in self.runners.items() if name == runner.entry.name)
        return [entry for entry in entries if entry.own_test_times(self.trial.region)]

    def orography_groups(self) -> list[list[Entry]]:
        """The models that were trained here alike, on the same weather, and differ in their static fields."""

        def static(entry: Entry) -> Hashable:
            return tuple(site.static.tobytes() for site in entry.model.sites.values())

        def all_else(entry: Entry) -> Hashable:
            periods = [list(seen.values()) for seen in entry.model.history["dates_seen"].values()]
            return entry.recipe(), files.digest(entry.model.transforms.predictors, periods)  # They hold its statistics.

        return [group for group in groups(self.at_home(), all_else) if len(set(map(static, group))) == len(group)]


def plan_contests(entries: Sequence[Entry], members: int, settings: EvaluateSettings, folder: Path) -> list[Contest]:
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
    entries: Sequence[Entry],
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
    trial = plan_trial(region, training, predictors, members, settings, list(runners))
    return Contest(
        dataclasses.replace(trial, region=dataclasses.replace(trial.region, name=name)), runners, notes, folder
    )


def _runners(entry: Entry, times: Region) -> tuple[dict[str, Runner], str]:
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
    if own.files == times.files or inputs_digest(own, predictors) == inputs_digest(times, predictors):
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


def _predictors(entry: Entry) -> dict[str, str]:
    return dict(fields_of(entry.model.transforms.predictors))
