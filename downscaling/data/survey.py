"""One pass over a region's training period: the statistics of its fields, and the patches to draw from."""

import contextlib
import dataclasses
import functools
import math
from pathlib import Path

import filelock
import numpy as np

from downscaling import files
from downscaling.data.paired import Fields
from downscaling.data.rain_transforms import RainTransform
from downscaling.data.region import Region
from downscaling.data.summary import magnitudes
from downscaling.data.transforms import Moments
from downscaling.progress import progress

WET = 0.1  # After the transform, as in the paper's code: 0.259 mm/h for hourly rain.
FEWEST_PATCHES = 50_000
PATCH = np.dtype([("image", "i4"), ("y", "i4"), ("x", "i4"), ("wet", "f4"), ("observed", "f4")])
_ARRAYS = ("roots", "ever_observed", "patches", "ever_missing", "magnitudes")


@dataclasses.dataclass(frozen=True)
class Survey:
    moments: Moments  # Of the predictors.
    roots: np.ndarray  # [4]: of the square root of the target, the count, sum, sum of squares and maximum.
    ever_observed: np.ndarray  # [H, W]
    patches: np.ndarray  # Of `PATCH`: corners in coarse cells, the share observed, and the wet share of that.
    ever_missing: np.ndarray  # [h, w, P]: where each predictor has had a gap.
    magnitudes: np.ndarray  # Of the predictors, as `summary.magnitudes` gives them.


def survey(region: Region, predictors: Fields, rain: RainTransform, patch: tuple[int, int], folder: Path) -> Survey:
    """Kept in `folder`, whose name must stand for the content. `patch` is a shape in coarse cells."""
    path = folder / f"survey-{files.digest(patch, rain.hours, _ARRAYS)}.npz"
    with filelock.FileLock(folder.with_suffix(".lock")):
        with contextlib.suppress(Exception), path.open("rb") as file, np.load(file) as stored:  # Else it is made anew.
            moments = Moments(**{name: stored[name] for name in stored if name not in _ARRAYS})
            return Survey(moments, **{name: stored[name] for name in _ARRAYS})
        result = _survey(region, predictors, rain, patch)
        with files.atomically(path) as partial, partial.open("wb") as output:
            np.savez(output, **{name: getattr(result, name) for name in _ARRAYS}, **vars(result.moments))
    return result


def _survey(region: Region, predictors: Fields, rain: RainTransform, patch: tuple[int, int]) -> Survey:
    grid, images = region.grid, len(region) * region.first.runs
    positions = tuple(side - size + 1 for side, size in zip(grid.coarse_shape, patch, strict=True))
    # As many as would cover an image once, like the paper's 22, or more if there are few images.
    wanted = max(math.prod(grid.coarse_shape) // math.prod(patch), math.ceil(FEWEST_PATCHES / images))
    count = min(wanted, math.prod(positions))
    rng, moments, patches = np.random.default_rng(0), [], np.zeros((images, count), PATCH)
    patches["image"] = np.arange(images)[:, None]
    rows, sums, most, ever_observed = iter(patches), np.zeros(3), 0.0, np.zeros(grid.shape, bool)
    sizes, ever_missing = [], np.zeros((*grid.coarse_shape, len(predictors)), bool)
    for chunk in progress(list(region.chunks()), f"Surveying {region.name}"):
        moments.append(Moments.of(inputs := chunk.predictors(predictors)))
        sizes.append(magnitudes(inputs))
        ever_missing |= np.isnan(inputs).any(axis=(0, 1))
        targets = chunk.targets().reshape(-1, *grid.shape)
        is_observed = ~np.isnan(targets)
        values = targets[is_observed]
        sums += len(values), np.sqrt(values).sum(dtype=float), values.sum(dtype=float)
        most, ever_observed = max(most, math.sqrt(values.max(initial=0))), ever_observed | is_observed.any(axis=0)
        for target, row in zip(rain.forward(targets), rows, strict=False):
            row["y"], row["x"] = np.unravel_index(rng.choice(math.prod(positions), count, replace=False), positions)
            wet, observed = (_counts(cells, row, patch, grid.factor) for cells in (target > WET, ~np.isnan(target)))
            row["wet"], row["observed"] = wet / np.maximum(observed, 1), observed / (math.prod(patch) * grid.factor**2)
    merged, usable = functools.reduce(Moments.merge, moments), patches[patches["observed"] > 0]
    return Survey(merged, np.append(sums, most), ever_observed, usable, ever_missing, np.concatenate(sizes))


def _counts(cells: np.ndarray, patches: np.ndarray, shape: tuple[int, int], factor: int) -> np.ndarray:
    """How many fine `cells` are true in each patch, from a table of summed areas."""
    rows = cells.reshape(-1, factor, cells.shape[1]).sum(axis=1)
    table = np.pad(rows.reshape(len(rows), -1, factor).sum(axis=2).cumsum(axis=0).cumsum(axis=1), (1, 0))
    top, left, bottom, right = patches["y"], patches["x"], patches["y"] + shape[0], patches["x"] + shape[1]
    return table[bottom, right] - table[top, right] - table[bottom, left] + table[top, left]
