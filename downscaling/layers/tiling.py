"""Two ways to run a network over a large grid in parts: exact tiles, and blended windows."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from verification.platforms import on_cpu

WINDOWED_CELLS = 2**19  # An accelerator takes windows with about this many fine cells at once.


def in_tiles(network: Callable[[Any], Any], fields: Any, *, halo: int, tile: int) -> Any:
    """Returns `network(fields)` with the working memory of one tile, for a network with a limited receptive field.

    Args:
        network: A function from any window of `fields` to a pytree of arrays over the same area.
        fields: A pytree of `[B, y, x, C]` arrays over one area, on grids that are whole multiples of the coarsest.
        halo: The radius of the network's receptive field, in cells of the coarsest grid.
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
    """Returns a blend of a network's results on windows of `fields` that overlap by a quarter or more.

    It suits a network whose receptive field is its whole input, and which returns one array. `fields` are as for
    `in_tiles`, and `window` is in cells of their coarsest grid. A window's weight falls linearly to its edges, so there
    are no seams. A CPU takes one window at a time, and an accelerator takes as many as keep it busy.
    """
    grid = _coarsest(fields)
    window = min(window[0], grid[0]), min(window[1], grid[1])
    rows, columns = map(_window_starts, grid, window)
    corners = np.array(list(itertools.product(rows, columns)))

    def of_window(corner: jax.Array) -> jax.Array:
        return network(_crop_all(fields, corner, window))

    cells = max(math.prod(field.shape[:3]) for field in jax.tree.leaves(fields)) * math.prod(window) / math.prod(grid)
    groups = len(corners) if on_cpu() else math.ceil(len(corners) / max(1, WINDOWED_CELLS // cells))
    at_once = math.ceil(len(corners) / groups)
    filled = np.resize(corners, (groups * at_once, 2))  # A smaller last group would be compiled separately.
    results = jax.lax.map(of_window, jnp.asarray(filled), batch_size=at_once if at_once > 1 else None)[: len(corners)]
    results = results.reshape(len(rows), len(columns), *results.shape[1:]).transpose(2, 0, 3, 1, 4, 5)
    scale = results.shape[2] // window[0]
    return _blend(_blend(results, columns * scale, axis=3), rows * scale, axis=1)


def _window_starts(length: int, window: int) -> np.ndarray:
    count = 1 + math.ceil((length - window) / max(1, 3 * window // 4))
    return np.linspace(0, length - window, count).round().astype(int)


def _blend(windows: jax.Array, starts: np.ndarray, axis: int) -> jax.Array:
    """Merges `axis`, which runs over the windows, with the next axis, which runs over the cells of each window."""
    size = windows.shape[axis + 1]
    cells = np.arange(starts[-1] + size)
    first, end = np.searchsorted(starts + size, cells, "right"), np.searchsorted(starts, cells, "right")
    # Each cell reads the few windows that cover it. Adding the windows to the grid would take them one at a time.
    covering = first + np.arange((end - first).max())[:, None]
    numbers = np.minimum(covering, end - 1)
    offsets = cells - starts[numbers]
    tents = (1.0 + np.minimum(offsets, size - 1 - offsets)) * (covering < end)
    weights = (tents / tents.sum(axis=0)).astype(np.float32).reshape(*tents.shape, *[1] * (windows.ndim - axis - 2))
    joined = jax.lax.collapse(windows, axis, axis + 2)
    parts = (jnp.take(joined, indices, axis, mode="clip") for indices in numbers * size + offsets)
    return functools.reduce(jnp.add, map(jnp.multiply, weights, parts))


def _coarsest(fields: Any) -> tuple[int, int]:
    return min(field.shape[1:3] for field in jax.tree.leaves(fields))


def _crop_all(fields: Any, corner: jax.Array, shape: tuple[int, int]) -> Any:
    return jax.tree.map(lambda field: _crop(field, corner, shape, field.shape[1] // _coarsest(fields)[0]), fields)


def _crop(field: jax.Array, corner: jax.Array, shape: tuple[int, int], scale: int) -> jax.Array:
    size = (len(field), shape[0] * scale, shape[1] * scale, field.shape[-1])
    return jax.lax.dynamic_slice(field, (0, *(corner * scale), 0), size)


def _cut(length: int, halo: int, tile: int) -> tuple[np.ndarray, int, int]:
    """Returns the starts of each tile's core and window along one axis, `[tile, 2]`, and the lengths of the two.

    A window never passes the edge of the grid, where each layer of the network must do its own padding.
    """
    core = math.ceil(length / (count := math.ceil(length / tile)))
    window = core + halo * min(count - 1, 2)  # With two tiles, each needs a halo on one side only.
    if window >= length:
        return np.zeros((1, 2), int), length, length
    starts = np.minimum(np.arange(count) * core, length - core)
    return np.stack([starts, np.clip(starts - halo, 0, length - window)], axis=1), core, window
