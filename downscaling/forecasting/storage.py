"""The form of `model.json`. A stranger may have written it, so all of it is checked before it is used.

The folder `model/`: JSON and plain arrays, so that loading a stranger's model runs none of their code.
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
from downscaling.cf.members import other_model
from downscaling.data.grid import NestedGrid
from downscaling.data.schema import COARSE, FINE
from downscaling.data.transforms import YEAR, TrainingSummary, Transforms
from downscaling.errors import InputError
from downscaling.family import Family, find_family
from downscaling.forecasting.adjustment import Adjustment
from downscaling.forecasting.calibration import Calibration
from downscaling.forecasting.domain import Domain
from downscaling.forecasting.model import Model
from downscaling.limits import LARGEST_FACTOR, MOST_UNPACKED_BYTES
from downscaling.runtime import files
from downscaling.runtime.resuming import fingerprint

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Dimension = Literal["y", "x", "y_coarse", "x_coarse"]

DESCRIPTION, WEIGHTS, SITES, ADJUSTMENTS = "model.json", "weights.npz", "sites.npz", "adjustments"
SEAL = "description_checksum"  # A changed digit would otherwise give a plausible forecast. Early models lack it.
_SITE_ARRAYS = ("static", "cells", "ever_observed", "ever_missing")
_AS_THEY_ARE = ("factor", "rain_units", "period_hours", "history")


class Coordinate(TypedDict):
    dims: list[Dimension]
    attrs: dict[str, Any]


class GridDescription(TypedDict):
    shape: tuple[Count, Count]
    coarse_shape: tuple[Count, Count]
    reversed_dims: tuple[Dimension, ...]
    coords: dict[str, Coordinate]


class Seen(TypedDict):
    """The first and the last time of each stretch."""

    train: list[str]
    validation: list[str]


class Inherited(TypedDict):
    bounds: tuple[float, float, float, float] | None
    dates: list[list[str]]


class History(TypedDict):
    """The parts that a later run relies on."""

    seed: int
    steps: int
    members: int
    synthetic: bool
    dates_seen: dict[str, Seen]
    dates_inherited: NotRequired[list[Inherited]]
    recipes: NotRequired[dict[str, str]]
    chosen_step: NotRequired[int]


@dataclasses.dataclass(frozen=True)
class Description:
    family: str
    checksum: str  # Of the weights.
    architecture: dict[str, Any]
    precision: Literal["bfloat16", "tf32", "float32"]
    factor: Annotated[int, msgspec.Meta(ge=1, le=LARGEST_FACTOR)]
    rain_units: str
    period_hours: Annotated[float, msgspec.Meta(ge=0, le=1e6)] | None
    history: History
    transforms: Transforms
    sites: dict[str, GridDescription]
    sampler: dict[str, Any] | None = None
    calibration: Calibration | None = None
    patch: tuple[Count, Count] = (0, 0)
    summary: TrainingSummary | None = None
    # Before 0.8.0, `precision` was a setting that CPUs ignored. Such a model is read as float32, which they used.
    precision_was_used: bool = False

    def __post_init__(self) -> None:
        rain, root, knots = self.transforms.rain, self.transforms.root, self.calibration
        seen = self.history["dates_seen"]
        inherited = [dates for one in self.history.get("dates_inherited", []) for dates in one["dates"]]
        spans = [*inherited, *(one["train"] for one in seen.values()), *(one["validation"] for one in seen.values())]
        claims = {
            "predictors": len(self.transforms.predictors) > 0,
            "transforms of rain": rain.hours >= 1 and rain.cap > 0 and (not root or min(root.scale, root.cap) > 0),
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
    description = {
        "family": model.family.name,
        "checksum": model.checksum,
        "architecture": dataclasses.asdict(model.architecture),
        "sampler": model.sampling and dataclasses.asdict(model.sampling),
        "calibration": model.calibration and dataclasses.asdict(model.calibration),
        "precision": model.precision,
        "precision_was_used": True,
        "patch": model.patch,
        "summary": model.summary and dataclasses.asdict(model.summary),
        **{name: getattr(model, name) for name in _AS_THEY_ARE},
        "transforms": dataclasses.asdict(model.transforms),
        "sites": {name: _describe(site.grid) for name, site in model.sites.items()},
    }
    arrays: dict[str, Any] = {}
    for name, site in model.sites.items():
        arrays |= {f"{name}/{key}": array for key, array in _arrays_of(site).items()}
        arrays |= {f"{name}/coords/{key}": coord.values for key, coord in site.grid.coords.coords.items()}
    with files.atomically(folder) as partial:
        files.write_json(partial / DESCRIPTION, description | {SEAL: _seal(description, model)})
        np.savez(partial / WEIGHTS, **traverse_util.flatten_dict(jax.device_get(model.weights), sep="/"))
        np.savez_compressed(partial / SITES, **arrays)
        for name, adjustment in model.adjustments.items():
            save_adjustment(adjustment, name, partial)


def save_adjustment(adjustment: Adjustment, name: str, folder: Path) -> None:
    """Adds it to the model in `folder`."""
    with files.atomically(folder / ADJUSTMENTS / f"{name}.npz") as partial, partial.open("wb") as file:
        np.savez_compressed(file, **vars(adjustment))


def load_model(workdir: str | os.PathLike[str], family: Family | None = None) -> Model:
    """The model in a work directory, or in a `model/` folder. If `family` is given, it must be of that one."""
    root = Path(workdir).expanduser()
    folder = root if (root / DESCRIPTION).exists() else root / "model"
    if not (folder / DESCRIPTION).exists():
        raise InputError(f"There is no trained model in {root}. Train one first, or name the folder that holds model/.")
    stored = files.read_json(folder / DESCRIPTION, Description)
    if family and stored["family"] != family.name:
        raise InputError(f"{folder} holds a {stored['family']} model, not a {family.name}. Use its own package.")
    family = family or find_family(stored["family"])
    try:
        model = _assemble(stored, folder, family)
        if model.checksum != stored["checksum"]:
            raise ValueError("its weights have changed")
        if SEAL in stored and stored.pop(SEAL) != _seal(stored, model):
            raise ValueError(f"its {DESCRIPTION} or {SITES} has changed")
    except Exception as error:  # The zip and array formats have many words for damage.
        raise InputError(f"The model in {folder} is damaged or incomplete ({error}). Copy it again, whole.") from error
    return model


def _seal(description: dict[str, Any], model: Model) -> str:
    """Of all but the weights that a forecast depends on."""
    sites = model.sites.values()
    arrays = [a for s in sites for a in (*_arrays_of(s).values(), *s.grid.coords.coords.values())]
    parts = {name: part for name, part in description.items() if name != "history"}
    return fingerprint(parts, [zlib.crc32(np.asarray(array).tobytes()) for array in arrays])


def _arrays_of(site: Domain) -> dict[str, np.ndarray]:
    return {key: array for key in _SITE_ARRAYS if (array := getattr(site, key)) is not None}


def _assemble(stored: dict[str, Any], folder: Path, family: Family) -> Model:
    description, sampler = msgspec.convert(stored, Description), family.sections.get("sampler")
    arrays, transforms = _read_arrays(folder / SITES), description.transforms
    sites = {name: _site(name, grid, arrays, transforms) for name, grid in description.sites.items()}
    adjustments = (folder / ADJUSTMENTS).glob("[!.]*.npz")
    model = Model(
        family=family,
        architecture=settings.build(family.sections["model"], description.architecture, "model."),
        precision=description.precision if description.precision_was_used else "float32",
        transforms=transforms,
        sampling=sampler and settings.build(sampler, stored["sampler"], "sampler."),
        calibration=description.calibration,
        patch=description.patch,
        summary=description.summary,
        adjustments={path.stem: _adjustment(path, sites, len(transforms.predictors)) for path in adjustments},
        sites=sites,
        weights=traverse_util.unflatten_dict(_read_arrays(folder / WEIGHTS), sep="/"),
        **{name: stored[name] for name in _AS_THEY_ARE},
    )
    is_numbered = all(model.patch) and sites and all(site.cells is not None for site in sites.values())
    if (family.numbers_cells or family.has_location_map(model.architecture)) and not is_numbered:
        raise ValueError("it lacks the numbers of its cells")
    return model


def _read_arrays(path: Path) -> dict[str, Any]:
    with np.load(path, allow_pickle=False) as stored:
        if sum(part.file_size for part in stored.zip.infolist()) > path.stat().st_size + MOST_UNPACKED_BYTES:
            raise ValueError(f"{path.name} would grow by over {MOST_UNPACKED_BYTES:,} bytes when it is unpacked")
        return dict(stored)


def _adjustment(path: Path, sites: Mapping[str, Domain], predictors: int) -> Adjustment:
    found = Adjustment(**{name: array if array.ndim else array.item() for name, array in _read_arrays(path).items()})
    other_model(found.names, found.names)  # It raises if they are not names.
    shape = *sites[found.region].grid.coarse_shape, predictors
    if {found.gain.shape, found.shift.shape, found.gcm_moments.shape[1:]} != {shape} or not len(found.months):
        raise ValueError(f"{path.name} is not for its grid and predictors")
    return found


def _describe(grid: NestedGrid) -> dict[str, Any]:
    coords = {name: coord.variable.to_dict(data=False) for name, coord in grid.coords.coords.items()}
    return vars(grid) | {"coords": {name: {"dims": c["dims"], "attrs": c["attrs"]} for name, c in coords.items()}}


def _site(name: str, grid: GridDescription, arrays: Mapping[str, np.ndarray], transforms: Transforms) -> Domain:
    coords = {key: (c["dims"], arrays[f"{name}/coords/{key}"], c["attrs"]) for key, c in grid["coords"].items()}
    nested = NestedGrid(grid["shape"], grid["coarse_shape"], grid["reversed_dims"], xr.Dataset(coords=coords))
    site = Domain(nested, arrays[f"{name}/static"], *(arrays.get(f"{name}/{key}") for key in _SITE_ARRAYS[1:]))
    shapes = {
        "static": (*nested.shape, len(transforms.static)),
        "ever_missing": (*nested.coarse_shape, len(transforms.predictors)),
    }
    fits = all(array.shape == shapes.get(key, nested.shape) for key, array in _arrays_of(site).items())
    are_masks = all(array.dtype == bool for key, array in _arrays_of(site).items() if key.startswith("ever"))
    sizes = set(zip(FINE + COARSE, nested.shape + nested.coarse_shape, strict=True))
    if not (fits and are_masks and nested.coords.sizes.items() <= sizes):
        raise ValueError(f"the arrays of {name} do not fit its grid")
    return site
