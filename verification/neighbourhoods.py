"""Pooling over windows of a field, and the fractions skill score (FSS)."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from verification.calls import compiled
from verification.inputs import as_weights, members_first, promote, reaches, require_count, require_fields, safe_ratio
from verification.members import count_events, map_in_groups, valid_points
from verification.tally import Pooled, Tally, tally_of

Combine = Callable[[jax.Array, jax.Array], jax.Array]


@compiled
def pool(
    ensemble: ArrayLike, obs: ArrayLike, *, size: int, stride: int | None = None, pooling: str = "mean"
) -> tuple[jax.Array, jax.Array]:
    """Returns the members and the observations, both coarsened over the same square windows.

    Args:
        ensemble: Members, `[M, ..., H, W]`.
        obs: Observations, `[..., H, W]`, NaN where not observed.
        size: The side of a window, in cells.
        stride: The step between windows. The default is `size`, which gives blocks. Windows start at index 0 and
            cover the whole field, so the last ones may be cut short.
        pooling: "mean" or "max", taken over the valid cells of a window. A window with no valid cell is NaN.
    """
    ensemble, obs = members_first(ensemble, obs)
    require_fields(obs)
    stride = size if stride is None else stride
    require_count("size", size)
    require_count("stride", stride)
    if pooling not in ("mean", "max"):
        raise ValueError(f"Expected pooling to be 'mean' or 'max': got {pooling!r}.")
    valid = valid_points(ensemble, obs)

    def windows(field: jax.Array, combine: Combine, neutral: float) -> jax.Array:
        field = jnp.where(valid, promote(field), neutral)
        for axis in (-2, -1):
            field = _pool_along(field, axis, combine, neutral, size, stride)
        return field

    cells = windows(valid, jax.lax.add, 0.0)

    def pooled(field: jax.Array) -> jax.Array:
        if pooling == "mean":
            return safe_ratio(windows(field, jax.lax.add, 0.0), cells)
        return jnp.where(cells > 0, windows(field, jax.lax.max, -jnp.inf), jnp.nan)

    return map_in_groups(pooled, ensemble), pooled(obs)


@Pooled
def fss(
    forecast: ArrayLike, obs: ArrayLike, *, threshold: ArrayLike, window: int, weights: ArrayLike | None = None
) -> Tally:
    """Returns the fractions skill score (FSS; Roberts and Lean 2008), from 0 to 1. Higher is better.

    Args:
        forecast: One field, `[H, W]`, or several dates to pool, `[..., H, W]`.
        obs: Observations of the same shape, NaN where not observed.
        threshold: An event is `value >= threshold`. Invalid cells and those beyond the edge are non-events.
        window: The full width of the square, in cells. An even window extends one cell further towards index 0.
        weights: The weight of the window that is centred on each cell.

    Returns:
        A scalar; NaN if neither field has an event.
    """
    forecast, obs = jnp.asarray(forecast), jnp.asarray(obs)
    if forecast.shape != obs.shape:
        raise ValueError(
            f"Expected a forecast with the shape of obs: got {forecast.shape} for obs {obs.shape}. "
            "For an ensemble, use ensemble_fss."
        )
    return ensemble_fss.tally(forecast[None], obs, threshold=threshold, window=window, weights=weights)


@Pooled
def ensemble_fss(
    ensemble: ArrayLike,
    obs: ArrayLike,
    *,
    threshold: ArrayLike,
    window: int,
    method: str = "probability",
    weights: ArrayLike | None = None,
) -> Tally:
    """Returns the fractions skill score (FSS) of an ensemble, from 0 to 1, or NaN with no event. Higher is better.

    Args:
        ensemble: Members, `[M, ..., H, W]`.
        obs: Observations, `[..., H, W]`, NaN where not observed.
        threshold: An event is `value >= threshold`. Invalid cells and those beyond the edge are non-events.
        window: The full width of the square, in cells.
        method: "probability" takes each fraction over the window and the members together, which rewards a good
            spread. "members" scores each member alone and pools the sums, which gives the skill of a typical member.
        weights: The weight of the window that is centred on each cell.
    """
    ensemble, obs = members_first(ensemble, obs)
    require_fields(obs)
    require_count("window", window)
    if method not in ("probability", "members"):
        raise ValueError(f"Expected method to be 'probability' or 'members': got {method!r}.")
    count = count_events(ensemble, obs, threshold)
    valid = ~jnp.isnan(count)
    weights = as_weights(weights, valid)

    def in_window(events: jax.Array) -> jax.Array:
        return _box_sums(_box_sums(jnp.where(valid, promote(events), 0), -2, window), -1, window)

    observed = in_window(reaches(obs, threshold))

    def sums(forecast: jax.Array) -> jax.Array:
        return jnp.stack([jnp.sum(weights * 2 * forecast * observed), jnp.sum(weights * (forecast**2 + observed**2))])

    if method == "probability":
        return tally_of(safe_ratio, valid, *sums(in_window(count) / len(ensemble)))
    return tally_of(
        safe_ratio, valid, *map_in_groups(lambda m: sums(in_window(reaches(m, threshold))), ensemble).mean(axis=0)
    )


def _pool_along(field: jax.Array, axis: int, combine: Combine, neutral: float, size: int, stride: int) -> jax.Array:
    length = field.shape[axis]
    size = min(size, length)
    last = min(-((size - length) // stride), (length - 1) // stride) * stride
    return _slide(field, axis, size, (0, max(last + size - length, 0)), stride=stride, combine=combine, neutral=neutral)


def _box_sums(values: jax.Array, axis: int, window: int) -> jax.Array:
    """Sums from `i - window // 2` to `i + (window - 1) // 2`. Two stages make the cost grow as `sqrt(window)`."""
    length = values.shape[axis]
    padding = min(window // 2, length - 1), min((window - 1) // 2, length - 1)
    short = math.isqrt(sum(padding) + 1)
    count, rest = divmod(sum(padding) + 1, short)
    sums = _slide(_slide(values, axis, short, padding), axis, count, (0, -rest), spacing=short)
    return sums + _slide(values, axis, rest, (padding[0] - count * short, padding[1])) if rest else sums


def _slide(
    field: jax.Array,
    axis: int,
    size: int,
    padding: tuple[int, int],
    *,
    stride: int = 1,
    spacing: int = 1,
    combine: Combine = jax.lax.add,
    neutral: float = 0.0,
) -> jax.Array:
    def only_there(value: Any, elsewhere: Any = 1) -> list[Any]:
        return [value if other == axis % field.ndim else elsewhere for other in range(field.ndim)]

    shape = only_there(size), only_there(stride), only_there(padding, (0, 0))
    return jax.lax.reduce_window(field, neutral, combine, *shape, window_dilation=only_there(spacing))
