"""The grid of a GRIB message."""

import functools
from typing import Any

import numpy as np

from downscaling.cf.limits import require_at_most, require_shape
from downscaling.errors import InputError
from downscaling.geometry.meshes import GEOGRAPHIC, Curvilinear, Mesh, Rectilinear, Reduced, rotated_pole
from downscaling.readers import grib_decoder
from downscaling.readers.archives import Blob
from downscaling.readers.grib_decoder import Stretch, call
from downscaling.readers.records import Damaged

# Stage IV's own. GRIB1 rounds its step and names another radius, which moves cells by up to 4 km.
HRAP = Rectilinear(
    "+proj=stere +lat_0=90 +lat_ts=60 +lon_0=-105 +R=6371200",
    -7_617_605 + 4762.5 * np.arange(881),
    -1_902_531 + 4762.5 * np.arange(1121),
)
NCEP = 7
MOST_GAUSSIAN_ROWS = 16_000  # Their latitudes take the square of that to compute. The IFS has 2,560.
_PLACING = (
    "numberOfDataPoints Ni Nj N angleOfRotationInDegrees jPointsAreConsecutive alternativeRowScanning iScansNegatively "
    "latitudeOfFirstGridPointInDegrees latitudeOfLastGridPointInDegrees latitudeOfSouthernPoleInDegrees "
    "longitudeOfFirstGridPointInDegrees longitudeOfLastGridPointInDegrees longitudeOfSouthernPoleInDegrees"
)

Keys = dict[str, Any]  # None for a key that a message lacks.
_meshes: dict[str, Mesh] = {}


def find_mesh(message: Stretch, keys: Keys, blob: Blob) -> Mesh:
    """Returns the grid of a message whose `keys` include its centre, its gridType and md5GridSection."""
    if (digest := keys["md5GridSection"]) not in _meshes:
        _meshes[digest] = _mesh(message, keys | call(grib_decoder.keys, message, _PLACING), blob)
    return _meshes[digest]


def _mesh(message: Stretch, keys: Keys, blob: Blob) -> Mesh:
    kind, shape, cells = keys["gridType"], (keys["Nj"], keys["Ni"]), keys["numberOfDataPoints"]
    array = functools.partial(call, grib_decoder.array, message)
    require_at_most(2 * (keys["N"] or 0), MOST_GAUSSIAN_ROWS, "Gaussian latitudes", blob.name)
    if kind == "reduced_gg" and (counts := array("pl")).sum() == cells and len(counts) == 2 * keys["N"]:
        require_shape((1, cells), blob.name)
        if counts.min() < 1:
            raise Damaged(blob.name, "a row of its grid is empty")
        return Reduced(call(grib_decoder.gaussian_latitudes, message), counts.astype(int))
    if keys["angleOfRotationInDegrees"]:  # Libraries disagree on its direction, and no product in use has one.
        raise InputError(f"{blob.name} is on a grid that is turned about its rotated pole. Regrid it first.")
    if kind.startswith("reduced") or None in shape or keys["jPointsAreConsecutive"] or keys["alternativeRowScanning"]:
        raise InputError(
            f"{blob.name} is spectral, icosahedral, a part of a reduced grid, or otherwise not in rows ({kind}). Ask "
            "its provider for a regular grid, or regrid it with CDO."
        )
    if shape[0] * shape[1] != cells:
        raise Damaged(blob.name, f"its grid of {shape[0]}x{shape[1]} has {cells} cells")
    require_shape(shape, blob.name)
    if kind == "polar_stereographic" and shape == HRAP.shape and keys["centre"] == NCEP:
        return HRAP
    if kind in ("regular_ll", "rotated_ll", "regular_gg"):
        return _regular(keys, array("distinctLatitudes") if kind == "regular_gg" else None)
    return Curvilinear(array("latitudes").reshape(shape), array("longitudes").reshape(shape))


def _regular(keys: Keys, uneven_latitudes: np.ndarray | None) -> Rectilinear:
    (first_y, last_y), (first_x, last_x) = (
        [keys[f"{axis}Of{end}GridPointInDegrees"] for end in ("First", "Last")] for axis in ("latitude", "longitude")
    )
    y = np.linspace(first_y, last_y, keys["Nj"])
    if uneven_latitudes is not None:
        y = np.sort(uneven_latitudes)[:: 1 if first_y < last_y else -1]
    direction = -1 if keys["iScansNegatively"] else 1
    x = first_x + direction * np.linspace(0, (direction * (last_x - first_x)) % 360 or 360, keys["Ni"])
    if keys["gridType"] != "rotated_ll":
        return Rectilinear(GEOGRAPHIC, y, x)
    south_pole = keys["latitudeOfSouthernPoleInDegrees"], keys["longitudeOfSouthernPoleInDegrees"]
    return Rectilinear(rotated_pole(-south_pole[0], south_pole[1] + 180), y, x)
