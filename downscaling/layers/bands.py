"""Takes a batch of images through a 3x3 convolution in pieces that stay in a CPU core's cache."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from downscaling.layers.filters import Edges

TILE = 4  # Cells along each side.


@dataclasses.dataclass(frozen=True)
class Bands:
    """Equal boxes that cover a `grid` of images, rows and columns. Along each axis, the last may overlap its neighbour.

    Arrays are `[image, y, x, channel]`, and a band goes by its `number`.
    """

    grid: tuple[int, ...]
    tiles: tuple[int, ...]  # In one band: images, down and across.

    @classmethod
    def of(cls, grid: Sequence[int], most_tiles: int) -> "Bands":
        """The cut that computes the fewest tiles, where each band counts for a few more."""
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
        """A band's part of an array. Axes of length 1 stand for the whole grid."""
        size = *map(min, self._size, x.shape), x.shape[3]
        return jax.lax.dynamic_slice(x, self._corner(number), size, allow_negative_indices=False)

    def add(self, whole: jax.Array, part: jax.Array, number: jax.Array) -> jax.Array:
        corner = self._corner(number)
        part += jax.lax.dynamic_slice(whole, corner, part.shape, allow_negative_indices=False)
        return jax.lax.dynamic_update_slice(whole, part, corner, allow_negative_indices=False)

    def crop(self, x: jax.Array, margin: int = 0) -> jax.Array:
        """Drops what whole tiles have beyond the grid."""
        return x[:, : self._size[1] + margin, : self._size[2] + margin]

    def unshared(self, part: jax.Array, number: jax.Array) -> jax.Array:
        """Zeroes the cells that an earlier band has too."""
        for axis, (place, length) in enumerate(zip(self._places(number), self.grid, strict=True)):
            if length % self._size[axis]:
                cells = jax.lax.broadcasted_iota(np.int32, part.shape, axis) + self._corner(number)[axis]
                part = jnp.where(cells >= place * self._size[axis], part, 0)
        return part

    def own(self, x: jax.Array, number: jax.Array) -> jax.Array:
        """A band's unshared part, filled up with zeros to whole tiles."""
        part = self.unshared(self.take(x, number), number)
        return jnp.pad(part, [*((0, a - b) for a, b in zip(self._tiled, self._size, strict=True)), (0, 0)])

    def surroundings(self, x: jax.Array, number: jax.Array, edges: Edges) -> jax.Array:
        """A band's whole tiles and the cells around them. Gathering them pads the edges at no cost."""
        corner, (_, height, width) = self._corner(number), self.grid

        def cells(axis: int) -> jax.Array:  # -1 stands for a zero.
            padded = np.pad(np.arange(1, self.grid[axis] + 1, dtype=np.int32), (1, TILE), mode=edges) - 1
            return jax.lax.dynamic_slice_in_dim(
                padded, corner[axis], self._tiled[axis] + 2, allow_negative_indices=False
            )

        images, rows, columns = jnp.ix_(corner[0] + np.arange(self.tiles[0], dtype=np.int32), cells(1), cells(2))
        table = x.reshape(-1, x.shape[-1])
        found = table.at[(images * height + rows) * width + columns].get(mode="clip", wrap_negative_indices=False)
        return found if edges == "reflect" else jnp.where(((rows < 0) | (columns < 0))[..., None], 0, found)

    def _places(self, number: jax.Array) -> list[Any]:
        counts = self._counts
        return [
            jax.lax.rem(jax.lax.div(number, np.int32(math.prod(counts[axis + 1 :]))), np.int32(count))
            if count > 1
            else np.int32(0)
            for axis, count in enumerate(counts)
        ]

    def _corner(self, number: jax.Array) -> list[Any]:
        sides = zip(self._places(number), self._size, self.grid, strict=True)
        return [*(jnp.minimum(place * size, length - size) for place, size, length in sides), np.int32(0)]
