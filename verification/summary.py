"""The usual scores of a forecast, in one call."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from verification.calibration import brier, rank_histogram
from verification.inputs import members_first, require_count
from verification.moments import bias, mean, rmseem, spread_skill_ratio
from verification.neighbourhoods import ensemble_fss, pool
from verification.ranked_probability import crps
from verification.spectra import ralsd
from verification.tally import Pooled, Tally
from verification.variogram import variogram_score


@Pooled
def scorecard(
    ensemble: ArrayLike,
    obs: ArrayLike,
    *,
    thresholds: Sequence[float] = (),
    windows: Sequence[int] = (),
    block: int = 1,
    fair: bool = False,
    spatial: bool = True,
    weights: ArrayLike | None = None,
) -> Tally:
    """Returns the usual scores of an ensemble, in a dictionary.

    The keys are "crps" (continuous ranked probability score), "rmseem" (root-mean-square error of the ensemble mean),
    "bias", "spread_skill_ratio" (if M > 1), "rank_histogram", "ralsd" (radially averaged log spectral distance) and
    "variogram".

    Args:
        ensemble: Members, `[M, ..., H, W]`.
        obs: Observations, `[..., H, W]`, NaN where not observed.
        thresholds: Each adds a Brier score, such as "brier_0.5".
        windows: Each adds a fractions skill score (FSS) for each threshold, such as "fss_0.5_15".
        block: The variogram score uses means over blocks with this side, in cells. Cooper et al. use 10.
        fair: Whether the CRPS and the Brier scores are the fair ones.
        spatial: Whether the points form a grid. False leaves out the RALSD, the variogram score and the FSS.
        weights: The weight of each point, with the last axes of `obs`. The RALSD ignores it.
    """
    ensemble, obs = members_first(ensemble, obs)
    thresholds, windows = (np.atleast_1d(values).tolist() for values in (thresholds, windows))
    require_count("block", block)
    if windows and not (thresholds and spatial):
        raise ValueError("The FSS at these windows needs thresholds and a grid. Give thresholds, and spatial=True.")
    parts = {
        "crps": mean.tally(crps(ensemble, obs, fair=fair), weights=weights),
        "rmseem": rmseem.tally(ensemble, obs, weights=weights),
        "bias": bias.tally(ensemble, obs, weights=weights),
    }
    if len(ensemble) > 1:
        parts["spread_skill_ratio"] = spread_skill_ratio.tally(ensemble, obs, weights=weights)
    parts["rank_histogram"] = rank_histogram.tally(ensemble, obs, weights=weights)
    for threshold in thresholds:
        parts[f"brier_{threshold:.7g}"] = mean.tally(
            brier(ensemble, obs, threshold=threshold, fair=fair), weights=weights
        )
    if not spatial:
        return Tally.of(parts)

    parts["ralsd"] = ralsd.tally(ensemble, obs)
    block_weights = None
    if weights is not None:
        cell_weights = jnp.broadcast_to(weights, obs.shape)
        block_weights = pool(cell_weights[None], cell_weights, size=block)[1]
    blocks = (ensemble, obs) if block == 1 else pool(ensemble, obs, size=block)
    parts["variogram"] = variogram_score.tally(*blocks, weights=block_weights)
    for threshold, window in itertools.product(thresholds, windows):
        fss = ensemble_fss.tally(ensemble, obs, threshold=threshold, window=window, weights=weights)
        parts[f"fss_{threshold:.7g}_{window}"] = fss
    return Tally.of(parts)
