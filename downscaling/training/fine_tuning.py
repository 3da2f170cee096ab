"""Training that starts from a trained model, its parent: on a new region, or on newer data."""

import dataclasses
import math
from typing import Any

import numpy as np
from flax import traverse_util

from downscaling.cf.periods import same_period
from downscaling.config import Config
from downscaling.data.region import Region
from downscaling.data.splits import SplitData, spans_of, within
from downscaling.data.transforms import fields_of
from downscaling.errors import InputError
from downscaling.forecasting.model import Model
from downscaling.settings import comma_separated

INHERITED = "dates_inherited"  # In a model's history: the `bounds` and `dates` of what its forebears saw.


def require_suitable_parent(parent: Model, config: Config, study: SplitData) -> None:
    """Raises `InputError` unless any parent's weights suit this experiment. It reads no field."""
    what = f"The model in {config.settings.train.start_from}"
    if parent.family.name != config.family.name:
        raise InputError(f"{what} is a {parent.family.name} model. Fine-tune it with its own package.")
    own, wanted = vars(config.sections["model"]), vars(parent.architecture)
    idle = getattr(parent.architecture, "idle_fields", ())
    if changed := [name for name in wanted if own[name] != wanted[name] and name not in idle]:
        flags = " ".join(f"--config.model.{name}={str(wanted[name]).replace(' ', '').strip('()')}" for name in changed)
        raise InputError(f"{what} has another network than this config. Add {flags}.")
    names = sorted(fields_of(parent.transforms.predictors))
    if sorted(set(comma_separated(config.settings.data.predictors))) not in ([], names):
        raise InputError(f"{what} takes the predictors {','.join(names)}. Set --config.data.predictors to those.")
    theirs = (fields_of(channels).items() for channels in (parent.transforms.predictors, parent.transforms.static))
    if list(map(list, theirs)) != [list(study.predictors.items()), list(study.static.items())]:
        raise InputError(f"{what} takes other fields or units than the model that it is compared with. Train it apart.")
    period, its_period = study.first.first.implied_period, parent.implied_period
    if parent.factor != study.factor or not same_period(period, its_period):
        raise InputError(
            f"{what} has a factor of {parent.factor} and a period of {its_period} hours, but {study.first.source} has "
            f"{study.factor} and {period}. Prepare the data like the model's, or train with no config.train.start_from."
        )
    for region in study.period("test"):
        if len(seen := region.stamps[_is_among(_legacy(parent), region)]):
            raise InputError(
                f"{what} has seen the area of {region.source} from {seen[0]} to {seen[-1]}, which is in the test "
                "period. Choose other dates with --config.data.test."
            )


def inherit(model: Model, parent: Model) -> Model:
    """The untrained `model` with its parent's weights, and with the dates that those have seen."""
    history = {
        INHERITED: _legacy(parent),
        "parent": parent.digest,
        "synthetic": model.history["synthetic"] or parent.history["synthetic"],
    }
    weights = traverse_util.path_aware_map(
        lambda path, array: _moved_map(array, parent, model) if path[-1] == "location_map" else array, parent.weights
    )
    return dataclasses.replace(model, weights=weights, history=model.history | history)


def was_seen_before(model: Model, region: Region) -> np.ndarray:
    """For each time: did a forebear of the model train or validate on it, in an area that overlaps?"""
    return _is_among(model.history.get(INHERITED, []), region)


def _legacy(parent: Model) -> list[dict[str, Any]]:
    own = parent.history["dates_seen"].items()
    seen = [{"bounds": parent.sites[name].grid.bounds, "dates": list(spans.values())} for name, spans in own]
    return parent.history.get(INHERITED, []) + seen


def _is_among(legacy: list[dict[str, Any]], region: Region) -> np.ndarray:
    near = [seen for seen in legacy if region.grid.may_overlap(seen["bounds"])]
    return within(region.stamps, [span for seen in near for dates in seen["dates"] for span in spans_of(dates)])


def _moved_map(rows: np.ndarray, parent: Model, model: Model) -> np.ndarray:
    """A grid that the parent knew keeps its rows. Those of any other start at zero, as in a new model."""
    sites = parent.sites.values()
    parts = np.split(rows, np.cumsum([math.prod(site.grid.shape) for site in sites])[:-1])
    moved = []
    for site in model.sites.values():
        known = (part for old, part in zip(sites, parts, strict=True) if old.is_at(site.grid, site.static))
        moved.append(next(known, np.zeros((math.prod(site.grid.shape), rows.shape[1]), rows.dtype)))
    return np.concatenate(moved)
