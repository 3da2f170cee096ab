"""Convolutions that use the fastest method for the device that they are compiled for.

A 3x3 convolution, its input gradient and its kernel gradient are bilinear, and the transposes of each are the other
two. One JAX primitive computes all three, so derivatives of any order use the fast methods, in forward and reverse
mode. A CPU uses Winograd's method for large layers and a direct method for small ones. A GPU uses cuDNN through XLA.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from downscaling.layers import winograd
from downscaling.layers.filters import Edges, pad, stored, unpad, windows
from downscaling.layers.winograd import Activation
from verification.platforms import on_cpu

# Winograd's method repays its setup only in a layer with this many cells in a batch and this many multiplications.
MANY_CELLS, MANY_PRODUCTS = 256, 2**24


def conv3x3(x: jax.Array, kernel: jax.Array, edges: Edges = "reflect") -> jax.Array:
    """Returns the convolution of `x`, `[B, H, W, C]`, with `kernel`, `[3, 3, C, F]`, as `[B, H, W, F]`.

    The result has the type of `x`. The grid is padded by reflection, or with zeros if `edges` is "constant". On a CPU,
    a NaN may spread over the 4x4 tiles that read it. All of JAX's transformations apply, in any order, and `jax.vmap`
    over `x` gives one convolution of a larger batch. The `dots_saveable` policy of `jax.checkpoint` does not recognise
    this operation, so name the result with `checkpoint_name` to save it.
    """
    if x.ndim != 4 or kernel.shape[:-1] != (3, 3, x.shape[-1]):
        raise ValueError(f"Expected x [B, H, W, C] and kernel [3, 3, C, F]: got {x.shape} and {kernel.shape}.")
    kernel = kernel.astype(x.dtype)
    if kernel.shape[-1] == 1:
        return _convolve_to_one_channel(x, kernel, edges)
    return _apply(_Operation("output", edges, jax.config.jax_default_matmul_precision), x, kernel)


def activated_conv3x3(activation: Activation, x: jax.Array, kernel: jax.Array, *plus: jax.Array) -> jax.Array:
    """Returns `conv3x3(activation(x), kernel) + sum(plus)`, which a CPU computes in one pass.

    The activation must be elementwise and have no trained parameters. Each term of `plus` has four axes, and
    broadcasts to the shape of the result.
    """
    arrays = x, *(array.astype(x.dtype) for array in (kernel, *plus))
    if _is_large(x, kernel.size) and kernel.shape[-1] > 1 and x.dtype.itemsize >= 4:
        return _apply(_Operation("output", "reflect", jax.config.jax_default_matmul_precision, activation), *arrays)
    return sum(arrays[2:], conv3x3(activation(x), kernel))


def mean_of_conv3x3(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Returns `conv3x3(x, kernel).mean(axis=(1, 2))` cheaply, by applying each tap to the mean of a shifted `x`."""

    def shares(length: int) -> jax.Array:
        padded = np.pad(np.arange(length), 1, mode="reflect")
        counts = [np.bincount(padded[tap : tap + length], minlength=length) for tap in range(3)]
        return jnp.asarray(np.array(counts) / length, x.dtype)

    means = jnp.einsum("byxc,iy,jx->bijc", x, shares(x.shape[1]), shares(x.shape[2]))
    return means.reshape(len(x), -1) @ kernel.reshape(-1, kernel.shape[-1]).astype(x.dtype)


def strided_conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Returns the convolution of `[B, H, W, C]` with a kernel `[s, s, C, F]` at stride s, as `[B, H / s, W / s, F]`."""
    (batch, height, width, channels), size = x.shape, len(kernel)
    blocks = x.reshape(batch, height // size, size, width // size, size * channels).swapaxes(2, 3)
    product = blocks.reshape(-1, size * size * channels) @ kernel.reshape(-1, kernel.shape[-1]).astype(x.dtype)
    return product.reshape(batch, height // size, width // size, -1)


def _is_large(x: jax.Array, kernel_size: int) -> bool:
    return math.prod(x.shape[:3]) >= max(MANY_CELLS, MANY_PRODUCTS / kernel_size)


def _convolve_to_one_channel(x: jax.Array, kernel: jax.Array, edges: Edges) -> jax.Array:
    """Reduces the channels first, so that only nine numbers per cell are padded and shifted."""
    height, width = x.shape[1:3]
    taps = pad(strided_conv(x, kernel.reshape(9, -1).T[None, None]), edges)
    shifted = [taps[:, i : i + height, j : j + width, 3 * i + j, None] for i in range(3) for j in range(3)]
    return functools.reduce(jnp.add, shifted)


def _xla_convolve(x: jax.Array, kernel: jax.Array, edges: Edges) -> jax.Array:
    x, padding = (x, "SAME") if edges == "constant" else (pad(x, edges), "VALID")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _xla_input_gradient(cotangent: jax.Array, kernel: jax.Array, edges: Edges) -> jax.Array:
    x = jnp.zeros_like(cotangent, shape=(*cotangent.shape[:3], kernel.shape[2]))
    return jax.linear_transpose(lambda x: _xla_convolve(x, kernel, edges), x)(cotangent)[0]


def _xla_kernel_gradient(x: jax.Array, cotangent: jax.Array, edges: Edges) -> jax.Array:
    kernel = jnp.zeros_like(x, shape=(3, 3, x.shape[-1], cotangent.shape[-1]))
    return jax.linear_transpose(lambda kernel: _xla_convolve(x, kernel, edges), kernel)(cotangent)[0]


def _direct_input_gradient(cotangent: jax.Array, kernel: jax.Array, edges: Edges) -> jax.Array:
    """Uses a forward convolution. XLA's own gradients have other layouts, for which its CPU code is very slow."""
    flipped = stored(kernel[::-1, ::-1].swapaxes(2, 3))
    if edges == "constant":
        return _xla_convolve(cotangent, flipped, edges)
    return unpad(_xla_convolve(stored(pad(cotangent, "constant")), flipped, "constant"), edges)


def _direct_kernel_gradient(x: jax.Array, cotangent: jax.Array, edges: Edges) -> jax.Array:
    """Computes all nine taps in one matrix product, from three shifts of each argument."""
    across = jnp.stack(windows(pad(x, edges), 3, 1, 2), axis=3)
    down = jnp.stack(windows(jnp.pad(cotangent, ((0, 0), (2, 2), (0, 0), (0, 0))), 3, 1, 1)[::-1], axis=3)
    taps = across.reshape(-1, 3 * x.shape[-1]).T @ down.reshape(-1, 3 * cotangent.shape[-1])
    return taps.reshape(3, x.shape[-1], 3, -1).transpose(2, 0, 1, 3)


# The keys say what is computed: a convolution's output, or the gradient of its input or of its kernel.
_OPERANDS = {"output": ("input", "kernel"), "input": ("output", "kernel"), "kernel": ("input", "output")}
_XLA: dict[str, Any] = {"output": _xla_convolve, "input": _xla_input_gradient, "kernel": _xla_kernel_gradient}
_DIRECT = _XLA | {"input": _direct_input_gradient, "kernel": _direct_kernel_gradient}
_WINOGRAD = {"output": winograd.convolve, "input": winograd.input_gradient, "kernel": winograd.kernel_gradient}


class _Operation(NamedTuple):
    result: str  # This is a key of `_OPERANDS`.
    edges: Edges
    precision: str | None  # JAX may apply the rules below after the caller has left `default_matmul_precision`.
    activation: Activation | None = None  # With an activation, any further operands are added to the result.

    def by_xla(self, a: jax.Array, b: jax.Array, *plus: jax.Array) -> jax.Array:
        with jax.default_matmul_precision(self.precision):
            return sum(plus, _XLA[self.result](self.activation(a) if self.activation else a, b, self.edges))


def _apply(operation: _Operation, *arrays: jax.Array) -> jax.Array:
    """Binds the primitive. Its `jaxpr` gives the result's type, and lets `runtime.costs` count the work inside."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    # In `shard_map`, this cast makes JAX sum the gradient of a replicated operand over the devices.
    missing = (tuple(frozenset().union(*varying) - own) for own in varying)
    a, b, *plus = (jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(arrays, missing, strict=True))
    is_large = _is_large(a, 9 * a.shape[-1] * b.shape[-1] if operation.result == "kernel" else b.size)
    jaxpr = _compute.trace(operation, is_large, a, b, *plus).jaxpr
    return _primitive.bind(a, b, *plus, operation=operation, jaxpr=jaxpr)


@functools.partial(jax.jit, static_argnums=(0, 1))  # With `jit`, layers of one shape are traced once.
def _compute(operation: _Operation, is_large: bool, *arrays: jax.Array) -> jax.Array:
    @jax.default_matmul_precision(operation.precision)
    def on_a_cpu(a: jax.Array, b: jax.Array, *plus: jax.Array) -> jax.Array:
        if operation.activation:
            return winograd.convolve(a, b, operation.edges, operation.activation, plus)
        wide = jnp.promote_types(a.dtype, jnp.float32)  # Winograd's transforms would lose too much in bfloat16.
        method: Any = (_WINOGRAD if is_large else _DIRECT)[operation.result]
        return method(a.astype(wide), b.astype(wide), operation.edges).astype(a.dtype)

    compute = functools.partial(jax.lax.platform_dependent, cpu=on_a_cpu, default=operation.by_xla)
    if axes := (images := jax.typeof(arrays[0]).sharding).mesh.explicit_axes:  # XLA may shard the steps as it likes.
        spec = jax.P() if operation.result == "kernel" else jax.P(*images.spec[:3])
        return jax.sharding.auto_axes(compute, axes=axes, out_sharding=images.update(spec=spec))(*arrays)
    return compute(*arrays)


def _jvp(arrays: Sequence[jax.Array], tangents: Sequence[Any], *, operation: _Operation, jaxpr: Any) -> Any:
    (a, b, *_), (da, db, *plus), result = arrays, tangents, _apply(operation, *arrays)
    terms = [term for term in plus if type(term) is not ad.Zero]
    if type(da) is not ad.Zero:
        da = jax.jvp(operation.activation, (a,), (da,))[1] if operation.activation else da
        terms.append(_apply(operation._replace(activation=None), da, b))
    if type(db) is not ad.Zero:
        terms.append(_apply(operation, a, db))  # Reverse mode then keeps `a`, and not its activation too.
    return result, jnp.broadcast_to(functools.reduce(jnp.add, terms), result.shape)


def _transpose(cotangent: Any, a: Any, b: Any, *, operation: _Operation, jaxpr: Any) -> list[jax.Array | None]:
    if type(cotangent) is ad.Zero:
        return [None, None]
    first, second = _OPERANDS[operation.result]
    given = {first: operation.activation(a) if operation.activation else a, second: b, operation.result: cotangent}
    name = first if ad.is_undefined_primal(a) else second
    gradient = _apply(operation._replace(result=name, activation=None), *(given[other] for other in _OPERANDS[name]))
    return [gradient, None] if name == first else [None, gradient]


def _vmap(_: Any, arrays: Sequence[jax.Array], axes: Sequence[int | None], *, operation: _Operation, jaxpr: Any) -> Any:
    if all(axis is None for axis in axes):
        return _apply(operation, *arrays), None
    a, b, *plus = jax.vmap(lambda *stacks: stacks, tuple(axes))(*arrays)
    if operation.result != "kernel" and axes[1] is None:  # The kernel is shared, so the images form one batch.
        images, *terms = (jax.lax.collapse(jnp.broadcast_to(x, a.shape[:2] + x.shape[2:]), 0, 2) for x in (a, *plus))
        result = _apply(operation, images, arrays[1], *terms)
        return result.reshape(a.shape[:2] + result.shape[1:]), 0
    if on_cpu():  # A loop keeps the CPU's fast methods, and a GPU uses a grouped convolution.
        return jax.lax.map(lambda one: _apply(operation, *one), (a, b, *plus)), 0
    return jax.vmap(operation.by_xla, tuple(axes))(*arrays), 0


def _evaluate(*arrays: jax.Array, operation: _Operation, jaxpr: Any) -> jax.Array:
    return core.jaxpr_as_fun(jaxpr)(*arrays)[0]


_primitive = core.Primitive("conv3x3")
_primitive.def_impl(jax.jit(_evaluate, static_argnames=("operation", "jaxpr")))
_primitive.def_abstract_eval(lambda *_, operation, jaxpr: jaxpr.out_avals[0])
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_primitive], ad.primitive_transposes[_primitive] = _jvp, _transpose
batching.fancy_primitive_batchers[_primitive] = _vmap
