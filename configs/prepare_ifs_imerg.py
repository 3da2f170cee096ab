"""Six-hourly rain from the IFS's open forecasts and IMERG. The box covers Kenya, and you can set any other."""

from ml_collections import ConfigDict

from downscaling.preparation import recipe


def get_config() -> ConfigDict:
    config = recipe.base()
    config.update(output="data/ifs_imerg.nc", period_hours=6)
    config.grid.update(box=(-5.1, 5.1, 33.6, 42.0), resolution=0.1, factor=3)  # These are IMERG's own cells.
    config.target.paths = "raw/imerg"
    config.inputs.update(paths="raw/ifs", variables="precipitation_coarse,sp,tcwv,mucape,u700,v700", leads="12/30")
    return config
