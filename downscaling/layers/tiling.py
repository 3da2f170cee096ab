"""Runs a local network over a large grid piece by piece, with the result that it would give on the whole."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def in_tiles(network: Callable[[Any], Any], fields: Any, *, halo: int, tile: int) -> jax.Array:
    """`network(fields)`, with the working memory of one tile.

    Args:
        network: Takes any window of `fields` to one array over the same area.
        fields: A pytree of `[B, y, x, C]` arrays over one area, on grids that are whole multiples of the coarsest.
        halo: How far the network sees, in the coarsest cells.
        tile: The longest side of a tile without its halo, in the same cells.
    """
    grid = min(field.shape[1:3] for field in jax.tree.leaves(fields))
    (rows, core_y, window_y), (columns, core_x, window_x) = (_cut(length, halo, tile) for length in grid)
    if (window_y, window_x) == grid:
        return network(fields)

    def crop(field: jax.Array, corner: jax.Array, shape: tuple[int, int], scale: int) -> jax.Array:
        size = (len(field), shape[0] * scale, shape[1] * scale, field.shape[-1])
        return jax.lax.dynamic_slice(field, (0, *(corner * scale), 0), size)

    def paste(whole: jax.Array, corners: jax.Array) -> tuple[jax.Array, None]:
        core, window = corners.T
        result = network(jax.tree.map(lambda f: crop(f, window, (window_y, window_x), f.shape[1] // grid[0]), fields))
        scale = whole.shape[1] // grid[0]
        kept = crop(result, core - window, (core_y, core_x), scale)
        return jax.lax.dynamic_update_slice(whole, kept, (0, *(core * scale), 0)), None

    whole, corners = jax.eval_shape(network, fields), jnp.asarray(np.array(list(itertools.product(rows, columns))))
    return jax.lax.scan(paste, jnp.zeros(whole.shape, whole.dtype), corners)[0]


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
