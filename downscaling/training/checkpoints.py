"""Orbax checkpoints. The latest two are kept to resume from, and the best one is kept to become the model.

Every device has the whole state, so the leader alone saves it, and any number of devices can restore it.
"""

import contextlib
import json
import math
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from downscaling.errors import InputError
from downscaling.runtime import cluster, costs, files
from downscaling.runtime.files import upgrade
from downscaling.runtime.progress import log

CRPS, RALSD = "validation_crps", "validation_ralsd"
STATE, SCORES, RECORD = "default", "metrics/metrics", "checkpoint.json"  # The first two names are Orbax's.
LATEST_KEPT = 2  # One is then left if the newest is damaged.

Scores = dict[str, float]


def schedule(steps: int, count: int, validates_all: bool = False) -> dict[int, bool]:
    """Returns `count` evenly spaced steps to save at, and whether to validate each. By default the last third are."""
    unvalidated = 0 if validates_all else count - max(1, count // 3)
    return {math.ceil(n * steps / count): n > unvalidated for n in range(1, count + 1)}


def without_keys(state: Any) -> Any:
    """Replaces each random key with its plain data, which can be saved."""
    return jax.tree.map(lambda a: jax.random.key_data(a) if _is_key(a) else a, state)


def with_keys(state: Any, like: Any) -> Any:
    return jax.tree.map(lambda a, b: jax.random.wrap_key_data(a) if _is_key(b) else a, state, like)


class Checkpoints:
    """Saves and restores pytrees of NumPy arrays with the shapes of `like`. It writes in order, in the background."""

    def __init__(self, folder: Path, like: Any, writer: ThreadPoolExecutor, decibel_cost: float) -> None:
        self._folder, self._like, self._writer, self._decibel_cost = folder.resolve(), like, writer, decibel_cost
        self._pending: list[Future[None]] = []

    def save(self, step: int, state: Callable[[], Any]) -> None:
        self.wait()  # Otherwise a slow disk could fill the memory with states.
        if cluster.is_leader():
            self._pending.append(self._writer.submit(self._write, step, state()))

    def set_scores(self, step: int, scores: Scores) -> None:
        if cluster.is_leader():
            self._pending.append(self._writer.submit(self._write_scores, step, scores))

    def check(self) -> None:
        """Raises the error of any write that has failed."""
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).result()

    def latest(self) -> tuple[int, Any, Scores | None]:
        """Returns the step, the state and any scores of the latest checkpoint. The step is 0 if there is none."""
        return self._restore(self._latest_first)

    def best(self) -> tuple[int, Any, Scores | None]:
        """Returns the best checkpoint, or the latest if none has a score, as after `train.steps` was lowered."""
        self.wait()
        return self._restore(self._best_first)

    def best_step(self) -> int:
        self.wait()
        return cluster.by_leader(lambda: self._best_first()[0])

    def _restore(self, ranked: Callable[[], list[int]]) -> tuple[int, Any, Scores | None]:
        """Restores the first undamaged checkpoint, and sets aside those ranked before it."""
        states, damaged = {}, dict[int, str]()

        def choose() -> tuple[int, Scores | None]:
            for step in ranked():
                try:
                    states[step] = self._read(step)
                except MemoryError:
                    raise
                except Exception as error:  # Orbax passes on whatever its storage layers raise.
                    damaged[step] = type(error).__name__
                    continue
                for bad, cause in damaged.items():
                    files.remove(aside := self._folder / f"{bad}.damaged")
                    (self._folder / str(bad)).rename(aside)
                    log.warning(
                        "Warning: checkpoint %d is damaged (%s), and is now %s. Using %d.", bad, cause, aside, step
                    )
                return step, self._scores(step)
            if damaged:
                raise InputError(
                    f"Cannot read any checkpoint in {self._folder} ({damaged}). Restore one from a backup, or delete "
                    "that folder to start again."
                )
            return 0, None

        step, score = cluster.by_leader(choose)
        return step, (states[step] if states else step and self._read(step)), score

    def _read(self, step: int) -> Any:
        folder = self._folder / str(step)
        like = jax.tree.map(lambda a: np.broadcast_to(np.zeros((), a.dtype), a.shape), self._like)
        state = _single_process_checkpointer().restore(folder / STATE, args=ocp.args.StandardRestore(like))
        record = upgrade("checkpoint", files.read_json(folder / RECORD) if (folder / RECORD).exists() else {})
        if record["checksum"] not in (None, _checksum(state)):
            raise ValueError("Its values have changed.")
        return state

    def _write(self, step: int, state: Any) -> None:
        files.require_space(self._folder, costs.size_of(jax.tree.leaves(state)))
        for leftover in self._folder.glob(".*.partial"):
            files.remove(leftover)
        with files.atomically(self._folder / str(step)) as partial:
            files.write_json(partial / RECORD, {"checksum": _checksum(state)})
            _single_process_checkpointer().save(partial / STATE, args=ocp.args.StandardSave(state))
        for old in set(self._latest_first()[LATEST_KEPT:]) - set(self._best_first()[:1]):
            # Renaming it first means that a half-deleted checkpoint is never seen.
            files.remove((self._folder / str(old)).rename(self._folder / f".{old}.partial"))

    def _write_scores(self, step: int, scores: Scores) -> None:
        if (self._folder / str(step)).exists():  # Its save may have failed.
            files.write_text(self._folder / str(step) / SCORES, json.dumps(scores))

    def _latest_first(self) -> list[int]:
        return sorted((int(path.name) for path in self._folder.glob("*") if path.name.isdecimal()), reverse=True)

    def _best_first(self) -> list[int]:
        def cost(step: int) -> float:
            scores = self._scores(step)
            return scores[CRPS] * (1 + self._decibel_cost * scores.get(RALSD, 0)) if scores else math.inf

        return sorted(self._latest_first(), key=cost)

    def _scores(self, step: int) -> Scores | None:
        try:
            stored = json.loads((self._folder / str(step) / SCORES).read_bytes())
            return {name: float(stored[name]) for name in (CRPS, RALSD) if name == CRPS or name in stored}
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None


@contextlib.contextmanager
def open_checkpoints(folder: Path, like: Any, decibel_cost: float = 0.0) -> Iterator[Checkpoints]:
    """Yields the checkpoints in `folder`. Leaving the block waits for any save that is under way."""
    with ThreadPoolExecutor(1) as writer:
        checkpoints = Checkpoints(folder, like, writer, decibel_cost)
        yield checkpoints
        checkpoints.wait()


def _single_process_checkpointer() -> ocp.Checkpointer:
    index = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(index, active_processes={index}, barrier_sync_key_prefix=str(index))
    return ocp.Checkpointer(ocp.StandardCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


def _checksum(state: Any) -> int:
    """Returns a checksum of our own, since Orbax does not notice every changed byte."""
    return zlib.crc32(str([zlib.crc32(np.ascontiguousarray(leaf).data) for leaf in jax.tree.leaves(state)]).encode())


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
