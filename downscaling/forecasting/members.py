"""The drawing of members in blocks of bounded size, on all local devices. It works on plain arrays."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from downscaling.family import Sampler
from downscaling.runtime.devices import compiler_options, cores, cores_with_room_for, map_ahead
from verification.platforms import on_cpu, target_platform

# A network takes this many fine cells at once: as many as fit in a CPU's cache, or keep an accelerator busy.
CPU_BATCH_CELLS, ACCELERATOR_BATCH_CELLS = 2**14, 2**20
BLOCK_VALUES = 2**22
CALLS_PER_ACCELERATOR = 4  # The other calls keep it busy while the members of one are copied to the host.

Case = tuple[np.ndarray, np.ndarray]  # Transformed predictors, `[h, w, P]`, and a `case_key`.


class Block(NamedTuple):
    """Some members of some consecutive cases."""

    first_case: int
    first_member: int
    values: Any  # [case, member, H, W, C], as a NumPy or a JAX array


def case_key(*identity: int | str) -> np.ndarray:
    """Returns the data of a random key that depends only on these labels, and not on any batch, order or device."""
    return np.frombuffer(hashlib.sha256(repr(identity).encode()).digest()[:8], "<u4")


def join_members(blocks: Iterable[Block]) -> Iterator[Any]:
    """Yields `[case, member, H, W, C]`: all the members of some consecutive cases at a time."""
    for _, same_cases in itertools.groupby(blocks, key=lambda block: block.first_case):
        parts = [block.values for block in same_cases]
        yield parts[0].__array_namespace__().concatenate(parts, axis=1)


class MemberProgram:
    """A sampler's loop over members, compiled once for each grid, whatever the numbers of cases and members."""

    def __init__(self, sampler: Sampler, devices: Sequence[jax.Device] | None = None, channels: int = 1) -> None:
        self._sampler, self._channels, self._is_cpu = sampler, channels, on_cpu()
        self._devices = devices or jax.local_devices()[: 1 if self._is_cpu else None]
        self._jitted = jax.jit(self._loop, compiler_options=compiler_options(target_platform()))

    def blocks(
        self,
        weights: Any,
        cases: Iterable[Case],
        static: np.ndarray,
        members: int,
        finish: Callable[[jax.Array], jax.Array] = lambda outputs: outputs,
        on_device: bool = False,
        cells: np.ndarray | None = None,
    ) -> Iterator[Block]:
        """Yields the members in order.

        Args:
            static: The transformed static fields, `[H, W, S]`.
            finish: A function to apply to `[..., H, W, C]` fields on their device, while other blocks are drawn.
            on_device: Whether an accelerator's blocks stay there. All others hold NumPy arrays.
            cells: The numbers of the cells, `[H, W]`, if the sampler takes them.
        """
        (batch_size, capacity), remaining = self._sizes(static.shape[:2]), iter(cases)
        batches = iter(lambda: list(itertools.islice(remaining, batch_size)), [])
        if (first_batch := next(batches, None)) is None:
            return
        constants = [jax.device_put((weights, _fine_fields(static, cells)), device) for device in self._devices]
        workers, turns = self._workers(*constants[0], *_fill(first_batch, batch_size, 0, 1)), itertools.cycle(constants)

        def calls() -> Iterator[tuple[Any, list[Case], int, range]]:
            for number, batch in enumerate(itertools.chain([first_batch], batches)):
                copies = batch_size // len(batch)
                rounds = math.ceil(members / (copies * workers * capacity))
                each = math.ceil(members / (copies * workers * rounds))  # The same for each worker.
                for first in range(0, members, each * copies):
                    yield next(turns), batch, number * batch_size, range(members)[first : first + each * copies]

        def draw(call: tuple[Any, list[Case], int, range]) -> Block:
            own_constants, batch, first_case, wanted = call
            each = math.ceil(len(wanted) / (batch_size // len(batch)))
            values = finish(self._jitted(*own_constants, *_fill(batch, batch_size, wanted.start, each)))
            copy, turn = np.divmod(np.arange(len(wanted)), each)
            places = turn[None], copy * len(batch) + np.arange(len(batch))[:, None]
            if self._is_cpu:
                return Block(first_case, wanted.start, np.asarray(values)[places])
            values = _take(values, places)
            return Block(
                first_case, wanted.start, jax.device_put(values, self._devices[0]) if on_device else np.asarray(values)
            )

        yield from map_ahead(draw, calls(), workers)

    def trace(
        self, weights: Any, predictors: np.ndarray, static: np.ndarray, cells: np.ndarray | None = None
    ) -> tuple[jax.stages.Traced, int]:
        """Returns the program for cases like this one, and how many members each turn of its loop draws."""
        size = self._sizes(static.shape[:2])[0]
        rows = _fill([(predictors, case_key())], size, 0, 1)
        return self._jitted.trace(weights, _fine_fields(static, cells), *rows), size

    def _workers(self, *arguments: Any) -> int:
        """Returns how many calls run at once."""
        if not self._is_cpu:
            return CALLS_PER_ACCELERATOR * len(self._devices)
        memory: Any = self._jitted.lower(*arguments).compile().memory_analysis()
        return min(cores(), cores_with_room_for(memory.temp_size_in_bytes))

    def _sizes(self, shape: Sequence[int]) -> tuple[int, int]:
        """Returns the number of cases in a call, and the most members that it can draw for each."""
        cells = CPU_BATCH_CELLS if self._is_cpu else ACCELERATOR_BATCH_CELLS
        batch_size = min(max(1, cells // math.prod(shape)), 64)
        return batch_size, min(max(1, BLOCK_VALUES // (batch_size * math.prod(shape))), 16)

    def _loop(
        self,
        weights: Any,
        fine: Sequence[jax.Array],
        predictors: jax.Array,
        keys: jax.Array,
        firsts: jax.Array,
        count: int,
    ) -> jax.Array:
        condition = self._sampler.condition(weights, predictors, *fine)
        case_keys = jax.random.wrap_key_data(keys, impl="threefry2x32")

        def add_member(index: int, members: jax.Array) -> jax.Array:
            member_keys = jax.vmap(jax.random.fold_in)(case_keys, firsts + index)
            return members.at[index].set(self._sampler.draw(weights, condition, member_keys).reshape(members.shape[1:]))

        batch_size, capacity = self._sizes(shape := fine[0].shape[1:3])
        members = jnp.zeros((capacity, batch_size, *shape, self._channels), jnp.float32)
        return jax.lax.fori_loop(0, count, add_member, members)


def _fine_fields(static: np.ndarray, cells: np.ndarray | None) -> list[np.ndarray]:
    return [static[None]] if cells is None else [static[None], cells[None, :, :, None].astype(np.int32)]


@jax.jit
def _take(values: jax.Array, places: tuple[np.ndarray, np.ndarray]) -> jax.Array:
    return values[places]


def _fill(batch: list[Case], size: int, first: int, each: int) -> tuple[Any, ...]:
    """Returns the arguments of a call. Cases are repeated to fill it, and each copy draws the next `each` members."""
    copy, case = np.divmod(np.arange(size, dtype=np.int32), len(batch))
    return *(np.stack(part)[case] for part in zip(*batch, strict=True)), first + each * copy, each
