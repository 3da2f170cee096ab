"""How commands tell the user what they are doing."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("downscaling")


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """A bar with the time left. A batch job's log gets a line a minute, and programs that use no logging get none."""
    interval = 0.2 if sys.stderr.isatty() else 60
    silent = not log.isEnabledFor(logging.INFO)
    return tqdm(items, description, disable=silent, delay=interval, mininterval=interval, maxinterval=60, **options)
