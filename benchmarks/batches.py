"""The input pipeline on the paper's patches, with every read going to the disk."""

import importlib.util
import itertools
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

COLUMNS = ("patches_per_second", "per_core")
NAMES = ("patches",)
TIMES, STEPS, PER_STEP = 60, 300, 12


def measure(name: str) -> list[dict[str, Any]]:
    """The cache is dropped from memory before each step, as if it were far too large to stay there."""
    if not importlib.util.find_spec("grain") or not hasattr(os, "posix_fadvise"):
        return []
    from cgan_jax.family import CGAN
    from downscaling.data import synthetic
    from downscaling.data.examples import prepare_examples
    from downscaling.data.study import open_study
    from downscaling.settings import DataSettings

    with tempfile.TemporaryDirectory(dir=".") as folder:  # The usual place for these may be in memory.
        synthetic.make_region("coast", TIMES, coarse_shape=(94, 94)).to_netcdf(path := Path(folder, "coast.nc"))
        examples = prepare_examples(open_study([path], DataSettings(), Path(folder), {}), DataSettings(), CGAN)
        os.sync()
        records = [os.open(file, os.O_RDONLY) for file in Path(folder).rglob("*.array_record*")]
        steps = itertools.islice(examples.batches(np.arange(PER_STEP)[None], PER_STEP, 0, 0), STEPS)
        start = np.array([time.perf_counter(), time.process_time()])
        for _ in steps:
            for record in records:
                os.posix_fadvise(record, 0, 0, os.POSIX_FADV_DONTNEED)
        rates = STEPS * PER_STEP / ([time.perf_counter(), time.process_time()] - start)
    return [dict(zip(COLUMNS, rates.tolist(), strict=True))]
