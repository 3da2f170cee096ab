"""From a config and its data to a trainer, and to a model that lacks only its weights.

From an untrained model to a trained and calibrated one.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from downscaling.config import Config
from downscaling.data import splits
from downscaling.data.region import Region
from downscaling.data.splits import SplitData
from downscaling.data.transforms import summarise_training
from downscaling.errors import InputError
from downscaling.family import Layout, Trainer
from downscaling.forecasting.domain import Domain
from downscaling.forecasting.model import Model
from downscaling.layers.precision import training_precision
from downscaling.runtime import cluster, costs, cpu
from downscaling.runtime.sharding import abstract_mesh, make_mesh
from downscaling.training import loop
from downscaling.training.examples import Examples, prepare_examples
from downscaling.training.validation import Validation, fit_calibration

MOST_MAPPED_CELLS = 2**24  # They are numbered in float32.


def make_trainer(config: Config, layout: Layout, mesh: Any) -> Trainer:
    options = {name: section for name, section in config.sections.items() if name != "sampler"}
    if (microbatches := config.settings.train.microbatches) > 1:  # A family need not offer them.
        options["microbatches"] = microbatches
    return config.family.trainer(layout, mesh, training_precision(config.settings.precision), **options)


def choose_mesh(config: Config, layout: Layout) -> Mesh:
    if jax.default_backend() != "cpu" or cluster.process_count() > 1:
        return make_mesh()
    return make_mesh(jax.devices()[: training_cores(config, layout, jax.device_count())])


def training_cores(config: Config, layout: Layout, most: int) -> int:
    """How many of a CPU's share a batch. Each holds the whole state and an example's activations."""
    train = config.settings.train
    if (most := min(most, max(1, train.batch_size // train.microbatches))) > 2:
        trainer = make_trainer(config, layout, abstract_mesh(1))
        state = jax.eval_shape(trainer.initialize, jax.random.key(0))
        most = min(most, cpu.copies_of(costs.size_of(jax.tree.leaves(state))))
    return cpu.fewest_for(train.batch_size, most)


def examples_for(config: Config, study: SplitData, parent: Model | None) -> Examples:
    has_map = config.family.has_location_map(config.sections["model"])
    return prepare_examples(study, config.settings.data, config.family, has_map, parent.transforms if parent else None)


def untrained_model(config: Config, study: SplitData, examples: Examples) -> Model:
    settings, regions = config.settings, study.period("train")
    seen = {
        name: {s: span for s, span in splits.spans(found).items() if s != "test"}
        for name, found in study.regions.items()
    }
    sites = {
        region.name: Domain(
            region.grid, region.first.read_static(study.static), cells, one.ever_observed, one.ever_missing
        )
        for region, cells, one in zip(regions, examples.cells, examples.surveys, strict=True)
    }
    model = Model(
        family=config.family,
        architecture=config.sections["model"],
        precision=training_precision(settings.precision),
        factor=study.factor,
        transforms=examples.transforms,
        rain_units=study.first.rain_units,
        period_hours=study.first.first.period_hours,
        sites=sites,
        weights=None,
        history={
            "seed": settings.seed,
            "steps": settings.train.steps,
            "patience": settings.train.patience,
            "members": settings.sample.members,
            "dates_seen": seen,
            "recipes": {r.name: r.first.dataset.attrs["recipe"] for r in regions if "recipe" in r.first.dataset.attrs},
            "synthetic": any(region.is_synthetic for region in regions),
        },
        patch=(examples.patch[0] * study.factor, examples.patch[1] * study.factor),
        sampling=config.sections.get("sampler"),
        summary=summarise_training(regions, [one.magnitudes for one in examples.surveys]),
    )
    if model.family.has_location_map(model.architecture) and model.layout.cells > MOST_MAPPED_CELLS:
        raise InputError(
            f"The regions have {model.layout.cells:,} cells, and a location map at most {MOST_MAPPED_CELLS:,}. "
            "Use fewer, or set --config.model.location_channels=0."
        )
    return model


def fit(
    model: Model,
    config: Config,
    examples: Examples,
    training: Sequence[Region],
    validation: Sequence[tuple[Region, Domain]],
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
