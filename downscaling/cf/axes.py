"""The axes of a dataset other than time: its grid, its ensemble members and its pressure levels.

It also writes grid coordinates that CF tools and GDAL understand.
"""

import re
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyproj
import xarray as xr
from cf_xarray.criteria import coordinate_criteria

from downscaling.cf import units
from downscaling.errors import InputError
from downscaling.geometry import grids
from downscaling.geometry.grids import GEOGRAPHIC, Curvilinear, Grid, Rectilinear, Reduced, is_angular, transform, wrap
from downscaling.limits import require_shape

# These identify axes that lack CF's attributes. Any word of a name may match, as in "lat_2" or "south_north".
AXIS_WORDS = {
    "y": {"y", "lat", "latitude", "rlat", "north", "northing", "j", "nj", "ny", "yc", "row"},
    "x": {"x", "lon", "longitude", "rlon", "east", "easting", "i", "ni", "nx", "xc", "col", "column"},
}
ANGLE_WORDS = {
    "lat": {"lat", "lats", "latitude", "latitudes", "xlat"},
    "lon": {"lon", "lons", "longitude", "longitudes", "xlong"},
}
_ROTATED_WORDS = {"grid", "rlat", "rlon"}
WKT_KEYS = ("crs_wkt", "spatial_ref")
LARGEST_FALSE_ORIGIN = 2e7  # The unit is m.
AGREEING_CELLS = 0.25  # A grid mapping may put cells this many cell widths from their latitudes and longitudes.
DATUM_SHIFT = 300.0  # The unit is m. Latitudes are often given on a datum other than WGS 84.

DIMS = ("y", "x")
MAPPING = "crs"
MAPPING_NAME = {"long_name": "coordinate reference system"}
_DEGREES = "degrees_north", "degrees_east"

MEMBER_DIMS = ("ensemble_member", "number", "realization", "member")
MEMBER_ATTRIBUTES = ("variant_label", "driving_variant_label", "driving_model_ensemble_member")
MODEL_ATTRIBUTES = ("driving_source_id", "driving_model_id", "source_id", "model_id")  # CORDEX and CMIP use these.

Places = dict[str, dict[Hashable, int]]  # Maps each label to its index along its dimension, if there is one.


def angle_of(dataset: xr.Dataset, name: Hashable) -> str | None:
    """Returns "lat" or "lon" for a geographic coordinate, and None for any other, including a rotated one."""
    found = dataset.variables[name]
    if found.dtype.kind not in "iuf" or _ROTATED_WORDS & words(name, found.attrs.get("standard_name")):
        return None
    for kind, long in ("lat", "latitude"), ("lon", "longitude"):
        is_marked = _meets(found, long, ("standard_name", "units"))
        if name in dataset.coords or found.ndim == 1:
            is_named = bool(ANGLE_WORDS[kind] & words(name)) and not words(name) & {"bnds", "bounds"}
            if is_marked or is_named:
                return kind
        elif str(name).lower().removesuffix("_coarse") in ANGLE_WORDS[kind] or (is_marked and _is_plain(dataset, name)):
            return kind
    return None


def axes_of(dataset: xr.Dataset, dim: Hashable) -> set[str]:
    """Returns which of "y" and "x" a dimension may be, from its name or else from its coordinates' attributes."""
    if by_name := {axis for axis in AXIS_WORDS if AXIS_WORDS[axis] & words(dim)}:
        return by_name
    along = [name for name, found in dataset.variables.items() if found.dims == (dim,)]
    marked = {axis for axis in AXIS_WORDS for name in along if _meets(dataset.variables[name], axis.upper())}
    return marked | {{"lat": "y", "lon": "x"}[kind] for name in along if (kind := angle_of(dataset, name))}


def find_places(dataset: xr.Dataset, field: xr.DataArray) -> dict[str, Hashable]:
    """Returns the names of a field's latitude and longitude under the keys "lat" and "lon", if it has them."""
    fitting = {name: v for name, v in dataset.variables.items() if 0 < v.ndim < 3 and set(v.dims) <= set(field.dims)}
    names = sorted(fitting, key=lambda name: (-fitting[name].ndim, name in ("lat", "lon"), name in field.coords))
    return {kind: name for name in names if (kind := angle_of(dataset, name))}  # The last of each kind is kept.


def is_mapping(variable: xr.Variable | xr.DataArray) -> bool:
    return bool({"grid_mapping_name", *WKT_KEYS} & variable.attrs.keys()) and variable.size == 1


def find_mapping(dataset: xr.Dataset, field: xr.DataArray) -> Hashable | None:
    """Returns the name of a field's grid mapping. Tools often drop the attribute that names it."""
    mappings = [name for name, variable in dataset.variables.items() if is_mapping(variable)]
    text = str(field.attrs.get("grid_mapping") or field.encoding.get("grid_mapping") or "")
    named = [name for name in re.findall(r"(\S+):", text) or [text.strip()] if name in mappings]  # As in "crs: x y".
    named.sort(key=lambda name: str(dataset[name].attrs.get("grid_mapping_name")) == "latitude_longitude")
    return next(iter(named), mappings[0] if len(mappings) == 1 and not text else None)


def find_grid(dataset: xr.Dataset, field: xr.DataArray, source: str) -> tuple[Grid, tuple[Hashable, ...]] | None:
    """Returns the grid of a field and its dimensions, or None if the field is not on a grid."""
    places = [dataset.variables[name] for _, name in sorted(find_places(dataset, field).items())]
    places = places if len(places) == 2 and places[0].ndim == places[1].ndim else []
    if places:
        require_shape([*(dict(places[0].sizes) | dict(places[1].sizes)).values()], source)
    if places and places[0].ndim == 1:
        return _of_series(places[0], places[1], source)
    mapped = _mapped(dataset, field, source)
    if not places or set(places[0].dims) != set(places[1].dims):
        return mapped
    dims = mapped[1] if mapped and set(mapped[1]) == set(places[0].dims) else places[0].dims
    # Where the two disagree, CF makes the latitudes and longitudes the true ones. Real files have mappings that lack
    # the model's radius of the Earth, or that name the pole of another domain.
    if min(places[0].shape) < 2 or (mapped and _agrees(mapped[0], *(place.transpose(*dims) for place in places))):
        return mapped
    lat, lon = (place.transpose(*dims).values.astype(float) for place in places)
    if not np.isfinite(lat + lon).all():
        raise InputError(f"{source} has gaps in its latitudes or longitudes. Fill them, or give it a grid mapping.")
    return Curvilinear(lat, lon), dims


def spacing_in_degrees(dataset: xr.Dataset) -> float:
    """Returns the longest step along the dataset's 1-D latitudes and longitudes, or 0 if it has none."""
    series = [v for name, v in dataset.variables.items() if v.ndim == 1 and v.size > 1 and angle_of(dataset, name)]
    return max((abs(float(axis.values[1] - axis.values[0])) for axis in series), default=0.0)


def words(*texts: object) -> set[str]:
    """Returns the words of some names, in lower case."""
    return {word for text in texts for word in re.findall("[a-z]+", str(text).lower())}


def crs_of(mapping: Mapping[Hashable, Any], metres: float, source: str) -> str:
    """Returns the coordinate system of a grid mapping, in metres. `metres` is the length of the unit of its axes."""
    kind = str(mapping.get("grid_mapping_name", ""))
    plain = {str(key): value for key, value in mapping.items() if key not in WKT_KEYS}
    try:
        if not kind:  # CF has no name for some projections, such as Web Mercator.
            found = pyproj.CRS.from_wkt(next(str(mapping[key]) for key in WKT_KEYS if key in mapping))
            if found.is_derived if found.is_geographic else found.axis_info[0].unit_name != "metre":
                raise ValueError("it has only a WKT, which is not in metres")
            return GEOGRAPHIC if found.is_geographic else found.to_wkt()
        if kind == "latitude_longitude":
            return GEOGRAPHIC
        if kind == "rotated_latitude_longitude":  # The radius of a model's sphere does not change its latitudes.
            pole = (float(mapping[f"grid_north_pole_{part}"]) for part in ("latitude", "longitude"))
            turn = float(mapping.get("north_pole_grid_longitude", 0))
            return grids.rotated_pole(*pole, turn)  # type: ignore[call-arg]
        # CF gives the false origin in the unit of the axes, but some files give it in metres anyway.
        origin = {key: metres * float(plain[key]) for key in plain if key in ("false_easting", "false_northing")}
        plain |= origin if max(map(abs, origin.values()), default=0) < LARGEST_FALSE_ORIGIN else {}
        place = [plain.get(key) for key in ("longitude_of_central_meridian", "false_easting", "false_northing")]
        if kind == "transverse_mercator" and place == [-2, 400_000, -100_000]:
            return grids.BRITISH_NATIONAL_GRID
        return pyproj.CRS.from_cf(plain).to_wkt()
    except (KeyError, TypeError, ValueError, pyproj.exceptions.CRSError) as error:
        raise InputError(f"The grid mapping of {source} is incomplete ({error}). Give it CF's attributes.") from error


def _meets(variable: xr.Variable, role: str, keys: tuple[str, ...] = ("standard_name", "axis")) -> bool:
    return any(str(variable.attrs.get(key)) in coordinate_criteria[role][key] for key in keys)


def _is_plain(dataset: xr.Dataset, name: Hashable) -> bool:
    """Returns whether a variable is on the two dimensions of a grid. That excludes bounds, also in degrees."""
    dims = dataset.variables[name].dims
    return len(dims) == 2 and all(words(dim) & (AXIS_WORDS["y"] | AXIS_WORDS["x"]) for dim in dims)


def _of_series(lat: xr.Variable, lon: xr.Variable, source: str) -> tuple[Grid, tuple[Hashable, ...]] | None:
    y, x = _values(lat), _values(lon)
    if lat.dims != lon.dims:
        return _rectilinear(GEOGRAPHIC, y, x, source), lat.dims + lon.dims
    starts = np.flatnonzero(np.diff(y, prepend=np.nan))
    grid = Reduced(y[starts], np.diff(starts, append=len(y)))
    return (grid, lat.dims) if len(starts) > 1 and np.allclose(grid.centres()[0], x % 360, atol=1e-3) else None


def _mapped(dataset: xr.Dataset, field: xr.DataArray, source: str) -> tuple[Rectilinear, tuple[Hashable, ...]] | None:
    """Returns the grid that the field's grid mapping and its axes make, if it has both."""
    series = {name: v for name, v in dataset.variables.items() if v.ndim == 1 and v.dims[0] in field.dims}
    found = [
        next((v for name, v in series.items() if v.dtype.kind in "iuf" and _is_axis(name, v, axis)), None)
        for axis in AXIS_WORDS
    ]
    if (name := find_mapping(dataset, field)) is None or found[0] is None or found[1] is None:
        return None
    require_shape([found[0].size, found[1].size], source)
    mapping, scale = dataset[name].attrs, 1.0
    if not is_angular(crs := crs_of(mapping, scale, source)):
        scale = float(units.convert(np.ones(1), str(found[1].attrs.get("units", "m")), "m", f"The axes of {source}")[0])
        crs = crs if scale == 1 else crs_of(mapping, scale, source)  # PROJ is slow to build one.
    grid = _rectilinear(crs, scale * _values(found[0]), scale * _values(found[1]), source)
    return grid, found[0].dims + found[1].dims


def _is_axis(name: Hashable, variable: xr.Variable, axis: str) -> bool:
    is_named = bool(AXIS_WORDS[axis] & words(name)) and (variable.dims == (name,) or len(words(name)) == 1)
    return is_named or _meets(variable, axis.upper())


def _agrees(grid: Rectilinear, lat: xr.Variable, lon: xr.Variable) -> bool:
    """Returns whether a sample of a grid's cells lie at the given latitudes and longitudes."""
    rows, columns = (np.unique(np.linspace(0, side - 1, 5).astype(int)) for side in grid.shape)
    x, y = (place[rows, columns].values.astype(float) for place in (lon, lat))
    x, y = transform(x, y, GEOGRAPHIC, grid.crs)
    across, slack = x - grid.x[columns], DATUM_SHIFT
    if is_angular(grid.crs):
        across, slack = wrap(across), slack / 111_000
    distance = np.fmax.reduce(np.hypot(across, y - grid.y[rows, None]), axis=None, initial=0)
    cell = max(np.abs(np.diff(axis)).max(initial=0) for axis in (grid.y, grid.x))
    return bool(distance <= slack + AGREEING_CELLS * cell)


def _values(axis: xr.Variable) -> np.ndarray:
    """Returns an axis in float64. A float32 value such as 0.100000001 becomes the decimal that was meant, 0.1."""
    values = axis.values
    return (values.astype(str) if values.dtype == np.float32 else values).astype(float)


def _rectilinear(crs: str, y: np.ndarray, x: np.ndarray, source: str) -> Rectilinear:
    x = np.unwrap(x, period=360) if is_angular(crs) else x  # A region that crosses Greenwich may have 359, 0, 1.
    if not all(len(axis) and ((np.diff(axis) > 0).all() or (np.diff(axis) < 0).all()) for axis in (y, x)):
        raise InputError(f"The coordinates of {source} are empty or out of order. Sort them.")
    return Rectilinear(crs, y, x)


def mapping_attributes(crs: str) -> dict[str, Any]:
    """Returns the attributes of the CF grid mapping for a coordinate system."""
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


def grid_coordinates(grid: Rectilinear, dims: tuple[str, str] = DIMS) -> dict[Hashable, xr.Variable]:
    """Returns the two axes of a grid, under the names of their dimensions, and its grid mapping."""
    found: dict[Hashable, xr.Variable] = {MAPPING: xr.Variable((), np.int32(0), mapping_attributes(grid.crs))}
    for axis, (dim, values) in enumerate(zip(dims, (grid.y, grid.x), strict=True)):
        found[dim] = xr.Variable(dim, values, axis_attributes(grid.crs, axis) | {"axis": "YX"[axis]})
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
    grid, name = _grid_of(coords, shape), mapping_name(coords)
    if name is not None:
        coords[name].attrs = MAPPING_NAME | coords[name].attrs
    is_regular = isinstance(grid, Rectilinear) and grid.crs == GEOGRAPHIC
    usual = "latitude_longitude" if is_regular else ""  # This is the default for a mapping that has only a WKT.
    is_mapped = name is not None and coords[name].attrs.get("grid_mapping_name", usual) != "latitude_longitude"
    if isinstance(grid, Curvilinear) and name is not None and set(DIMS) <= set(coords.coords):
        return coords.drop_vars([name])  # It contradicts the latitudes and longitudes, and GDAL would believe it.
    if not isinstance(grid, Rectilinear) or (grid.crs != GEOGRAPHIC) != is_mapped:
        return coords
    found = grid_coordinates(grid)
    if name is not None:
        own, complete = coords[name].attrs, found.pop(MAPPING).attrs
        coords[name].attrs = _with_wkt(own, grid.crs, coords["x"]) if is_mapped else complete | own
    for dim in DIMS if is_mapped else ():  # The user's grid mapping needs the user's units.
        if dim in coords and not is_angular(grid.crs):
            found[dim] = xr.Variable(dim, coords[dim].values, found[dim].attrs | _only_units(coords[dim]))
    if grid.crs == GEOGRAPHIC:  # A CF checker wants only one variable of each standard name, and that is the axis.
        for key in {"lat", "lon"} & set(coords.coords):
            coords[key].attrs = {"long_name": coords[key].attrs.pop("standard_name")} | coords[key].attrs
    elif not {"lat", "lon"} <= set(coords.coords):
        for axis, (key, values) in enumerate(zip(("lat", "lon"), grid.lon_lat()[::-1], strict=True)):
            found[key] = xr.Variable(DIMS, values, axis_attributes(GEOGRAPHIC, axis))
    return coords.assign_coords(found)


def mapping_name(coords: xr.Dataset) -> Hashable | None:
    return next((name for name, coord in coords.variables.items() if is_mapping(coord)), None)


def _with_wkt(mapping: dict[Any, Any], crs: str, axis: xr.DataArray) -> dict[Any, Any]:
    """Adds a WKT, which GDAL needs for a rotated pole with no radius. It replaces a WKT in m if axes are in km."""
    wkt = _wkt_in_units(crs, str(axis.attrs.get("units", "m")))
    stale = () if wkt == _wkt_in_units(crs, "m") else WKT_KEYS
    return {"crs_wkt": wkt} | {key: value for key, value in mapping.items() if key not in stale}


def _wkt_in_units(crs: str, axis_units: str) -> str:
    """Returns a coordinate system whose axes are in the same units as those of the file."""
    found = pyproj.CRS(crs).to_json_dict()
    if not is_angular(crs) and (metres := float(units.convert(np.ones(1), axis_units, "m", "The axes")[0])) != 1:
        projected = found.get("source_crs", found)  # A datum shift wraps the projected system in another.
        projected.pop("id", None)
        for axis in projected["coordinate_system"]["axis"]:
            axis["unit"] = {"type": "LinearUnit", "name": axis_units, "conversion_factor": metres}
    return pyproj.CRS.from_json_dict(found).to_wkt()


def _only_units(axis: xr.DataArray) -> dict[str, str]:
    return {"units": axis.attrs["units"]} if "units" in axis.attrs else {}


def _grid_of(coords: xr.Dataset, shape: tuple[int, int]) -> Grid | None:
    field = xr.DataArray(np.broadcast_to(np.int8(0), shape), dims=DIMS)
    try:
        grid, dims = find_grid(coords, field, "the grid") or (None, ())
    except InputError:  # Networks need no coordinates, so a forecast's inputs may have unusable ones.
        return None
    if isinstance(grid, Curvilinear):  # A regular grid may have 2-D coordinates too.
        lat, lon = (part if dims == DIMS else part.T for part in (grid.lat, grid.lon))
        if max(np.abs(lat - lat[:, :1]).max(), np.abs(wrap(lon - lon[:1])).max()) < 1e-5:
            return Rectilinear(GEOGRAPHIC, lat[:, 0], np.unwrap(lon[0], period=360))
    return grid if dims == DIMS or isinstance(grid, Curvilinear) else None


def member_names(dataset: xr.Dataset | xr.DataArray) -> list[Hashable]:
    """Returns the dimensions and scalar coordinates that hold members, by their names or their standard name."""
    marked = [key for key, coord in dataset.coords.items() if coord.attrs.get("standard_name") == "realization"]
    names = dict.fromkeys(["input_member", *MEMBER_DIMS, "member_id", "ens", *marked])
    present = dataset.variables if isinstance(dataset, xr.Dataset) else dataset.coords
    return [key for key in names if key in dataset.dims or (key in present and not dataset[key].dims)]


def find_members(dataset: xr.Dataset, field: xr.DataArray | xr.Dataset) -> Places:
    """Returns the index of each member of a field, by label. A single member with no label gets the label ""."""
    if not (names := member_names(field)):
        return {next((str(dataset.attrs[key]) for key in MEMBER_ATTRIBUTES if key in dataset.attrs), ""): {}}
    # ECMWF's converters leave `number` at 0 in files whose members are under another name.
    coord = max((field[name] for name in names), key=lambda coord: (coord.size, labels_of(coord.values) != ["0"]))
    return {label: dict.fromkeys(coord.dims, n) for n, label in enumerate(labels_of(coord.values))}


def labels_of(values: Any) -> list[str]:
    """Returns labels as text, in which member 3 and member 3.0 are equal."""
    return [f"{label:g}" if isinstance(label, float) else str(label) for label in np.atleast_1d(values).tolist()]


def member_order(member: str) -> tuple[int, str]:
    """Returns a sort key that puts member "2" before member "10"."""
    return len(member), member


def member_coordinate(members: Sequence[str]) -> np.ndarray:
    return np.array(members, int if all(member.isdigit() for member in members) else str)


def find_levels(field: xr.DataArray) -> Places:
    """Returns the index of each pressure level, by its value in hPa. A field without levels has one, labelled ""."""
    for key, coord in field.coords.items():
        given = str(coord.attrs.get("units", "hPa" if key == "level" and coord.max() > 137 else ""))
        if coord.ndim <= 1 and coord.dtype.kind in "iuf" and given and units.converts(given, "hPa"):
            pressures = units.convert(np.atleast_1d(coord.values).astype(float), given, "hPa", str(key))
            return {f"{pressure:.5g}": dict.fromkeys(coord.dims, n) for n, pressure in enumerate(pressures)}
    return {"": {}}


def model_names(attributes: Mapping[Hashable, Any]) -> dict[str, str]:
    """Returns the attributes of a file that say which climate model made it."""
    return {key: str(attributes[key]) for key in (*MODEL_ATTRIBUTES, "source") if attributes.get(key) is not None}


def other_model(names: Mapping[str, str], others: Mapping[str, str]) -> tuple[str, str] | None:
    """Returns the two models' names if the `model_names` of two files show that they differ."""
    # CMIP5's model_id is CMIP6's source_id. The free text of `source` counts only where one file has no such name.
    for keys in MODEL_ATTRIBUTES[:2], MODEL_ATTRIBUTES[2:], ("source",):
        first, second = (next((one[key] for key in keys if key in one), None) for one in (names, others))
        if first and second and _model_words(first) != _model_words(second):
            return first, second
        if first and second and keys != MODEL_ATTRIBUTES[:2]:
            return None
    texts = [(a, b) for a in names.values() for b in others.values()]  # They use different attributes.
    pairs = [sorted(map(_model_words, pair), key=len) for pair in texts]
    return None if any(shorter in longer for shorter, longer in pairs) else next(iter(texts), None)


def _model_words(text: str) -> str:
    """Returns a model's name without scenarios, years and members, which differ between the files of one model."""
    varying = r"\b(historical|hist|future|(rcp|ssp)[\s\d.-]*|r\d+i\d+p\d+(f\d+)?|(1[89]|2[0-3])\d\d)\b"
    return re.sub(r"[\W_]", "", re.sub(varying, "", text.lower().replace("_", " ")))
