"""Brings each step's examples to the devices: from a copy of the dataset that stays there, or else from the disk."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from downscaling import cluster, cpu
from downscaling.data.examples import Examples
from downscaling.family import Batch
from downscaling.mesh import Feed, from_host, replicated
from downscaling.progress import log, progress
from downscaling.threads import map_ahead
from verification.platforms import on_cpu

RESIDENT_SHARE = 1 / 3  # Of the device memory that a step leaves free. Validation needs some of the rest.
COPIED_AT_ONCE = 2**25  # In bytes. The host never holds much more of the dataset for each core.

type Places = tuple[jax.Array, ...]
type Stream = tuple[np.ndarray, int, int, int]  # The arguments of `Examples.draws`.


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
