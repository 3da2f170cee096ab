"""Lazy arrays, which compute or read only the values that are selected.

A library decompresses a whole chunk to return any part of it, and NetCDF's default chunks hold years. So
`quick_to_read` decompresses each chunk once, when it is first needed, and keeps it in a temporary file.
"""

import functools
import itertools
import math
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import IO, Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

Key = tuple[slice | np.ndarray, ...]  # It has a slice or an array of indices for each dimension.
BLOCK_VALUES = 2**22  # Small chunks are read and kept together, in blocks of up to about this size.
SPARE_BYTES = 2**31  # This much of the temporary folder's disk is left free.


def lazy(shape: tuple[int, ...], dtype: Any, read: Callable[[Key], np.ndarray]) -> Any:
    """Returns lazy data for a variable. `read` returns the values at a key, without dropping any dimension."""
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
        return self  # The array is immutable.


def quick_to_read(variable: xr.Variable, time_dims: Collection[Hashable]) -> xr.Variable:
    """Returns an equal variable. If it is on disk, any selection of its times is read efficiently."""
    chunks = variable.encoding.get("preferred_chunks") or {}
    axes = [axis for axis, dim in enumerate(variable.dims) if dim in time_dims]
    if variable._in_memory or variable.chunks is not None or variable.ndim < 3 or not (axes and variable.size):
        return variable
    if set(chunks) != set(variable.dims) or all(min(chunks[variable.dims[n]], variable.shape[n]) == 1 for n in axes):
        return computed(variable, functools.partial(_read_runs, variable, axes[0]))
    block = [min(chunks[dim], size) for dim, size in variable.sizes.items()]
    for axis in reversed(range(variable.ndim)):
        if variable.dims[axis] not in time_dims:
            block[axis] = min(block[axis] * max(BLOCK_VALUES // max(math.prod(block), 1), 1), variable.shape[axis])
    return computed(variable, _Blocks(variable, block).read)


def _read_runs(variable: xr.Variable, axis: int, key: Key) -> np.ndarray:
    """Reads each run of consecutive times in one call. If the times have a gap, netCDF4 makes a call per time."""
    rows = key[axis]
    runs = [] if isinstance(rows, slice) else np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    if not 1 < len(runs) <= sum(map(len, runs)) // 4:
        return variable[key].values
    return np.concatenate([variable[*key[:axis], run[0] : run[-1] + 1, *key[axis + 1 :]].values for run in runs], axis)


class _Blocks:
    """A cache of a variable's decompressed blocks, in a temporary file."""

    def __init__(self, variable: xr.Variable, block: list[int]) -> None:
        self._variable, self._block, self._lock = variable, block, threading.Lock()
        self._file: IO[bytes] | None = None
        self._kept: dict[tuple[int, ...], tuple[int, tuple[int, ...]]] = {}  # The offset and the shape of each block.

    def read(self, key: Key) -> np.ndarray:
        wanted = indices(key, self._variable.shape)
        result = np.empty([len(part) for part in wanted], self._variable.dtype)
        by_axis = [_by_block(part, side) for part, side in zip(wanted, self._block, strict=True)]
        with self._lock:
            for parts in itertools.product(*by_axis):
                numbers, inside, outside = zip(*parts, strict=True)
                result[_outer(outside)] = self._values(numbers)[_outer(inside)]
        return result

    def _values(self, numbers: tuple[int, ...]) -> np.ndarray:
        if self._file and numbers in self._kept:
            return np.memmap(self._file, self._variable.dtype, "r", *self._kept[numbers])
        window = (slice(n * side, (n + 1) * side) for n, side in zip(numbers, self._block, strict=True))
        values = np.ascontiguousarray(self._variable[tuple(window)].values, self._variable.dtype)
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="chunks-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        if not _has_room(values.nbytes):  # Times are mostly read in order, so the latest blocks are the useful ones.
            self._kept.clear()
            self._file.truncate(0)
        if _has_room(values.nbytes):
            offset = self._file.seek(0, 2)
            self._file.write(values.data)
            self._file.flush()
            self._kept[numbers] = offset, values.shape
        return values


def _has_room(size: int) -> bool:
    usage = shutil.disk_usage(tempfile.gettempdir())
    return usage.free > size + min(SPARE_BYTES, usage.total // 4)


def _by_block(wanted: np.ndarray, side: int) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """Returns, for each block along an axis: its number, the wanted indices within it, and their places in `wanted`."""
    numbers = wanted // side
    places = {number: np.flatnonzero(numbers == number) for number in np.unique(numbers).tolist()}
    return [(number, wanted[found] % side, found) for number, found in places.items()]


def _outer(parts: tuple[np.ndarray, ...]) -> tuple[slice | np.ndarray, ...]:
    """Returns an index that selects every combination of `parts`. It uses slices, which are faster, if it can."""
    key = [slice(part[0], part[-1] + 1) if (np.diff(part) == 1).all() else part for part in parts]
    return tuple(key) if sum(isinstance(part, np.ndarray) for part in key) < 2 else np.ix_(*parts)
