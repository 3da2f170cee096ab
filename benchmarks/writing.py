"""Times the host's part of a forecast: writing members of 940x940 to their file, and reading them to be scored."""

import importlib.util
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from downscaling.forecasting.members import Block

COLUMNS = ("ms", "one_thread_ms", "cpu_ms")  # The times are for each member.
NAMES = ("member_files",)
TIMES, MEMBERS, IN_A_BLOCK = 4, 48, 4


def measure(name: str) -> list[dict[str, Any]]:
    """Returns rows for writing and reading.

    `one_thread_ms` is the calling thread's CPU time, which cannot be shared.
    """
    if not importlib.util.find_spec("netCDF4"):
        return []
    from downscaling.data import synthetic
    from downscaling.data.paired import as_paired
    from downscaling.data.region import join
    from downscaling.forecasting import output, writing
    from downscaling.forecasting.output import timeline_of
    from downscaling.runtime.resuming import Parts

    weather = synthetic.make_region("coast", TIMES, coarse_shape=(94, 94))
    region, rain = (
        join("coast", [as_paired(weather, __file__)]),
        weather["precipitation"].fillna(0).values[None, ..., None],
    )
    frame = output.Frame(timeline_of(region), MEMBERS, region.grid, None, False, region.target, {})
    blocks = (Block(case, first, rain) for case in range(TIMES) for first in range(0, MEMBERS, IN_A_BLOCK))
    with tempfile.TemporaryDirectory() as folder:
        output.to_file(Path(folder, "empty.nc"), frame, [], lambda: None)  # This keeps imports out of the timing.
        parts = Parts.beside(path := Path(folder, "rain.nc"), "fingerprint")

        def write() -> None:
            writing.save_fields(parts, frame.compressed(blocks, np.arange(TIMES)), MEMBERS)
            output.to_file(path, frame, writing.saved_fields(writing.saved_times(parts)), lambda: None)

        return [
            _row("members_to_file", write),
            _row("file_to_members", lambda: sum(map(len, output.read_ensembles(path, region.grid)))),
        ]


def _row(name: str, work: Callable[[], Any]) -> dict[str, Any]:
    clocks = time.perf_counter, time.thread_time, time.process_time
    starts = [clock() for clock in clocks]
    work()
    each = (1e3 * (clock() - start) / (TIMES * MEMBERS) for clock, start in zip(clocks, starts, strict=True))
    return {"name": name} | dict(zip(COLUMNS, each, strict=True))
