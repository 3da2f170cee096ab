"""The UK model trained on IFS HRES. `compare` it after `uk.py` to drive it with ERA5. It has a `:demo`."""

from ml_collections import ConfigDict

from cgan_jax import config as cgan_config


def get_config(variant: str = "") -> ConfigDict:
    return cgan_config.cooper(variant, "uk_hres")
