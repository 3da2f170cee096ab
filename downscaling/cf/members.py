"""The ensemble members and the pressure levels of a variable, and the climate model that made it."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from downscaling.cf import units

MEMBER_DIMS = ("ensemble_member", "number", "realization", "member")
MEMBER_ATTRIBUTES = ("variant_label", "driving_variant_label", "driving_model_ensemble_member")
MODEL_ATTRIBUTES = ("driving_source_id", "driving_model_id", "source_id", "model_id")  # CORDEX and CMIP use these.

Places = dict[str, dict[Hashable, int]]  # Maps each label to its index along its dimension, if there is one.


def member_names(dataset: xr.Dataset | xr.DataArray) -> list[Hashable]:
    """Returns the dimensions and scalar coordinates that hold members, by their names or their standard name."""
    marked = [key for key, coord in dataset.coords.items() if coord.attrs.get("standard_name") == "realization"]
    names = dict.fromkeys(["input_member", *MEMBER_DIMS, "member_id", "ens", *marked])
    present = dataset.variables if isinstance(dataset, xr.Dataset) else dataset.coords
    return [key for key in names if key in dataset.dims or (key in present and not dataset[key].dims)]


def find_members(dataset: xr.Dataset, field: xr.DataArray | xr.Dataset) -> Places:
    """Returns the index of each member of a field, by label. A single member with no label gets the label ""."""
    if not (names := member_names(field)):
        return {next((str(dataset.attrs[key]) for key in MEMBER_ATTRIBUTES if key in dataset.attrs), ""): {}}
    # ECMWF's converters leave `number` at 0 in files whose members are under another name.
    coord = max((field[name] for name in names), key=lambda coord: (coord.size, labels_of(coord.values) != ["0"]))
    return {label: dict.fromkeys(coord.dims, n) for n, label in enumerate(labels_of(coord.values))}


def labels_of(values: Any) -> list[str]:
    """Returns labels as text, in which member 3 and member 3.0 are equal."""
    return [f"{label:g}" if isinstance(label, float) else str(label) for label in np.atleast_1d(values).tolist()]


def member_order(member: str) -> tuple[int, str]:
    """Returns a sort key that puts member "2" before member "10"."""
    return len(member), member


def member_coordinate(members: Sequence[str]) -> np.ndarray:
    return np.array(members, int if all(member.isdigit() for member in members) else str)


def find_levels(field: xr.DataArray) -> Places:
    """Returns the index of each pressure level, by its value in hPa. A field without levels has one, labelled ""."""
    for key, coord in field.coords.items():
        given = str(coord.attrs.get("units", "hPa" if key == "level" and coord.max() > 137 else ""))
        if coord.ndim <= 1 and coord.dtype.kind in "iuf" and given and units.converts(given, "hPa"):
            pressures = units.convert(np.atleast_1d(coord.values).astype(float), given, "hPa", str(key))
            return {f"{pressure:.5g}": dict.fromkeys(coord.dims, n) for n, pressure in enumerate(pressures)}
    return {"": {}}


def model_names(attributes: Mapping[Hashable, Any]) -> dict[str, str]:
    """Returns the attributes of a file that say which climate model made it."""
    return {key: str(attributes[key]) for key in (*MODEL_ATTRIBUTES, "source") if attributes.get(key) is not None}


def other_model(names: Mapping[str, str], others: Mapping[str, str]) -> tuple[str, str] | None:
    """Returns the two models' names if the `model_names` of two files show that they differ."""
    # CMIP5's model_id is CMIP6's source_id. The free text of `source` counts only where one file has no such name.
    for keys in MODEL_ATTRIBUTES[:2], MODEL_ATTRIBUTES[2:], ("source",):
        first, second = (next((one[key] for key in keys if key in one), None) for one in (names, others))
        if first and second and _model_words(first) != _model_words(second):
            return first, second
        if first and second and keys != MODEL_ATTRIBUTES[:2]:
            return None
    texts = [(a, b) for a in names.values() for b in others.values()]  # They use different attributes.
    pairs = [sorted(map(_model_words, pair), key=len) for pair in texts]
    return None if any(shorter in longer for shorter, longer in pairs) else next(iter(texts), None)


def _model_words(text: str) -> str:
    """Returns a model's name without scenarios, years and members, which differ between the files of one model."""
    varying = r"\b(historical|hist|future|(rcp|ssp)[\s\d.-]*|r\d+i\d+p\d+(f\d+)?|(1[89]|2[0-3])\d\d)\b"
    return re.sub(r"[\W_]", "", re.sub(varying, "", text.lower().replace("_", " ")))
