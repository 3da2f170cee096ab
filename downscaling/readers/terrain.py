"""Reads elevation and the share of land onto a fine grid, from GeoTIFF tiles or from a model's own fields."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from downscaling import limits
from downscaling.cf import units
from downscaling.cf.declaration import Declaration
from downscaling.errors import InputError
from downscaling.geometry.grids import EARTH_RADIUS, Rectilinear, is_angular
from downscaling.geometry.regridding import LEAST_COVER, Regridder, finish, regridder
from downscaling.readers import archives, catalogue
from downscaling.readers.catalogue import Source
from downscaling.readers.rasters import open_raster, raster_grid
from downscaling.readers.records import Query

GRAVITY = 9.80665
WATER_CLASSES = (0, 80)  # In WorldCover the open sea has no class, and other water is class 80.
PIXELS_AT_ONCE = 2**24
HIGHEST_SEA, LOWEST, HIGHEST = 50.0, -11_500, 9000  # These heights are in m.


def read_terrain(
    elevation: Sequence[Source], land: Sequence[Source], grid: Rectilinear, method: str
) -> dict[str, np.ndarray]:
    """Returns `elevation` in m and `land_fraction`, each if it has files. Land cover ignores `method`."""
    fields = {}
    if elevation:
        total, cover, reach = _mosaic(elevation, grid, method, is_land=False)
        if (reach < LEAST_COVER).any():
            raise InputError(_uncovered(elevation, grid, reach < LEAST_COVER))
        fields["elevation"] = finish(total, cover)
    if land:
        total, _, reach = _mosaic(land, grid, method, is_land=True)
        # There are no tiles of open sea, so only the elevation can tell those from tiles that were forgotten.
        is_missed = (reach < LEAST_COVER) & (fields.get("elevation", 0) > HIGHEST_SEA)
        if is_missed.any() or not reach.any():
            raise InputError(_uncovered(land, grid, is_missed if is_missed.any() else reach == 0))
        fields["land_fraction"] = (total / np.maximum(reach, 1)).clip(0, 1)
    return {name: values.astype(np.float32) for name, values in fields.items()}


def tiles_in(path: Source) -> list[archives.Blob]:
    members = archives.unpack(archives.blob_of(path), catalogue.refuse) if isinstance(path, Path) else ()
    return [blob for kind, blob in members if kind == "geotiff"]


def _mosaic(paths: Sequence[Source], grid: Rectilinear, method: str, is_land: bool) -> np.ndarray:
    """Returns `[3, H, W]`: the weighted sum of the values, the sum of their weights, and that sum with gaps too."""
    sums = np.zeros((3, *grid.shape))
    for path in paths:
        tiles = tiles_in(path)
        parts = (part for tile in tiles for part in _tile(tile, grid, method, is_land))
        for to_grid, values in parts if tiles else _model_field(path, grid, method, is_land):
            if not is_land and ((values < LOWEST) | (values > HIGHEST)).any():
                raise InputError(
                    f"{path} has heights from {np.nanmin(values):g} to {np.nanmax(values):g} m. Declare its gaps as "
                    "nodata, or give the surface's elevation."
                )
            sums += *to_grid.sums(values), to_grid.cover
    return sums


def _tile(blob: archives.Blob, grid: Rectilinear, method: str, is_land: bool) -> Iterator[tuple[Regridder, np.ndarray]]:
    """Yields the needed window of a tile. Pixels far finer than the cells are first averaged in blocks."""
    with open_raster(blob) as tile:
        pixels, is_classes = raster_grid(tile, blob.name), is_land and tile.dtypes[0] == "uint8"
        method = "conservative" if is_classes else method
        ratio = _cell_metres(grid) / _cell_metres(pixels)
        size = _block_size(pixels, ratio) if method == "conservative" else 1
        needed = min(math.prod(pixels.shape), math.prod(grid.shape) * ratio**2) // size**2
        limits.require_at_most(int(needed), limits.MOST_PIXELS_IN_REGION, "pixels in the region", blob.name)
        y, x = (axis.reshape(-1, size).mean(axis=1) for axis in (pixels.y, pixels.x))
        blocks = Rectilinear(pixels.crs, y, x, (pixels.step[0] * size, pixels.step[1] * size))
        to_grid = regridder.__wrapped__(blocks, grid, method)
        (top, bottom), (left, right) = ((part.start * size, part.stop * size) for part in to_grid.window)
        height, strips = size * max(1, PIXELS_AT_ONCE // (size * max(right - left, 1))), []
        for row in range(top, bottom, height):
            raw = tile.read(1, window=((row, min(row + height, bottom)), (left, right)))
            if is_classes and raw.max() == 1:
                raise InputError(
                    f"{blob.name} is a mask, but bytes are taken for WorldCover's classes. Save it as float32."
                )
            if is_classes:
                values = (raw != WATER_CLASSES[0]) & (raw != WATER_CLASSES[1])
            else:
                values = np.where(raw == tile.nodata, np.nan, raw * tile.scales[0] + tile.offsets[0])
            rows = values.reshape(-1, size, right - left).sum(axis=1, dtype=np.uint16 if is_classes else float)
            strips.append(rows.reshape(len(rows), -1, size).sum(axis=2) / size**2)
        if strips:
            yield to_grid, np.concatenate(strips)


def _cell_metres(grid: Rectilinear) -> float:
    return abs(np.diff(grid.edges[0]).mean()) * (math.radians(EARTH_RADIUS) if is_angular(grid.crs) else 1)


def _block_size(pixels: Rectilinear, ratio: float) -> int:
    """Returns a side of at most a quarter of a cell. It divides tile and cell, so that aligned grids stay exact."""
    common = math.gcd(*pixels.shape, round(ratio) if abs(ratio - round(ratio)) < 1e-6 else 0)
    return max(size for size in range(1, max(1, min(int(ratio / 4 + 1e-6), 2**15)) + 1) if common % size == 0)


def _model_field(path: Source, grid: Rectilinear, method: str, is_land: bool) -> Iterator[tuple[Regridder, np.ndarray]]:
    names = ("lsm", "sftlf") if is_land else ("z", "orog", "surface_altitude")
    if not (record := next(catalogue.scan(path, Query(frozenset(names), most_times=1)), None)):
        raise catalogue.missing_field([path], names[0], Declaration())
    to_grid = regridder(record.grid, grid, method)
    values, given = record.load(to_grid.window), record.units
    if units.converts(given, "m2 s-2"):
        values, given = units.convert(values, given, "m2 s-2", record.source) / GRAVITY, "m"
    yield to_grid, units.convert(values, given, "1" if is_land else "m", f"{record.name!r} in {record.source}")


def _uncovered(paths: Sequence[Source], grid: Rectilinear, cells: np.ndarray) -> str:
    lon, lat = (part[cells] for part in grid.lon_lat())
    area = f"lat {lat.min():.2f} to {lat.max():.2f}, lon {lon.min():.2f} to {lon.max():.2f}"
    return f"With {archives.mention(paths)}, part of the region is uncovered, within {area}. Add the tiles for it."
