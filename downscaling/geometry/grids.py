"""The kinds of grid that providers use, their coordinate systems, and the rotation and vorticity of winds on them."""

import abc
import dataclasses
import functools
import hashlib
import math
from typing import Any

import numpy as np
import pyproj

GEOGRAPHIC = "+proj=longlat +datum=WGS84"
# This has one fixed datum shift. PROJ's default drops the shift at sea south of 49.8 N, which leaves a discontinuity.
BRITISH_NATIONAL_GRID = (
    "+proj=tmerc +lat_0=49 +lon_0=-2 +k=0.9996012717 +x_0=400000 +y_0=-100000 +ellps=airy "
    "+towgs84=446.448,-125.157,542.06,0.15,0.247,0.842,-20.489"
)
EARTH_RADIUS = 6_371_229.0  # The unit is m.

Pair = tuple[np.ndarray, np.ndarray]


def rotated_pole(latitude: float, longitude: float, turn: float = 0.0) -> str:
    """Returns the PROJ string of a rotated grid, from CF's position of its north pole and its turn about that pole."""
    pole = f"+o_lat_p={latitude:.6f} +o_lon_p={turn:.6f} +lon_0={wrap(longitude + 180):.6f}"
    return f"+proj=ob_tran +o_proj=longlat {pole} +datum=WGS84"


def is_angular(crs: str) -> bool:
    return "proj=longlat" in crs


def wrap(degrees: Any, centre: Any = 0.0) -> Any:
    """Returns the same angles, within 180 degrees of `centre`."""
    return degrees - 360 * np.floor((degrees - centre + 180) / 360)


def transform(x: np.ndarray, y: np.ndarray, source: str, target: str) -> Pair:
    """Converts points from the coordinate system `source` to `target`. A point that `target` cannot hold is NaN."""
    if source == target:
        return x, y
    x, y = np.broadcast_arrays(x, y)
    moved = np.array(_transformer(source, target).transform(x, y))
    return tuple(np.where(np.isfinite(moved), moved, np.nan))


class Grid(abc.ABC):
    """Cells in rows and columns, in the same order as in their file. Cells are numbered row by row."""

    crs: str  # The coordinate system, as a PROJ string or a WKT.

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def centres(self) -> Pair:
        """Returns x and y of the cell centres, as arrays that broadcast to `shape`."""

    @abc.abstractmethod
    def corners(self, rows: np.ndarray, columns: np.ndarray) -> Pair:
        """Returns x and y of the corners of some cells, `[cell, 4]`, in order around each cell."""

    @abc.abstractmethod
    def locate(self, x: np.ndarray, y: np.ndarray) -> Pair:
        """Returns the fractional row and column of each point: whole numbers at centres, and NaN outside the grid."""

    @property
    def is_cyclic(self) -> bool:
        return False

    def neighbours(self, x: np.ndarray, y: np.ndarray) -> Pair:
        """Returns the cells around each point and their bilinear weights, `[4, point]`. It never extrapolates."""
        (rows, columns), (height, width) = self.locate(x, y), self.shape
        down, down_weights = _straddle(rows, height, False)
        across, across_weights = _straddle(columns, width, self.is_cyclic)
        cells = down[:, None] * width + across
        return cells.reshape(4, -1), (down_weights[:, None] * across_weights).reshape(4, -1)

    def lon_lat(self) -> Pair:
        return self.places(GEOGRAPHIC)

    def places(self, crs: str) -> Pair:
        """Returns x and y of every cell centre in the coordinate system `crs`."""
        x, y = transform(*self.centres(), self.crs, crs)
        return np.broadcast_to(x, self.shape), np.broadcast_to(y, self.shape)

    @functools.cached_property
    def _key(self) -> bytes:
        """A hash of the centres. They are rounded to float32, since files on one grid differ by rounding."""
        parts = (np.asarray(part, np.float32).tobytes() for part in self.centres())
        return hashlib.sha256(f"{self.crs}{self.shape}".encode() + b"".join(parts)).digest()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self._key == other._key

    def outline(self) -> Pair:
        """Returns the longitudes and latitudes of enough cell centres to show where the grid lies."""
        most = 4000 // min(self.shape[0], 64)
        rows, columns = (np.linspace(0, side - 1, min(side, most)).astype(int) for side in self.shape)
        x, y = (np.broadcast_to(part, self.shape)[np.ix_(rows, columns)].ravel() for part in self.centres())
        lon, lat = transform(x, y, self.crs, GEOGRAPHIC)
        lon, lat = lon[~np.isnan(lon)], lat[~np.isnan(lon)]
        return wrap(lon, np.angle(np.exp(1j * np.radians(lon)).sum(), deg=True) * (not self.is_cyclic)), lat

    def __str__(self) -> str:
        lon, lat = self.outline()
        extent = f"lat {lat.min():.5g} to {lat.max():.5g}, lon {lon.min():.5g} to {lon.max():.5g}"
        return f"{self.shape[0]}x{self.shape[1]} cells, {extent}"


@dataclasses.dataclass(frozen=True, eq=False)
class Rectilinear(Grid):
    """A grid with a 1-D axis for y and one for x. Either axis may be descending or unevenly spaced."""

    crs: str
    y: np.ndarray
    x: np.ndarray
    step: tuple[float, float] = (0.0, 0.0)  # The size of a cell along an axis that has only one.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.y), len(self.x)

    @functools.cached_property
    def edges(self) -> Pair:
        """The cell edges along y and along x."""
        axes = zip((self.y, self.x), self.step, strict=True)
        y, x = (_edges(c) if len(c) > 1 else c + np.array([-0.5, 0.5]) * step for c, step in axes)
        return y.clip(-90, 90) if is_angular(self.crs) else y, x

    @property
    def is_cyclic(self) -> bool:
        return is_angular(self.crs) and abs(np.ptp(self.edges[1]) - 360) < 180 / len(self.x)

    def centres(self) -> Pair:
        return self.x[None], self.y[:, None]

    def corners(self, rows: np.ndarray, columns: np.ndarray) -> Pair:
        return self.edges[1][np.add.outer(columns, [0, 1, 1, 0])], self.edges[0][np.add.outer(rows, [0, 0, 1, 1])]

    def locate(self, x: np.ndarray, y: np.ndarray) -> Pair:
        x = wrap(x, self.edges[1][[0, -1]].mean()) if is_angular(self.crs) else x
        return _position(y, self.y, self.edges[0]), _position(x, self.x, self.edges[1])


@dataclasses.dataclass(frozen=True, eq=False)
class Curvilinear(Grid):
    """A smooth grid that is given only by the latitude and longitude of each cell centre."""

    lat: np.ndarray
    lon: np.ndarray
    crs = GEOGRAPHIC

    @property
    def shape(self) -> tuple[int, int]:
        return self.lat.shape[0], self.lat.shape[1]

    def centres(self) -> Pair:
        return self.lon, self.lat

    def corners(self, rows: np.ndarray, columns: np.ndarray) -> Pair:
        places = self._place(np.add.outer(rows, [-0.5, -0.5, 0.5, 0.5]), np.add.outer(columns, [-0.5, 0.5, 0.5, -0.5]))
        x, y, z = np.moveaxis(places, -1, 0)
        return np.degrees(np.arctan2(y, x)), np.degrees(np.arctan2(z, np.hypot(x, y)))

    def locate(self, x: np.ndarray, y: np.ndarray) -> Pair:
        points = _unit_vectors(np.nan_to_num(x), np.nan_to_num(y))
        found = np.array(np.unravel_index(self._tree.query(points)[1], self.shape), float)
        for _ in range(3):  # Newton's method starts from the nearest centre.
            here = self._place(*found)
            slopes = np.stack([self._place(*(found + nudge[:, None])) - here for nudge in np.eye(2) / 100], -1) * 100
            normal = slopes.swapaxes(1, 2)
            # Where centres coincide, as they may at a pole, the equations are singular without this.
            ridge = np.eye(2) * (1e-12 * np.square(slopes).sum(axis=(1, 2), keepdims=True) + 1e-30)
            found += np.linalg.solve(normal @ slopes + ridge, normal @ (points - here)[..., None])[..., 0].T
        sides = np.array(self.shape)[:, None]
        is_far = np.linalg.norm(self._place(*found) - points, axis=-1) > np.linalg.norm(slopes, axis=(1, 2)) / 2
        is_outside = (np.abs(found - (sides - 1) / 2) > sides / 2).any(axis=0) | is_far | np.isnan(x + y)
        return tuple(np.where(is_outside, np.nan, found))

    @functools.cached_property
    def _tree(self) -> Any:
        from scipy import spatial  # It is slow to import, and seldom needed.

        return spatial.KDTree(_unit_vectors(self.lon, self.lat).reshape(-1, 3))

    def _place(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Returns 3-D positions at fractional rows and columns, by bilinear interpolation or extrapolation."""
        vectors = self._tree.data.reshape(*self.shape, 3)
        i, j = (np.floor(a).clip(0, n - 2).astype(int) for a, n in zip((rows, columns), self.shape, strict=True))
        down, across = (rows - i)[..., None], (columns - j)[..., None]
        upper, lower = (vectors[row, j] * (1 - across) + vectors[row, j + 1] * across for row in (i, i + 1))
        return upper * (1 - down) + lower * down


@dataclasses.dataclass(frozen=True, eq=False)
class Reduced(Grid):
    """Circles of latitude with fewer cells towards the poles, as the IFS has. Its array is a single row."""

    lat: np.ndarray  # The latitude of each circle.
    counts: np.ndarray  # The number of cells on each circle. They are evenly spaced eastwards from Greenwich.
    crs = GEOGRAPHIC

    @property
    def shape(self) -> tuple[int, int]:
        return 1, int(self.counts.sum())

    @property
    def is_cyclic(self) -> bool:
        return True

    def centres(self) -> Pair:
        circles, numbers = self._split(np.arange(self.shape[1]))
        return (360 * numbers / self.counts[circles])[None], self.lat[circles][None]

    def corners(self, rows: np.ndarray, columns: np.ndarray) -> Pair:
        circles, numbers = self._split(columns)
        x = 360 * np.add.outer(numbers, [-0.5, 0.5, 0.5, -0.5]) / self.counts[circles, None]
        return x, self._edges[np.add.outer(circles, [0, 0, 1, 1])]

    def locate(self, x: np.ndarray, y: np.ndarray) -> Pair:
        cells, weights = self.neighbours(x, y)
        circle, points = 2 * (weights[2:].sum(axis=0) > 0.5), np.arange(len(x))
        nearest = cells[circle + (weights[circle + 1, points] > weights[circle, points]), points]
        return 0 * (x + y), nearest + 0 * (x + y)

    def neighbours(self, x: np.ndarray, y: np.ndarray) -> Pair:
        circles, down_weights = _straddle(_position(y, self.lat, self._edges), len(self.lat), False)
        counts = self.counts[circles]
        across, across_weights = _straddle(x / 360 * counts, counts, True)
        cells, weights = self._starts[circles] + across, down_weights * across_weights
        return cells.swapaxes(0, 1).reshape(4, -1), weights.swapaxes(0, 1).reshape(4, -1)

    @property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    @property
    def _edges(self) -> np.ndarray:
        pole = math.copysign(90, self.lat[0])
        return np.r_[pole, _edges(self.lat)[1:-1], -pole]

    def _split(self, cells: np.ndarray) -> Pair:
        circles = np.searchsorted(self._starts, cells, "right") - 1
        return circles, cells - self._starts[circles]


def rotate_winds(u: np.ndarray, v: np.ndarray, axes: str, grid: Rectilinear, wanted_axes: str) -> Pair:
    """Rotates winds on `grid` from the coordinate system `axes` to `wanted_axes`. Both must preserve angles."""
    if axes == wanted_axes:
        return u, v
    wind = (u + 1j * v) * _north(axes, grid) / _north(wanted_axes, grid)
    return wind.real, wind.imag


def vorticity(u: np.ndarray, v: np.ndarray, grid: Rectilinear) -> np.ndarray:
    """Returns relative vorticity in s-1, by centred differences, for winds in m/s along a grid's angular axes."""
    lat, lon = np.radians(grid.y), np.radians(grid.x)
    cosine = np.cos(lat)[:, None]
    return (np.gradient(v, lon, axis=1) - np.gradient(u * cosine, lat, axis=0)) / (EARTH_RADIUS * cosine)


@functools.lru_cache(8)
def _north(axes: str, grid: Rectilinear) -> np.ndarray:
    """Returns the direction of increasing y in `axes` at each cell, as a complex number in the grid's own axes."""
    x, y = grid.places(axes)
    (x0, y0), (x1, y1) = (transform(x, y + nudge, axes, grid.crs) for nudge in (-0.01, 0.01))
    direction = wrap(x1 - x0) * np.cos(np.radians(y0)) + 1j * (y1 - y0)
    return direction / np.abs(direction)


@functools.cache
def _transformer(source: str, target: str) -> pyproj.Transformer:
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


def _edges(centres: np.ndarray) -> np.ndarray:
    padded = np.pad(centres, 1, "reflect", reflect_type="odd")
    return (padded[1:] + padded[:-1]) / 2


def _position(values: np.ndarray, centres: np.ndarray, edges: np.ndarray) -> np.ndarray:
    known, numbers = np.r_[edges[0], centres, edges[-1]], np.r_[-0.5, np.arange(len(centres)), len(centres) - 0.5]
    order = slice(None, None, 1 if edges[-1] >= edges[0] else -1)
    return np.interp(values, known[order], numbers[order], np.nan, np.nan)


def _straddle(positions: np.ndarray, length: Any, is_cyclic: bool) -> Pair:
    """Returns the cells on the two sides of each position, `[2, ...]`, and their weights, which are 0 for NaN."""
    known = np.nan_to_num(positions).round(6)  # A point on a centre must not depend on the cell beside it.
    below = np.floor(known)
    cells, weights = np.array([below, below + 1], np.int32), np.array([1 - (known - below), known - below])
    weights[:, np.isnan(positions)] = 0
    return cells % length if is_cyclic else cells.clip(0, length - 1), weights


def _unit_vectors(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    lon, lat = np.radians(lon), np.radians(lat)
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)
