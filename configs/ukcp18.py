"""The experiment of Addison et al. on UKCP18. Append `:demo` for a small run on a synthetic climate."""

from ml_collections import ConfigDict

from diffusion_jax import config as diffusion_config


def get_config(variant: str = "") -> ConfigDict:
    diffusion_config.require_variant(variant, "demo")
    config = diffusion_config.base()
    config.data.update(paths="data/ukcp18_cpm.nc", predictors="vo850", split="seasons")
    config.gcm.update(paths="data/ukcp18_gcm.nc", inputs="both", times="test")
    config.evaluate.ablation = "model.location_channels=0"
    if variant == "demo":
        diffusion_config.shrink_to_demo(config)
    return config
