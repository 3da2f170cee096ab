"""Scores models and baselines on the same times and cells, holding one ensemble at a time."""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import verification
from downscaling.data.region import Region
from downscaling.evaluation.baselines import Baselines
from downscaling.evaluation.case_scores import TRACE, Criteria, Details, score_case
from downscaling.evaluation.climate import ratio
from downscaling.forecasting.members import Block
from downscaling.progress import progress
from verification import Interval, Tally

EXAMPLE_MEMBERS = 3

Ensembles = Mapping[str, Iterable[np.ndarray]]  # By name, `[M, H, W]` for each case of a region.


@dataclasses.dataclass(frozen=True)
class Showcase:
    """The case with the most observed rain."""

    time: int
    case: int
    obs: np.ndarray
    fields: dict[str, np.ndarray]  # For each model, its mean and then some members.


@dataclasses.dataclass(frozen=True)
class Scorecard:
    """One region's results, in the units of its target. Dictionaries are by forecast, the models first."""

    region: Region
    criteria: Criteria
    models: tuple[str, ...]  # The other forecasts are baselines.
    members: dict[str, int]
    compared: dict[str, Tally]  # Stacks over the times, like `checks`.
    checks: dict[str, Tally]
    details: dict[str, Details]  # Empty if the criteria ask for none.
    mean_rain: np.ndarray  # [H, W], observed
    heavy_rain: float
    showcase: Showcase
    _differences: dict[tuple[str, str], dict[str, Interval]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def scores(self) -> dict[str, dict[str, Interval]]:
        return {
            n: verification.bootstrap(self.compared[n]) | verification.bootstrap(self.checks[n]) for n in self.checks
        }

    @property
    def baselines(self) -> list[str]:
        return [name for name in self.members if name not in self.models]

    @property
    def rival(self) -> str:
        """The baseline with the least CRPS."""
        return self.best("crps", self.baselines)

    def best(self, metric: str, names: Iterable[str]) -> str:
        return min(names, key=lambda name: np.nan_to_num(self.scores[name][metric].value, nan=np.inf))

    def difference(self, name: str, other: str) -> dict[str, Interval]:
        """The scores of one forecast less the other's, on the same resamples."""
        if (other, name) in self._differences:
            return {m: Interval(-d.value, -d.high, -d.low) for m, d in self._differences[other, name].items()}
        if (name, other) not in self._differences:
            self._differences[name, other] = verification.bootstrap(self.compared[name], self.compared[other])
        return self._differences[name, other]

    def leads(self, name: str, metric: str, names: Iterable[str]) -> bool:
        """Whether it beats each of the others by more than chance would."""
        others = [other for other in names if other != name]
        return bool(others) and all(self.difference(name, other)[metric].high < 0 for other in others)

    def map(self, name: str, metric: str) -> np.ndarray:
        """The mean over time of a score in each cell, or in each block for a variogram score."""
        maps = self.details[name].maps
        return ratio(maps[metric], maps["blocks" if "variogram" in metric else "cells"])


def score_region(
    models: Ensembles, outside: Ensembles, baselines: Baselines, region: Region, criteria: Criteria, members: int
) -> Scorecard:
    """`models` are in the target's units, and `outside` forecasts in mm/h. Any gap in those is left out for all."""
    scale, cases = np.float32(1 / criteria.to_rate), len(region.first.case_labels)
    heavy = max(baselines.heavy_rain, TRACE / criteria.hours) * scale
    streams, others = ({name: iter(stream) for name, stream in group.items()} for group in (models, outside))
    sums, observed, most_rain = _Sums(len(region)), np.zeros((2, *region.grid.shape)), -1.0
    pairs = zip(region.observations(), baselines.cases(region, members), strict=True)
    for number, (obs, case) in enumerate(progress(pairs, f"Scoring {region.name}", total=len(region) * cases)):
        given = {name: next(stream)[:members] for name, stream in others.items()}
        obs = np.where(np.any([np.isnan(rain).any(axis=0) for rain in given.values()], axis=0), np.nan, obs * scale)
        observed += np.nan_to_num(obs), ~np.isnan(obs)
        if is_wettest := (total := float(np.nansum(obs))) > most_rain:
            most_rain, showcase = total, Showcase(*divmod(number, cases), obs, {})
        for name in (*streams, *given, *baselines.forecasters):
            if name in streams:
                rain = next(streams[name])[:members]
                if is_wettest:
                    showcase.fields[name] = np.concatenate([rain.mean(axis=0)[None], rain[:EXAMPLE_MEMBERS]])
            else:
                rain = given.pop(name) if name in given else baselines.forecasters[name](case)
                rain = rain if scale == 1 else rain * scale
            sums.add(name, number // cases, len(rain), *score_case(rain, obs, heavy, criteria=criteria))
    compared, checks = ({name: Tally.stack(times) for name, times in part.items()} for part in sums.by_time)
    found = sums.members, compared, checks, sums.details, ratio(*observed)
    return Scorecard(region, criteria, tuple(models), *found, float(heavy), showcase)


def mean_crps(forecasts: Iterable[tuple[Region, Iterable[Block]]]) -> float:
    """In mm/h, over the observed cells of all the regions."""
    tallies = [
        verification.mean.tally(verification.crps(ensemble, obs))
        for region, blocks in forecasts
        for obs, ensemble in zip(region.observations(), _ensembles(blocks), strict=True)
    ]
    return float(functools.reduce(operator.add, tallies).result())


class _Sums:
    """On the host. The cases of one time share its observation, so they are resampled together."""

    def __init__(self, times: int) -> None:
        self.by_time: Sequence[dict[str, list[Any]]] = [collections.defaultdict(lambda: [None] * times) for _ in "ab"]
        self.details: dict[str, Details] = {}
        self.members: dict[str, int] = {}

    def add(self, name: str, time: int, members: int, compared: Tally, checks: Tally, details: Details | None) -> None:
        self.members[name] = members
        for stacks, tally in zip(self.by_time, (compared, checks), strict=True):
            stacks[name][time] = _added(stacks[name][time], tally)
        if details:
            self.details[name] = _added(self.details.get(name), details)


def _added(total: Any, sums: Any) -> Any:
    if total is None:  # Maps have few terms each, and many cells.
        return jax.tree.map(lambda leaf: np.array(leaf, float if leaf.size < 2**16 else np.float32), sums)
    return jax.tree.map(lambda a, b: np.add(a, b, out=a), total, sums)


def _ensembles(blocks: Iterable[Block]) -> Iterator[np.ndarray]:
    for _, same_cases in itertools.groupby(blocks, key=lambda block: block.first_case):
        yield from np.concatenate([block.values for block in same_cases], axis=1)
