"""Regridding as one sparse matrix, over only the window of the source that it needs."""

import dataclasses
import functools
import math

import numpy as np
from scipy import sparse

from downscaling.errors import InputError
from downscaling.geometry.meshes import Mesh, Rectilinear, transform
from downscaling.geometry.overlaps import cell_areas, overlaps

METHODS = ("bilinear", "nearest", "conservative")
LEAST_COVER = 0.5  # Of a cell's weight, or its area, that must have values.

Window = tuple[slice, slice]
WHOLE: Window = slice(None), slice(None)


@dataclasses.dataclass(frozen=True)
class Regridder:
    window: Window  # Of the source.
    weights: sparse.csr_array  # [target cell, cell of the window]. A row adds up to the share that is covered.
    shape: tuple[int, int]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """From the `window` of one field. Gaps are left out, and a cell that is mostly gap is NaN."""
        return finish(*self.sums(values))

    def sums(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weighted sum of the values and that of their weights, which add up over the parts of a mosaic."""
        is_gap = np.isnan(values).ravel()
        if not is_gap.any():
            return (self.weights @ values.ravel()).reshape(self.shape), self.cover
        total, cover = self.weights @ np.where(is_gap, 0, values.ravel()), self.weights @ ~is_gap
        return total.reshape(self.shape), cover.reshape(self.shape)

    @functools.cached_property
    def cover(self) -> np.ndarray:
        return self.weights.sum(axis=1).reshape(self.shape)


def finish(total: np.ndarray, cover: np.ndarray) -> np.ndarray:
    return total / np.where(cover >= LEAST_COVER, cover, np.nan)


@functools.lru_cache(16)
def regridder(source: Mesh, target: Mesh, method: str) -> Regridder:
    """The weights are kept, so they are computed once for any number of fields."""
    if method not in METHODS:
        raise InputError(f"There is no regridding method {method!r}. Use one of: {', '.join(METHODS)}.")
    if method == "conservative":
        return _conservative(source, target)
    x, y = (part.ravel() for part in target.places(source.crs))
    cells, weights = source.neighbours(x, y) if method == "bilinear" else _nearest(source, x, y)
    is_used = weights.T > 0
    rows, columns = np.divmod(cells.T[is_used], source.shape[1])
    down, across = _hull(rows), _hull(columns)
    width = across.stop - across.start
    places = (rows - down.start) * width + columns - across.start, np.append(0, np.cumsum(np.sum(weights > 0, axis=0)))
    parts = weights.T[is_used], *(numbers.astype(np.int32) for numbers in places)
    matrix = sparse.csr_array(parts, (len(x), (down.stop - down.start) * width))
    return Regridder((down, across), matrix, target.shape)


def _nearest(source: Mesh, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    places = np.array(source.locate(x, y))
    cells = np.ravel_multi_index(tuple(np.nan_to_num(places).round().astype(int)), source.shape, "clip")
    return cells[None], 1.0 * ~np.isnan(places).any(axis=0)[None]


def _conservative(source: Mesh, target: Mesh) -> Regridder:
    if not isinstance(target, Rectilinear):
        raise InputError("Conservative regridding needs a target with 1-D axes. Give it those, or use 'bilinear'.")
    rows, columns = _reach(source, target)
    down, across = _hull(rows), _hull(columns)
    width = across.stop - across.start
    shape = math.prod(target.shape), (down.stop - down.start) * width
    if not shape[1]:
        return Regridder((down, across), sparse.csr_array(shape), target.shape)
    areas = overlaps(source, rows, columns, target).tocoo()
    cells = np.add.outer((rows - down.start) * width, columns - across.start).ravel()[areas.col]
    shares = areas.data / cell_areas(target).ravel()[areas.row]
    return Regridder((down, across), sparse.csr_array((shares, (areas.row, cells)), shape), target.shape)


def _reach(source: Mesh, target: Rectilinear) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the columns of the source that may overlap the target."""
    (y, x), (height, width) = target.edges, source.shape
    corners = (part.ravel() for part in np.broadcast_arrays(*transform(x[None], y[:, None], target.crs, source.crs)))
    places = np.array(source.locate(*corners))
    is_inside = ~np.isnan(places).any(axis=0)
    if height == 1 and width > 1:  # A reduced grid: a band of whole circles, with some to spare.
        spare = 3 * math.isqrt(4 * width)
        return np.arange(1), np.arange(max(0, int(places[1].min()) - spare), min(width, int(places[1].max()) + spare))
    if not is_inside.all():  # The source ends within the target, so its own edge must be found there too.
        rims = [(np.arange(height), np.full(height, column)) for column in (0, width - 1)]
        rims += [(np.full(width, row), np.arange(width)) for row in (0, height - 1)]
        rim = np.concatenate(rims, axis=1)
        found = np.array(target.locate(*(a.ravel() for a in transform(*source.corners(*rim), source.crs, target.crs))))
        places = np.c_[places[:, is_inside], rim[:, (~np.isnan(found).any(axis=0)).reshape(-1, 4).any(axis=1)]]
    if not places.size:
        return np.arange(0), np.arange(0)
    rows, columns = (np.arange(int(part.min()) - 2, int(part.max()) + 3) for part in places)
    if source.is_cyclic:
        columns = np.arange(width) if len(columns) > width / 2 else np.unique(columns % width)
    return rows[(rows >= 0) & (rows < height)], columns[(columns >= 0) & (columns < width)]


def _hull(numbers: np.ndarray) -> slice:
    return slice(int(numbers.min()), int(numbers.max()) + 1) if len(numbers) else slice(0, 0)
