"""`python -m downscaling study`: trains several models, and compares them."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from downscaling import config as configs
from downscaling.cli import model_command
from downscaling.config import Config
from downscaling.errors import InputError
from downscaling.experiment.workdir import Workdir
from downscaling.family import find_family
from downscaling.runtime import files
from downscaling.runtime.progress import log


@dataclasses.dataclass(frozen=True)
class Study:
    runs: dict[str, Config]
    root: Path  # It gets a work directory for each run, and `comparison/`.

    def train(self, name: str) -> None:
        log.info("Run %d of %d: %s.", list(self.runs).index(name) + 1, len(self.runs), name)
        model_command.run_experiment(self.runs[name], Workdir(self.root / name), "all", scores=False)

    def compare(self, scores: bool) -> None:
        from downscaling.experiment.comparison import compare

        compare([self.root / name for name in self.runs], self.root / "comparison", {}, scores)


def read_study(argument: str, overrides: Mapping[str, str], root: Path | None) -> Study:
    """The study's file has `get_runs(variant)`, which gives a `Run` for each name."""
    path, variant = configs.split_variant(argument)
    found = configs.call_config_file(argument, "get_runs", "configs/cooper_study.py:demo")
    if not isinstance(found, dict) or not found or not all(isinstance(run, configs.Run) for run in found.values()):
        raise InputError(f"get_runs() in {path} must give a dictionary of names and downscaling.config.Run.")
    if odd := [name for name in found if name != files.safe_name(str(name)) or name == "comparison"]:
        raise InputError(f"{path} names a run {odd[0]!r}. Use letters, digits and _, and not 'comparison'.")
    runs = {}
    for name, run in found.items():
        config = configs.read_config(run.config, find_family(run.family))
        # The run's own come last, or one --config.seed would make all the repeats the same.
        runs[name] = configs.override(config, {**overrides, **{key: str(v) for key, v in run.changes.items()}})
        if (twin := next(other for other in runs if runs[other] == runs[name])) != name:
            raise InputError(f"The runs {twin} and {name} have the same config. Give one of them another seed.")
    return Study(runs, root or Path("runs", "-".join(filter(None, [path.stem, variant]))))


def run_study(plan: Study, only: str | None, scores: bool = True) -> None:
    """All of it, or only the run of that name or number."""
    names = list(plan.runs)
    if only is not None:
        if (name := dict(zip(map(str, range(len(names))), names, strict=True)).get(only, only)) not in names:
            raise InputError(f"The study has no run {only!r}. Give a number from 0, or one of: {', '.join(names)}.")
        plan.train(name)
        return
    for config in plan.runs.values():  # Before days are spent on the first.
        model_command.require_inputs(config)
    for name in names:
        plan.train(name)
    plan.compare(scores)
