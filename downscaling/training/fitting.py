"""Turns a config and its data into a trained and calibrated model."""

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
from downscaling.family import Layout, Trainer
from downscaling.forecasting.domain import Domain
from downscaling.forecasting.model import Model, new_history
from downscaling.layers.precision import training_precision
from downscaling.runtime import cluster, costs, cpu
from downscaling.runtime.sharding import abstract_mesh, core_devices, make_mesh
from downscaling.training import loop
from downscaling.training.examples import Examples
from downscaling.training.validation import Validation, fit_calibration


def untrained_model(config: Config, data: SplitData, examples: Examples) -> Model:
    """Returns a model that lacks only its weights and its calibration."""
    settings, regions, cells = config.settings, data.split("train"), iter(examples.cells)
    domains = {}
    for region, found in zip(regions, examples.statistics, strict=True):
        static = region.read_static(data.schema.static)
        domains[region.name] = Domain(region.grid, static, next(cells, None), found.ever_observed, found.ever_missing)
    spans = {name: splits.spans(found) for name, found in data.regions.items()}
    history = new_history(
        seed=settings.seed,
        steps=settings.train.steps,
        patience=settings.train.patience,
        members=settings.sample.members,
        description=config.family.describe(**config.sections),
        dates_seen={name: {split: found[split] for split in ("train", "validation")} for name, found in spans.items()},
        recipes={region.name: region.attributes["recipe"] for region in regions if "recipe" in region.attributes},
        synthetic=any(region.is_synthetic for region in regions),
    )
    return Model(
        family=config.family,
        architecture=config.sections["model"],
        precision=training_precision(settings.precision),
        schema=dataclasses.replace(data.schema, target=examples.target),
        transforms=examples.transforms,
        domains=domains,
        weights=None,
        history=history,
        patch=(examples.patch[0] * data.schema.factor, examples.patch[1] * data.schema.factor),
        sampling=config.sections.get("sampler"),
        summary=summarise_training(regions, [one.magnitudes for one in examples.statistics]),
    )


def fit(
    model: Model,
    config: Config,
    examples: Examples,
    training: Sequence[Region],
    validation: Sequence[tuple[Region, Domain]],
    outputs: loop.Outputs,
) -> Model:
    """Trains and calibrates. It resumes from any checkpoint in `outputs`, or else starts from the model's weights."""
    settings, mesh = config.settings, _choose_mesh(config, model.layout)
    trainer = make_trainer(config, model.layout, mesh)
    validator = Validation(model, validation, settings.train, settings.seed)
    choice = loop.train(trainer, mesh, examples, validator, settings, outputs, model.weights)
    history = model.history | {"chosen_step": choice.step} | choice.scores
    model = dataclasses.replace(model, weights=choice.weights, history=history)
    if fields := settings.train.calibration_fields:
        return dataclasses.replace(model, calibration=fit_calibration(model, training, fields, settings.seed))
    return model


def make_trainer(config: Config, layout: Layout, mesh: Any) -> Trainer:
    options = {name: section for name, section in config.sections.items() if name != "sampler"}
    if (microbatches := config.settings.train.microbatches) > 1:  # A family need not support microbatches.
        options["microbatches"] = microbatches
    return config.family.trainer(layout, mesh, training_precision(config.settings.precision), **options)


def training_cores(config: Config, layout: Layout, most: int) -> int:
    """Returns how many CPU cores should share a batch. Each holds the whole state and an example's activations."""
    train = config.settings.train
    if (most := min(most, max(1, train.batch_size // train.microbatches))) > 2:
        trainer = make_trainer(config, layout, abstract_mesh(1))
        state = jax.eval_shape(trainer.initialize, jax.random.key(0))
        most = min(most, cpu.cores_with_room_for(costs.size_of(jax.tree.leaves(state))))
    return cpu.fewest_cores_for(train.batch_size, most)


def _choose_mesh(config: Config, layout: Layout) -> Mesh:
    if jax.default_backend() != "cpu" or cluster.process_count() > 1:
        return make_mesh()
    return make_mesh(core_devices()[: training_cores(config, layout, len(core_devices()))])
