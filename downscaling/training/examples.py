"""Training examples: patches drawn by rain class from all regions, read, batched and prefetched.

Brings each step's examples to the devices: from a copy of the dataset that stays there, or else from the disk.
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
from downscaling.data.region import Region
from downscaling.data.schema import TARGET
from downscaling.data.splits import SplitData
from downscaling.data.transforms import Moments, Transforms, fit_channels, fit_root
from downscaling.errors import InputError
from downscaling.family import Batch, Family
from downscaling.runtime import cluster, cpu
from downscaling.runtime.cpu import map_ahead
from downscaling.runtime.progress import log, progress
from downscaling.runtime.resuming import fingerprint
from downscaling.runtime.sharding import Feed, from_host, replicated
from downscaling.settings import DataSettings
from downscaling.training.cache import BlockCache, RegionStatistics, open_cache, region_statistics
from verification.platforms import on_cpu

RESIDENT_SHARE = 1 / 3  # Of the device memory that a step leaves free. Validation needs some of the rest.
COPIED_AT_ONCE = 2**25  # In bytes. The host never holds much more of the dataset for each core.

type Places = tuple[jax.Array, ...]
type Stream = tuple[np.ndarray, int, int, int]  # The arguments of `Examples.draws`.


class Patches(NamedTuple):
    """What a step needs from the disk. Its devices add the static fields, and transform the rain."""

    predictors: np.ndarray  # [..., h, w, P], transformed
    rain: np.ndarray  # [..., H, W] in mm/h, NaN where not observed
    draws: np.ndarray  # [..., 5]: the region, the image, the corner's y and x in coarse cells, and the case.


@dataclasses.dataclass(frozen=True)
class Examples:
    transforms: Transforms
    patch: tuple[int, int]  # In coarse cells.
    records: Sequence[BlockCache]  # By region, like `static`.
    static: Sequence[np.ndarray]
    cells: Sequence[np.ndarray | None]  # Their numbers, if the family takes them.
    classes: Sequence[np.ndarray]  # The region, image and corner of each rain class's patches.
    weights: Sequence[float]
    surveys: Sequence[RegionStatistics]

    @property
    def size(self) -> int:
        """The bytes of all the training periods, as `whole_images` gives them."""
        each = (sum(part.nbytes for part in self.whole_images(n, range(1))) for n in range(len(self.records)))
        return sum(size * records.images for size, records in zip(each, self.records, strict=True))

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of one example's predictors, static fields and target."""
        fine = tuple(side * self.records[0].factor for side in self.patch)
        return (*self.patch, len(self.transforms.predictors)), (*fine, self.static[0].shape[-1]), (*fine, 1)

    def draws(self, slots: np.ndarray, per_step: int, seed: int, first_step: int) -> grain.MapDataset:
        """For each step from that one, `[*slots.shape, 5]`: where each example is from, as in `Patches`.

        `slots` numbers the `per_step` examples of a step, which depend on the seed and the step alone. Where it has -1
        for padding, so does the result.
        """
        shuffled = [grain.MapDataset.source(c).shuffle(seed + n).repeat() for n, c in enumerate(self.classes)]
        shares = np.cumsum(np.array(self.weights) / sum(self.weights))
        cases = [records.shapes["predictors"][0] for records in self.records]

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
        """The patches of those `draws`, read ahead by two threads in this process, or in each of so many `workers`."""
        steps = self.draws(slots, per_step, seed, first_step).map(
            dataclasses.replace(self, static=(), cells=(), surveys=()).cut
        )
        read = steps.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=2 if workers else 4))
        return read.mp_prefetch(grain.MultiprocessingOptions(workers), lambda *_: cluster.leave_to_parent())

    def cut(self, draws: np.ndarray) -> Patches:
        """Reads the patches of `[..., 5]` draws."""
        leading, channels = draws.shape[:-1], self.transforms.predictors
        predictors = np.zeros((*leading, *self.patch, len(channels)), np.float32)
        rain = np.zeros((*leading, *(side * self.records[0].factor for side in self.patch)), np.float32)
        for place in map(tuple, np.argwhere(draws[..., 0] >= 0)):
            region, image, y, x, case = draws[place].tolist()
            cases, rain[place] = self.records[region].patch(image, (y, x), self.patch)
            predictors[place] = cases[case]
        return Patches(self.transforms.forward(channels, predictors), rain, draws)

    def whole_images(self, region: int, images: range) -> tuple[np.ndarray, np.ndarray]:
        """Returns a region's transformed predictors, `[image, case, h, w, P]`, and its rain, `[image, H, W]`."""
        records = self.records[region]
        shape = [side // records.factor for side in self.static[region].shape[:2]]
        predictors, rain = map(np.stack, zip(*(records.patch(image, (0, 0), shape) for image in images), strict=True))
        return self.transforms.forward(self.transforms.predictors, predictors), rain


def prepare_examples(
    study: SplitData, settings: DataSettings, family: Family, has_map: bool = False, inherited: Transforms | None = None
) -> Examples:
    """Builds what the cache lacks, and fits one set of transforms to the training periods of all regions.

    To fine-tune a model they must scale as its own did, and those are `inherited`.
    """
    regions = study.period("train")
    height, width = study.patch_shape(settings.patch)
    folders = [study.cache / "examples" / _content_of(region, study) for region in regions]
    records = [open_cache(region, study.predictors, folder) for region, folder in zip(regions, folders, strict=True)]
    surveys = [
        region_statistics(r, study.predictors, study.rain, (height, width), f)
        for r, f in zip(regions, folders, strict=True)
    ]
    static = [region.first.read_static(study.static) for region in regions]

    source = ", ".join(region.source for region in regions)
    moments = functools.reduce(Moments.merge, (found.moments for found in surveys))
    static_moments = functools.reduce(Moments.merge, map(Moments.of, static))
    transforms = Transforms(
        study.rain,
        predictors=fit_channels(study.predictors, moments, settings.scaling, source),
        static=fit_channels(study.static, static_moments, settings.scaling, source),
    )
    usable = [found.patches[found.patches["observed"] >= np.float32(settings.min_observed)] for found in surveys]
    for region, patches in zip(regions, usable, strict=True):
        if not len(patches):
            raise InputError(
                f"No patch of the training period of {region.source} is observed in {settings.min_observed:.0%} of its "
                "cells, or at all. Check its target, or lower --config.data.min_observed or --config.data.patch."
            )
    classes, weights = _rain_classes(usable, settings.class_weights)
    if family.learns_root:
        root = fit_root(np.array([found.roots for found in surveys]), settings.scaling, study.rain.cap, source)
        transforms = dataclasses.replace(transforms, root=root)
    transforms = transforms.scaled_as(inherited) if inherited else transforms
    drawn = [found.ever_observed | (not family.numbers_cells) for found in surveys]
    cells = _numbered(drawn) if family.numbers_cells or has_map else [None] * len(regions)
    static = [transforms.forward_static(*fields) for fields in zip(static, cells, strict=True)]
    return Examples(transforms, (height, width), records, static, cells, classes, weights, surveys)


def _content_of(region: Region, study: SplitData) -> str:
    """The fingerprint is of the values as they are recorded, so any traces that are taken for no rain count too."""
    traces = [trace_of(file.dataset[TARGET]) for file in region.files]
    return study.fingerprints[region.name]["train"] + f"-{fingerprint(traces)}" * any(traces)


def _numbered(masks: Sequence[np.ndarray]) -> list[Any]:
    """Counts through the cells of all regions, and gives -1 where a mask is false."""
    starts = np.cumsum([0, *(mask.size for mask in masks)])
    numbers = (np.arange(start, end, dtype=np.int32) for start, end in itertools.pairwise(starts))
    return [np.where(mask, own.reshape(mask.shape), -1) for mask, own in zip(masks, numbers, strict=True)]


def _rain_classes(patches: Sequence[np.ndarray], weights: Sequence[float]) -> tuple[list[np.ndarray], list[float]]:
    """The origins of the patches in each class that has any, and its weight. Classes cut the wet share evenly."""
    weights = weights or (1.0,)
    origins = np.concatenate(
        [np.c_[np.full(len(p), n, np.int32), p["image"], p["y"], p["x"]] for n, p in enumerate(patches)]
    )
    wet = np.concatenate([found["wet"] for found in patches])
    labels = np.minimum((wet * len(weights)).astype(int), len(weights) - 1)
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
    """Returns the batches from that step on. They are the same by either way, and a step needs `step_bytes`."""
    stream = feed.local_slots, math.prod(feed.shape), seed, first_step
    if on_cpu():  # Its cores are busy with the steps, and two threads keep up with those.
        return from_disk(examples, feed, stream, workers=0)
    memory = feed.mesh.local_devices[0].memory_stats() or {}  # Some of XLA's allocators keep no figures.
    free, size = memory.get("bytes_limit", 0) - step_bytes, examples.size
    if all(cluster.gather(size <= RESIDENT_SHARE * free)):
        log.info("The training examples (%.2f GiB) are kept on each device.", size / 2**30)
        return from_devices(examples, feed, stream)
    log.info("The training examples (%.1f GiB) are read from the disk by %d processes.", size / 2**30, cpu.cores())
    return from_disk(examples, feed, stream, workers=cpu.cores())


def from_disk(examples: Examples, feed: Feed, stream: Stream, workers: int) -> Generator[Batch]:
    """Reads them in so many processes, or in threads if that is 0."""
    static = from_host(examples.static, feed.mesh)
    complete = _for_each_example(functools.partial(_complete, examples), feed)
    with contextlib.closing(iter(examples.batches(*stream, workers))) as batches:
        for patches in batches:
            yield complete(static, feed.put(patches))


def from_devices(examples: Examples, feed: Feed, stream: Stream) -> Generator[Batch]:
    """Copies the training periods to every device now. Each step then sends only the places of its patches."""

    def cut(regions: Any, draw: jax.Array) -> Batch:
        static, predictors, rain = regions
        region, image, y, x, case = draw
        coarse = _window(predictors, region, (image, case), (y, x), examples.patch, 1)
        fine = _window(rain, region, (image,), (y, x), examples.patch, examples.records[0].factor)
        return _complete(examples, static, (coarse, fine, draw))

    copies = [_copy_region(examples, number, feed.mesh) for number in range(len(examples.records))]
    regions = from_host(examples.static, feed.mesh), *zip(*copies, strict=True)
    cut_each, draws = _for_each_example(cut, feed), examples.draws(*stream)
    return (cut_each(regions, feed.put(draws[step])) for step in itertools.count())


def _for_each_example(function: Callable[[Any, Any], Batch], feed: Feed) -> Callable[[Any, Any], Batch]:
    """Compiles `function(what every device has, one example)` for the examples that each device is fed."""
    each, rows = jax.vmap(jax.vmap(function, (None, 0)), (None, 0)), feed.sharding.spec
    return jax.jit(jax.shard_map(each, mesh=feed.mesh, in_specs=(jax.P(), rows), out_specs=rows, check_vma=False))


def _complete(examples: Examples, static: Sequence[jax.Array], patch: Sequence[jax.Array]) -> Batch:
    """Returns the example of one of the `Patches`."""
    predictors, rain, (region, _, y, x, _) = patch
    fields = _window(static, region, (), (y, x), examples.patch, examples.records[0].factor)
    return Batch(predictors, fields, examples.transforms.target.forward(rain)[..., None])


def _window(
    regions: Sequence[jax.Array], region: jax.Array, index: Places, corner: Places, shape: tuple[int, int], scale: int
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


def _copy_region(examples: Examples, region: int, mesh: Mesh) -> tuple[jax.Array, ...]:
    """Returns all its `Examples.whole_images`, on every device."""
    images, first = examples.records[region].images, examples.whole_images(region, range(1))
    at_once = min(images, max(1, COPIED_AT_ONCE // sum(part.nbytes for part in first)))
    starts = np.minimum(np.arange(0, images, at_once), images - at_once).tolist()  # The last part overlaps another.
    wholes = tuple(jnp.zeros((images, *part.shape[1:]), part.dtype, device=replicated(mesh)) for part in first)
    parts = map_ahead(lambda start: examples.whole_images(region, range(start, start + at_once)), starts, cpu.cores())
    for start, part in zip(progress(starts, "Copying examples"), parts, strict=True):
        wholes = jax.block_until_ready(_paste(wholes, from_host(part, mesh), start))
    return wholes


@functools.partial(jax.jit, donate_argnums=0)
def _paste(wholes: Any, parts: Any, start: int) -> Any:
    return jax.tree.map(lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0), wholes, parts)
