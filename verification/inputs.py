"""Checks of the arguments that scores share, and arithmetic that is safe at gaps and zeros."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def promote(values: ArrayLike) -> jax.Array:
    """Returns the values as float32, or in their own floating-point type if that is more precise."""
    array = jnp.asarray(values)
    return array.astype(
        jnp.promote_types(array.dtype, jnp.float32) if jnp.issubdtype(array.dtype, jnp.floating) else float
    )


def members_first(ensemble: ArrayLike, obs: ArrayLike, axis: int = 0) -> tuple[jax.Array, jax.Array]:
    """Returns `[M, ...]` members and `[...]` observations. Broadcasting is refused: it hides a wrong member axis."""
    members, truth = jnp.asarray(ensemble), jnp.asarray(obs)
    if members.ndim == truth.ndim + 1 and -members.ndim <= axis < members.ndim:
        moved = jnp.moveaxis(members, axis, 0)
        if moved.shape[1:] == truth.shape and len(moved) > 0:
            return moved, truth
    raise ValueError(
        f"Expected one or more members along axis {axis}, each with the shape of obs: "
        f"got ensemble {members.shape} for obs {truth.shape}."
    )


def as_weights(weights: ArrayLike | None, valid: jax.Array) -> jax.Array:
    """Returns the weight of each point, which is 0 where the point is not valid or its weight is NaN."""
    if weights is None:
        return promote(valid)
    weights = promote(weights)
    # One weight for each latitude would fit the longitudes of a square grid too, so it must have both axes.
    fits = min(valid.ndim, 2) <= weights.ndim <= valid.ndim and all(
        size in (1, wanted) for size, wanted in zip(weights.shape[::-1], valid.shape[::-1], strict=False)
    )
    if not fits:
        raise ValueError(
            f"Expected weights with the last axes of obs, such as [H, W] or [H, 1]: "
            f"got weights {weights.shape} for obs {valid.shape}."
        )
    return jnp.where(valid & ~jnp.isnan(weights), weights, 0.0)


def require_fields(fields: jax.Array) -> None:
    if fields.ndim < 2 or 0 in fields.shape[-2:]:
        raise ValueError(f"Expected fields of shape [..., H, W]: got {fields.shape}.")


def require_two_members(ensemble: jax.Array, what: str) -> None:
    if len(ensemble) < 2:
        raise ValueError(f"{what} needs at least two members; got one.")


def require_count(name: str, value: int) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"Expected {name} to be a whole number, 1 or more: got {value!r}.")


def as_threshold(threshold: ArrayLike) -> jax.Array:
    if jnp.ndim(threshold):
        raise ValueError(f"Expected one threshold: got shape {jnp.shape(threshold)}. Use jax.vmap for several.")
    return promote(threshold)


def reaches(values: jax.Array, threshold: ArrayLike) -> jax.Array:
    """Returns `values >= threshold` in the type of `values`, so that rounding moves no value off the threshold."""
    exact = as_threshold(threshold)
    return (values >= exact.astype(values.dtype)) & ((values > 0) | (exact <= 0))  # A tiny threshold may round to 0.


def safe_ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """Returns the ratio. Where the denominator is 0, it is NaN and its gradient is 0."""
    return jnp.where(denominator == 0, jnp.nan, numerator / jnp.where(denominator == 0, 1, denominator))


def safe_power(base: jax.Array, exponent: float) -> jax.Array:
    """Returns `base ** exponent` for `base >= 0`. Its gradient at 0 is 0, where that of a root would be infinite."""
    zero = base == 0
    nonzero = jnp.where(zero, 1.0, base)
    return jnp.where(zero, 0.0, jnp.sqrt(nonzero) if exponent == 0.5 else nonzero**exponent)
