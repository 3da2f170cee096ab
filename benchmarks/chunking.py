"""Times a short training command on one long dataset, in each usual chunking of compressed NetCDF."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import run_module

COLUMNS = ("seconds", "peak_gib", "over_the_best")
NAMES = ("chunkings",)
DAYS, SIDE = 8000, 100
CHUNKS = {  # The sizes are along time, y and x. None leaves the choice to the NetCDF library.
    "each_time": (1, SIDE, SIDE),
    "library_default": None,
    "years": (365, SIDE, SIDE),
    "time_series": (DAYS, 10, 10),
}
# A split by seasons leaves gaps in the times. The network is tiny and trains briefly, so that reading dominates.
SETTINGS = {"data.split": "seasons", "model.features": 4, "model.fine_features": 4, "train.steps": 12}
SETTINGS |= {"train.checkpoints": 1, "train.validation_members": 2}
TRAIN = "--config=configs/own_region.py", "--mode=train", *(f"--config.{k}={v}" for k, v in SETTINGS.items())


def measure(name: str) -> list[dict[str, Any]]:
    if not importlib.util.find_spec("xarray"):  # The other benchmarks run without the data stack.
        return []
    with tempfile.TemporaryDirectory() as temporary:
        paths = _write(Path(temporary))

        def train(path: Path, workdir: str) -> tuple[float, float]:
            return run_module(
                "cgan_jax.main", *TRAIN, f"--config.data.paths={path}", f"--workdir={temporary}/{workdir}"
            )

        train(paths["each_time"], "compiling")
        figures = {label: train(path, label) for label, path in paths.items()}
    best = min(seconds for seconds, _ in figures.values())
    return [
        {"name": label, "seconds": seconds, "peak_gib": peak, "over_the_best": seconds / best}
        for label, (seconds, peak) in figures.items()
    ]


def _write(folder: Path) -> dict[str, Path]:
    import xarray as xr

    from downscaling.data import synthetic

    weather = synthetic.make_region("coast", 400, coarse_shape=(SIDE // 10, SIDE // 10))
    dataset = weather.isel(time=np.arange(DAYS) % 400).assign_coords(time=xr.date_range("1990", periods=DAYS))
    paths = {label: folder / f"{label}.nc" for label in CHUNKS}
    for label, chunks in CHUNKS.items():
        encoding = {
            name: {"zlib": True, "chunksizes": chunks and tuple(map(min, chunks, field.shape))}
            for name, field in dataset.items()
            if "time" in field.dims
        }
        dataset.assign_attrs(period_hours=24).to_netcdf(paths[label], encoding=encoding)
    return paths
