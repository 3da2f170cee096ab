"""The experiment of Addison et al. by their own protocol.

It assigns days to the splits at random, so information leaks between neighbouring days. Append `:demo` for a small run
on a synthetic climate.
"""

from ml_collections import ConfigDict

from diffusion_jax import config as diffusion_config


def get_config(variant: str = "") -> ConfigDict:
    config = diffusion_config.addison(variant)
    config.data.split = "random_days"
    config.gcm.inputs = "unadjusted"
    config.sampler.update(method="euler_maruyama", steps=40 if variant else 1000)
    return config
