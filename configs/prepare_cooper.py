"""The data of Cooper et al., for `:uk`, `:portland`, `:sioux_city`, `:washington` or one of the `VARIANTS`."""

from ml_collections import ConfigDict

from downscaling import InputError
from downscaling.data.cooper_regions import CORNERS, SIDE
from downscaling.preparation import recipe

VARIANTS = ("uk_hres", "uk_gmted2010", "uk_ifs_operational")  # These are the UK with other inputs or terrain.


def get_config(dataset: str = "") -> ConfigDict:
    if dataset not in (*CORNERS, *VARIANTS):
        raise InputError(f"Name a region after the file: {', '.join(f':{name}' for name in (*CORNERS, *VARIANTS))}.")
    region = "uk" if dataset in VARIANTS else dataset
    config, (south, west) = recipe.base(), CORNERS[region]
    config.update(output=f"data/{dataset}.nc", dates="2018/2021" if region == "portland" else "2016/2020")
    config.grid.box = tuple(round(edge, 2) for edge in (south, south + SIDE, west, west + SIDE))
    config.inputs.update(paths=f"raw/era5/{region}", method="bilinear")
    config.inputs.variables = "precipitation_coarse,cp,sp,tisr,cape,tclw,tcwv,u700,v700"
    if dataset == "uk_hres":
        config.inputs.update(paths="raw/hres", leads="7/18")
    config.target.update(paths="raw/nimrod" if region == "uk" else "raw/stage4", method="bilinear")
    if region != "uk" or dataset == "uk_gmted2010":
        config.terrain.update(elevation="raw/gmted2010", land="raw/worldcover", method="nearest")
    else:
        terrain = "raw/ifs_operational_terrain.grib" if dataset == "uk_ifs_operational" else "raw/ifs_terrain.grib"
        config.terrain.update(elevation=terrain, land=terrain, method="bilinear")
    return config
