"""The commands that belong to no model family: `downscaling prepare`, `compare`, `study`, `inspect` and `score`."""

import argparse
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from downscaling import cli
from downscaling import config as configs
from downscaling.cf.declaration import FIELDS, PRODUCTS, Declaration, declare
from downscaling.cli import process
from downscaling.cli.process import whole_number
from downscaling.config import Config
from downscaling.errors import InputError
from downscaling.experiment.workdir import Workdir
from downscaling.family import find_family
from downscaling.runtime import files
from downscaling.runtime.files import user_path
from downscaling.runtime.progress import log
from downscaling.settings import comma_separated

EXAMPLE_STUDY, OWN_RECIPE = "configs/cooper_study.py:demo", "configs/prepare_own_region.py"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line `argv`, and returns its exit status."""
    about = "Prepares data, and compares and scores models. To train one model, see 'python -m cgan_jax.main --help'."
    parser = argparse.ArgumentParser(prog="downscaling", description=about, allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    configurable = [_add_prepare(commands), _add_compare(commands), _add_study(commands)]
    _add_inspect(commands)
    _add_score(commands)
    arguments, overrides = process.parse_with_overrides(parser, configurable, argv)
    if vars(arguments).get("windows") and not arguments.thresholds:
        parser.error("--windows needs --thresholds")
    arguments.overrides = overrides
    return process.run_command(lambda: arguments.command(arguments))


def _add_command(commands: Any, name: str, run: Callable[..., None], about: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
    parser.set_defaults(command=run)
    return parser


def _add_prepare(commands: Any) -> argparse.ArgumentParser:
    about = "Makes a paired dataset from providers' files. Run it again to resume after a stop, or to add months."
    parser = _add_command(commands, "prepare", _prepare, about)
    parser.epilog = "Any field of the recipe can be set as --config.NAME=VALUE, such as --config.dates=2016/2020."
    add = parser.add_argument
    add("--config", metavar="FILE[:VARIANT]", default=OWN_RECIPE, help="Use this recipe (default: %(default)s).")
    add("--output", metavar="FILE", help="Write this NetCDF file (default: the one that the recipe names).")
    add("--workers", metavar="N", type=whole_number, help="Use N local processes (default: one for each core).")
    add("--scheduler", metavar="ADDRESS", help="Use this Dask scheduler. Its workers must see the same files.")
    return parser


def _add_compare(commands: Any) -> argparse.ArgumentParser:
    about = "Applies every model to every region, scores them with the baselines, and writes one report."
    parser = _add_command(commands, "compare", _compare, about)
    parser.epilog = "Fields of config.sample and config.evaluate can be set, such as --config.sample.members=10."
    add = parser.add_argument
    add("workdirs", metavar="WORKDIR", nargs="+", type=user_path, help="Compare the models in these work directories.")
    add("--output", metavar="DIR", type=user_path, help="Write to this folder (default: runs/compare-<their names>).")
    process.add_no_scores(parser)
    return parser


def _add_study(commands: Any) -> argparse.ArgumentParser:
    about = "Trains or resumes each model of a study, which is a set of runs, and then compares the models."
    parser = _add_command(commands, "study", _study, about)
    parser.epilog = "--config.NAME=VALUE sets a field for every model, such as --config.train.steps=1000."
    add = parser.add_argument
    add("--config", metavar="FILE[:VARIANT]", required=True, help=f"Run this study, such as {EXAMPLE_STUDY}.")
    add("--workdir", metavar="DIR", type=user_path, help="Keep the runs here (default: runs/<config>[-<variant>]).")
    add("--run", metavar="NAME", help="Train only the run with this name or number. The first is number 0.")
    add("--list", action="store_true", help="Print the names of the runs, and train nothing.")
    process.add_no_scores(parser)
    return parser


def _add_inspect(commands: Any) -> None:
    about = "Describes providers' files or a paired dataset, draws maps, and checks that coarse and fine rain align."
    parser = _add_command(commands, "inspect", _inspect, about)
    parser.add_argument("paths", metavar="FILE", nargs="+", help="Inspect these files, folders or patterns.")
    parser.add_argument("--output", metavar="FILE", type=user_path, help="Draw the maps here (default: ./<name>.png).")
    _add_declaration(parser, "--", "the files")


def _add_score(commands: Any) -> None:
    about = "Scores an ensemble forecast from any model against observations, with 95 percent confidence intervals."
    parser = _add_command(commands, "score", _score, about)
    parser.epilog = (
        "CRPS is the continuous ranked probability score, and FSS is the fractions skill score. Thresholds are in the "
        "observations' units. The forecast and the observations must be at the same points, and may be in one file."
    )
    add, usual = parser.add_argument, "member, number, realization or ensemble_member"
    add("forecast", metavar="FORECAST", type=user_path, help="Score this NetCDF, Zarr or provider's file of rain.")
    add("observations", metavar="OBSERVATIONS", type=user_path, help="Read the observations from this file.")
    add("--member-dim", metavar="NAME", help=f"Take the members from this dimension (default: {usual}).")
    add("--thresholds", metavar="A,B", type=_numbers, default=(), help="Add Brier scores at these thresholds.")
    add("--windows", metavar="A,B", type=_widths, default=(), help="Add the FSS for windows of these widths, in cells.")
    add("--block", metavar="N", type=whole_number, default=1, help="Average NxN cells for the variogram (default: 1).")
    add("--fair", action="store_true", help="Correct the CRPS and the Brier scores for the number of members.")
    add("--area-weights", action="store_true", help="Weight the cells of a latitude-longitude grid by their area.")
    add("--output", metavar="FILE", type=user_path, help="Also write the scores to this new CSV file.")
    _add_declaration(parser, "--", "the forecast")
    _add_declaration(parser, "--observed-", "the observations")


def _add_declaration(parser: argparse.ArgumentParser, prefix: str, subject: str) -> None:
    add = parser.add_argument_group(f"how to read {subject} (an error says when one of these is needed)").add_argument
    add(f"{prefix}variable", metavar="NAME", help="Read the variable with this name.")
    add(f"{prefix}product", metavar="NAME", help=f"Say what the values are: one of {', '.join(PRODUCTS)}.")
    add(f"{prefix}period-hours", metavar="HOURS", type=float, help="Each value covers HOURS, up to its time stamp.")
    add(f"{prefix}units", metavar="UNITS", help="The values are in these units, such as mm or mm/h.")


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
        raise InputError(f"config.{fixed[0]} has no effect on a comparison. Set only sample.* and evaluate.*.")
    if missing := [path for path in arguments.workdirs if not path.is_dir()]:
        raise InputError(f"There is no folder {missing[0]}. Give the work directories of trained models.")
    process.start_devices()
    from downscaling.experiment.comparison import compare

    compare(arguments.workdirs, arguments.output, arguments.overrides, arguments.scores)


def _study(arguments: argparse.Namespace) -> None:
    runs, root = read_study(arguments.config, arguments.overrides, arguments.workdir)
    if arguments.list:
        print(*runs, sep="\n")
        return
    numbered = {str(index): name for index, name in enumerate(runs)}
    chosen = list(runs) if arguments.run is None else [numbered.get(arguments.run, arguments.run)]
    if chosen[0] not in runs:
        raise InputError(f"The study has no run {chosen[0]!r}. Give a number from 0, or one of: {', '.join(runs)}.")
    for name in chosen:  # Check every run before days are spent on the first one.
        cli.require_inputs(runs[name])
    for name in chosen:
        log.info("Run %d of %d: %s.", list(runs).index(name) + 1, len(runs), name)
        cli.run_experiment(runs[name], Workdir(root / name), "all", scores=False)
    if arguments.run is None:
        from downscaling.experiment.comparison import compare

        compare([root / name for name in runs], root / "comparison", {}, arguments.scores)


def _inspect(arguments: argparse.Namespace) -> None:
    from downscaling.preparation.inspection import inspect

    inspect(arguments.paths, _declared(arguments, "--"), arguments.output)


def _score(arguments: argparse.Namespace) -> None:
    from downscaling.evaluation.score_files import ScoreOptions, score_files  # JAX and xarray are slow to import.

    options = {name: value for name, value in vars(arguments).items() if name in ScoreOptions.__dataclass_fields__}
    options |= {"declared": _declared(arguments, "--"), "observed": _declared(arguments, "--observed-")}
    process.keep_compiled_code()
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


class Study(NamedTuple):
    runs: dict[str, Config]
    root: Path  # This folder gets a work directory for each run, and `comparison/`.


def read_study(argument: str, overrides: Mapping[str, str], root: Path | None) -> Study:
    """Returns the study in the file `argument`, whose `get_runs(variant)` returns a `Run` for each name."""
    path, variant = configs.split_variant(argument)
    found = configs.call_config_file(argument, "get_runs", EXAMPLE_STUDY)
    if not isinstance(found, dict) or not found or not all(isinstance(run, configs.Run) for run in found.values()):
        raise InputError(f"get_runs() in {path} must return a dictionary from names to downscaling.config.Run.")
    if invalid := [name for name in found if name != files.safe_name(str(name)) or name == "comparison"]:
        raise InputError(f"{path} names a run {invalid[0]!r}. Use letters, digits and _, and not 'comparison'.")
    runs = {}
    for name, run in found.items():
        config = configs.read_config(run.config, find_family(run.family))
        # The run's own changes come last. Otherwise one --config.seed would make all the repeats the same.
        runs[name] = configs.override(config, {**overrides, **{key: str(v) for key, v in run.changes.items()}})
        if (first := next(other for other in runs if runs[other] == runs[name])) != name:
            raise InputError(f"The runs {first} and {name} have the same config. Give one of them another seed.")
    return Study(runs, root or Path("runs", "-".join(filter(None, [path.stem, variant]))))
