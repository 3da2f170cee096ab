"""Drives a trained model with other inputs than its own data: a GCM's fields, or any file."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from downscaling import config
from downscaling.cf.declaration import FIELDS, declared_in
from downscaling.data import splits
from downscaling.data.paired import is_paired
from downscaling.data.region import Region, fingerprint_sources, open_regions
from downscaling.data.splits import SplitData
from downscaling.data.transforms import fields_of
from downscaling.errors import InputError
from downscaling.experiment import stages
from downscaling.experiment.workdir import Workdir
from downscaling.forecasting import output, storage
from downscaling.forecasting.adjustment import drift, fit_adjustment
from downscaling.forecasting.domain import Domain
from downscaling.forecasting.model import Model
from downscaling.forecasting.products import Products
from downscaling.forecasting.writing import MEMORY_ADVICE, Share, forecast_fingerprint, is_current, write_forecast
from downscaling.runtime import cluster, devices, files
from downscaling.runtime.progress import log
from downscaling.settings import Declaring, Settings, build

LARGEST_DRIFT = 0.75  # Of a predictor's mean, in standard deviations.


@dataclasses.dataclass(frozen=True)
class Gcm:
    """One of `config.gcm.paths`."""

    inputs: Region
    training: Region  # The training period of the region on its grid.
    times: Region  # Those to draw rain for.
    periods: splits.ClimatePeriods
    kinds: tuple[str, ...]  # "adjusted", "unadjusted" or both.

    def files(self, workdir: Workdir, kind: str) -> dict[Path, Region]:
        """One for each period."""
        parts = {name: self.times[splits.within(self.times.stamps, [span])] for name, span in self.periods.items()}
        return {workdir.driven / self.inputs.name / f"{kind}-{name}.nc": part for name, part in parts.items() if part}

    def prepare(self, model: Model, folder: Path | None = None) -> Model:
        """Checks the inputs, and gives the model the adjustment if it needs one. `folder` is where it is saved."""
        model.check(self.inputs)
        if "adjusted" not in self.kinds or _has_adjustment(model, self.inputs.name, self.inputs):
            return model
        return _add_adjustment(model, self.inputs.name, self.inputs, self.training, folder)

    def sample(self, model: Model, workdir: Workdir, settings: Settings, on_change: Callable[[], None]) -> None:
        """Draws the files that are missing or out of date, and deletes any others that another model or data left."""
        members, seed, rain_units = settings.gcm.members, settings.seed, self.training.rain_units
        models, jobs = {"unadjusted": model}, {}
        if self.inputs.name in model.adjustments:
            models["adjusted"] = model.adjusted(self.inputs.name)
        for kind, driven in models.items():
            for path, times in self.files(workdir, kind).items():
                data = times.stamps.tolist(), fingerprint_sources(times)
                jobs[path] = kind, times, forecast_fingerprint(driven, times, data, members, seed, rain_units)
        folder = workdir.driven / self.inputs.name
        there = cluster.by_leader(lambda: [path.name for path in folder.glob("*adjusted-*.nc")])
        for path in sorted({*jobs, *(folder / name for name in there)}):
            kind, times, request = jobs.get(path, ("", self.times, ""))
            if kind in self.kinds and not is_current(path, request):
                on_change()
                self._warn_of_drift(models[kind], times)
                write_forecast(path, models[kind], times, members, seed, rain_units, {"request": request})
            elif cluster.by_leader(functools.partial(output.read_attribute, path, "request")) not in (None, request):
                log.info("Deleting %s, which is out of date.", path)
                cluster.by_leader(path.unlink)

    def _warn_of_drift(self, model: Model, times: Region) -> None:
        fields = fields_of(model.transforms.predictors)
        for name, size in drift(times, self.training, fields, model.adjustments.get(model.adjust)).items():
            if size > LARGEST_DRIFT:
                log.warning(
                    "Warning: from %s, %r in %s is %.1f standard deviations from its mean in training. The model will "
                    "take that for weather. Train on such a climate too, or leave it out of config.data.predictors.",
                    *(times.months[0], name, times.source, size),
                )


def open_gcms(study: SplitData, settings: Settings, workdir: Workdir) -> list[Gcm]:
    gcms, kinds = [], ("adjusted", "unadjusted") if settings.gcm.inputs == "both" else (settings.gcm.inputs,)
    try:
        regions = open_regions(
            stages.data_paths(settings, workdir)[1], study.factor, declared_in(settings.gcm, "--config.gcm.")
        )
    except InputError as error:
        raise InputError(f"In config.gcm.paths, which takes one GCM for each region: {error}") from error
    for inputs in regions:
        training, spans = _training_period(inputs, study), splits.climate_periods(inputs, settings.data.periods)
        is_wanted = splits.period_indices(inputs.stamps, spans) >= 0
        if settings.gcm.times == "test":
            is_wanted &= np.isin(inputs.months, study.regions[training.name]["test"].months)
        if not is_wanted.any():
            raise InputError(f"{inputs.source} has no month of the test period. Set --config.gcm.times=all.")
        if len(spans) == 1:
            log.info("%s is one period. To see its change, name two with --config.data.periods=A/B,C/D.", inputs.source)
        gcms.append(Gcm(inputs, training, inputs[is_wanted], spans, kinds))
    return gcms


class Job(NamedTuple):
    """What `--mode=sample --inputs` asks for."""

    inputs: Sequence[Path]
    output: Path
    command: str  # A digest. A file at `output` is replaced only if it was written with the same.
    adjust: str
    region: str | None
    share: Share | None = None
    wants_products: bool = False  # In place of the members.
    overrides: Mapping[str, str] = {}  # Of the fields `inputs.*`, which say how to read the files.

    @property
    def picture(self) -> Path:
        return self.output.with_name(f"{self.output.name.removesuffix('.nc')}.png")

    def require_own_outputs(self) -> None:
        """Raises `InputError` if it would replace a file that another command wrote."""
        if self.output.exists() and output.read_attribute(self.output, "command") != self.command:
            taken = self.output
        elif self.wants_products and self.picture.exists() and not _is_marked(self.picture, self):
            taken = self.picture
        else:
            return
        raise InputError(
            f"{taken} exists, and this same command did not write it. Remove it, or choose another --output."
        )


def forecast_files(model: Model, job: Job, settings: Settings, workdir: Workdir) -> None:
    job.require_own_outputs()  # To refuse it now. It is checked again under the lock.
    if not model.history.get("recipes") or all(map(is_paired, job.inputs)):
        if idle := [name for name in job.overrides if name.removeprefix("inputs.") not in FIELDS]:
            raise InputError(
                f"config.{idle[0]} is for providers' files. Leave it out, and select in the dataset itself."
            )
        _forecast_paired(model, job, settings, workdir)
        return
    if job.share or cluster.process_count() > 1:
        raise InputError(
            f"{job.inputs[0]} is no paired dataset, so it cannot be shared out. Run 'prepare' on it first."
        )
    from downscaling.preparation.pipeline import prepared_inputs  # The readers are slow to import.

    names = [channel.name for channel in model.transforms.predictors]
    recipes, allows_holes = model.history["recipes"], "missing-times" in model.allowed.names
    with prepared_inputs(recipes, job.region, names, job.inputs, job.output, job.overrides, allows_holes) as path:
        _forecast_paired(model, job._replace(inputs=[path], overrides={}), settings, workdir)


def _forecast_paired(model: Model, job: Job, settings: Settings, workdir: Workdir) -> None:
    fields = config.with_overrides({"inputs": dataclasses.asdict(Declaring())}, job.overrides)["inputs"]
    declared = declared_in(build(Declaring, fields, "inputs."), "--config.inputs.")
    region, *others = open_regions(job.inputs, model.factor, declared, by_start=True)
    if others:
        raise InputError(f"{region.source} and {others[0].source} are on different grids. Forecast them one at a time.")
    with contextlib.closing(region.first.dataset):
        site = model.check_new(region)
        if job.adjust:
            if not _has_adjustment(model, job.adjust, region) and workdir.record.exists():
                with contextlib.closing(stages.open_data(settings, workdir)) as study:
                    workdir.check_data(study.identity)
                    folder = workdir.model if cluster.is_leader() and not (job.share and job.share.number) else None
                    model = _add_adjustment(model, job.adjust, region, _training_period(region, study), folder)
            model = model.adjusted(job.adjust)
            model.check_adjustment(region)
        elif model.adjustments:
            log.info("The inputs are not adjusted. If they are a GCM's, give --adjust=%s.", "|".join(model.adjustments))
        members, marks = settings.sample.members, {"command": job.command}
        if job.wants_products:
            cluster.by_leader(lambda: _write_products(model, region, site, job, settings))
        else:
            draw = model, region, members, settings.seed, model.rain_units
            write_forecast(job.output, *draw, marks, job.share, site, job.require_own_outputs)


def _write_products(model: Model, region: Region, site: Domain, job: Job, settings: Settings) -> None:
    from downscaling.evaluation.report.maps import draw_products  # Matplotlib is slow to import.

    draw = region, site, settings.sample.members, settings.seed
    frame = model.frame(*draw, model.rain_units)
    frame = dataclasses.replace(frame, attributes=frame.attributes | {"command": job.command})
    with files.exclusively(job.output), devices.explaining_failures(MEMORY_ADVICE):
        job.require_own_outputs()
        products = Products(frame, settings.products, model.transforms.rain)
        products.to_file(job.output, model.blocks(*draw, on_device=True), job.require_own_outputs)
        draw_products(job.output, region, products, job.picture, job.command)
    log.info("Wrote %s and %s.", job.output, job.picture)


def _is_marked(picture: Path, job: Job) -> bool:
    with picture.open("rb") as file:
        return job.command.encode() in file.read(2**12)


def _training_period(inputs: Region, study: SplitData) -> Region:
    found = [region for region in study.period("train") if region.grid.matches(inputs.grid) is not False]
    if len(found) != 1:
        trained = "; ".join(f"{region.name}: {region.grid.describe()}" for region in study.period("train"))
        raise InputError(
            f"{inputs.source} ({inputs.grid.describe()}) must be on the grid of exactly one training region "
            f"({trained}). Regrid it, and give it that region's coordinates."
        )
    return found[0]


def _has_adjustment(model: Model, name: str, inputs: Region) -> bool:
    stored = model.adjustments.get(name)
    if stored:
        stored.require_same_gcm(inputs, name)
    if stored and stored.is_for_another(inputs, fields_of(model.transforms.predictors)):
        raise InputError(
            f"The adjustment {name!r} was fitted on another calendar or climate than that of {inputs.source}. Give "
            f"this GCM another name, or delete model/{storage.ADJUSTMENTS}/{name}.npz to fit it again."
        )
    return stored is not None


def _add_adjustment(model: Model, name: str, inputs: Region, training: Region, folder: Path | None) -> Model:
    adjustment = fit_adjustment(inputs, training, fields_of(model.transforms.predictors))
    log.info("The adjustment %r is %s.", name, adjustment.description)
    if folder:
        storage.save_adjustment(adjustment, name, folder)
    return dataclasses.replace(model, adjustments=model.adjustments | {name: adjustment})
