"""Sums along the member axis. XLA's own are 10 to 50 times slower on a CPU."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from verification.inputs import promote, reaches

_SUMMED_AT_ONCE = 5


def member_sum(term: Callable[[jax.Array], jax.Array], ensemble: jax.Array) -> jax.Array:
    """The sum of `term(member)`."""
    if not on_cpu():
        return jax.vmap(term)(ensemble).sum(axis=0)
    groups, rest = divmod(len(ensemble), _SUMMED_AT_ONCE)

    def add_group(group: jax.Array, total: jax.Array) -> jax.Array:
        places = (rest + group * _SUMMED_AT_ONCE + place for place in range(_SUMMED_AT_ONCE))
        members = (jax.lax.dynamic_index_in_dim(ensemble, i, 0, False, allow_negative_indices=False) for i in places)
        return total + sum(map(term, members))

    first = sum((term(ensemble[place]) for place in range(rest)), jnp.zeros_like(term(ensemble[0])))
    return jax.lax.fori_loop(0, groups, add_group, first) if groups else first


def on_cpu() -> bool:
    """It chooses between ways that give the same result, so a wrong guess costs only time."""
    return jax.default_backend() == "cpu"


def even_share(size: int, most: int) -> int:
    """The largest divisor of `size` up to `most`. A loop in such steps has no remainder to compile apart."""
    return next(share for share in range(max(min(most, size), 1), 0, -1) if size % share == 0)


def valid_points(ensemble: jax.Array, obs: jax.Array) -> jax.Array:
    """Where neither the observation nor a member is NaN."""
    return ~jnp.isnan(member_sum(lambda member: jnp.abs(promote(member)), ensemble)) & ~jnp.isnan(obs)


def count_members(ensemble: jax.Array, obs: jax.Array, test: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """How many members pass `test` at each point. NaN, which passes no test, makes the count NaN."""
    count = member_sum(lambda member: jnp.where(jnp.isnan(member), jnp.nan, promote(test(member))), ensemble)
    return jnp.where(jnp.isnan(obs), jnp.nan, count)


def count_events(ensemble: jax.Array, obs: jax.Array, threshold: jax.typing.ArrayLike) -> jax.Array:
    return count_members(ensemble, obs, lambda member: reaches(member, threshold))
