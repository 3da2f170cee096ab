"""The grids of a recipe, and how a provider's grid lies against them."""

import dataclasses
import functools

import numpy as np
import xarray as xr

from downscaling.cf.georeference import axis_attributes, mesh_coordinates
from downscaling.data.form import COARSE, FINE
from downscaling.geometry.meshes import GEOGRAPHIC, Mesh, Rectilinear, rotated_pole, transform, wrap
from downscaling.geometry.regridding import Regridder, regridder
from downscaling.preparation.recipe import GridRecipe

FINER = 1.3  # Source cells across a target cell, above which interpolation would skip some.


@dataclasses.dataclass(frozen=True)
class Grids:
    fine: Rectilinear
    coarse: Rectilinear
    # Where predictors are derived: a GCM's grid, or else the coarse one with a margin for derivatives.
    working: Rectilinear

    def coordinates(self) -> xr.Dataset:
        coords = mesh_coordinates(self.coarse, COARSE) | mesh_coordinates(self.fine, FINE)
        for mesh, dims, suffix in (self.fine, FINE, ""), (self.coarse, COARSE, "_coarse"):
            for axis, name in enumerate(("lat", "lon")):
                along = dims[axis : axis + 1] if mesh.crs == GEOGRAPHIC else dims
                values = (mesh.y, mesh.x)[axis] if mesh.crs == GEOGRAPHIC else mesh.lon_lat()[1 - axis]
                coords[name + suffix] = xr.Variable(along, values, axis_attributes(GEOGRAPHIC, axis))
        return xr.Dataset(coords=coords)


@functools.cache
def grids_of(grid: GridRecipe, via: tuple[float, ...]) -> Grids:
    def mesh(factor: int, margin: int = 0) -> Rectilinear:
        step = grid.resolution * factor
        y, x = (
            (start + step * (np.arange(-margin, count * grid.factor // factor + margin) + 0.5)).round(9)
            for start, count in zip(grid.box[::2], grid.coarse_shape, strict=True)
        )
        return Rectilinear(rotated_pole(*grid.pole) if grid.pole else GEOGRAPHIC, y, x, (step, step))

    working = mesh(grid.factor, margin=1)
    if via:  # Its centres are whole multiples of its steps.
        lon, lat = working.lon_lat()
        places = lat, wrap(lon, lon[0, lon.shape[1] // 2])
        y, x = (step * np.arange(a.min() // step - 1, a.max() // step + 3) for a, step in zip(places, via, strict=True))
        working = Rectilinear(GEOGRAPHIC, y, x)
    return Grids(mesh(1), mesh(grid.factor), working)


@functools.lru_cache(64)
def cover(source: Mesh, target: Rectilinear) -> float:
    """The share of the target's centres, of a sample that reaches its edges, that lie in the source."""
    y, x = (axis[np.linspace(0, len(axis) - 1, min(len(axis), 100)).astype(int)] for axis in (target.y, target.x))
    return float(np.mean(~np.isnan(_places(source, target, y, x)).any(axis=0)))


@functools.lru_cache(64)
def mover(source: Mesh, target: Rectilinear, method: str) -> Regridder:
    if method == "auto":
        y, x = (axis[np.linspace(0, len(axis) - 1, 9).astype(int)] for axis in (target.y, target.x))
        moves = _places(source, target, y, x + target.step[1]) - _places(source, target, y, x)
        widths = np.hypot(*moves[:, ~np.isnan(moves).any(axis=0)])
        method = "conservative" if len(widths) and np.median(widths) > FINER else "bilinear"
    return regridder(source, target, method)


def _places(source: Mesh, target: Mesh, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.array(source.locate(*transform(*(part.ravel() for part in np.meshgrid(x, y)), target.crs, source.crs)))  # type: ignore[call-arg, arg-type]
