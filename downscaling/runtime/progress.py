"""How commands tell the user what they are doing."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("downscaling")
LINE_SECONDS = 60


class _Lines(tqdm):
    """Whole lines, for a batch job's log."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:
            log.info("%s", self)
        return False  # Nothing needs clearing.


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """A bar with the time left. With no terminal it is a line a minute, and programs that use no logging get none."""
    options["disable"] = not log.isEnabledFor(logging.INFO)
    if sys.stderr.isatty():
        return tqdm(items, description, delay=0.2, mininterval=0.2, **options)
    line = "{desc}: {n_fmt} of {total_fmt} in {elapsed}, {remaining} left, {rate_fmt}{postfix}"
    timing = {"delay": LINE_SECONDS, "mininterval": LINE_SECONDS, "miniters": 1}
    return _Lines(items, description, bar_format=line, leave=False, **timing, **options)
