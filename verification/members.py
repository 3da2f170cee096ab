"""Sums and loops along the member axis. XLA's own sums are 10 to 50 times slower on a CPU."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from verification.inputs import promote, reaches
from verification.platforms import on_cpu

_SUMMED_AT_ONCE = 5
_ACCELERATOR_VALUES = 2**26  # More at once would take memory, and save no time.


def member_sum(term: Callable[[jax.Array], jax.Array], ensemble: jax.Array) -> jax.Array:
    """Returns the sum of `term(member)` over the members."""
    if not on_cpu():
        return jax.vmap(term)(ensemble).sum(axis=0)
    groups, rest = divmod(len(ensemble), _SUMMED_AT_ONCE)

    def add_group(group: jax.Array, total: jax.Array) -> jax.Array:
        places = (rest + group * _SUMMED_AT_ONCE + place for place in range(_SUMMED_AT_ONCE))
        members = (jax.lax.dynamic_index_in_dim(ensemble, i, 0, False, allow_negative_indices=False) for i in places)
        return total + sum(map(term, members))

    first = sum((term(ensemble[place]) for place in range(rest)), jnp.zeros_like(term(ensemble[0])))
    return jax.lax.fori_loop(0, groups, add_group, first) if groups else first


def map_in_groups(
    function: Callable[[jax.Array], jax.Array], stack: jax.Array, *, row_size: int = 0, cpu_values: int = 0
) -> jax.Array:
    """Returns `function` of each row of `stack`. An accelerator takes many rows at once, since each launch costs time.

    Args:
        row_size: The number of values that a call works on, if that is not the size of its row.
        cpu_values: The most values that a CPU takes at once. By default it takes one row.
    """
    most = cpu_values if on_cpu() else _ACCELERATOR_VALUES
    at_once = even_share(len(stack), most // max(row_size or math.prod(stack.shape[1:]), 1))
    return jax.lax.map(function, stack, batch_size=at_once if at_once > 1 else None)


def even_share(size: int, most: int) -> int:
    """Returns the largest divisor of `size` up to `most`. A loop in such steps has no remainder to compile."""
    return next(share for share in range(max(min(most, size), 1), 0, -1) if size % share == 0)


def valid_points(ensemble: jax.Array, obs: jax.Array) -> jax.Array:
    """Returns a mask of the points where neither the observation nor any member is NaN."""
    return ~jnp.isnan(member_sum(lambda member: jnp.abs(promote(member)), ensemble)) & ~jnp.isnan(obs)


def count_members(ensemble: jax.Array, obs: jax.Array, test: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Returns how many members pass `test` at each point, or NaN where the observation or a member is NaN."""
    count = member_sum(lambda member: jnp.where(jnp.isnan(member), jnp.nan, promote(test(member))), ensemble)
    return jnp.where(jnp.isnan(obs), jnp.nan, count)


def count_events(ensemble: jax.Array, obs: jax.Array, threshold: jax.typing.ArrayLike) -> jax.Array:
    return count_members(ensemble, obs, lambda member: reaches(member, threshold))
