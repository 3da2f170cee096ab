"""Training examples: patches that are drawn by rain class from all regions, and fed to the devices.

The patches are cut from a copy of the data that stays on the devices if it fits, and are otherwise read from disk.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from downscaling.cf.opening import trace_of
from downscaling.config import Config
from downscaling.data.region import Region
from downscaling.data.schema import TARGET, Target
from downscaling.data.splits import SplitData
from downscaling.data.target_transforms import LogTransform, RootTransform
from downscaling.data.transforms import Moments, Transforms, fit_channels, fit_root
from downscaling.errors import InputError
from downscaling.family import Batch
from downscaling.forecasting.model import Model
from downscaling.runtime import cluster, devices
from downscaling.runtime.devices import map_ahead
from downscaling.runtime.progress import log, progress
from downscaling.runtime.resuming import fingerprint
from downscaling.runtime.sharding import Feed, from_host, replicated
from downscaling.training.cache import BlockCache, RegionStatistics, open_cache, region_statistics
from verification.platforms import on_cpu

RESIDENT_SHARE = 1 / 3  # The data's share of the device memory that a step leaves free. Validation needs some too.
COPIED_AT_ONCE = 2**25  # In bytes. The host never holds much more of the dataset for each core.

type Indices = tuple[jax.Array, ...]
type DrawArguments = tuple[np.ndarray, int, int, int]


class Patches(NamedTuple):
    """What a step needs from the disk. Its devices add the static fields, and transform the rain."""

    predictors: np.ndarray  # [..., h, w, P], transformed
    rain: np.ndarray  # [..., H, W] in mm/h, NaN where not observed
    draws: np.ndarray  # [..., 5]: the region, the image, the corner's y and x in coarse cells, and the case.


@dataclasses.dataclass(frozen=True)
class Examples:
    """All that is needed to draw training patches. `caches`, `static`, `cells` and `statistics` are by region."""

    target: Target
    transforms: Transforms
    patch: tuple[int, int]  # In coarse cells.
    caches: Sequence[BlockCache]
    static: Sequence[np.ndarray]
    cells: Sequence[np.ndarray]  # The numbers of the cells, `[H, W]`, if the family takes them.
    classes: Sequence[np.ndarray]  # The region, image and corner of each rain class's patches.
    weights: Sequence[float]
    statistics: Sequence[RegionStatistics]

    @property
    def size(self) -> int:
        """The number of bytes in the training splits of all regions, as `whole_images` returns them."""
        each = (sum(part.nbytes for part in self.whole_images(n, range(1))) for n in range(len(self.caches)))
        return sum(size * cache.images for size, cache in zip(each, self.caches, strict=True))

    @property
    def fine_fields(self) -> tuple[Sequence[np.ndarray], Sequence[np.ndarray]]:
        """The static fields of each region, and any numbers of its cells, each with a channel axis."""
        return self.static, [cells[..., None] for cells in self.cells]

    def draws(self, slots: np.ndarray, per_step: int, seed: int, first_step: int) -> grain.MapDataset:
        """Returns the `Patches.draws` of each step from `first_step` on, as `[*slots.shape, 5]`.

        `slots` numbers the `per_step` examples of a step, which depend only on the seed and the step. A slot of -1 is
        padding, and gives a row of -1.
        """
        shuffled = [grain.MapDataset.source(c).shuffle(seed + n).repeat() for n, c in enumerate(self.classes)]
        shares = np.cumsum(np.array(self.weights) / sum(self.weights))
        cases = [cache.shapes["predictors"][0] for cache in self.caches]

        def draw(step: int) -> np.ndarray:
            found = np.full((*slots.shape, 5), -1, np.int32)
            for row, slot in zip(found.reshape(-1, 5), slots.ravel().tolist(), strict=True):
                if slot >= 0:
                    rng = np.random.default_rng([seed, number := step * per_step + slot])
                    row[:4] = shuffled[shares[:-1].searchsorted(rng.random(), "right")][number]
                    row[4] = rng.integers(cases[row[0]])
            return found

        return grain.MapDataset.range(first_step, 2**40).map(draw)

    def batches(
        self, slots: np.ndarray, per_step: int, seed: int, first_step: int, workers: int = 0
    ) -> grain.IterDataset:
        """Returns the patches of `draws`, read ahead by two threads in this process or in each of the `workers`."""
        reader = dataclasses.replace(self, static=(), cells=(), statistics=())  # Less is then sent to the workers.
        steps = self.draws(slots, per_step, seed, first_step).map(reader.cut)
        read = steps.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=2 if workers else 4))
        return read.mp_prefetch(grain.MultiprocessingOptions(workers), lambda *_: cluster.ignore_stop_signals())

    def cut(self, draws: np.ndarray) -> Patches:
        """Reads the patches of `[..., 5]` draws."""
        leading, channels = draws.shape[:-1], self.transforms.predictors
        predictors = np.zeros((*leading, *self.patch, len(channels)), np.float32)
        rain = np.zeros((*leading, *(side * self.caches[0].factor for side in self.patch)), np.float32)
        for place in map(tuple, np.argwhere(draws[..., 0] >= 0)):
            region, image, y, x, case = draws[place].tolist()
            cases, rain[place] = self.caches[region].patch(image, (y, x), self.patch)
            predictors[place] = cases[case]
        return Patches(self.transforms.forward(channels, predictors), rain, draws)

    def whole_images(self, region: int, images: range) -> tuple[np.ndarray, np.ndarray]:
        """Returns a region's transformed predictors, `[image, case, h, w, P]`, and its rain, `[image, H, W]`."""
        cache = self.caches[region]
        shape = [side // cache.factor for side in self.static[region].shape[:2]]
        predictors, rain = map(np.stack, zip(*(cache.patch(image, (0, 0), shape) for image in images), strict=True))
        return self.transforms.forward(self.transforms.predictors, predictors), rain


def prepare_examples(data: SplitData, config: Config, parent: Model | None = None) -> Examples:
    """Builds what the cache lacks, and fits one set of transforms to the training splits of all regions.

    When a `parent` is fine-tuned, its transforms are kept.
    """
    regions, schema, settings, family = data.split("train"), data.schema, config.settings.data, config.family
    patch, rain = data.patch_shape(settings.patch), LogTransform(schema.target.nominal_hours)
    folders = {region: data.cache / "examples" / _cache_name(region, data) for region in regions}
    caches = [open_cache(region, schema.predictors, folder) for region, folder in folders.items()]
    statistics = [region_statistics(r, schema.predictors, rain, patch, folder) for r, folder in folders.items()]
    static = [region.read_static(schema.static) for region in regions]

    source = ", ".join(region.source for region in regions)
    moments = functools.reduce(Moments.merge, (found.moments for found in statistics))
    static_moments = functools.reduce(Moments.merge, map(Moments.of, static))
    transforms = Transforms(
        rain,
        predictors=fit_channels(schema.predictors, moments, settings.scaling, source),
        static=fit_channels(schema.static, static_moments, settings.scaling, source),
    )
    usable = [found.patches[found.patches["observed"] >= np.float32(settings.min_observed)] for found in statistics]
    for region, patches in zip(regions, usable, strict=True):
        if not len(patches):
            raise InputError(
                f"No patch of the training split of {region.source} is observed in {settings.min_observed:.0%} of its "
                "cells, or at all. Check its target, or lower --config.data.min_observed or --config.data.patch."
            )
    classes, weights = _rain_classes(usable, settings.class_weights)
    target = schema.target
    if parent:
        transforms, theirs = transforms.scaled_as(parent.transforms), parent.schema.target
        target = dataclasses.replace(target, transform=theirs.transform, valid_range=theirs.valid_range)
    elif family.target_transform == RootTransform.kind:
        root = fit_root(np.array([found.roots for found in statistics]), settings.scaling, source)
        target = dataclasses.replace(target, transform=root)
    drawn = [found.ever_observed | (not family.skips_unobserved) for found in statistics]
    cells = _numbered(drawn) if family.takes_cells(config.sections["model"]) else []
    static = [transforms.forward(transforms.static, fields) for fields in static]
    return Examples(target, transforms, patch, caches, static, cells, classes, weights, statistics)


def _cache_name(region: Region, data: SplitData) -> str:
    """Returns a fingerprint of the values as they are stored, and of any traces of rain that are read as zero."""
    return fingerprint(data.fingerprints[region.name]["train"], [trace_of(f.dataset[TARGET]) for f in region.files])


def _numbered(masks: Sequence[np.ndarray]) -> list[Any]:
    """Numbers the cells of all regions consecutively, with -1 where a mask is false."""
    starts = np.cumsum([0, *(mask.size for mask in masks)])
    numbers = (np.arange(start, end, dtype=np.int32) for start, end in itertools.pairwise(starts))
    return [np.where(mask, own.reshape(mask.shape), -1) for mask, own in zip(masks, numbers, strict=True)]


def _rain_classes(patches: Sequence[np.ndarray], weights: Sequence[float]) -> tuple[list[np.ndarray], list[float]]:
    """Returns the patches and the weight of each class that is drawn. Classes are equal ranges of the wet share."""
    weights = weights or (1.0,)
    merged = np.concatenate(patches)
    regions = np.repeat(np.arange(len(patches), dtype=np.int32), [len(found) for found in patches])
    origins = np.c_[regions, merged["image"], merged["y"], merged["x"]]
    labels = np.minimum((merged["wet"] * len(weights)).astype(int), len(weights) - 1)
    shares = np.bincount(labels, minlength=len(weights)) / len(labels)
    drawn = [label for label, weight in enumerate(weights) if weight and shares[label]]
    if not drawn:
        raise InputError(
            f"config.data.class_weights is {weights}, but the rain classes hold {shares.round(2)} of the patches, "
            "driest first. Give some weight to a class that has patches."
        )
    if len(weights) > 1:
        log.info("Rain classes hold %s of the patches, and are drawn with weights %s.", shares.round(2), weights)
    return [origins[labels == label] for label in drawn], [weights[label] for label in drawn]


def feed_batches(examples: Examples, feed: Feed, seed: int, first_step: int, step_bytes: int) -> Generator[Batch]:
    """Returns the batches from `first_step` on, from the devices if the data fits beside a step's `step_bytes`.

    The batches are the same whether they come from the devices or from the disk.
    """
    stream = feed.local_slots, math.prod(feed.shape), seed, first_step
    if on_cpu():  # The cores are busy with the steps, and two threads read fast enough.
        return from_disk(examples, feed, stream, workers=0)
    memory = feed.mesh.local_devices[0].memory_stats() or {}  # Some of XLA's allocators keep no statistics.
    free, size = memory.get("bytes_limit", 0) - step_bytes, examples.size
    if all(cluster.gather(size <= RESIDENT_SHARE * free)):
        log.info("The training examples (%.2f GiB) are kept on each device.", size / 2**30)
        return from_devices(examples, feed, stream)
    log.info("The training examples (%.1f GiB) are read from the disk by %d processes.", size / 2**30, devices.cores())
    return from_disk(examples, feed, stream, workers=devices.cores())


def from_disk(examples: Examples, feed: Feed, stream: DrawArguments, workers: int) -> Generator[Batch]:
    """Yields batches that are read by `workers` processes, or by threads if that is 0."""
    static = from_host(examples.fine_fields, feed.mesh)
    complete = _for_each_example(functools.partial(_make_example, examples), feed)
    with contextlib.closing(iter(examples.batches(*stream, workers))) as batches:
        for patches in batches:
            yield complete(static, feed.put(patches))


def from_devices(examples: Examples, feed: Feed, stream: DrawArguments) -> Generator[Batch]:
    """Copies the training splits to every device now. Each step then sends only the positions of its patches."""

    def cut(regions: Any, draw: jax.Array) -> Batch:
        static, predictors, rain = regions
        region, image, y, x, case = draw
        coarse = _window(predictors, region, (image, case), (y, x), examples.patch, 1)
        fine = _window(rain, region, (image,), (y, x), examples.patch, examples.caches[0].factor)
        return _make_example(examples, static, (coarse, fine, draw))

    copies = [_copy_to_devices(examples, number, feed.mesh) for number in range(len(examples.caches))]
    regions = from_host(examples.fine_fields, feed.mesh), *zip(*copies, strict=True)
    cut_each, draws = _for_each_example(cut, feed), examples.draws(*stream)
    return (cut_each(regions, feed.put(draws[step])) for step in itertools.count())


def _for_each_example(function: Callable[[Any, Any], Batch], feed: Feed) -> Callable[[Any, Any], Batch]:
    """Compiles `function(replicated_data, one_example)` for the examples that each device is fed."""
    each, rows = jax.vmap(jax.vmap(function, (None, 0)), (None, 0)), feed.sharding.spec
    return jax.jit(jax.shard_map(each, mesh=feed.mesh, in_specs=(jax.P(), rows), out_specs=rows, check_vma=False))


def _make_example(examples: Examples, fine_fields: Any, patch: Sequence[jax.Array]) -> Batch:
    predictors, rain, (region, _, y, x, _) = patch
    place = region, (), (y, x), examples.patch, examples.caches[0].factor
    static, cells = (_window(fields, *place) if fields else None for fields in fine_fields)
    return Batch(predictors, static, examples.target.transform.forward(rain)[..., None], cells)  # type: ignore[arg-type]


def _window(
    regions: Sequence[jax.Array], region: jax.Array, index: Indices, corner: Indices, shape: tuple[int, int], scale: int
) -> jax.Array:
    """Returns a window of `regions[region][index]`, with its corner and shape in cells that are `scale` times as large.

    It is cut out of every region, which costs little, and the right one is kept.
    """

    def of_region(fields: jax.Array) -> jax.Array:
        channels = fields.shape[len(index) + 2 :]
        size = shape[0] * scale, shape[1] * scale, *channels
        start = *index, corner[0] * scale, corner[1] * scale, *(jnp.zeros_like(region) for _ in channels)
        return jax.lax.dynamic_slice(fields, start, (1,) * len(index) + size).reshape(size)

    return jax.lax.select_n(region, *map(of_region, regions))


def _copy_to_devices(examples: Examples, region: int, mesh: Mesh) -> tuple[jax.Array, ...]:
    images, first = examples.caches[region].images, examples.whole_images(region, range(1))
    at_once = min(images, max(1, COPIED_AT_ONCE // sum(part.nbytes for part in first)))
    starts = np.minimum(np.arange(0, images, at_once), images - at_once).tolist()  # The last part overlaps another.
    wholes = tuple(jnp.zeros((images, *part.shape[1:]), part.dtype, device=replicated(mesh)) for part in first)
    parts = map_ahead(
        lambda start: examples.whole_images(region, range(start, start + at_once)), starts, devices.cores()
    )
    for start, part in zip(progress(starts, "Copying examples"), parts, strict=True):
        wholes = jax.block_until_ready(_paste(wholes, from_host(part, mesh), start))
    return wholes


@functools.partial(jax.jit, donate_argnums=0)
def _paste(wholes: Any, parts: Any, start: int) -> Any:
    return jax.tree.map(lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0), wholes, parts)
