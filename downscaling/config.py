"""Reads config files and command-line overrides, and turns them into checked settings."""

import dataclasses
import difflib
import os
import re
import runpy
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from downscaling import settings
from downscaling.errors import InputError
from downscaling.family import Family, find_family


@dataclasses.dataclass(frozen=True)
class Config:
    """A checked config: the shared settings, and the family's own sections by name."""

    family: Family
    settings: settings.Settings
    sections: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self.settings) | {name: dataclasses.asdict(s) for name, s in self.sections.items()}


class Run(NamedTuple):
    """One model of a study."""

    family: str
    config: str  # This has the form of `--config`.
    changes: Mapping[str, Any] = {}  # The keys are dotted names, as in `--config.NAME`.


def from_dict(family: Family, values: Mapping[str, Any]) -> Config:
    """Returns the checked config for nested `values`. Missing fields take their defaults."""
    sections: dict[str, Any] = {
        name: settings.build(kind, values.get(name, {}), f"{name}.") for name, kind in family.sections.items()
    }
    family.check(**sections)
    return Config(family, settings.build(settings.Settings, values), sections)


def base_config(family: Family) -> ConfigDict:
    """Returns the family's defaults, for a config file to change. It is locked, so a misspelt field is an error."""
    return ConfigDict({"family": family.name} | override(from_dict(family, {}), family.defaults).to_dict()).lock()


def require_variant(variant: str, *known: str) -> None:
    """Raises `InputError` unless the `variant` that a config file was given is empty or one of the `known` ones."""
    if variant not in ("", *known):
        raise InputError(f"This config has no variant {variant!r}. Use {' or '.join(f':{k}' for k in known)}, or none.")


def read_config(config: str | os.PathLike[str] | ConfigDict | Family, family: Family | None = None) -> Config:
    """Returns the checked config for a name, a file, a `ConfigDict`, or the defaults of a family."""
    if isinstance(config, Family):
        config, family = base_config(config), config
    example = family.demo if family else "own_region"
    values = config_values(config, example)
    if not (family or isinstance(values.get("family"), str)):
        raise InputError(f"{config!s:.200} does not say which model it is for. Start it from base(), or try {example}.")
    family, name = family or find_family(values["family"]), values.pop("family", None)
    source = "The config" if isinstance(config, ConfigDict) else str(config)
    require_known(values, from_dict(family, {}).to_dict(), source, f"{family.name} model", example)
    if name not in (None, family.name):
        raise InputError(f"{source} is for a {name} model, not a {family.name}. Use its own package.")
    return from_dict(family, values)


def config_values(config: str | os.PathLike[str] | ConfigDict, example: str) -> dict[str, Any]:
    """Returns the nested values of a `ConfigDict`, or of what `get_config` returns in a config file."""
    if isinstance(config, ConfigDict):
        return config.to_dict()
    if not isinstance(config, str | os.PathLike):
        raise InputError(
            f"The config is a {type(config).__name__}. Give a name such as own_region, a ConfigDict, or for a network "
            "of your own the result of downscaling.network_family."
        )
    return call_config_file(os.fspath(config), "get_config", example, lambda found: found.to_dict())


def call_config_file(argument: str, function: str, example: str, convert: Callable[[Any], Any] = lambda x: x) -> Any:
    """Returns the result of `function` in `FILE[:VARIANT]`. Outside a checkout, `configs/` is the installed one."""
    path, variant = split_variant(argument)
    if not path.exists() and path.parent == Path("configs"):
        path = Path(__file__).parents[1] / path
    if not path.is_file():
        raise InputError(f"There is no config file {argument}. Try {example}.")
    try:
        get = runpy.run_path(str(path))[function]
        return convert(get(variant) if variant else get())
    except Exception as error:  # The file is the user's own code, so it may raise anything.
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"Cannot get a config from {function}() in {path}: {cause}") from error


def run_config_file(argument: str, defaults: Mapping[str, Any], kind: str, example: str) -> dict[str, Any]:
    require_known(values := config_values(argument, example), defaults, argument, kind, example)
    return values


def require_known(values: Mapping[str, Any], defaults: Mapping[str, Any], source: str, kind: str, example: str) -> None:
    """Raises `InputError` if a config sets a field that the `defaults` of its kind lack."""
    if unknown := [name for name in flatten(values) if name not in flatten(defaults)]:
        raise InputError(
            f"{source} sets config.{unknown[0]}, which a {kind} lacks. If the file is for another model or command, "
            f"use that one. Otherwise, try {example}."
        )


def split_variant(argument: str) -> tuple[Path, str]:
    """Returns the file and the variant of `FILE.py[:VARIANT]`, or of `NAME[:VARIANT]` for `configs/NAME.py`."""
    if (named := re.fullmatch(r"(\w+)(?::(\w*))?", argument)) and not Path(argument).is_file():
        return Path("configs", f"{named[1]}.py"), named[2] or ""
    stem, separator, variant = argument.rpartition(".py:")
    return (Path(f"{stem}.py").expanduser(), variant) if separator else (Path(argument).expanduser(), "")


def override(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Returns the config with some fields changed, by their dotted names."""
    values = config.to_dict()
    if "sampler" in values and overrides.get("sampler.method") not in (None, values["sampler"]["method"]):
        values["sampler"] = dataclasses.asdict(config.family.sections["sampler"]())  # The old `steps` no longer apply.
    return from_dict(config.family, with_overrides(values, overrides))


def require_fields(values: Mapping[str, Any], names: Iterable[str]) -> None:
    known = flatten(values)
    for name in names:
        if name not in known:
            if section := [field for field in known if field.startswith(f"{name}.")]:
                raise InputError(f"config.{name} is a section. Name one of its fields, as in --config.{section[0]}.")
            nearest = difflib.get_close_matches(name.replace(".lr", ".learning_rate"), known, n=1, cutoff=0)[0]
            raise InputError(f"There is no config.{name}. Did you mean --config.{nearest}?")


def with_overrides(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Sets fields of `values` by their dotted names, from Python values or from typed text, and returns `values`."""
    require_fields(values, overrides)
    current = flatten(values)
    for name, value in overrides.items():
        section, _, field = name.rpartition(".")
        (values[section] if section else values)[field] = _parse(name, as_text(value), current[name])
    return values


def ablation_config(config: Config) -> Config | None:
    """Returns the config of the second model that `evaluate.ablation` asks for, or None if it asks for none."""
    if not (text := config.settings.evaluate.ablation.strip()):
        return None
    changes = dict(item.strip().partition("=")[::2] for item in re.split(r",(?=[^,]*=)", text))
    if shared := [name for name in changes if name.partition(".")[0] not in ("seed", "train", *config.sections)]:
        raise InputError(
            f"config.evaluate.ablation changes {shared[0]!r}, but both models must be tested in the same way. Give "
            f"NAME=VALUE for seed, or for fields of train, {', '.join(config.sections)}."
        )
    return override(config, changes | {"evaluate.ablation": ""})


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    flat = {name: value for name, value in values.items() if not isinstance(value, Mapping)}
    return flat | {f"{name}.{f}": v for name, section in values.items() if name not in flat for f, v in section.items()}


def as_text(value: Any) -> str:
    """Returns a Python value as it would be typed for an option. The items of a list are separated by commas."""
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    return settings.comma_joined(value) if is_list else "" if value is None else str(value)


def _parse(name: str, text: str, like: Any) -> Any:
    try:
        if isinstance(like, tuple):
            return tuple(float(item) for item in settings.comma_separated(text.strip("()[]")))
        if isinstance(like, bool):
            return bool(["false", "true"].index(text.lower()))
        if isinstance(like, int) and float(text).is_integer():
            return int(float(text))
        return type(like)(text)
    except ValueError:
        raise InputError(f"config.{name} cannot be {text!r}. Give a value of the same kind as {like!r}.") from None
