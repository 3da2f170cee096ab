"""The commands. They parse arguments, make every process-wide setting, and call the library.

This module is the command of a family of models. It checks its arguments before anything slow is imported.
"""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from downscaling import config as configs
from downscaling.cli.process import add_no_scores, parse_with_overrides, run_command, start_devices, whole_number
from downscaling.config import Config
from downscaling.errors import InputError
from downscaling.experiment.workdir import Workdir, missing_paths, require_data, with_absolute_paths
from downscaling.family import Family
from downscaling.runtime import files
from downscaling.runtime.files import expand_paths, user_location, user_path
from downscaling.runtime.progress import log
from downscaling.runtime.resuming import fingerprint
from downscaling.settings import ALLOWANCES, INPUT_OVERRIDES, Allowed, DataSettings, comma_separated

FORECAST_OVERRIDES = ("sample.members", "seed", "precision", "sampler.", "products.")


def main(family: Family, program: str, argv: Sequence[str] | None = None) -> int:
    """Runs the command line `argv` for a model family, and returns its exit status. `program` is shown in `--help`."""
    parser = _parser(program)
    arguments, overrides = parse_with_overrides(parser, [parser], argv)
    _check_combination(arguments, parser, family)
    return run_command(lambda: (_forecast if arguments.inputs else _experiment)(family, arguments, overrides))


def _parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=program, allow_abbrev=False)
    parser.description = "Trains a model, forecasts with it, scores the forecasts and writes a report."
    parser.epilog = "Any field of the config can be set as --config.NAME=VALUE, such as --config.data.paths=A.nc,B.nc."
    add = parser.add_argument
    add("--config", metavar="FILE[:VARIANT]", help="Use this config (default: the one saved in the work directory).")
    add("--workdir", metavar="DIR", type=user_path, help="Keep the results here (default: runs/<config>-<data name>).")
    add(
        "--mode",
        choices=["all", "train", "sample", "evaluate"],
        help="'train' trains and scores the validation split. 'sample' forecasts the test split, or --inputs. "
        "'evaluate' scores the test split and writes the report. 'all', the default, trains and then evaluates.",
    )
    add_no_scores(parser)
    add("--dry-run", action="store_true", help="Only check the config, the data and the disks, and estimate the cost.")
    add("--gpus", metavar="N", type=whole_number, help="Make the dry run estimate for N GPUs (default: this CPU).")
    add = parser.add_argument_group("forecasting from new inputs").add_argument
    add(
        "--inputs",
        metavar="FILE[,FILE...]",
        help="Forecast from a paired dataset, or from the provider's own files if the model's data came from "
        f"'downscaling prepare'. These fields say how to read the files: --config.{', '.join(INPUT_OVERRIDES)}.",
    )
    add("--output", metavar="FILE", type=user_path, help="Write the forecast to this NetCDF file.")
    allowances = " ".join(f"'{name}' allows {what}." for name, what in ALLOWANCES.items())
    add("--allow", metavar="NAME[,NAME...]", default="", help=f"Accept what is normally refused. {allowances}")
    add(
        "--products",
        action="store_true",
        help="Write the mean, quantiles, class counts and exceedance probabilities instead of the members, and draw a "
        "map. Choose them with --config.products.thresholds and --config.products.quantiles.",
    )
    add(
        "--adjust",
        metavar="NAME",
        default="",
        help="Adjust the inputs of a global climate model (GCM) to the training climate. The first use of a name fits "
        "the adjustment on the months that the inputs share with the training split, and stores it with the model.",
    )
    add("--region", metavar="NAME", help="Prepare providers' files with this region's recipe, if there are several.")
    add("--shares", metavar="N", type=whole_number, help="Divide the times of --inputs among N jobs.")
    add("--share", metavar="I", type=int, help="Run job I of N, from 0. A last run without both options joins them.")
    return parser


def _check_combination(arguments: argparse.Namespace, parser: argparse.ArgumentParser, family: Family) -> None:
    if arguments.workdir and arguments.workdir.is_file():
        parser.error(f"--workdir takes a folder, and {arguments.workdir} is a file")
    if not (arguments.config or arguments.workdir):
        parser.error(f"give --config to start an experiment (try {family.demo}), or --workdir to use one")
    options = arguments.adjust, arguments.region, arguments.products, arguments.allow
    if (arguments.inputs or arguments.output or any(options)) and not (
        comma_separated(arguments.inputs or "") and arguments.output and arguments.mode in ("sample", None)
    ):
        parser.error("--inputs and --output go together, in --mode=sample. Options for a forecast need both")
    if arguments.adjust and arguments.adjust != files.safe_name(arguments.adjust):
        parser.error(f"--adjust takes a plain name, such as {files.safe_name(arguments.adjust)}")
    if (arguments.shares, arguments.share) != (None, None) and not (
        arguments.inputs and arguments.share in range(arguments.shares or 0)
    ):
        parser.error("--shares=N and --share=I go together, with --inputs and with I from 0 to N - 1")
    if arguments.products and arguments.shares:
        parser.error("--products cannot be shared among jobs. Give each job inputs and an output of its own")
    if (arguments.gpus and not arguments.dry_run) or (arguments.dry_run and arguments.inputs):
        parser.error("--gpus needs --dry-run, and --dry-run cannot be used with --inputs")


def _experiment(family: Family, arguments: argparse.Namespace, overrides: dict[str, str]) -> None:
    config, workdir = _find_experiment(family, arguments, overrides)
    if arguments.dry_run:
        require_inputs(config)
        from downscaling.experiment.dry_run import dry_run

        dry_run(with_absolute_paths(config), workdir, arguments.gpus or 0)
    else:
        run_experiment(config, workdir, arguments.mode or "all", arguments.scores)


def require_inputs(config: Config) -> None:
    """Raises `InputError` if files that the config names are missing, or if its ablation is invalid."""
    require_data(config)
    if missing := missing_paths(config.settings.gcm.paths):
        raise InputError(
            f"Cannot find {missing}. Write the GCM's fields as a paired dataset with no target, and give it as "
            "--config.gcm.paths=FILE[,FILE...]. To run without a GCM, leave that field empty."
        )
    configs.ablation_config(config)


def run_experiment(config: Config, workdir: Workdir, mode: str, scores: bool = True) -> None:
    """Runs the stages of a mode. If `scores` is false, it stops after the forecasts."""
    require_inputs(config)
    config = with_absolute_paths(config)
    if mode in ("sample", "evaluate") and not workdir.model.exists():
        raise InputError(f"There is no trained model in {workdir.root}. Run --mode=train first, or correct --workdir.")
    workdir.check_config(config)  # This comes before the slow import of JAX.
    start_devices()
    from downscaling.experiment import stages

    stages.run(config, workdir, mode, scores)


def _forecast(family: Family, arguments: argparse.Namespace, given: dict[str, str]) -> None:
    """Forecasts from `--inputs`. It needs only `model/`, and writes only the output and any new adjustment."""
    files.require_format(arguments.output, ".nc")
    config, allowed = None, Allowed.of(arguments.allow, is_command=True)
    reading = {name: text for name, text in given.items() if name in INPUT_OVERRIDES}
    overrides = {name: text for name, text in given.items() if name not in reading}
    if unknown := [name for name in overrides if name.startswith("inputs.")]:
        raise InputError(f"A trained model fixes config.{unknown[0]}. Only {', '.join(INPUT_OVERRIDES)} may change.")
    configs.require_fields(configs.from_dict(family, {}).to_dict(), overrides)
    if arguments.config or (arguments.workdir / "config.json").exists():
        config, workdir = _find_experiment(family, arguments, overrides)
    else:
        workdir = Workdir(arguments.workdir)
    if not arguments.config and (fixed := [name for name in overrides if not name.startswith(FORECAST_OVERRIDES)]):
        raise InputError(
            f"config.{fixed[0]} has no effect on a trained model. "
            "Set only sample.members, seed, precision, products.* and sampler.*."
        )
    if not arguments.products and any(name.startswith("products.") for name in overrides):
        raise InputError("config.products has no effect on a file of members. Add --products.")

    start_devices()
    from downscaling.experiment.forecast_files import Request, forecast_files
    from downscaling.forecasting.storage import load
    from downscaling.forecasting.writing import Share

    model = load(workdir.root, family=family)
    if config is None:
        trained = {
            "seed": model.history["seed"],
            "sample": {"members": model.history["members"]},
            "sampler": vars(model.sampling) if model.sampling else {},
        }
        config = configs.override(configs.from_dict(family, trained), overrides)
    model = dataclasses.replace(model, sampling=config.sections.get("sampler"), allowed=allowed)
    if "precision" in overrides and (precision := config.settings.precision) != model.precision:
        log.warning(f"Warning: the model was validated in {model.precision}. In {precision} its mean rain can differ.")
        model = dataclasses.replace(model, precision=precision)
    inputs = [user_location(path) for path in expand_paths(arguments.inputs)]
    # Users' forecast files hold this fingerprint, so it must not change from one release to the next.
    command = fingerprint(
        [path.resolve() for path in (workdir.root, *map(user_path, comma_separated(arguments.inputs)))],
        given,
        arguments.config,
        *filter(None, [arguments.adjust, arguments.region, arguments.products, sorted(allowed.names)]),
    )
    share = Share(arguments.share, arguments.shares) if arguments.shares else None
    options = arguments.adjust, arguments.region, share, arguments.products, reading
    forecast_files(model, Request(inputs, arguments.output, command, *options), config, workdir)


def _find_experiment(
    family: Family, arguments: argparse.Namespace, overrides: dict[str, str]
) -> tuple[Config, Workdir]:
    if not arguments.config:
        workdir = Workdir(arguments.workdir)
        return configs.override(workdir.saved_config(family), overrides), workdir
    config = configs.override(configs.read_config(arguments.config, family), overrides)
    name = f"{configs.split_variant(arguments.config)[0].stem}-{_data_name(config.settings.data)}"
    return config, Workdir(arguments.workdir or Path("runs", name))


def _data_name(data: DataSettings) -> str:
    stems = [re.sub(r"[*?]", "", Path(path).stem) for path in comma_separated(data.paths)]
    return "synthetic" if data.synthetic_times else "+".join(stems if len(stems) <= 4 else [stems[0], "more"])
