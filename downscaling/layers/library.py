"""The 3x3 convolution and its two transposes as XLA has them. On a GPU they go to cuDNN."""

import jax

from downscaling.layers.filters import Edges, pad


def convolve(x: jax.Array, kernel: jax.Array, edges: Edges) -> jax.Array:
    """`[B, H, W, C]` and `[3, 3, C, F]` -> `[B, H, W, F]`."""
    x, padding = (x, "SAME") if edges == "constant" else (pad(x, edges), "VALID")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def input_gradient(cotangent: jax.Array, kernel: jax.Array, edges: Edges) -> jax.Array:
    x = jax.ShapeDtypeStruct((*cotangent.shape[:3], kernel.shape[2]), cotangent.dtype)
    return jax.linear_transpose(lambda x: convolve(x, kernel, edges), x)(cotangent)[0]


def kernel_gradient(x: jax.Array, cotangent: jax.Array, edges: Edges) -> jax.Array:
    kernel = jax.ShapeDtypeStruct((3, 3, x.shape[-1], cotangent.shape[-1]), x.dtype)
    return jax.linear_transpose(lambda kernel: convolve(x, kernel, edges), kernel)(cotangent)[0]
