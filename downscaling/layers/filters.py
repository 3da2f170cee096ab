"""Padding, resampling and smooth noise. Short filters are sums of slices, which XLA fuses into one vectorised pass."""

import functools
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from verification.platforms import on_cpu

Edges = Literal["reflect", "constant"]  # These are the modes of `np.pad` that give `b | a b c` and `0 | a b c`.
SIGMA, TAPS = 0.7, 5  # The noise's filter is measured in cells of white noise. A narrower one would let them show.
BLOCK = 32  # One matrix product smooths this many cells of white noise.


def upsample(x: jax.Array, factor: int) -> jax.Array:
    """Returns `x`, `[B, H, W, C]`, interpolated bilinearly between cell centres to `[B, factor H, factor W, C]`.

    It is constant beyond the outer centres. It equals `jax.image.resize`, which costs more per cell on large grids.
    """
    positions = (np.arange(factor) + 0.5) / factor - 0.5
    return x if factor == 1 else resample(x, np.maximum(1 - np.abs(positions[:, None] - [-1, 0, 1]), 0), 1, "edge")


def resample(x: jax.Array, taps: np.ndarray, stride: int, edges: Literal["edge", "constant"]) -> jax.Array:
    """Returns `x`, `[B, H, W, C]`, filtered along y and x, and padded as by the mode `edges` of `np.pad`.

    Each row of `taps` is a filter that is centred on every group of `stride` cells, and gives one new cell for it.
    """
    margin = (taps.shape[1] - stride) // 2
    x = stored_on_cpu(jnp.pad(x, ((0, 0), (margin, margin), (margin, margin), (0, 0)), edges))
    for axis in 2, 1:
        x = stored_on_cpu(interleave(weighted_sums(taps, windows(x, taps.shape[1], stride, axis)), axis))
    return x


def pad(x: jax.Array, edges: Edges) -> jax.Array:
    """Returns `x` with one more cell on each side of y and x."""
    return jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), mode=edges)


def unpad(padded: jax.Array, edges: Edges) -> jax.Array:
    """Returns the transpose of `pad` in one pass, in which each cell also gets the gradient of its reflections."""

    def inside(x: jax.Array, axis: int) -> jax.Array:
        length = x.shape[axis] - 2
        total = jax.lax.slice_in_dim(x, 1, length + 1, axis=axis)
        for outer, inner in ((0, 1), (length + 1, -2)) if edges == "reflect" else ():
            is_source = jax.lax.broadcasted_iota(np.int32, total.shape, axis) == inner % length
            total += jnp.where(is_source, jax.lax.index_in_dim(x, outer, axis), 0)
        return total

    return inside(inside(stored(padded), 1), 2)


def windows(x: jax.Array, length: int, stride: int, axis: int) -> list[jax.Array]:
    """Returns `length` slices along `axis`, of which slice i holds cell i of every sliding window."""
    last = x.shape[axis] - length
    return [jax.lax.slice_in_dim(x, cell, last + cell + 1, stride, axis) for cell in range(length)]


def interleave(cells: Sequence[jax.Array], axis: int) -> jax.Array:
    """Returns the inverse of `windows`, for windows that neither overlap nor leave gaps."""
    return jax.lax.collapse(jnp.stack(cells, axis + 1), axis, axis + 2)


def weighted_sums(matrix: np.ndarray, terms: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the product of a sparse matrix and a vector of arrays."""
    rows = ([x if w == 1 else w * x for w, x in zip(weights, terms, strict=True) if w] for weights in matrix.tolist())
    return [functools.reduce(jax.lax.add, row) for row in rows]


def stored(x: jax.Array) -> jax.Array:
    """Makes XLA store `x` and not recompute it for each use. On a CPU this needs `devices.compiler_options`."""
    return jax.lax.optimization_barrier(x)


def stored_on_cpu(x: jax.Array) -> jax.Array:
    """Returns `stored(x)` on a CPU, and `x` on a GPU, where fusing all operations is faster."""
    return stored(x) if on_cpu() else x


def in_usual_order(gradient: jax.Array) -> jax.Array:
    """Returns a kernel's gradient in row-major layout, or XLA would transpose the optimiser's state to suit cuDNN."""
    return gradient if on_cpu() or gradient.ndim < 4 else stored(gradient.ravel()).reshape(gradient.shape)


def smooth_noise(keys: jax.Array, shape: Sequence[int], scales: Sequence[int], each: int = 1) -> jax.Array:
    """Returns `each` independent Gaussian fields for every key and scale, as `[B, each * len(scales), *shape]`.

    Every cell has unit variance. At a scale of s, cells d apart have a correlation near `exp(-(d / 1.4 s)^2)`. A scale
    of 0 gives white noise. The cost is proportional to the number of cells.
    """
    grids = [[math.ceil(side / scale) + TAPS - 1 if scale else side for side in shape] for scale in scales]
    ends = np.cumsum([math.prod(grid) for grid in grids])
    draws = stored_on_cpu(jax.vmap(lambda key: jax.random.normal(key, (each, int(ends[-1]))))(keys))
    fields = []
    for white, grid, scale in zip(jnp.split(draws, ends[:-1], axis=-1), grids, scales, strict=True):
        field = white.reshape(-1, *grid)
        for side in shape if scale else ():
            field = _smooth_rows(field.swapaxes(1, 2), scale)[..., :side]
        fields.append(field.reshape(len(keys), each, *shape))
    return jnp.concatenate(fields, axis=1)


def _smooth_rows(white: jax.Array, scale: int) -> jax.Array:
    """Returns `scale` smoothed values for each value along the last axis of `white`, except for its margins."""
    length = white.shape[-1] - (TAPS - 1)
    block = min(max(length, TAPS), BLOCK)
    count = math.ceil(length / block)
    blocks = jnp.pad(white, ((0, 0), (0, 0), (0, (count + 1) * block - white.shape[-1])))
    blocks = blocks.reshape(*white.shape[:2], count + 1, block)
    windows = jnp.concatenate([blocks[:, :, :-1], blocks[:, :, 1:, : TAPS - 1]], axis=-1)
    distances = np.arange(block + TAPS - 1)[:, None] - TAPS / 2 + 1 - (np.arange(block * scale) + 0.5) / scale
    gaussians = np.exp(-0.5 * (distances / SIGMA) ** 2) * (np.abs(distances) < TAPS / 2)
    gaussians = (gaussians / np.linalg.norm(gaussians, axis=0)).astype(np.float32)
    return (windows.reshape(-1, len(gaussians)) @ gaussians).reshape(*white.shape[:2], -1)
