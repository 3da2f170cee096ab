"""Times the input pipeline on the paper's patches, with every read going to the disk."""

import contextlib
import importlib.util
import itertools
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from downscaling.runtime import devices

COLUMNS = ("workers", "patches_per_second", "per_core")
NAMES = ("patches",)
TIMES, STEPS, PER_STEP = 60, 200, 32


def measure(name: str) -> list[dict[str, Any]]:
    """Returns a row for threads and a row for worker processes.

    The cache of examples is dropped from memory at each step, as if it were too large to stay there.
    """
    if not importlib.util.find_spec("grain") or not hasattr(os, "posix_fadvise"):
        return []
    from cgan_jax.family import CGAN
    from downscaling.config import read_config
    from downscaling.data import synthetic
    from downscaling.data.splits import open_splits
    from downscaling.settings import DataSettings
    from downscaling.training.examples import prepare_examples

    with tempfile.TemporaryDirectory(dir=".") as folder:  # The usual temporary folder may be in memory.
        synthetic.make_region("coast", TIMES, coarse_shape=(94, 94)).to_netcdf(path := Path(folder, "coast.nc"))
        examples = prepare_examples(open_splits([path], DataSettings(), Path(folder), {}), read_config(CGAN))
        os.sync()
        records = [os.open(file, os.O_RDONLY) for file in Path(folder).rglob("*.array_record*")]
        rows = []
        for workers in 0, devices.cores():
            with contextlib.closing(
                iter(examples.batches(np.arange(PER_STEP)[None], PER_STEP, 0, 0, workers))
            ) as steps:
                list(itertools.islice(steps, 4 * workers))  # After this, every worker has started.
                start = _clocks()
                for _ in itertools.islice(steps, STEPS):
                    for record in records:
                        os.posix_fadvise(record, 0, 0, os.POSIX_FADV_DONTNEED)
                rates = STEPS * PER_STEP / (_clocks() - start)
            rows.append(dict(zip(COLUMNS, (workers, *rates.tolist()), strict=True)))
    return rows


def _clocks() -> np.ndarray:
    """Returns the time, and the CPU time of this process and its children."""
    import psutil

    processes = psutil.Process(), *psutil.Process().children()
    return np.array([time.perf_counter(), sum(sum(process.cpu_times()[:2]) for process in processes)])
