"""HDF5's shuffle and deflate filters for one field. The library would run them on one thread, with a slower zlib."""

import numpy as np
from isal import isal_zlib


def deflate(field: np.ndarray) -> bytes:
    """Returns the chunk that holds a field as float32."""
    planes = np.ascontiguousarray(field, "<f4").view(np.uint8).reshape(-1, 4).T
    return isal_zlib.compress(np.ascontiguousarray(planes), 1)


def inflate(chunk: bytes, field: np.ndarray) -> None:
    """Fills a contiguous float32 `field` with the values of a chunk."""
    planes = np.frombuffer(isal_zlib.decompress(chunk, bufsize=field.nbytes), np.uint8).reshape(4, -1)
    np.stack(list(planes), axis=1, out=field.view(np.uint8).reshape(-1, 4))
