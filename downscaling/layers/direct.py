"""The 3x3 convolution and its two transposes for a CPU's small layers, which must be quick to compile too.

XLA's own convolution serves, but not its gradients: they take other layouts, for which its CPU code is very slow.
"""

import jax
import jax.numpy as jnp

from downscaling.layers.filters import Edges, pad, stored, unpad, windows
from downscaling.layers.library import convolve

__all__ = ["convolve", "input_gradient", "kernel_gradient"]


def input_gradient(cotangent: jax.Array, kernel: jax.Array, edges: Edges) -> jax.Array:
    """`[B, H, W, F]` and `[3, 3, C, F]` -> `[B, H, W, C]`."""
    turned = stored(kernel[::-1, ::-1].swapaxes(2, 3))
    if edges == "constant":
        return convolve(cotangent, turned, edges)
    return unpad(convolve(stored(pad(cotangent, "constant")), turned, "constant"), edges)


def kernel_gradient(x: jax.Array, cotangent: jax.Array, edges: Edges) -> jax.Array:
    """`[B, H, W, C]` and `[B, H, W, F]` -> `[3, 3, C, F]`. Three shifts of each give the nine taps in one product."""
    across = jnp.stack(windows(pad(x, edges), 3, 1, 2), axis=3)
    down = jnp.stack(windows(jnp.pad(cotangent, ((0, 0), (2, 2), (0, 0), (0, 0))), 3, 1, 1)[::-1], axis=3)
    taps = across.reshape(-1, 3 * x.shape[-1]).T @ down.reshape(-1, 3 * cotangent.shape[-1])
    return taps.reshape(3, x.shape[-1], 3, -1).transpose(2, 0, 1, 3)
