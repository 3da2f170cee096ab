"""Which climates an experiment compares: those of its test period, and those of the runs that a GCM drove."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from downscaling.cf.axes import mapping_name
from downscaling.data import splits
from downscaling.data.grid import NestedGrid
from downscaling.data.region import Region
from downscaling.data.schema import FINE
from downscaling.evaluation import tables
from downscaling.evaluation.baselines.climatology import bilinear, coarse_rain, has_coarse_rain
from downscaling.evaluation.climate import TRUTH, Change, Climate, ClimateComparison, changes, summarise
from downscaling.evaluation.scorecard import EXAMPLE_MEMBERS
from downscaling.forecasting.output import read_blank, read_ensembles
from downscaling.runtime import files

Forecasts = Mapping[str, Sequence[Path]]  # By name, the files that hold the times of a region, in order.


@dataclasses.dataclass(frozen=True)
class ClimateEvaluation:
    """Of one training region."""

    region: Region  # Its test period.
    comparisons: list[ClimateComparison]
    changes: list[Change]
    examples: dict[str, tuple[str, dict[str, np.ndarray]]]  # For each GCM, a wet time and its fields in mm.


class Driven(NamedTuple):
    times: Region  # Of a GCM.
    grid: NestedGrid  # That its forecasts are written on, which is the model's own if the GCM has no fine one.
    forecasts: Forecasts


def evaluate_climate(
    region: Region, forecasts: Forecasts, test_period: Region, driven: Sequence[Driven], period_ranges: str
) -> ClimateEvaluation:
    """`region` has the times of `test_period` that were forecast. All rain is in the units of its target."""
    hours = region.first.nominal_hours
    to_depth = hours * region.first.rain_scale
    blank = np.any([read_blank(paths[0], region.grid) for paths in forecasts.values()], axis=0)
    reader = _Reader(hours, to_depth, period_ranges, region.grid, blank)
    tested = reader.climates(region, forecasts)
    study = ClimateEvaluation(region, [ClimateComparison(region.name, tested, True)], changes(region.name, tested), {})
    for gcm, grid, paths in driven:
        reader = dataclasses.replace(reader, grid=grid, never_observed=np.isnan(tested[TRUTH].annual_maximum))
        label, whole, name = f"{region.name}/{gcm.name}", reader.climates(gcm, paths), next(iter(paths))
        study.changes.extend(changes(label, whole))
        study.examples[label] = reader.example(gcm, paths[name], whole[name])
        if (is_tested := np.isin(gcm.months, test_period.months)).any():
            shared = whole if is_tested.all() else reader.climates(gcm, paths, is_tested)
            truth = reader.climates(test_period, {}, np.isin(test_period.months, gcm.months))[TRUTH]
            others = {name: climate for name, climate in shared.items() if name != TRUTH}
            study.comparisons.append(ClimateComparison(label, {TRUTH: truth} | others, False))
    return study


def write_climate(studies: Sequence[ClimateEvaluation], folder: Path) -> None:
    """The tables as `scores.csv`, and each set of maps as NetCDF."""
    scores: dict[str, tables.Scores] = {}
    for study in studies:
        for comparison in study.comparisons:
            scores[comparison.name] = comparison.scores
            _write_maps(folder, f"bias-{comparison.name}", comparison.bias("mean"), study.region)
        for change in study.changes:
            name = f"{change.name}/{'_to_'.join(change.periods)}"
            scores[name] = change.scores
            _write_maps(folder, f"change-{name}", change.maps(), study.region)
    files.write_text(folder / "scores.csv", tables.to_csv(scores))


@dataclasses.dataclass(frozen=True)
class _Reader:
    hours: float  # From mm/h to mm,
    to_depth: float  # and from the units of the forecasts.
    period_ranges: str
    grid: NestedGrid  # Of the forecasts.
    blank: np.ndarray  # Cells to leave out since a model has no rain there.
    never_observed: np.ndarray | bool = False  # Cells to leave out where the inputs have no target to tell.

    def climates(self, inputs: Region, forecasts: Forecasts, kept: np.ndarray | None = None) -> dict[str, Climate]:
        """Of the inputs' own target, the forecasts and the interpolated coarse rain, at the `kept` times."""
        kept = np.ones(len(inputs), bool) if kept is None else kept
        times, spans = inputs[kept], splits.climate_periods(inputs, self.period_ranges)
        has_target = all(file.has_target for file in inputs.files)

        def climate(cases: Iterable[np.ndarray], to_depth: float) -> Climate:
            gaps = map(np.isnan, times.observations()) if has_target else itertools.repeat(self.never_observed)
            masked = (np.where(gap | self.blank, np.nan, rain) for rain, gap in zip(cases, gaps, strict=False))
            return summarise(masked, times, to_depth, spans)

        found = {}
        if has_target:  # It has its own gaps, so it is read once.
            found[TRUTH] = summarise(
                (np.where(self.blank, np.nan, obs)[None] for obs in times.observations()), times, self.hours, spans
            )
        for name, paths in forecasts.items():
            cases = itertools.compress(_read(paths, self.grid), kept.repeat(len(inputs.first.case_labels)))
            found[name] = climate(cases, self.to_depth)
        if has_coarse_rain(inputs):
            found["bilinear"] = climate(_interpolated(times), self.hours)
        return found

    def example(self, inputs: Region, paths: Sequence[Path], climate: Climate) -> tuple[str, dict[str, np.ndarray]]:
        """Some members of a time that is wetter than 95% of them."""
        time = int(np.argsort(climate.by_time[:, 1])[len(inputs) * 95 // 100])
        members = next(itertools.islice(_read(paths, self.grid), time * len(inputs.first.case_labels), None))
        fields = {f"Member {number}": rain * self.to_depth for number, rain in enumerate(members[:EXAMPLE_MEMBERS])}
        if has_coarse_rain(inputs):
            blocks = coarse_rain(inputs[time : time + 1])[0, 0] * self.hours
            fields = {"The GCM's own rain": np.kron(blocks, np.ones((inputs.grid.factor,) * 2))} | fields
        return inputs.stamps[time], {title: np.where(self.never_observed, np.nan, f) for title, f in fields.items()}


def _read(paths: Sequence[Path], grid: NestedGrid) -> Iterator[np.ndarray]:
    return itertools.chain.from_iterable(read_ensembles(path, grid) for path in paths)


def _interpolated(region: Region) -> Iterator[np.ndarray]:
    cases = (rain for chunk in region.chunks() for time in coarse_rain(chunk) for rain in time)
    return (bilinear(rain, region.grid.factor)[None] for rain in cases)


def _write_maps(folder: Path, name: str, maps: Mapping[str, np.ndarray], region: Region) -> None:
    kind, grid = name.partition("-")[0], region.grid
    meaning = "mean rain over that of the " + {"bias": "observations", "change": "first period"}[kind] + ", less 1"
    values = grid.restore(np.array(list(maps.values()), np.float32))
    dataset = grid.fine_coordinates().assign_coords(source=list(maps))
    mapping = {"grid_mapping": key} if (key := mapping_name(dataset)) else {}
    dataset[kind] = ("source", *FINE), values, {"long_name": meaning, "units": "1"} | mapping
    with files.atomically(folder / f"{name.replace('/', '-')}.nc") as partial:
        dataset.to_netcdf(partial, engine="netcdf4")
