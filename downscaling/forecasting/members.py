"""Draws members in blocks of bounded size, on all local devices. It needs nothing but arrays."""

import collections
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from downscaling.family import Sampler

# Fine cells that a network takes at once: what stays in a CPU's cache, or keeps an accelerator busy.
CPU_BATCH_CELLS, ACCELERATOR_BATCH_CELLS = 2**14, 2**20
BLOCK_VALUES = 2**22
# With a second call under way, a CPU's cores stay busy through serial stretches, and a GPU through transfers.
CALLS_PER_DEVICE = 2


class Block(NamedTuple):
    """Some members of some consecutive cases."""

    first_case: int
    first_member: int
    values: np.ndarray  # [case, member, H, W]


def case_key(*identity: int | str) -> np.ndarray:
    """The data of a random key that depends on these labels alone, so on no batch, order or device."""
    return np.frombuffer(hashlib.sha256(repr(identity).encode()).digest()[:8], "<u4")


class MemberProgram:
    """A sampler's loop over members, compiled once for each grid, whatever the numbers of cases and members."""

    def __init__(self, sampler: Sampler, devices: Sequence[jax.Device] | None = None) -> None:
        self._sampler = sampler
        self._devices = devices or jax.local_devices()
        self._compiled = jax.jit(self._loop)

    def blocks(
        self,
        weights: Any,
        cases: Iterable[tuple[np.ndarray, np.ndarray]],
        static: np.ndarray,
        members: int,
        finish: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> Iterator[Block]:
        """The members in order, for cases of transformed predictors `[h, w, P]` and a `case_key`.

        `static` is `[H, W, S]`. `finish` is applied to each block's values while other blocks are being drawn.
        """
        batch_size, capacity = self._sizes(static.shape[:2])
        workers = CALLS_PER_DEVICE * len(self._devices)
        size = math.ceil(members / (workers * math.ceil(members / (workers * capacity))))  # The same for each worker.
        constants = itertools.cycle([jax.device_put((weights, static[None]), device) for device in self._devices])

        def draw(on_device: Any, batch: list[tuple[np.ndarray, np.ndarray]], first_case: int, first: int) -> Block:
            filled = batch + batch[:1] * (batch_size - len(batch))
            count = min(size, members - first)
            values = self._compiled(*on_device, *map(np.stack, zip(*filled, strict=True)), first, count)
            return Block(first_case, first, finish(np.asarray(values)[:count, : len(batch)].swapaxes(0, 1)))

        remaining = iter(cases)
        pending: collections.deque[Future[Block]] = collections.deque()
        with ThreadPoolExecutor(workers) as pool:
            for number, batch in enumerate(iter(lambda: list(itertools.islice(remaining, batch_size)), [])):
                for first in range(0, members, size):
                    pending.append(pool.submit(draw, next(constants), batch, number * batch_size, first))
                    if len(pending) > workers:
                        yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _sizes(self, shape: Sequence[int]) -> tuple[int, int]:
        """The cases in a call, and the most members."""
        cells = CPU_BATCH_CELLS if self._devices[0].platform == "cpu" else ACCELERATOR_BATCH_CELLS
        batch_size = min(max(1, cells // math.prod(shape)), 64)
        return batch_size, min(max(1, BLOCK_VALUES // (batch_size * math.prod(shape))), 16)

    def _loop(
        self, weights: Any, static: jax.Array, predictors: jax.Array, keys: jax.Array, first: int, count: int
    ) -> jax.Array:
        condition = self._sampler.condition(weights, predictors, static)
        case_keys = jax.random.wrap_key_data(keys, impl="threefry2x32")

        def add_member(index: int, members: jax.Array) -> jax.Array:
            member_keys = jax.vmap(jax.random.fold_in, (0, None))(case_keys, first + index)
            return members.at[index].set(self._sampler.draw(weights, condition, member_keys))

        batch_size, capacity = self._sizes(static.shape[1:3])
        return jax.lax.fori_loop(
            0, count, add_member, jnp.zeros((capacity, batch_size, *static.shape[1:3]), jnp.float32)
        )
