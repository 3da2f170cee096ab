"""The folder `model/`: JSON and plain arrays, so that loading a stranger's model runs none of their code."""

import dataclasses
import os
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr
from flax import traverse_util

from downscaling import files, settings
from downscaling.data.adjustment import Adjustment
from downscaling.data.calibration import Calibration
from downscaling.data.grid import Grid
from downscaling.data.transforms import Channel, RainTransform, RootTransform, Transforms
from downscaling.errors import InputError
from downscaling.family import Family, find_family
from downscaling.forecasting.model import Model
from downscaling.forecasting.site import Site

DESCRIPTION, WEIGHTS, SITES, ADJUSTMENTS = "model.json", "weights.npz", "sites.npz", "adjustments"
_AS_THEY_ARE = ("precision", "factor", "rain_units", "period_hours", "history")


def save_model(model: Model, folder: Path) -> None:
    description = {
        "family": model.family.name,
        "checksum": model.checksum,
        "architecture": dataclasses.asdict(model.architecture),
        "sampler": model.sampling and dataclasses.asdict(model.sampling),
        "calibration": model.calibration and dataclasses.asdict(model.calibration),
        "patch": model.patch,
        **{name: getattr(model, name) for name in _AS_THEY_ARE},
        "transforms": dataclasses.asdict(model.transforms),
        "sites": {name: _describe(site.grid) for name, site in model.sites.items()},
    }
    arrays: dict[str, Any] = {}
    for name, site in model.sites.items():
        arrays[f"{name}/static"] = site.static
        arrays |= {} if site.cells is None else {f"{name}/cells": site.cells}
        arrays |= {f"{name}/coords/{key}": coord.values for key, coord in site.grid.coords.coords.items()}
    with files.atomically(folder) as partial:
        files.write_json(partial / DESCRIPTION, description)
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
    description = files.read_json(folder / DESCRIPTION)
    if family and description.get("family") != family.name:
        raise InputError(
            f"{folder} holds a {description.get('family')} model, not a {family.name}. Use its own package."
        )
    try:
        model = _assemble(description, folder, family or find_family(description["family"]))
        if model.checksum != description["checksum"]:
            raise ValueError("its weights have changed")
    except InputError:
        raise
    except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"The model in {folder} is damaged or incomplete ({error}). Copy it again, whole.") from error
    return model


def _assemble(description: dict[str, Any], folder: Path, family: Family) -> Model:
    channels = {
        kind: tuple(Channel(**channel) for channel in description["transforms"][kind])
        for kind in ("predictors", "static")
    }
    root, sampler = description["transforms"].get("root"), family.sections.get("sampler")
    with (
        np.load(folder / WEIGHTS, allow_pickle=False) as weights,
        np.load(folder / SITES, allow_pickle=False) as arrays,
    ):
        return Model(
            family=family,
            architecture=settings.build(family.sections["model"], description["architecture"], "model."),
            transforms=Transforms(
                RainTransform(**description["transforms"]["rain"]), **channels, root=root and RootTransform(**root)
            ),
            sampling=sampler and settings.build(sampler, description["sampler"], "sampler."),
            calibration=(fitted := description.get("calibration"))
            and Calibration(tuple(fitted["outputs"]), tuple(fitted["targets"]), fitted["has_dry"]),
            patch=tuple(description.get("patch", (0, 0))),
            adjustments={path.stem: _adjustment(path) for path in (folder / ADJUSTMENTS).glob("[!.]*.npz")},
            sites={name: _site(name, grid, arrays) for name, grid in description["sites"].items()},
            weights=traverse_util.unflatten_dict(dict(weights), sep="/"),
            **{name: description[name] for name in _AS_THEY_ARE},
        )


def _adjustment(path: Path) -> Adjustment:
    with np.load(path, allow_pickle=False) as stored:
        return Adjustment(**{name: array if array.ndim else array.item() for name, array in stored.items()})


def _describe(grid: Grid) -> dict[str, Any]:
    coords = {name: coord.variable.to_dict(data=False) for name, coord in grid.coords.coords.items()}
    return vars(grid) | {"coords": {name: {"dims": c["dims"], "attrs": c["attrs"]} for name, c in coords.items()}}


def _site(name: str, grid: dict[str, Any], arrays: Any) -> Site:
    coords = {key: (c["dims"], arrays[f"{name}/coords/{key}"], c["attrs"]) for key, c in grid["coords"].items()}
    shape, coarse_shape, reversed_dims = (tuple(grid[key]) for key in ("shape", "coarse_shape", "reversed_dims"))
    nested = Grid(shape, coarse_shape, reversed_dims, xr.Dataset(coords=coords))
    return Site(nested, arrays[f"{name}/static"], arrays.get(f"{name}/cells"))
