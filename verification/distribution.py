"""Quantiles, for quantile-quantile plots. They use histograms of the values' bits, since XLA sorts slowly on a CPU."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from verification.calls import compiled
from verification.inputs import promote
from verification.sorting import from_key, to_key
from verification.tally import Pooled, Tally, tally_of

# These are the levels of Addison et al.: 10% to 90%, 91% to 99%, and 99.1% to 99.9%.
CENTILES = tuple(round(1 - (10 - step) / 10**digits, 3) for digits in (1, 2, 3) for step in range(1, 10))
_DIGIT_BITS = 11


@compiled
def quantiles(values: ArrayLike, *, levels: Sequence[float] = CENTILES) -> jax.Array:
    """Returns a quantile for each of `levels`, from 0 to 1, over all axes of `values`.

    NaN is left out, and the results are interpolated as in `np.nanquantile`. They have no gradient.
    """
    values = promote(values).ravel()
    places = jnp.array(_checked(levels)) * (jnp.sum(~jnp.isnan(values)) - 1)
    below, above = jnp.split(_select(values, jnp.concatenate([jnp.floor(places), jnp.ceil(places)]).astype(int)), 2)
    between = jnp.where(below == above, below, below + (places % 1) * (above - below))
    return jnp.where(jnp.isnan(values).all(), jnp.nan, between)


@Pooled
def rounded_quantiles(values: ArrayLike, *, levels: Sequence[float] = CENTILES) -> Tally:
    """Returns approximate `quantiles` at `levels`, in a form that has a `tally` and so adds up over dates.

    NaN is left out. The values are rounded to bfloat16, which changes them by up to 0.4%, and are not interpolated.
    """
    values = jnp.asarray(values).ravel()
    counts = _count(jnp.where(jnp.isnan(values), 2**16, to_key(values.astype(jnp.bfloat16)).astype(int)), 2**16)
    return tally_of(_QuantilesOfCounts(_checked(levels)), ~jnp.isnan(values), counts)


@dataclasses.dataclass(frozen=True)
class _QuantilesOfCounts:
    levels: tuple[float, ...]

    def __call__(self, counts: jax.Array) -> jax.Array:
        cumulative = jnp.cumsum(counts, axis=-1)
        total = cumulative[..., -1:]
        wanted = jnp.maximum(jnp.array(self.levels) * total, 0.5)
        keys = jnp.vectorize(jnp.searchsorted, signature="(n),(m)->(m)")(cumulative, wanted)
        return jnp.where(total > 0, promote(from_key(keys.astype(jnp.uint16), jnp.bfloat16)), jnp.nan)


def _checked(levels: Sequence[float]) -> tuple[float, ...]:
    if np.ndim(levels) != 1 or not len(levels) or not all(0 <= level <= 1 for level in levels):
        raise ValueError(f"Expected a list of levels from 0 to 1: got {levels}.")
    return tuple(map(float, levels))


def _select(values: jax.Array, ranks: jax.Array) -> jax.Array:
    """Returns the values of these ranks by radix selection: each pass counts the keys that share a wanted prefix."""
    keys, sought = to_key(values), len(ranks)
    ranks = jnp.minimum(ranks, jnp.sum(~jnp.isnan(values)) - 1)  # A rounded rank may be one past the end.
    found = jnp.zeros(sought, keys.dtype)
    # A group is a prefix, numbered by one of the ranks that share it. The group `sought` holds all other values.
    groups, own_groups = jnp.where(jnp.isnan(values), sought, 0), jnp.zeros(sought, int)
    for top in range(8 * keys.dtype.itemsize, 0, -_DIGIT_BITS):
        shift = max(top - _DIGIT_BITS, 0)
        base = 2 ** (top - shift)
        cells = groups * base + ((keys >> shift) & (base - 1)).astype(int)
        counts = _count(cells, sought * base).reshape(sought, base)[own_groups]
        is_passed = jnp.cumsum(counts, axis=1) <= ranks[:, None]
        digits, ranks = is_passed.sum(axis=1), ranks - jnp.sum(counts, axis=1, where=is_passed)
        found |= digits.astype(keys.dtype) << shift
        own_cells = own_groups * base + digits
        regroup = jnp.full((sought + 1) * base, sought).at[own_cells].min(jnp.arange(sought))
        groups, own_groups = regroup[cells], regroup[own_cells]
    return from_key(found, values.dtype)


def _count(cells: jax.Array, size: int) -> jax.Array:
    """Returns how often each number below `size` occurs."""
    return jnp.zeros(size, int).at[cells].add(1, mode="drop", wrap_negative_indices=False)
