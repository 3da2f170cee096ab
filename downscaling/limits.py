"""The one table of limits on inputs. Each is far above real use, and is checked before anything of its size is made."""

import math
from collections.abc import Sequence

from downscaling.errors import InputError

# Any file.
MOST_CELLS = 2 * 10**8  # This is for one map. MRMS has 24.5 million.
LONGEST_AXIS = 2 * 10**7  # The IFS's reduced grid is one row of 6.6 million.
MOST_TIMES = 5 * 10**6  # That is five centuries of hours.
LONGEST_PERIOD = 10**6  # This is for an accumulation period, in hours.

# A paired dataset.
MOST_FINE_CELLS = 10**8
LARGEST_FACTOR = 64
MOST_CASES = 10**5  # The leads times the input members, at one time.
MOST_VALUES = 10**9  # All fields, leads and members of one time.

# A recipe. Preparing holds several copies of one time in each worker.
MOST_PREPARED_VALUES = 5 * 10**8
MOST_PREPARED_TIMES = 3 * 10**6  # From the first time to the last, that is 340 years of hours.
MOST_ITEMS = 1000  # The variables or leads in a list.
LONGEST_LEAD_HOURS = 100_000

# Settings.
MOST_MEMBERS = 100_000
MOST_LEVELS = 200  # The thresholds or quantiles in a list.
LARGEST_SEED = 2**31 - 1

# A stored model or work directory.
MOST_JSON_BYTES = 2**25
MOST_UNPACKED_BYTES = 2**31  # A file of arrays may grow by this much when it is unpacked.


def require_at_most(count: int, most: int, things: str, source: str) -> None:
    if count > most:
        raise InputError(
            f"{source} claims {count:,} {things}, and the limit is {most:,}. If it is not damaged, cut out a part."
        )


def require_shape(shape: Sequence[int], source: str, most: int = MOST_CELLS) -> None:
    require_at_most(math.prod(map(int, shape)), most, "cells", source)
    require_at_most(max(shape, default=0), LONGEST_AXIS, "cells in a row", source)
