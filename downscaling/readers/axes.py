"""The grid of a CF variable, and a grid as CF coordinates."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pyproj
import xarray as xr

from downscaling.data import units
from downscaling.errors import InputError
from downscaling.geometry.meshes import (
    BRITISH_NATIONAL_GRID,
    GEOGRAPHIC,
    Curvilinear,
    Mesh,
    Rectilinear,
    Reduced,
    is_angular,
    rotated_pole,
)
from downscaling.readers.limits import require_shape

_PLAIN = {"lat", "latitude"}, {"lon", "longitude"}
_MAPPED = (
    {"rlat", "grid_latitude", "projection_y_coordinate", "y"},
    {"rlon", "grid_longitude", "projection_x_coordinate", "x"},
)
_DEGREES = "degrees_north", "degrees_east"


def find_mesh(dataset: xr.Dataset, field: xr.DataArray, source: str) -> tuple[Mesh, tuple[Hashable, ...]] | None:
    """The grid and its dimensions, or None if the variable is no map."""

    def find(names: tuple[set[str], set[str]], rank: int) -> list[xr.Variable] | None:
        fitting = {key: v for key, v in dataset.variables.items() if v.ndim == rank and set(v.dims) <= set(field.dims)}
        pair = [
            next((v for key, v in fitting.items() if {key, v.attrs.get("standard_name")} & own), None) for own in names
        ]
        if pair[0] is None or pair[1] is None:
            return None
        require_shape([*(dict(pair[0].sizes) | dict(pair[1].sizes)).values()], source)
        return [pair[0], pair[1]]

    name = field.attrs.get("grid_mapping") or field.encoding.get("grid_mapping")
    mapping = dataset[name].attrs if name in dataset.variables else {}
    if "grid_mapping_name" in mapping and (axes := find(_MAPPED, 1)):
        crs = _crs(mapping, source)
        y, x = (_values(axis) for axis in axes)
        if not is_angular(crs):
            y, x = (
                units.convert(_values(a), str(a.attrs.get("units", "m")), "m", f"The axes of {source}") for a in axes
            )
        return _rectilinear(crs, y, x, source), axes[0].dims + axes[1].dims
    if axes := find(_PLAIN, 1):
        lat, lon = map(_values, axes)
        if axes[0].dims != axes[1].dims:
            return _rectilinear(GEOGRAPHIC, lat, lon, source), axes[0].dims + axes[1].dims
        starts = np.flatnonzero(np.diff(lat, prepend=np.nan))
        mesh = Reduced(lat[starts], np.diff(starts, append=len(lat)))
        is_reduced = len(starts) > 1 and np.allclose(mesh.centres()[0], lon % 360, atol=1e-3)
        return (mesh, axes[0].dims) if is_reduced else None
    if (axes := find(_PLAIN, 2)) and min(axes[0].shape) > 1:
        lat, lon = (axis.transpose(*axes[0].dims).values.astype(float) for axis in axes)
        if not np.isfinite(lat + lon).all():
            raise InputError(f"{source} has gaps in its latitudes or longitudes. Fill them, or give it a grid mapping.")
        return Curvilinear(lat, lon), axes[0].dims
    return None


def mapping_attributes(crs: str) -> dict[str, Any]:
    return pyproj.CRS(crs).to_cf()


def axis_attributes(crs: str, axis: int) -> dict[str, str]:
    """For y, or for x."""
    if crs == GEOGRAPHIC:
        return {"standard_name": ("latitude", "longitude")[axis], "units": _DEGREES[axis]}
    if is_angular(crs):
        return {"standard_name": ("grid_latitude", "grid_longitude")[axis], "units": "degrees"}
    return {"standard_name": f"projection_{'yx'[axis]}_coordinate", "units": "m"}


def _crs(mapping: dict[str, Any], source: str) -> str:
    kind = mapping["grid_mapping_name"]
    try:
        if kind == "latitude_longitude":
            return GEOGRAPHIC
        if kind == "rotated_latitude_longitude":  # Whatever its radius, a model's sphere has the Earth's latitudes.
            pole = (float(mapping[f"grid_north_pole_{part}"]) for part in ("latitude", "longitude"))
            return rotated_pole(*pole, float(mapping.get("north_pole_grid_longitude", 0)))  # type: ignore[call-arg]
        origin = [mapping.get(key) for key in ("longitude_of_central_meridian", "false_easting", "false_northing")]
        if kind == "transverse_mercator" and origin == [-2, 400_000, -100_000]:
            return BRITISH_NATIONAL_GRID
        plain = {key: value for key, value in mapping.items() if key not in ("crs_wkt", "spatial_ref")}
        return pyproj.CRS.from_cf(plain).to_wkt()
    except (KeyError, TypeError, ValueError, pyproj.exceptions.CRSError) as error:
        raise InputError(f"The grid mapping of {source} is incomplete ({error}). Give it CF's attributes.") from error


def _values(axis: xr.Variable) -> np.ndarray:
    """float32 holds 0.1 as 0.100000001, so it is read as the decimal that was meant."""
    values = axis.values
    return (values.astype(str) if values.dtype == np.float32 else values).astype(float)


def _rectilinear(crs: str, y: np.ndarray, x: np.ndarray, source: str) -> Rectilinear:
    x = np.unwrap(x, period=360) if is_angular(crs) else x  # A cut across a seam reads 359, 0, 1.
    if not all(len(axis) and ((np.diff(axis) > 0).all() or (np.diff(axis) < 0).all()) for axis in (y, x)):
        raise InputError(f"The coordinates of {source} are empty or out of order. Sort them.")
    return Rectilinear(crs, y, x)
