"""Orbax checkpoints: the latest two, to resume from, and the best, to become the model.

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
STATE, SCORES, RECORD = "default", "metrics/metrics", "checkpoint.json"  # The first two as Orbax's manager has them.
LATEST_KEPT = 2  # So that one is left if the newest is damaged.

Scores = dict[str, float]


def schedule(steps: int, count: int, validates_all: bool = False) -> dict[int, bool]:
    """The `count` evenly spaced steps to save at, and whether each is validated: all, or those of the last third."""
    unvalidated = 0 if validates_all else count - max(1, count // 3)
    return {math.ceil(n * steps / count): n > unvalidated for n in range(1, count + 1)}


def cost_of(scores: Scores | None, decibel_cost: float) -> float:
    """The checkpoint with the least becomes the model."""
    return scores[CRPS] * (1 + decibel_cost * scores.get(RALSD, 0)) if scores else math.inf


def without_keys(state: Any) -> Any:
    """With the plain data of each random key in its place."""
    return jax.tree.map(lambda a: jax.random.key_data(a) if _is_key(a) else a, state)


def with_keys(state: Any, like: Any) -> Any:
    return jax.tree.map(lambda a, b: jax.random.wrap_key_data(a) if _is_key(b) else a, state, like)


class Checkpoints:
    """States are pytrees of NumPy arrays, with the shapes of `like`. Changes are made in order, in the background."""

    def __init__(self, folder: Path, like: Any, writer: ThreadPoolExecutor, decibel_cost: float) -> None:
        self._folder, self._like, self._writer, self._decibel_cost = folder.resolve(), like, writer, decibel_cost
        self._pending: list[Future[None]] = []

    def save(self, step: int, state: Callable[[], Any]) -> None:
        self.wait()  # So that a slow disk cannot fill the memory with states.
        if cluster.is_leader():
            self._pending.append(self._writer.submit(self._write, step, state()))

    def set_scores(self, step: int, scores: Scores) -> None:
        if cluster.is_leader():
            self._pending.append(self._writer.submit(self._write_scores, step, scores))

    def check(self) -> None:
        """Raises the error of any change that has failed."""
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).result()

    def latest(self) -> tuple[int, Any, Scores | None]:
        """Its step, state and any scores; step 0 if there is none."""
        return self._restore(self._steps)

    def best(self) -> tuple[int, Any, Scores | None]:
        """The latest stands in if none has a score, as when `train.steps` was lowered to an early checkpoint."""
        self.wait()
        return self._restore(self._by_score)

    def best_step(self) -> int:
        self.wait()
        return cluster.by_leader(lambda: self._by_score()[0])

    def _restore(self, ranked: Callable[[], list[int]]) -> tuple[int, Any, Scores | None]:
        """The first that is whole. Those before it are set aside, unless that would leave nothing."""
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
                for lost, cause in damaged.items():
                    files.remove(aside := self._folder / f"{lost}.damaged")
                    (self._folder / str(lost)).rename(aside)
                    log.warning(
                        "Warning: checkpoint %d is damaged (%s), and is now %s. Using %d.", lost, cause, aside, step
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
        state = _checkpointer().restore(folder / STATE, args=ocp.args.StandardRestore(like))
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
            _checkpointer().save(partial / STATE, args=ocp.args.StandardSave(state))
        for old in set(self._steps()[LATEST_KEPT:]) - set(self._by_score()[:1]):
            files.remove((self._folder / str(old)).rename(self._folder / f".{old}.partial"))  # Never half there.

    def _write_scores(self, step: int, scores: Scores) -> None:
        if (self._folder / str(step)).exists():  # Its save may have failed.
            files.write_text(self._folder / str(step) / SCORES, json.dumps(scores))

    def _steps(self) -> list[int]:
        """The latest first."""
        return sorted((int(path.name) for path in self._folder.glob("*") if path.name.isdecimal()), reverse=True)

    def _by_score(self) -> list[int]:
        return sorted(self._steps(), key=lambda step: cost_of(self._scores(step), self._decibel_cost))

    def _scores(self, step: int) -> Scores | None:
        try:
            stored = json.loads((self._folder / str(step) / SCORES).read_bytes())
            return {name: float(stored[name]) for name in (CRPS, RALSD) if name == CRPS or name in stored}
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None


@contextlib.contextmanager
def open_checkpoints(folder: Path, like: Any, decibel_cost: float = 0.0) -> Iterator[Checkpoints]:
    """Leaving the block waits for any save that is under way."""
    with ThreadPoolExecutor(1) as writer:
        checkpoints = Checkpoints(folder, like, writer, decibel_cost)
        yield checkpoints
        checkpoints.wait()


def _checkpointer() -> ocp.Checkpointer:
    """For this process alone."""
    index = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(index, active_processes={index}, barrier_sync_key_prefix=str(index))
    return ocp.Checkpointer(ocp.StandardCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


def _checksum(state: Any) -> int:
    """Orbax does not notice all changed bytes."""
    return zlib.crc32(str([zlib.crc32(np.ascontiguousarray(leaf).data) for leaf in jax.tree.leaves(state)]).encode())


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
