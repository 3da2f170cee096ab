"""What the setting `precision` means. It applies to accelerators: a CPU always computes in float32."""

import contextlib

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def compute_dtype(precision: str) -> DTypeLike:
    """The type of a network's activations."""
    return jnp.bfloat16 if precision == "bfloat16" and jax.default_backend() != "cpu" else jnp.float32


def matmul_precision(precision: str) -> contextlib.AbstractContextManager[None]:
    """While tracing, sets how products of float32 arrays are computed."""
    return jax.default_matmul_precision("float32" if precision == "float32" else "tensorfloat32")
