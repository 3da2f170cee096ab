"""The stages of an experiment: train, sample and evaluate. Each leaves files, and skips what is already done."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from downscaling import files
from downscaling.config import Config
from downscaling.data import splits, synthetic, units
from downscaling.data.fingerprint import fingerprint
from downscaling.data.region import Region, open_regions
from downscaling.data.study import Study, open_study
from downscaling.data.transforms import Transforms
from downscaling.errors import InputError
from downscaling.evaluation import scorecard, tables
from downscaling.evaluation.baselines import fit_baselines
from downscaling.forecasting import output
from downscaling.forecasting.model import Model, Site
from downscaling.forecasting.storage import load_model, save_model
from downscaling.mesh import make_mesh
from downscaling.progress import log
from downscaling.settings import Settings, comma_separated
from downscaling.workdir import Workdir


@dataclasses.dataclass(frozen=True)
class Experiment:
    config: Config
    workdir: Workdir
    study: Study
    cache: Path

    @property
    def settings(self) -> Settings:
        return self.config.settings

    def run(self, mode: str) -> None:
        study = self.study
        self.workdir.check_data(study.identity)
        for name, found in study.regions.items():
            log.info("%s: %s.", name, ", ".join(f"{len(times)} {split} times" for split, times in found.items()))
        log.info("Predictors: %s. Static fields: %s.", ", ".join(study.predictors), ", ".join(study.static) or "none")

        if mode in ("all", "train"):
            self.train(to_forecast=self.times("test") if mode == "all" else [])
        model, split = self.load(), "validation" if mode == "train" else "test"
        self.workdir.register(self.config, study.identity)
        self.sample(model, split)
        if mode != "sample":
            self.evaluate(model, split)

    def train(self, to_forecast: Sequence[Region]) -> None:
        """Trains or resumes, and writes the best checkpoint to `model/`. `to_forecast` is checked first."""
        if self.workdir.model.exists() and self.load().history["steps"] == self.settings.train.steps:
            log.info("%s is already trained.", self.workdir.model)
            return
        # TensorFlow Datasets, Grain and Orbax are slow to import, and forecasting needs none of them.
        from downscaling.data.examples import prepare_examples
        from downscaling.training.loop import train

        settings, mesh = self.settings, make_mesh()
        examples = prepare_examples(self.study, settings.data, self.cache)
        model = self._untrained_model(examples.transforms)
        validation = [(region, model.check(region)) for region in self.times("validation")]
        for region in to_forecast:
            self.fingerprint(region)
            model.check(region)
        if all(np.isnan(chunk.target()).all() for region, _ in validation for chunk in region.chunks()):
            raise InputError(
                f"Nothing is observed in the validation period of {self.study.first.source}. Choose another."
            )

        def validate(weights: Any) -> float:
            members = settings.train.validation_members
            forecasts = ((r, model.blocks(r, site, members, settings.seed, weights)) for r, site in validation)
            return scorecard.mean_crps(forecasts) / units.rain_scale(model.rain_units, model.period_hours)

        self.workdir.register(self.config, self.study.identity)  # Not sooner, or mended data would be refused.
        trainer = self.config.family.trainer(self.study.layout, mesh, settings.precision, **self.config.sections)
        choice = train(
            trainer,
            mesh,
            examples,
            validate,
            settings,
            checkpoint_folder=self.workdir.checkpoints,
            log_path=self.workdir.metrics,
        )
        history = model.history | {"chosen_step": choice.step, "validation_crps": choice.score}
        self.workdir.discard_scores("test")
        save_model(dataclasses.replace(model, weights=choice.weights, history=history), self.workdir.model)
        log.info("Chose step %d, with a validation CRPS of %.4g %s.", choice.step, choice.score, model.rain_units)

    def sample(self, model: Model, split: str) -> None:
        """Forecasts a period of each region, unless its file is from this very model, data and config."""
        members, seed = self.settings.sample.members, self.settings.seed
        for region in self.times(split):
            path = self.workdir.forecast(split, region.name)
            data = self.fingerprint(region)
            request = files.digest(model.digest, data, members, seed, region.rain_units, region.grid.reversed_dims)
            if output.read_attribute(path, "request") != request:
                self.workdir.discard_scores(split)
                _write_forecast(path, model, region, self.settings, region.rain_units, {"request": request})

    def evaluate(self, model: Model, split: str) -> None:
        """Scores a period's forecasts beside the baselines. For the test period it also writes the report."""
        cards = []
        for region, training in zip(self.times(split), self.study.period("train"), strict=True):
            ensembles = output.read_ensembles(self.workdir.forecast(split, region.name), region.grid)
            cards.append(
                scorecard.score_region(model.family.name, ensembles, fit_baselines(training), region, self.settings)
            )
        files.write_text(self.workdir.scores(split), tables.to_csv({card.region.name: card.scores for card in cards}))
        texts = (tables.to_text(f"{card.region.name} ({card.region.rain_units})", card.scores) for card in cards)
        print(f"Scores on the {split} period:", *texts, sep="\n\n")
        if split == "test":
            from downscaling.evaluation.report import render_report  # Matplotlib is slow to import.

            files.write_text(self.workdir.report, render_report(model, cards, self.settings))
            log.info("Wrote %s.", self.workdir.report)

    def fingerprint(self, region: Region) -> str:
        return fingerprint(region, self.study.predictors, self.study.static, self.cache)

    def load(self) -> Model:
        return load_model(self.workdir.root, self.config.family)

    def times(self, split: str) -> list[Region]:
        """The times of each region that are forecast for the validation or the test period."""
        most = self.settings.sample.times if split == "test" else self.settings.train.validation_times
        return [region.at_most(most or len(region)) for region in self.study.period(split)]

    def _untrained_model(self, transforms: Transforms) -> Model:
        study, settings = self.study, self.settings
        regions = study.period("train")
        seen = {
            name: {s: span for s, span in splits.spans(found).items() if s != "test"}
            for name, found in study.regions.items()
        }
        return Model(
            family=self.config.family,
            architecture=self.config.sections["model"],
            precision=settings.precision,
            factor=study.layout.factor,
            transforms=transforms,
            rain_units=study.first.rain_units,
            period_hours=study.first.first.period_hours,
            sites={region.name: Site(region.grid, region.first.read_static(study.static)) for region in regions},
            weights=None,
            history={
                "seed": settings.seed,
                "steps": settings.train.steps,
                "members": settings.sample.members,
                "dates_seen": seen,
                "synthetic": any(region.first.dataset.attrs.get("synthetic") == "true" for region in regions),
            },
        )


def run(config: Config, workdir: Workdir, mode: str) -> None:
    """Runs the stages of `mode` in a work directory that has been claimed."""
    data = config.settings.data
    cache = Path(data.cache) if data.cache else workdir.root / "cache"
    if data.synthetic_times:
        paths = synthetic.write_regions(workdir.root / f"synthetic-{data.synthetic_times}", data.synthetic_times)
    else:
        paths = [Path(path) for path in comma_separated(data.paths)]
    study = open_study(paths, data, cache, {name: saved["spans"] for name, saved in workdir.saved_regions().items()})
    with contextlib.closing(study):
        Experiment(config, workdir, study, cache).run(mode)


def forecast_files(model: Model, inputs: Sequence[Path], path: Path, settings: Settings, command: str) -> None:
    """Forecasts new inputs. A file at `path` is replaced only if it was written with the same `command`."""
    if path.exists() and output.read_attribute(path, "command") != command:
        raise InputError(
            f"{path} exists, and this same command did not write it. Remove it, or choose another --output."
        )
    region, *others = open_regions(inputs, model.factor)
    if others:
        raise InputError(f"{region.source} and {others[0].source} are on different grids. Forecast them one at a time.")
    _write_forecast(path, model, region, settings, model.rain_units, {"command": command})


def _write_forecast(
    path: Path, model: Model, region: Region, settings: Settings, rain_units: str, marks: dict[str, str]
) -> None:
    site, members, seed = model.check(region), settings.sample.members, settings.seed
    frame = model.frame(region, site, members, seed, rain_units)
    output.to_file(
        path, dataclasses.replace(frame, attributes=frame.attributes | marks), model.blocks(region, site, members, seed)
    )
    log.info("Wrote %s.", path)
