"""The variogram score: are differences between neighbouring cells as large as the observed ones?"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from verification.inputs import as_ensemble_and_obs, safe_power, zero_gaps


def variogram_score(
    ensemble: ArrayLike, obs: ArrayLike, *, p: float = 0.5, decay: float = 0.175, max_distance: float = 5.0
) -> jax.Array:
    """Variogram score (Scheuerer and Hamill 2015), with the weights of Cooper et al. 2023. Lower is better.

    Args:
        ensemble: Members, `[M, H, W]`.
        obs: Observations, `[H, W]`, NaN where not observed.
        p: The power to which differences are raised.
        decay: A pair of cells at distance D has weight `exp(-decay * D)`.
        max_distance: In cells. Pairs that are further apart are left out.

    Returns:
        The sum over unordered pairs of valid cells, divided by the number of valid cells; NaN if there are none.
    """
    ensemble, obs = as_ensemble_and_obs(ensemble, obs)
    if obs.ndim != 2:
        raise ValueError(f"Expected one field of shape [H, W]: got obs {obs.shape}. Use jax.vmap for several.")
    if p <= 0 or max_distance < 1:
        raise ValueError(f"Expected p > 0 and max_distance >= 1: got {p} and {max_distance}.")
    return _variogram_score(ensemble, obs, p=p, decay=decay, max_distance=max_distance)


@functools.partial(jax.jit, static_argnames=("p", "decay", "max_distance"))
def _variogram_score(ensemble: jax.Array, obs: jax.Array, *, p: float, decay: float, max_distance: float) -> jax.Array:
    ensemble, obs, valid = zero_gaps(ensemble, obs)
    down, across = (int(min(max_distance, side - 1)) for side in obs.shape)
    offsets = [
        (dy, dx)
        for dy in range(down + 1)
        for dx in range(-across, across + 1)
        if (dy, dx) > (0, 0) and math.hypot(dy, dx) <= max_distance  # Half of the disc: each pair once.
    ]
    padded = [
        jnp.pad(field, [(0, 0)] * (field.ndim - 2) + [(0, down), (across, across)]) for field in (ensemble, obs, valid)
    ]

    def score_at(offset: jax.Array) -> jax.Array:
        other_members, other_obs, other_valid = (
            jax.lax.dynamic_slice(field, (0,) * (field.ndim - 2) + (offset[0], offset[1] + across), like.shape)
            for field, like in zip(padded, (ensemble, obs, valid), strict=True)
        )
        forecast = safe_power(jnp.abs(ensemble - other_members), p).mean(axis=0)
        observed = safe_power(jnp.abs(obs - other_obs), p)
        weight = jnp.exp(-decay * jnp.hypot(*offset.astype(obs.dtype)))
        return weight * jnp.sum((observed - forecast) ** 2, where=valid & other_valid)

    # One offset at a time, so that memory does not grow with their number.
    return jax.lax.map(score_at, jnp.array(offsets, dtype=int).reshape(-1, 2)).sum() / valid.sum()
