"""The device mesh, and how work is shared out over it."""

import dataclasses
import functools
import logging
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh
from jaxlib import xla_client

from downscaling.family import Batch, Layout
from downscaling.runtime.devices import compiler_options, cores
from verification.platforms import on_cpu, target_platform

AXIS = "rows"
_AUTOMATIC = (AxisType.Auto,)  # The default differs among JAX's releases.
CPU_TURN_SIZE = 2**20  # The limit on the values in one activation, so that several fit in the CPU's cache.

Rows = Callable[[Any, Any], Any]  # It takes parameters, and a pytree whose first axis runs over independent rows.


def make_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Returns a mesh with one axis. Each call of `spread` decides what lies along it: examples, members or both."""
    ordered = sorted(devices or jax.devices(), key=lambda device: device.process_index)
    return Mesh(np.array(ordered), (AXIS,), _AUTOMATIC)


@functools.cache
def core_devices() -> Sequence[jax.Device]:
    """Returns one CPU device for each core, unless the user has chosen their number.

    JAX has one CPU device by default. The others then come from a client of our own, which leaves `jax.devices()` as
    it is, so that training from Python is as fast as the command and gives the same weights.
    """
    if cores() == 1 or has_chosen_cpu_devices():
        return jax.devices()
    return xla_client.make_cpu_client(num_devices=cores()).devices()  # type: ignore[attr-defined]


def has_chosen_cpu_devices() -> bool:
    in_flags = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    return in_flags or jax.config.jax_num_cpu_devices >= 0  # type: ignore[attr-defined]


def abstract_mesh(size: int) -> AbstractMesh:
    """Returns a mesh for tracing a step without real devices."""
    return AbstractMesh((size,), (AXIS,), _AUTOMATIC)


def replicated(mesh: Mesh) -> jax.NamedSharding:
    return jax.NamedSharding(mesh, jax.P())


def from_host(tree: Any, mesh: Mesh) -> Any:
    """Copies arrays that every process has to every device."""
    return jax.tree.map(lambda a: jax.make_array_from_callback(a.shape, replicated(mesh), lambda _: a), tree)


@dataclasses.dataclass(frozen=True)
class Feed:
    """How the `[update, example]` examples of a step reach the devices. Each example is read by only one process."""

    mesh: Mesh
    shape: tuple[int, ...]

    @property
    def slots(self) -> np.ndarray:
        """The examples' numbers, padded with -1 if needed so that the columns divide evenly among the devices."""
        numbers = np.arange(math.prod(self.shape))
        if self.shape[1] % self.mesh.size == 0:
            return numbers.reshape(self.shape)
        return np.pad(numbers, (0, -len(numbers) % self.mesh.size), constant_values=-1)[None]

    @property
    def local_slots(self) -> np.ndarray:
        is_local = [device.process_index == jax.process_index() for device in self.mesh.devices]
        return self.slots[:, np.repeat(is_local, self.slots.shape[1] // self.mesh.size)]

    @property
    def sharding(self) -> jax.NamedSharding:
        return jax.NamedSharding(self.mesh, jax.P(None, AXIS))

    def put(self, local: Any) -> Any:
        """Sends this process's arrays to the devices. Their shapes must start with that of `local_slots`."""
        return jax.make_array_from_process_local_data(self.sharding, local)

    def unpack(self, fed: Any) -> Any:
        if self.slots.shape == self.shape:
            return fed
        whole = _on_every_device(fed, self.mesh)
        return jax.tree.map(lambda a: a[0, : math.prod(self.shape)].reshape(*self.shape, *a.shape[2:]), whole)


def spread(function: Rows, mesh: Mesh, microbatches: int = 1, rows_per_example: int = 1) -> Rows:
    """Shares the rows of `function(params, rows)` among the devices. Gradients of `params` are summed over them.

    There may be any number of rows. A device splits its rows into `microbatches`, and accumulates the gradients.
    If the examples do not divide among the devices, each device holds all the rows and all the results. XLA would
    otherwise move parts of them among the devices before and after every operation.
    """

    def call(params: Any, rows: Any) -> Any:
        count = _count(rows)
        turns = min(microbatches, math.ceil(count / mesh.size))
        local = function if turns == 1 else lambda *both: _in_parts(jax.checkpoint(function), turns, *both)
        split = jax.P(AXIS)
        sharded = jax.shard_map(local, mesh=mesh, in_specs=(jax.P(), split), out_specs=split, check_vma=False)
        # Pad with copies. Their results are dropped, but a NaN in them would still reach the gradient.
        spare = -count % (mesh.size * turns)
        filled = jax.tree.map(lambda a: jnp.pad(a, [(0, spare)] + [(0, 0)] * (a.ndim - 1), "edge"), rows)
        is_even = count % (mesh.size * rows_per_example) == 0
        place = (lambda tree: tree) if is_even else functools.partial(_on_every_device, mesh=mesh)
        return jax.tree.map(lambda a: a[:count], place(sharded(params, place(filled))))

    return call


def summed_over_devices(function: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """Returns a function that sums `function(device_number, *arguments)` over the devices. All get the whole sum."""

    def local(*arguments: Any) -> Any:
        return jax.lax.psum(function(jax.lax.axis_index(AXIS), *arguments), AXIS)

    return jax.shard_map(local, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)


def note_idle_devices(work: str, rows: int, mesh: Mesh) -> None:
    """Logs a note if `spread` cannot keep all the devices busy with this many rows."""
    if (busy := rows / (mesh.size * math.ceil(rows / mesh.size))) < 1:
        logging.getLogger(__name__).info(
            "%s: %d pieces of work leave %d devices idle for %.0f%% of their time. A config.train.batch_size that is "
            "a multiple of %d would fill them.",
            *(work, rows, mesh.size, 100 * (1 - busy), mesh.size),
        )


def in_cpu_chunks(function: Rows, row_size: int) -> Rows:
    """On a CPU, runs `function(params, rows)` on a few rows at a time, given the size of one row's activations.

    That keeps them in cache, and bounds the memory of XLA's CPU scheduler, which starts whatever it can.
    """

    def call(params: Any, rows: Any) -> jax.Array:
        count = _count(rows)
        size = max(n for n in range(1, count + 1) if count % n == 0 and (n == 1 or n * row_size <= CPU_TURN_SIZE))
        if size == count or not on_cpu():
            return function(params, rows)
        return _in_parts(function, count // size, params, rows)

    return call


def compile_initializer(initialize: Callable[..., Any], mesh: Mesh) -> Any:
    """Jits `initialize(...) -> state`, with the state on every device. It runs once, so optimising it would not pay."""
    return jax.jit(initialize, out_shardings=replicated(mesh), compiler_options={"xla_backend_optimization_level": 0})


def compile_step(step: Callable[[Any, Any], Any], feed: Feed) -> Any:
    """Jits `step(state, batches) -> (state, metrics)` with the state on every device, updated in place.

    The caller must wait for the metrics of a recent step: CPU devices deadlock once dozens are queued.
    """

    def train_step(state: Any, fed: Any) -> Any:
        return step(state, feed.unpack(fed))

    whole, options = replicated(feed.mesh), compiler_options(target_platform(), feed.mesh.size)
    if not on_cpu():  # By default XLA would sum the gradients over the devices in parts of 30 MB.
        options["xla_gpu_all_reduce_combine_threshold_bytes"] = 2**30
    return jax.jit(
        train_step, in_shardings=(whole, feed.sharding), out_shardings=whole, donate_argnums=0, compiler_options=options
    )


def abstract_batch(layout: Layout, leading: Sequence[int], with_cells: bool) -> Any:
    """Returns a `Batch` of the shapes and types of training examples, with these leading axes."""
    coarse, fine = (*leading, *(side // layout.factor for side in layout.patch)), (*leading, *layout.patch)
    shapes = (*coarse, layout.predictors), (*fine, layout.static), (*fine, layout.targets)
    arrays = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return Batch._make([*arrays, jax.ShapeDtypeStruct((*fine, 1), np.int32) if with_cells else None])


def _count(rows: Any) -> int:
    return len(jax.tree.leaves(rows)[0])


def _in_parts(function: Rows, parts: int, params: Any, rows: Any) -> Any:
    stacked = jax.tree.map(lambda a: a.reshape(parts, len(a) // parts, *a.shape[1:]), rows)
    return jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), jax.lax.map(lambda part: function(params, part), stacked))


def _on_every_device(tree: Any, mesh: Mesh) -> Any:
    return jax.lax.with_sharding_constraint(tree, replicated(mesh))
