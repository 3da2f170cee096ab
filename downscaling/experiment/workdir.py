"""The work directory: the paths of its files, and the checks that it belongs to one experiment."""

import contextlib
import dataclasses
import functools
import platform
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from downscaling.config import Config, flatten, from_dict, override
from downscaling.errors import InputError
from downscaling.family import Family, changed_code
from downscaling.runtime import files
from downscaling.runtime.files import expand_paths, is_url, user_path
from downscaling.settings import comma_separated

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "xarray", "tensorflow-datasets", "grain")
# These fields may change when an experiment resumes. Data is recognised by its values, so its files may move.
CHANGEABLE = (
    "train.steps",
    "train.checkpoints",
    "train.patience",
    "train.microbatches",
    "train.profile_steps",
    "sample.",
    "sampler.",
    "evaluate.",
    "gcm.",
    "products.",
    "data.paths",
    "data.cache",
    "data.test",
    "data.periods",
    "data.on_misalignment",
)


class _Region(TypedDict):
    spans: dict[Literal["train", "validation", "test"], list[str]]
    fingerprints: dict[str, str]


class _Record(TypedDict):
    family: str
    config: dict[str, Any]
    regions: dict[str, _Region]
    probe: NotRequired[dict[str, list[float]]]


def _entry(name: str) -> functools.cached_property[Path]:
    """Returns a property for the path of a file or folder in the work directory."""
    return functools.cached_property(lambda workdir: workdir.root / name)


@dataclasses.dataclass(frozen=True)
class Workdir:
    root: Path

    record = _entry("config.json")
    checkpoints = _entry("checkpoints")
    metrics = _entry("metrics.jsonl")
    tensorboard = _entry("tensorboard")
    model = _entry("model")
    parent = _entry("parent")  # This is a copy of the model that this one is fine-tuned from.
    report = _entry("report.html")
    figures = _entry("figures")
    climate = _entry("climate")
    gcm_forecasts = _entry("driven")

    @property
    def ablation(self) -> "Workdir":
        return Workdir(self.root / "ablation")

    def forecast(self, split: str, region: str) -> Path:
        return self._results(split) / "forecasts" / f"{region}.nc"

    def scores(self, split: str) -> Path:
        return self._results(split) / "scores.csv"

    def discard_scores(self, split: str) -> None:
        """Deletes a split's scores, so that they cannot be mistaken for those of a new model or new forecasts."""
        self.scores(split).unlink(missing_ok=True)
        if split == "test":
            climate = (path for name in ("scores.csv", "bias-*.nc", "change-*.nc") for path in self.climate.glob(name))
            for path in [self.report, *climate]:
                path.unlink(missing_ok=True)
            files.replace_listed(self.figures, {})

    def discard_results(self, regions: Iterable[str]) -> None:
        """Deletes the scores and forecasts of a model that is about to be replaced."""
        for split in "validation", "test":
            self.discard_scores(split)
        drawn = [self.forecast(split, name) for name in regions for split in ("validation", "test")]
        for path in [*drawn, *self.gcm_forecasts.glob("*/*adjusted-*.nc")]:
            path.unlink(missing_ok=True)

    def saved_config(self, family: Family) -> Config:
        if not self.record.exists():
            raise InputError(f"{self.root} holds no experiment. Start one with --config=FILE, or correct --workdir.")
        record = files.read_json(self.record, _Record)
        if record["family"] != family.name:
            raise self._conflict(f"its model is a {record['family']}")
        try:
            return from_dict(family, record["config"])
        except InputError as error:
            raise InputError(f"In {self.record}, {error}") from error

    def saved_regions(self) -> dict[str, Any]:
        """Returns each region's split `spans` and data `fingerprints`. A new experiment has none."""
        return files.read_json(self.record, _Record)["regions"] if self._has_work() else {}

    @contextlib.contextmanager
    def claim(self, config: Config) -> Iterator[None]:
        """Locks the directory against other jobs. Raises `InputError` if it is in use or holds another experiment."""
        self.check_config(config)  # Checking before the lock leaves no lock file in a refused directory.
        refusal = f"Another job is using {self.root}. Wait for it, or choose another --workdir."
        with files.lock(self.root / ".lock", refusal):
            self.check_config(config)
            yield

    def check_data(self, regions: dict[str, Any]) -> None:
        """Raises `InputError` unless the data to train and validate on is what the experiment began with."""
        if saved := self.saved_regions():
            if list(saved) != list(regions):
                raise self._conflict(f"its regions, named after their files, are {list(saved)}, not {list(regions)}")
            if changed := [name for name in saved if saved[name]["fingerprints"] != regions[name]["fingerprints"]]:
                raise self._conflict(f"the training or validation data of {changed} has changed")

    def check_code(self, probe: dict[str, list[float]]) -> None:
        """Raises `InputError` unless the family's code computes what it did when the experiment began."""
        if self._has_work() and (
            changed := changed_code(files.read_json(self.record, _Record).get("probe", {}), probe)
        ):
            raise self._conflict(f"the code of its {' and '.join(changed)} has changed")

    def register(self, config: Config, regions: dict[str, Any], probe: dict[str, list[float]]) -> None:
        """Writes `config.json`. From then on the directory belongs to this experiment."""
        regions = self.saved_regions() or regions  # Scoring another test period does not replace the first one.
        versions = {"python": platform.python_version()} | {name: metadata.version(name) for name in LIBRARIES}
        record = {"family": config.family.name, "config": config.to_dict(), "regions": regions, "versions": versions}
        files.write_json(self.record, record | {"probe": probe})

    def _has_work(self) -> bool:
        """Returns whether training has begun. Until it has, the config and the data may change freely."""
        has_steps = any(self.checkpoints.glob("[0-9]*")) or (self.metrics.exists() and self.metrics.stat().st_size > 0)
        return self.record.exists() and (has_steps or self.model.exists() or self.parent.exists())

    def _results(self, split: str) -> Path:
        return self.root if split == "test" else self.root / split

    def check_config(self, config: Config) -> None:
        """Raises `InputError` if the directory holds another experiment, or files that a new one would overwrite."""
        if not self.record.exists():
            ours = [self.checkpoints, self.metrics, self.model, self.parent, self.report, self.scores("test")]
            ours += [self.forecast("test", "").parent, self._results("validation"), self.climate, self.gcm_forecasts]
            if found := [path.name for path in ours if path.exists()]:
                raise self._conflict(f"it has {', '.join(found)} but no config.json")
            return
        old, new = flatten(self.saved_config(config.family).to_dict()), flatten(config.to_dict())
        changed = [name for name in new if old[name] != new[name] and not name.startswith(CHANGEABLE)]
        done = max((int(path.name) for path in self.checkpoints.glob("*") if path.name.isdigit()), default=0)
        if new["train.steps"] < min(done, old["train.steps"]):
            changed.append("train.steps")
        if changed and self._has_work():
            raise self._conflict("; ".join(f"its {name} is {old[name]!r}, not {new[name]!r}" for name in changed))

    def _conflict(self, reason: str) -> InputError:
        if self.root.name == "ablation" and (self.root.parent / self.record.name).exists():
            return InputError(f"{self.root} holds another ablation: {reason}. Move or delete it, to train the new one.")
        return InputError(
            f"{self.root} holds a different experiment: {reason}. Nothing there was overwritten. Choose another "
            "--workdir, or give --workdir with no --config to resume the one that it holds."
        )


def missing_paths(text: str) -> str:
    """Returns the local paths in a comma-separated list that do not exist, joined for a message."""
    return ", ".join(path for path in expand_paths(text) if not (is_url(path) or user_path(path).exists()))


def require_data(config: Config, is_given: bool = False) -> None:
    """Raises `InputError` unless the config names data that exists, or the data `is_given` in another way."""
    data, paths = config.settings.data, expand_paths(config.settings.data.paths)
    if data.synthetic_times:
        if paths or is_given:
            raise InputError(
                "This config is for synthetic weather, so it takes no data.paths. Use configs/own_region.py or "
                "configs/own_region_diffusion.py."
            )
        return
    if not is_given and ((missing := missing_paths(data.paths)) or not paths):
        splits = "; ".join(f"{s} {getattr(data, s)}" for s in ("train", "validation", "test") if getattr(data, s))
        raise InputError(
            (f"Cannot find {missing}. " if missing else "This config names no data. ")
            + "Make a paired dataset for each region, with 'downscaling prepare' (docs/preparing.md) or as NetCDF or "
            "Zarr (docs/data.md). It needs the observed precipitation(time, y, x), any static fields on (y, x), "
            "and the predictors "
            + (f"{', '.join(comma_separated(data.predictors))} " if data.predictors else "")
            + "on (time, y_coarse, x_coarse)"
            + (f", for the splits {splits}" if splits else "")
            + ". Give their paths as --config.data.paths=FILE[,FILE...]."
            + f" To try the model on synthetic weather, use --config={config.family.demo}."
            * (":demo" in config.family.demo)
        )


def with_absolute_paths(config: Config) -> Config:
    """Returns the config with its patterns expanded and its paths absolute, so that it works from any directory."""

    def absolute(path: str) -> str:
        return path if not path or is_url(path) else str(user_path(path).absolute())

    values = flatten(config.to_dict())
    lists = {name: [*map(absolute, expand_paths(values[name]))] for name in ("data.paths", "gcm.paths")}
    external = (item.partition("=") for item in comma_separated(values["evaluate.forecasts"]))
    lists["evaluate.forecasts"] = [f"{name}={absolute(path.strip())}" for name, _, path in external]
    return override(config, lists | {name: absolute(values[name]) for name in ("data.cache", "train.start_from")})
