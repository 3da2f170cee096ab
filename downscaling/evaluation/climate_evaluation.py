"""The climates that an experiment compares: those of its test split, and those of the runs that a GCM drove."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from downscaling.cf.axes import mapping_name
from downscaling.data.region import Region
from downscaling.data.schema import FINE, Target
from downscaling.data.splits import climate_periods
from downscaling.evaluation import tables
from downscaling.evaluation.baselines.observed import bilinear, coarse_rain, has_coarse_rain
from downscaling.evaluation.climate import TRUTH, Change, Climate, ClimateComparison, changes, summarise
from downscaling.evaluation.scorecard import EXAMPLE_MEMBERS
from downscaling.evaluation.scoring import Forecast, shared_observations
from downscaling.runtime import files


@dataclasses.dataclass(frozen=True)
class ClimateEvaluation:
    """The climate results of one training region."""

    region: Region  # The times of its test split.
    comparisons: list[ClimateComparison]
    changes: list[Change]
    examples: dict[str, tuple[str, dict[str, np.ndarray]]]  # For each GCM, a wet time and its fields in mm.


class GcmForecasts(NamedTuple):
    """The times of a GCM, and the forecasts that it drove."""

    times: Region
    forecasts: Mapping[str, Forecast]


def evaluate_climate(
    region: Region,
    forecasts: Mapping[str, Forecast],
    test_split: Region,
    driven: Sequence[GcmForecasts],
    period_ranges: str,
) -> ClimateEvaluation:
    """Compares the climates of the forecasts with the observed one. All rain is in the units of the region's target.

    Args:
        region: The times of `test_split` that were forecast.
        period_ranges: The setting `data.periods`.
    """
    blank = functools.reduce(
        np.logical_or, (one.blank for one in forecasts.values() if one.blank is not None), np.False_
    )
    reader = _Reader(region.target, period_ranges, blank)
    tested = reader.climates(region, forecasts)
    found = ClimateEvaluation(region, [ClimateComparison(region.name, tested, True)], changes(region.name, tested), {})
    reader = dataclasses.replace(reader, never_observed=np.isnan(tested[TRUTH].annual_maximum))
    for gcm, runs in driven:
        label, whole, name = f"{region.name}/{gcm.name}", reader.climates(gcm, runs), next(iter(runs))
        found.changes.extend(changes(label, whole))
        found.examples[label] = reader.example(gcm, runs[name], whole[name])
        if (is_tested := np.isin(gcm.months, test_split.months)).any():
            shared = whole if is_tested.all() else reader.climates(gcm[is_tested], runs)
            truth = reader.climates(test_split[np.isin(test_split.months, gcm.months)], {})[TRUTH]
            others = {name: climate for name, climate in shared.items() if name != TRUTH}
            found.comparisons.append(ClimateComparison(label, {TRUTH: truth} | others, False))
    return found


def write_climate(evaluations: Sequence[ClimateEvaluation], folder: Path) -> None:
    """Writes the scores as `scores.csv`, and each set of maps as NetCDF."""
    scores: dict[str, tables.Scores] = {}
    for evaluation in evaluations:
        for comparison in evaluation.comparisons:
            scores[comparison.name] = comparison.scores
            _write_maps(folder, f"bias-{comparison.name}", comparison.bias("mean"), evaluation.region)
        for change in evaluation.changes:
            name = f"{change.name}/{'_to_'.join(change.periods)}"
            scores[name] = change.scores
            _write_maps(folder, f"change-{name}", change.maps(), evaluation.region)
    files.write_text(folder / "scores.csv", tables.to_csv(tables.scores_frame(scores)))


@dataclasses.dataclass(frozen=True)
class _Reader:
    """A reader of climates, which keeps only the cells that all of them have."""

    target: Target
    period_ranges: str
    blank: Any  # A model has no rain in these cells.
    never_observed: np.ndarray | bool = False  # These cells are left out where the inputs have no target.

    def climates(self, times: Region, forecasts: Mapping[str, Forecast]) -> dict[str, Climate]:
        """Returns the climates of the inputs' own target, of the forecasts and of the interpolated coarse rain."""
        spans, hours = climate_periods(times, self.period_ranges), self.target.nominal_hours
        has_target = all(file.has_target for file in times.files)
        observed = functools.partial(shared_observations, times, forecasts.values())

        def climate(cases: Iterable[np.ndarray], to_depth: float) -> Climate:
            gaps = map(np.isnan, observed()) if has_target else itertools.repeat(self.never_observed)
            masked = (np.where(gap | self.blank, np.nan, rain) for rain, gap in zip(cases, gaps, strict=False))
            return summarise(masked, times, to_depth, spans)

        found = {}
        if has_target:  # It has its own gaps, so it is read once.
            cases = (np.where(self.blank, np.nan, obs)[None] for obs in observed())
            found[TRUTH] = summarise(cases, times, hours, spans)
        for name, forecast in forecasts.items():
            found[name] = climate(forecast.ensembles(times, None), hours * self.target.scale)
        if has_coarse_rain(times):
            coarse = (rain for chunk in times.chunks() for time in coarse_rain(chunk) for rain in time)
            found["bilinear"] = climate((bilinear(rain, times.grid.factor)[None] for rain in coarse), hours)
        return found

    def example(self, inputs: Region, forecast: Forecast, climate: Climate) -> tuple[str, dict[str, np.ndarray]]:
        """Returns a time that is wetter than 95% of the times, and some of its members in mm."""
        time, hours = int(np.argsort(climate.by_time[:, 1])[len(inputs) * 95 // 100]), self.target.nominal_hours
        members = next(iter(forecast.ensembles(inputs[time : time + 1], EXAMPLE_MEMBERS))) * hours * self.target.scale
        fields = {f"Member {number}": rain for number, rain in enumerate(members)}
        if has_coarse_rain(inputs):
            blocks = coarse_rain(inputs[time : time + 1])[0, 0] * hours
            fields = {"The GCM's own rain": np.kron(blocks, np.ones((inputs.grid.factor,) * 2))} | fields
        return inputs.stamps[time], {title: np.where(self.never_observed, np.nan, f) for title, f in fields.items()}


def _write_maps(folder: Path, name: str, maps: Mapping[str, np.ndarray], region: Region) -> None:
    kind, grid = name.partition("-")[0], region.grid
    reference = "observations" if kind == "bias" else "first climate period"
    meaning = f"mean rain divided by that of the {reference}, minus 1"
    values = grid.restore(np.array(list(maps.values()), np.float32))
    dataset = grid.fine_coordinates().assign_coords(source=list(maps))
    mapping = {"grid_mapping": key} if (key := mapping_name(dataset)) else {}
    dataset[kind] = ("source", *FINE), values, {"long_name": meaning, "units": "1"} | mapping
    with files.atomically(folder / f"{name.replace('/', '-')}.nc") as partial:
        dataset.to_netcdf(partial, engine="netcdf4")
