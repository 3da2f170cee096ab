"""Tries forecasts on a region's times beside its baselines, one ensemble at a time."""

import dataclasses
import functools
import time
import uuid
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from downscaling import cluster, devices, files, stopping
from downscaling.data.fingerprint import file_status
from downscaling.data.paired import Fields
from downscaling.data.region import Region
from downscaling.errors import InputError
from downscaling.evaluation.baselines import Baselines, Case, fit_baselines
from downscaling.evaluation.case_scores import TRACE, Criteria, score_case
from downscaling.evaluation.climate import ratio
from downscaling.evaluation.outside import Outside, common_size, open_outside, shared_times
from downscaling.evaluation.scorecard import EXAMPLE_MEMBERS, Scorecard, Showcase
from downscaling.evaluation.sums import EXAMPLE, VERSION, Sums, saved_sums
from downscaling.forecasting import output
from downscaling.progress import log, progress
from downscaling.settings import EvaluateSettings, comma_separated

SAVE_SECONDS = 60
UNFINISHED = ".scoring"  # The usual name of the folder for its sums.

Ensembles = Iterator[tuple[str, np.ndarray]]  # Of one case, by forecast. Each is read or drawn when it is asked for.


class Forecast(NamedTuple):
    """A model's, in the units of the target."""

    ensembles: Callable[[Region, int], Iterable[np.ndarray]]  # `[M, H, W]` for each case of some times.
    request: str  # Tells it from any other.
    blank: np.ndarray | bool = False  # [H, W]: the cells in which it has no rain.

    @classmethod
    def in_file(cls, path: Path, times: Region, scale: float = 1.0) -> "Forecast":
        def ensembles(wanted: Region, members: int) -> Iterable[np.ndarray]:
            stream = output.read_ensembles(path, times.grid, np.isin(times.stamps, wanted.stamps), members)
            return stream if scale == 1 else (rain * np.float32(scale) for rain in stream)

        return cls(ensembles, output.read_attribute(path, "request"), output.read_blank(path, times.grid))


@dataclasses.dataclass(frozen=True)
class Trial:
    region: Region  # The times that are scored.
    training: Region  # What the baselines are fitted on,
    predictors: Fields  # and may use.
    outside: dict[str, Outside]
    members: int
    settings: EvaluateSettings

    @functools.cached_property
    def criteria(self) -> Criteria:
        return Criteria.of(self.region, self.settings)

    def score(self, models: Mapping[str, Forecast], folder: Path) -> Scorecard | None:
        """The processes share the times, and the leader gets the result. `folder` keeps the sums of a long run."""
        key, total = cluster.gather(self._request(models))[0], Sums.nothing(len(self.region))
        taken: set[Path] = set()

        def collect() -> list[int]:
            paths = sorted(set(folder.glob(f"{key}-*.npz")) - taken)
            for part in saved_sums(paths):
                if not (part.is_done & total.is_done).any():
                    total.merge(part)
            taken.update(paths)
            return np.flatnonzero(~total.is_done).tolist()

        if len(missing := cluster.by_leader(collect)) < len(self.region):
            log.info("Going on after the %d times that were scored before.", len(self.region) - len(missing))
        if times := cluster.my_share(missing):
            taken.add(path := folder / f"{key}-{uuid.uuid4().hex}.npz")
            with devices.explaining_failures("Lower --config.sample.members."):
                total.merge(self._sums(models, np.array(times), path))
        if cluster.by_leader(collect):
            raise InputError(f"Some scores did not reach {folder}. All processes must see that folder. Run it again.")
        return self._scorecard(total, tuple(models)) if cluster.is_leader() else None

    def _given(self, models: Mapping[str, Forecast]) -> dict[str, Forecast | Outside]:
        return {**models, **self.outside}

    def _request(self, models: Mapping[str, Forecast]) -> str:
        forecasts = [(name, one.request) for name, one in self._given(models).items()]
        data = [(region.stamps.tolist(), file_status(region)) for region in (self.region, self.training)]
        return files.digest(forecasts, data, self.predictors, self.members, self.settings, VERSION)

    def _sums(self, models: Mapping[str, Forecast], times: np.ndarray, path: Path) -> Sums:
        """Of some times. They are saved to `path` only if another run or process may need them."""
        region, criteria = self.region[times], self.criteria
        baselines = fit_baselines(self.training, self.predictors, comma_separated(self.settings.baselines))
        heavy = np.float32(max(baselines.heavy_rain, TRACE / criteria.hours) * np.float32(1 / criteria.to_rate))
        cases, count = self._cases(region, models, baselines), len(region.first.case_labels)
        sums, total, clock, is_long = Sums.nothing(len(self.region)), len(times) * count, time.monotonic(), False
        with stopping.deferred():
            for number, (obs, ensembles) in enumerate(progress(cases, f"Scoring {region.name}", total=total)):
                row, case = times[number // count], number % count
                self._add_case(sums, row, case, obs, ensembles, models, heavy)
                if case == count - 1 and (stopping.is_asked() or time.monotonic() > clock + SAVE_SECONDS):
                    sums.save(path)
                    clock, is_long = time.monotonic(), True
                    if stopping.is_asked():
                        break
            if is_long or cluster.process_count() > 1:
                sums.save(path)
        return sums

    def _cases(
        self, region: Region, models: Mapping[str, Forecast], baselines: Baselines
    ) -> Iterator[tuple[np.ndarray, Ensembles]]:
        """Observations and forecasts, in the target's units. A gap in any forecast is left out for all."""
        streams = {name: iter(one.ensembles(region, self.members)) for name, one in self._given(models).items()}
        scale = np.float32(1 / self.criteria.to_rate)

        blank = np.any([np.broadcast_to(model.blank, region.grid.shape) for model in models.values()], axis=0)

        def ensembles(outside: dict[str, np.ndarray], case: Case) -> Ensembles:
            yield from ((name, next(streams[name])) for name in models)
            for name in (*self.outside, *baselines.forecasters):
                rain = outside.pop(name) if name in outside else baselines.forecasters[name](case)
                yield name, rain if scale == 1 else rain * scale

        for obs, case in zip(region.observations(), baselines.cases(region, self.members), strict=True):
            outside = {name: next(streams[name]) for name in self.outside}
            gaps = np.any([np.isnan(rain).any(axis=0) for rain in outside.values()], axis=0)
            yield np.where(gaps | blank, np.nan, obs * scale), ensembles(outside, case)

    def _add_case(
        self, sums: Sums, row: int, case: int, obs: np.ndarray, ensembles: Ensembles, models: Container[str], heavy: Any
    ) -> None:
        """Scores it, and keeps it as the example if it is the wettest so far."""
        sums.add("cases", 1, row)
        sums.add("observed", [np.nan_to_num(obs), ~np.isnan(obs)])
        example = {"rain": np.nansum(obs), "case": row * len(self.region.first.case_labels) + case, "obs": obs}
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
        when, case = divmod(int(example["case"]), len(self.region.first.case_labels))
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
            showcase=Showcase(when, case, example["obs"], {name: example[f"of/{name}"] for name in models}),
        )


def plan_trial(
    region: Region,
    training: Region,
    predictors: Fields,
    members: int,
    settings: EvaluateSettings,
    models: Sequence[str],
) -> Trial:
    """Outside forecasts are opened and checked now. They may leave fewer times, or fewer members."""
    if settings.variogram_block >= max(region.grid.shape):
        log.warning(
            "Warning: %s is one block, so its variogram scores are all 0. Lower config.evaluate.variogram_block.",
            region.name,
        )
    outside = open_outside(region, settings, models)
    times = region[shared_times(region, outside)]
    return Trial(times, training, predictors, outside, common_size(members, outside), settings)
