"""A synthetic climate run and its GCM, in the form of Addison et al.'s data. It cannot show real skill.

Rain follows the vorticity and some hills that no field shows, for a location map to learn. Storms strengthen in
each climate period. The GCM has other weather, weaker storms and a bias that varies from west to east.
"""

from pathlib import Path

import numpy as np
import xarray as xr
from scipy import ndimage

from downscaling.data.schema import COARSE, FINE
from downscaling.data.synthetic import smooth_noise
from downscaling.runtime import files

FIRST_YEARS, YEARS = (1980, 2020, 2060), 5
SIDE, GCM_CELL = 24, 6.8  # In fine cells. No whole factor exists, so the predictor is on the fine grid.
VORTICITY_SCALE = 3e-5  # In s-1.


def write_climate(folder: Path, days: int) -> tuple[Path, Path]:
    """Writes the paired dataset and the GCM's inputs, unless `folder` already has them, and returns their paths."""
    paths = folder / "uplands.nc", folder / "gcm.nc"
    for path, make in zip(paths, (make_run, make_gcm), strict=True):
        if not path.exists():
            with files.atomically(path) as partial:
                make(days).to_netcdf(partial, engine="netcdf4")
    return paths


def make_run(days: int) -> xr.Dataset:
    """Returns a paired dataset of independent days, spread evenly over three climate periods of a 360-day calendar."""
    rng, dates = np.random.default_rng(0), _dates(days)
    storms = _storms(dates, rng)
    hills = np.maximum(smooth_noise((SIDE, SIDE), 1.2, rng), 0)
    ascent = ndimage.gaussian_filter(storms, (0, 2, 2)) + 0.3 * smooth_noise(storms.shape, 4, rng) + 0.2
    rain = 3 * np.maximum(ascent, 0) ** 1.5 * np.exp(0.6 * hills + 0.25 * smooth_noise(storms.shape, 1, rng))
    target = ("time", *FINE), rain.astype(np.float32), {"units": "mm/day"}
    return _inputs(dates, ("time",), storms).assign(precipitation=target)


def make_gcm(days: int, members: int = 2) -> xr.Dataset:
    rng, dates = np.random.default_rng(1), _dates(days)
    storms = 0.8 * np.stack([_storms(dates, rng) for _ in range(members)], axis=1) - np.linspace(0.4, 0, SIDE)
    return _inputs(dates, ("time", "input_member"), storms).assign_coords(input_member=np.arange(1, members + 1))


def _dates(days: int) -> xr.CFTimeIndex:
    slices = [xr.date_range(f"{year}-12-01T12", periods=360 * YEARS, calendar="360_day") for year in FIRST_YEARS]
    every_day = np.concatenate(slices)
    return xr.CFTimeIndex(every_day[np.unique(np.arange(days) * len(every_day) // days)])


def _storms(dates: xr.CFTimeIndex, rng: np.random.Generator) -> np.ndarray:
    """Returns the strength of the storms, which is of order 1 and constant over each of the GCM's cells."""
    cells = (np.arange(SIDE) / GCM_CELL).astype(int)
    weather = smooth_noise((len(dates), cells[-1] + 1, cells[-1] + 1), 1, rng)[:, cells][:, :, cells]
    warming, winter = (dates.year - 1980) / 80, np.cos((dates.month - 1) * np.pi / 6)
    return weather * (1 + 0.2 * warming)[:, None, None] + ((0.2 + 0.15 * warming) * winter)[:, None, None]


def _inputs(dates: xr.CFTimeIndex, dims: tuple[str, ...], storms: np.ndarray) -> xr.Dataset:
    coords: dict[str, object] = {"time": dates}
    for axis, (name, start, units) in enumerate([("lat", 52, "degrees_north"), ("lon", -4, "degrees_east")]):
        for suffix, grid in ("", FINE), ("_coarse", COARSE):
            coords[name + suffix] = grid[axis], start + 0.08 * np.arange(SIDE), {"units": units}
    vorticity = (*dims, *COARSE), (VORTICITY_SCALE * storms).astype(np.float32), {"units": "s-1"}
    return xr.Dataset({"vo850": vorticity}, coords, {"synthetic": "true", "period_hours": 24.0})
