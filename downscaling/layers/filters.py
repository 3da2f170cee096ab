"""Padding and short linear filters, as stacks of sums of slices. XLA makes each into one vectorised pass.

Gaussian noise that is smooth at several scales, at a cost in proportion to the cells.
"""

import functools
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from verification.platforms import on_cpu

Edges = Literal["reflect", "constant"]  # As in `np.pad`: `b | a b c` or `0 | a b c`.


WIDTH, TAPS = 0.7, 5  # Of the bell, in spacings of the white noise. A narrower one would let that grid show.
BLOCK = 32


def upsample(x: jax.Array, factor: int) -> jax.Array:
    """`[B, H, W, C]` -> `[B, factor H, factor W, C]`, bilinear between cell centres and constant beyond the outer ones.

    It equals `jax.image.resize`, whose dense products cost more per cell the larger the grid is.
    """
    positions = (np.arange(factor) + 0.5) / factor - 0.5
    return x if factor == 1 else resample(x, np.maximum(1 - np.abs(positions[:, None] - [-1, 0, 1]), 0), 1, "edge")


def resample(x: jax.Array, taps: np.ndarray, stride: int, edges: Literal["edge", "constant"]) -> jax.Array:
    """Filters `[B, H, W, C]` along y and x. Around every `stride` cells, each row of `taps` gives a new one."""
    margin = (taps.shape[1] - stride) // 2
    x = stored_on_cpu(jnp.pad(x, ((0, 0), (margin, margin), (margin, margin), (0, 0)), edges))
    for axis in 2, 1:
        x = stored_on_cpu(interleave(weighted_sums(taps, windows(x, taps.shape[1], stride, axis)), axis))
    return x


def pad(x: jax.Array, edges: Edges) -> jax.Array:
    """By one cell on each side of y and x."""
    return jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), mode=edges)


def unpad(padded: jax.Array, edges: Edges) -> jax.Array:
    """The transpose of `pad`, in one pass: each cell gets the gradient of its reflections."""

    def inside(x: jax.Array, axis: int) -> jax.Array:
        length = x.shape[axis] - 2
        total = jax.lax.slice_in_dim(x, 1, length + 1, axis=axis)
        for outer, inner in ((0, 1), (length + 1, -2)) if edges == "reflect" else ():
            is_source = jax.lax.broadcasted_iota(np.int32, total.shape, axis) == inner % length
            total += jnp.where(is_source, jax.lax.index_in_dim(x, outer, axis), 0)
        return total

    return inside(inside(stored(padded), 1), 2)


def windows(x: jax.Array, length: int, stride: int, axis: int) -> list[jax.Array]:
    """The first cell of every window, the second of every window, and so on."""
    last = x.shape[axis] - length
    return [jax.lax.slice_in_dim(x, cell, last + cell + 1, stride, axis) for cell in range(length)]


def interleave(cells: Sequence[jax.Array], axis: int) -> jax.Array:
    """The inverse of `windows`, where they neither overlap nor leave gaps."""
    return jax.lax.collapse(jnp.stack(cells, axis + 1), axis, axis + 2)


def weighted_sums(matrix: np.ndarray, terms: Sequence[jax.Array]) -> list[jax.Array]:
    """The product of a sparse matrix and a vector of arrays."""

    def total(row: list[float]) -> jax.Array:
        scaled = [term if weight == 1 else weight * term for weight, term in zip(row, terms, strict=True) if weight]
        return functools.reduce(jax.lax.add, scaled)

    return [total(row) for row in matrix.tolist()]


def stored(x: jax.Array) -> jax.Array:
    """Has XLA keep an array in memory, where it might compute it anew for each reader. See `cpu.compiler_options`."""
    return jax.lax.optimization_barrier(x)


def stored_on_cpu(x: jax.Array) -> jax.Array:
    """A GPU does best to fuse it all."""
    return stored(x) if on_cpu() else x


def in_usual_order(gradient: jax.Array) -> jax.Array:
    """cuDNN orders a kernel's axes in its own way. XLA would follow it, and transpose all of an optimiser's state."""
    return gradient if on_cpu() or gradient.ndim < 4 else stored(gradient.ravel()).reshape(gradient.shape)


def smooth_noise(keys: jax.Array, shape: Sequence[int], scales: Sequence[int], each: int = 1) -> jax.Array:
    """`[B, each * len(scales), *shape]`: independent Gaussian fields with unit variance in every cell.

    At a scale of s, cells d apart have a correlation near `exp(-(d / 1.4 s)^2)`. A scale of 0 gives white noise.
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
    """Gives `scale` values along the last axis for each, but for the margins. A block of them is one product."""
    length = white.shape[-1] - (TAPS - 1)
    block = min(max(length, TAPS), BLOCK)
    count = math.ceil(length / block)
    blocks = jnp.pad(white, ((0, 0), (0, 0), (0, (count + 1) * block - white.shape[-1])))
    blocks = blocks.reshape(*white.shape[:2], count + 1, block)
    windows = jnp.concatenate([blocks[:, :, :-1], blocks[:, :, 1:, : TAPS - 1]], axis=-1)
    distances = np.arange(block + TAPS - 1)[:, None] - TAPS / 2 + 1 - (np.arange(block * scale) + 0.5) / scale
    bells = np.exp(-0.5 * (distances / WIDTH) ** 2) * (np.abs(distances) < TAPS / 2)
    bells = (bells / np.linalg.norm(bells, axis=0)).astype(np.float32)
    return (windows.reshape(-1, len(bells)) @ bells).reshape(*white.shape[:2], -1)
