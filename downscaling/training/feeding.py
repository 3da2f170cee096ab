"""Brings each step's examples to the devices: from a copy of the dataset that stays there, or else from the disk."""

import contextlib
import functools
import itertools
import math
from collections.abc import Generator, Sequence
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


def feed_batches(examples: Examples, feed: Feed, seed: int, first_step: int, step_bytes: int) -> Generator[Batch]:
    """Returns the batches from that step on. They are the same by either way, and a step needs `step_bytes`."""
    stream = feed.local_slots, math.prod(feed.shape), seed, first_step
    if on_cpu():  # Its cores are busy with the steps, and two threads keep up with those.
        return from_disk(examples, feed, stream, workers=0)
    free = feed.mesh.local_devices[0].memory_stats()["bytes_limit"] - step_bytes
    size = examples.size
    if all(cluster.gather(size <= RESIDENT_SHARE * free)):
        log.info("The training examples (%.2f GiB) are kept on each device.", size / 2**30)
        return from_devices(examples, feed, stream)
    log.info("The training examples (%.1f GiB) are read from the disk by %d processes.", size / 2**30, cpu.cores())
    return from_disk(examples, feed, stream, workers=cpu.cores())


def from_disk(examples: Examples, feed: Feed, stream: tuple[Any, ...], workers: int) -> Generator[Batch]:
    """`stream` has the arguments of `Examples.draws`."""
    with contextlib.closing(iter(examples.batches(*stream, workers=workers))) as batches:
        for batch in batches:
            yield feed.put(Batch(*batch[:3]))


def from_devices(examples: Examples, feed: Feed, stream: tuple[Any, ...]) -> Generator[Batch]:
    """Copies the training periods to every device now. Each step then sends only the places of its patches."""
    regions = [_copy_region(examples, number, feed.mesh) for number in range(len(examples.records))]
    cut_each = jax.vmap(jax.vmap(functools.partial(_cut, examples.patch), (None, 0)), (None, 0))
    rows = feed.sharding.spec
    cut = jax.jit(jax.shard_map(cut_each, mesh=feed.mesh, in_specs=(jax.P(), rows), out_specs=rows, check_vma=False))
    draws = examples.draws(*stream)
    return (cut(regions, feed.put(draws[step])) for step in itertools.count())


def _copy_region(examples: Examples, region: int, mesh: Mesh) -> Batch:
    """Returns its transformed predictors `[image, case, h, w, P]`, static fields and target `[image, H, W, 1]`."""
    images, first = examples.records[region].images, examples.whole_images(region, range(1))
    at_once = min(images, max(1, COPIED_AT_ONCE // sum(part.nbytes for part in first)))
    starts = np.minimum(np.arange(0, images, at_once), images - at_once).tolist()  # The last part overlaps another.
    wholes = tuple(jnp.zeros((images, *part.shape[1:]), part.dtype, device=replicated(mesh)) for part in first)
    parts = map_ahead(lambda start: examples.whole_images(region, range(start, start + at_once)), starts, cpu.cores())
    for start, part in zip(progress(starts, "Copying examples"), parts, strict=True):
        wholes = jax.block_until_ready(_paste(wholes, from_host(part, mesh), start))
    return Batch(wholes[0], from_host(examples.static[region], mesh), wholes[1])


@functools.partial(jax.jit, donate_argnums=0)
def _paste(wholes: Any, parts: Any, start: int) -> Any:
    return jax.tree.map(lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0), wholes, parts)


def _cut(patch: tuple[int, int], regions: Sequence[Batch], draw: jax.Array) -> Batch:
    """Cuts the patch out of every region, which costs little, and keeps that of its own."""
    region, image, y, x, case = draw

    def window(fields: jax.Array, leading: tuple[jax.Array, ...], scale: int) -> jax.Array:
        shape = patch[0] * scale, patch[1] * scale, fields.shape[-1]
        corner = *leading, y * scale, x * scale, jnp.zeros_like(x)
        return jax.lax.dynamic_slice(fields, corner, (1,) * len(leading) + shape).reshape(shape)

    def of_region(fields: Batch) -> Batch:
        factor = fields.target.shape[-2] // fields.predictors.shape[-2]
        return Batch(*map(window, fields, [(image, case), (), (image,)], [1, factor, factor]))

    return jax.tree.map(lambda *patches: jax.lax.select_n(region, *patches), *map(of_region, regions))
