"""How the processes of a job exchange values, take turns, and stop together on SIGTERM or Slurm's time warning.

All processes must make the same calls to this module in the same order. Process 0 is the leader.
"""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from typing import Any

from downscaling.errors import PeerFailed, Stopped

STOP_SECONDS = 280  # How long the leader waits for the others to stop. The batch scripts give five minutes' warning.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@dataclasses.dataclass
class _Job:
    index: int = 0
    count: int = 1
    store: Any = None  # JAX's coordination service. Unlike a collective, it can wait for hours and can be interrupted.
    rounds: int = 0
    must_stop: bool = False
    defers_stops: bool = False


_job = _Job()


def join(index: int, count: int, store: Any) -> None:
    """Makes this process number `index` of a job of `count` processes, which talk through JAX's key-value store."""
    _job.index, _job.count, _job.store = index, count, store


def process_count() -> int:
    return _job.count


def is_leader() -> bool:
    return _job.index == 0


def my_share(items: Any) -> Any:
    """Returns this process's slice of a sequence, which may be empty."""
    return share_of(items, _job.index, _job.count)


def share_of(items: Any, index: int, count: int) -> Any:
    return items[len(items) * index // count : len(items) * (index + 1) // count]


def gather(value: Any) -> list[Any]:
    """Returns the JSON value of each process. It waits for all of them, and raises if one has left."""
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
    """Runs `action` in the leader while the others wait. All get the result, which must be a JSON value."""
    gather(None)  # After this, no process is still reading what the action may change.
    return gather(action() if is_leader() else None)[0]


def leader_first[Result](action: Callable[[], Result]) -> Result:
    """Runs `action` in the leader and then in the others, which then find any cache already built."""
    results = [action()] if is_leader() else []
    gather(None)
    return results[0] if results else action()


@contextlib.contextmanager
def held_by_leader(manager: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """Enters a context manager, such as a lock, in the leader only, until all processes have finished the block."""
    with contextlib.ExitStack() as stack:
        by_leader(lambda: stack.enter_context(manager()) and None)
        yield
        gather(None)


def leave(message: str) -> None:
    """Tells the others that this process is ending early, and gives the error message if there is one."""
    with contextlib.suppress(RuntimeError):  # The leader may be gone.
        _job.store.key_value_set(f"downscaling/left/{_job.index}", json.dumps(message))
        deadline = time.monotonic() + (10 if message else STOP_SECONDS)
        while is_leader() and len(_entries("left")) < _job.count and time.monotonic() < deadline:
            time.sleep(0.05)  # The service ends with the leader, and JAX then aborts those that remain.


def _entries(folder: str) -> dict[int, Any]:
    found = _job.store.key_value_dir_get(f"downscaling/{folder}/")
    return {int(key.rpartition("/")[2]): json.loads(value) for key, value in found}


@contextlib.contextmanager
def handling_stop_signals() -> Iterator[None]:
    """Makes the first stop signal raise `Stopped`, except in `deferring_stops`. All work can be resumed."""

    def on_signal(*_: Any) -> None:
        was_asked, _job.must_stop = _job.must_stop, True
        if not (was_asked or _job.defers_stops):
            raise Stopped

    _job.must_stop, is_main = False, threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, on_signal) for number in STOP_SIGNALS if is_main}
    try:
        _start_resource_tracker()
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        _job.must_stop = False


@contextlib.contextmanager
def deferring_stops() -> Iterator[None]:
    """Delays `Stopped` to the end of the block, for work that must save first. It should poll `stop_is_requested`."""
    _job.defers_stops = True
    try:
        yield
    finally:
        _job.defers_stops = False
    if _job.must_stop:
        raise Stopped


def end_with_parent() -> None:
    """Makes this worker process exit with its parent. The workers of a killed job would otherwise wait for ever."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def ignore_stop_signals() -> None:
    """Makes this worker ignore stop signals. Slurm signals every process, but the parent needs it until it saves."""
    for number in *STOP_SIGNALS, signal.SIGINT:
        signal.signal(number, signal.SIG_IGN)
    end_with_parent()


def stop_is_requested() -> bool:
    return _job.must_stop


def _start_resource_tracker() -> None:
    """Starts the process in which Python frees locks and shared memory, so that Slurm's warning cannot kill it."""
    if os.name == "posix":
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])  # The new process inherits this.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
