"""The model of Cooper et al. for the UK alone. Append `:demo` for a small run on synthetic weather."""

from ml_collections import ConfigDict

from cgan_jax import config as cgan_config


def get_config(variant: str = "") -> ConfigDict:
    return cgan_config.cooper(variant, "uk")
