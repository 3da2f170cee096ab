"""`python -m downscaling COMMAND`: the commands that belong to no model.

`python -m downscaling study`: trains several models, and compares them.
"""

import argparse
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from downscaling import config as configs
from downscaling.cf.declaration import FIELDS, PRODUCTS, Declaration, declare
from downscaling.cli import model_command
from downscaling.cli.process import (
    add_no_scores,
    keep_compiled_code,
    parse_with_overrides,
    run_command,
    start_devices,
    whole_number,
)
from downscaling.config import Config
from downscaling.errors import InputError
from downscaling.experiment.workdir import Workdir
from downscaling.family import find_family
from downscaling.runtime import files
from downscaling.runtime.files import user_path
from downscaling.runtime.progress import log
from downscaling.settings import comma_separated


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and gives its exit status."""
    parser = argparse.ArgumentParser(prog="python -m downscaling", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    configurable = [_add_prepare(commands), _add_compare(commands), _add_study(commands)]
    _add_inspect(commands)
    _add_score(commands)
    arguments, overrides = parse_with_overrides(parser, configurable, argv)
    if vars(arguments).get("windows") and not arguments.thresholds:
        parser.error("--windows needs --thresholds")
    arguments.overrides = overrides
    return run_command(lambda: arguments.command(arguments))


def _add_prepare(commands: Any) -> argparse.ArgumentParser:
    about = "Makes a paired dataset from providers' files. Run it again to go on after a kill, or to add months."
    epilog = "Any field of the recipe can be set as --config.NAME=VALUE, such as --config.dates=2016/2020."
    prepare = commands.add_parser("prepare", help=about, description=about, epilog=epilog, allow_abbrev=False)
    prepare.set_defaults(command=_prepare)
    add = prepare.add_argument
    add("--config", metavar="FILE[:VARIANT]", default="configs/prepare_own_region.py", help="default: %(default)s")
    add("--output", metavar="FILE", help="the NetCDF file, in place of the recipe's own")
    add("--workers", metavar="N", type=whole_number, help="local processes; default: one for each core")
    add("--scheduler", metavar="ADDRESS", help="of a Dask cluster to work on, which must see the same files")
    return prepare


def _add_compare(commands: Any) -> argparse.ArgumentParser:
    about = "Applies every model to every region, beside the baselines, and writes one report with its tables."
    epilog = "It takes --config.sample.NAME=VALUE and --config.evaluate.NAME=VALUE, such as --config.sample.members=10."
    compare = commands.add_parser("compare", help=about, description=about, epilog=epilog, allow_abbrev=False)
    compare.set_defaults(command=_compare)
    compare.add_argument("workdirs", metavar="WORKDIR", nargs="+", type=user_path, help="each with a trained model")
    compare.add_argument("--output", metavar="DIR", type=user_path, help="default: runs/compare-<their names>")
    add_no_scores(compare)
    return compare


def _add_study(commands: Any) -> argparse.ArgumentParser:
    about = "Trains all the models of a study, or goes on with them, and then compares them."
    epilog = "--config.NAME=VALUE sets a field for every model, such as --config.train.steps=1000."
    study = commands.add_parser("study", help=about, description=about, epilog=epilog, allow_abbrev=False)
    study.set_defaults(command=_study)
    add = study.add_argument
    add("--config", metavar="FILE[:VARIANT]", required=True, help="such as configs/cooper_study.py:demo")
    add("--workdir", metavar="DIR", type=user_path, help="for all its models; default: runs/<config>[-<variant>]")
    add("--run", metavar="NAME", help="train only the model of this name, or of this number from 0")
    add("--list", action="store_true", help="only print the models' names")
    add_no_scores(study)
    return study


def _add_inspect(commands: Any) -> None:
    about = "Describes providers' files or a paired dataset, draws maps, and checks that coarse and fine rain line up."
    inspect = commands.add_parser("inspect", help=about, description=about, allow_abbrev=False)
    inspect.set_defaults(command=_inspect)
    inspect.add_argument("paths", metavar="FILE", nargs="+", help="files, folders or patterns")
    _add_declaration(inspect, "--", "the files")
    inspect.add_argument("--output", metavar="FILE", type=user_path, help="for the maps; default: <name>.png, here")


def _add_score(commands: Any) -> None:
    about = "Scores anybody's ensemble file against observations, with 95 percent intervals."
    score = commands.add_parser("score", help=about, description=about, allow_abbrev=False)
    score.set_defaults(command=_score)
    add = score.add_argument
    add("forecast", metavar="FORECAST", type=user_path, help="NetCDF, Zarr, or a provider's file of rain")
    add("observations", metavar="OBSERVATIONS", type=user_path, help="at the same points; it may be the same file")
    _add_declaration(score, "--", "the forecast")
    _add_declaration(score, "--observed-", "the observations")
    add("--member-dim", metavar="NAME", help="if it is none of member, number, realization and ensemble_member")
    add("--thresholds", metavar="A,B", type=_numbers, default=(), help="for Brier scores, in the observations' units")
    add("--windows", metavar="A,B", type=_widths, default=(), help="in cells, for the FSS at each threshold")
    add("--block", metavar="N", type=whole_number, default=1, help="the variogram score is of NxN means; default: 1")
    add("--fair", action="store_true", help="correct the CRPS and the Brier scores for the number of members")
    add("--area-weights", action="store_true", help="weight the cells of a latitude-longitude grid by their area")
    add("--output", metavar="FILE", type=user_path, help="also write the scores to this new CSV file")


def _add_declaration(parser: argparse.ArgumentParser, prefix: str, subject: str) -> None:
    add = parser.add_argument_group(
        f"what {subject} may not say; an error names the option that is needed"
    ).add_argument
    add(f"{prefix}variable", metavar="NAME", help="the variable to use")
    add(f"{prefix}product", metavar="NAME", help=f"what the values are: one of {', '.join(PRODUCTS)}")
    add(f"{prefix}period-hours", metavar="HOURS", type=float, help="each period is so long, and ends at its time stamp")
    add(f"{prefix}units", metavar="UNITS", help="such as mm or mm/h")


def _declared(arguments: argparse.Namespace, prefix: str) -> Declaration:
    start = prefix.removeprefix("--").replace("-", "_")
    return declare(*(getattr(arguments, start + name) for name in FIELDS), prefix=prefix)


def _prepare(arguments: argparse.Namespace) -> None:
    from downscaling.preparation.recipe import read_recipe

    recipe = read_recipe(
        arguments.config, arguments.overrides | ({"output": arguments.output} if arguments.output else {})
    )

    from downscaling.preparation.pipeline import prepare  # It is slow to import, so the recipe is checked first.

    options = {"workers": arguments.workers, "scheduler": arguments.scheduler}
    prepare(config=recipe, output=recipe.output, report=print, **options).close()


def _compare(arguments: argparse.Namespace) -> None:
    if fixed := [name for name in arguments.overrides if not name.startswith(("sample.", "evaluate."))]:
        raise InputError(f"config.{fixed[0]} has no effect on a comparison. Only sample.* and evaluate.* do.")
    if missing := [path for path in arguments.workdirs if not path.is_dir()]:
        raise InputError(f"There is no folder {missing[0]}. Give the work directories of trained models.")
    start_devices()
    from downscaling.experiment.comparison import compare

    compare(arguments.workdirs, arguments.output, arguments.overrides, arguments.scores)


def _study(arguments: argparse.Namespace) -> None:
    pass

    plan = read_study(arguments.config, arguments.overrides, arguments.workdir)
    if arguments.list:
        print(*plan.runs, sep="\n")
    else:
        run_study(plan, arguments.run, arguments.scores)


def _inspect(arguments: argparse.Namespace) -> None:
    from downscaling.preparation.inspection import inspect

    inspect(arguments.paths, _declared(arguments, "--"), arguments.output)


def _score(arguments: argparse.Namespace) -> None:
    from downscaling.evaluation.score_files import ScoreOptions, score_files  # JAX and xarray are slow to import.

    options = {name: value for name, value in vars(arguments).items() if name in ScoreOptions.__dataclass_fields__}
    options |= {"declared": _declared(arguments, "--"), "observed": _declared(arguments, "--observed-")}
    keep_compiled_code()
    score_files(arguments.forecast, arguments.observations, ScoreOptions(**options), arguments.output)


def _numbers(text: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, comma_separated(text)))
    except ValueError:
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise argparse.ArgumentTypeError(f"expected numbers such as 0.5,10: got {text!r}")
    return numbers


def _widths(text: str) -> tuple[int, ...]:
    return tuple(map(whole_number, comma_separated(text)))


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
