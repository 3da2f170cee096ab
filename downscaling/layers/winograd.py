"""Winograd's F(4x4, 3x3) convolution (Lavin and Gray 2016) and its two transposes, for CPUs.

A 6x6 tile of input gives 4x4 outputs with 36 multiplications instead of 144. Images are processed in bands that fit in
a core's cache. Each transform is a stack of short sums along one axis, which XLA fuses into one vectorised pass.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from downscaling.layers.filters import Edges, interleave, stored, unpad, weighted_sums, windows

Activation = Callable[[jax.Array], jax.Array]
TILE = 4  # A tile of output has this many cells along each side.
_slice = functools.partial(jax.lax.dynamic_slice, allow_negative_indices=False)
_INPUT = np.array([
    [4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1],
])  # fmt: skip
_OUTPUT = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
_KERNEL = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_TAPS = np.einsum("ia,jb->jiab", _KERNEL, _KERNEL).reshape(36, 9)  # Transformed tiles have x before y.


@dataclasses.dataclass(frozen=True)
class Bands:
    """Equal boxes that cover a `grid` of images, rows and columns. Along each axis, the last may overlap its neighbour.

    Arrays are `[image, y, x, channel]`, and `number` is the index of a band.
    """

    grid: tuple[int, ...]
    tiles: tuple[int, ...]  # One band has this many images, rows of tiles and columns of tiles.

    @classmethod
    def of(cls, grid: Sequence[int], most_tiles: int) -> "Bands":
        """Returns the bands that compute the fewest tiles, counting each band's overhead as a few more tiles."""
        whole = grid[0], math.ceil(grid[1] / TILE), math.ceil(grid[2] / TILE)
        choices = itertools.product(*({math.ceil(n / parts) for parts in range(1, n + 1)} for n in whole))

        def cost(tiles: tuple[int, ...]) -> tuple[float, int]:
            count = math.prod(math.ceil(n / size) for n, size in zip(whole, tiles, strict=True))
            return count * (math.prod(tiles) + most_tiles / 4 + tiles[0] * (tiles[1] + tiles[2] / 4) / 4), tiles[1]

        return cls(tuple(grid), min((tiles for tiles in choices if math.prod(tiles) <= max(most_tiles, 1)), key=cost))

    @property
    def _tiled(self) -> tuple[int, ...]:
        return self.tiles[0], TILE * self.tiles[1], TILE * self.tiles[2]

    @property
    def _size(self) -> tuple[int, ...]:
        return tuple(map(min, self._tiled, self.grid))

    @property
    def _counts(self) -> list[int]:
        return [math.ceil(length / size) for length, size in zip(self.grid, self._size, strict=True)]

    def loop(self, band: Callable[[Any, jax.Array], jax.Array], start: jax.Array) -> jax.Array:
        if (count := math.prod(self._counts)) == 1:  # With no loop, XLA can share work between operations.
            return band(np.int32(0), start)
        return jax.lax.fori_loop(0, count, lambda number, total: band(jnp.int32(number), total), start)

    def take(self, x: jax.Array, number: jax.Array) -> jax.Array:
        """Returns a band's part of an array. An axis of length 1 broadcasts over the grid."""
        return _slice(x, self._corner(number), (*map(min, self._size, x.shape), x.shape[3]))

    def add(self, whole: jax.Array, part: jax.Array, number: jax.Array) -> jax.Array:
        part += _slice(whole, corner := self._corner(number), part.shape)
        return jax.lax.dynamic_update_slice(whole, part, corner, allow_negative_indices=False)

    def crop(self, x: jax.Array, margin: int = 0) -> jax.Array:
        """Drops the cells by which whole tiles extend beyond the grid."""
        return x[:, : self._size[1] + margin, : self._size[2] + margin]

    def unshared(self, part: jax.Array, number: jax.Array) -> jax.Array:
        """Returns `part` with zeros in the cells that an earlier band also covers."""
        for axis, (place, length) in enumerate(zip(self._places(number), self.grid, strict=True)):
            if length % self._size[axis]:
                cells = jax.lax.broadcasted_iota(np.int32, part.shape, axis) + self._corner(number)[axis]
                part = jnp.where(cells >= place * self._size[axis], part, 0)
        return part

    def own(self, x: jax.Array, number: jax.Array) -> jax.Array:
        """Returns a band's unshared part, padded with zeros to whole tiles."""
        part = self.unshared(self.take(x, number), number)
        return jnp.pad(part, [*((0, a - b) for a, b in zip(self._tiled, self._size, strict=True)), (0, 0)])

    def surroundings(self, x: jax.Array, number: jax.Array, edges: Edges) -> jax.Array:
        """Returns a band's whole tiles and the cells around them. Gathering them pads the edges at no cost."""
        corner, (_, height, width) = self._corner(number), self.grid

        def cells(axis: int) -> jax.Array:  # An index of -1 means zero padding.
            padded = np.pad(np.arange(1, self.grid[axis] + 1, dtype=np.int32), (1, TILE), mode=edges) - 1
            return _slice(padded, (corner[axis],), (self._tiled[axis] + 2,))

        images, rows, columns = jnp.ix_(corner[0] + np.arange(self.tiles[0], dtype=np.int32), cells(1), cells(2))
        table = x.reshape(-1, x.shape[-1])
        found = table.at[(images * height + rows) * width + columns].get(mode="clip", wrap_negative_indices=False)
        return found if edges == "reflect" else jnp.where(((rows < 0) | (columns < 0))[..., None], 0, found)

    def _places(self, number: jax.Array) -> list[Any]:
        steps = (np.int32(math.prod(self._counts[axis + 1 :])) for axis in range(3))
        pairs = zip(steps, map(np.int32, self._counts), strict=True)
        return [jax.lax.rem(jax.lax.div(number, step), count) if count > 1 else np.int32(0) for step, count in pairs]

    def _corner(self, number: jax.Array) -> list[Any]:
        sides = zip(self._places(number), self._size, self.grid, strict=True)
        return [*(jnp.minimum(place * size, length - size) for place, size, length in sides), np.int32(0)]


def convolve(
    x: jax.Array, kernel: jax.Array, edges: Edges, activation: Activation = lambda x: x, plus: Sequence[jax.Array] = ()
) -> jax.Array:
    """Returns the convolution of `activation(x)` with `kernel`, added to the terms of `plus`, in one pass over `x`."""
    bands, weights = _bands(x, kernel), _transform_kernel(kernel)

    def band(number: jax.Array, result: jax.Array) -> jax.Array:
        products = _from_inputs(activation(bands.surroundings(x, number, edges))) @ weights
        outputs = sum((bands.take(term, number) for term in plus), bands.crop(_to_outputs(products, bands)))
        return bands.add(result, bands.unshared(outputs, number), number)

    shape = *x.shape[:3], kernel.shape[3]
    # It adds in place to a first term of its own shape, such as a residual block's skip.
    start, *plus = plus if plus and plus[0].shape == shape else (_zeros(shape, kernel), *plus)
    return bands.loop(band, start)


def input_gradient(cotangent: jax.Array, kernel: jax.Array, edges: Edges) -> jax.Array:
    """Returns the gradient of `convolve` in its input, `[B, H, W, C]`, given that of its result, `[B, H, W, F]`."""
    bands, weights = _bands(cotangent, kernel), _transform_kernel(kernel.swapaxes(2, 3))

    def band(number: jax.Array, total: jax.Array) -> jax.Array:
        products = _from_outputs(bands.own(cotangent, number)) @ weights
        return bands.add(total, bands.crop(_to_inputs(products, bands), margin=2), number)

    batch, height, width = bands.grid
    return unpad(bands.loop(band, _zeros((batch, height + 2, width + 2, kernel.shape[2]), kernel)), edges)


def kernel_gradient(x: jax.Array, cotangent: jax.Array, edges: Edges) -> jax.Array:
    """Returns the gradient of `convolve` in its kernel, `[3, 3, C, F]`, given that of its result, `[B, H, W, F]`."""
    channels = x.shape[-1], cotangent.shape[-1]
    bands = Bands.of(x.shape[:3], max(100, min(channels) // 2))  # Each adds to the whole kernel, so they are large.

    def band(number: jax.Array, total: jax.Array) -> jax.Array:
        # XLA's fastest product takes no transposed operand, and a transposition is fast only when it is not fused.
        inputs = stored(stored(_from_inputs(bands.surroundings(x, number, edges))).swapaxes(1, 2))
        return total + inputs @ _from_outputs(bands.own(cotangent, number))

    total = bands.loop(band, jnp.zeros_like(x, shape=(36, *channels)))
    return (jnp.asarray(_TAPS.T, x.dtype) @ total.reshape(36, -1)).reshape(3, 3, *channels)


def _bands(x: jax.Array, kernel: jax.Array) -> Bands:
    """Returns bands of 50 tiles, for which XLA's products are fastest. Narrow layers get more, to need fewer calls."""
    return Bands.of(x.shape[:3], max(50, 6400 // max(kernel.shape[2:])))


def _zeros(shape: Sequence[int], kernel: jax.Array) -> jax.Array:
    """Returns zeros that depend on `kernel`. XLA would share constant ones, keep them and copy them for each loop."""
    return jnp.broadcast_to(0 * kernel[0, 0, 0, 0], shape)


def _transform_kernel(kernel: jax.Array) -> jax.Array:
    return (jnp.asarray(_TAPS, kernel.dtype) @ kernel.reshape(9, -1)).reshape(36, *kernel.shape[2:])


@jax.jit
def _from_inputs(cells: jax.Array) -> jax.Array:
    """Transforms cells, `[image, 4 down + 2, 4 across + 2, C]`, to tiles, `[36, tile, C]`."""
    rows = stored(jnp.stack(weighted_sums(_INPUT, windows(stored(cells), 6, 4, 1))))
    return jnp.stack(weighted_sums(_INPUT, windows(rows, 6, 4, 3))).reshape(36, -1, cells.shape[-1])


@functools.partial(jax.jit, static_argnums=1)
def _to_inputs(tiles: jax.Array, bands: Bands) -> jax.Array:
    """Applies the transpose of `_from_inputs`."""
    return _overlap_add(stored(_overlap_add(tiles.reshape(6, 6, *bands.tiles, -1), 3)), 1)


@functools.partial(jax.jit, static_argnums=1)
def _to_outputs(tiles: jax.Array, bands: Bands) -> jax.Array:
    """Transforms tiles, `[36, tile, F]`, to cells, `[image, 4 down, 4 across, F]`."""
    rows = stored(interleave(weighted_sums(_OUTPUT, jnp.unstack(tiles.reshape(6, 6, *bands.tiles, -1))), 3))
    return stored(interleave(weighted_sums(_OUTPUT, jnp.unstack(rows)), 1))


@jax.jit
def _from_outputs(cells: jax.Array) -> jax.Array:
    """Applies the transpose of `_to_outputs`."""
    rows = stored(jnp.stack(weighted_sums(_OUTPUT.T, windows(stored(cells), 4, 4, 1))))
    return jnp.stack(weighted_sums(_OUTPUT.T, windows(rows, 4, 4, 3))).reshape(36, -1, cells.shape[-1])


def _overlap_add(tiles: jax.Array, axis: int) -> jax.Array:
    """Applies the transpose of one axis of `_from_inputs`, with two more cells of zeros."""
    cells = weighted_sums(_INPUT.T, jnp.unstack(tiles))
    widths = ([(n // 4, 1 - n // 4) if other == axis else (0, 0) for other in range(tiles.ndim - 1)] for n in range(6))
    cells = list(map(jnp.pad, cells, widths))  # The last two cells of a tile move to the next tile.
    return interleave([cells[0] + cells[4], cells[1] + cells[5], cells[2], cells[3]], axis)
