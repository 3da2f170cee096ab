"""Times `--mode=evaluate` on dates of 50x940x940, with every baseline and figure, and compares it with sampling."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import networks
from benchmarks.timing import run_module
from downscaling.settings import BASELINES

COLUMNS = ("seconds", "peak_gib", "sampling_seconds", "share_of_sampling")
NAMES = ("evaluate",)
MEMBERS, DATES = 50, (1, 10)
TRAINING_TIMES = 70  # The baselines never hold this many times at this size.


def measure(name: str) -> list[dict[str, Any]]:
    """Returns a row for each number of dates.

    A narrow generator draws the files, which saves hours. The sampling time is that of one member of the paper's
    generator, multiplied by the number of members.
    """
    if not importlib.util.find_spec("xarray"):  # The other benchmarks run without the data stack.
        return []
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        command = ["cgan_jax.main", f"--workdir={folder}/run"]
        run_module(*command, "--config=configs/own_region.py", "--mode=train", *_flags(Path(folder, "coast.nc")))
        for dates in DATES:
            options = f"--config.sample.times={dates}", f"--config.sample.members={MEMBERS}"
            run_module(*command, "--mode=sample", *options)
            found[dates] = run_module(*command, "--mode=evaluate", f"--config.evaluate.baselines={','.join(BASELINES)}")
    each = MEMBERS * networks.measure("cgan_member")[0]["seconds"]
    return [
        {"name": f"evaluate_{dates}_dates"}
        | dict(zip(COLUMNS, (took, peak, dates * each, took / (dates * each)), strict=True))
        for dates, (took, peak) in found.items()
    ]


def _flags(path: Path) -> list[str]:
    """Writes the data, and returns the options of a quick run on it."""
    from downscaling.data import synthetic

    data = synthetic.make_region("coast", TRAINING_TIMES + 1 + max(DATES), coarse_shape=(94, 94))
    data.to_netcdf(path, encoding={"precipitation": {"zlib": True, "complevel": 1, "chunksizes": (1, 940, 940)}})
    stamps = data["time"].dt.strftime("%Y-%m-%dT%H").values
    options = {
        "data.paths": path,
        "data.validation": stamps[TRAINING_TIMES],
        "data.test": f"{stamps[TRAINING_TIMES + 1]}/{stamps[-1]}",
        "model.features": 2,
        "train.steps": 1,
        "train.validation_members": 1,
        "train.calibration_fields": 0,
        "sample.members": 1,
        "evaluate.variogram_block": 10,
        "evaluate.baselines": "zeros",
    }
    return [f"--config.{field}={value}" for field, value in options.items()]
