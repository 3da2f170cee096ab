"""What is cached about a region's training split: its fields, and their statistics.

TensorFlow Datasets stores each field once, in blocks, so a patch costs a few small reads however large the grid is.
"""

import contextlib
import dataclasses
import functools
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import filelock
import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils, tqdm_utils
from tensorflow_datasets.proto import tf_example_pb2

from downscaling.data.region import Region
from downscaling.data.schema import Fields
from downscaling.data.target_transforms import LogTransform
from downscaling.data.transforms import Moments, magnitudes
from downscaling.errors import InputError
from downscaling.runtime import files
from downscaling.runtime.progress import progress
from downscaling.runtime.resuming import fingerprint

BLOCK_SIDE = 128  # The limit in fine cells. With larger blocks, most of what is read lies outside the patch.
STATUS_FILE = "seal"  # It records the status of the other files. A cache that differs from it is built again.

WET = 0.1  # The threshold after the transform, as in the code of Cooper et al. It is 0.259 mm/h for hourly rain.
FEWEST_PATCHES = 50_000
PATCH = np.dtype([("image", "i4"), ("y", "i4"), ("x", "i4"), ("wet", "f4"), ("observed", "f4")])
_ARRAYS = ("roots", "ever_observed", "patches", "ever_missing", "magnitudes")


@dataclasses.dataclass(frozen=True)
class BlockCache:
    """The physical values that `Region` reads. Records are ordered by time, run, block row and block column."""

    source: Sequence[bytes]
    shapes: dict[str, tuple[int, ...]]  # The shapes of a record's arrays.
    blocks: tuple[int, int]  # The number of blocks along each axis.
    block: tuple[int, int]  # The shape of a block, in coarse cells.
    factor: int
    folder: Path

    @property
    def images(self) -> int:
        """The number of times multiplied by the number of runs."""
        return len(self.source) // math.prod(self.blocks)

    def patch(self, image: int, corner: Sequence[int], shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the predictors `[case, h, w, P]` and the target `[H, W]` in a window given in coarse cells."""
        predictors = np.empty((self.shapes["predictors"][0], *shape, self.shapes["predictors"][-1]), np.float32)
        target = np.empty([side * self.factor for side in shape], np.float32)
        rows, columns = map(_overlaps, corner, shape, self.block)
        for (row, top, height, y), (column, left, width, x) in itertools.product(rows, columns):
            record = self._read((image * self.blocks[0] + row) * self.blocks[1] + column)
            coarse, fine = _window(predictors, target, (y, x), (height, width), self.factor)
            stored = record["predictors"], record["target"]
            coarse[...], fine[...] = _window(*stored, (top, left), (height, width), self.factor)
        return predictors, target

    def _read(self, number: int) -> dict[str, np.ndarray]:
        """Decodes a record directly, since TFDS's own decoding takes longer than the read."""
        try:
            features = tf_example_pb2.Example.FromString(self.source[number]).features.feature
        except Exception as error:  # A record with a wrong checksum can raise many kinds of error.
            (self.folder / STATUS_FILE).unlink(missing_ok=True)
            raise InputError(f"The cache in {self.folder} is damaged. Run the same command to rebuild it.") from error
        data = {name: features[name].bytes_list.value[0] for name in self.shapes}
        return {name: np.frombuffer(data[name], np.float32).reshape(shape) for name, shape in self.shapes.items()}


@contextlib.contextmanager
def _offline_and_quiet() -> Iterator[None]:
    """Keeps TensorFlow Datasets from looking for the cache in a public cloud bucket, and from drawing its own bars."""
    with mock.patch.object(gcs_utils, "_is_gcs_disabled", True), mock.patch.object(tqdm_utils, "_active", False):
        yield


@_offline_and_quiet()
def open_cache(region: Region, predictors: Fields, folder: Path) -> BlockCache:
    """Opens the cache in `folder`, whose name must identify the content. Builds it if it is missing or damaged."""
    grid = region.grid
    rows, columns = (math.ceil(side / max(1, BLOCK_SIDE // grid.factor)) for side in grid.coarse_shape)
    block = math.ceil(grid.coarse_shape[0] / rows), math.ceil(grid.coarse_shape[1] / columns)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not (status := folder / STATUS_FILE).is_file() or status.read_bytes() != _status(folder).encode():
            # TFDS prints "Downloading", although it downloads nothing.
            with files.atomically(folder) as partial, contextlib.redirect_stdout(io.StringIO()):
                builder = _Blocks(region, predictors, block, data_dir=partial, file_format="array_record")
                builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
                (partial / STATUS_FILE).write_text(_status(partial))
    builder = _Blocks(region, predictors, block, data_dir=folder)
    source = builder.as_data_source(split="train", deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)
    # The plain reader can be sent to a worker process. TFDS's wrapper would take the region with it.
    return BlockCache(source.data_source, builder.info.features.shape, (rows, columns), block, grid.factor, folder)


def _status(folder: Path) -> str:
    """Returns a fingerprint that changes with the cache's format, or if a file is lost, cut short or written to."""
    paths = sorted((folder / _Blocks.name).rglob("*"))
    found = {path.relative_to(folder): path.stat() for path in paths if path.is_file()}
    return fingerprint(str(_Blocks.VERSION), [(name, stat.st_size, stat.st_mtime_ns) for name, stat in found.items()])


def _overlaps(start: int, length: int, block: int) -> Iterator[tuple[int, int, int, int]]:
    """Yields each block that a range overlaps, and the overlap's start in the block, length and start in the range."""
    for number in range(start // block, (start + length - 1) // block + 1):
        first, end = max(start, number * block), min(start + length, (number + 1) * block)
        yield number, first - number * block, end - first, first - start


def _window(
    predictors: np.ndarray, target: np.ndarray, corner: Sequence[int], shape: Sequence[int], factor: int
) -> tuple[np.ndarray, np.ndarray]:
    (y, x), (height, width) = corner, shape
    fine = target[y * factor : (y + height) * factor, x * factor : (x + width) * factor]
    return predictors[:, y : y + height, x : x + width], fine


class _Blocks(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    name = "blocks"
    VERSION = tfds.core.Version("2.0.0")

    def __init__(self, region: Region, predictors: Fields, block: tuple[int, int], **options: Any) -> None:
        self._region, self._predictors, self._block = region, predictors, block
        super().__init__(**options)

    def _info(self) -> tfds.core.DatasetInfo:
        shapes = {
            "predictors": (len(self._region.case_labels) // self._region.runs, *self._block, len(self._predictors)),
            "target": tuple(side * self._region.grid.factor for side in self._block),
        }
        # ArrayRecord compresses each record with Zstandard, which is read several times as fast as TFDS's zlib.
        tensors = {n: tfds.features.Tensor(shape=shapes[n], dtype=np.float32, encoding="bytes") for n in shapes}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(tensors), disable_shuffling=True)

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        return {"train": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        grid, runs, numbers = self._region.grid, self._region.runs, itertools.count()
        sides = list(zip(grid.coarse_shape, self._block, strict=True))
        padding = np.array([(0, -side % block) for side, block in sides])  # No patch reaches into the padding.
        corners = list(itertools.product(*(range(0, side, block) for side, block in sides)))
        for chunk in progress(list(self._region.chunks()), f"Caching {self._region.name}"):
            predictors = np.pad(chunk.predictors(self._predictors), [(0, 0), (0, 0), *padding, (0, 0)])
            targets = np.pad(chunk.targets(), [(0, 0), (0, 0), *(padding * grid.factor)])
            for time, run, corner in itertools.product(range(len(chunk)), range(runs), corners):
                window = _window(predictors[time, run::runs], targets[time, run], corner, self._block, grid.factor)
                yield next(numbers), dict(zip(("predictors", "target"), window, strict=True))


@dataclasses.dataclass(frozen=True)
class RegionStatistics:
    moments: Moments  # The moments of the predictors.
    roots: np.ndarray  # The count, sum, sum of squares and maximum of the square root of the target.
    ever_observed: np.ndarray  # `[H, W]`: where the target has been observed.
    patches: np.ndarray  # Each `PATCH` has a corner in coarse cells, the share observed, and the wet share of that.
    ever_missing: np.ndarray  # [h, w, P]: where each predictor has had a gap.
    magnitudes: np.ndarray  # The result of `transforms.magnitudes` for the predictors.


def region_statistics(
    region: Region, predictors: Fields, rain: LogTransform, patch: tuple[int, int], folder: Path
) -> RegionStatistics:
    """Returns the statistics for a `patch` shape in coarse cells. They are cached in the folder of `open_cache`."""
    path = folder / f"survey-{fingerprint(patch, rain.hours, _ARRAYS)}.npz"
    with filelock.FileLock(folder.with_suffix(".lock")):
        # Statistics that are missing or damaged are computed again.
        with contextlib.suppress(Exception), path.open("rb") as file, np.load(file) as stored:
            moments = Moments(**{name: stored[name] for name in stored if name not in _ARRAYS})
            return RegionStatistics(moments, **{name: stored[name] for name in _ARRAYS})
        result = _compute_statistics(region, predictors, rain, patch)
        with files.atomically(path) as partial, partial.open("wb") as output:
            np.savez(output, **{name: getattr(result, name) for name in _ARRAYS}, **vars(result.moments))
    return result


def _compute_statistics(
    region: Region, predictors: Fields, rain: LogTransform, patch: tuple[int, int]
) -> RegionStatistics:
    grid, images = region.grid, len(region) * region.runs
    positions = tuple(side - size + 1 for side, size in zip(grid.coarse_shape, patch, strict=True))
    # Take as many patches as would cover an image once, like the paper's 22, or more if there are few images.
    wanted = max(math.prod(grid.coarse_shape) // math.prod(patch), math.ceil(FEWEST_PATCHES / images))
    count = min(wanted, math.prod(positions))
    rng, moments, patches = np.random.default_rng(0), [], np.zeros((images, count), PATCH)
    patches["image"] = np.arange(images)[:, None]
    rows, sums, most, ever_observed = iter(patches), np.zeros(3), 0.0, np.zeros(grid.shape, bool)
    sizes, ever_missing = [], np.zeros((*grid.coarse_shape, len(predictors)), bool)
    for chunk in progress(list(region.chunks()), f"Computing statistics of {region.name}"):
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
            wet, observed = (_patch_sums(mask, row, patch, grid.factor) for mask in (target > WET, ~np.isnan(target)))
            row["wet"], row["observed"] = wet / np.maximum(observed, 1), observed / (math.prod(patch) * grid.factor**2)
    merged, usable = functools.reduce(Moments.merge, moments), patches[patches["observed"] > 0]
    return RegionStatistics(merged, np.append(sums, most), ever_observed, usable, ever_missing, np.concatenate(sizes))


def _patch_sums(cells: np.ndarray, patches: np.ndarray, shape: tuple[int, int], factor: int) -> np.ndarray:
    rows = cells.reshape(-1, factor, cells.shape[1]).sum(axis=1)
    summed_area = np.pad(rows.reshape(len(rows), -1, factor).sum(axis=2).cumsum(axis=0).cumsum(axis=1), (1, 0))
    top, left, bottom, right = patches["y"], patches["x"], patches["y"] + shape[0], patches["x"] + shape[1]
    return summed_area[bottom, right] - summed_area[top, right] - summed_area[bottom, left] + summed_area[top, left]
