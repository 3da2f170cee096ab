"""The data of Cooper et al., for the region `:uk`, `:portland`, `:sioux_city` or `:washington`."""

from ml_collections import ConfigDict

from downscaling import InputError
from downscaling.preparation import recipe

# The south-west corners. The paper's ranges are 9.4 degrees long, so they are taken for outer edges.
CORNERS = {
    "uk": (49.55, -7.45),
    "portland": (40.55, -125.95),
    "sioux_city": (38.84, -101.43),
    "washington": (34.2, -81.72),
}
SIDE = 9.4  # Degrees: 940 fine cells, and 94 coarse ones.


def get_config(region: str = "") -> ConfigDict:
    if region not in CORNERS:
        raise InputError(f"Name a region after the file: {', '.join(f':{name}' for name in CORNERS)}.")
    config, (south, west) = recipe.base(), CORNERS[region]
    config.update(output=f"data/{region}.nc", dates="2018/2021" if region == "portland" else "2016/2020")
    config.grid.box = tuple(round(edge, 2) for edge in (south, south + SIDE, west, west + SIDE))
    config.inputs.update(paths=f"raw/era5/{region}", method="bilinear")
    config.inputs.variables = "precipitation_coarse,cp,sp,tisr,cape,tclw,tcwv,u700,v700"
    config.target.update(paths="raw/nimrod" if region == "uk" else "raw/stage4", method="bilinear")
    if region == "uk":
        config.terrain.update(elevation="raw/ifs_terrain.grib", land="raw/ifs_terrain.grib", method="bilinear")
    else:
        config.terrain.update(elevation="raw/gmted2010", land="raw/worldcover", method="nearest")
    return config
