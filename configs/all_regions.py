"""The model of Cooper et al. for all four regions. Append `:demo` for a small run on synthetic weather."""

from ml_collections import ConfigDict

from cgan_jax import config as cgan_config


def get_config(variant: str = "") -> ConfigDict:
    cgan_config.require_variant(variant, "demo")
    config = cgan_config.base()
    config.data.paths = "data/portland.nc,data/sioux_city.nc,data/washington.nc,data/uk.nc"
    config.data.cache = "data/cache"  # Large, so all experiments on this data share it.
    config.data.predictors = "precipitation_coarse,cp,sp,tisr,cape,tclw,tcwv,u700,v700"
    config.data.train = "2016/2018,portland=2018/2019"
    config.data.validation = "2019,portland=2020"
    config.data.test = "2020,portland=2021"
    if variant == "demo":
        cgan_config.shrink_to_demo(config)
    return config
