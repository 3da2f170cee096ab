"""Training that starts from a trained model, its parent: on a new region, or on newer data."""

import dataclasses
import math
from typing import Any

import numpy as np
from flax import traverse_util

from downscaling.cf.periods import same_period
from downscaling.config import Config
from downscaling.data.splits import SplitData, spans_of, within
from downscaling.errors import InputError
from downscaling.forecasting.model import Model
from downscaling.settings import comma_separated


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
