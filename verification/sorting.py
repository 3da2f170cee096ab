"""Sorting networks, which sort the members at many points at once. XLA's own sort is 100 times slower on a CPU."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

_LAYERS_AT_ONCE = 3  # Each pass over memory then reads 8 rows for each that it writes.


def sort_few(members: list[jax.Array]) -> list[jax.Array]:
    """Sorts a short list of members at each point, in registers."""
    members = list(members)
    for low, high in zip(*map(np.concatenate, zip(*_sorting_network(len(members)), strict=True)), strict=True):
        a, b = members[low], members[high]
        in_order = jax.lax.lt(a, b)  # This is twice as fast as `min` and `max`, which must look for NaN.
        members[low], members[high] = jax.lax.select(in_order, a, b), jax.lax.select(in_order, b, a)
    return members


def sort_many(values: jax.Array) -> jax.Array:
    """Sorts the columns of `[M, points]`, which should fit in the cache, by a loop that is quick to compile."""
    keys = to_key(values)
    sources, is_upper = _passes(len(values))
    flips = np.where(is_upper, ~keys.dtype.type(0), 0)[..., None]  # Flipping the bits turns a `min` into a `max`.

    def one_pass(keys: jax.Array, plan: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        sources, flips = plan
        rows = [keys.at[source].get(mode="promise_in_bounds", wrap_negative_indices=False) for source in sources]
        while half := len(rows) // 2:
            pairs = zip(rows[:half], rows[half:], flips[half - 1 : 2 * half - 1], strict=True)
            rows = [jnp.minimum(own ^ flip, other ^ flip) ^ flip for own, other, flip in pairs]
        return rows[0], None

    return from_key(jax.lax.scan(one_pass, keys, (jnp.asarray(sources), jnp.asarray(flips)))[0], values.dtype)


def to_key(values: jax.Array) -> jax.Array:
    """Returns unsigned integers that sort in the same order as the values."""
    bits = values.view(f"uint{8 * values.dtype.itemsize}")
    sign = bits.dtype.type(1 << (8 * bits.dtype.itemsize - 1))
    return jnp.where(bits >= sign, ~bits, bits | sign)


def from_key(keys: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    sign = keys.dtype.type(1 << (8 * keys.dtype.itemsize - 1))
    return jnp.where(keys >= sign, keys ^ sign, ~keys).view(dtype)


def _passes(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each pass and row, the rows that it is made from and which comparisons keep the larger value."""
    places = np.arange(size, dtype=np.int32)
    partners = []
    for low, high in _sorting_network(size):
        partners.append(places.copy())
        partners[-1][low], partners[-1][high] = high, low
    partners += [places] * (-len(partners) % _LAYERS_AT_ONCE)
    sources, is_upper = [], []
    for layers in np.reshape(partners, (-1, _LAYERS_AT_ONCE, size)):
        rows, uppers = places[None], []
        for partner in layers[::-1]:
            uppers.append(partner[rows] < rows)
            rows = np.concatenate([rows, partner[rows]])
        sources.append(rows)
        is_upper.append(np.concatenate(uppers))
    return np.array(sources), np.array(is_upper)


def _sorting_network(size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the layers of Batcher's odd-even merge sort, each as the lower and the upper indices of its pairs."""
    for merge in range(max(size - 1, 1).bit_length()):
        run = 2**merge
        for gap in (run >> step for step in range(merge + 1)):
            low = np.arange(gap % run, size - gap)
            low = low[((low - gap % run) // gap % 2 == 0) & (low // (2 * run) == (low + gap) // (2 * run))]
            yield low, low + gap
