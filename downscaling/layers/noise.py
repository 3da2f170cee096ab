"""Gaussian noise that is smooth at several scales, at a cost in proportion to the cells."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from downscaling.layers.filters import stored_on_cpu

WIDTH, TAPS = 0.7, 5  # Of the bell, in spacings of the white noise. A narrower one would let that grid show.
BLOCK = 32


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
