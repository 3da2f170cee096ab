"""Only the model of Addison et al. that has no location map, and so takes new regions. It has a `:demo`."""

from ml_collections import ConfigDict

from diffusion_jax import config as diffusion_config


def get_config(variant: str = "") -> ConfigDict:
    config = diffusion_config.addison(variant)
    config.model.location_channels = 0
    config.evaluate.ablation = ""
    return config
