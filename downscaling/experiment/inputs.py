"""The inputs that a config names: paired datasets, and the global climate models (GCMs) that drive the model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from downscaling.cf.declaration import declared_in
from downscaling.config import Config
from downscaling.data import splits, synthetic, synthetic_climate
from downscaling.data.paired import Source
from downscaling.data.region import Region, fingerprint_sources, open_regions
from downscaling.data.splits import SplitData, open_splits
from downscaling.errors import InputError
from downscaling.evaluation.scoring import Forecast
from downscaling.experiment.workdir import Workdir
from downscaling.forecasting import output, storage
from downscaling.forecasting.adjustment import drift, fit_adjustment
from downscaling.forecasting.model import Model
from downscaling.forecasting.writing import FINGERPRINT, forecast_fingerprint, is_current, write_forecast
from downscaling.runtime import cluster
from downscaling.runtime.files import user_location
from downscaling.runtime.progress import log
from downscaling.settings import Settings, comma_separated

LARGEST_DRIFT = 0.75  # A predictor's mean may move by this many standard deviations without a warning.


def open_data(config: Config, workdir: Workdir, sources: Sequence[Source] | None = None) -> SplitData:
    """Opens the `sources` or else the config's data, split as it was when the experiment in `workdir` began."""
    settings = config.settings
    cache = Path(settings.data.cache) if settings.data.cache else workdir.root / "cache"
    earlier = {name: saved["spans"] for name, saved in workdir.saved_regions().items()}
    if not (sources := sources or _data_paths(settings, workdir)[0]):
        raise InputError(f"{workdir.root} was trained on a Dataset in memory. Save it, and set --config.data.paths.")
    parent = parent_of(config, workdir)
    return open_splits(sources, settings.data, cache, earlier, parent.schema if parent else None)


def parent_of(config: Config, workdir: Workdir) -> Model | None:
    """Returns the model to fine-tune, if any. The work directory keeps a copy, since the original may change."""
    if not (folder := config.settings.train.start_from):
        return None
    return storage.load(workdir.parent if workdir.parent.exists() else folder, family=config.family)


def _data_paths(settings: Settings, workdir: Workdir) -> tuple[Sequence[Source], Sequence[Source]]:
    """Returns the locations of the paired datasets and of the GCMs' inputs. It writes synthetic ones if needed."""
    data, folder = settings.data, workdir.root / f"synthetic-{settings.data.synthetic_times}"
    paired, gcms = ([*map(user_location, comma_separated(text))] for text in (data.paths, settings.gcm.paths))
    if not data.synthetic_times:
        return paired, gcms
    if data.synthetic_kind == "weather":
        return synthetic.write_regions(folder, data.synthetic_times, comma_separated(data.synthetic_regions)), gcms
    run, gcm = synthetic_climate.write_climate(folder, data.synthetic_times)
    return [run], gcms or [gcm]


@dataclasses.dataclass(frozen=True)
class Gcm:
    """One global climate model of `config.gcm.paths`."""

    inputs: Region
    training: Region  # This is the training split of the region that has the GCM's grid.
    times: Region  # Rain is drawn for these times.
    periods: splits.ClimatePeriods
    kinds: tuple[str, ...]  # This holds "adjusted", "unadjusted" or both.

    def files(self, workdir: Workdir, kind: str) -> dict[Path, Region]:
        """Returns the path of each climate period's forecast, with the inputs of that climate period."""
        parts = {name: self.times[splits.within(self.times.stamps, [span])] for name, span in self.periods.items()}
        return {
            workdir.gcm_forecasts / self.inputs.name / f"{kind}-{name}.nc": part for name, part in parts.items() if part
        }

    def prepare(self, model: Model, folder: Path | None = None) -> Model:
        """Checks the inputs, and returns the model with any needed adjustment. It saves a new one in `folder`."""
        model.check(self.inputs)
        if "adjusted" not in self.kinds or has_adjustment(model, self.inputs.name, self.inputs):
            return model
        return add_adjustment(model, self.inputs.name, self.inputs, self.training, folder)

    def sample(self, model: Model, workdir: Workdir, settings: Settings, on_change: Callable[[], None]) -> None:
        """Writes the forecasts that are missing or out of date, and deletes outdated ones that are no longer wanted."""
        members, seed, rain_units = settings.gcm.members, settings.seed, self.training.target.units
        models, jobs = {"unadjusted": model}, {}
        if self.inputs.name in model.adjustments:
            models["adjusted"] = model.adjusted(self.inputs.name)
        for kind, driven in models.items():
            for path, times in self.files(workdir, kind).items():
                inputs = times.stamps.tolist(), fingerprint_sources(times)
                jobs[path] = kind, times, forecast_fingerprint(driven, times, inputs, members, seed, rain_units)
        folder = workdir.gcm_forecasts / self.inputs.name
        existing = cluster.by_leader(lambda: [path.name for path in folder.glob("*adjusted-*.nc")])
        for path in sorted({*jobs, *(folder / name for name in existing)}):
            kind, times, wanted = jobs.get(path, ("", self.times, ""))
            if kind in self.kinds and not is_current(path, wanted):
                on_change()
                self._warn_of_drift(models[kind], times)
                write_forecast(path, models[kind], times, members, seed, rain_units, {FINGERPRINT: wanted})
            elif cluster.by_leader(functools.partial(_is_outdated, path, wanted)):
                log.info("Deleting %s, which is out of date.", path)
                cluster.by_leader(path.unlink)

    def forecasts(self, model: Model, workdirs: Mapping[str, Workdir]) -> dict[str, Forecast]:
        """Returns the files that `sample` drew in each work directory, by their names in the results."""
        grid = model.domain(self.times).grid  # If the GCM has no fine grid, the files are on that of the model.
        return {
            f"{name}_{kind}": Forecast.in_files(self.files(workdir, kind), grid)
            for name, workdir in workdirs.items()
            for kind in self.kinds
        }

    def _warn_of_drift(self, model: Model, times: Region) -> None:
        fields = model.schema.predictors
        for name, size in drift(times, self.training, fields, model.adjustments.get(model.adjust)).items():
            if size > LARGEST_DRIFT:
                log.warning(
                    "Warning: from %s, %r in %s is %.1f standard deviations from its mean in training. The model will "
                    "treat that as weather. Train on such a climate too, or leave it out of config.data.predictors.",
                    *(times.months[0], name, times.source, size),
                )


def _is_outdated(path: Path, wanted: str) -> bool:
    """Returns whether a file is one of our forecasts, with another fingerprint."""
    return (
        output.read_attribute(path, "format_version") is not None and output.read_attribute(path, FINGERPRINT) != wanted
    )


def open_gcms(data: SplitData, settings: Settings, workdir: Workdir) -> list[Gcm]:
    gcms, kinds = [], ("adjusted", "unadjusted") if settings.gcm.inputs == "both" else (settings.gcm.inputs,)
    _, paths = _data_paths(settings, workdir)
    try:
        regions = open_regions(paths, data.schema.factor, declared_in(settings.gcm, "--config.gcm."))
    except InputError as error:
        raise InputError(f"In config.gcm.paths, which takes one GCM for each region: {error}") from error
    for inputs in regions:
        training, spans = training_split(inputs, data), splits.climate_periods(inputs, settings.data.periods)
        is_wanted = splits.climate_period_indices(inputs.stamps, spans) >= 0
        if settings.gcm.times == "test":
            is_wanted &= np.isin(inputs.months, data.regions[training.name]["test"].months)
        if not is_wanted.any():
            raise InputError(f"{inputs.source} has no month of the test split. Set --config.gcm.times=all.")
        if len(spans) == 1:
            log.info("%s has one climate period. To compare two, set --config.data.periods=A/B,C/D.", inputs.source)
        gcms.append(Gcm(inputs, training, inputs[is_wanted], spans, kinds))
    return gcms


def training_split(inputs: Region, data: SplitData) -> Region:
    found = [region for region in data.split("train") if region.grid.matches(inputs.grid) is not False]
    if len(found) != 1:
        trained = "; ".join(f"{region.name}: {region.grid.describe()}" for region in data.split("train"))
        raise InputError(
            f"{inputs.source} ({inputs.grid.describe()}) must be on the grid of exactly one training region "
            f"({trained}). Regrid it, and give it that region's coordinates."
        )
    return found[0]


def has_adjustment(model: Model, name: str, inputs: Region) -> bool:
    stored = model.adjustments.get(name)
    if stored:
        stored.require_same_gcm(inputs, name)
    if stored and stored.is_for_another_gcm(inputs, model.schema.predictors):
        raise InputError(
            f"The adjustment {name!r} was fitted on another calendar or climate than that of {inputs.source}. Give "
            f"this GCM another name, or delete model/{storage.ADJUSTMENTS}/{name}.npz to fit it again."
        )
    return stored is not None


def add_adjustment(model: Model, name: str, inputs: Region, training: Region, folder: Path | None) -> Model:
    adjustment = fit_adjustment(inputs, training, model.schema.predictors)
    log.info("The adjustment %r is %s.", name, adjustment.description)
    if folder:
        storage.save_adjustment(adjustment, name, folder)
    return dataclasses.replace(model, adjustments=model.adjustments | {name: adjustment})
