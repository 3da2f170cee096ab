"""The coarse forecast's own rain, in mm/h."""

import jax
import numpy as np

from downscaling.cf.units import RAIN_UNITS
from downscaling.data.form import COARSE_RAIN
from downscaling.data.region import Region
from downscaling.layers import upsample

_upsample = jax.jit(upsample, static_argnums=1)


def has_coarse_rain(region: Region) -> bool:
    return all(COARSE_RAIN in file.predictors for file in region.files)


def coarse_rain(region: Region) -> np.ndarray:
    """`[time, case, h, w]`. Gaps count as dry, so that every baseline is scored on the model's cells."""
    return np.nan_to_num(region.predictors({COARSE_RAIN: RAIN_UNITS})[..., 0])


def bilinear(rain: np.ndarray, factor: int) -> np.ndarray:
    return np.asarray(_upsample(rain[None, :, :, None], factor))[0, :, :, 0]
