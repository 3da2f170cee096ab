"""The types and the matrix arithmetic that the setting `precision` selects."""

import contextlib

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from verification.platforms import on_cpu


def training_precision(setting: str) -> str:
    """Returns the arithmetic that training really uses here. A CPU is fastest in float32, so it ignores the setting."""
    return "float32" if on_cpu() else setting


def compute_dtype(precision: str) -> DTypeLike:
    """Returns the type of a network's activations. It is the same on every device, since it affects the mean rain."""
    return jnp.bfloat16 if precision == "bfloat16" else jnp.float32


def matmul_precision(precision: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context that sets the precision of float32 products traced in it. A CPU uses float32 for TF32."""
    return jax.default_matmul_precision("float32" if precision == "float32" else "tensorfloat32")
