"""Bilinear, nearest-neighbour and conservative regridding, as a sparse matrix on the needed window of the source.

Overlaps are measured in the target's plane. For angles, that is longitude by the sine of latitude, which keeps areas.
"""

import dataclasses
import functools
import math

import numpy as np
from scipy import sparse

from downscaling.errors import InputError
from downscaling.geometry.grids import EARTH_RADIUS, Grid, Rectilinear, is_angular, transform, wrap

METHODS = ("bilinear", "nearest", "conservative")
LEAST_COVER = 0.5  # A target cell is NaN unless this share of its weight or area has values.
# A cell's sides are curves in another plane. Straight pieces of this length, in m, give its area to within 1e-6.
LONGEST_PIECE, MOST_PIECES = 4000.0, 32
VERTICES_AT_ONCE = 2**17

Window = tuple[slice, slice]
WHOLE: Window = slice(None), slice(None)


@dataclasses.dataclass(frozen=True)
class Regridder:
    """The weights that regrid a window of one grid to another grid, which has the given `shape`."""

    window: Window
    weights: sparse.csr_array  # [target cell, cell of the window]. A row adds up to the share that is covered.
    shape: tuple[int, int]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Regrids the `window` of one field. Gaps are left out, and a cell that is mostly gaps is NaN."""
        return finish(*self.sums(values))

    def sums(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the weighted sum of the values and the sum of their weights. Both add up over a mosaic's parts."""
        is_gap = np.isnan(values).ravel()
        if not is_gap.any():
            return (self.weights @ values.ravel()).reshape(self.shape), self.cover
        total, cover = self.weights @ np.where(is_gap, 0, values.ravel()), self.weights @ ~is_gap
        return total.reshape(self.shape), cover.reshape(self.shape)

    @functools.cached_property
    def cover(self) -> np.ndarray:
        return self.weights.sum(axis=1).reshape(self.shape)


def finish(total: np.ndarray, cover: np.ndarray) -> np.ndarray:
    """Returns the regridded field from the results of `Regridder.sums`, with NaN where too little is covered."""
    enough = np.where(cover >= LEAST_COVER, cover, np.nan)
    return total / enough


@functools.lru_cache(16)
def regridder(source: Grid, target: Grid, method: str) -> Regridder:
    """Returns the `Regridder` for one of `METHODS`. It is cached, so many fields can share one set of weights."""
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


def _nearest(source: Grid, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    places = np.array(source.locate(x, y))
    cells = np.ravel_multi_index(tuple(np.nan_to_num(places).round().astype(int)), source.shape, "clip")
    return cells[None], 1.0 * ~np.isnan(places).any(axis=0)[None]


def _conservative(source: Grid, target: Grid) -> Regridder:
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


def _reach(source: Grid, target: Rectilinear) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and the columns of the source that may overlap the target."""
    (y, x), (height, width) = target.edges, source.shape
    corners = (part.ravel() for part in np.broadcast_arrays(*transform(x[None], y[:, None], target.crs, source.crs)))
    places = np.array(source.locate(*corners))
    is_inside = ~np.isnan(places).any(axis=0)
    if height == 1 and width > 1:  # For a reduced grid, take a band of whole circles with a margin.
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


def cell_areas(target: Rectilinear) -> np.ndarray:
    return np.outer(*(np.abs(np.diff(edges)) for edges in _plane_edges(target)))


def overlaps(source: Grid, rows: np.ndarray, columns: np.ndarray, target: Rectilinear) -> sparse.csr_array:
    """Returns the overlap areas, `[target cell, source cell]`, for the source's cells in these rows and columns."""
    down, across = _plane_edges(target)
    if isinstance(source, Rectilinear) and source.crs == target.crs:
        y, x = _plane_edges(source)
        x = x + (wrap(x[0], across.mean()) - x[0] if is_angular(target.crs) else 0)
        along_x = sum(_intervals(across, x + turn) for turn in _turns(target))
        return sparse.kron(_intervals(down, y)[:, rows], along_x[:, columns], "csr")  # type: ignore[index]
    x, y = source.corners(*(cells.ravel() for cells in np.meshgrid(rows, columns, indexing="ij")))
    if is_angular(source.crs):
        x = wrap(x, x[:, :1])
    side = max(np.ptp(x, axis=1).max(), np.ptp(y, axis=1).max())
    side *= math.radians(EARTH_RADIUS) if is_angular(source.crs) else 1
    pieces = 1 if source.crs == target.crs else min(math.ceil(side / LONGEST_PIECE), MOST_PIECES)
    size = VERTICES_AT_ONCE // (4 * pieces)
    parts = []
    for n in range(0, len(x), size):
        outlines = _divide(x[n : n + size], pieces), _divide(y[n : n + size], pieces)
        parts.append(_polygons(*transform(*outlines, source.crs, target.crs), target))
    return sparse.hstack(parts, "csr")


def _plane_edges(grid: Rectilinear) -> tuple[np.ndarray, np.ndarray]:
    return _plane_y(grid.edges[0], grid), grid.edges[1]


def _plane_y(y: np.ndarray, grid: Rectilinear) -> np.ndarray:
    return np.sin(np.radians(y)) if is_angular(grid.crs) else y


def _turns(target: Rectilinear) -> tuple[int, ...]:
    return (-360, 0, 360) if is_angular(target.crs) else (0,)


def _span(edges: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first cell that each range touches, and the number of cells that it touches."""
    if edges[0] > edges[-1]:
        edges, low, high = -edges, -high, -low
    first = np.searchsorted(edges[1:], low, "right")
    return first, np.maximum(np.searchsorted(edges[:-1], high) - first, 0)


def _count_out(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the group of each item and its index in the group: [0, 0, 2] and [0, 1, 0] for counts [2, 0, 1]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _bounds(edges: np.ndarray, cells: np.ndarray) -> np.ndarray:
    return np.sort([edges[cells], edges[cells + 1]], axis=0)


def _intervals(edges: np.ndarray, source_edges: np.ndarray) -> sparse.csr_array:
    low, high = _bounds(source_edges, np.arange(len(source_edges) - 1))
    first, counts = _span(edges, low, high)
    sources, numbers = _count_out(counts)
    start, end = _bounds(edges, cells := first[sources] + numbers)
    lengths = np.minimum(end, high[sources]) - np.maximum(start, low[sources])
    return sparse.csr_array((lengths, (cells, sources)), (len(edges) - 1, len(low)))


def _divide(corners: np.ndarray, pieces: int) -> np.ndarray:
    sides = np.roll(corners, -1, axis=1) - corners
    return (corners[..., None] + sides[..., None] * np.arange(pieces) / pieces).reshape(len(corners), -1)


def _polygons(x: np.ndarray, y: np.ndarray, target: Rectilinear) -> sparse.csr_array:
    """Returns the overlap areas, `[target cell, polygon]`. `x` and `y` are `[polygon, vertex]`."""
    (down, across), y = _plane_edges(target), _plane_y(y, target)
    if is_angular(target.crs):
        x = wrap(x, wrap(x[:, :1], across.mean()))
        x = np.where(np.ptp(x, axis=1, keepdims=True) < 180, x, np.nan)  # This drops a polygon around the pole.
    matrix = sparse.csr_array((math.prod(target.shape), len(x)))
    top, heights = _span(down, y.min(axis=1), y.max(axis=1))
    for turn in _turns(target):
        left, widths = _span(across, x.min(axis=1) + turn, x.max(axis=1) + turn)
        all_owners, all_numbers = _count_out(heights * widths)
        count = 1 + len(all_owners) * x.shape[1] // (4 * VERTICES_AT_ONCE)
        found = []
        for owners, numbers in zip(np.array_split(all_owners, count), np.array_split(all_numbers, count), strict=True):
            rows, columns = top[owners] + numbers // widths[owners], left[owners] + numbers % widths[owners]
            (west, east), (south, north) = _bounds(across, columns)[..., None], _bounds(down, rows)[..., None]
            unit = (x[owners] + turn - west) / (east - west), (y[owners] - south) / (north - south)
            cell_area = ((east - west) * (north - south))[:, 0]
            found.append((_share_of_square(*unit) * cell_area, rows * target.shape[1] + columns))
        areas, cells = map(np.concatenate, zip(*found, strict=True))
        matrix += sparse.csr_array((areas, (cells, all_owners)), matrix.shape)
    return matrix


def _share_of_square(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns the share of the unit square in each polygon: by Green's theorem, the integral of clipped y dx."""
    next_x, next_y = np.roll(x, -1, axis=1), np.roll(y, -1, axis=1)
    start, end = x.clip(0, 1), next_x.clip(0, 1)
    slope = (next_y - y) / np.where(start == end, 1, next_x - x)
    low, high = np.sort([y + slope * (start - x), y + slope * (end - x)], axis=0)
    bottom, top = low.clip(0, 1), high.clip(0, 1)
    area = (top - bottom) * (top + bottom) / 2 + np.maximum(high, 1) - np.maximum(low, 1)
    mean = np.where(top == bottom, top, area / np.where(top == bottom, 1, high - low))
    return np.abs(np.sum((end - start) * mean, axis=1))
