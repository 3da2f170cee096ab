"""Turns a config and its data into a trained and calibrated model, from a random start or from a parent model."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh

from downscaling.cf.periods import same_period
from downscaling.config import Config
from downscaling.data import splits
from downscaling.data.region import Region
from downscaling.data.splits import SplitData, spans_of, within
from downscaling.data.transforms import summarise_training
from downscaling.errors import InputError
from downscaling.family import Layout, Trainer
from downscaling.forecasting.domain import Domain
from downscaling.forecasting.model import Model, new_history
from downscaling.layers.precision import training_precision
from downscaling.runtime import cluster, costs, devices
from downscaling.runtime.sharding import abstract_mesh, core_devices, make_mesh
from downscaling.settings import comma_separated

if TYPE_CHECKING:
    from downscaling.training.examples import Examples
    from downscaling.training.loop import Outputs


def untrained_model(config: Config, data: SplitData, examples: "Examples") -> Model:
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
    examples: "Examples",
    training: Sequence[Region],
    validation: Sequence[tuple[Region, Domain]],
    outputs: "Outputs",
) -> Model:
    """Trains and calibrates. It resumes from any checkpoint in `outputs`, or else starts from the model's weights."""
    from downscaling.training import loop  # Its libraries are slow to import, and only training needs them.
    from downscaling.training.validation import Validation, fit_calibration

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
        most = min(most, devices.cores_with_room_for(costs.size_of(jax.tree.leaves(state))))
    return devices.fewest_cores_for(train.batch_size, most)


def _choose_mesh(config: Config, layout: Layout) -> Mesh:
    if jax.default_backend() != "cpu" or cluster.process_count() > 1:
        return make_mesh()
    return make_mesh(core_devices()[: training_cores(config, layout, len(core_devices()))])


def require_suitable_parent(parent: Model, config: Config, data: SplitData) -> None:
    """Raises `InputError` unless the parent's weights suit this experiment. It reads no field."""
    what = f"The model in {config.settings.train.start_from}"
    own, wanted = vars(config.sections["model"]), vars(parent.architecture)
    idle = getattr(parent.architecture, "idle_fields", ())
    if changed := [name for name in wanted if own[name] != wanted[name] and name not in idle]:
        flags = " ".join(f"--config.model.{name}={str(wanted[name]).replace(' ', '').strip('()')}" for name in changed)
        raise InputError(f"{what} has a different network from this config. Add {flags}.")
    theirs, ours = parent.schema, data.schema
    if sorted(set(comma_separated(config.settings.data.predictors))) not in ([], names := sorted(theirs.predictors)):
        raise InputError(f"{what} takes the predictors {','.join(names)}. Set --config.data.predictors to those.")
    if [*theirs.predictors.items(), *theirs.static.items()] != [*ours.predictors.items(), *ours.static.items()]:
        raise InputError(f"{what} takes other fields or units than the model that it is compared with. Train it alone.")
    periods = theirs.target.implied_period, ours.target.implied_period
    if theirs.factor != ours.factor or not same_period(*periods):
        raise InputError(
            f"{what} has a factor of {theirs.factor} and a period of {periods[0]} hours, but "
            f"{data.split('train')[0].source} has {ours.factor} and {periods[1]}. Prepare the data like the model's, "
            "or train with no config.train.start_from."
        )
    for region in data.split("test"):
        near = (seen["dates"] for seen in _dates_to_inherit(parent) if region.grid.may_overlap(seen["bounds"]))
        spans = [span for dates in near for ends in dates for span in spans_of(ends)]
        if len(seen := region.stamps[within(region.stamps, spans)]):
            raise InputError(
                f"{what} has seen the area of {region.source} from {seen[0]} to {seen[-1]}, which is in the test "
                "split. Choose other dates with --config.data.test."
            )


def inherit(model: Model, parent: Model) -> Model:
    """Returns the untrained `model` with its parent's weights, and with the dates that those weights have seen."""
    history = {
        "dates_inherited": _dates_to_inherit(parent),
        "parent": parent.fingerprint,
        "synthetic": model.history["synthetic"] or parent.history["synthetic"],
    }
    weights = traverse_util.path_aware_map(
        lambda path, array: _new_map(array, parent, model) if path[-1] == "location_map" else array, parent.weights
    )
    return dataclasses.replace(model, weights=weights, history=model.history | history)


def _dates_to_inherit(parent: Model) -> list[dict[str, Any]]:
    """Returns the bounds and the dates of each area that the parent, or any model before it, has seen."""
    own = parent.history["dates_seen"].items()
    seen = [{"bounds": parent.domains[name].grid.bounds, "dates": list(spans.values())} for name, spans in own]
    return parent.history["dates_inherited"] + seen


def _new_map(rows: np.ndarray, parent: Model, model: Model) -> np.ndarray:
    """Returns the new location map. A grid that the parent knew keeps its rows, and any other starts at zero."""
    domains = parent.domains.values()
    parts = np.split(rows, np.cumsum([math.prod(domain.grid.shape) for domain in domains])[:-1])
    moved = []
    for domain in model.domains.values():
        known = (part for old, part in zip(domains, parts, strict=True) if old.is_at(domain.grid, domain.static))
        moved.append(next(known, np.zeros((math.prod(domain.grid.shape), rows.shape[1]), rows.dtype)))
    return np.concatenate(moved)
