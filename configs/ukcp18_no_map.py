"""The model of Addison et al. without a location map, which also works in new regions. Append `:demo` to try it."""

from ml_collections import ConfigDict

from diffusion_jax import config as diffusion_config


def get_config(variant: str = "") -> ConfigDict:
    config = diffusion_config.addison(variant)
    config.model.location_channels = 0
    config.evaluate.ablation = ""
    return config
