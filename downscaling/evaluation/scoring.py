"""The running sums of a region's scoring. Those of different times add up, so they can be shared out and resumed.

Tries forecasts on a region's times beside its baselines, one ensemble at a time.
"""

import dataclasses
import functools
import io
import itertools
import time
import uuid
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from downscaling.data.grid import NestedGrid
from downscaling.data.region import Region, fingerprint_sources
from downscaling.data.schema import Fields
from downscaling.errors import InputError
from downscaling.evaluation.baselines import HEAVY_LEVEL, Baselines, Case, fit_baselines
from downscaling.evaluation.baselines.observed import fit_climatology
from downscaling.evaluation.climate import ratio
from downscaling.evaluation.external import ExternalForecast, common_size, open_external, shared_times
from downscaling.evaluation.scorecard import (
    EXAMPLE_MEMBERS,
    TRACE,
    Criteria,
    Details,
    Scorecard,
    WettestCase,
    score_case,
)
from downscaling.forecasting import output
from downscaling.forecasting.writing import FINGERPRINT
from downscaling.runtime import cluster, devices
from downscaling.runtime.progress import log, progress
from downscaling.runtime.resuming import Part, Parts, fingerprint
from downscaling.settings import EvaluateSettings, comma_separated
from verification import Tally

VERSION = 2  # Raise it when a score, its place in `score_case` or a baseline changes: saved sums are then not taken up.
EXAMPLE = "example/"  # Starts the names of the arrays that are not sums, but those of the wettest case.

SAVE_SECONDS = 60


@dataclasses.dataclass
class Sums:
    """Plain arrays by name, on the host."""

    arrays: dict[str, np.ndarray]

    @classmethod
    def nothing(cls, times: int) -> "Sums":
        return cls({"cases": np.zeros(times), f"{EXAMPLE}rain": np.array(-1.0)})

    @property
    def is_done(self) -> np.ndarray:
        return self.arrays["cases"] > 0

    def add(self, name: str, values: Any, time: int | None = None) -> None:
        """To a total, or to the row of one time. The cases of a time share its observation, and so its row."""
        values, rows = np.asarray(values), () if time is None else self.is_done.shape
        if name not in self.arrays:  # Maps have few terms each, and many cells.
            self.arrays[name] = np.zeros(rows + values.shape, float if values.size < 2**16 else np.float32)
        self.arrays[name][... if time is None else time] += values

    def add_scores(self, forecast: str, time: int, scores: tuple[Tally, Tally, Details | None]) -> None:
        by_time = len(jax.tree.leaves(scores[:2]))
        for number, leaf in enumerate(jax.tree.leaves(scores)):
            self.add(f"{forecast}/{number}", leaf, time if number < by_time else None)

    def scores(self, forecast: str, members: int, criteria: Criteria) -> tuple[Tally, Tally, Details | None]:
        """As `score_case` gives them, with the first two stacked over the times."""
        shape = self.arrays[f"{EXAMPLE}obs"].shape
        arguments = (jax.ShapeDtypeStruct(sides, np.float32) for sides in ((members, *shape), shape, ()))
        form: Any = jax.tree.structure(jax.eval_shape(functools.partial(score_case, criteria=criteria), *arguments))
        return jax.tree.unflatten(form, [self.arrays[f"{forecast}/{number}"] for number in range(form.num_leaves)])

    def merge(self, other: "Sums") -> None:
        mine, theirs = ((s.arrays[f"{EXAMPLE}rain"], -s.arrays.get(f"{EXAMPLE}case", np.inf)) for s in (self, other))
        for name, values in other.arrays.items():
            if not name.startswith(EXAMPLE):
                self.add(name, values)
            elif theirs > mine:
                self.arrays[name] = values

    def to_bytes(self) -> bytes:
        """Returns the arrays in NumPy's `.npz` format."""
        np.savez(file := io.BytesIO(), allow_pickle=False, **self.arrays)
        return file.getvalue()

    @classmethod
    def from_part(cls, part: Part) -> "Sums":
        """Reads sums that were saved with `to_bytes`."""
        return cls(dict(np.load(io.BytesIO(b"".join(part.pieces())), allow_pickle=False)))


Ensembles = Iterator[tuple[str, np.ndarray]]  # Of one case, by forecast. Each is read or drawn when it is asked for.


class Forecast(NamedTuple):
    """A forecast in the units of the target.

    Attributes:
        ensembles: Gives `[M, H, W]` for each case of some times, with at most so many members.
        fingerprint: Tells it from any other forecast.
        blank: The cells in which it never has a value, `[H, W]`; or None if it may have gaps anywhere.
    """

    ensembles: Callable[[Region, int | None], Iterable[np.ndarray]]
    fingerprint: str
    blank: np.ndarray | bool | None = False

    @classmethod
    def in_files(cls, paths: Mapping[Path, Region], grid: NestedGrid | None = None, scale: float = 1.0) -> "Forecast":
        """Returns the forecast in our own files, each given with its times. By default it is on their grid."""
        grid = grid or next(iter(paths.values())).grid

        def ensembles(wanted: Region, members: int | None) -> Iterator[np.ndarray]:
            for path, times in paths.items():
                for values in output.read_ensembles(path, grid, np.isin(times.stamps, wanted.stamps), members):
                    yield values if scale == 1 else values * np.float32(scale)

        stored = [output.read_attribute(path, FINGERPRINT) for path in paths]
        return cls(ensembles, fingerprint(stored), output.read_blank(next(iter(paths)), grid))


def shared_observations(times: Region, forecasts: Iterable[Forecast]) -> Iterator[np.ndarray]:
    """Yields the observation of each case in internal units, with NaN wherever one of the forecasts has a gap."""

    def gaps(forecast: Forecast) -> Iterator[Any]:
        if forecast.blank is None:
            return (np.isnan(values).any(axis=0) for values in forecast.ensembles(times, None))
        return itertools.repeat(forecast.blank)

    for obs, *each in zip(times.observations(), *map(gaps, forecasts), strict=False):
        yield np.where(functools.reduce(np.logical_or, each, np.False_), np.nan, obs)


@dataclasses.dataclass(frozen=True)
class RegionScoring:
    """How the forecasts of one region are scored, beside its baselines.

    Attributes:
        region: The times that are scored.
        training: The times that the baselines are fitted on. With None, no baseline is fitted.
        predictors: The fields that the baselines may use.
        external: Other people's forecasts, which count as baselines.
        members: The number of members at which the ensembles are compared.
        inputs: The scored times with their predictors, if `region` has only the observations.
        own_baselines: Further forecasts that count as baselines.
    """

    region: Region
    training: Region | None
    predictors: Fields
    external: dict[str, ExternalForecast]
    members: int
    settings: EvaluateSettings
    inputs: Region | None = None
    own_baselines: Mapping[str, Forecast] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def criteria(self) -> Criteria:
        return Criteria.of(self.region, self.settings)

    def score(self, models: Mapping[str, Forecast], folder: Path) -> Scorecard | None:
        """The processes share the times, and the leader gets the result. `folder` keeps the sums of a long run."""
        parts, total = Parts(folder, cluster.gather(self._fingerprint(models))[0]), Sums.nothing(len(self.region))
        merged = {own_name := uuid.uuid4().hex}

        def collect() -> list[int]:
            for name, part in parts.finished().items():
                if name not in merged and not ((sums := Sums.from_part(part)).is_done & total.is_done).any():
                    total.merge(sums)
                merged.add(name)
            return np.flatnonzero(~total.is_done).tolist()

        if len(missing := cluster.by_leader(collect)) < len(self.region):
            log.info("Resuming after the %d times that were scored before.", len(self.region) - len(missing))
        if times := cluster.my_share(missing):
            with devices.explaining_failures("Lower --config.sample.members."):
                total.merge(self._sums(models, np.array(times), parts, own_name))
        if cluster.by_leader(collect):
            raise InputError(f"Some scores did not reach {folder}. All processes must see that folder. Run it again.")
        return self._scorecard(total, tuple(models)) if cluster.is_leader() else None

    def _given(self, models: Mapping[str, Forecast]) -> dict[str, Forecast | ExternalForecast]:
        return {**models, **self.own_baselines, **self.external}

    def _fingerprint(self, models: Mapping[str, Forecast]) -> str:
        forecasts = [(name, one.fingerprint) for name, one in self._given(models).items()]
        data = [
            (region.stamps.tolist(), fingerprint_sources(region)) for region in (self.region, self.training) if region
        ]
        return fingerprint(forecasts, data, self.predictors, self.members, self.settings, VERSION)

    def _sums(self, models: Mapping[str, Forecast], times: np.ndarray, parts: Parts, name: str) -> Sums:
        """Of some times. They are saved as a part only if another run or process may need them."""
        region, criteria = self.region[times], self.criteria
        if self.training:
            baselines = fit_baselines(self.training, self.predictors, comma_separated(self.settings.baselines))
        else:  # The scored times then define heavy rain.
            baselines = Baselines({}, None, fit_climatology(self.region).quantile(HEAVY_LEVEL))
        heavy = np.float32(max(baselines.heavy_rain, TRACE / criteria.hours) * np.float32(1 / criteria.to_rate))
        cases, count = self._cases(times, models, baselines), len(region.case_labels)
        sums, total, clock = Sums.nothing(len(self.region)), len(times) * count, time.monotonic()
        logs: list[Path] = []

        def save() -> None:
            logs.append(parts.save([(name, [sums.to_bytes()])]))
            if len(logs) > 1:  # The new sums include the earlier ones.
                logs.pop(0).unlink()

        with cluster.deferring_stops():
            for number, (obs, ensembles) in enumerate(progress(cases, f"Scoring {region.name}", total=total)):
                row, case = times[number // count], number % count
                self._add_case(sums, row, case, obs, ensembles, models, heavy)
                if case == count - 1 and (cluster.stop_is_requested() or time.monotonic() > clock + SAVE_SECONDS):
                    save()
                    clock = time.monotonic()
                    if cluster.stop_is_requested():
                        break
            if logs or cluster.process_count() > 1:
                save()
        return sums

    def _cases(
        self, times: np.ndarray, models: Mapping[str, Forecast], baselines: Baselines
    ) -> Iterator[tuple[np.ndarray, Ensembles]]:
        """Observations and forecasts, in the target's units. A gap in any forecast is left out for all."""
        region, given = self.region[times], {**models, **self.own_baselines}
        streams = {name: iter(one.ensembles(region, self.members)) for name, one in self._given(models).items()}
        scale = np.float32(1 / self.criteria.to_rate)

        def ensembles(external: dict[str, np.ndarray], case: Case) -> Ensembles:
            yield from ((name, next(streams[name])) for name in given)
            for name in (*self.external, *baselines.forecasters):
                rain = external.pop(name) if name in external else baselines.forecasters[name](case)
                yield name, rain if scale == 1 else rain * scale

        cases = baselines.cases((self.inputs or self.region)[times], self.members)
        for obs, case in zip(shared_observations(region, given.values()), cases, strict=True):
            external = {name: next(streams[name]) for name in self.external}
            gaps = np.any([np.isnan(rain).any(axis=0) for rain in external.values()], axis=0)
            yield np.where(gaps, np.nan, obs * scale), ensembles(external, case)

    def _add_case(
        self, sums: Sums, row: int, case: int, obs: np.ndarray, ensembles: Ensembles, models: Container[str], heavy: Any
    ) -> None:
        """Scores it, and keeps it as the example if it is the wettest so far."""
        sums.add("cases", 1, row)
        sums.add("observed", [np.nan_to_num(obs), ~np.isnan(obs)])
        example = {"rain": np.nansum(obs), "case": row * len(self.region.case_labels) + case, "obs": obs}
        is_wettest, sizes = example["rain"] > sums.arrays[f"{EXAMPLE}rain"], {}
        for name, rain in ensembles:
            sums.add_scores(name, row, score_case(rain, obs, heavy, criteria=self.criteria))
            sizes[name] = len(rain)
            if is_wettest and name in models:
                example[f"of/{name}"] = np.concatenate([rain.mean(axis=0)[None], rain[:EXAMPLE_MEMBERS]])
        if is_wettest:
            example |= {"heavy": heavy, "names": list(sizes), "members": list(sizes.values())}
            sums.arrays |= {EXAMPLE + name: np.asarray(values) for name, values in example.items()}

    def _scorecard(self, sums: Sums, models: tuple[str, ...]) -> Scorecard:
        example = {name.removeprefix(EXAMPLE): a for name, a in sums.arrays.items() if name.startswith(EXAMPLE)}
        members = dict(zip(example["names"].tolist(), example["members"].tolist(), strict=True))
        scores = {name: sums.scores(name, size, self.criteria) for name, size in members.items()}
        if not sums.arrays["observed"][1].any():
            log.warning("Warning: Nothing is observed at these times of %s, so it has no scores.", self.region.name)
        when, case = divmod(int(example["case"]), len(self.region.case_labels))
        return Scorecard(
            self.region,
            self.criteria,
            models,
            members,
            compared={name: parts[0] for name, parts in scores.items()},
            checks={name: parts[1] for name, parts in scores.items()},
            details={name: details for name, (_, _, details) in scores.items() if details},
            mean_rain=ratio(*sums.arrays["observed"]),
            heavy_rain=float(example["heavy"]),
            wettest=WettestCase(when, case, example["obs"], {name: example[f"of/{name}"] for name in models}),
        )


def plan_scoring(
    region: Region,
    training: Region | None,
    predictors: Fields,
    members: int,
    settings: EvaluateSettings,
    models: Sequence[str],
) -> RegionScoring:
    """Outside forecasts are opened and checked now. They may leave fewer times, or fewer members."""
    if settings.variogram_block >= max(region.grid.shape):
        log.warning(
            "Warning: %s is one block, so its variogram scores are all 0. Lower config.evaluate.variogram_block.",
            region.name,
        )
    external = open_external(region, settings, models)
    times = region[shared_times(region, external)]
    return RegionScoring(times, training, predictors, external, common_size(members, external), settings)
