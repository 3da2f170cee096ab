"""Scores a model and the baselines on the same times and cells."""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

import verification
from downscaling.data import units
from downscaling.data.region import Region
from downscaling.evaluation.baselines import Baselines
from downscaling.forecasting.members import Block
from downscaling.progress import progress
from downscaling.settings import Settings
from verification import Interval, Tally
from verification.calls import compiled

EXAMPLE_MEMBERS = 3
METRICS = {  # With their titles in the report.
    "crps": "CRPS",
    "rmseem": "RMSEEM",
    "ralsd": "RALSD (dB)",
    "variogram": "Variogram score",
    "bias": "Mean bias",
}


@dataclasses.dataclass(frozen=True)
class Showcase:
    """The case with the most observed rain, as fields by their titles."""

    stamp: str
    fields: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Scorecard:
    """One region's results, in the units of its target. Dictionaries are by forecast, the model first."""

    region: Region
    scores: dict[str, dict[str, Interval]]
    differences: dict[str, dict[str, Interval]]  # The model's score less each other's, on the same resamples.
    spectra: dict[str, np.ndarray]  # With "observed".
    showcase: Showcase


def score_region(
    models: Mapping[str, Iterable[np.ndarray]], baselines: Baselines, region: Region, settings: Settings
) -> Scorecard:
    """Each of `models` has `[M, H, W]` for each case of `region`, in its target's units. The model is the first."""
    name = next(iter(models))
    scale = np.float32(1 / units.rain_scale(region.rain_units, region.first.period_hours))
    cases = len(region.first.case_labels)
    streams = zip(
        region.observations(),
        zip(*models.values(), strict=True),
        baselines.forecasts(region, settings.sample.members, settings.seed),
        strict=True,
    )
    by_time: dict[str, list[Any]] = collections.defaultdict(lambda: [0] * len(region))
    most_rain = -1.0
    for case, (obs, ensembles, others) in enumerate(progress(streams, "Scoring", total=len(region) * cases)):
        obs = obs * scale
        forecasts = dict(zip(models, ensembles, strict=True)) | {other: rain * scale for other, rain in others.items()}
        for key, rain in forecasts.items():
            # The cases of one time share its observation, so they are resampled together.
            by_time[key][case // cases] += _tally(rain, obs, block=settings.evaluate.variogram_block)
        if (total := float(np.nansum(obs))) > most_rain:
            most_rain = total
            showcase = _showcase(region.stamps[case // cases], obs, forecasts[name], forecasts.get("bilinear"))

    stacks = {key: Tally.stack(tallies) for key, tallies in by_time.items()}
    scores = {key: verification.bootstrap(stack["scores"]) for key, stack in stacks.items()}
    differences = {
        key: verification.bootstrap(stacks[name]["scores"], stacks[key]["scores"]) for key in list(stacks)[1:]
    }
    pairs = {key: np.asarray(stack["spectra"].sum().result()) for key, stack in stacks.items()}
    spectra = {"observed": pairs[name][1]} | {key: pair[0] for key, pair in pairs.items()}
    return Scorecard(region, scores, differences, spectra, showcase)


def mean_crps(forecasts: Iterable[tuple[Region, Iterable[Block]]]) -> float:
    """In mm/h, over the observed cells of all the regions."""
    tallies = [
        verification.mean.tally(verification.crps(ensemble, obs))
        for region, blocks in forecasts
        for obs, ensemble in zip(region.observations(), _ensembles(blocks), strict=True)
    ]
    return float(functools.reduce(operator.add, tallies).result())


@compiled
def _tally(ensemble: jax.Array, obs: jax.Array, *, block: int) -> Tally:
    card = verification.scorecard.tally(ensemble, obs, block=block)
    scores = Tally.of({metric: card[metric] for metric in METRICS})
    return Tally.of({"scores": scores, "spectra": verification.mean_spectra.tally(ensemble, obs)})


def _ensembles(blocks: Iterable[Block]) -> Iterator[np.ndarray]:
    for _, same_cases in itertools.groupby(blocks, key=lambda block: block.first_case):
        yield from np.concatenate([block.values for block in same_cases], axis=1)


def _showcase(stamp: str, obs: np.ndarray, ensemble: np.ndarray, bilinear: np.ndarray | None) -> Showcase:
    fields = {"Observed": obs} | ({} if bilinear is None else {"Coarse rain, interpolated": bilinear[0]})
    fields["Ensemble mean"] = ensemble.mean(axis=0)
    fields |= {f"Member {number}": rain for number, rain in enumerate(ensemble[:EXAMPLE_MEMBERS])}
    return Showcase(stamp, {title: np.where(np.isnan(obs), np.nan, rain) for title, rain in fields.items()})
