"""Coordinates and a grid mapping that CF tools and GDAL both understand."""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import pyproj
import xarray as xr

from downscaling.cf import axes, units
from downscaling.errors import InputError
from downscaling.geometry.meshes import GEOGRAPHIC, Curvilinear, Mesh, Rectilinear, is_angular, wrap

DIMS = ("y", "x")
MAPPING = "crs"
MAPPING_NAME = {"long_name": "coordinate reference system"}
_DEGREES = "degrees_north", "degrees_east"


def mapping_attributes(crs: str) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):  # What CF's attributes cannot say is in crs_wkt.
        found = pyproj.CRS("EPSG:4326" if crs == GEOGRAPHIC else crs).to_cf()
    if found.get("grid_mapping_name") == "polar_stereographic":  # CF requires it, and PROJ leaves it out.
        found.setdefault("latitude_of_projection_origin", 90.0 * float(np.sign(found.get("standard_parallel", 1))))
    if found.get("grid_mapping_name") == "lambert_conformal_conic":
        found.setdefault("latitude_of_projection_origin", found["standard_parallel"])
    return MAPPING_NAME | found


def axis_attributes(crs: str, axis: int) -> dict[str, str]:
    """Returns the attributes of y, which is axis 0, or of x."""
    if crs == GEOGRAPHIC:
        return {"standard_name": ("latitude", "longitude")[axis], "units": _DEGREES[axis]}
    if is_angular(crs):
        return {"standard_name": ("grid_latitude", "grid_longitude")[axis], "units": "degrees"}
    return {"standard_name": f"projection_{'yx'[axis]}_coordinate", "units": "m"}


def mesh_coordinates(mesh: Rectilinear, dims: tuple[str, str] = DIMS) -> dict[Hashable, xr.Variable]:
    """Returns the two axes of a mesh, under the names of their dimensions, and its grid mapping."""
    found: dict[Hashable, xr.Variable] = {MAPPING: xr.Variable((), np.int32(0), mapping_attributes(mesh.crs))}
    for axis, (dim, values) in enumerate(zip(dims, (mesh.y, mesh.x), strict=True)):
        found[dim] = xr.Variable(dim, values, axis_attributes(mesh.crs, axis) | {"axis": "YX"[axis]})
    return found


def georeferenced(coords: xr.Dataset, shape: tuple[int, int]) -> xr.Dataset:
    """Returns the coordinates of a grid on `DIMS`, with whatever other programs need to place it.

    A grid with axes gets `y`, `x` and a grid mapping. One that has only 2-D latitudes and longitudes keeps those.
    """
    coords = coords.copy()
    for axis, key in enumerate(("lat", "lon")):
        if key in coords:
            coords[key].attrs |= axis_attributes(GEOGRAPHIC, axis)
            coords[key].attrs.pop("axis", None)
    mesh, name = _mesh_of(coords, shape), mapping_name(coords)
    if name is not None:
        coords[name].attrs = MAPPING_NAME | coords[name].attrs
    is_regular = isinstance(mesh, Rectilinear) and mesh.crs == GEOGRAPHIC
    usual = "latitude_longitude" if is_regular else ""  # For a mapping that has only a WKT.
    is_mapped = name is not None and coords[name].attrs.get("grid_mapping_name", usual) != "latitude_longitude"
    if isinstance(mesh, Curvilinear) and name is not None and set(DIMS) <= set(coords.coords):
        return coords.drop_vars([name])  # It contradicts the latitudes and longitudes, and GDAL would believe it.
    if not isinstance(mesh, Rectilinear) or (mesh.crs != GEOGRAPHIC) != is_mapped:
        return coords
    found = mesh_coordinates(mesh)
    if name is not None:
        own, complete = coords[name].attrs, found.pop(MAPPING).attrs
        coords[name].attrs = _with_wkt(own, mesh.crs, coords["x"]) if is_mapped else complete | own
    for dim in DIMS if is_mapped else ():  # The user's own units go with the user's own mapping.
        if dim in coords and not is_angular(mesh.crs):
            found[dim] = xr.Variable(dim, coords[dim].values, found[dim].attrs | _only_units(coords[dim]))
    if mesh.crs == GEOGRAPHIC:  # A CF checker wants only one variable of each standard name, and that is the axis.
        for key in {"lat", "lon"} & set(coords.coords):
            coords[key].attrs = {"long_name": coords[key].attrs.pop("standard_name")} | coords[key].attrs
    elif not {"lat", "lon"} <= set(coords.coords):
        for axis, (key, values) in enumerate(zip(("lat", "lon"), mesh.lon_lat()[::-1], strict=True)):
            found[key] = xr.Variable(DIMS, values, axis_attributes(GEOGRAPHIC, axis))
    return coords.assign_coords(found)


def mapping_name(coords: xr.Dataset) -> Hashable | None:
    return next((name for name, coord in coords.variables.items() if axes.is_mapping(coord)), None)


def _with_wkt(mapping: dict[Any, Any], crs: str, axis: xr.DataArray) -> dict[Any, Any]:
    """GDAL needs a WKT for a rotated pole with no radius. Where axes are in km, writers leave theirs in m."""
    wkt = _wkt_in_units(crs, str(axis.attrs.get("units", "m")))
    stale = () if wkt == _wkt_in_units(crs, "m") else axes.WKT_KEYS
    return {"crs_wkt": wkt} | {key: value for key, value in mapping.items() if key not in stale}


def _wkt_in_units(crs: str, axis_units: str) -> str:
    """Returns a coordinate system whose axes are in the same units as those of the file."""
    found = pyproj.CRS(crs).to_json_dict()
    if not is_angular(crs) and (metres := float(units.convert(np.ones(1), axis_units, "m", "The axes")[0])) != 1:
        projected = found.get("source_crs", found)  # A shift of datum wraps it.
        projected.pop("id", None)
        for axis in projected["coordinate_system"]["axis"]:
            axis["unit"] = {"type": "LinearUnit", "name": axis_units, "conversion_factor": metres}
    return pyproj.CRS.from_json_dict(found).to_wkt()


def _only_units(axis: xr.DataArray) -> dict[str, str]:
    return {"units": axis.attrs["units"]} if "units" in axis.attrs else {}


def _mesh_of(coords: xr.Dataset, shape: tuple[int, int]) -> Mesh | None:
    field = xr.DataArray(np.broadcast_to(np.int8(0), shape), dims=DIMS)
    try:
        mesh, dims = axes.find_mesh(coords, field, "the grid") or (None, ())
    except InputError:  # Networks need no coordinates, so those of a forecast's inputs may be of no use.
        return None
    if isinstance(mesh, Curvilinear):  # A regular grid may have 2-D coordinates too.
        lat, lon = (part if dims == DIMS else part.T for part in (mesh.lat, mesh.lon))
        if max(np.abs(lat - lat[:, :1]).max(), np.abs(wrap(lon - lon[:1])).max()) < 1e-5:
            return Rectilinear(GEOGRAPHIC, lat[:, 0], np.unwrap(lon[0], period=360))
    return mesh if dims == DIMS or isinstance(mesh, Curvilinear) else None
