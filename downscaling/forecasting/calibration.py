"""The calibration: a monotone quantile mapping that gives a network's outputs the training split's distribution.

It also makes dry cells exactly dry. Every output up to a threshold, which the observed dry share sets, gives no rain.
"""

import dataclasses
import functools
import itertools
import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from downscaling.data.target_transforms import Range, TargetTransform

if TYPE_CHECKING:
    from downscaling.data.schema import Target

BINS, FINEST = 2**16, 1e-15
WET_SHARES = (0, 0.01, 0.03, *np.linspace(0.1, 0.9, 9), 0.95, 0.98, 0.99, 0.995, 0.998, 0.999, 0.9995, 0.9998)
FEWEST_BEYOND = 500  # A knot needs this many observed values above it. Fewer may all come from a single storm.


@dataclasses.dataclass(frozen=True)
class Calibration:
    outputs: tuple[float, ...]  # The mapping is linear between these knots. Above the last, it only adds a constant.
    targets: tuple[float, ...]
    has_dry: bool  # Whether the outputs up to the first knot stand for no rain. If not, they give the least observed.

    def __call__(self, values: jax.Array) -> jax.Array:
        """Maps outputs to transformed rain. Dry cells become minus infinity, which each transform reads as no rain."""
        mapped = jnp.full_like(values, -math.inf if self.has_dry else self.targets[0])
        # One pass goes through the few segments in turn. A search, as in `interp`, would take several passes.
        for (start, low), (end, high) in itertools.pairwise(zip(self.outputs, self.targets, strict=True)):
            if end > start:
                within = jnp.minimum(low + (values - start) * ((high - low) / (end - start)), high)
                mapped = jnp.where(values > start, within, mapped)
        return jnp.where(values > self.outputs[-1], self.targets[-1] + (values - self.outputs[-1]), mapped)


@dataclasses.dataclass(frozen=True)
class Histograms:
    """Histograms of outputs and observations, whose counts add up over cases and processes.

    The bins reach as far below the value of no rain as the target's upper limit is above it. They get narrower towards
    no rain, where the outputs of a softplus are concentrated.
    """

    target: "Target"

    @property
    def _axis(self) -> tuple[float, float]:
        """The value of no rain, and a bin's width in the inverse hyperbolic sine of the distance from that."""
        dry, top = self.target.transform.forward(np.array(self.target.valid_range)).tolist()
        return dry, 2 * math.asinh((top - dry) / FINEST) / BINS

    def count(self, outputs: np.ndarray, obs: np.ndarray) -> np.ndarray:
        """Returns `[2, BINS]`: counts of `[N, M, H, W]` outputs in observed cells, and of wet `[N, H, W]` obs."""
        (dry, width), in_observed = self._axis, outputs.swapaxes(0, 1)[:, ~np.isnan(obs)]
        values = in_observed.ravel(), self.target.transform.forward(obs[obs > 0])
        bins = (np.clip(np.arcsinh((v - dry) / FINEST) / width + BINS // 2, 0, BINS - 1).astype(int) for v in values)
        return np.stack([np.bincount(numbers, minlength=BINS) for numbers in bins])

    def fit(self, counts: np.ndarray, members: int) -> Calibration | None:
        """Returns the calibration for these counts, or None if there was too little rain to fit it."""
        cells, wet = counts[0].sum() / members, counts[1].sum()
        shares = np.array([share for share in WET_SHARES if wet * (1 - share) >= FEWEST_BEYOND])
        if len(shares) < 2:
            return None
        outputs = self._quantiles(counts[0], 1 - wet * (1 - shares) / cells)
        return Calibration(outputs, self._quantiles(counts[1], shares), has_dry=bool(wet < cells))

    def _quantiles(self, counts: np.ndarray, levels: np.ndarray) -> tuple[float, ...]:
        filled, below = np.flatnonzero(counts), np.append(0, np.cumsum(counts)) / counts.sum()
        sides = np.stack([filled, filled + 1], axis=1).ravel()
        (dry, width), places = self._axis, np.interp(levels, below[sides], sides)
        return tuple((dry + FINEST * np.sinh((places - BINS // 2) * width)).tolist())


@functools.partial(jax.jit, static_argnames=("calibration", "transform", "valid_range"))
def finish(
    outputs: jax.Array,
    nearest: jax.Array | None = None,
    *,
    calibration: Calibration | None = None,
    transform: TargetTransform | None = None,
    valid_range: Range = (0.0, math.inf),
) -> tuple[jax.Array, jax.Array]:
    """Returns `[..., H, W, C]` physical values, and whether all the outputs were finite.

    Each cell takes its value from the row and column in `nearest`, `[2, H, W]`. An argument of None skips its step.
    """
    values = outputs if nearest is None else outputs[..., *nearest, :]
    values = calibration(values) if calibration else values
    return transform.inverse(values, valid_range) if transform else values, jnp.isfinite(outputs).all()
