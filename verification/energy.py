"""The energy score, which extends the continuous ranked probability score (CRPS) to a whole field."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from verification.calls import compiled
from verification.inputs import as_weights, members_first, promote, require_two_members, safe_power
from verification.members import member_sum, valid_points

_POINTS_AT_ONCE = 2**13  # Working in blocks avoids a copy of the ensemble.


@compiled
def energy_score(
    ensemble: ArrayLike, obs: ArrayLike, *, fair: bool = False, weights: ArrayLike | None = None
) -> jax.Array:
    """Returns the energy score (Gneiting and Raftery 2007), a scalar, or NaN with no valid point. Lower is better.

    All valid points form one vector, whose norm is not divided by its length. So score each date and take the `mean`.

    Args:
        ensemble: Members, `[M, ...]`.
        obs: Observations, `[...]`, NaN where not observed.
        fair: Whether to remove the bias that is due to the finite number of members.
        weights: Factors for the squares in the norm, with the last axes of `obs`.
    """
    ensemble, obs = members_first(ensemble, obs)
    if fair:
        require_two_members(ensemble, "The fair energy score")
    size, weights = len(ensemble), as_weights(weights, valid_points(ensemble, obs))
    scale = safe_power(jnp.maximum(weights, 0), 0.5)
    products = _inner_products(ensemble.reshape(size, -1), obs.ravel(), scale.ravel())
    squares = jnp.diagonal(products)
    distances = safe_power(jnp.maximum(squares[:, None] + squares - 2 * products, 0), 0.5)
    score = distances[0, 1:].mean() - distances[1:, 1:].sum() / (2 * size * (size - fair))
    return jnp.where(scale.any(), score, jnp.nan)


def _inner_products(ensemble: jax.Array, obs: jax.Array, scale: jax.Array) -> jax.Array:
    """Returns the inner products among the observation and the members, centred on the mean to avoid cancellation."""
    centre = jax.lax.stop_gradient(member_sum(promote, ensemble) / len(ensemble))

    def of_block(members: jax.Array, truth: jax.Array, centre: jax.Array, scale: jax.Array) -> jax.Array:
        vectors = scale * jnp.where(scale > 0, jnp.concatenate([promote(truth)[None], promote(members)]) - centre, 0)
        return jnp.inner(vectors, vectors, precision="highest")

    arrays, (blocks, rest) = (ensemble, obs, centre, scale), divmod(len(obs), _POINTS_AT_ONCE)

    def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
        start = rest + block * _POINTS_AT_ONCE
        return total + of_block(*(jax.lax.dynamic_slice_in_dim(a, start, _POINTS_AT_ONCE, a.ndim - 1) for a in arrays))

    first = of_block(*(array[..., :rest] for array in arrays))
    return jax.lax.fori_loop(0, blocks, add_block, first) if blocks else first
