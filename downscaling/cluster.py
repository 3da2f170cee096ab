"""A job of one process or several: how they start, take turns and stop together.

All of them run the same code, and must make the same calls of this module in the same order. Process 0 leads.
"""

import contextlib
import dataclasses
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from downscaling.errors import PeerFailed, Stopped

SILENCE_SECONDS = 60  # After which a process counts as dead, and the others end.
STOP_SECONDS = 280  # That the others may need to stop: the batch scripts give five minutes' warning.
_STEP_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")


@dataclasses.dataclass
class _Job:
    index: int = 0
    count: int = 1
    store: Any = None  # JAX's coordination service. Unlike a collective, it can wait for hours and can be interrupted.
    rounds: int = 0


_job = _Job()


def start() -> None:
    """Joins the other tasks, if `srun` started several. It must come before any use of a device."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS", "1")
    if _job.store or int(tasks) == 1 or not all(name in os.environ for name in _STEP_VARIABLES):
        return
    import jax
    from jax._src import distributed

    addresses = {}
    if not re.search(r"[,\[]", os.environ["SLURM_STEP_NODELIST"]):  # One node has no need to listen on the network.
        port = os.environ.get("JAX_COORDINATOR_PORT") or 61440 + int(os.environ["SLURM_JOB_ID"]) % 4096
        addresses = dict.fromkeys(("coordinator_address", "coordinator_bind_address"), f"127.0.0.1:{port}")
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from `stopping`.
    jax.distributed.initialize(
        cluster_detection_method="slurm",
        heartbeat_timeout_seconds=SILENCE_SECONDS,
        **addresses,  # type: ignore[arg-type]
    )
    state = distributed.global_state
    _job.index, _job.count, _job.store = state.process_id, state.num_processes, state.client


def process_count() -> int:
    return _job.count


def is_leader() -> bool:
    return _job.index == 0


def my_share(items: Any) -> Any:
    """This process's stretch of a sequence. It may be empty."""
    return share_of(items, _job.index, _job.count)


def share_of(items: Any, index: int, count: int) -> Any:
    return items[len(items) * index // count : len(items) * (index + 1) // count]


def gather(value: Any) -> list[Any]:
    """Each process's value, which must suit JSON. It waits for all, and raises if one has left."""
    if _job.count == 1:
        return [value]
    _job.rounds += 1
    _job.store.key_value_set(f"downscaling/{_job.rounds}/{_job.index}", json.dumps(value))
    pause = 0.001
    while len(found := _entries(str(_job.rounds))) < _job.count:
        if (gone := _entries("left")) and len(_entries(str(_job.rounds))) < _job.count:
            index, message = min(gone.items())
            raise PeerFailed(f"Process {index} has failed: {message}") if message else Stopped
        time.sleep(pause := min(2 * pause, 0.2))
    return [found[index] for index in range(_job.count)]


def by_leader[Result](action: Callable[[], Result]) -> Result:
    """Only the leader acts, while the others wait. All get the result, which must suit JSON."""
    gather(None)  # Nobody is still reading what it may change.
    return gather(action() if is_leader() else None)[0]


def leader_first[Result](action: Callable[[], Result]) -> Result:
    """For an action that builds what it lacks, so that the others find it built."""
    results = [action()] if is_leader() else []
    gather(None)
    return results[0] if results else action()


@contextlib.contextmanager
def held_by_leader(manager: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """Such as a lock."""
    with contextlib.ExitStack() as stack:
        by_leader(lambda: stack.enter_context(manager()) and None)
        yield
        gather(None)


def leave(message: str) -> None:
    """Tells the others that this process is ending early, with what error if any."""
    with contextlib.suppress(RuntimeError):  # The leader may be gone.
        _job.store.key_value_set(f"downscaling/left/{_job.index}", json.dumps(message))
        deadline = time.monotonic() + (10 if message else STOP_SECONDS)
        while is_leader() and len(_entries("left")) < _job.count and time.monotonic() < deadline:
            time.sleep(0.05)  # The service ends with the leader, and JAX then aborts those that remain.


def _entries(folder: str) -> dict[int, Any]:
    found = _job.store.key_value_dir_get(f"downscaling/{folder}/")
    return {int(key.rpartition("/")[2]): json.loads(value) for key, value in found}
