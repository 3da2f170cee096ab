"""Arrays that are computed only as far as they are read."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

Key = tuple[slice | np.ndarray, ...]  # For each dimension, a slice or some indices.


def lazy(shape: tuple[int, ...], dtype: Any, read: Callable[[Key], np.ndarray]) -> Any:
    """Returns the data of a variable. `read` gives the values at a key, and keeps every dimension."""
    return indexing.LazilyIndexedArray(_Array(shape, np.dtype(dtype), read))


def computed(like: xr.Variable, read: Callable[[Key], np.ndarray], dtype: Any = None) -> xr.Variable:
    """Returns a variable with the dimensions, attributes and encoding of `like`, whose values come from `read`."""
    return xr.Variable(like.dims, lazy(like.shape, dtype or like.dtype, read), like.attrs, like.encoding)


def indices(key: Key, shape: tuple[int, ...]) -> list[np.ndarray]:
    return [np.arange(side)[part] for side, part in zip(shape, key, strict=True)]


def gathered(variable: xr.Variable, places: Mapping[Hashable, np.ndarray], dim: str) -> xr.Variable:
    """Returns the entries at `places` along one new first dimension. Each place has an index for each old dimension."""
    rest = [name for name in variable.dims if name not in places]
    shape = len(next(iter(places.values()))), *(variable.sizes[name] for name in rest)

    def read(key: Key) -> np.ndarray:
        rows, *others = indices(key, shape)
        result, window = np.empty([len(rows), *map(len, others)], variable.dtype), dict(zip(rest, key[1:], strict=True))
        for number, row in enumerate(rows):
            place = {name: index[row] for name, index in places.items()}
            result[number] = variable.isel(window | place, missing_dims="ignore").values
        return result

    return xr.Variable((dim, *rest), lazy(shape, variable.dtype, read), variable.attrs, variable.encoding)


class _Array(BackendArray):
    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, read: Callable[[Key], np.ndarray]) -> None:
        self.shape, self.dtype, self._read = shape, dtype, read

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._outer)

    def _outer(self, key: tuple[Any, ...]) -> np.ndarray:
        is_single = [isinstance(part, int | np.integer) for part in key]
        whole = (slice(part, part + 1 or None) if single else part for part, single in zip(key, is_single, strict=True))
        return self._read(tuple(whole)).squeeze(tuple(np.flatnonzero(is_single)))

    def __deepcopy__(self, memo: Any) -> "_Array":
        return self  # It cannot change.
