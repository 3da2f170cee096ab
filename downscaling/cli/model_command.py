"""The command line of a model package. Arguments are checked before anything slow is imported."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from downscaling import config as configs
from downscaling.cli.process import add_no_scores, parse_with_overrides, run_command, start_devices, whole_number
from downscaling.config import Config
from downscaling.errors import InputError
from downscaling.experiment.workdir import Workdir, require_data, with_absolute_paths
from downscaling.family import Family
from downscaling.runtime import files
from downscaling.runtime.files import expanded, is_url, user_location, user_path
from downscaling.runtime.progress import log
from downscaling.runtime.resuming import fingerprint
from downscaling.settings import ALLOWANCES, INPUT_OVERRIDES, Allowed, DataSettings, comma_separated

FORECAST_OVERRIDES = ("sample.members", "seed", "precision", "sampler.", "products.")


def main(family: Family, program: str, argv: Sequence[str] | None = None) -> int:
    """Runs the command, and gives its exit status."""
    parser = _parser(program)
    arguments, overrides = parse_with_overrides(parser, [parser], argv)
    _check_together(arguments, parser, family)
    return run_command(lambda: (_forecast if arguments.inputs else _experiment)(family, arguments, overrides))


def _parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=program,
        description="Trains a model, forecasts with it, scores it and reports.",
        epilog="Any field of the config can be set as --config.NAME=VALUE, such as --config.data.paths=A.nc,B.nc, "
        "--config.train.steps=1000 or --config.sample.members=100.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE[:VARIANT]", help="default: the one saved in the work directory")
    parser.add_argument("--workdir", metavar="DIR", type=user_path, help="default: runs/<config>-<data name>")
    parser.add_argument(
        "--mode",
        choices=["all", "train", "sample", "evaluate"],
        help="train: end with validation scores; sample: forecast the test period, or --inputs; "
        "evaluate: score the test period and report; all, the default: train, then evaluate",
    )
    add_no_scores(parser)
    parser.add_argument(
        "--inputs",
        metavar="FILE[,FILE...]",
        help="new inputs to forecast from, with --mode=sample: a paired dataset, or the provider's own files "
        f"if the model's data came from 'prepare'. These say how to read them: --config.{', '.join(INPUT_OVERRIDES)}",
    )
    parser.add_argument(
        "--allow",
        metavar="NAME[,NAME...]",
        default="",
        help="what to accept in that forecast: " + "; ".join(f"{name} for {what}" for name, what in ALLOWANCES.items()),
    )
    parser.add_argument("--output", metavar="FILE", type=user_path, help="the NetCDF file for that forecast")
    parser.add_argument(
        "--products",
        action="store_true",
        help="in place of the members, write their mean, quantiles, class counts and exceedance probabilities, and a "
        "map beside the file. --config.products.thresholds and --config.products.quantiles choose them",
    )
    parser.add_argument(
        "--adjust",
        metavar="NAME",
        default="",
        help="the inputs are a GCM's: adjust them to the training climate. The first use of a name fits the adjustment "
        "on the months that they share with the training period, and stores it with the model",
    )
    parser.add_argument(
        "--region", metavar="NAME", help="whose recipe prepares providers' files, if the model has several"
    )
    parser.add_argument("--shares", metavar="N", type=whole_number, help="so many jobs share the times of --inputs")
    parser.add_argument("--share", metavar="I", type=int, help="and this is job I, from 0. One with neither joins them")
    parser.add_argument(
        "--dry-run", action="store_true", help="check the config, data and disks, and estimate the cost"
    )
    parser.add_argument(
        "--gpus", metavar="N", type=whole_number, help="that the dry run estimates for; default: this CPU"
    )
    return parser


def _check_together(arguments: argparse.Namespace, parser: argparse.ArgumentParser, family: Family) -> None:
    if arguments.workdir and arguments.workdir.is_file():
        parser.error(f"--workdir takes a folder, and {arguments.workdir} is a file")
    if not (arguments.config or arguments.workdir):
        parser.error(f"give --config to start an experiment (try {family.demo}), or --workdir to use one")
    options = arguments.adjust, arguments.region, arguments.products, arguments.allow
    if (arguments.inputs or arguments.output or any(options)) and not (
        comma_separated(arguments.inputs or "") and arguments.output and arguments.mode in ("sample", None)
    ):
        parser.error(
            "--inputs and --output go together, with --mode=sample and any --products, --adjust, --region or --allow"
        )
    if arguments.adjust and arguments.adjust != files.safe_name(arguments.adjust):
        parser.error(f"--adjust takes a plain name, such as {files.safe_name(arguments.adjust)}")
    if (arguments.shares, arguments.share) != (None, None) and not (
        arguments.inputs and arguments.share in range(arguments.shares or 0)
    ):
        parser.error("--shares=N and --share=I go together, with --inputs and with I from 0 to N - 1")
    if arguments.products and arguments.shares:
        parser.error("--products cannot be shared among jobs. Give each job inputs and an output of its own")
    if (arguments.gpus and not arguments.dry_run) or (arguments.dry_run and arguments.inputs):
        parser.error("--gpus is for --dry-run, and that is for an experiment, not for --inputs")


def _experiment(family: Family, arguments: argparse.Namespace, overrides: dict[str, str]) -> None:
    config, workdir = _resolve(family, arguments, overrides)
    if not arguments.dry_run:
        run_experiment(config, workdir, arguments.mode or "all", arguments.scores)
        return
    require_inputs(config)
    from downscaling.experiment.dry_run import dry_run

    dry_run(with_absolute_paths(config), workdir, arguments.gpus or 0)


def require_inputs(config: Config) -> None:
    require_data(config)
    _require_gcms(config)
    configs.ablated(config)  # To refuse a bad one now.


def run_experiment(config: Config, workdir: Workdir, mode: str, scores: bool = True) -> None:
    """Runs the stages of a mode. Without `scores` it ends with the forecasts."""
    require_inputs(config)
    config = with_absolute_paths(config)
    if mode in ("sample", "evaluate") and not workdir.model.exists():
        raise InputError(f"There is no trained model in {workdir.root}. Run --mode=train first, or correct --workdir.")
    workdir.check_config(config)  # Before JAX is imported, which takes a while.
    start_devices()
    from downscaling.experiment import stages

    stages.run(config, workdir, mode, scores)


def _forecast(family: Family, arguments: argparse.Namespace, overrides: dict[str, str]) -> None:
    """Needs `model/` alone, and writes nothing but the output, unless an adjustment has to be fitted."""
    files.require_format(arguments.output, ".nc")
    config, allowed, given = None, Allowed.of(arguments.allow, is_command=True), overrides
    reading = {name: text for name, text in given.items() if name in INPUT_OVERRIDES}
    overrides = {name: text for name, text in given.items() if name not in reading}
    if unknown := [name for name in overrides if name.startswith("inputs.")]:
        raise InputError(f"A trained model fixes config.{unknown[0]}. Only {', '.join(INPUT_OVERRIDES)} may change.")
    configs.require_fields(configs.from_dict(family, {}).to_dict(), overrides)
    if arguments.config or (arguments.workdir / "config.json").exists():
        config, workdir = _resolve(family, arguments, overrides)
    else:
        workdir = Workdir(arguments.workdir)
    if not arguments.config and (fixed := [name for name in overrides if not name.startswith(FORECAST_OVERRIDES)]):
        raise InputError(
            f"config.{fixed[0]} has no effect on a trained model. "
            "Only sample.members, seed, precision and those of products and of a sampler do."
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
        log.warning(
            "Warning: the model was validated in %s. In %s its mean rain can differ.", model.precision, precision
        )
        model = dataclasses.replace(model, precision=precision)
    inputs = [user_location(path) for path in expanded(arguments.inputs)]
    # Users' forecast files hold this fingerprint, so it must not change from one release to the next.
    command = fingerprint(
        [path.resolve() for path in (workdir.root, *map(user_path, comma_separated(arguments.inputs)))],
        given,
        arguments.config,
        *filter(None, [arguments.adjust, arguments.region, arguments.products, sorted(allowed.names)]),
    )
    share = Share(arguments.share, arguments.shares) if arguments.shares else None
    options = arguments.adjust, arguments.region, share, arguments.products, reading
    request = Request(inputs, arguments.output, command, *options)
    forecast_files(model, request, config, workdir)


def _resolve(family: Family, arguments: argparse.Namespace, overrides: dict[str, str]) -> tuple[Config, Workdir]:
    if not arguments.config:
        workdir = Workdir(arguments.workdir)
        return configs.override(workdir.saved_config(family), overrides), workdir
    config = configs.override(configs.read_config(arguments.config, family), overrides)
    name = f"{configs.split_variant(arguments.config)[0].stem}-{_data_name(config.settings.data)}"
    return config, Workdir(arguments.workdir or Path("runs", name))


def _data_name(data: DataSettings) -> str:
    stems = [re.sub(r"[*?]", "", Path(path).stem) for path in comma_separated(data.paths)]
    return "synthetic" if data.synthetic_times else "+".join(stems if len(stems) <= 4 else [stems[0], "more"])


def _require_gcms(config: Config) -> None:
    if missing := [
        path for path in expanded(config.settings.gcm.paths) if not (is_url(path) or user_path(path).exists())
    ]:
        raise InputError(
            f"Cannot find {', '.join(missing)}. Write the GCM's fields as a paired dataset with no target, and give "
            "it as --config.gcm.paths=FILE[,FILE...]; or leave that empty to do without."
        )
