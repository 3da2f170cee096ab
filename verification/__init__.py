"""Scores for ensemble forecasts, in pure JAX. Members come first, and NaN means "not observed".

In shapes, M counts the members, and H and W the rows and columns of a grid. A point is valid if neither its observation
nor any member is NaN, and only valid points are scored. A score that pools points also has a method `tally`, whose
results add up date by date: see `Tally`. For named dimensions, see `verification.xarray`.
"""

from verification.calibration import brier, precision_recall, rank_histogram, reliability, roc
from verification.distribution import CENTILES, quantiles, rounded_quantiles
from verification.energy import energy_score
from verification.moments import bias, mean, normalised_bias, rmseem, spread, spread_skill_ratio, wet_day_frequency
from verification.neighbourhoods import ensemble_fss, fss, pool
from verification.ranked_probability import almost_fair_crps, crps, log_crps, pooled_crps, threshold_weighted_crps
from verification.significance import Interval, bootstrap, diebold_mariano
from verification.spectra import mean_spectra, ralsd, rapsd, spectral_distance
from verification.summary import scorecard
from verification.tally import Tally
from verification.variogram import variogram_map, variogram_score

__all__ = [
    "CENTILES",
    "Interval",
    "Tally",
    "almost_fair_crps",
    "bias",
    "bootstrap",
    "brier",
    "crps",
    "diebold_mariano",
    "energy_score",
    "ensemble_fss",
    "fss",
    "log_crps",
    "mean",
    "mean_spectra",
    "normalised_bias",
    "pool",
    "pooled_crps",
    "precision_recall",
    "quantiles",
    "ralsd",
    "rank_histogram",
    "rapsd",
    "reliability",
    "rmseem",
    "roc",
    "rounded_quantiles",
    "scorecard",
    "spectral_distance",
    "spread",
    "spread_skill_ratio",
    "threshold_weighted_crps",
    "variogram_map",
    "variogram_score",
    "wet_day_frequency",
]
