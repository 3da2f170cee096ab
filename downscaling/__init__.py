"""What the model families share: readers, data, training, forecasting and evaluation."""

import importlib
from typing import TYPE_CHECKING, Any

from downscaling.errors import InputError

if TYPE_CHECKING:
    from downscaling.readers.arrays import open_field, open_rainfall, regrid

__all__ = ["InputError", "open_field", "open_rainfall", "regrid"]


def __getattr__(name: str) -> Any:
    """So that `--help` is quick, and the networks import without the data stack."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("downscaling.readers.arrays"), name)
