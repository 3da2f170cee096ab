"""The device mesh, and how work is shared out over it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

AXIS = "rows"
CPU_TURN_SIZE = 2**20  # Numbers in one activation, so that several fit in the cache.


def make_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    """One axis over all devices. What lies along it is up to each call of `spread`: examples, members or both."""
    return Mesh(np.array(devices or jax.devices()), (AXIS,))


def replicated(mesh: Mesh) -> jax.NamedSharding:
    return jax.NamedSharding(mesh, jax.P())


def batch_sharding(mesh: Mesh, batch_size: int) -> jax.NamedSharding:
    """For `[update, example, ...]` arrays. A batch that does not divide goes to every device, for `spread` to cut."""
    return jax.NamedSharding(mesh, jax.P(None, AXIS)) if batch_size % mesh.size == 0 else replicated(mesh)


def spread(function: Callable[[Any, Any], Any], mesh: Mesh) -> Callable[[Any, Any], Any]:
    """Shares the rows of `function(params, rows)` among the devices. Gradients of `params` are summed over them.

    `rows` and the result are pytrees whose first axis may have any length. Rows must not interact.
    """
    sharded = jax.shard_map(
        function, mesh=mesh, in_specs=(jax.P(), jax.P(AXIS)), out_specs=jax.P(AXIS), check_vma=False
    )

    def call(params: Any, rows: Any) -> Any:
        count = len(jax.tree.leaves(rows)[0])
        # Fill up with copies: their results are dropped, but a NaN in them would still reach the gradient.
        filled = jax.tree.map(lambda a: jnp.pad(a, [(0, -count % mesh.size)] + [(0, 0)] * (a.ndim - 1), "edge"), rows)
        return jax.tree.map(lambda a: a[:count], sharded(params, filled))

    return call


def in_turns(function: Callable[[Any, Any], jax.Array], row_size: int) -> Callable[[Any, Any], jax.Array]:
    """On a CPU, runs `function(params, rows)` on a few rows at a time, given the size of one row's activations.

    That keeps them in cache, and bounds the memory of XLA's CPU scheduler, which starts whatever it can.
    """

    def call(params: Any, rows: Any) -> jax.Array:
        count = len(jax.tree.leaves(rows)[0])
        size = max(n for n in range(1, count + 1) if count % n == 0 and (n == 1 or n * row_size <= CPU_TURN_SIZE))
        if size == count or jax.default_backend() != "cpu":
            return function(params, rows)
        turns = jax.tree.map(lambda a: a.reshape(count // size, size, *a.shape[1:]), rows)
        return jax.lax.collapse(jax.lax.map(lambda turn: function(params, turn), turns), 0, 2)

    return call


def compile_initializer(initialize: Callable[[jax.Array], Any], mesh: Mesh) -> Any:
    """Jits `initialize(key) -> state`, with the state on every device. It runs once, so optimising it would not pay."""
    return jax.jit(initialize, out_shardings=replicated(mesh), compiler_options={"xla_backend_optimization_level": 0})


def compile_step(step: Callable[[Any, Any], Any], mesh: Mesh, batch_size: int) -> Any:
    """Jits `step(state, batches) -> (state, metrics)` with the state on every device, updated in place."""
    whole = replicated(mesh)
    return jax.jit(step, in_shardings=(whole, batch_sharding(mesh, batch_size)), out_shardings=whole, donate_argnums=0)
