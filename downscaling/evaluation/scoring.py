"""The scoring of forecasts and baselines on a region's times, one ensemble at a time.

The sums of different times add up, so that processes can share the times and a stopped run can resume.
"""

import contextlib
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
import xarray as xr

from downscaling.cf.declaration import declared_in
from downscaling.cf.periods import same_period
from downscaling.cf.times import as_stamps
from downscaling.data.grid import NestedGrid
from downscaling.data.region import Region, fingerprint_sources
from downscaling.data.schema import FINE, TARGET, Fields
from downscaling.errors import InputError
from downscaling.evaluation.baselines import HEAVY_LEVEL, Baselines, Case, fit_baselines
from downscaling.evaluation.baselines.observed import fit_climatology
from downscaling.evaluation.scorecard import EXAMPLE_MEMBERS, TRACE, Criteria, Scorecard, WettestCase, ratio, score_case
from downscaling.forecasting import output
from downscaling.forecasting.writing import FINGERPRINT
from downscaling.readers.archives import find_files
from downscaling.runtime import cluster, devices, files
from downscaling.runtime.progress import log, progress
from downscaling.runtime.resuming import Parts, fingerprint, fingerprint_files
from downscaling.settings import RESERVED_NAMES, EvaluateSettings, comma_separated

VERSION = 2  # Increase it when a score, its place in `score_case` or a baseline changes. Saved sums are then not used.
EXAMPLE = "example/"  # This starts the names of the arrays that describe the wettest case, and are not sums.
SAVE_SECONDS = 60

Ensembles = Iterator[tuple[str, np.ndarray]]  # The named ensembles of one case, each read or drawn only when needed.


class Forecast(NamedTuple):
    """A forecast in the units of the target.

    Attributes:
        ensembles: A function of some times and a limit on the members, which gives `[M, H, W]` for each case.
        fingerprint: A hash that differs from that of any other forecast.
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
        with contextlib.closing(output.read_ensembles(next(iter(paths)), grid, members=1)) as cases:
            return cls(ensembles, fingerprint(stored), blank=np.isnan(next(cases)[0]))


def shared_observations(times: Region, forecasts: Iterable[Forecast]) -> Iterator[np.ndarray]:
    """Yields the observation of each case in internal units, with NaN wherever one of the forecasts has a gap."""

    def gaps(forecast: Forecast) -> Iterator[Any]:
        if forecast.blank is None:
            return (np.isnan(values).any(axis=0) for values in forecast.ensembles(times, None))
        return itertools.repeat(forecast.blank)

    for obs, *each in zip(times.observations(), *map(gaps, forecasts), strict=False):
        yield np.where(functools.reduce(np.logical_or, each, np.False_), np.nan, obs)


class Sums:
    """The running sums of a region's scores, as NumPy arrays by name."""

    def __init__(self, times: int) -> None:
        self.arrays = {"cases": np.zeros(times), f"{EXAMPLE}rain": np.array(-1.0)}

    def add(self, name: str, values: Any, time: int | None = None) -> None:
        """Adds to a total, or to the row of one time. The cases of a time share its observation, and so its row."""
        values, rows = np.asarray(values), () if time is None else self.arrays["cases"].shape
        if name not in self.arrays:  # Maps have many cells and few terms in each, so float32 is enough for them.
            self.arrays[name] = np.zeros(rows + values.shape, float if values.size < 2**16 else np.float32)
        self.arrays[name][... if time is None else time] += values

    def add_scores(self, forecast: str, time: int, scores: Any) -> None:
        """Adds the result of `score_case`. Its first two parts are kept for each time, and its details in total."""
        by_time = len(jax.tree.leaves(scores[:2]))
        for number, leaf in enumerate(jax.tree.leaves(scores)):
            self.add(f"{forecast}/{number}", leaf, time if number < by_time else None)

    def scores(self, forecast: str, members: int, criteria: Criteria) -> Any:
        """Returns what `add_scores` has summed, in the structure that `score_case` gives."""
        shape = self.arrays[f"{EXAMPLE}obs"].shape
        arguments = (jax.ShapeDtypeStruct(sides, np.float32) for sides in ((members, *shape), shape, ()))
        tree: Any = jax.tree.structure(jax.eval_shape(functools.partial(score_case, criteria=criteria), *arguments))
        return jax.tree.unflatten(tree, [self.arrays[f"{forecast}/{number}"] for number in range(tree.num_leaves)])

    def merge(self, other: Mapping[str, np.ndarray]) -> None:
        """Adds the `arrays` of other times, and keeps the wetter of the two examples."""
        mine, theirs = ((a[f"{EXAMPLE}rain"], -a.get(f"{EXAMPLE}case", np.inf)) for a in (self.arrays, other))
        for name, values in other.items():
            if not name.startswith(EXAMPLE):
                self.add(name, values)
            elif theirs > mine:
                self.arrays[name] = values


@dataclasses.dataclass(frozen=True)
class RegionScoring:
    """How the forecasts of one region are scored, beside its baselines.

    Attributes:
        region: The times that are scored.
        training: The times that the baselines are fitted on. With None, no baseline is fitted.
        predictors: The fields that the baselines may use.
        external: Other people's forecasts, such as the IFS ensemble, which count as baselines.
        members: The number of members at which the ensembles are compared.
        inputs: The scored times with their predictors, if `region` has only the observations.
        own_baselines: Further forecasts that count as baselines.
    """

    region: Region
    training: Region | None
    predictors: Fields
    external: dict[str, Forecast]
    members: int
    settings: EvaluateSettings
    inputs: Region | None = None
    own_baselines: Mapping[str, Forecast] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def criteria(self) -> Criteria:
        return Criteria.of(self.region, self.settings)

    def score(self, models: Mapping[str, Forecast], folder: Path) -> Scorecard | None:
        """Returns the scorecard on the leader, and None on other processes. `folder` keeps the sums of a long run."""
        parts, total = Parts(folder, cluster.gather(self._fingerprint(models))[0]), Sums(len(self.region))
        merged = {own_name := uuid.uuid4().hex}

        def collect() -> list[int]:
            for name, part in parts.finished().items():
                if name not in merged:
                    saved = dict(np.load(io.BytesIO(b"".join(part.pieces())), allow_pickle=False))
                    if not np.logical_and(saved["cases"], total.arrays["cases"]).any():
                        total.merge(saved)
                merged.add(name)
            return np.flatnonzero(total.arrays["cases"] == 0).tolist()

        if len(missing := cluster.by_leader(collect)) < len(self.region):
            log.info("Resuming after the %d times that were scored before.", len(self.region) - len(missing))
        if times := cluster.my_share(missing):
            with devices.explaining_failures("Lower --config.sample.members."):
                total.merge(self._sums(models, np.array(times), parts, own_name).arrays)
        if cluster.by_leader(collect):
            raise InputError(f"Some scores did not reach {folder}. All processes must see that folder. Run it again.")
        return self._scorecard(total, tuple(models)) if cluster.is_leader() else None

    def _given(self, models: Mapping[str, Forecast]) -> dict[str, Forecast]:
        return {**models, **self.own_baselines, **self.external}

    def _fingerprint(self, models: Mapping[str, Forecast]) -> str:
        forecasts = [(name, one.fingerprint) for name, one in self._given(models).items()]
        data = [
            (region.stamps.tolist(), fingerprint_sources(region)) for region in (self.region, self.training) if region
        ]
        return fingerprint(forecasts, data, self.predictors, self.members, self.settings, VERSION)

    def _sums(self, models: Mapping[str, Forecast], times: np.ndarray, parts: Parts, name: str) -> Sums:
        """Scores some times. The sums are saved as a part only if another run or process may need them."""
        region, criteria = self.region[times], self.criteria
        if self.training:
            baselines = fit_baselines(self.training, self.predictors, comma_separated(self.settings.baselines))
        else:  # The scored times then define heavy rain.
            baselines = Baselines({}, None, fit_climatology(self.region).quantile(HEAVY_LEVEL))
        heavy = np.float32(max(baselines.heavy_rain, TRACE / criteria.hours) * np.float32(1 / criteria.to_rate))
        cases, count = self._cases(times, models, baselines), len(region.case_labels)
        sums, total, clock = Sums(len(self.region)), len(times) * count, time.monotonic()
        saved: list[Path] = []

        def save() -> None:
            np.savez(file := io.BytesIO(), allow_pickle=False, **sums.arrays)
            saved.append(parts.save([(name, [file.getvalue()])]))
            if len(saved) > 1:  # The new sums include the earlier ones.
                saved.pop(0).unlink()

        with cluster.deferring_stops():
            for number, (obs, ensembles) in enumerate(progress(cases, f"Scoring {region.name}", total=total)):
                row, case = times[number // count], number % count
                self._add_case(sums, row, case, obs, ensembles, models, heavy)
                if case == count - 1 and (cluster.stop_is_requested() or time.monotonic() > clock + SAVE_SECONDS):
                    save()
                    clock = time.monotonic()
                    if cluster.stop_is_requested():
                        break
            if saved or cluster.process_count() > 1:
                save()
        return sums

    def _cases(
        self, times: np.ndarray, models: Mapping[str, Forecast], baselines: Baselines
    ) -> Iterator[tuple[np.ndarray, Ensembles]]:
        """Yields each observation with its forecasts, in the target's units. A gap in one is left out for all."""
        region, given = self.region[times], {**models, **self.own_baselines}
        streams = {name: iter(one.ensembles(region, self.members)) for name, one in self._given(models).items()}
        scale = np.float32(1 / self.criteria.to_rate)

        def ensembles(external: dict[str, np.ndarray], case: Case) -> Ensembles:
            yield from ((name, next(streams[name])) for name in given)
            yield from ((name, external.pop(name)) for name in self.external)
            for name, forecaster in baselines.forecasters.items():
                yield name, forecaster(case) if scale == 1 else forecaster(case) * scale

        cases = baselines.cases((self.inputs or self.region)[times], self.members)
        for obs, case in zip(shared_observations(region, given.values()), cases, strict=True):
            external = {name: next(streams[name]) for name in self.external}  # They are slow to read twice.
            gaps = np.any([np.isnan(rain).any(axis=0) for rain in external.values()], axis=0)
            yield np.where(gaps, np.nan, obs * scale), ensembles(external, case)

    def _add_case(
        self, sums: Sums, row: int, case: int, obs: np.ndarray, ensembles: Ensembles, models: Container[str], heavy: Any
    ) -> None:
        """Scores one case, and keeps it as the example if it is the wettest so far."""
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
    """Opens and checks the external forecasts, which may leave fewer times to score, or fewer members."""
    if settings.variogram_block >= max(region.grid.shape):
        log.warning(
            "Warning: %s is one block, so its variogram scores are all 0. Lower config.evaluate.variogram_block.",
            region.name,
        )
    external: dict[str, Forecast] = {}
    is_shared = np.ones(len(region), bool)
    for label, _, text in (item.partition("=") for item in comma_separated(settings.forecasts)):
        if (name := files.safe_name(label)) in (*RESERVED_NAMES, *models, *external):
            raise InputError(f"config.evaluate.forecasts uses the name {name!r}, which is taken. Choose another.")
        external[name], has, size = _open_external(text.strip().replace("{region}", region.name), region, settings)
        is_shared &= has
        members = min(members, size) if size > 1 else members  # The plain CRPS would favour the larger ensemble.
    if not is_shared.any():
        raise InputError(f"The forecasts {list(external)} have no time of {region.source} in common. Compare fewer.")
    return RegionScoring(region[is_shared], training, predictors, external, members, settings)


def _open_external(text: str, region: Region, settings: EvaluateSettings) -> tuple[Forecast, np.ndarray, int]:
    """Returns the forecast in `PATH` or `PATH#MEMBER`, which of the region's times it has, and its ensemble size."""
    from downscaling.readers.arrays import regrid  # The readers are slow to import.

    (path, _, member), leads = text.partition("#"), {lead for lead, _ in region.case_labels}
    by_lead = {lead: _open_lead(path, member, lead if len(leads) > 1 else None, region, settings) for lead in leads}
    like, scale = region.files[0].dataset[TARGET], np.float32(1 / region.target.scale)

    def ensembles(times: Region, members: int | None) -> Iterator[np.ndarray]:
        for end, (lead, _) in itertools.product(times.ends, times.case_labels):
            rain = regrid(by_lead[lead].sel(time=end).isel(input_member=slice(members)), like)
            yield np.maximum(region.grid.orient(rain).transpose(..., *FINE).values, 0) * scale

    has = np.all([np.isin(region.ends, rain["time"]) for rain in by_lead.values()], axis=0)
    if not has.any():
        raise InputError(
            f"{path} has none of the times of {region.source} from {region.ends[0]} to {region.ends[-1]}. Add "
            "them, and check config.evaluate.leads and that both are stamped at the end of each period."
        )
    if np.isnan(next(ensembles(region[has], 1))).all():
        raise InputError(f"{path} has no value on the grid of {region.source} ({region.grid.describe()}). Drop it.")
    if not has.all():
        log.info("%s lacks %d of %d times, which are left out for all.", path, sum(~has), len(has))
    size = min(rain.sizes["input_member"] for rain in by_lead.values())
    return Forecast(ensembles, fingerprint_files(*find_files(path)), blank=None), has, size


def _open_lead(path: str, member: str, lead: int | None, region: Region, settings: EvaluateSettings) -> xr.DataArray:
    """Returns `(time, input_member, ...)` in mm/h, with times as text. `evaluate.leads` replaces `lead` (seconds)."""
    from downscaling.readers.arrays import open_declared

    if not {"lat", "lon"} <= set(region.grid.coords.coords):
        raise InputError(f"{region.source} has no lat and lon to interpolate {path} to. Add them.")
    window = None if lead is None else (lead / 3600, lead / 3600)
    if settings.leads:
        window = float(settings.leads.partition("/")[0]), float(settings.leads.partition("/")[2])
    declared = declared_in(settings, "--config.evaluate.")
    try:
        rain = open_declared(path, TARGET, declared, window)
    except InputError as error:
        raise InputError(f"In config.evaluate.forecasts: {error}") from error
    period = region.target.implied_period
    periods = np.broadcast_to(rain.coords.get("period_hours", rain.attrs["period_hours"]), rain.sizes["time"])
    if not any(is_alike := [same_period(hours, period) for hours in periods]):
        raise InputError(
            f"The rain of {path} has a period of {periods[0]:g} hours, and that of {region.source} {period:g}. "
            "Sum it to that period, or correct its time bounds or its attribute period_hours."
        )
    rain = rain.assign_coords(time=as_stamps(rain.indexes["time"])).isel(time=np.flatnonzero(is_alike))
    if "input_member" not in rain.dims:
        rain = rain.expand_dims(input_member=["one, with no label"], axis=1)
    labels = rain["input_member"].values.astype(str).tolist()
    if member and member not in labels:
        raise InputError(f"{path} has no member {member!r}; it has {', '.join(labels)}. Name one of those after #.")
    return rain.isel(input_member=[labels.index(member)]) if member else rain
