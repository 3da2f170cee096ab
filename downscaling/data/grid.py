"""The two nested grids of a paired dataset."""

import dataclasses

import numpy as np
import xarray as xr

from downscaling.errors import InputError

FINE, COARSE = ("y", "x"), ("y_coarse", "x_coarse")
GEOGRAPHIC = ("lat", "lon", "lat_coarse", "lon_coarse")
LARGEST_FACTOR = 64
MOST_CELLS = 10**8


@dataclasses.dataclass(frozen=True)
class Grid:
    """Networks see rows run south to north and columns west to east, whichever way the file has them."""

    shape: tuple[int, int]
    coarse_shape: tuple[int, int]
    reversed_dims: tuple[str, ...]
    coords: xr.Dataset  # Of both grids, with any grid mapping, as the file has them.

    @property
    def factor(self) -> int:
        return self.shape[0] // self.coarse_shape[0]

    def orient(self, field: xr.DataArray) -> xr.DataArray:
        """From the file's directions to the networks'."""
        return field.isel({dim: slice(None, None, -1) for dim in self.reversed_dims if dim in field.dims})

    def restore(self, fields: np.ndarray) -> np.ndarray:
        """Fine `[..., y, x]` arrays from the networks' directions to the file's."""
        return fields[..., *(slice(None, None, -1 if dim in self.reversed_dims else 1) for dim in FINE)]

    def matches(self, other: "Grid") -> bool | None:
        """Whether both have the same cells; None if they have one shape, and no coordinates to tell by."""
        if (self.shape, self.coarse_shape) != (other.shape, other.coarse_shape):
            return False
        shared = set(self.coords.coords) & set(other.coords.coords)
        for name in [name for name in GEOGRAPHIC if name in shared] or [
            name for name in FINE + COARSE if name in shared
        ]:
            difference = (self.orient(self.coords[name]).variable - other.orient(other.coords[name]).variable).values
            if (np.abs(_wrap(difference) if name in GEOGRAPHIC else difference) > 1e-4).any():
                return False
        return bool(shared & {*GEOGRAPHIC, *FINE, *COARSE}) or None


def find_grid(dataset: xr.Dataset, source: str, factor: int | None = None) -> Grid:
    """The checked grids of `dataset`. Inputs with nothing on the fine grid need the `factor` of their model."""
    if not all(dim in dataset.sizes for dim in COARSE):
        raise InputError(f"{source} lacks the dimensions {COARSE} of the predictors; it has {tuple(dataset.sizes)}.")
    coarse = (dataset.sizes["y_coarse"], dataset.sizes["x_coarse"])
    if all(dim in dataset.sizes for dim in FINE):
        fine = (dataset.sizes["y"], dataset.sizes["x"])
    elif factor:
        fine = (coarse[0] * factor, coarse[1] * factor)
    else:
        raise InputError(f"{source} lacks the dimensions {FINE} of the fine grid; it has {tuple(dataset.sizes)}.")
    _check_shapes(fine, coarse, source, factor)

    spatial = {name: coord.variable for name, coord in dataset.coords.items() if set(coord.dims) <= {*FINE, *COARSE}}
    coords = {
        name: v for name, v in spatial.items() if (v.ndim or "grid_mapping_name" in v.attrs) and v.dtype.kind in "iuf"
    }
    grid = Grid(fine, coarse, _reversed_dims(dataset), xr.Dataset(coords=coords).drop_encoding().load())
    _check_same_area(dataset, grid, source)
    return grid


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
    if found > LARGEST_FACTOR or fine[0] * fine[1] > MOST_CELLS:
        raise InputError(f"{shapes}. The limits are a factor of {LARGEST_FACTOR} and {MOST_CELLS:,} cells: use less.")


def _reversed_dims(dataset: xr.Dataset) -> tuple[str, ...]:
    def runs_backwards(dim: str, geographic: str) -> bool | None:
        if geographic in dataset.coords and dim in dataset[geographic].dims:
            return bool(_wrap(dataset[geographic].astype(float).diff(dim).values).sum() < 0)
        return bool(dataset[dim][-1] < dataset[dim][0]) if dim in dataset.coords else None

    backwards = {}
    for fine_dim, coarse_dim, name in zip(FINE, COARSE, ("lat", "lon"), strict=True):
        fine, coarse = runs_backwards(fine_dim, name), runs_backwards(coarse_dim, f"{name}_coarse")
        # A grid with no coordinates of its own runs the way that the other does.
        backwards[fine_dim] = coarse if fine is None else fine
        backwards[coarse_dim] = fine if coarse is None else coarse
    return tuple(dim for dim, is_reversed in backwards.items() if is_reversed)


def _check_same_area(dataset: xr.Dataset, grid: Grid, source: str) -> None:
    for name in ("lat", "lon"):
        if name not in dataset.coords or f"{name}_coarse" not in dataset.coords:
            continue
        fine = grid.orient(dataset[name]).variable.set_dims(dict(zip(FINE, grid.shape, strict=True))).values
        coarse = grid.orient(dataset[f"{name}_coarse"]).variable
        centres = coarse.set_dims(dict(zip(COARSE, grid.coarse_shape, strict=True))).values
        blocks = fine.reshape(grid.coarse_shape[0], grid.factor, grid.coarse_shape[1], grid.factor)
        shift = np.abs(_wrap(blocks - centres[:, None, :, None]).mean(axis=(1, 3))).max()
        cell = grid.factor * max(np.abs(_wrap(np.diff(fine, axis=axis))).max(initial=1e-4) for axis in (0, 1))
        if shift > cell / 2:
            raise InputError(
                f"In {source}, {name}_coarse is up to {shift:.3g} degrees from the centres of its blocks of {name}. "
                "The two grids must cover the same area: crop or regrid one of them."
            )


def _wrap(degrees: np.ndarray) -> np.ndarray:
    """Differences of angles, so that longitudes from 0 to 360 and from -180 to 180 agree."""
    return (degrees + 180) % 360 - 180
