"""The place that a forecast is for, and what a model remembers of it from training."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from downscaling.data.form import FINE
from downscaling.data.grid import Grid, nearest_cells
from downscaling.data.paired import Fields, Paired
from downscaling.data.region import Region
from downscaling.errors import InputError


@dataclasses.dataclass(frozen=True)
class Site:
    grid: Grid
    static: np.ndarray  # [H, W, S], in the model's units
    cells: np.ndarray | None = None  # [H, W]: see `Family.numbers_cells`.
    ever_observed: np.ndarray | None = None  # [H, W], in training. Earlier models lack this and the next.
    ever_missing: np.ndarray | None = None  # [h, w, P]: where each predictor had a gap in training.

    @property
    def modelled(self) -> np.ndarray | None:
        """`[H, W]`: the cells that the network draws, or None if it draws them all."""
        return None if self.cells is None or (self.cells >= 0).all() else self.cells >= 0

    @functools.cached_property
    def nearest_modelled(self) -> np.ndarray | None:
        """`[2, H, W]`: for each cell, the row and the column of the nearest that the network draws; or None."""
        return None if self.modelled is None else nearest_cells(~self.modelled)

    def is_at(self, grid: Grid, static: np.ndarray) -> bool:
        """With no coordinates to tell by, the shape and the static fields must do."""
        matches = self.grid.matches(grid)
        return np.allclose(self.static, static, 1e-3, 1e-3, equal_nan=True) if matches is None else matches


def find_site(region: Region, sites: Mapping[str, Site], static: Fields, is_tied: bool) -> Site:
    """What the inputs lack of the fine grid comes from the training site with the same coordinates.

    A model that `is_tied` to its `sites` refuses any other.
    """
    file = region.first
    known = next((site for site in sites.values() if site.grid.matches(file.grid)), None)
    is_fine = file.grid.factor > 1 and any(site.grid.shape == file.grid.coarse_shape for site in sites.values())
    if is_fine and known is None and FINE[0] not in file.dataset.sizes:
        raise InputError(
            f"The one grid of {region.source} has the shape of the model's fine grid. Put the predictors on its coarse "
            "grid; or, if this is a larger region, add the fine grid's coordinates."
        )
    if is_tied and all(site.grid.matches(file.grid) is False for site in sites.values()):
        raise _elsewhere(region, sites)
    given = {name: static[name] for name in static if known is None or name in file.dataset}
    file.require({}, given)
    fields = np.empty((*file.grid.shape, len(static)), np.float32) if known is None else known.static.copy()
    fields[..., [name in given for name in static]] = file.read_static(given)
    if known:
        return dataclasses.replace(known, grid=_with_coordinates(file, known.grid), static=fields)
    for site in sites.values():
        if site.is_at(file.grid, fields):
            return dataclasses.replace(site, grid=file.grid, static=fields)
    if is_tied:
        raise _elsewhere(region, sites)
    is_numbered = any(site.cells is not None for site in sites.values())
    return Site(file.grid, fields, np.zeros(file.grid.shape, np.int32) if is_numbered else None)


def _with_coordinates(file: Paired, trained: Grid) -> Grid:
    """Returns the inputs' own grid, or that of training if they have no fine one or no coordinates on it."""
    if FINE[0] not in file.dataset.sizes:
        return trained
    if set(FINE) <= set(file.grid.coords.dims):
        return file.grid
    turned = {dim: slice(None, None, -1) for dim in {*trained.reversed_dims} ^ {*file.grid.reversed_dims}}
    return dataclasses.replace(file.grid, coords=trained.coords.isel(turned, missing_dims="ignore"))


def _elsewhere(region: Region, sites: Mapping[str, Site]) -> InputError:
    trained = "; ".join(f"{name}: {site.grid.describe()}" for name, site in sites.items())
    return InputError(
        f"The grid of {region.source} ({region.grid.describe()}) is not one that the model learnt its location map on "
        f"({trained}). Regrid the inputs, or train a model with --config.model.location_channels=0, which takes any."
    )
