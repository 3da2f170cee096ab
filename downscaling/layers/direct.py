"""The 3x3 convolution and its two transposes for a CPU's small layers, which must above all be quick to compile."""

import jax
import jax.numpy as jnp

from downscaling.layers.bands import Edges, pad, unpad
from downscaling.layers.filters import stored, windows


def convolve(x: jax.Array, kernel: jax.Array, edges: Edges) -> jax.Array:
    """`[B, H, W, C]` and `[3, 3, C, F]` -> `[B, H, W, F]`."""
    return _with_zeros(x, kernel) if edges == "constant" else _with_zeros(pad(x, edges), kernel)[:, 1:-1, 1:-1]


def input_gradient(cotangent: jax.Array, kernel: jax.Array, edges: Edges) -> jax.Array:
    """The transpose of `convolve` in its input: `[B, H, W, F]` and `[3, 3, C, F]` -> `[B, H, W, C]`."""
    turned = stored(kernel[::-1, ::-1].swapaxes(2, 3))
    if edges == "constant":
        return _with_zeros(cotangent, turned)
    return unpad(_with_zeros(stored(pad(cotangent, "constant")), turned), edges)


def kernel_gradient(x: jax.Array, cotangent: jax.Array, edges: Edges) -> jax.Array:
    """The transpose of `convolve` in its kernel. Three shifts of each side give the nine taps in one product."""
    across = jnp.stack(windows(pad(x, edges), 3, 1, 2), axis=3)
    down = jnp.stack(windows(jnp.pad(cotangent, ((0, 0), (2, 2), (0, 0), (0, 0))), 3, 1, 1)[::-1], axis=3)
    taps = across.reshape(-1, 3 * x.shape[-1]).T @ down.reshape(-1, 3 * cotangent.shape[-1])
    return taps.reshape(3, x.shape[-1], 3, -1).transpose(2, 0, 1, 3)


def _with_zeros(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """The one form of convolution for which XLA's CPU code is quick at any size, and inside a loop too."""
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
