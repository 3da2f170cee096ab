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

# Providers' files.
MOST_FIELDS = 2 * 10**7  # The maps that are wanted of one file. Ten variables of all ERA5's hours are 7.5 million.
MOST_SERIES = 10**5  # The levels times the members of one variable.
MOST_NESTED_ARCHIVES = 4  # That allows a gzip of a month's tar of days' tars of gzips.
FREE_BYTES = 2**30  # Any file may unpack to this size.
LARGEST_RATIO = 100  # A file may also unpack to this many times its own size. A day of NIMROD is 30 times its tar.
FREE_PARTS = 20_000  # Any file may hold this many archive members and messages.
SMALLEST_PART = 10  # A file may hold one more member or message for each so many bytes of its size.
MOST_PIXELS = 2**35  # The pixels of one raster tile. All of GMTED2010 at its finest is a third of that.
MOST_PIXELS_IN_REGION = 10**9  # The pixels of a tile, or the blocks of them, that are held at once.
MOST_RADOLAN_BYTES = 2**25  # The largest grid has 1,500 by 1,400 cells.
MOST_GAUSSIAN_ROWS = 16_000  # The time to compute their latitudes grows with the square of this. The IFS has 2,560.
MOST_DECODER_BYTES = 8 * 2**30  # The memory of the process that runs ecCodes.
FREE_DECODER_SECONDS = 60  # Any call of ecCodes may take this long.
SLOWEST_DECODER_RATE = 10**6  # A call may take one more second for each so many bytes.


def require_at_most(count: int, most: int, things: str, source: str) -> None:
    if count > most:
        raise InputError(
            f"{source} claims {count:,} {things}, and the limit is {most:,}. If it is not damaged, cut out a part."
        )


def require_shape(shape: Sequence[int], source: str, most: int = MOST_CELLS) -> None:
    require_at_most(math.prod(map(int, shape)), most, "cells", source)
    require_at_most(max(shape, default=0), LONGEST_AXIS, "cells in a row", source)
