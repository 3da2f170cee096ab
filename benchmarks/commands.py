"""Times whole commands, start-up included, on synthetic weather and from an empty compilation cache."""

import dataclasses
import importlib.util
import os
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.timing import random_fields, run_module, seconds

COLUMNS = ("seconds", "peak_gib", "programs_compiled")
NAMES = ("whole_commands",)
DEMO = "--config=configs/all_regions.py:demo"


@dataclasses.dataclass
class _Bench:
    folder: Path
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def run(self, name: str, *arguments: Any, status: int = 0) -> None:
        before = self._programs()
        figures = *run_module(*map(str, arguments), status=status), self._programs() - before
        self.rows.append({"name": name} | dict(zip(COLUMNS, figures, strict=True)))

    def forecast(self, name: str, model: str, dates: int, members: int, coarse_shape: tuple[int, int]) -> None:
        from downscaling.data import synthetic

        inputs = self.folder / f"inputs-{dates}-{coarse_shape[0]}x{coarse_shape[1]}.nc"
        command = "cgan_jax.main", f"--workdir={self.folder / model}", "--mode=sample"
        if not inputs.exists():
            synthetic.make_region("coast", dates, coarse_shape=coarse_shape).to_netcdf(inputs)
        self.run(
            name,
            *command,
            f"--inputs={inputs}",
            f"--output={self.folder / name}.nc",
            f"--config.sample.members={members}",
        )

    def _programs(self) -> int:
        return sum(path.is_file() for path in (self.folder / "cache").rglob("*"))


def measure(name: str) -> list[dict[str, Any]]:
    if not importlib.util.find_spec("xarray"):  # The other benchmarks run without the data stack.
        return []
    with tempfile.TemporaryDirectory() as temporary:
        bench, folder = _Bench(Path(temporary)), Path(temporary)
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        bench.run("help", "cgan_jax.main", "--help")
        bench.run("config_error", "cgan_jax.main", DEMO, "--config.train.stepz=1", status=1)
        for run in "demo", "demo_again":
            bench.run(run, "cgan_jax.main", DEMO, f"--workdir={folder / run}")
        bench.run("evaluate_demo", "cgan_jax.main", f"--workdir={folder}/demo", "--mode=evaluate")
        bench.run(
            "compare", "downscaling", "compare", folder / "demo", folder / "demo_again", f"--output={folder}/both"
        )

        bench.forecast("forecast_first", "demo", 40, 10, (8, 8))
        for label, dates, members in ("forecast", 40, 10), ("10x_dates", 400, 10), ("10x_members", 40, 100):
            bench.forecast(label, "demo", dates, members, (8, 8))
        for run in "score", "score_again":
            bench.run(run, "downscaling", "score", folder / "10x_dates.nc", folder / "inputs-400-8x8.nc")
        bench.rows += _writing(folder)

        _save_with_papers_generator(folder / "demo", folder / "paper")
        for label, shape in ("paper_forecast", (94, 94)), ("10x_area", (297, 297)):
            bench.forecast(label, "paper", 1, 2, shape)
    return bench.rows


def _writing(folder: Path) -> list[dict[str, Any]]:
    """Times the same members into memory and into a file. The faster the network, the more the writing matters."""
    import xarray as xr

    import cgan_jax
    from downscaling.data.paired import as_paired
    from downscaling.data.region import join
    from downscaling.forecasting.writing import write_forecast

    model, path = cgan_jax.load(folder / "demo"), folder / "inputs-40-8x8.nc"
    with xr.open_dataset(path) as inputs:

        def to_file() -> None:
            region = join("inputs", [as_paired(inputs, str(path), model.schema.factor)])
            write_forecast(folder / "written.nc", model, region, 20, 0, model.schema.target.units, {})

        model.sample(inputs.isel(time=[0]), 1)
        works = {"sample_to_memory": lambda: model.sample(inputs, 20).sizes, "sample_to_file": to_file}
        in_turn = np.median([[seconds(work) for work in works.values()] for _ in range(7)], axis=0).tolist()
    return [dict.fromkeys(COLUMNS) | {"name": name, "seconds": took} for name, took in zip(works, in_turn, strict=True)]


def _save_with_papers_generator(source: Path, target: Path) -> None:
    """Saves the model with the paper's generator in it, untrained."""
    import cgan_jax
    from cgan_jax.settings import ModelSettings
    from downscaling.forecasting.storage import save_model

    model: Any = dataclasses.replace(cgan_jax.load(source), architecture=ModelSettings())
    inputs = random_fields(1, 2, 2, 9), random_fields(1, 20, 20, 2), random_fields(1, 2, 2, 4)
    weights = jax.jit(model.sampler.generator.init)(jax.random.key(0), *inputs)
    save_model(dataclasses.replace(model, weights=weights), target / "model")
