"""A rising map from a network's outputs to transformed rain, which gives them the distribution of the training period.

It is what makes a dry cell exactly dry: every output up to a threshold, set by the observed dry share, gives no rain.

From a network's outputs to rain, on the device that drew them.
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
FEWEST_BEYOND = 500  # Observed values above a knot. Fewer may be a single storm, and its quantile mere chance.


@dataclasses.dataclass(frozen=True)
class Calibration:
    outputs: tuple[float, ...]  # The knots, between which it is linear. Above the last it only shifts.
    targets: tuple[float, ...]
    has_dry: bool  # Whether the outputs up to the first knot stand for no rain. If not, they give the least observed.

    def __call__(self, values: jax.Array) -> jax.Array:
        """Dry cells become minus infinity, which either transform takes for no rain."""
        mapped = jnp.full_like(values, -math.inf if self.has_dry else self.targets[0])
        # One pass goes through the few segments in turn. A search, as in `interp`, would take several passes.
        for (start, low), (end, high) in itertools.pairwise(zip(self.outputs, self.targets, strict=True)):
            if end > start:
                within = jnp.minimum(low + (values - start) * ((high - low) / (end - start)), high)
                mapped = jnp.where(values > start, within, mapped)
        return jnp.where(values > self.outputs[-1], self.targets[-1] + (values - self.outputs[-1]), mapped)


@dataclasses.dataclass(frozen=True)
class Histograms:
    """Counts that add up over cases and processes. Their bins reach as far below no rain as the cap is above it.

    They narrow towards no rain, where a softplus piles its outputs up.
    """

    target: "Target"

    @property
    def _axis(self) -> tuple[float, float]:
        """The value of no rain, and a bin's width in the inverse hyperbolic sine of the distance from that."""
        dry, top = self.target.transform.forward(np.array(self.target.valid_range)).tolist()
        return dry, 2 * math.asinh((top - dry) / FINEST) / BINS

    def count(self, outputs: np.ndarray, obs: np.ndarray) -> np.ndarray:
        """`[2, BINS]`: of `[N, M, H, W]` outputs in the observed cells, and of the wet values of `[N, H, W]` obs."""
        (dry, width), in_observed = self._axis, outputs.swapaxes(0, 1)[:, ~np.isnan(obs)]
        values = in_observed.ravel(), self.target.transform.forward(obs[obs > 0])
        bins = (np.clip(np.arcsinh((v - dry) / FINEST) / width + BINS // 2, 0, BINS - 1).astype(int) for v in values)
        return np.stack([np.bincount(numbers, minlength=BINS) for numbers in bins])

    def fit(self, counts: np.ndarray, members: int) -> Calibration | None:
        """None if there was too little rain to go by."""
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
    """Returns `[..., H, W, C]` physical values, and whether all the outputs were finite. None skips a step.

    Args:
        nearest: `[2, H, W]`: the row and the column of the cell from which each cell takes its value.
    """
    values = outputs if nearest is None else outputs[..., *nearest, :]
    values = calibration(values) if calibration else values
    return transform.inverse(values, valid_range) if transform else values, jnp.isfinite(outputs).all()
