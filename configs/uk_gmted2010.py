"""The UK model with the terrain of GMTED2010 and WorldCover, for table 6 of Cooper et al. Append `:demo` to try it."""

from ml_collections import ConfigDict

from cgan_jax import config as cgan_config


def get_config(variant: str = "") -> ConfigDict:
    return cgan_config.cooper(variant, "uk_gmted2010")
