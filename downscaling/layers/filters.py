"""Padding and short linear filters, as stacks of sums of slices. XLA makes each into one vectorised pass."""

import functools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from verification.platforms import on_cpu

Edges = Literal["reflect", "constant"]  # As in `np.pad`: `b | a b c` or `0 | a b c`.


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
