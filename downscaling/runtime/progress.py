"""How the library tells its user what it is doing."""

import contextlib
import logging
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

log = logging.getLogger("downscaling")
LINE_SECONDS = 60


class _Bar(tqdm):
    _lock = threading.RLock()  # With its own lock, tqdm would fix the start method of `multiprocessing`.


class _LoggedProgress(_Bar):
    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:
            log.info("%s", self)
        return False  # Nothing needs clearing.


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """Returns a progress bar. It is drawn in a notebook or a terminal, and is otherwise logged once a minute."""
    is_notebook = hasattr(sys.stdout, "pub_thread")  # A Jupyter kernel publishes its output from a thread.
    if is_notebook or sys.stderr.isatty():
        return _Bar(items, description, file=sys.stdout if is_notebook else None, delay=0.2, mininterval=0.2, **options)
    line = "{desc}: {n_fmt} of {total_fmt} in {elapsed}, {remaining} left, {rate_fmt}{postfix}"
    options |= {"delay": LINE_SECONDS, "mininterval": LINE_SECONDS, "miniters": 1}
    is_hidden = not log.isEnabledFor(logging.INFO)
    return _LoggedProgress(items, description, bar_format=line, leave=False, disable=is_hidden, **options)


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hides Orbax's notes on how it restores arrays, and keeps its logging library from configuring the root logger."""
    with contextlib.ExitStack() as stack:
        stack.callback((absl := logging.getLogger("absl")).setLevel, absl.level)
        absl.setLevel(logging.ERROR)
        stack.callback(random.setstate, random.getstate())  # They also draw from Python's global generator.
        if not logging.root.handlers and logging.lastResort:  # Abseil would add a handler of its own, and leave it.
            logging.root.addHandler(logging.lastResort)
            stack.callback(logging.root.removeHandler, logging.lastResort)
        yield
