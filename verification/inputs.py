"""What every score does with its arguments: promote them, check their shapes and set the gaps aside."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


def as_float(values: ArrayLike) -> jax.Array:
    """`values` in float32 or better, with NaN where a NumPy masked array was masked."""
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan)
    array = jnp.asarray(values)
    return array if array.dtype == jnp.float64 else array.astype(jnp.float32)


def as_ensemble_and_obs(ensemble: ArrayLike, obs: ArrayLike, axis: int = 0) -> tuple[jax.Array, jax.Array]:
    """Floating-point `[M, ...]` and `[...]`. Nothing is broadcast, since that would hide a misplaced member axis."""
    members, truth = as_float(ensemble), as_float(obs)
    if members.ndim == truth.ndim + 1:
        moved = jnp.moveaxis(members, axis, 0)
        if moved.shape[1:] == truth.shape and len(moved) > 0:
            return moved, truth
    raise ValueError(
        f"Expected one or more members along axis {axis}, each with the shape of obs: "
        f"got ensemble {members.shape} for obs {truth.shape}."
    )


def zero_gaps(ensemble: jax.Array, obs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The ensemble and obs with 0 wherever either has a NaN, and the mask of the other points.

    Masking a result is not enough: a NaN that has entered the arithmetic survives in the gradient.
    """
    valid = ~(jnp.isnan(obs) | jnp.isnan(ensemble).any(axis=0))
    return jnp.where(valid, ensemble, 0.0), jnp.where(valid, obs, 0.0), valid


def safe_power(base: jax.Array, exponent: float) -> jax.Array:
    """`base ** exponent` for `base >= 0`, with a slope of 0 at 0, where a root's is infinite."""
    zero = base == 0
    nonzero = jnp.where(zero, 1.0, base)
    return jnp.where(zero, 0.0, jnp.sqrt(nonzero) if exponent == 0.5 else nonzero**exponent)
