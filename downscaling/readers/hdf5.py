"""What the radar formats that are built on HDF5 have in common."""

import re
from typing import Any

import h5py
import numpy as np

from downscaling.cf.limits import require_shape
from downscaling.errors import InputError
from downscaling.geometry.regridding import Window
from downscaling.readers.archives import Blob, on_disk


def attributes(group: Any) -> dict[str, Any]:
    """Returns the first value of each attribute, with text decoded. Writers store single values in several ways."""
    found = {key: np.ravel(value)[0] for key, value in group.attrs.items() if np.size(value)}
    return {key: value.decode() if isinstance(value, bytes) else value for key, value in found.items()}


def plain_projection(text: str) -> str:
    """Returns only the plain parameters of a PROJ string, since others could make PROJ open files."""
    return " ".join(re.findall(r"(?<!\S)(?!\+?(?:init|\w*grids|file|model|units))[\w.,+=:-]+(?!\S)", text))


def require_own_map(data: Any, file: Any, source: str) -> None:
    if data.file != file or data.external or data.is_virtual:
        raise InputError(f"{source} takes its values from other files. Use one that holds them.")
    if data.ndim != 2 or data.dtype.kind not in "iuf":
        raise ValueError(f"it holds {data.dtype} of the shape {data.shape}")
    require_shape(data.shape, source)


def load(
    blob: Blob, name: str, gain: float, offset: float, gaps: tuple[float, ...], dry: float, window: Window
) -> np.ndarray:
    """Returns the values of a dataset, in which the stored values `gaps` are missing and `dry` is no rain."""
    with blob.reading(), h5py.File(on_disk(blob).name) as file:
        raw = file[name][window]
    return np.where(np.isin(raw, gaps), np.nan, np.where(raw == dry, 0, raw * gain + offset)).astype(np.float32)
