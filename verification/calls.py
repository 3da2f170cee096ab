"""Converts and checks the arguments of a score, and compiles it."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MEMBER_DIMS = ("member", "number", "realization", "ensemble_member")
_ALIGNMENT = 64  # On a CPU, JAX uses an array in place if its address is a multiple of this.
_LARGE = 2**22  # NumPy asks for huge pages for arrays of at least this many bytes.
_BY_NAME = "Align them, or score them by name with verification.xarray, or give their .values to match by position."


def compiled[**Arguments, Result](score: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Jits a score. Positional parameters and `weights` are arrays, `threshold` is traced, and the rest is static."""
    signature = inspect.signature(score)
    arrays = {name for name, p in signature.parameters.items() if p.kind != p.KEYWORD_ONLY} | {"weights"}

    def run(values: dict[str, Any], options: tuple[tuple[str, Any], ...]) -> Any:
        return _on_any_sharding(functools.partial(score, **dict(options)), values)

    run.__name__ = score.__name__  # Profiles show this name.
    jitted = jax.jit(run, static_argnums=1)

    @functools.wraps(score)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if hasattr(given.get("ensemble"), "dims"):
            given |= _member_axis(given, takes_axis="axis" in signature.parameters)
        require_same_labels(*(value for name, value in given.items() if name in arrays))
        values = {name: as_array(value) for name, value in given.items() if name in arrays and value is not None}
        is_from_host = any(isinstance(value, np.ndarray) for value in values.values())
        require_weights(values.get("weights"))
        if "threshold" in given:
            values["threshold"] = as_array(given["threshold"])
            if isinstance(values["threshold"], np.ndarray) and np.isnan(values["threshold"]).any():
                raise ValueError(f"Expected a number for the threshold: got {given['threshold']}.")
        result = jitted(values, tuple((name, as_option(value)) for name, value in given.items() if name not in values))
        # JAX reads NumPy's memory later, in place. Without waiting, a caller could overwrite it or queue many dates.
        return jax.block_until_ready(result) if is_from_host else result

    return call


def _member_axis(given: dict[str, Any], takes_axis: bool) -> dict[str, int]:
    """Returns the option `axis` that the labels of a `DataArray` imply. Raises `ValueError` if they conflict."""
    dims, axis = given["ensemble"].dims, given.get("axis", 0)
    extra = [dim for dim in dims if dim not in getattr(given.get("obs"), "dims", ())]
    found = [dim for dim in extra if dim in MEMBER_DIMS] or (extra if len(extra) == 1 else [])
    if len(found) == 1 and takes_axis and "axis" not in given:
        return {"axis": dims.index(found[0])}
    chosen = dims[axis] if -len(dims) <= axis < len(dims) else None
    if chosen not in found if found else re.search("time|date", str(chosen)) and "axis" not in given:
        raise ValueError(
            f"Expected the members along axis {axis}: got the dimensions {dims}. Transpose the ensemble, or score it "
            "by name with verification.xarray, or give its .values to match by position."
        )
    return {}


def _on_any_sharding(score: Callable[..., Any], values: dict[str, Any]) -> Any:
    """Calls a score. On a mesh with explicit axes it lets the compiler choose the layouts of slices and reshapes."""
    shardings = [jax.typeof(value).sharding for value in values.values()]
    mesh = next((sharding.mesh for sharding in shardings if sharding.mesh.explicit_axes), None)
    if mesh is None:
        return score(**values)
    obs = jax.typeof(values["obs"]) if "obs" in values else None

    def layout(result: jax.ShapeDtypeStruct) -> jax.sharding.PartitionSpec:
        return obs.sharding.spec if obs is not None and result.shape == obs.shape else jax.P()

    unsharded = {name: jax.ShapeDtypeStruct(value.shape, value.dtype) for name, value in values.items()}
    layouts = jax.tree.map(layout, jax.eval_shape(score, **unsharded))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(lambda values: score(**values), out_sharding=layouts)(values)


def require_same_labels(*arrays: Any) -> None:
    """Raises `ValueError` unless any `DataArray`s have one order of dimensions and labels: points pair by position."""
    for first, other in itertools.combinations([array for array in arrays if hasattr(array, "indexes")], 2):
        orders = [[dim for dim in a.dims if dim in b.dims] for a, b in ((first, other), (other, first))]
        if orders[0] != orders[1]:
            raise ValueError(f"Expected dimensions in one order: got {first.dims} and {other.dims}. {_BY_NAME}")
        for dim in set(orders[0]) & set(first.indexes) & set(other.indexes):
            a, b = first.indexes[dim], other.indexes[dim]
            may_round = len(a) == len(b) and a.dtype.kind == b.dtype.kind == "f"
            if not (np.allclose(a, b, rtol=1e-6, atol=1e-6, equal_nan=True) if may_round else a.equals(b)):
                raise ValueError(f"Expected the same {dim!r} labels in the same order in both arrays. {_BY_NAME}")


def require_weights(weights: Any) -> None:
    """Raises `ValueError` for negative NumPy weights. A JAX array is not checked, to avoid waiting for its device."""
    if isinstance(weights, np.ndarray) and (weights < -1e-6).any():  # The cosine at a pole may be just below 0.
        raise ValueError(f"Expected no negative weight: got {np.nanmin(weights):g}. Is a latitude still in degrees?")


def as_option(value: Any) -> Any:
    """Returns an option as a plain Python value, which can be hashed and compared."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(as_option, plain)) if isinstance(plain, list | tuple | range) else plain


def as_array(values: Any) -> Any:
    """Returns array-like values in a floating-point type that JAX takes, with NaN where it was masked.

    Half precision is kept, since a threshold must be compared in the data's own type.
    """
    if not isinstance(values, jax.Array | np.ndarray):
        kinds = set(map(type, jax.tree.leaves(values)))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):  # NumPy loses the masks in nested lists.
            values = jax.tree.map(as_array, values)
        is_traced = any(issubclass(kind, jax.core.Tracer) for kind in kinds)
        values = jnp.asarray(values) if is_traced else np.asanyarray(values)
    if jnp.issubdtype(values.dtype, jnp.complexfloating) or values.dtype.kind in "mMSU":
        raise TypeError(f"Expected real numbers: got an array of {values.dtype}.")
    is_float = jnp.issubdtype(values.dtype, jnp.floating) and values.dtype.itemsize <= 8
    dtype = jax.dtypes.canonicalize_dtype(values.dtype.type if is_float else float)
    if isinstance(values, jax.Array):
        return values if is_float else values.astype(dtype)
    if np.ma.is_masked(values):
        values = values.astype(dtype).filled(np.nan)
    values = np.asarray(values)
    return values.astype(dtype, copy=False) if values.nbytes < _LARGE else _aligned(values, dtype)


def _aligned(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns an aligned array. JAX would copy any other into small pages, whose faults cost more than most scores."""
    if values.dtype == dtype and values.flags.c_contiguous and values.ctypes.data % _ALIGNMENT == 0:
        return values
    size = values.size * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    copy = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(values.shape)
    copy[...] = values
    return copy
