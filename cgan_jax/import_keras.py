"""Converts a Keras generator to a model folder: `python -m cgan_jax.import_keras --help`."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cgan_jax.family import CGAN
from cgan_jax.keras_description import Description, Field
from downscaling.cli.process import run_command
from downscaling.config import call_config_file
from downscaling.errors import InputError
from downscaling.runtime.files import user_path
from downscaling.runtime.progress import log

if TYPE_CHECKING:
    from downscaling.data.transforms import Channel
    from downscaling.forecasting.model import Model

EXAMPLE = "configs/keras_sewaa.py"


def main(argv: Sequence[str] | None = None) -> int:
    about = "Imports a generator of the original Keras cGAN (conditional GAN), to forecast with or to fine-tune."
    parser = argparse.ArgumentParser(prog="python -m cgan_jax.import_keras", description=about, allow_abbrev=False)
    add = parser.add_argument
    add("weights", metavar="FILE", type=user_path, help="Read these weights, such as gen_weights-0163840.h5.")
    add("--config", metavar="FILE", required=True, help=f"This file describes the inputs, as {EXAMPLE} does.")
    add("--output", metavar="DIR", type=user_path, required=True, help="Write the model to this new folder.")
    arguments = parser.parse_args(argv)
    return run_command(lambda: _import(arguments.weights, arguments.config, arguments.output))


def _import(weights: Path, config: str, output: Path) -> None:
    description = call_config_file(config, "get_description", EXAMPLE)
    if not isinstance(description, Description):
        raise InputError(f"get_description() in {config} must return a Description, as the one in {EXAMPLE} does.")
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise InputError(f"{output} exists. Remove it, or choose another --output.")
    from downscaling.forecasting.storage import save_model

    model = imported_model(weights, description)
    save_model(model, output.resolve())
    log.info("Wrote %s: %d filters, and a factor of %d.", output, model.architecture.features, model.schema.factor)


def imported_model(weights: Path, description: Description) -> Model:
    """Returns the model that has the Keras `weights`, and takes the inputs in the `description`."""
    from cgan_jax.keras_weights import read_generator
    from downscaling.data.schema import Schema, Target
    from downscaling.data.target_transforms import LogTransform
    from downscaling.data.transforms import Transforms, fields_of
    from downscaling.forecasting.model import Model, new_history

    predictors, static = (tuple(map(_channel, fields)) for fields in (description.predictors, description.static))
    found = read_generator(weights, len(predictors), len(static), description.noise_channels)
    target = Target.rain("mm/h", float(description.period_hours))
    target = dataclasses.replace(target, transform=LogTransform(1.0), valid_range=(0.0, description.cap or 500.0))
    inherited = [{"bounds": None, "dates": description.dates_seen}] if description.dates_seen else []
    return Model(
        family=CGAN,
        architecture=found.model,
        precision="float32",
        schema=Schema(fields_of(predictors), fields_of(static), target, found.factor),
        transforms=Transforms(LogTransform(1.0), predictors, static),
        domains={},
        weights=found.weights,
        history=new_history(dates_inherited=inherited, description="an imported Keras generator"),
    )


def _channel(field: Field) -> Channel:
    """Returns a field's channel. Its range in training is unknown, but one from its scale catches a wrong unit."""
    from downscaling.cf import units
    from downscaling.data.schema import RAIN_FIELDS
    from downscaling.data.transforms import Channel

    if not units.converts(field.units, field.units):
        raise InputError(f"{field.name!r} has the units {field.units!r}, which are unknown. Use their CF spelling.")
    is_usual_rain = field.is_logarithmic and (field.offset, field.scale) == (0, 1) and field.units == units.RAIN_UNITS
    if field.name in RAIN_FIELDS and not is_usual_rain:
        raise InputError(
            f"A field called {field.name!r} is always taken as log10(1 + mm/h). Give this one another name."
        )
    reach = 3 * abs(field.scale)
    low, usual, high = (0.0, 0.0, 100.0) if field.is_logarithmic else (field.offset + n * reach for n in (-1, 0, 1))
    return Channel(field.name, field.units, usual, low, high, *field[2:])


if __name__ == "__main__":
    sys.exit(main())
