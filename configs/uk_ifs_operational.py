"""The UK model with the operational IFS's smooth terrain, for table 6 of Cooper et al. Append `:demo` to try it."""

from ml_collections import ConfigDict

from cgan_jax import config as cgan_config


def get_config(variant: str = "") -> ConfigDict:
    return cgan_config.cooper(variant, "uk_ifs_operational")
