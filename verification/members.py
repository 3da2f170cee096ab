"""Sums and sorts along the member axis. XLA's own are 10 to 100 times slower on a CPU."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from verification.inputs import promote, reaches

MOST_UNROLLED = 64  # Up to this many members, work is one fused loop over points. More would compile too slowly.


def member_sum(term: Callable[[jax.Array], jax.Array], ensemble: jax.Array) -> jax.Array:
    """The sum of `term(member)`."""
    if not on_cpu():
        return jax.vmap(term)(ensemble).sum(axis=0)
    nothing = jnp.zeros_like(term(ensemble[0]))
    return jax.lax.scan(lambda total, member: (total + term(member), None), nothing, ensemble)[0]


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


def sort_few(members: list[jax.Array]) -> list[jax.Array]:
    """Sorts at each point, in registers."""
    members = list(members)
    for low, high in zip(*map(np.concatenate, zip(*_sorting_network(len(members)), strict=True)), strict=True):
        a, b = members[low], members[high]
        in_order = jax.lax.lt(a, b)  # Twice as fast as `min` and `max`, which must look for NaN.
        members[low], members[high] = jax.lax.select(in_order, a, b), jax.lax.select(in_order, b, a)
    return members


def sort_many(values: jax.Array) -> jax.Array:
    """Sorts the columns of `[M, points]`, which should fit in the cache. Those with a NaN come out in any state."""
    rows = np.arange(len(values), dtype=np.int32)
    partners = []
    for low, high in _sorting_network(len(values)):
        partners.append(rows.copy())
        partners[-1][low], partners[-1][high] = high, low

    def exchange(values: jax.Array, partner: jax.Array) -> tuple[jax.Array, None]:
        others = values.at[partner].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.where((others < values) == (partner > rows)[:, None], others, values), None

    return jax.lax.scan(exchange, values, jnp.asarray(np.stack(partners)))[0]


def _sorting_network(size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The layers of Batcher's odd-even merge sort, each as the lower and the upper places of its pairs."""
    for merge in range(max(size - 1, 1).bit_length()):
        run = 2**merge
        for gap in (run >> step for step in range(merge + 1)):
            low = np.arange(gap % run, size - gap)
            low = low[((low - gap % run) // gap % 2 == 0) & (low // (2 * run) == (low + gap) // (2 * run))]
            yield low, low + gap
