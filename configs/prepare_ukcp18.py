"""The data of Addison et al., from UKCP18's local model around Birmingham.

Append `:gcm` for the inputs of the global climate model.
"""

from ml_collections import ConfigDict

from downscaling.config import require_variant
from downscaling.preparation import recipe


def get_config(variant: str = "") -> ConfigDict:
    require_variant(variant, "gcm")
    config = recipe.base()
    config.update(period_hours=24, dates="1980-12/2000-11,2020-12/2040-11,2060-12/2080-11")
    # There are 64x64 cells of 8.8 km. 60 km is not a multiple of that, so the predictor is on the fine grid too.
    config.grid.update(pole=(37.5, 177.5), box=(-2.53, 2.59, 357.88, 363.0), resolution=0.08, factor=1)
    # The predictor passes through the grid of the global model's winds.
    config.inputs.update(variables="vo850", via=(180 / 324, 360 / 432), method="nearest")
    if variant == "gcm":
        config.output, config.inputs.paths = "data/ukcp18_gcm.nc", "raw/ukcp18/gcm"
    else:
        config.output, config.inputs.paths = "data/ukcp18_cpm.nc", "raw/ukcp18/cpm/wind"
        config.target.update(paths="raw/ukcp18/cpm/pr", method="conservative")
    return config
