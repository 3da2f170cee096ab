"""The two nested grids of a paired dataset."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from downscaling.cf import units
from downscaling.cf.axes import georeferenced, is_mapping
from downscaling.data.schema import COARSE, FINE, LAT_LON, TARGET
from downscaling.errors import InputError
from downscaling.limits import LARGEST_FACTOR, MOST_FINE_CELLS

KM_PER_DEGREE = 111.2


@dataclasses.dataclass(frozen=True)
class NestedGrid:
    """A fine grid, and the coarse grid that it subdivides.

    In the *network orientation*, rows run south to north and columns west to east, whatever their order in the file.
    """

    shape: tuple[int, int]
    coarse_shape: tuple[int, int]
    reversed_dims: tuple[str, ...]
    coords: xr.Dataset  # The coordinates of both grids and any grid mapping, as the file has them.

    @property
    def factor(self) -> int:
        return self.shape[0] // self.coarse_shape[0]

    def describe(self) -> str:
        """Returns the shape and the ranges of the coordinates, as text for a message."""
        names = [name for name in LAT_LON if name in self.coords] or [n for n in FINE + COARSE if n in self.coords]
        ranges = [f"{name} {float(self.coords[name].min()):g} to {float(self.coords[name].max()):g}" for name in names]
        return ", ".join([f"{self.shape[0]}x{self.shape[1]} cells", *ranges])

    def lat_lon(self, coarse: bool = False) -> np.ndarray | None:
        """Returns `[2, H, W]` in the network orientation, or None. Longitudes do not jump at the date line."""
        names = LAT_LON[2:] if coarse else LAT_LON[:2]
        if not set(names) <= set(self.coords.coords):
            return None
        sizes = dict(zip(COARSE if coarse else FINE, self.coarse_shape if coarse else self.shape, strict=True))
        lat, lon = (self.coordinate(name).set_dims(sizes).values for name in names)
        return np.stack([lat, unwrapped(lon)]) if np.isfinite(lat + lon).any() else None

    @functools.cached_property
    def bounds(self) -> tuple[float, ...] | None:
        """The south, north, west and east limits of the cells' centres."""
        places = self.lat_lon()
        return None if places is None else tuple(float(end(part)) for part in places for end in (np.nanmin, np.nanmax))

    @functools.cached_property
    def cell_size(self) -> float | None:
        """The longer side of a typical fine cell in km, or None if the coordinates do not tell."""
        for is_coarse, dims in (False, FINE), (True, COARSE):
            if (places := self.lat_lon(is_coarse)) is not None:
                stride = slice(None, None, max(1, min(places.shape[1:]) // 32))
                scale = KM_PER_DEGREE * np.stack([np.ones_like(places[0]), np.cos(np.radians(places[0]))])
                steps = [np.diff(places, axis=axis) * np.delete(scale, 0, axis) for axis in (1, 2)]
                sides = [np.hypot(*step[:, stride, stride]) for step in steps]
            else:
                axes = (self.coords[dim] for dim in dims if dim in self.coords)
                lengths = ((axis.values.astype(float), str(axis.attrs.get("units", "1"))) for axis in axes)
                lengths = ((a * KM_PER_DEGREE, "km") if u.startswith("degree") else (a, u) for a, u in lengths)
                sides = [np.abs(np.diff(units.convert(a, u, "km", ""))) for a, u in lengths if units.converts(u, "km")]
            if found := [float(np.nanmedian(side)) for side in sides if np.isfinite(side).any()]:
                return max(found) / (self.factor if is_coarse else 1)
        return None

    def may_overlap(self, bounds: Sequence[float] | None) -> bool:
        if not (self.bounds and bounds):
            return True
        mine, theirs = np.reshape(self.bounds, (2, 2)), np.reshape(bounds, (2, 2))
        apart = np.abs(difference("lon", mine.mean(axis=1) - theirs.mean(axis=1)))
        return bool((apart <= (np.ptp(mine, axis=1) + np.ptp(theirs, axis=1)) / 2).all())

    def orient(self, field: xr.DataArray) -> xr.DataArray:
        """Returns a field of the file in the network orientation."""
        return field.isel({dim: slice(None, None, -1) for dim in self.reversed_dims if dim in field.dims})

    def fine_coordinates(self) -> xr.Dataset:
        """Returns the coordinates of the fine grid, completed so that other programs can georeference it."""
        coords = self.coords.drop_dims(COARSE, errors="ignore").copy()
        for dim, coarse_dim, name in zip(FINE, COARSE, ("lat", "lon"), strict=True):
            for key in {name, dim} if dim not in self.coords.dims else ():  # Inputs may have only the coarse grid's.
                coarse = self.coords.variables.get(f"{key}_coarse")
                if coarse is not None and coarse.dims == (coarse_dim,) and coarse.size > 1 and "units" in coarse.attrs:
                    centres = np.unwrap(coarse.values.astype(float), period=360) if key == "lon" else coarse.values
                    padded = np.pad(centres, 1, "reflect", reflect_type="odd")
                    cells = np.arange(coarse.size * self.factor)
                    places = np.interp((cells + 0.5) / self.factor + 0.5, np.arange(len(padded)), padded)
                    coords.coords[key] = dim, places, coarse.attrs
        for coordinate in coords.coords.values():
            # Bounds are not carried over, and Zarr has kinds of attribute that NetCDF lacks.
            kept = {k: v for k, v in coordinate.attrs.items() if np.asarray(v, object).ndim < 2 and k != "bounds"}
            coordinate.attrs = {k: v for k, v in kept.items() if np.asarray(v).dtype.kind in "iufSU"}
        return georeferenced(coords, self.shape)

    def restore(self, fields: np.ndarray) -> np.ndarray:
        """Flips fine `[..., y, x]` arrays from the network orientation back to that of the file."""
        down, across = (-1 if dim in self.reversed_dims else 1 for dim in FINE)
        return fields[..., ::down, ::across]

    def matches(self, other: "NestedGrid") -> bool | None:
        """Returns whether both have the same cells, or None if they have one shape and no coordinates to compare."""
        if (self.shape, self.coarse_shape) != (other.shape, other.coarse_shape):
            return False
        shared = set(self.coords.coords) & set(other.coords.coords)
        if names := shared & set(LAT_LON) or shared & {*FINE, *COARSE}:
            return all(_is_near(str(name), self.coordinate(name), other.coordinate(name), cells=0.01) for name in names)
        if (mine := self._centres()) is None or (theirs := other._centres()) is None:
            return None
        both = zip(("lat", "lon"), mine, theirs, strict=True)
        return all(_is_near(name, xr.Variable(COARSE, a), xr.Variable(COARSE, b), cells=0.25) for name, a, b in both)

    def has_fine_cells_of(self, other: "NestedGrid") -> bool | None:
        """Returns whether the fine grids are the same, or None if they have one shape and no coordinates to compare."""
        if self.shape != other.shape:
            return False
        if (mine := self.lat_lon()) is not None and (theirs := other.lat_lon()) is not None:
            both = zip(("lat", "lon"), mine, theirs, strict=True)
            return all(_is_near(name, xr.Variable(FINE, a), xr.Variable(FINE, b), cells=0.01) for name, a, b in both)
        if all(_is_measured(grid.coords, dim) for grid in (self, other) for dim in FINE):
            return all(_is_near(dim, self.coordinate(dim), other.coordinate(dim), cells=0.01) for dim in FINE)
        return None

    def coordinate(self, name: Hashable) -> xr.Variable:
        """Returns a coordinate in the network orientation."""
        return self.orient(self.coords[name]).variable.astype(float)

    def _centres(self) -> np.ndarray | None:
        """Returns the latitudes and longitudes of the coarse cells, from whichever grid has coordinates."""
        if (fine := self.lat_lon()) is None:
            return self.lat_lon(coarse=True)
        return fine.reshape(2, self.coarse_shape[0], self.factor, -1, self.factor).mean(axis=(2, 4))


def find_grid(dataset: xr.Dataset, source: str, factor: int | None = None) -> NestedGrid:
    """Finds and checks the grids of `dataset`. Inputs with no fine field need the `factor` of their model."""
    if not all(dim in dataset.sizes for dim in COARSE):
        raise InputError(
            f"{source} has no grid of predictors among its dimensions {tuple(dataset.sizes)}. Name those of the "
            f"predictors {COARSE}, and those of any fine fields {FINE}."
        )
    coarse = (dataset.sizes["y_coarse"], dataset.sizes["x_coarse"])
    if all(dim in dataset.sizes for dim in FINE):
        fine = (dataset.sizes["y"], dataset.sizes["x"])
    elif factor:
        fine = (coarse[0] * factor, coarse[1] * factor)
    else:
        raise InputError(f"{source} has no fine grid. Add the observed rain, as {TARGET}(time, y, x).")
    _check_shapes(fine, coarse, source, factor)

    coords = {}
    for name, coord in dataset.coords.items():
        if is_mapping(coord):  # Only its attributes matter, and its type is often `char`.
            coords[name] = xr.Variable((), np.int32(0), coord.attrs)
        elif coord.dims and set(coord.dims) <= {*FINE, *COARSE} and coord.dtype.kind in "iuf":
            coords[name] = coord.variable
    grid = NestedGrid(fine, coarse, _reversed_dims(dataset), xr.Dataset(coords=coords).drop_encoding().load())
    _check_same_area(grid, source)
    return grid


def nearest_cells(is_gap: np.ndarray) -> np.ndarray:
    """Returns `[2, H, W]`: for each cell, the row and the column of the nearest cell that is not a gap."""
    from scipy import ndimage  # SciPy is slow to import, and most forecasts have no gaps.

    return ndimage.distance_transform_edt(is_gap, return_distances=False, return_indices=True)


def _check_shapes(fine: tuple[int, int], coarse: tuple[int, int], source: str, factor: int | None) -> None:
    shapes = f"{source} has a fine grid of {fine[0]}x{fine[1]} and a coarse grid of {coarse[0]}x{coarse[1]}"
    found = fine[0] // max(coarse[0], 1)
    if 0 in fine or fine != (coarse[0] * found, coarse[1] * found):
        raise InputError(
            f"{shapes}. The fine shape must be a whole multiple of the coarse one, the same along y and x. "
            "Crop the fine fields or pad them with NaN, or interpolate the predictors to a grid that nests."
        )
    if factor and found != factor:
        raise InputError(f"{shapes}: a factor of {found}, where the model's is {factor}. Regrid it to the model's.")
    if found > LARGEST_FACTOR or fine[0] * fine[1] > MOST_FINE_CELLS:
        raise InputError(
            f"{shapes}. The limits are a factor of {LARGEST_FACTOR} and {MOST_FINE_CELLS:,} cells. Use a smaller grid."
        )


def _reversed_dims(dataset: xr.Dataset) -> tuple[str, ...]:
    def descends(name: str, dim: str) -> bool | None:
        if name not in dataset.coords or dim not in dataset[name].dims or dataset[name].dtype.kind not in "iuf":
            return None
        steps = dataset[name].astype(float).diff(dim).values
        return bool(np.nansum(difference(name, steps)) < 0)  # Padding a dataset leaves NaN in its coordinates.

    backwards: dict[str, bool | None] = {}
    for fine_dim, coarse_dim, name in zip(FINE, COARSE, ("lat", "lon"), strict=True):
        fine, coarse = descends(name, fine_dim), descends(f"{name}_coarse", coarse_dim)
        # Plain y and x may be only indices. If both grids have them, they show whether the grids run the same way.
        plain = descends(fine_dim, fine_dim), descends(coarse_dim, coarse_dim)
        opposed = None not in plain and plain[0] != plain[1]
        if None in plain:
            fine = plain[0] if fine is None and _is_measured(dataset, fine_dim) else fine
            coarse = plain[1] if coarse is None and _is_measured(dataset, coarse_dim) else coarse
        if fine is None:
            fine = (plain[1] if plain[0] is None else plain[0]) if coarse is None else coarse != opposed
        backwards |= {fine_dim: fine, coarse_dim: bool(fine) != opposed if coarse is None else coarse}
    return tuple(dim for dim, is_reversed in backwards.items() if is_reversed)


def _is_measured(dataset: xr.Dataset, name: str) -> bool:
    """Returns whether the coordinate exists and holds positions, not just the indices of the cells."""
    if name not in dataset.coords or dataset[name].dtype.kind not in "iuf":
        return False
    places = dataset[name].values.astype(float)
    return "units" in dataset[name].attrs or bool((places % 1).any() or (np.abs(np.diff(places)) != 1).any())


def _check_same_area(grid: NestedGrid, source: str) -> None:
    for name in ("lat", "lon", *FINE):
        if name not in grid.coords or f"{name}_coarse" not in grid.coords:
            continue
        fine, coarse = grid.coordinate(name), grid.coordinate(f"{name}_coarse")
        are_measured = all(_is_measured(grid.coords, key) for key in (name, f"{name}_coarse"))
        if name in FINE and not (are_measured and fine.attrs.get("units") == coarse.attrs.get("units")):
            continue
        cells = np.ma.masked_invalid(fine.set_dims(dict(zip(FINE, grid.shape, strict=True))).values)
        centres = coarse.set_dims(dict(zip(COARSE, grid.coarse_shape, strict=True))).values
        blocks = cells.reshape(grid.coarse_shape[0], grid.factor, grid.coarse_shape[1], grid.factor)
        offsets = np.ma.masked_invalid(difference(name, blocks - centres[:, None, :, None]))
        shift = np.abs(offsets.mean(axis=(1, 3))).filled(0).max()
        if shift > grid.factor * max(1e-4, _longest_step(name, cells.filled(np.nan))) / 2:
            raise InputError(
                f"In {source}, {name}_coarse is up to {shift:.3g} from the centres of its blocks of {name}. "
                "The two grids must cover the same area: crop or regrid one of them."
            )


def _is_near(name: str, a: xr.Variable, b: xr.Variable, cells: float) -> bool:
    """Returns whether coordinates agree to within so many cells. Programs round them, or store them in float32."""
    return not (np.abs(difference(name, (a - b).values)) > max(1e-4, cells * _longest_step(name, a.values))).any()


def _longest_step(name: str, places: np.ndarray) -> float:
    steps = (np.abs(difference(name, np.diff(places, axis=axis))) for axis in range(places.ndim))
    return max(np.fmax.reduce(along, axis=None, initial=0) for along in steps)


def unwrapped(angles: np.ndarray) -> np.ndarray:
    """Returns the longitudes, shifted by whole turns to within 180 degrees of their circular mean."""
    middle = np.degrees(np.angle(np.nansum(np.exp(1j * np.radians(angles)))))
    return middle + difference("lon", angles - middle)


def difference(name: str, values: Any) -> np.ndarray:
    """Wraps the differences of a coordinate if it is an angle, so that longitudes from 0 and from -180 agree."""
    return (values + 180) % 360 - 180 if name in LAT_LON else values
