"""The sections of the config that every model family has, as typed values. The defaults are those of Cooper et al."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from downscaling.errors import InputError
from downscaling.limits import LARGEST_SEED, MOST_LEVELS, MOST_MEMBERS

_NAMED_PATH = r"\s*\w[\w.-]*\s*=(\\,|[^,])++"
CLIMATES, VARIANTS = ("coast", "plains", "mountains", "islands"), ("hres", "rough", "smooth")  # Of synthetic weather.
BASELINES = ("zeros", "climatology", "bilinear", "quantile_mapping", "rainfarm", "analogues", "glm")


def between(low: float, high: float, *, default: Any) -> Any:
    """A field for a number, or a tuple of numbers, within inclusive bounds."""
    return dataclasses.field(default=default, metadata={"bounds": (low, high)})


def one_of(*choices: str) -> Any:
    """A field for one of several words; the first is the default."""
    return dataclasses.field(default=choices[0], metadata={"choices": choices})


def some_of(*choices: str, default: str) -> Any:
    """A field for one or more of several words, separated by commas."""
    return dataclasses.field(default=default, metadata={"items": choices})


def matching(pattern: str, form: str) -> Any:
    """A field for text that is empty, or else matches `pattern`, which `form` describes."""
    return dataclasses.field(default="", metadata={"pattern": pattern, "form": form})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Declaring:
    """The fields of a section in which a user says what its files hold, where they do not say so themselves."""

    variable: str = ""  # The files' own name for the rain.
    product: str = ""  # Such as "daily" or "running-total".
    period_hours: float = between(0, 10**6, default=0.0)  # If not 0, each period is so long, and ends at its stamp.
    units: str = ""  # Of the rain.


# These fields of a model's recipe may differ for the files of a new forecast.
INPUT_OVERRIDES = tuple(f"inputs.{name}" for name in (*Declaring.__dataclass_fields__, "leads", "without_members"))


@dataclasses.dataclass(frozen=True)
class DataSettings(Declaring):
    paths: str = ""  # Paired datasets, separated by commas.
    synthetic_times: int = between(0, 100_000, default=0)  # If not 0, that much synthetic weather replaces `paths`.
    synthetic_kind: str = one_of("weather", "climate")  # Hours in four regions, or days of a climate run and its GCM.
    synthetic_regions: str = some_of(*CLIMATES, *(f"islands_{v}" for v in VARIANTS), default=",".join(CLIMATES))
    predictors: str = ""  # Names, separated by commas; all of them if empty.
    train: str = ""  # Date ranges such as "2016/2018". Those left empty share the other times 70/10/20.
    validation: str = ""
    test: str = ""
    split: str = one_of("time", "seasons", "random_days")  # How they share them. The last leaks between days.
    periods: str = ""  # Date ranges of a climate run. If empty, a gap of over five years starts another.
    scaling: str = one_of("paper", "standard", "peak")
    patch: int = between(1, 10_000, default=200)  # The longest side of a patch, in fine cells.
    min_observed: float = between(0, 1, default=1.0)  # The share of a patch that must be observed.
    class_weights: tuple[float, ...] = between(0, 1e9, default=(0.4, 0.3, 0.2, 0.1))  # Driest first; () is natural.
    on_misalignment: str = one_of("stop", "warn")  # If the coarse rain fits the target clearly better when shifted.
    cache: str = ""  # Where training examples are kept; in the work directory if empty.


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    steps: int = between(1, 10**9, default=320_000)
    batch_size: int = between(1, 65_536, default=2)
    microbatches: int = between(1, 65_536, default=1)  # A device takes its work in so many parts, to save memory.
    profile_steps: int = between(0, 1000, default=0)  # So many are traced for the profiler.
    checkpoints: int = between(1, 100_000, default=100)  # Evenly spaced. Those of the last third are validated.
    # If not 0, they all are, and the run ends once so many steps have brought no better one.
    patience: int = between(0, 10**9, default=0)
    validation_score: str = one_of("crps", "fair_crps")  # With few members the first favours too little spread.
    decibel_cost: float = between(0, 100, default=0.0)  # In choosing one, 1 dB of RALSD counts as this share of CRPS.
    calibration_fields: int = between(0, 10**7, default=0)  # So many are drawn to fit a calibration; if 0, none is.
    start_from: str = ""  # A trained model to fine-tune.
    validation_times: int = between(1, 10**7, default=256)
    validation_members: int = between(1, 1000, default=10)


@dataclasses.dataclass(frozen=True)
class SampleSettings:
    members: int = between(1, MOST_MEMBERS, default=50)
    times: int = between(0, 10**7, default=256)  # How many times of the test period to forecast; all of them if 0.


@dataclasses.dataclass(frozen=True)
class ProductSettings:
    thresholds: tuple[float, ...] = between(1e-3, 1e4, default=())  # In mm. If empty, some that suit the period.
    quantiles: tuple[float, ...] = between(0, 1, default=(0.1, 0.5, 0.9))


@dataclasses.dataclass(frozen=True)
class EvaluateSettings(Declaring):
    variogram_block: int = between(1, 1000, default=10)  # The variogram score is of means over blocks of this side.
    ablation: str = ""  # Changes for a second model to compare with, such as "model.location_channels=0".
    baselines: str = some_of(*BASELINES, default=",".join(BASELINES))
    # Other people's forecasts as further baselines, and which of their leads to use.
    forecasts: str = matching(rf"{_NAMED_PATH}(,{_NAMED_PATH})*", "NAME=PATH, separated by commas")
    leads: str = matching(r"\d+(\.\d+)?/\d+(\.\d+)?", "the shortest and the longest in hours, such as 7/18")
    thresholds: tuple[float, ...] = between(1e-3, 1e4, default=())  # In mm. If empty, some that suit the period.
    figures: str = one_of("pdf", "png", "svg", "none")  # The form of their files.

    def __post_init__(self) -> None:
        if self.leads and float(self.leads.partition("/")[0]) > float(self.leads.partition("/")[2]):
            raise InputError(f"config.evaluate.leads is {self.leads!r}. Give the shortest first.")


@dataclasses.dataclass(frozen=True)
class GcmSettings(Declaring):
    paths: str = ""  # A global model's own fields to drive the trained model with, separated by commas.
    inputs: str = one_of("adjusted", "unadjusted", "both")
    times: str = one_of("all", "test")  # Or only those in the months of the test period.
    members: int = between(1, MOST_MEMBERS, default=3)


@dataclasses.dataclass(frozen=True)
class Settings:
    seed: int = between(0, LARGEST_SEED, default=0)
    precision: str = one_of("bfloat16", "tf32", "float32")  # Of training on an accelerator; a CPU uses float32.
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    sample: SampleSettings = SampleSettings()
    products: ProductSettings = ProductSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    gcm: GcmSettings = GcmSettings()


ALLOWANCES = {  # What a forecast refuses or leaves out unless it is asked for.
    "static": "other static fields than those of training, on a training grid",
    "cell-size": "cells of another size than those of training",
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
        """Raises `InputError` unless `name` is allowed. `fault` ends with the usual remedy."""
        if name not in self.names:
            names = ",".join(sorted(self.names | {name}))
            option = f"--allow={names}" if self.is_command else f'allow="{names}"'
            raise InputError(f"{fault}; or, to forecast all the same, add {option}.")


def build[Section](kind: type[Section], values: Mapping[str, Any], prefix: str = "") -> Section:
    """The dataclass `kind` from the nested `values`, checked. Fields that they lack keep their defaults."""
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
    """A backslash keeps a comma within an item."""
    return [item.strip().replace("\\,", ",") for item in re.split(r"(?<!\\),", text) if item.strip()]


def comma_joined(items: Iterable[object]) -> str:
    return ",".join(str(item).replace(",", "\\,") for item in items)
