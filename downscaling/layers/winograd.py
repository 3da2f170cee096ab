"""Winograd's F(4x4, 3x3) convolution (Lavin and Gray 2016) and its two transposes, for CPUs.

A 6x6 tile of input gives 4x4 outputs for 36 products in place of 144. Tiles are gathered by index, which pads
the edges at no cost, and everything else is a matrix product: the one thing that XLA does at a CPU's full rate.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

Edges = Literal["reflect", "constant"]  # As in `np.pad`: `b | a b c` or `0 | a b c`.


def _in_two_dimensions(*rows: list[float]) -> np.ndarray:
    return np.kron(rows, rows)


_INPUT = _in_two_dimensions(
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
)
_KERNEL = _in_two_dimensions(
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
)
_OUTPUT = _in_two_dimensions(
    [1, 1, 1, 1, 1, 0],
    [0, 1, -1, 2, -2, 0],
    [0, 1, 1, 4, 4, 0],
    [0, 1, -1, 8, -8, 1],
)

# Larger bands fall out of the cache; on smaller ones XLA leaves all cores but one idle.
TILES_PER_BAND = 1300
# A lone image is a member being drawn beside another. Each has a core to itself, and so does best in that core's cache.
LONE_BAND_VALUES = 2**14  # Tiles times channels.


def convolve(x: jax.Array, kernel: jax.Array, edges: Edges) -> jax.Array:
    """`[B, H, W, C]` and `[3, 3, C, F]` -> `[B, H, W, F]`."""
    most_tiles = TILES_PER_BAND if len(x) > 1 else min(TILES_PER_BAND, LONE_BAND_VALUES // x.shape[-1])
    bands, weights = _Bands(x.shape[0], x.shape[1], x.shape[2], edges, most_tiles), _transform_kernel(kernel)
    table = _as_table(x, edges)

    def band(_: None, cells: jax.Array) -> tuple[None, jax.Array]:
        return None, bands.to_rows(_apply(_OUTPUT, _transform_tiles(table, cells) @ weights))

    return bands.join(_scan(band, None, bands.cells())[1])


def input_gradient(cotangent: jax.Array, kernel: jax.Array, edges: Edges) -> jax.Array:
    """The transpose of `convolve` in its input: `[B, H, W, F]` and `[3, 3, C, F]` -> `[B, H, W, C]`."""
    grid, channels = cotangent.shape[:3], kernel.shape[2]
    bands, weights = _Bands(grid[0], grid[1], grid[2], edges), _transform_kernel(kernel)

    def band(total: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        cells, rows = inputs
        tiles = jnp.einsum("ptf,pcf->ptc", _apply(_OUTPUT.T, bands.to_tiles(rows)), weights)
        return total.at[cells].add(_apply(_INPUT.T, tiles), mode="promise_in_bounds", wrap_negative_indices=False), None

    zeros = _as_table(jnp.zeros((*grid, channels), cotangent.dtype), edges)
    table = _scan(band, zeros, (bands.cells(), bands.split(cotangent)))[0]
    return table[: math.prod(grid)].reshape(*grid, channels)


def kernel_gradient(x: jax.Array, cotangent: jax.Array, edges: Edges) -> jax.Array:
    """The transpose of `convolve` in its kernel: `[B, H, W, C]` and `[B, H, W, F]` -> `[3, 3, C, F]`."""
    bands, channels = _Bands(x.shape[0], x.shape[1], x.shape[2], edges), (x.shape[-1], cotangent.shape[-1])
    table = _as_table(x, edges)

    def band(total: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        cells, rows = inputs
        tiles = _transform_tiles(table, cells), _apply(_OUTPUT.T, bands.to_tiles(rows))
        return total + _apply(_KERNEL.T, jnp.einsum("ptc,ptf->pcf", *tiles)), None

    zeros = jnp.zeros((9, *channels), x.dtype)
    return _scan(band, zeros, (bands.cells(), bands.split(cotangent)))[0].reshape(3, 3, *channels)


@dataclasses.dataclass(frozen=True)
class _Bands:
    """Cuts a batch of images into rows of tiles, and deals those into equal bands."""

    batch: int
    height: int
    width: int
    edges: Edges
    most_tiles: int = TILES_PER_BAND

    @property
    def down(self) -> int:
        return math.ceil(self.height / 4)

    @property
    def across(self) -> int:
        return math.ceil(self.width / 4)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of bands, and the rows of tiles in each."""
        rows = self.batch * self.down
        fewest = math.ceil(rows / max(1, self.most_tiles // self.across))
        if self.edges == "constant":  # With no loop, XLA would compute the layer before anew for each tile, and slowly.
            fewest = max(fewest, 2)
        count = min(range(fewest, fewest * 5 // 4 + 1), key=lambda count: -rows % count)  # Waste the fewest rows.
        return count, math.ceil(rows / count)

    def cells(self) -> jax.Array:
        """`[band, 36, tile]`: the row of `_as_table` that each position of each tile reads."""
        count, rows = self.shape
        y = _windows(self.height, self.edges)
        y = np.where(y < 0, -1, np.arange(self.batch)[:, None, None] * self.height + y)
        y = np.resize(y, (count, rows, 6)).transpose(0, 2, 1)  # Spare rows repeat the first ones, and are dropped.
        down, across = jnp.asarray(y)[:, :, None, :, None], jnp.asarray(_windows(self.width, self.edges).T)[:, None, :]
        cells = jnp.where((down < 0) | (across < 0), self.batch * self.height * self.width, down * self.width + across)
        return cells.reshape(count, 36, -1)

    def split(self, images: jax.Array) -> jax.Array:
        """`[B, H, W, F]` -> `[band, row, 4, tile, 4, F]`, filled up with zeros."""
        images = jnp.pad(images, ((0, 0), (0, -self.height % 4), (0, -self.width % 4), (0, 0)))
        rows = images.reshape(self.batch * self.down, -1)
        rows = jnp.pad(rows, ((0, math.prod(self.shape) - len(rows)), (0, 0)))
        return rows.reshape(*self.shape, 4, self.across, 4, -1)

    def join(self, bands: jax.Array) -> jax.Array:
        """The inverse of `split`."""
        rows = bands.reshape(math.prod(self.shape), -1)[: self.batch * self.down]
        return rows.reshape(self.batch, 4 * self.down, 4 * self.across, -1)[:, : self.height, : self.width]

    def to_tiles(self, rows: jax.Array) -> jax.Array:
        """One band, `[row, 4, tile, 4, F]` -> `[16, row * tile, F]`."""
        return rows.transpose(1, 3, 0, 2, 4).reshape(16, -1, rows.shape[-1])

    def to_rows(self, tiles: jax.Array) -> jax.Array:
        """The inverse of `to_tiles`."""
        return tiles.reshape(4, 4, -1, self.across, tiles.shape[-1]).transpose(2, 0, 3, 1, 4)


def _windows(length: int, edges: Edges) -> np.ndarray:
    """`[tile, 6]`: the cells that each tile reads along one axis, or -1 for a zero."""
    padded = np.pad(np.arange(1, length + 1), (1, 1 + -length % 4), mode=edges) - 1
    return np.lib.stride_tricks.sliding_window_view(padded, 6)[::4]


def _apply(matrix: np.ndarray, values: jax.Array) -> jax.Array:
    """Multiplies along the first axis, as one plain matrix product."""
    product = jnp.asarray(matrix, values.dtype) @ values.reshape(len(values), -1)
    return product.reshape(len(matrix), *values.shape[1:])


def _transform_kernel(kernel: jax.Array) -> jax.Array:
    return _apply(_KERNEL, kernel.reshape(9, *kernel.shape[2:]))


def _as_table(x: jax.Array, edges: Edges) -> jax.Array:
    """A row for each cell, and one for any zeros beyond the edge: a gather that fills is several times slower."""
    table = x.reshape(-1, x.shape[-1])
    return table if edges == "reflect" else jnp.pad(table, ((0, 1), (0, 0)))


def _transform_tiles(table: jax.Array, cells: jax.Array) -> jax.Array:
    return _apply(_INPUT, table.at[cells].get(mode="promise_in_bounds", wrap_negative_indices=False))


def _scan(band: Callable[[Any, Any], tuple[Any, Any]], start: Any, inputs: Any) -> tuple[Any, Any]:
    # With no loop around a lone band, XLA can share its transforms between the three operations.
    return jax.lax.scan(band, start, inputs, unroll=len(jax.tree.leaves(inputs)[0]) == 1)
