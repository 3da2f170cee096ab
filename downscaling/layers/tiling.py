"""Runs a network over a large grid piece by piece."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def in_tiles(network: Callable[[Any], Any], fields: Any, *, halo: int, tile: int) -> Any:
    """`network(fields)` for a local network, with the working memory of one tile.

    Args:
        network: Takes any window of `fields` to a pytree of arrays over the same area.
        fields: A pytree of `[B, y, x, C]` arrays over one area, on grids that are whole multiples of the coarsest.
        halo: How far the network sees, in the coarsest cells.
        tile: The longest side of a tile without its halo, in the same cells.
    """
    grid = _coarsest(fields)
    (rows, core_y, window_y), (columns, core_x, window_x) = (_cut(length, halo, tile) for length in grid)
    if (window_y, window_x) == grid:
        return network(fields)

    def add_tile(wholes: Any, corners: jax.Array) -> tuple[Any, None]:
        core, window = corners.T

        def paste(whole: jax.Array, result: jax.Array) -> jax.Array:
            scale = whole.shape[1] // grid[0]
            kept = _crop(result, core - window, (core_y, core_x), scale)
            return jax.lax.dynamic_update_slice(whole, kept, (0, *(core * scale), 0))

        return jax.tree.map(paste, wholes, network(_crop_all(fields, window, (window_y, window_x)))), None

    wholes, corners = jax.eval_shape(network, fields), jnp.asarray(np.array(list(itertools.product(rows, columns))))
    return jax.lax.scan(add_tile, jax.tree.map(jnp.zeros_like, wholes), corners)[0]


def in_windows(network: Callable[[Any], Any], fields: Any, *, window: tuple[int, int]) -> jax.Array:
    """For a network that sees all of its input: a blend of its results on windows that overlap by a quarter or more.

    A window's weight falls linearly to its edges, so there are no seams. The network gives one array.
    """
    grid, whole = _coarsest(fields), jax.eval_shape(network, fields)
    window, scale = (min(window[0], grid[0]), min(window[1], grid[1])), whole.shape[1] // grid[0]
    (rows, weights_y), (columns, weights_x) = (_overlap(*sides, scale) for sides in zip(grid, window, strict=True))

    def add(total: jax.Array, place: jax.Array) -> tuple[jax.Array, None]:
        corner = jnp.stack([rows[place[0]], columns[place[1]]])
        weights = jnp.outer(weights_y[place[0]], weights_x[place[1]])[..., None]
        blended = _crop(total, corner, window, scale) + weights * network(_crop_all(fields, corner, window))
        return jax.lax.dynamic_update_slice(total, blended, (0, *(corner * scale), 0)), None

    places = jnp.array(list(np.ndindex(len(rows), len(columns))))
    return jax.lax.scan(add, jnp.zeros(whole.shape, whole.dtype), places)[0]


def _overlap(length: int, window: int, scale: int) -> tuple[jax.Array, jax.Array]:
    """Along one axis: the starts of the windows, and their weights on the fine cells, which add up to 1 in each."""
    count = 1 + math.ceil((length - window) / max(1, 3 * window // 4))
    starts, offsets = np.linspace(0, length - window, count).round().astype(int), np.arange(window * scale)
    cells, tent = starts[:, None] * scale + offsets, 1.0 + np.minimum(offsets, offsets[::-1])
    return jnp.asarray(starts), jnp.asarray(tent / np.bincount(cells.ravel(), np.tile(tent, count))[cells], jnp.float32)


def _coarsest(fields: Any) -> tuple[int, int]:
    return min(field.shape[1:3] for field in jax.tree.leaves(fields))


def _crop_all(fields: Any, corner: jax.Array, shape: tuple[int, int]) -> Any:
    return jax.tree.map(lambda field: _crop(field, corner, shape, field.shape[1] // _coarsest(fields)[0]), fields)


def _crop(field: jax.Array, corner: jax.Array, shape: tuple[int, int], scale: int) -> jax.Array:
    size = (len(field), shape[0] * scale, shape[1] * scale, field.shape[-1])
    return jax.lax.dynamic_slice(field, (0, *(corner * scale), 0), size)


def _cut(length: int, halo: int, tile: int) -> tuple[np.ndarray, int, int]:
    """Along one axis: the starts of each tile's core and window, `[tile, 2]`, and the lengths of the two.

    A window never passes the edge of the grid, where each layer of the network must do its own padding.
    """
    count = math.ceil(length / tile)
    core = math.ceil(length / count)
    window = core + halo * min(count - 1, 2)  # Of two tiles, each has one inner side only.
    if window >= length:
        return np.zeros((1, 2), int), length, length
    starts = np.minimum(np.arange(count) * core, length - core)
    return np.stack([starts, np.clip(starts - halo, 0, length - window)], axis=1), core, window
