"""The experiment of Addison et al. on UKCP18. Append `:demo` for a small run on a synthetic climate."""

from ml_collections import ConfigDict

from diffusion_jax import config as diffusion_config


def get_config(variant: str = "") -> ConfigDict:
    return diffusion_config.addison(variant)
