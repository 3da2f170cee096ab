"""Recipes, which say which files make a paired dataset and how they are treated, and the grids that they define."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from ml_collections import ConfigDict

from downscaling import config, settings
from downscaling.cf.axes import axis_attributes, grid_coordinates
from downscaling.data.schema import COARSE, FINE
from downscaling.errors import InputError
from downscaling.geometry.grids import GEOGRAPHIC, Grid, Rectilinear, rotated_pole, transform, wrap
from downscaling.geometry.regridding import Regridder, regridder
from downscaling.limits import LONGEST_LEAD_HOURS, MOST_FINE_CELLS, MOST_ITEMS
from downscaling.settings import DeclarationSettings, between, comma_separated, one_of

METHODS = ("auto", "bilinear", "nearest", "conservative")  # "auto" is conservative from a finer grid, else bilinear.
PERIODS = (1, 2, 3, 4, 6, 8, 12, 24)

Rules = dict[str, tuple[Any, str]]  # For each field, whether its value is possible, and what it should be.
FINER = 1.3  # With more source cells than this across a target cell, interpolation would skip some.


class Mismatch(InputError):
    """An error for files that do not suit a recipe. Its advice on the recipe is left out for a trained model."""

    def __init__(self, message: str, change: str) -> None:
        super().__init__(message, change)
        self.message, self.change = message, change

    def __str__(self) -> str:
        return f"{self.message} Or {self.change}."


@dataclasses.dataclass(frozen=True)
class GridRecipe:
    box: tuple[float, ...] = between(-720, 720, default=())  # The outer edges: south, north, west and east.
    resolution: float = between(1e-4, 10, default=0.01)  # The side of a fine cell, in degrees.
    factor: int = between(1, 64, default=10)
    pole: tuple[float, ...] = between(
        -360, 360, default=()
    )  # The pole's latitude and longitude, if the box is rotated.

    @property
    def coarse_shape(self) -> tuple[int, int]:
        """The rows and columns of the coarse grid. The box grows northwards and eastwards to whole cells."""
        south, north, west, east = self.box
        sides = north - south, (east - west) % 360 or 360
        rows, columns = (math.ceil(side / (self.resolution * self.factor) - 1e-6) for side in sides)
        return rows, columns


@dataclasses.dataclass(frozen=True)
class TargetRecipe(DeclarationSettings):
    paths: str = ""  # Files, folders or patterns, separated by commas. With none, the dataset has inputs only.
    method: str = one_of(*METHODS)
    scan_minutes: int = between(0, 60, default=0)  # The minutes between a radar's scans. With 0, its product says.
    least_scans: float = between(0.01, 1, default=0.8)  # The share of an hour's snapshots that a cell needs.


@dataclasses.dataclass(frozen=True)
class InputRecipe(DeclarationSettings):
    paths: str = ""
    variables: str = "precipitation_coarse"  # ECMWF's short names or the files' own, with any pressure level: "u700".
    method: str = one_of(*METHODS)
    leads: str = ""  # "6/18" takes the latest forecast with a lead of 6 to 18 hours, and "24,48" keeps each.
    ensemble: str = one_of("members", "statistics")  # It keeps each member, or their mean and spread.
    without_members: str = ""  # The labels of members to leave out, separated by commas.
    snapshot_hours: int = between(0, 24, default=0)  # Snapshots this far apart are averaged. With 0, the last is used.
    via: tuple[float, ...] = between(1e-3, 30, default=())  # The steps in latitude and longitude of a GCM's grid.

    @property
    def windows(self) -> list[tuple[float, float]]:
        """The shortest and the longest lead, for each lead time of the dataset."""
        ends = [[float(end) for end in item.split("/")] for item in comma_separated(self.leads)]
        return [(pair[0], pair[-1]) for pair in ends] or [(0, math.inf)]

    @property
    def keeps_leads(self) -> bool:
        return bool(self.leads) and "/" not in self.leads


@dataclasses.dataclass(frozen=True)
class TerrainRecipe:
    elevation: str = ""  # GeoTIFF tiles, or a model's surface geopotential.
    land: str = ""  # WorldCover's tiles, or a model's land-sea mask.
    method: str = one_of("conservative", "nearest", "bilinear")


@dataclasses.dataclass(frozen=True)
class Recipe:
    output: str = ""
    dates: str = ""  # Ranges of the periods' starts, such as "2016/2020". By default, all that the files share.
    period_hours: int = between(1, 24, default=1)
    day_start: int = between(0, 23, default=0)  # The hour, in UTC, at which a period starts.
    on_damage: str = one_of("stop", "skip")
    on_misalignment: str = one_of("stop", "warn")
    grid: GridRecipe = GridRecipe()
    target: TargetRecipe = TargetRecipe()
    inputs: InputRecipe = InputRecipe()
    terrain: TerrainRecipe = TerrainRecipe()

    def treatment(self) -> dict[str, Any]:
        """Returns all the fields that decide what is made of a file, and none that say where the files are."""
        values = dataclasses.asdict(self)
        kept = {name: values[name] for name in ("period_hours", "day_start", "grid")}
        for name in "target", "inputs", "terrain":
            kept[name] = {field: v for field, v in values[name].items() if field not in ("paths", "elevation", "land")}
        return kept


def base() -> ConfigDict:
    """Returns the default recipe, for a config file to change. It is locked, so a misspelt field is an error."""
    return ConfigDict(dataclasses.asdict(Recipe())).lock()


def read_recipe(given: str | Path | ConfigDict | Recipe, overrides: Mapping[str, Any]) -> Recipe:
    """Returns the checked recipe of a name, a file or a config. `overrides` are Python values or text as typed."""
    defaults = dataclasses.asdict(Recipe())
    if isinstance(given, ConfigDict):
        config.require_fields(defaults, config.flatten(given.to_dict()))
        given = settings.build(Recipe, given.to_dict())
    elif not isinstance(given, Recipe):
        name = not Path(given).is_file() and re.fullmatch(r"(?:prepare_)?(\w+)(:\w*)?", str(given))
        file = name.expand(r"configs/prepare_\1.py\2") if name else str(given)
        given = settings.build(
            Recipe, config.run_config_file(file, defaults, "recipe", "configs/prepare_own_region.py")
        )
    recipe = _overridden(given, overrides)
    places = {
        "inputs.paths": (comma_separated(recipe.inputs.paths), "the files, folders or patterns of the coarse fields"),
        "output": (recipe.output.endswith(".nc"), "the path of the NetCDF file to write, ending in .nc"),
    }
    _require(recipe, _grid_rules(recipe) | _field_rules(recipe) | places)
    return recipe


def stored_recipe(text: Any, overrides: Mapping[str, str]) -> Recipe:
    """Returns the recipe in the JSON of a `treatment`, with the user's `overrides` for today's files.

    The text may not be trustworthy, so whatever else it has, such as paths, is ignored.
    """
    try:
        known, stored = config.flatten(Recipe().treatment()), config.flatten(json.loads(text))
        recipe = _overridden(Recipe(), {name: str(stored[name]) for name in known if name in stored})
        _require(recipe, _grid_rules(recipe) | _field_rules(recipe))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = str(error).partition(". Set ")[0][:300]
        raise InputError(f"The model's recipe cannot be used ({cause}). Give inputs as a paired dataset.") from error
    if {"inputs.product", "inputs.period_hours"} & overrides.keys():  # The two make one declaration.
        overrides = {"inputs.product": "", "inputs.period_hours": "0", **overrides}
    recipe = _overridden(recipe, overrides)
    _require(recipe, _field_rules(recipe))
    return recipe


def _overridden(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    lists = {name: settings.comma_joined(v) for name, v in values.items() if np.iterable(v) and not isinstance(v, str)}
    texts = {name: "" if value is None else str(value) for name, value in values.items()} | lists
    return settings.build(Recipe, config.with_overrides(dataclasses.asdict(recipe), texts))


def _require(recipe: Recipe, rules: Rules) -> None:
    for name, (holds, wanted) in rules.items():
        if not holds:
            value = config.flatten(dataclasses.asdict(recipe))[name]
            raise InputError(f"config.{name} is {value!r:.200}. Set --config.{name} to {wanted}.")


def _grid_rules(recipe: Recipe) -> Rules:
    grid, via = recipe.grid, recipe.inputs.via
    is_box = len(grid.box) == 4 and -90 <= grid.box[0] < grid.box[1] <= 90 and grid.box[2] != grid.box[3]
    if not is_box or not min(grid.coarse_shape):
        return {"grid.box": (False, "SOUTH,NORTH,WEST,EAST in degrees, such as 36,44,-10,4")}
    step, (rows, columns) = grid.resolution * grid.factor, grid.coarse_shape
    # The grid of inputs.via is never rotated, so a rotated box may reach any part of it.
    area = 180 * 360 if grid.pole else (rows + 2) * (columns + 2) * step**2
    return {
        "grid.resolution": (
            rows * columns * grid.factor**2 <= MOST_FINE_CELLS,
            f"one that makes at most {MOST_FINE_CELLS:,} cells of the box, whose west comes before its east",
        ),
        "grid.box": (
            grid.box[0] + rows * step < 90 + 1e-6 and columns * step < 360 + 1e-6,
            f"one whose whole coarse cells, of {step:g} degrees, pass neither the pole nor 360 degrees",
        ),
        "grid.pole": (
            not grid.pole or (len(grid.pole) == 2 and abs(grid.pole[0]) <= 90),
            "the LATITUDE,LONGITUDE of the rotated north pole, or nothing",
        ),
        "inputs.via": (
            not via or (len(via) == 2 and area / math.prod(via) <= MOST_FINE_CELLS),
            f"steps in LATITUDE,LONGITUDE that make at most {MOST_FINE_CELLS:,} cells, or nothing",
        ),
    }


def _field_rules(recipe: Recipe) -> Rules:
    inputs, number = recipe.inputs, r"\s*\d+(\.\d+)?\s*"
    names = comma_separated(inputs.variables)
    return {
        "period_hours": (recipe.period_hours in PERIODS, f"one of {PERIODS}"),
        "inputs.variables": (
            0 < len(names) <= MOST_ITEMS and all(re.fullmatch(r"\w[\w .+-]{0,99}", name) for name in names),
            f"up to {MOST_ITEMS} names, such as precipitation_coarse,sp,u700",
        ),
        "inputs.leads": (
            re.fullmatch(rf"|{number}/{number}|{number}(,{number}){{,{MOST_ITEMS - 1}}}", inputs.leads)
            and (not inputs.leads or all(low <= high <= LONGEST_LEAD_HOURS for low, high in inputs.windows))
            and len(set(inputs.windows)) == len(inputs.windows),
            f"hours up to {LONGEST_LEAD_HOURS:,}: one window, such as 6/18, or a list of up to {MOST_ITEMS}, "
            "such as 24,48",
        ),
        "inputs.snapshot_hours": (
            not recipe.period_hours % (inputs.snapshot_hours or 1),
            "hours that divide the period",
        ),
    }


@dataclasses.dataclass(frozen=True)
class RecipeGrids:
    fine: Rectilinear
    coarse: Rectilinear
    # Predictors are derived on this grid. It is a GCM's, or else the coarse one with a margin for derivatives.
    working: Rectilinear

    def coordinates(self) -> xr.Dataset:
        coords = grid_coordinates(self.coarse, COARSE) | grid_coordinates(self.fine, FINE)
        for grid, dims, suffix in (self.fine, FINE, ""), (self.coarse, COARSE, "_coarse"):
            for axis, name in enumerate(("lat", "lon")):
                along = dims[axis : axis + 1] if grid.crs == GEOGRAPHIC else dims
                values = (grid.y, grid.x)[axis] if grid.crs == GEOGRAPHIC else grid.lon_lat()[1 - axis]
                coords[name + suffix] = xr.Variable(along, values, axis_attributes(GEOGRAPHIC, axis))
        return xr.Dataset(coords=coords)


@functools.cache
def grids_of(grid: GridRecipe, via: tuple[float, ...]) -> RecipeGrids:
    def nested(factor: int, margin: int = 0) -> Rectilinear:
        step = grid.resolution * factor
        y, x = (
            (start + step * (np.arange(-margin, count * grid.factor // factor + margin) + 0.5)).round(9)
            for start, count in zip(grid.box[::2], grid.coarse_shape, strict=True)
        )
        return Rectilinear(rotated_pole(*grid.pole) if grid.pole else GEOGRAPHIC, y, x, (step, step))

    working = nested(grid.factor, margin=1)
    if via:  # Its centres are whole multiples of its steps.
        lon, lat = working.lon_lat()
        places = lat, wrap(lon, lon[0, lon.shape[1] // 2])
        y, x = (step * np.arange(a.min() // step - 1, a.max() // step + 3) for a, step in zip(places, via, strict=True))
        working = Rectilinear(GEOGRAPHIC, y, x)
    return RecipeGrids(nested(1), nested(grid.factor), working)


@functools.lru_cache(64)
def cover(source: Grid, target: Rectilinear) -> float:
    """Returns the share of the target's centres that lie in the source, from a sample that reaches its edges."""
    y, x = (axis[np.linspace(0, len(axis) - 1, min(len(axis), 100)).astype(int)] for axis in (target.y, target.x))
    return float(np.mean(~np.isnan(_places(source, target, y, x)).any(axis=0)))


@functools.lru_cache(64)
def regridder_for(source: Grid, target: Rectilinear, method: str) -> Regridder:
    if method == "auto":
        y, x = (axis[np.linspace(0, len(axis) - 1, 9).astype(int)] for axis in (target.y, target.x))
        moves = _places(source, target, y, x + target.step[1]) - _places(source, target, y, x)
        widths = np.hypot(*moves[:, ~np.isnan(moves).any(axis=0)])
        method = "conservative" if len(widths) and np.median(widths) > FINER else "bilinear"
    return regridder(source, target, method)


def _places(source: Grid, target: Grid, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.array(source.locate(*transform(*(part.ravel() for part in np.meshgrid(x, y)), target.crs, source.crs)))  # type: ignore[call-arg, arg-type]
