"""SIGTERM, and Slurm's warning of a time limit. All work can be resumed, so most of it simply stops."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from multiprocessing import resource_tracker
from typing import Any

from downscaling.errors import Stopped

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@dataclasses.dataclass
class _State:
    is_asked: bool = False
    is_deferred: bool = False


_state = _State()


@contextlib.contextmanager
def listening() -> Iterator[None]:
    """The first signal raises `Stopped`, unless that is `deferred`."""

    def on_signal(*_: Any) -> None:
        was_asked, _state.is_asked = _state.is_asked, True
        if not (was_asked or _state.is_deferred):
            raise Stopped

    _state.is_asked, is_main = False, threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, on_signal) for number in SIGNALS if is_main}
    try:
        _start_resource_tracker()
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        _state.is_asked = False


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """For work that has something to save first. It must look at `is_asked` often."""
    _state.is_deferred = True
    try:
        yield
    finally:
        _state.is_deferred = False
    if _state.is_asked:
        raise Stopped


def end_with_parent() -> None:
    """For the start of a worker process. Those of a killed job would otherwise wait for ever."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def leave_to_parent() -> None:
    """For the start of a worker that its parent needs until it has saved. Slurm sends its signals to every process."""
    for number in *SIGNALS, signal.SIGINT:
        signal.signal(number, signal.SIG_IGN)
    end_with_parent()


def is_asked() -> bool:
    return _state.is_asked


def _start_resource_tracker() -> None:
    """Python frees locks and shared memory in a process of its own. Slurm's warning must not kill that."""
    if os.name == "posix":
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])  # The new process inherits this.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
