"""The stages of an experiment: train, sample and evaluate. Each leaves files, and skips what is already done."""

import contextlib
import dataclasses
import functools
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from downscaling import config as configs
from downscaling.config import Config
from downscaling.data.alignment import check_alignment, coarse_rain_among
from downscaling.data.paired import Data, Source, as_sources
from downscaling.data.region import Region
from downscaling.data.splits import SplitData, climate_periods
from downscaling.errors import InputError, in_python_terms
from downscaling.evaluation.climate import GcmForecasts
from downscaling.evaluation.results import Task, run_tasks
from downscaling.evaluation.scoring import Forecast, RegionScoring, plan_scoring
from downscaling.experiment import workdir as workdirs
from downscaling.experiment.inputs import Gcm, open_data, open_gcms, parent_of
from downscaling.experiment.workdir import Workdir
from downscaling.family import Family
from downscaling.forecasting import output, storage
from downscaling.forecasting.domain import Domain
from downscaling.forecasting.model import Model
from downscaling.forecasting.writing import FINGERPRINT, forecast_fingerprint, is_current, write_forecast
from downscaling.runtime import cluster, devices
from downscaling.runtime.progress import log, quiet_libraries
from downscaling.settings import Settings
from downscaling.training import fitting
from downscaling.training.logs import read_log

LEAK_WARNING = (
    "The days were split at random, as Addison et al. did. Neighbouring days have similar weather, so the scores are "
    "too optimistic."
)


def train(
    data: Data | None,
    config: str | os.PathLike[str] | ConfigDict | Family = "own_region",
    *,
    overrides: Mapping[str, Any] | None = None,
    workdir: str | os.PathLike[str] | None = None,
    family: Family | None = None,
) -> Model:
    """Trains a model, chooses its best checkpoint, calibrates it and returns it.

    By default the first 70% of the times train it, the next 10% validate it, and the last 20% are left for testing.

    Args:
        data: A paired dataset: an `xarray.Dataset` (in memory or lazy), a NetCDF file, or a Zarr folder or URL. A list
            of them may hold several regions or years. With None, the config names the data.
        config: The name of a shipped config, such as "own_region" or "own_region_diffusion:gpu"; a config file; a
            `ConfigDict`; or a family from `network_family`, to train with its defaults.
        overrides: Fields of the config to change, such as `{"train.steps": 2000}`.
        workdir: A folder for the checkpoints and logs. The same call then resumes an interrupted run, and the commands
            can use the folder. Without one, nothing is left on the disk.
        family: The family that `config` is for, if no installed package registers it.
    """
    with in_python_terms("workdir"), quiet_libraries(), contextlib.ExitStack() as stack:
        if isinstance((overrides or {}).get("train.start_from"), Model):
            raise InputError("train.start_from takes a folder. Write the model with model.save(folder), and give that.")
        chosen = configs.override(configs.read_config(config, family), overrides or {})
        folder = Workdir(Path(workdir or stack.enter_context(tempfile.TemporaryDirectory())).expanduser())
        sources = None if data is None else as_sources(data)
        if sources and all(isinstance(source, Path | str) for source in sources):
            chosen = configs.override(chosen, {"data.paths": sources})
        elif sources:  # Any files that the experiment began with stay on record. They must have the same values.
            earlier = folder.saved_config(chosen.family).settings.data.paths if folder.saved_regions() else ""
            chosen = configs.override(chosen, {"data.paths": earlier})
        workdirs.require_data(chosen, is_given=sources is not None)
        with open_experiment(workdirs.with_absolute_paths(chosen), folder, sources) as experiment:
            experiment.check()
            experiment.train(will_test=False)
            return experiment.load()


def run(config: Config, workdir: Workdir, mode: str, scores: bool = True) -> None:
    """Runs the stages of a command's `mode`, for the model and any ablation. Without `scores` it ends with forecasts.

    In a job of several processes, each of them runs this, and only the leader changes the work directory.
    """
    split = "validation" if mode == "train" else "test"
    with open_experiment(config, workdir) as main, contextlib.ExitStack() as stack:
        main = dataclasses.replace(main, gcms=open_gcms(main.data, config.settings, workdir) if split == "test" else [])
        experiments = main.with_ablation()
        main.check()
        # A bad external forecast must be found before any time is spent on training.
        scorings = main.plan_scoring(split, list(experiments)) if scores and mode != "sample" else []
        if ablation := experiments.get("ablation"):
            stack.enter_context(cluster.held_by_leader(lambda: ablation.workdir.claim(ablation.config)))
            ablation.check(quietly=True)
        for experiment in experiments.values():
            if mode in ("all", "train") or not experiment.is_trained():
                experiment.train(will_test=split == "test")
            experiment.register()
            experiment.sample(split, on_change=lambda: cluster.by_leader(lambda: workdir.discard_scores(split)))
        if scorings:
            _evaluate(experiments, split, scorings)


@contextlib.contextmanager
def open_experiment(
    config: Config, workdir: Workdir, sources: Sequence[Source] | None = None
) -> Iterator["Experiment"]:
    """Claims the work directory, and opens the `sources` or else the data that the config names."""
    with cluster.held_by_leader(lambda: workdir.claim(config)):
        data = cluster.leader_first(lambda: open_data(config, workdir, sources))
        with contextlib.closing(data):
            yield Experiment(config, workdir, data)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """One model with its config, its work directory and its data."""

    config: Config
    workdir: Workdir
    data: SplitData
    gcms: Sequence[Gcm] = ()

    @property
    def settings(self) -> Settings:
        return self.config.settings

    @property
    def warnings(self) -> list[str]:
        """What a reader of its scores must know."""
        return [LEAK_WARNING] if self.settings.data.split == "random_days" else []

    @property
    def probe(self) -> dict[str, list[float]]:
        return self.config.family.probe(self.data.layout(self.settings.data.patch), **self.config.sections)

    def with_ablation(self) -> dict[str, "Experiment"]:
        """Returns this experiment and the ablation that its config may ask for, by their names in the results."""
        experiments = {self.config.family.name: self}
        if config := configs.ablation_config(self.config):
            experiments["ablation"] = dataclasses.replace(self, config=config, workdir=self.workdir.ablation)
        return experiments

    def check(self, quietly: bool = False) -> None:
        """Reads through the data, and raises `InputError` unless the work directory and any parent model suit it."""
        record = cluster.leader_first(lambda: self.data.record)
        self.check_settings()
        if not quietly:
            self.describe()
        self.workdir.check_data(record)
        self.workdir.check_code(self.probe)

    def check_settings(self) -> None:
        """Makes the checks that need no values."""
        if parent := parent_of(self.config, self.workdir):
            fitting.require_suitable_parent(parent, self.config, self.data)
        for region in self.data.split("train"):
            climate_periods(region, self.settings.data.periods)

    def describe(self) -> None:
        for name, found in self.data.regions.items():
            log.info(
                "%s: %s.",
                name,
                "{} training times, {} validation times, {} test times".format(*map(len, found.values())),
            )
        names = ", ".join(self.data.schema.predictors), ", ".join(self.data.schema.static) or "none"
        log.info("Predictors: %s. Static fields: %s.", *names)
        for warning in self.warnings:
            log.warning("Warning: %s", warning)

    def check_alignment(self) -> None:
        """Raises `InputError` if the target of a training split clearly fits the coarse rain of other times."""
        if not (rain := coarse_rain_among(self.data.schema.predictors)):
            return
        for region in self.data.split("train"):
            if not (alignment := check_alignment(region, rain)).fault:
                continue
            if self.settings.data.on_misalignment == "stop":
                raise InputError(
                    f"The target of {region.source} does not line up with its predictors. {alignment} Check their "
                    "times and coordinates. If they are right, add --config.data.on_misalignment=warn."
                )
            log.warning("Warning: in %s: %s", region.source, alignment)

    def is_trained(self) -> bool:
        """Returns whether there is a model. Only the leader looks, because NFS would remember that it was absent."""
        return cluster.by_leader(self.workdir.model.exists)

    def register(self) -> None:
        cluster.by_leader(lambda: self.workdir.register(self.config, self.data.record, self.probe))

    def load(self) -> Model:
        """Returns the trained model, with the config's sampler and with its training log."""
        model, sections = storage.load(self.workdir.root, family=self.config.family), self.config.sections
        history = model.history | {"description": self.config.family.describe(**sections)}
        training_log = read_log(self.workdir.metrics)
        return dataclasses.replace(model, sampling=sections.get("sampler"), history=history, training_log=training_log)

    def train(self, will_test: bool) -> None:
        """Trains or resumes, and writes the best checkpoint to `model/`. All its later inputs are checked first."""
        earlier = self.load() if self.is_trained() else None
        data, workdir, train = self.data, self.workdir, self.settings.train
        if earlier and (earlier.history["steps"], earlier.history["patience"]) == (train.steps, train.patience):
            log.info("%s is already trained.", workdir.model)
            return
        # TensorFlow Datasets, Grain and Orbax are slow to import, and forecasting needs none of them.
        from downscaling.training.examples import prepare_examples
        from downscaling.training.loop import Outputs

        if parent := parent_of(self.config, workdir):
            for region in data.split("train"):
                parent.check_fields(region, region.read_static(data.schema.static))
        if not cluster.by_leader(lambda: bool(workdir.saved_regions())):  # A run that has begun has passed this check.
            self.check_alignment()
        examples = cluster.leader_first(lambda: prepare_examples(data, self.config, parent))
        model = fitting.untrained_model(self.config, data, examples)
        model = fitting.inherit(model, parent) if parent else model
        model = dataclasses.replace(model, adjustments=earlier.adjustments if earlier else {})
        model.history["probe"] = self.probe
        validation = self._validation_domains(model)
        model = self._ready_for_the_test(model) if will_test else model
        self.register()  # If this came sooner, data that the user has corrected since an error would be refused.
        if parent and not cluster.by_leader(workdir.parent.exists):
            cluster.by_leader(lambda: storage.save_model(parent, workdir.parent))
        outputs = Outputs(workdir.checkpoints, workdir.metrics, workdir.tensorboard)
        trained = fitting.fit(model, self.config, examples, data.split("train"), validation, outputs)
        if earlier and earlier.fingerprint != trained.fingerprint:
            cluster.by_leader(lambda: workdir.discard_results(data.regions))
        cluster.by_leader(lambda: workdir.discard_scores("test"))  # The report describes the training too.
        cluster.by_leader(lambda: storage.save_model(trained, workdir.model))
        chosen = trained.history["chosen_step"], trained.history["validation_crps"], data.schema.target.units
        log.info("Chose step %d, with a validation CRPS (continuous ranked probability score) of %.4g %s.", *chosen)

    def _validation_domains(self, model: Model) -> list[tuple[Region, Domain]]:
        regions = self.times("validation")
        if all(np.isnan(chunk.targets()).all() for region in regions for chunk in region.chunks()):
            raise InputError(f"Nothing is observed in the validation split of {regions[0].source}. Choose other dates.")
        return [(region, model.check(region)) for region in regions]

    def _ready_for_the_test(self, model: Model) -> Model:
        """Checks the inputs of the test split and of any GCMs, and returns the model with their adjustments."""
        for region in self.times("test"):
            cluster.leader_first(functools.partial(self.data.fingerprint, region))
            model.check(region)
        for gcm in self.gcms:
            model = gcm.prepare(model)
        return model

    def times(self, split: str) -> list[Region]:
        """Returns the times of each region that are forecast for the validation or the test split."""
        most = self.settings.sample.times if split == "test" else self.settings.train.validation_times
        return [region.random_subset(most or len(region)) for region in self.data.split(split)]

    def sample(self, split: str, on_change: Callable[[], None]) -> None:
        """Forecasts a split of each region. With the test split it also forecasts the times of the GCMs.

        A file that is current is kept. `on_change` is called before any other file is replaced.
        """
        model, members, seed = self.load(), self.settings.sample.members, self.settings.seed
        if (trained := model.history["steps"]) != (steps := self.settings.train.steps):
            log.warning("Warning: this is the model of %d steps. For that of %d, run --mode=train.", trained, steps)
        for region in self.times(split):
            path, wanted = self.workdir.forecast(split, region.name), self._fingerprint(model, region, members)
            if not is_current(path, wanted):
                on_change()
                write_forecast(path, model, region, members, seed, region.target.units, {FINGERPRINT: wanted})
        for gcm in self.gcms if split == "test" else []:
            model = gcm.prepare(model, self.workdir.model if cluster.is_leader() else None)
            gcm.sample(model, self.workdir, self.settings, on_change)

    def current_forecast(self, model: Model, region: Region, members: int) -> Path | None:
        """Returns the file with the test times of `region`, if it is current and has at least that many members."""
        path = self.workdir.forecast("test", region.name)
        found = output.read_members(path)
        return path if is_current(path, self._fingerprint(model, region, found)) and found >= members else None

    def _fingerprint(self, model: Model, region: Region, members: int) -> str:
        inputs = self.data.fingerprint(region)
        return forecast_fingerprint(model, region, inputs, members, self.settings.seed, region.target.units)

    def plan_scoring(self, split: str, models: Sequence[str]) -> list[RegionScoring]:
        """Checks that each region's split can be scored, and opens any external forecasts."""
        settings, members = self.settings.evaluate, self.settings.sample.members
        for region in self.times(split):  # Each score holds a few copies of one time's members.
            size, what = 16 * members * math.prod(region.grid.shape), f"Scoring {members:,} members of {region.name}"
            devices.require_memory(size, what, "Lower --config.sample.members, or use --mode=sample.")
        if split != "test":
            settings = dataclasses.replace(settings, forecasts="", figures="none")
        return [
            plan_scoring(region, training, self.data.schema.predictors, members, settings, models)
            for region, training in zip(self.times(split), self.data.split("train"), strict=True)
        ]


def _evaluate(experiments: Mapping[str, Experiment], split: str, scorings: Sequence[RegionScoring]) -> None:
    """Scores a split's forecasts beside the baselines. For the test split it also writes the report."""
    main, folders = next(iter(experiments.values())), {name: one.workdir for name, one in experiments.items()}
    models, tasks = {name: one.load() for name, one in experiments.items()}, []
    for region, whole, scoring in zip(main.times(split), main.data.split(split), scorings, strict=True):
        paths = {name: folder.forecast(split, region.name) for name, folder in folders.items()}
        forecasts = {name: Forecast.in_files({path: region}) for name, path in paths.items()}
        gcms = (gcm for gcm in main.gcms if gcm.training.name == region.name)
        driven = [GcmForecasts(gcm.times, gcm.forecasts(models[main.config.family.name], folders)) for gcm in gcms]
        tasks.append(Task(scoring, forecasts, climate=(whole, driven, main.settings.data.periods)))
    notes = [f"The ablation is the same model, with {main.settings.evaluate.ablation}."] * (len(experiments) > 1)
    with run_tasks(tasks, main.workdir.root, models, notes, main.warnings) as evaluation:
        if evaluation:
            main.workdir.discard_scores(split)
            print(f"Scores on the {split} split:\n\n{evaluation}")
            evaluation.write(main.workdir.scores(split).parent, with_report=split == "test")
