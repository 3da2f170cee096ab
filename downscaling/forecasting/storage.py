"""The folder `model/`, which holds only JSON and plain arrays, so that loading a model runs none of its author's code.

Anyone may have written the folder, so all of it is checked before it is used.
"""

import dataclasses
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import jax
import msgspec
import numpy as np
import xarray as xr
from flax import traverse_util

from downscaling import settings
from downscaling.cf.axes import other_model
from downscaling.data.grid import NestedGrid
from downscaling.data.schema import COARSE, FINE, Schema, Target
from downscaling.data.target_transforms import TRANSFORMS
from downscaling.data.transforms import YEAR, TrainingSummary, Transforms, fields_of
from downscaling.errors import InputError
from downscaling.family import Family, changed_code, find_family
from downscaling.forecasting.adjustment import Adjustment
from downscaling.forecasting.calibration import Calibration
from downscaling.forecasting.domain import Domain
from downscaling.forecasting.model import Model
from downscaling.limits import LARGEST_FACTOR, MOST_UNPACKED_BYTES
from downscaling.runtime import files
from downscaling.runtime.progress import log
from downscaling.runtime.resuming import fingerprint

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Dimension = Literal["y", "x", "y_coarse", "x_coarse"]

DESCRIPTION, WEIGHTS, DOMAINS, ADJUSTMENTS = "model.json", "weights.npz", "sites.npz", "adjustments"
_DOMAIN_ARRAYS = ("static", "cells", "ever_observed", "ever_missing")


class _Header(TypedDict):
    family: str


class Coordinate(TypedDict):
    dims: list[Dimension]
    attrs: dict[str, Any]


class GridDescription(TypedDict):
    shape: tuple[Count, Count]
    coarse_shape: tuple[Count, Count]
    reversed_dims: tuple[Dimension, ...]
    coords: dict[str, Coordinate]


class DatesSeen(TypedDict):
    """The first and the last time of each date range in a split."""

    train: list[str]
    validation: list[str]


class DatesInherited(TypedDict):
    bounds: tuple[float, float, float, float] | None
    dates: list[list[str]]


class History(TypedDict):
    """The parts of a model's history that a later run relies on."""

    seed: int
    steps: int
    patience: int
    members: int
    synthetic: bool
    description: str
    dates_seen: dict[str, DatesSeen]
    dates_inherited: list[DatesInherited]
    recipes: dict[str, str]
    chosen_step: NotRequired[int]
    probe: NotRequired[dict[str, list[float]]]


class TargetDescription(TypedDict):
    name: Literal["precipitation"]
    units: str
    period_hours: Annotated[float, msgspec.Meta(ge=0, le=1e6)] | None
    transform: dict[str, Any]
    valid_range: tuple[Annotated[float, msgspec.Meta(ge=0)], Annotated[float, msgspec.Meta(gt=0)]]


@dataclasses.dataclass(frozen=True)
class Description:
    """The contents of `model.json`."""

    family: str
    checksum: str  # This covers the weights.
    architecture: dict[str, Any]
    precision: Literal["bfloat16", "tf32", "float32"]
    factor: Annotated[int, msgspec.Meta(ge=1, le=LARGEST_FACTOR)]
    target: TargetDescription
    history: History
    transforms: Transforms
    sites: dict[str, GridDescription]  # These are the training domains.
    sampler: dict[str, Any] | None
    calibration: Calibration | None
    patch: tuple[Count, Count]
    summary: TrainingSummary | None
    description_checksum: str | None  # Without it, a changed digit would give a plausible forecast.

    @property
    def schema(self) -> Schema:
        transform: Any = msgspec.convert(self.target["transform"], TRANSFORMS[self.target["transform"]["kind"]])
        target = Target(**{**self.target, "transform": transform})  # type: ignore[arg-type]
        return Schema(fields_of(self.transforms.predictors), fields_of(self.transforms.static), target, self.factor)

    def __post_init__(self) -> None:
        transform, knots, seen = vars(self.schema.target.transform), self.calibration, self.history["dates_seen"]
        inherited = [dates for one in self.history["dates_inherited"] for dates in one["dates"]]
        spans = [*inherited, *(one["train"] for one in seen.values()), *(one["validation"] for one in seen.values())]
        claims = {
            "predictors": len(self.transforms.predictors) > 0,
            "transforms of rain": min(self.transforms.rain.hours, transform.get("hours", 1)) >= 1,
            "transforms of the target": transform.get("scale", 1) > 0,
            "scales": all(channel.scale for channel in self.transforms.predictors + self.transforms.static),
            "summaries": not self.summary or _is_possible(self.summary, len(self.transforms.predictors)),
            "knots": not knots or len(knots.outputs) == len(knots.targets) > 0,
            "patches": self.patch == (0, 0) or all(side and side % self.factor == 0 for side in self.patch),
            "dates": set(seen) <= set(self.sites) and all(len(ends) % 2 == 0 for ends in spans),
            "grids": all(g["shape"] == tuple(self.factor * n for n in g["coarse_shape"]) for g in self.sites.values()),
        }
        if wrong := [what for what, holds in claims.items() if not holds]:
            raise ValueError(f"its {wrong[0]} are impossible")


def _is_possible(summary: TrainingSummary, predictors: int) -> bool:
    rows = summary.least_peaks + summary.least_evenness
    has_rows = len(summary.least_peaks) == len(summary.least_evenness) and {len(row) for row in rows} == {predictors}
    return has_rows and summary.step_hours >= 0 and all(0 <= day < YEAR for day in summary.days)


def save_model(model: Model, folder: Path) -> None:
    """Writes the model to `folder`, and replaces whatever is there."""
    target = model.schema.target
    parts = {
        "architecture": model.architecture,
        "sampler": model.sampling,
        "calibration": model.calibration,
        "summary": model.summary,
        "transforms": model.transforms,
    }
    description = {
        "family": model.family.name,
        "checksum": model.checksum,
        "precision": model.precision,
        "patch": model.patch,
        "factor": model.schema.factor,
        "target": vars(target) | {"transform": {"kind": target.transform.kind, **vars(target.transform)}},
        "history": model.history,
        **{name: part and dataclasses.asdict(part) for name, part in parts.items()},
        "sites": {name: _describe(domain.grid) for name, domain in model.domains.items()},
    }
    arrays: dict[str, Any] = {}
    for name, domain in model.domains.items():
        arrays |= {f"{name}/{key}": array for key, array in _arrays_of(domain).items()}
        arrays |= {f"{name}/coords/{key}": coord.values for key, coord in domain.grid.coords.coords.items()}
    with files.atomically(folder) as partial:
        files.write_json(partial / DESCRIPTION, description | {"description_checksum": _checksum(description, model)})
        np.savez(partial / WEIGHTS, **traverse_util.flatten_dict(jax.device_get(model.weights), sep="/"))
        np.savez_compressed(partial / DOMAINS, **arrays)
        for name, adjustment in model.adjustments.items():
            save_adjustment(adjustment, name, partial)


def save_for_user(model: Model, folder: Path, overwrite: bool) -> None:
    """Writes the model to a folder that a user has named, unless that would destroy anything."""
    if folder.is_file() or {path.name for path in folder.glob("*")} - {DESCRIPTION, WEIGHTS, DOMAINS, ADJUSTMENTS}:
        raise InputError(f"{folder} holds other files than a model's. Save the model in a folder of its own.")
    if any(folder.glob("*")) and not overwrite:
        try:
            stored = load(folder, family=model.family)
            is_same = stored.fingerprint == model.fingerprint and stored.adjustments.keys() <= model.adjustments.keys()
        except InputError:
            is_same = False
        if not is_same:
            raise InputError(f"{folder} holds another model. Choose a new folder, or replace it with overwrite=True.")
    save_model(model, folder)


def save_adjustment(adjustment: Adjustment, name: str, folder: Path) -> None:
    """Adds an adjustment to the model in `folder`."""
    with files.atomically(folder / ADJUSTMENTS / f"{name}.npz") as partial, partial.open("wb") as file:
        np.savez_compressed(file, **vars(adjustment))


def load(folder: str | os.PathLike[str], *, family: Family | None = None) -> Model:
    """Loads a trained model of any family. Loading runs no code from the folder.

    Args:
        folder: A folder that `Model.save` wrote, or a work directory.
        family: Your own family, if no installed package registers it. The model must then be of this family.
    """
    if not isinstance(family, Family | None):
        raise InputError(f"family is a {type(family).__name__}. Give the result of downscaling.network_family.")
    root = Path(folder).expanduser()
    folder = root if (root / DESCRIPTION).exists() else root / "model"
    if not (folder / DESCRIPTION).exists():
        raise InputError(f"There is no trained model in {root}. Train one first, or name the folder that holds model/.")
    stored = files.read_json(folder / DESCRIPTION, _Header)
    if family and stored["family"] != family.name:
        raise InputError(f"{folder} holds a {stored['family']} model, not a {family.name}. Use its own package.")
    family = family or find_family(stored["family"])
    try:
        current = files.upgrade("model", stored)
        description = msgspec.convert(current, Description)
        model = _assemble(description, current["history"], folder, family)
        if model.checksum != description.checksum:
            raise ValueError("its weights have changed")
        if description.description_checksum not in (None, _checksum(stored, model)):
            raise ValueError(f"its {DESCRIPTION} or {DOMAINS} has changed")
    except Exception as error:  # The zip and array formats raise many kinds of error for a damaged file.
        raise InputError(f"The model in {folder} is damaged or incomplete ({error}). Copy it again, whole.") from error
    if (probe := model.history.get("probe")) and "network" in changed_code(
        probe, family.probe(model.layout, model=model.architecture)
    ):
        log.warning("Warning: the network's code has changed since %s was trained, so its rain will be wrong.", folder)
    return model


def _checksum(description: dict[str, Any], model: Model) -> str:
    """Returns a checksum of all that a forecast depends on, except for the weights."""
    arrays = [a for s in model.domains.values() for a in (*_arrays_of(s).values(), *s.grid.coords.coords.values())]
    parts = {k: v for k, v in description.items() if k not in ("history", "format_version", "description_checksum")}
    return fingerprint(parts, [zlib.crc32(np.asarray(array).tobytes()) for array in arrays])


def _arrays_of(domain: Domain) -> dict[str, np.ndarray]:
    return {key: array for key in _DOMAIN_ARRAYS if (array := getattr(domain, key)) is not None}


def _assemble(description: Description, history: dict[str, Any], folder: Path, family: Family) -> Model:
    sampler = family.sections.get("sampler")
    arrays, transforms = _read_arrays(folder / DOMAINS), description.transforms
    domains = {name: _domain(name, grid, arrays, transforms) for name, grid in description.sites.items()}
    adjustments = (folder / ADJUSTMENTS).glob("[!.]*.npz")
    model = Model(
        family=family,
        architecture=settings.build(family.sections["model"], description.architecture, "model."),
        precision=description.precision,
        schema=description.schema,
        transforms=transforms,
        sampling=sampler and settings.build(sampler, description.sampler or {}, "sampler."),
        calibration=description.calibration,
        patch=description.patch,
        summary=description.summary,
        adjustments={path.stem: _adjustment(path, domains, len(transforms.predictors)) for path in adjustments},
        domains=domains,
        weights=traverse_util.unflatten_dict(_read_arrays(folder / WEIGHTS), sep="/"),
        history=history,
    )
    is_numbered = all(model.patch) and domains and all(domain.cells is not None for domain in domains.values())
    if family.takes_cells(model.architecture) and not is_numbered:
        raise ValueError("it lacks the numbers of its cells")
    return model


def _read_arrays(path: Path) -> dict[str, Any]:
    with np.load(path, allow_pickle=False) as stored:
        if sum(part.file_size for part in stored.zip.infolist()) > path.stat().st_size + MOST_UNPACKED_BYTES:
            raise ValueError(f"{path.name} would grow by over {MOST_UNPACKED_BYTES:,} bytes when it is unpacked")
        return dict(stored)


def _adjustment(path: Path, domains: Mapping[str, Domain], predictors: int) -> Adjustment:
    found = Adjustment(**{name: array if array.ndim else array.item() for name, array in _read_arrays(path).items()})
    other_model(found.names, found.names)  # It raises if they are not names.
    shape = *domains[found.region].grid.coarse_shape, predictors
    if {found.gain.shape, found.shift.shape, found.gcm_moments.shape[1:]} != {shape} or not len(found.months):
        raise ValueError(f"{path.name} is not for its grid and predictors")
    return found


def _describe(grid: NestedGrid) -> dict[str, Any]:
    coords = {name: coord.variable.to_dict(data=False) for name, coord in grid.coords.coords.items()}
    return vars(grid) | {"coords": {name: {"dims": c["dims"], "attrs": c["attrs"]} for name, c in coords.items()}}


def _domain(name: str, grid: GridDescription, arrays: Mapping[str, np.ndarray], transforms: Transforms) -> Domain:
    coords = {key: (c["dims"], arrays[f"{name}/coords/{key}"], c["attrs"]) for key, c in grid["coords"].items()}
    nested = NestedGrid(grid["shape"], grid["coarse_shape"], grid["reversed_dims"], xr.Dataset(coords=coords))
    domain = Domain(nested, arrays[f"{name}/static"], *(arrays.get(f"{name}/{key}") for key in _DOMAIN_ARRAYS[1:]))
    shapes = {
        "static": (*nested.shape, len(transforms.static)),
        "ever_missing": (*nested.coarse_shape, len(transforms.predictors)),
    }
    fits = all(array.shape == shapes.get(key, nested.shape) for key, array in _arrays_of(domain).items())
    are_masks = all(array.dtype == bool for key, array in _arrays_of(domain).items() if key.startswith("ever"))
    sizes = set(zip(FINE + COARSE, nested.shape + nested.coarse_shape, strict=True))
    if not (fits and are_masks and nested.coords.sizes.items() <= sizes):
        raise ValueError(f"the arrays of {name} do not fit its grid")
    return domain
