"""Measures the device's own speed, and checks its convolutions against their definition in float64."""

import functools
import itertools
import platform
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.acceptance.stages import Bench, Measure, Outcome, compiled, relative_error, together
from benchmarks.timing import matmul_gflops
from downscaling.layers import conv3x3
from downscaling.layers.filters import Edges
from downscaling.layers.precision import compute_dtype, matmul_precision

# Each tolerance is several times the rounding error. A wrong tap or edge gives an error of 0.1 or more.
TOLERANCES = {"float32": 1e-4, "tf32": 2e-3, "bfloat16": 1.5e-2}
EDGES: tuple[Edges, ...] = "reflect", "constant"
TAPS = list(np.ndindex(3, 3))


def device(bench: Bench) -> Measure:
    side = bench.sizes.matrix_side
    matrix = np.random.default_rng(0).standard_normal((side, side), np.float32)
    product, copy = compiled(lambda a: a[:64] @ a, matrix), compiled(jnp.negative, np.tile(matrix, (4, 1)))

    def measure() -> Outcome:
        bench.matrix_tflops = matmul_gflops(side) / 1e3
        figures: dict[str, Any] = {"device": jax.local_devices()[0].device_kind, "python": platform.python_version()}
        figures |= {name: metadata.version(name) for name in ("jax", "flax", "optax", "numpy")}
        figures["matrix_tflops"] = bench.matrix_tflops
        figures["copy_gb_per_second"] = 8 * matrix.nbytes / 1e9 / bench.seconds(copy, calls=4)
        error = relative_error(product(), matrix[:64].astype(float) @ matrix)
        return Outcome(figures | {"product_error": error}, {"a matrix product is right": error < TOLERANCES["tf32"]})

    return measure


def convolutions(bench: Bench) -> Measure:
    rng, channels = np.random.default_rng(0), bench.sizes.published.sections["model"].features
    x, outer = rng.standard_normal((2, 2, 20, 23, channels), np.float32)
    kernel = rng.standard_normal((3, 3, channels, channels), np.float32)
    works = (functools.partial(compiled, functools.partial(_ours, name), x, kernel, outer) for name in TOLERANCES)
    programs = dict(zip(TOLERANCES, together(*works), strict=True))

    def measure() -> Outcome:
        expected = [array for edges in EDGES for array in _defined(x, kernel, outer, edges)]
        errors = {name: max(map(relative_error, program(), expected)) for name, program in programs.items()}
        claim = "a convolution and its first and second derivatives are right in {}"
        checks = {claim.format(name): error < TOLERANCES[name] for name, error in errors.items()}
        return Outcome({f"{name}_error": error for name, error in errors.items()}, checks)

    return measure


def _ours(precision: str, x: jax.Array, kernel: jax.Array, outer: jax.Array) -> list[jax.Array]:
    """Returns, for each kind of edge, the convolution and its derivatives.

    Those are the gradients of its product with `outer`, and a second derivative such as a gradient penalty needs.
    """

    def of_edges(edges: Edges) -> list[jax.Array]:
        def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
            return conv3x3(x.astype(compute_dtype(precision)), kernel, edges).astype(jnp.float32)

        gradients = jax.grad(lambda *both: jnp.sum(convolve(*both) * outer), (0, 1))
        second = jax.grad(lambda kernel: jnp.sum(gradients(x, kernel)[0] ** 2) / 2)(kernel)
        return [convolve(x, kernel), *gradients(x, kernel), second]

    with matmul_precision(precision):
        return list(itertools.chain.from_iterable(map(of_edges, EDGES)))


def _defined(x: np.ndarray, kernel: np.ndarray, outer: np.ndarray, edges: Edges) -> list[np.ndarray]:
    """Returns the arrays of `_ours` for one kind of edge, in float64.

    Each tap's shift and padding is one matrix along y and another along x.
    """
    rows, columns = (
        [np.pad(np.eye(n), ((1, 1), (0, 0)), edges)[tap : tap + n] for tap in range(3)] for n in x.shape[1:3]
    )

    def shifted(field: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
        return np.einsum("ph,qw,bhwc->bpqc", down, across, field, optimize=True)

    def kernel_gradient(field: np.ndarray) -> np.ndarray:
        taps = [np.tensordot(shifted(field, rows[i], columns[j]), outer, ((0, 1, 2), (0, 1, 2))) for i, j in TAPS]
        return np.reshape(taps, kernel.shape)

    value = np.sum([shifted(x, rows[i], columns[j]) @ kernel[i, j] for i, j in TAPS], axis=0)
    slope = np.sum([shifted(outer, rows[i].T, columns[j].T) @ kernel[i, j].T for i, j in TAPS], axis=0)
    return [value, slope, kernel_gradient(x), kernel_gradient(slope)]
