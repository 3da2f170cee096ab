"""The sections of the config that every model family has, as typed values. The defaults are those of Cooper et al."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from downscaling.errors import InputError
from downscaling.limits import LARGEST_SEED, MOST_LEVELS, MOST_MEMBERS

_NAMED_PATH = r"\s*\w[\w.-]*\s*=(\\,|[^,])++"
CLIMATES, VARIANTS = ("coast", "plains", "mountains", "islands"), ("hres", "rough", "smooth")  # These are synthetic.
BASELINES = ("zeros", "climatology", "bilinear", "quantile_mapping", "rainfarm", "analogues", "glm")
RESERVED_NAMES = (*BASELINES, "observed")  # The tables and figures use these, so no forecast may have one.


def between(low: float, high: float, *, default: Any) -> Any:
    """Returns a dataclass field for a number, or a tuple of numbers, within inclusive bounds."""
    return dataclasses.field(default=default, metadata={"bounds": (low, high)})


def one_of(*choices: str) -> Any:
    """Returns a dataclass field for one of several words; the first is the default."""
    return dataclasses.field(default=choices[0], metadata={"choices": choices})


def some_of(*choices: str, default: str) -> Any:
    """Returns a dataclass field for one or more of several words, separated by commas."""
    return dataclasses.field(default=default, metadata={"items": choices})


def matching(pattern: str, form: str) -> Any:
    """Returns a dataclass field for text that is empty, or else matches `pattern`, which `form` describes."""
    return dataclasses.field(default="", metadata={"pattern": pattern, "form": form})


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeclarationSettings:
    """The fields in which a user declares what files hold, for files that do not state it."""

    variable: str = ""  # This is the name of the rain variable in the files.
    product: str = ""  # This says what the values are, such as "daily" or "running-total".
    period_hours: float = between(0, 10**6, default=0.0)  # If not 0, each value covers these hours up to its stamp.
    units: str = ""


# These fields of a model's recipe may differ for the files of a new forecast.
INPUT_OVERRIDES = tuple(
    f"inputs.{name}" for name in (*DeclarationSettings.__dataclass_fields__, "leads", "without_members")
)


@dataclasses.dataclass(frozen=True)
class DataSettings(DeclarationSettings):
    paths: str = ""  # These are paired datasets, separated by commas.
    synthetic_times: int = between(0, 100_000, default=0)  # If not 0, this many synthetic times replace `paths`.
    synthetic_kind: str = one_of("weather", "climate")  # Weather is hourly. A climate is daily, and has a GCM.
    synthetic_regions: str = some_of(*CLIMATES, *(f"islands_{v}" for v in VARIANTS), default=",".join(CLIMATES))
    predictors: str = ""  # The names are separated by commas. If empty, all predictors are used.
    train: str = ""  # A split is given as date ranges, such as "2016/2018". Empty ones share the rest 70/10/20.
    validation: str = ""
    test: str = ""
    split: str = one_of("time", "seasons", "random_days")  # Random days leak information between the splits.
    periods: str = ""  # These date ranges are the climate periods. If empty, a gap of over five years starts one.
    scaling: str = one_of("paper", "standard", "peak")
    patch: int = between(1, 10_000, default=200)  # This is the longest side of a patch, in fine cells.
    min_observed: float = between(0, 1, default=1.0)  # At least this fraction of a patch must be observed.
    # These weight the classes of wetness, driest first. With (), every patch is equally likely.
    class_weights: tuple[float, ...] = between(0, 1e9, default=(0.4, 0.3, 0.2, 0.1))
    on_misalignment: str = one_of("stop", "warn")  # It applies if shifted coarse rain fits the target clearly better.
    cache: str = ""  # Training examples are cached in this folder. If empty, they go in the work directory.


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    steps: int = between(1, 10**9, default=320_000)
    batch_size: int = between(1, 65_536, default=2)
    microbatches: int = between(1, 65_536, default=1)  # A device works in this many parts, to save memory.
    profile_steps: int = between(0, 1000, default=0)  # The profiler traces this many steps.
    checkpoints: int = between(1, 100_000, default=100)  # They are evenly spaced. The last third is validated.
    # If not 0, every checkpoint is validated, and training stops after this many steps without a better one.
    patience: int = between(0, 10**9, default=0)
    validation_score: str = one_of("crps", "fair_crps")  # With few members, "crps" favours too little spread.
    decibel_cost: float = between(0, 100, default=0.0)  # Validation counts 1 dB of RALSD as this share of CRPS.
    calibration_fields: int = between(0, 10**7, default=0)  # This many fit a calibration. 0 turns it off.
    start_from: str = ""  # This names a trained model to fine-tune.
    validation_times: int = between(1, 10**7, default=256)
    validation_members: int = between(1, 1000, default=10)


@dataclasses.dataclass(frozen=True)
class SampleSettings:
    members: int = between(1, MOST_MEMBERS, default=50)
    times: int = between(0, 10**7, default=256)  # This many test times are forecast. 0 means all of them.


@dataclasses.dataclass(frozen=True)
class ProductSettings:
    thresholds: tuple[float, ...] = between(1e-3, 1e4, default=())  # They are in mm. With (), defaults apply.
    quantiles: tuple[float, ...] = between(0, 1, default=(0.1, 0.5, 0.9))


@dataclasses.dataclass(frozen=True)
class EvaluateSettings(DeclarationSettings):
    variogram_block: int = between(1, 1000, default=10)  # The variogram score averages blocks of this side.
    ablation: str = ""  # A second model is trained with these changes, such as "model.location_channels=0".
    baselines: str = some_of(*BASELINES, default=",".join(BASELINES))
    # External forecasts become further baselines, and `leads` selects their lead times.
    forecasts: str = matching(rf"{_NAMED_PATH}(,{_NAMED_PATH})*", "NAME=PATH, separated by commas")
    leads: str = matching(r"\d+(\.\d+)?/\d+(\.\d+)?", "the shortest and the longest in hours, such as 7/18")
    thresholds: tuple[float, ...] = between(1e-3, 1e4, default=())  # They are in mm. With (), defaults apply.
    figures: str = one_of("pdf", "png", "svg", "none")

    def __post_init__(self) -> None:
        if self.leads and float(self.leads.partition("/")[0]) > float(self.leads.partition("/")[2]):
            raise InputError(f"config.evaluate.leads is {self.leads!r}. Give the shortest first.")


@dataclasses.dataclass(frozen=True)
class GcmSettings(DeclarationSettings):
    paths: str = ""  # These files of a global climate model (GCM) drive the trained model. Commas separate them.
    inputs: str = one_of("adjusted", "unadjusted", "both")
    times: str = one_of("all", "test")  # "test" keeps only the months of the test split.
    members: int = between(1, MOST_MEMBERS, default=3)


@dataclasses.dataclass(frozen=True)
class Settings:
    seed: int = between(0, LARGEST_SEED, default=0)
    precision: str = one_of("bfloat16", "tf32", "float32")  # Only accelerators use it. A CPU trains in float32.
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    sample: SampleSettings = SampleSettings()
    products: ProductSettings = ProductSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    gcm: GcmSettings = GcmSettings()


ALLOWANCES = {  # A forecast refuses these, or leaves them out, unless the user allows them.
    "static": "static fields that differ from those of training, on a training grid",
    "cell-size": "a cell size that differs from that of training",
    "season": "dates far from the seasons of training",
    "gaps": "gaps in cells that had none in training",
    "small-values": "a predictor that is far smaller than it ever was in training",
    "missing-times": "providers' files that are incomplete for some times",
    "unobserved-cells": "rain in cells that were never observed in training, in place of NaN",
}


@dataclasses.dataclass(frozen=True)
class Allowed:
    """The `ALLOWANCES` that a user has asked for."""

    names: frozenset[str] = frozenset()
    is_command: bool = False

    @classmethod
    def of(cls, names: str | Iterable[str], is_command: bool = False) -> "Allowed":
        listed = comma_separated(names) if isinstance(names, str) else names if isinstance(names, Iterable) else [names]
        found = frozenset(map(str, listed))
        if unknown := sorted(found - ALLOWANCES.keys()):
            raise InputError(f"There is nothing called {unknown[0]!r} to allow. Give some of: {','.join(ALLOWANCES)}.")
        return cls(found, is_command)

    def require(self, name: str, fault: str) -> None:
        """Raises `InputError` unless `name` is allowed. `fault` is the message, and ends with the usual remedy."""
        if name not in self.names:
            names = ",".join(sorted(self.names | {name}))
            option = f"--allow={names}" if self.is_command else f'allow="{names}"'
            raise InputError(f"{fault}; or, to forecast all the same, add {option}.")


def build[Section](kind: type[Section], values: Mapping[str, Any], prefix: str = "") -> Section:
    """Returns the dataclass `kind` with the nested `values`, which it checks. Missing fields keep their defaults."""
    if not isinstance(values, Mapping):
        raise InputError(f"config.{prefix}* is {values!r}. Give it as fields with values.")
    arguments = {}
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        if field.name not in values:
            continue
        name, value = prefix + field.name, values[field.name]
        if dataclasses.is_dataclass(field.default):
            arguments[field.name] = build(type(field.default), value, f"{name}.")
        else:
            arguments[field.name] = _checked(name, tuple(value) if isinstance(value, list) else value, field)
    return kind(**arguments)


def _checked(name: str, value: Any, field: dataclasses.Field[Any]) -> Any:
    if not _is_like(value, field.default):
        raise InputError(f"config.{name} cannot be {value!r}. Give a value of the same kind as {field.default!r}.")
    rules = field.metadata
    if isinstance(value, tuple) and len(value) > MOST_LEVELS:
        raise InputError(f"config.{name} has over {MOST_LEVELS} numbers. Give fewer.")
    if "choices" in rules and value not in rules["choices"]:
        raise InputError(f"config.{name} is {value!r}. Set it to one of: {', '.join(rules['choices'])}.")
    if "items" in rules and not set() < set(comma_separated(value)) <= set(rules["items"]):
        raise InputError(f"config.{name} is {value!r}. Set it to some of: {','.join(rules['items'])}.")
    if "pattern" in rules and value and not re.fullmatch(rules["pattern"], value):
        raise InputError(f"config.{name} is {value!r}. Set it to {rules['form']}.")
    if "bounds" in rules:
        low, high = rules["bounds"]
        if not all(low <= number <= high for number in (value if isinstance(value, tuple) else [value])):
            raise InputError(f"config.{name} is {value!r}. Set it between {low:,} and {high:,}.")
    return value


def _is_like(value: Any, default: Any) -> bool:
    if isinstance(default, tuple):
        return isinstance(value, tuple) and all(_is_like(item, 0.0) for item in value)
    return isinstance(value, int | float if isinstance(default, float) else type(default))


def comma_separated(text: str) -> list[str]:
    """Returns the items of a comma-separated list. A comma after a backslash is part of its item."""
    return [item.strip().replace("\\,", ",") for item in re.split(r"(?<!\\),", text) if item.strip()]


def comma_joined(items: Iterable[object]) -> str:
    return ",".join(str(item).replace(",", "\\,") for item in items)
