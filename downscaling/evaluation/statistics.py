"""Scores as sums over cells and times, so that a period is scored time by time and its times can be resampled."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import verification

RESAMPLES = 1000
_RESAMPLES_AT_ONCE = 50


class Sums(NamedTuple):
    """Over the observed cells of one case. With a leading axis, of several times or resamples."""

    cells: Any
    crps: Any
    error: Any
    squared_error: Any
    blocks: Any
    variogram: Any
    spectrum: Any
    observed_spectrum: Any

    def scores(self) -> dict[str, np.ndarray]:
        """Each score's last step. NaN where nothing was observed."""
        with np.errstate(invalid="ignore"):
            return {
                "crps": self.crps / self.cells,
                "rmseem": np.sqrt(self.squared_error / self.cells),
                "ralsd": np.asarray(verification.spectral_distance(self.spectrum, self.observed_spectrum), float),
                "variogram": self.variogram / self.blocks,
                "bias": self.error / self.cells,
            }

    def total(self) -> "Sums":
        return Sums(*(part.sum(axis=0) for part in self))


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: np.ndarray, resampled: np.ndarray) -> "Estimate":
        resampled = resampled[~np.isnan(resampled)]
        if not len(resampled):
            return cls(float(value), np.nan, np.nan)
        return cls(float(value), *np.quantile(resampled, [0.025, 0.975], method="nearest").tolist())


@functools.partial(jax.jit, static_argnames="block")
def case_sums(ensemble: jax.Array, obs: jax.Array, *, block: int) -> Sums:
    """For `[M, H, W]` members with no gaps. The variogram score is of means over blocks of side `block`."""
    observed = ~jnp.isnan(obs)
    cells = observed.sum()
    members, truth = (_block_means(fields, observed, block) for fields in (ensemble, obs))
    blocks = (~jnp.isnan(truth)).sum()
    spectrum, observed_spectrum = verification.mean_spectra(ensemble, obs)
    return Sums(
        cells=cells,
        crps=jnp.sum(verification.crps(ensemble, obs), where=observed),
        error=jnp.sum(ensemble.mean(axis=0) - obs, where=observed),
        squared_error=jnp.where(cells > 0, verification.rmseem(ensemble, obs) ** 2 * cells, 0),
        blocks=blocks,
        variogram=jnp.where(blocks > 0, verification.variogram_score(members, truth) * blocks, 0),
        spectrum=spectrum,
        observed_spectrum=observed_spectrum,
    )


def resample(sums: Sums) -> Sums:
    """Totals of `[time, ...]` sums under a circular block bootstrap. The draws depend on the number of times alone."""
    times, rng = len(sums.cells), np.random.default_rng(0)
    if times < 2:
        return Sums(*(part[:0] for part in sums))
    length = round(times ** (1 / 3))  # Neighbouring times are alike, so they are drawn together.
    totals = []
    for _ in range(RESAMPLES // _RESAMPLES_AT_ONCE):
        starts = rng.integers(times, size=(_RESAMPLES_AT_ONCE, -(-times // length), 1))
        drawn = ((starts + np.arange(length)) % times).reshape(_RESAMPLES_AT_ONCE, -1)[:, :times]
        counts = np.array([np.bincount(row, minlength=times) for row in drawn], float)
        totals.append([counts @ part for part in sums])
    return Sums(*map(np.concatenate, zip(*totals, strict=True)))


def _block_means(fields: jax.Array, observed: jax.Array, block: int) -> jax.Array:
    """Over the observed cells of each block; NaN if it has none. Blocks at the far edges may be smaller."""

    def totals(values: jax.Array) -> jax.Array:
        values = jnp.pad(values, [(0, 0)] * (values.ndim - 2) + [(0, -side % block) for side in observed.shape])
        return values.reshape(*values.shape[:-2], -1, block, values.shape[-1] // block, block).sum(axis=(-3, -1))

    return totals(jnp.where(observed, fields, 0)) / totals(observed)
