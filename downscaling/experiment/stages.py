"""The stages of an experiment: train, sample and evaluate. Each leaves files, and skips what is already done.

The files that a config names, or the synthetic ones that stand for them.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from downscaling.config import Config, ablated
from downscaling.data import splits, synthetic, synthetic_climate
from downscaling.data.alignment import check_alignment, coarse_rain_among
from downscaling.data.region import Region, fingerprint_values
from downscaling.data.splits import SplitData, open_splits
from downscaling.errors import InputError
from downscaling.evaluation import cooper2023, scorecard, tables
from downscaling.evaluation.climate_evaluation import ClimateEvaluation, Driven, evaluate_climate, write_climate
from downscaling.evaluation.scoring import UNFINISHED, Forecast, RegionScoring, plan_scoring
from downscaling.experiment import new_inputs
from downscaling.experiment.workdir import Workdir
from downscaling.forecasting import output
from downscaling.forecasting.domain import Domain
from downscaling.forecasting.model import Model
from downscaling.forecasting.storage import load_model, save_model
from downscaling.forecasting.writing import forecast_fingerprint, is_current, write_forecast
from downscaling.runtime import cluster, devices, files
from downscaling.runtime.progress import log
from downscaling.settings import Settings, comma_separated
from downscaling.training import fine_tuning
from downscaling.training.logs import read_log

LEAK_WARNING = (
    "The days were split at random, as Addison et al. did. Weather leaks between neighbouring days, so the scores "
    "flatter the model."
)


@dataclasses.dataclass(frozen=True)
class Experiment:
    config: Config
    workdir: Workdir
    study: SplitData
    gcms: Sequence[new_inputs.Gcm] = ()

    @property
    def settings(self) -> Settings:
        return self.config.settings

    def run(self, mode: str, scores: bool = True) -> None:
        """With several processes, each of them runs this, and the leader alone changes the work directory."""
        split, identity = "validation" if mode == "train" else "test", cluster.leader_first(lambda: self.study.identity)
        self.describe()
        is_scored = scores and mode != "sample"
        trials = self.trials(split) if is_scored else []  # A bad outside forecast must waste no training.

        with self.ablation.claim() if self.ablation else contextlib.nullcontext():
            for experiment in self.models.values():
                experiment.workdir.check_data(identity)
            for experiment in self.models.values():
                if mode in ("all", "train") or not experiment.is_trained():
                    experiment.train(will_test=split == "test")
                experiment.register()
                experiment.sample(
                    split, on_change=lambda: cluster.by_leader(lambda: self.workdir.discard_scores(split))
                )
            if is_scored:
                self.evaluate(split, trials)

    def describe(self) -> None:
        """After the checks that need no values."""
        study = self.study
        for experiment in self.models.values():
            if parent := parent_of(experiment.settings, experiment.workdir):
                fine_tuning.require_suitable_parent(parent, experiment.config, study)
        for name, found in study.regions.items():
            splits.climate_periods(found["train"], self.settings.data.periods)  # To refuse bad ones now.
            log.info("%s: %s.", name, ", ".join(f"{len(times)} {split} times" for split, times in found.items()))
        log.info("Predictors: %s. Static fields: %s.", ", ".join(study.predictors), ", ".join(study.static) or "none")
        for warning in self.warnings:
            log.warning("Warning: %s", warning)

    def is_trained(self) -> bool:
        """The leader looks, since NFS would remember for the others that it was not there."""
        return cluster.by_leader(self.workdir.model.exists)

    def claim(self) -> contextlib.AbstractContextManager[None]:
        return cluster.held_by_leader(lambda: self.workdir.claim(self.config))

    def register(self) -> None:
        cluster.by_leader(lambda: self.workdir.register(self.config, self.study.identity))

    @functools.cached_property
    def ablation(self) -> "Experiment | None":
        config = ablated(self.config)
        return dataclasses.replace(self, config=config, workdir=self.workdir.ablation) if config else None

    @property
    def models(self) -> dict[str, "Experiment"]:
        """By their names in the results."""
        return {self.config.family.name: self} | ({"ablation": self.ablation} if self.ablation else {})

    def train(self, will_test: bool) -> None:
        """Trains or resumes, and writes the best checkpoint to `model/`. All its later inputs are checked first."""
        earlier = self.load() if self.is_trained() else None
        settings, length = self.settings, (self.settings.train.steps, self.settings.train.patience)
        if earlier and (earlier.history["steps"], earlier.history.get("patience", 0)) == length:
            log.info("%s is already trained.", self.workdir.model)
            return
        # TensorFlow Datasets, Grain and Orbax are slow to import, and forecasting needs none of them.
        from downscaling.training.fitting import examples_for, fit, untrained_model
        from downscaling.training.loop import Outputs

        parent = parent_of(settings, self.workdir)
        if parent:
            for region in self.study.period("train"):
                parent.check_fields(region, region.first.read_static(self.study.static))
        if not cluster.by_leader(lambda: bool(self.workdir.saved_regions())):  # A run that has begun has passed.
            self.check_alignment()
        examples = cluster.leader_first(lambda: examples_for(self.config, self.study, parent))
        model = untrained_model(self.config, self.study, examples)
        model = fine_tuning.inherit(model, parent) if parent else model
        model = dataclasses.replace(model, adjustments=earlier.adjustments if earlier else {})
        validation = self._validation_sites(model)
        model = self._ready_for_the_test(model) if will_test else model
        self.register()  # Not sooner, or mended data would be refused.
        if parent and not cluster.by_leader(self.workdir.parent.exists):
            cluster.by_leader(lambda: save_model(parent, self.workdir.parent))
        outputs = Outputs(self.workdir.checkpoints, self.workdir.metrics, self.workdir.tensorboard)
        trained = fit(model, self.config, examples, self.study.period("train"), validation, outputs)
        if earlier and earlier.digest != trained.digest:
            cluster.by_leader(lambda: self.workdir.discard_results(self.study.regions))
        cluster.by_leader(lambda: self.workdir.discard_scores("test"))  # The report tells of the training too.
        cluster.by_leader(lambda: save_model(trained, self.workdir.model))
        chosen = trained.history["chosen_step"], trained.history["validation_crps"], model.rain_units
        log.info("Chose step %d, with a validation CRPS of %.4g %s.", *chosen)

    def check_alignment(self) -> None:
        """Raises `InputError` if the target of a training period clearly fits the coarse rain of other times."""
        if not (rain := coarse_rain_among(self.study.predictors)):
            return
        for region in self.study.period("train"):
            if not (alignment := check_alignment(region, rain)).fault:
                continue
            if self.settings.data.on_misalignment == "stop":
                raise InputError(
                    f"The target of {region.source} does not line up with its predictors. {alignment} Check their "
                    "times and coordinates. If they are right, add --config.data.on_misalignment=warn."
                )
            log.warning("Warning: in %s: %s", region.source, alignment)

    def _validation_sites(self, model: Model) -> list[tuple[Region, Domain]]:
        regions = self.times("validation")
        if all(np.isnan(chunk.targets()).all() for region in regions for chunk in region.chunks()):
            raise InputError(
                f"Nothing is observed in the validation period of {self.study.first.source}. Choose another."
            )
        return [(region, model.check(region)) for region in regions]

    def _ready_for_the_test(self, model: Model) -> Model:
        """With the adjustments of any GCMs, once their inputs and those of the test period are checked."""
        for region in self.times("test"):
            cluster.leader_first(functools.partial(self.fingerprint, region))
            model.check(region)
        for gcm in self.gcms:
            model = gcm.prepare(model)
        return model

    def sample(self, split: str, on_change: Callable[[], None]) -> None:
        """Forecasts a period of each region, and the GCMs' times with the test period.

        A file from this very model, data and config is kept. `on_change` is called before any other is replaced.
        """
        model, members, seed = self.load(), self.settings.sample.members, self.settings.seed

        if (trained := model.history["steps"]) != (steps := self.settings.train.steps):
            log.warning("Warning: this is the model of %d steps. For that of %d, run --mode=train.", trained, steps)
        for region in self.times(split):
            path = self.workdir.forecast(split, region.name)
            wanted = self._request(model, region, members)
            if not is_current(path, wanted):
                on_change()
                write_forecast(path, model, region, members, seed, region.rain_units, {"request": wanted})
        for gcm in self.gcms if split == "test" else []:
            model = gcm.prepare(model, self.workdir.model if cluster.is_leader() else None)
            gcm.sample(model, self.workdir, self.settings, on_change)

    def current_forecast(self, model: Model, region: Region, members: int) -> Path | None:
        """The file with the test times of `region`, if it is from this model and data, and has that many members."""
        path = self.workdir.forecast("test", region.name)
        found = output.read_members(path)
        return path if is_current(path, self._request(model, region, found)) and found >= members else None

    def _request(self, model: Model, region: Region, members: int) -> str:
        return forecast_fingerprint(
            model, region, self.fingerprint(region), members, self.settings.seed, region.rain_units
        )

    def trials(self, split: str) -> list[RegionScoring]:
        settings, members = self.settings.evaluate, self.settings.sample.members
        for region in self.times(split):  # Each score holds a few copies of one time's members.
            size, what = 16 * members * math.prod(region.grid.shape), f"Scoring {members:,} members of {region.name}"
            devices.require_memory(size, what, "Lower --config.sample.members, or use --mode=sample.")
        if split != "test":
            settings = dataclasses.replace(settings, forecasts="", figures="none")
        return [
            plan_scoring(region, training, self.study.predictors, members, settings, list(self.models))
            for region, training in zip(self.times(split), self.study.period("train"), strict=True)
        ]

    def evaluate(self, split: str, trials: Sequence[RegionScoring]) -> None:
        """Scores a period's forecasts beside the baselines. For the test period it also writes the report."""
        cards = []
        for region, trial in zip(self.times(split), trials, strict=True):
            paths = {name: one.workdir.forecast(split, region.name) for name, one in self.models.items()}
            forecasts = {name: Forecast.in_file(path, region) for name, path in paths.items()}
            cards.append(trial.score(forecasts, self.workdir.root / UNFINISHED))
        cluster.by_leader(lambda: self._write_scores(split, [card for card in cards if card]))

    def _write_scores(self, split: str, cards: Sequence[scorecard.Scorecard]) -> None:
        self.workdir.discard_scores(split)
        files.write_text(self.workdir.scores(split), tables.to_csv({card.region.name: card.scores for card in cards}))
        print(tables.cards_to_text(split, cards))
        if split == "test":
            self._report(cards)
        files.remove(self.workdir.root / UNFINISHED)

    @property
    def warnings(self) -> list[str]:
        """What a reader of its scores must know."""
        return [LEAK_WARNING] if self.settings.data.split == "random_days" else []

    def _report(self, cards: Sequence[scorecard.Scorecard]) -> None:
        from downscaling.evaluation.report import page  # Matplotlib is slow to import.

        models, name = {key: one.load() for key, one in self.models.items()}, self.config.family.name
        studies = [self._study_climate(models[name], region) for region in self.times("test")]
        write_climate(studies, self.workdir.climate)
        theirs = cooper2023.beside(cards, {name: cooper2023.model_name(models[name], ())})
        sections = [
            page.Section(card, tables.region_table(card, theirs, name), card.models, list(self.study.predictors), study)
            for card, study in zip(cards, studies, strict=True)
        ]
        logs = {key: rows for key, one in self.models.items() if (rows := read_log(one.workdir.metrics))}
        notes = [cooper2023.NOTE] if theirs else []
        notes += [f"The ablation is the same model, with {self.settings.evaluate.ablation}."] if self.ablation else []
        report = page.Report(models, logs, sections, warnings=self.warnings, notes=notes)
        text, figures = page.render_report(report, self.settings.evaluate.figures)
        files.replace_listed(self.workdir.figures, figures)
        files.write_text(self.workdir.report, text)
        log.info("Wrote %s.", self.workdir.report)

    def _study_climate(self, model: Model, region: Region) -> ClimateEvaluation:
        workdirs = {name: experiment.workdir for name, experiment in self.models.items()}
        driven = [
            Driven(
                gcm.times,
                model.site(gcm.times).grid,
                {f"{name}_{kind}": list(gcm.files(workdirs[name], kind)) for name in workdirs for kind in gcm.kinds},
            )
            for gcm in self.gcms
            if gcm.training.name == region.name
        ]
        forecasts = {name: [workdir.forecast("test", region.name)] for name, workdir in workdirs.items()}
        return evaluate_climate(
            region, forecasts, self.study.regions[region.name]["test"], driven, self.settings.data.periods
        )

    def fingerprint(self, region: Region) -> str:
        return fingerprint_values(region, self.study.predictors, self.study.static, self.study.cache)

    def load(self) -> Model:
        model = load_model(self.workdir.root, self.config.family)
        return dataclasses.replace(model, sampling=self.config.sections.get("sampler"))

    def times(self, split: str) -> list[Region]:
        """The times of each region that are forecast for the validation or the test period."""
        most = self.settings.sample.times if split == "test" else self.settings.train.validation_times
        return [region.at_most(most or len(region)) for region in self.study.period(split)]


def run(config: Config, workdir: Workdir, mode: str, scores: bool = True) -> None:
    """Runs the stages of `mode` in a work directory that has been claimed, with or without their `scores`."""
    study = cluster.leader_first(lambda: open_data(config.settings, workdir))
    with contextlib.closing(study):
        gcms = [] if mode == "train" else new_inputs.open_gcms(study, config.settings, workdir)
        Experiment(config, workdir, study, gcms).run(mode, scores)


def open_data(settings: Settings, workdir: Workdir) -> SplitData:
    """The paired datasets, split as they were when the experiment in `workdir` began."""
    cache = Path(settings.data.cache) if settings.data.cache else workdir.root / "cache"
    earlier = {name: saved["spans"] for name, saved in workdir.saved_regions().items()}
    parent = parent_of(settings, workdir)
    inherited = parent.transforms if parent else None
    return open_splits(data_paths(settings, workdir)[0], settings.data, cache, earlier, inherited)


def data_paths(settings: Settings, workdir: Workdir) -> tuple[list[Path], list[Path]]:
    """Of the paired datasets, and of the GCMs' inputs."""
    data, folder = settings.data, workdir.root / f"synthetic-{settings.data.synthetic_times}"
    paired, gcms = ([Path(path) for path in comma_separated(text)] for text in (data.paths, settings.gcm.paths))
    if not data.synthetic_times:
        return paired, gcms
    if data.synthetic_kind == "weather":
        return synthetic.write_regions(folder, data.synthetic_times, comma_separated(data.synthetic_regions)), gcms
    run, gcm = synthetic_climate.write_climate(folder, data.synthetic_times)
    return [run], gcms or [gcm]


def parent_of(settings: Settings, workdir: Workdir) -> Model | None:
    """From the work directory's own copy once there is one, since the first may be moved or trained further."""
    if not settings.train.start_from:
        return None
    return load_model(workdir.parent if workdir.parent.exists() else Path(settings.train.start_from))
