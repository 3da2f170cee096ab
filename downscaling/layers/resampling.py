"""Moving fields between grids that nest."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np


def upsample(x: jax.Array, factor: int) -> jax.Array:
    """`[B, H, W, C]` -> `[B, factor H, factor W, C]`, bilinear between cell centres and constant beyond the outer ones.

    It equals `jax.image.resize`, whose dense products cost more per cell the larger the grid is.
    """
    return x if factor == 1 else resample(x, lambda length: _interpolation_matrix(length, factor))


def resample(x: jax.Array, matrix: Callable[[int], np.ndarray]) -> jax.Array:
    """Filters `[B, H, W, C]` along y and x. `matrix(length)` is `[new length, length]`, with few entries a row."""
    for axis in (2, 1):
        x = _sparse_product(matrix(x.shape[axis]), axis, x)
    return x


def _interpolation_matrix(length: int, factor: int) -> np.ndarray:
    positions = np.clip((np.arange(length * factor) + 0.5) / factor - 0.5, 0, length - 1)
    return np.maximum(1 - np.abs(positions[:, None] - np.arange(length)), 0)


def _sparse_product(matrix: np.ndarray, axis: int, x: jax.Array) -> jax.Array:
    """Multiplies along `axis` by a matrix with few entries a row. Its gradient gathers too: scattering is slow."""

    def gathered(x: jax.Array) -> jax.Array:
        columns = np.argsort(matrix == 0, axis=1, kind="stable")[:, : np.count_nonzero(matrix, axis=1).max()]
        weights = np.take_along_axis(matrix, columns, axis=1)
        shape = [-1 if other == axis else 1 for other in range(x.ndim)]
        terms = [
            jnp.take(x, column, axis, mode="clip") * jnp.asarray(weight.reshape(shape), x.dtype)
            for column, weight in zip(columns.T, weights.T, strict=True)
        ]
        return functools.reduce(jnp.add, terms)

    product = jax.custom_vjp(gathered)
    product.defvjp(lambda x: (product(x), None), lambda _, cotangent: (_sparse_product(matrix.T, axis, cotangent),))
    return product(x)
