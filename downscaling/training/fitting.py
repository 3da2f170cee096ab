"""From an untrained model to a trained and calibrated one."""

import dataclasses
from collections.abc import Sequence

from downscaling.config import Config
from downscaling.data.examples import Examples
from downscaling.data.region import Region
from downscaling.forecasting.model import Model
from downscaling.forecasting.site import Site
from downscaling.training import loop
from downscaling.training.calibrating import fit_calibration
from downscaling.training.setup import choose_mesh, make_trainer
from downscaling.training.validation import Validation


def fit(
    model: Model,
    config: Config,
    examples: Examples,
    training: Sequence[Region],
    validation: Sequence[tuple[Region, Site]],
    outputs: loop.Outputs,
) -> Model:
    """It goes on from any checkpoint in `outputs`, or else starts from any weights that `model` has."""
    settings, mesh = config.settings, choose_mesh(config, model.layout)
    trainer = make_trainer(config, model.layout, mesh)
    judge = Validation(model, validation, settings.train, settings.seed)
    choice = loop.train(trainer, mesh, examples, judge, settings, outputs, model.weights)
    history = model.history | {"chosen_step": choice.step} | choice.scores
    model = dataclasses.replace(model, weights=choice.weights, history=history)
    if fields := settings.train.calibration_fields:
        return dataclasses.replace(model, calibration=fit_calibration(model, training, fields, settings.seed))
    return model
