"""Daily rain of a EURO-CORDEX run over the Alps, with its own coarsened fields as inputs.

Append `:gcm` for the inputs of a global climate model from CMIP.
"""

from ml_collections import ConfigDict

from downscaling.config import require_variant
from downscaling.preparation import recipe


def get_config(variant: str = "") -> ConfigDict:
    require_variant(variant, "gcm")
    config = recipe.base()
    config.period_hours = 24
    # These are the cells of the EUR-11 grid.
    config.grid.update(pole=(39.25, -162.0), box=(-7.7, -0.66, -9.07, -0.27), resolution=0.11, factor=16)
    config.inputs.update(variables="precipitation_coarse,psl,ua850,va850,ta850,hus850", method="conservative")
    if variant == "gcm":
        config.output, config.inputs.paths = "data/cordex_gcm.nc", "raw/cmip"
    else:
        config.output, config.inputs.paths, config.target.paths = "data/cordex.nc", "raw/cordex", "raw/cordex"
    return config
