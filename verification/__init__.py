"""Scores for ensemble forecasts, in pure JAX. Members come first, and NaN means "not observed"."""

from verification.pointwise import crps, rmseem
from verification.spectra import mean_spectra, ralsd, rapsd, spectral_distance
from verification.variogram import variogram_score

__all__ = ["crps", "mean_spectra", "ralsd", "rapsd", "rmseem", "spectral_distance", "variogram_score"]
