"""The variogram score, which compares differences between nearby cells with the observed differences."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from verification.calls import compiled
from verification.inputs import members_first, promote, require_fields, safe_power
from verification.members import even_share, member_sum, valid_points
from verification.moments import mean
from verification.platforms import on_cpu
from verification.tally import Pooled, Tally

Offset = jax.Array | tuple[int, int]
_OFFSETS_AT_ONCE = 8


@Pooled
def variogram_score(
    ensemble: ArrayLike,
    obs: ArrayLike,
    *,
    p: float = 0.5,
    decay: float = 0.175,
    max_distance: float = 5.0,
    weights: ArrayLike | None = None,
) -> Tally:
    """Returns the variogram score (Scheuerer and Hamill 2015), weighted as in Cooper et al. 2023. Lower is better.

    Args:
        ensemble: Members, `[M, H, W]`; or with dates to pool, `[M, ..., H, W]`.
        obs: Observations, `[..., H, W]`, NaN where not observed.
        p: The power to which differences are raised.
        decay: A pair of cells at distance D has weight `exp(-decay * D)`.
        max_distance: Pairs that are more than this many cells apart are left out.
        weights: The weight of each cell. The score is the weighted mean of `variogram_map`.

    Returns:
        The sum over unordered pairs of valid cells, divided by the number of valid cells; NaN if there are none.
    """
    return mean.tally(variogram_map(ensemble, obs, p=p, decay=decay, max_distance=max_distance), weights=weights)


@compiled
def variogram_map(
    ensemble: ArrayLike, obs: ArrayLike, *, p: float = 0.5, decay: float = 0.175, max_distance: float = 5.0
) -> jax.Array:
    """Returns each cell's part of the `variogram_score`, which takes the same arguments and is the mean of this map.

    Each cell gets half of the term of each pair that it is in. The map has the shape of `obs`, and NaN where invalid.
    """
    ensemble, obs = members_first(ensemble, obs)
    require_fields(obs)
    if not (p > 0 and max_distance >= 1):
        raise ValueError(f"Expected p > 0 and max_distance >= 1: got {p} and {max_distance}.")
    valid = valid_points(ensemble, obs)
    down, across = (int(min(max_distance, side - 1)) for side in obs.shape[-2:])
    offsets = [
        (dy, dx)
        for dy in range(down + 1)
        for dx in range(-across, across + 1)
        if (dy, dx) > (0, 0) and math.hypot(dy, dx) <= max_distance  # Half of the disc has each pair once.
    ]

    def framed(field: jax.Array) -> jax.Array:
        return jnp.pad(field, [(0, 0)] * (field.ndim - 2) + [(down, down), (across, across)])

    def corner(offset: Offset) -> tuple[ArrayLike, ...]:
        return (0,) * (obs.ndim - 2) + (offset[0] + down, offset[1] + across)

    def shifted(frame: jax.Array, offset: Offset) -> jax.Array:
        return jax.lax.dynamic_slice(frame, corner(offset), obs.shape, allow_negative_indices=False)

    members, truth = (framed(jnp.where(valid, promote(field), 0)) for field in (ensemble, obs))
    inside = framed(valid)

    def halves_at(offset: jax.Array) -> jax.Array:
        def difference(frame: jax.Array) -> jax.Array:
            return safe_power(jnp.abs(shifted(frame, offset) - shifted(frame, (0, 0))), p)

        error = member_sum(difference, members) / len(members) - difference(truth)
        weight = jnp.exp(-decay * jnp.linalg.norm(offset.astype(error.dtype)))
        return jnp.where(valid & shifted(inside, offset), weight / 2 * error**2, 0)

    @jax.checkpoint  # Without this, a gradient would keep the differences of every member at every offset.
    def add_group(total: jax.Array, group: jax.Array) -> tuple[jax.Array, None]:
        halves = jax.vmap(halves_at)(group) if len(group) > 1 else [halves_at(group[0])]
        for half, offset in zip(halves, group, strict=True):
            for end in ((0, 0), offset):
                total = jax.lax.dynamic_update_slice(total, shifted(total, end) + half, corner(end))
        return total, None

    # Under `vmap` the shifts become a gather, which would make a CPU five times slower.
    at_once = even_share(len(offsets), 1 if on_cpu() else _OFFSETS_AT_ONCE)
    nothing = jnp.zeros_like(members[0] - truth)
    total, _ = jax.lax.scan(add_group, nothing, np.array(offsets, int).reshape(-1, at_once, 2))
    return jnp.where(valid, shifted(total, (0, 0)), jnp.nan)
