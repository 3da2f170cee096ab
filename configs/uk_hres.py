"""The UK model trained on IFS HRES forecasts.

To drive it with ERA5, list it after `uk.py`'s model in `downscaling compare`. Append `:demo` for a small run on
synthetic weather.
"""

from ml_collections import ConfigDict

from cgan_jax import config as cgan_config


def get_config(variant: str = "") -> ConfigDict:
    return cgan_config.cooper(variant, "uk_hres")
