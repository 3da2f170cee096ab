"""What the model families share: data, training, forecasting and evaluation."""

from downscaling.errors import InputError

__all__ = ["InputError"]
