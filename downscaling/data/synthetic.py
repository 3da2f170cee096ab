"""Synthetic hourly weather for demos and tests, in the form of a paired dataset. It cannot show real skill.

True rain is a random function of the predictors and static fields alone. So `true_members` draws from the exact
distribution that a model must learn, and their CRPS is the best that any model can reach.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from scipy import ndimage, special

from downscaling.data.schema import COARSE, FINE
from downscaling.runtime import files

CELL = 0.01  # The side of a fine cell, in degrees.
UNITS = {
    "precipitation": "mm/h",
    "precipitation_coarse": "mm/h",
    "cp": "mm/h",
    "sp": "Pa",
    "tisr": "J m-2",
    "cape": "J kg-1",
    "tclw": "kg m-2",
    "tcwv": "kg m-2",
    "u700": "m s-1",
    "v700": "m s-1",
    "elevation": "m",
    "land_fraction": "1",
}


@dataclasses.dataclass(frozen=True)
class Climate:
    corner: tuple[float, float]  # The latitude and longitude of the south-west corner.
    relief: float  # The highest elevation, in metres.
    sea: float  # The share of the area that is sea.
    moisture: float  # The mean water vapour, in kg m-2.
    convection: float  # The typical CAPE, in J kg-1.
    wind: tuple[float, float]  # The mean eastward and northward wind, in m/s.
    forecast_bias: float


CLIMATES = {
    "coast": Climate((38, -77), relief=600, sea=0.35, moisture=28, convection=400, wind=(6, 4), forecast_bias=1.3),
    "plains": Climate((43, -97), relief=150, sea=0.0, moisture=21, convection=900, wind=(7, -2), forecast_bias=1.5),
    "mountains": Climate((45, -122), relief=2200, sea=0.1, moisture=19, convection=80, wind=(10, 2), forecast_bias=0.7),
    "islands": Climate((54, -4), relief=900, sea=0.5, moisture=25, convection=150, wind=(9, 5), forecast_bias=1.1),
}


def write_regions(folder: Path, times: int, names: Sequence[str] = tuple(CLIMATES)) -> list[Path]:
    """Writes a paired dataset for each name, such as "coast" or "islands_hres", unless `folder` already has it."""
    paths = [folder / f"{name}.nc" for name in dict.fromkeys(names)]
    for path in paths:
        if not path.exists():
            climate, _, variant = path.stem.partition("_")
            with files.atomically(path) as partial:
                _vary(make_region(climate, times), variant).to_netcdf(partial, engine="netcdf4")
    return paths


def _vary(dataset: xr.Dataset, variant: str) -> xr.Dataset:
    """Keeps the observed rain, but gives a better coarse forecast ("hres") or other terrain ("rough" or "smooth")."""
    factor, elevation = dataset.sizes["y"] // dataset.sizes["y_coarse"], dataset["elevation"].values
    if variant == "hres":  # This forecast responds to the terrain, and drizzles less.
        draws = xr.DataArray(true_members(dataset, 4, seed=1), dims=("time", "member", *FINE))
        rain = draws.mean("member").coarsen(y=factor, x=factor).mean().values  # type: ignore[attr-defined]
        for name in "cp", "precipitation_coarse":
            dataset[name].values *= (1 + rain / dataset["precipitation_coarse"].values) / 2
    elif variant == "rough":
        elevation *= np.exp(0.15 * smooth_noise(elevation.shape, 0.1 * factor, np.random.default_rng(0)))
    elif variant == "smooth":
        for name in "elevation", "land_fraction":
            dataset[name].values = ndimage.gaussian_filter(dataset[name].values, 0.4 * factor)
    return dataset


def make_region(
    name: str, times: int, *, coarse_shape: tuple[int, int] = (6, 8), factor: int = 10, seed: int = 0
) -> xr.Dataset:
    """Returns independent hours of weather in one of the `CLIMATES`, with the nine predictors of Cooper et al."""
    climate, rng = CLIMATES[name], np.random.default_rng([seed, list(CLIMATES).index(name)])
    shape = (coarse_shape[0] * factor, coarse_shape[1] * factor)
    step = np.timedelta64(31, "h")  # This step visits every hour of the day.
    dates = np.datetime64("2016-01-01T00", "ns") + np.arange(times) * step
    static = _terrain(climate, shape, factor, rng)
    coarse_elevation = static["elevation"].reshape(coarse_shape[0], factor, -1, factor).mean(axis=(1, 3))
    predictors = _predictors(climate, dates, coarse_elevation, rng)
    coords: dict[str, Any] = {"time": dates}
    for axis, geographic in enumerate(("lat", "lon")):
        centres = climate.corner[axis] + CELL * (np.arange(shape[axis]) + 0.5)
        attributes = {"units": ("degrees_north", "degrees_east")[axis]}
        coords[geographic] = (FINE[axis], centres, attributes)
        coords[f"{geographic}_coarse"] = (COARSE[axis], centres.reshape(-1, factor).mean(axis=1), attributes)
    dataset = xr.Dataset(
        {key: (("time", *COARSE), values.astype(np.float32)) for key, values in predictors.items()}
        | {key: (FINE, values.astype(np.float32)) for key, values in static.items()},
        coords,
        {"title": f"Synthetic weather: {name}", "synthetic": "true", "period_hours": 1.0},
    )
    rain = true_members(dataset, 1, seed=int(rng.integers(2**31)))[:, 0]
    dataset["precipitation"] = (("time", *FINE), np.where(_gaps(rain.shape, factor, rng), np.nan, rain))
    for key, field in dataset.items():
        field.attrs["units"] = UNITS[str(key)]
    return dataset


def true_members(dataset: xr.Dataset, members: int, seed: int) -> np.ndarray:
    """Returns `[time, member, y, x]` in mm/h: further draws of the true rain for a dataset from `make_region`."""
    rng, factor = np.random.default_rng(seed), dataset.sizes["y"] // dataset.sizes["y_coarse"]
    elevation = dataset["elevation"].values
    slopes = [np.gradient(ndimage.gaussian_filter(elevation, 0.2 * factor), axis=axis) * factor for axis in (0, 1)]
    cells = np.indices(elevation.shape)
    result = np.empty((dataset.sizes["time"], members, *elevation.shape), np.float32)
    drivers = (dataset[name].values for name in ("tclw", "cape", "v700", "u700"))
    for time, (cloud, cape, v, u) in enumerate(zip(*drivers, strict=True)):
        wind = np.array([v.mean(), u.mean()])
        showers = cape.mean() / (cape.mean() + 500)
        lift = np.tanh((wind[0] * slopes[0] + wind[1] * slopes[1]) / 8000) * 0.6 + elevation / 4000
        errors = smooth_noise((members, *elevation.shape), 1.2 * factor, rng)
        texture = smooth_noise((members, *elevation.shape), 0.2 * factor, rng)
        for member in range(members):
            # Rain falls downwind of where the forecast has it, with a random error of half a coarse cell.
            shift = wind / 15 + rng.normal(0, 0.5, 2)
            positions = (cells + 0.5) / factor - 0.5 - shift[:, None, None]
            ascent = ndimage.map_coordinates(_ascent(cloud), positions, order=1, mode="nearest")
            excess = ascent + lift + 0.35 * errors[member] + (0.15 + 0.4 * showers) * texture[member] - 0.7
            result[time, member] = np.maximum(excess, 0) ** 1.5 * np.exp(0.7 * showers * texture[member]) * 2
    return result


def _ascent(cloud: np.ndarray) -> np.ndarray:
    """Returns the large-scale forcing of rain, which is of order 1. Cloud water is its exponential."""
    return np.log(cloud / 0.1) / 0.8


def _predictors(
    climate: Climate, dates: np.ndarray, elevation: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    def field(length: float) -> np.ndarray:
        return smooth_noise((len(dates), *elevation.shape), length, rng)

    sun = np.cos((dates.astype("M8[h]").astype(int) + climate.corner[1] / 15 - 12) * np.pi / 12)[:, None, None]
    vapour = climate.moisture * np.exp(0.25 * field(4))
    cloud = 0.1 * np.exp(0.8 * (0.9 * field(1.5) + 1.5 * np.log(vapour / 25)))
    cape = climate.convection * np.exp(0.8 * field(3) + 0.6 * sun)
    # Like real forecasts, this one drizzles too widely, misses the peaks, and ignores the terrain.
    rain = climate.forecast_bias * 0.4 * np.logaddexp(0, 3 * (_ascent(cloud) - 0.3 + 0.2 * field(1)))
    return {
        "precipitation_coarse": rain,
        "cp": rain * cape / (cape + 500),
        "sp": (101_300 - 400 * _ascent(cloud) + 600 * field(6)) * np.exp(-elevation / 8400),
        "tisr": np.broadcast_to(3.6e6 * np.maximum(sun, 0), rain.shape),
        "cape": cape,
        "tclw": cloud,
        "tcwv": vapour,
        "u700": climate.wind[0] + 6 * field(6),
        "v700": climate.wind[1] + 6 * field(6),
    }


def _terrain(climate: Climate, shape: tuple[int, int], factor: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    height = sum(weight * smooth_noise(shape, weight * 1.5 * factor, rng) for weight in (1, 0.4, 0.15))
    height = (height - np.quantile(height, climate.sea)) / (np.max(height) - np.quantile(height, climate.sea))
    land = special.expit(100 * height) if climate.sea else np.ones(shape)
    return {"elevation": climate.relief * np.maximum(height, 0), "land_fraction": land}


def _gaps(shape: tuple[int, ...], factor: int, rng: np.random.Generator) -> np.ndarray:
    """Returns where rain is not observed: in a corner beyond the radars' range, and in outages in one hour of ten."""
    y, x = np.meshgrid(*(np.linspace(0, 1, side) for side in shape[1:]), indexing="ij")
    outages = (smooth_noise(shape, 2 * factor, rng) > 0.8) & (rng.random((shape[0], 1, 1)) < 0.1)
    return outages | (np.hypot(y - 0.4, x - 0.6) > 0.7)


def smooth_noise(shape: Sequence[int], length: float, rng: np.random.Generator) -> np.ndarray:
    """Returns Gaussian fields of unit variance, smoothed over `length` cells along the last two axes."""

    def smoother(side: int) -> np.ndarray:
        spacing = max(length / 1.5, 1)  # White noise at a closer spacing would add nothing.
        sources = np.arange(-3 * length, side + 3 * length, spacing)
        weights = np.exp(-0.5 * ((np.arange(side)[:, None] - sources) / max(length, 0.3)) ** 2)
        return weights / np.linalg.norm(weights, axis=1, keepdims=True)

    rows, columns = smoother(shape[-2]), smoother(shape[-1])
    return rows @ rng.standard_normal((*shape[:-2], rows.shape[1], columns.shape[1])) @ columns.T
