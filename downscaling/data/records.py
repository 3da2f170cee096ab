"""A region's training period as a TensorFlow Datasets cache, from which any patch can be read quickly.

Each field is stored once, in blocks, so that a patch costs a few small reads however large the grid is.
"""

import contextlib
import dataclasses
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils
from tensorflow_datasets.proto import tf_example_pb2

from downscaling import files
from downscaling.data.paired import Fields
from downscaling.data.region import Region
from downscaling.errors import InputError
from downscaling.progress import progress

gcs_utils._is_gcs_disabled = True  # Or building a dataset looks for it in a public cloud bucket.
tfds.disable_progress_bar()

BLOCK_SIDE = 128  # At most, in fine cells. With larger blocks, most of what a patch reads lies outside it.
SEAL = "seal"  # A file with the status of all the others. A cache that differs from it is built again.


@dataclasses.dataclass(frozen=True)
class Records:
    """Physical values, as `Region` reads them. Record numbers run through time, run, block row and block column."""

    source: Sequence[bytes]
    shapes: dict[str, tuple[int, ...]]  # Of a record's arrays.
    blocks: tuple[int, int]  # How many along each axis,
    block: tuple[int, int]  # and their shape in coarse cells.
    factor: int
    folder: Path

    @property
    def images(self) -> int:
        """The number of times, multiplied by that of runs."""
        return len(self.source) // math.prod(self.blocks)

    def patch(self, image: int, corner: Sequence[int], shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The predictors `[case, h, w, P]` and the target `[H, W]` of a time and run. The window is in coarse cells."""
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
        """TFDS's own decoding takes longer than the read."""
        try:
            features = tf_example_pb2.Example.FromString(self.source[number]).features.feature
        except Exception as error:  # Each record has a checksum, and the libraries have many errors for a wrong one.
            (self.folder / SEAL).unlink(missing_ok=True)
            raise InputError(
                f"The cache in {self.folder} is damaged. Run the same command to build it again."
            ) from error
        data = {name: features[name].bytes_list.value[0] for name in self.shapes}
        return {name: np.frombuffer(data[name], np.float32).reshape(shape) for name, shape in self.shapes.items()}


def open_records(region: Region, predictors: Fields, folder: Path) -> Records:
    """Opens the cache in `folder`, whose name must stand for the content. It is built if it is missing or damaged."""
    grid = region.grid
    rows, columns = (math.ceil(side / max(1, BLOCK_SIDE // grid.factor)) for side in grid.coarse_shape)
    block = math.ceil(grid.coarse_shape[0] / rows), math.ceil(grid.coarse_shape[1] / columns)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not _is_sealed(folder):
            with (
                files.atomically(folder) as partial,
                contextlib.redirect_stdout(io.StringIO()),
            ):  # It says "Downloading".
                builder = _Blocks(region, predictors, block, data_dir=partial, file_format="array_record")
                builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
                (partial / SEAL).write_text(_status(partial))
    builder = _Blocks(region, predictors, block, data_dir=folder)
    source = builder.as_data_source(split="train", deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)
    # Its plain reader can be sent to a worker process. TFDS's wrapper would take the region with it.
    return Records(source.data_source, builder.info.features.shape, (rows, columns), block, grid.factor, folder)


def _status(folder: Path) -> str:
    """Returns what changes if a file of the cache is lost, cut short or written to, or if its form does."""
    found = {
        path.relative_to(folder): path.stat() for path in sorted((folder / _Blocks.name).rglob("*")) if path.is_file()
    }
    return files.digest(
        str(_Blocks.VERSION), [(name, status.st_size, status.st_mtime_ns) for name, status in found.items()]
    )


def _is_sealed(folder: Path) -> bool:
    return (folder / SEAL).is_file() and (folder / SEAL).read_bytes() == _status(folder).encode()


def _overlaps(start: int, length: int, block: int) -> Iterator[tuple[int, int, int, int]]:
    """Yields the number of each block that a stretch meets, and the overlap: its start there, length and own start."""
    for number in range(start // block, (start + length - 1) // block + 1):
        first, end = max(start, number * block), min(start + length, (number + 1) * block)
        yield number, first - number * block, end - first, first - start


def _window(
    predictors: np.ndarray, target: np.ndarray, corner: Sequence[int], shape: Sequence[int], factor: int
) -> tuple[np.ndarray, np.ndarray]:
    (y, x), (height, width) = corner, shape
    return (
        predictors[:, y : y + height, x : x + width],
        target[y * factor : (y + height) * factor, x * factor : (x + width) * factor],
    )


class _Blocks(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    name = "blocks"
    VERSION = tfds.core.Version("2.0.0")

    def __init__(self, region: Region, predictors: Fields, block: tuple[int, int], **options: Any) -> None:
        self._region, self._predictors, self._block = region, predictors, block
        super().__init__(**options)

    def _info(self) -> tfds.core.DatasetInfo:
        file = self._region.first
        shapes = {
            "predictors": (len(file.case_labels) // file.runs, *self._block, len(self._predictors)),
            "target": tuple(side * self._region.grid.factor for side in self._block),
        }
        # ArrayRecord compresses each record with Zstandard, which is read several times as fast as TFDS's zlib.
        features = {n: tfds.features.Tensor(shape=shapes[n], dtype=np.float32, encoding="bytes") for n in shapes}
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        return {"train": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        grid, runs, numbers = self._region.grid, self._region.first.runs, itertools.count()
        sides = list(zip(grid.coarse_shape, self._block, strict=True))
        spare = np.array([(0, -side % block) for side, block in sides])  # No patch reaches into it.
        corners = list(itertools.product(*(range(0, side, block) for side, block in sides)))
        for chunk in progress(list(self._region.chunks()), f"Caching {self._region.name}"):
            predictors = np.pad(chunk.predictors(self._predictors), [(0, 0), (0, 0), *spare, (0, 0)])
            targets = np.pad(chunk.targets(), [(0, 0), (0, 0), *(spare * grid.factor)])
            for time, run, corner in itertools.product(range(len(chunk)), range(runs), corners):
                window = _window(predictors[time, run::runs], targets[time, run], corner, self._block, grid.factor)
                yield next(numbers), dict(zip(("predictors", "target"), window, strict=True))
