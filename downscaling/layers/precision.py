"""What the setting `precision` means. It applies to accelerators: a CPU always computes in float32."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_planned = contextvars.ContextVar("platform", default="")


def target_platform() -> str:
    """That networks are being traced for."""
    return _planned.get() or jax.default_backend()


@contextlib.contextmanager
def planning_for(platform: str) -> Iterator[None]:
    """Lets a machine with no GPU see what one would run."""
    token = _planned.set(platform)
    try:
        yield
    finally:
        _planned.reset(token)


def compute_dtype(precision: str) -> DTypeLike:
    """The type of a network's activations."""
    return jnp.bfloat16 if precision == "bfloat16" and target_platform() != "cpu" else jnp.float32


def matmul_precision(precision: str) -> contextlib.AbstractContextManager[None]:
    """While tracing, sets how products of float32 arrays are computed."""
    return jax.default_matmul_precision("float32" if precision == "float32" else "tensorfloat32")
