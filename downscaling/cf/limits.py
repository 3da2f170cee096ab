"""Limits on the sizes that a file may claim. They are checked before anything of that size is made."""

import math
from collections.abc import Sequence

from downscaling.errors import InputError

MOST_CELLS = 2 * 10**8  # Of a map. MRMS has 24.5 million.
LONGEST_AXIS = 2 * 10**7  # The IFS's reduced grid is one row of 6.6 million.
MOST_TIMES = 5 * 10**6  # That is five centuries of hours.


def require_at_most(count: int, most: int, things: str, source: str) -> None:
    if count > most:
        raise InputError(
            f"{source} claims {count:,} {things}, and the limit is {most:,}. If it is not damaged, cut out a part."
        )


def require_shape(shape: Sequence[int], source: str, most: int = MOST_CELLS) -> None:
    require_at_most(math.prod(map(int, shape)), most, "cells", source)
    require_at_most(max(shape, default=0), LONGEST_AXIS, "cells in a row", source)
