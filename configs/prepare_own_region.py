"""A paired dataset for any box and files: set `grid.box`, `grid.resolution`, `target.paths` and `inputs.paths`."""

from ml_collections import ConfigDict

from downscaling.preparation import recipe


def get_config() -> ConfigDict:
    config = recipe.base()
    config.output = "data/my_region.nc"
    return config
