"""Convolutions, each by the fastest method for the device that it is compiled for.

A 3x3 convolution, its input gradient and its kernel gradient are bilinear, and the derivatives of each are the other
two. With custom gradients that call one another they stay on the fast path to any order, as a gradient penalty needs.
"""

import functools
import math
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from downscaling.layers import direct, library, winograd
from downscaling.layers.filters import Edges, pad

Bilinear = Callable[[jax.Array, jax.Array, Edges], jax.Array]
Activation = Callable[[jax.Array], jax.Array]
Terms = tuple[jax.Array, ...]
MANY_CELLS, MANY_PRODUCTS = 256, 2**24  # In a batch, and in a layer as the plain method would compute it.


def conv3x3(x: jax.Array, kernel: jax.Array, edges: Edges = "reflect") -> jax.Array:
    """`[B, H, W, C]` and `[3, 3, C, F]` -> `[B, H, W, F]`, in the type of `x`.

    It can be differentiated any number of times in reverse mode, but not in forward mode. A NaN may spread over
    the 4x4 tiles that read it.
    """
    if x.ndim != 4 or kernel.shape[:-1] != (3, 3, x.shape[-1]):
        raise ValueError(f"Expected x [B, H, W, C] and kernel [3, 3, C, F]: got {x.shape} and {kernel.shape}.")
    kernel = kernel.astype(x.dtype)
    if kernel.shape[-1] == 1:
        return _convolve_to_one_channel(x, kernel, edges)
    return _convolution(edges, winograd if _is_large(x, kernel) else direct)(x, kernel)


def activated_conv3x3(activation: Activation, x: jax.Array, kernel: jax.Array, *plus: jax.Array) -> jax.Array:
    """`conv3x3(activation(x), kernel) + sum(plus)`, which a CPU does in one pass.

    The activation takes each value by itself. The terms have four axes, and broadcast to the convolution's shape.
    """
    arguments = x, kernel.astype(x.dtype), tuple(term.astype(x.dtype) for term in plus)
    can_fuse = _is_large(x, kernel) and kernel.shape[-1] > 1 and x.dtype.itemsize >= 4
    return _fused(activation)(*arguments) if can_fuse else _in_steps(activation, *arguments)


def mean_of_conv3x3(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`conv3x3(x, kernel).mean(axis=(1, 2))` at the cost of one cell: each tap sees the mean of a shifted `x`."""

    def shares(length: int) -> jax.Array:
        padded = np.pad(np.arange(length), 1, mode="reflect")
        counts = [np.bincount(padded[tap : tap + length], minlength=length) for tap in range(3)]
        return jnp.asarray(np.array(counts) / length, x.dtype)

    means = jnp.einsum("byxc,iy,jx->bijc", x, shares(x.shape[1]), shares(x.shape[2]))
    return means.reshape(len(x), -1) @ kernel.reshape(-1, kernel.shape[-1]).astype(x.dtype)


def strided_conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`[B, H, W, C]` and `[s, s, C, F]` -> `[B, H / s, W / s, F]`. With stride s, it is one matrix product."""
    (batch, height, width, channels), size = x.shape, len(kernel)
    windows = x.reshape(batch, height // size, size, width // size, size * channels).swapaxes(2, 3)
    product = windows.reshape(-1, size * size * channels) @ kernel.reshape(-1, kernel.shape[-1]).astype(x.dtype)
    return product.reshape(batch, height // size, width // size, -1)


def _is_large(x: jax.Array, kernel: jax.Array) -> bool:
    """Whether Winograd's method saves a CPU enough to repay transforming the kernel, and compiling."""
    cells = math.prod(x.shape[:3])
    return cells >= MANY_CELLS and cells * kernel.size >= MANY_PRODUCTS


def _convolve_to_one_channel(x: jax.Array, kernel: jax.Array, edges: Edges) -> jax.Array:
    """Reduces the channels first, so that only nine numbers a cell are padded and shifted."""
    height, width = x.shape[1:3]
    taps = pad(strided_conv(x, kernel.reshape(9, -1).T[None, None]), edges)
    shifted = [taps[:, i : i + height, j : j + width, 3 * i + j, None] for i in range(3) for j in range(3)]
    return functools.reduce(jnp.add, shifted)


def _by_platform(cpu: Bilinear, default: Bilinear, edges: Edges) -> jax.custom_vjp:
    def in_float32(a: jax.Array, b: jax.Array) -> jax.Array:
        wide = jnp.promote_types(a.dtype, jnp.float32)  # Winograd's transforms would swamp bfloat16's eight bits.
        return cpu(a.astype(wide), b.astype(wide), edges).astype(a.dtype)

    def operation(a: jax.Array, b: jax.Array) -> jax.Array:
        return jax.lax.platform_dependent(a, b, cpu=in_float32, default=lambda a, b: default(a, b, edges))

    return jax.custom_vjp(jax.jit(operation))  # With `jit`, layers of one shape are traced once.


def _define_gradients(operation: jax.custom_vjp, gradients: Callable[..., tuple[jax.Array, jax.Array]]) -> None:
    operation.defvjp(lambda a, b: (operation(a, b), (a, b)), lambda arguments, outer: gradients(*arguments, outer))


@functools.cache
def _convolution(edges: Edges, cpu: ModuleType) -> jax.custom_vjp:
    convolve = _by_platform(cpu.convolve, library.convolve, edges)
    input_gradient = _by_platform(cpu.input_gradient, library.input_gradient, edges)
    kernel_gradient = _by_platform(cpu.kernel_gradient, library.kernel_gradient, edges)
    _define_gradients(convolve, lambda x, w, dy: (input_gradient(dy, w), kernel_gradient(x, dy)))
    _define_gradients(input_gradient, lambda y, w, dx: (convolve(dx, w), kernel_gradient(dx, y)))
    _define_gradients(kernel_gradient, lambda x, y, dw: (input_gradient(y, dw), convolve(x, dw)))
    return convolve


def _in_steps(activation: Activation, x: jax.Array, kernel: jax.Array, plus: Terms) -> jax.Array:
    return sum(plus, conv3x3(activation(x), kernel))


@functools.cache
def _fused(activation: Activation) -> jax.custom_vjp:
    in_steps = functools.partial(_in_steps, activation)

    def in_one_pass(x: jax.Array, kernel: jax.Array, plus: Terms) -> jax.Array:
        return winograd.convolve(x, kernel, "reflect", activation, plus)

    layer = jax.custom_vjp(jax.jit(lambda *a: jax.lax.platform_dependent(*a, cpu=in_one_pass, default=in_steps)))
    layer.defvjp(lambda *a: (layer(*a), a), lambda arguments, outer: jax.vjp(in_steps, *arguments)[1](outer))
    return layer
