"""Winograd's F(4x4, 3x3) convolution (Lavin and Gray 2016) and its two transposes, for CPUs.

A 6x6 tile of input gives 4x4 outputs for 36 products in place of 144. Images go through in bands that stay in a core's
cache. Each transform is a stack of short sums along one axis, which XLA makes into one vectorised pass.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from downscaling.layers.bands import Bands
from downscaling.layers.filters import Edges, interleave, stored, unpad, weighted_sums, windows

_INPUT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_OUTPUT = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
_KERNEL = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_TAPS = np.einsum("ia,jb->jiab", _KERNEL, _KERNEL).reshape(36, 9)  # Transformed tiles have x before y.


def convolve(
    x: jax.Array,
    kernel: jax.Array,
    edges: Edges,
    activation: Callable[[jax.Array], jax.Array] = lambda x: x,
    plus: Sequence[jax.Array] = (),
) -> jax.Array:
    """`[B, H, W, C]` and `[3, 3, C, F]` -> `[B, H, W, F]`. The `activation` and the sum take no passes of their own."""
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
    """The transpose of `convolve` in its input: `[B, H, W, F]` and `[3, 3, C, F]` -> `[B, H, W, C]`."""
    bands, weights = _bands(cotangent, kernel), _transform_kernel(kernel.swapaxes(2, 3))

    def band(number: jax.Array, total: jax.Array) -> jax.Array:
        products = _from_outputs(bands.own(cotangent, number)) @ weights
        return bands.add(total, bands.crop(_to_inputs(products, bands), margin=2), number)

    batch, height, width = bands.grid
    return unpad(bands.loop(band, _zeros((batch, height + 2, width + 2, kernel.shape[2]), kernel)), edges)


def kernel_gradient(x: jax.Array, cotangent: jax.Array, edges: Edges) -> jax.Array:
    """The transpose of `convolve` in its kernel: `[B, H, W, C]` and `[B, H, W, F]` -> `[3, 3, C, F]`."""
    channels = x.shape[-1], cotangent.shape[-1]
    bands = Bands.of(x.shape[:3], max(100, min(channels) // 2))  # Larger, since each adds to the whole kernel.

    def band(number: jax.Array, total: jax.Array) -> jax.Array:
        # XLA's quickest product takes no transposed operand, and the transposition is only quick by itself.
        inputs = stored(stored(_from_inputs(bands.surroundings(x, number, edges))).swapaxes(1, 2))
        return total + inputs @ _from_outputs(bands.own(cotangent, number))

    total = bands.loop(band, jnp.zeros((36, *channels), x.dtype))
    return (jnp.asarray(_TAPS.T, x.dtype) @ total.reshape(36, -1)).reshape(3, 3, *channels)


def _bands(x: jax.Array, kernel: jax.Array) -> Bands:
    """XLA's matrix products are quickest on up to 50 rows, but narrow layers need more to outweigh each call."""
    return Bands.of(x.shape[:3], max(50, 6400 // max(kernel.shape[2:])))


def _zeros(shape: Sequence[int], kernel: jax.Array) -> jax.Array:
    """XLA would merge plain zeros of one shape, hold them throughout, and copy them for each loop that fills them."""
    return jnp.broadcast_to(0 * kernel[0, 0, 0, 0], shape)


def _transform_kernel(kernel: jax.Array) -> jax.Array:
    return (jnp.asarray(_TAPS, kernel.dtype) @ kernel.reshape(9, -1)).reshape(36, *kernel.shape[2:])


@jax.jit
def _from_inputs(cells: jax.Array) -> jax.Array:
    """`[image, 4 down + 2, 4 across + 2, C]` -> `[36, tile, C]`."""
    rows = stored(jnp.stack(weighted_sums(_INPUT, windows(stored(cells), 6, 4, 1))))
    return jnp.stack(weighted_sums(_INPUT, windows(rows, 6, 4, 3))).reshape(36, -1, cells.shape[-1])


@functools.partial(jax.jit, static_argnums=1)
def _to_inputs(tiles: jax.Array, bands: Bands) -> jax.Array:
    """The transpose of `_from_inputs`."""
    return _overlap_add(stored(_overlap_add(tiles.reshape(6, 6, *bands.tiles, -1), 3)), 1)


@functools.partial(jax.jit, static_argnums=1)
def _to_outputs(tiles: jax.Array, bands: Bands) -> jax.Array:
    """`[36, tile, F]` -> `[image, 4 down, 4 across, F]`."""
    rows = stored(interleave(weighted_sums(_OUTPUT, jnp.unstack(tiles.reshape(6, 6, *bands.tiles, -1))), 3))
    return stored(interleave(weighted_sums(_OUTPUT, jnp.unstack(rows)), 1))


@jax.jit
def _from_outputs(cells: jax.Array) -> jax.Array:
    """The transpose of `_to_outputs`."""
    rows = stored(jnp.stack(weighted_sums(_OUTPUT.T, windows(stored(cells), 4, 4, 1))))
    return jnp.stack(weighted_sums(_OUTPUT.T, windows(rows, 4, 4, 3))).reshape(36, -1, cells.shape[-1])


def _overlap_add(tiles: jax.Array, axis: int) -> jax.Array:
    """The transpose of one axis of `_from_inputs`, with two more cells of zeros."""

    def shifted(cell: jax.Array, by: int) -> jax.Array:
        return jnp.pad(cell, [(by, 1 - by) if other == axis else (0, 0) for other in range(cell.ndim)])

    cells = [shifted(cell, number // 4) for number, cell in enumerate(weighted_sums(_INPUT.T, jnp.unstack(tiles)))]
    return interleave([cells[0] + cells[4], cells[1] + cells[5], cells[2], cells[3]], axis)
