"""Sums, counts and quantiles of members that come one at a time, on the device that drew them."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

BINS, LIGHT = 256, 0.1  # A cell's histogram is even in `log(LIGHT + depth)`, in mm. Its first bin is for no rain.


class Counts(NamedTuple):
    total: jax.Array  # [cell], in mm
    lost: jax.Array  # What rounding has left out of the total, as in Kahan's summation.
    reached: jax.Array  # [threshold, cell]: the members at or above it.
    histograms: jax.Array | None  # [bin, cell]


@dataclasses.dataclass(frozen=True)
class Counter:
    """Pure functions of `Counts`. Equal counters share their compiled code."""

    cells: int
    count_type: np.dtype  # It must hold the number of members.
    hours: float  # From mm/h to mm.
    cap: float  # In mm/h.
    thresholds: tuple[float, ...]  # In mm.
    levels: tuple[float, ...]  # Of the quantiles.

    @property
    def _bin_width(self) -> float:
        return float(np.log1p(self.cap * self.hours / LIGHT)) / (BINS - 1)

    @functools.partial(jax.jit, static_argnums=0)
    def start(self) -> Counts:
        """Returns the counts of no members."""
        histograms = jnp.zeros((BINS, self.cells), self.count_type) if self.levels else None
        total, lost = jnp.zeros((2, self.cells), jnp.float32)
        return Counts(total, lost, jnp.zeros((len(self.thresholds), self.cells), jnp.int32), histograms)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def add(self, counts: Counts, member: jax.Array) -> Counts:
        """Counts a field in mm/h. The arrays of `counts` are reused for the result."""
        depths, histograms = member.ravel() * self.hours, counts.histograms
        term = depths + counts.lost
        total = counts.total + term
        if histograms is not None:
            bins = jnp.minimum(jnp.ceil(jnp.log1p(depths / LIGHT) / self._bin_width), BINS - 1).astype(jnp.int32)
            histograms = histograms.at[bins, jnp.arange(self.cells)].add(1, unique_indices=True)
        reached = counts.reached + (depths >= np.array(self.thresholds, np.float32)[:, None])
        return Counts(total, term - (total - counts.total), reached, histograms)

    def quantiles(self, histograms: jax.Array, members: int) -> jax.Array:
        """Returns `[level, cell]` in mm, as `np.quantile` would had each member been in the middle of its bin."""
        ranks = np.array(self.levels)[:, None] * (members - 1)
        return self._between(histograms, np.stack([np.floor(ranks), np.ceil(ranks)]).astype(np.int32), ranks % 1)

    @functools.partial(jax.jit, static_argnums=0)
    def _between(self, histograms: jax.Array, whole_ranks: jax.Array, shares: jax.Array) -> jax.Array:
        """Returns the values that lie these `shares` of the way from the members of one rank to those of another."""

        def pass_bin(state: tuple[jax.Array, jax.Array], in_bin: jax.Array) -> tuple[tuple[jax.Array, jax.Array], None]:
            running = state[0] + in_bin.astype(jnp.int32)
            return (running, state[1] + (running <= whole_ranks)), None

        first = jnp.zeros(self.cells, jnp.int32), jnp.zeros((2, len(shares), self.cells), jnp.uint8)
        (_, bins), _ = jax.lax.scan(pass_bin, first, histograms, unroll=8)
        centres = LIGHT * np.expm1(np.maximum(np.arange(BINS) - 0.5, 0) * self._bin_width)
        lower, upper = jnp.asarray(centres, jnp.float32)[bins]
        return lower + shares * (upper - lower)
