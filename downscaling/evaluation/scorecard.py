"""Scores a model and the baselines on the same times and cells."""

import csv
import dataclasses
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

import verification
from downscaling.data import units
from downscaling.data.region import Region
from downscaling.evaluation.baselines import Baselines
from downscaling.evaluation.statistics import Estimate, Sums, case_sums, resample
from downscaling.forecasting.members import Block
from downscaling.progress import progress
from downscaling.settings import Settings

EXAMPLE_MEMBERS = 3


@dataclasses.dataclass(frozen=True)
class Showcase:
    """The case with the most observed rain, as fields by their titles."""

    stamp: str
    fields: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Scorecard:
    """One region's results, in the units of its target. Dictionaries are by forecast, the model first."""

    region: Region
    scores: dict[str, dict[str, Estimate]]
    differences: dict[str, dict[str, Estimate]]  # The model's score less each baseline's, on the same resamples.
    spectra: dict[str, np.ndarray]  # With "observed".
    showcase: Showcase


def score_region(
    name: str, ensembles: Iterable[np.ndarray], baselines: Baselines, region: Region, settings: Settings
) -> Scorecard:
    """`ensembles` has `[M, H, W]` for each case of `region`, in the units of its target. One is held at a time."""
    scale = np.float32(1 / units.rain_scale(region.rain_units, region.first.period_hours))
    cases = len(region.first.case_labels)
    streams = zip(
        _observations(region),
        ensembles,
        baselines.forecasts(region, settings.sample.members, settings.seed),
        strict=True,
    )
    rows: dict[str, list[Sums]] = {}
    most_rain = -1.0
    for case, (obs, ensemble, others) in enumerate(progress(streams, "Scoring", total=len(region) * cases)):
        obs, forecasts = obs * scale, {name: ensemble} | {other: rain * scale for other, rain in others.items()}
        sums = {key: case_sums(rain, obs, block=settings.evaluate.variogram_block) for key, rain in forecasts.items()}
        for key, row in sums.items():
            rows.setdefault(key, []).append(Sums(*(np.array(part, float) for part in row)))
        if (total := float(np.nansum(obs))) > most_rain:
            most_rain, showcase = (
                total,
                _showcase(region.stamps[case // cases], obs, ensemble, forecasts.get("bilinear")),
            )

    by_time = {key: Sums(*(_by_time(part, cases) for part in zip(*found, strict=True))) for key, found in rows.items()}
    values = {key: sums.total().scores() for key, sums in by_time.items()}
    draws = {key: resample(sums).scores() for key, sums in by_time.items()}
    scores = {key: {m: Estimate.of(values[key][m], draws[key][m]) for m in values[key]} for key in rows}
    with np.errstate(invalid="ignore"):  # Two infinite scores have no difference.
        differences = {
            key: {m: Estimate.of(values[name][m] - values[key][m], draws[name][m] - draws[key][m]) for m in values[key]}
            for key in others
        }
    spectra = {"observed": by_time[name].observed_spectrum} | {key: sums.spectrum for key, sums in by_time.items()}
    return Scorecard(region, scores, differences, {k: s.mean(axis=0) / cases for k, s in spectra.items()}, showcase)


def mean_crps(forecasts: Iterable[tuple[Region, Iterable[Block]]]) -> float:
    """In mm/h, over the observed cells of all the regions."""
    total = np.zeros(2)
    for region, blocks in forecasts:
        for obs, ensemble in zip(_observations(region), _ensembles(blocks), strict=True):
            scores = np.asarray(verification.crps(ensemble, obs))
            total += np.nansum(scores, dtype=float), np.count_nonzero(~np.isnan(scores))
    return float(total[0] / total[1])


def to_csv(scorecards: Sequence[Scorecard]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["model", "region", "metric", "value", "low", "high"])
    for card in scorecards:
        for model, scores in card.scores.items():
            writer.writerows([model, card.region.name, m, *(f"{n:.6g}" for n in score)] for m, score in scores.items())
    return text.getvalue()


def to_text(card: Scorecard) -> str:
    """A table for a terminal."""
    metrics = next(iter(card.scores.values()))
    rows = [[f"{card.region.name} ({card.region.rain_units})", *metrics]]
    rows += [[model, *(f"{score.value:.4g}" for score in scores.values())] for model, scores in card.scores.items()]
    width = max(len(row[0]) for row in rows)
    return "\n".join(row[0].ljust(width) + "".join(cell.rjust(12) for cell in row[1:]) for row in rows)


def _observations(region: Region) -> Iterator[np.ndarray]:
    return (obs for chunk in region.chunks() for obs in chunk.target() for _ in region.first.case_labels)


def _ensembles(blocks: Iterable[Block]) -> Iterator[np.ndarray]:
    for _, same_cases in itertools.groupby(blocks, key=lambda block: block.first_case):
        yield from np.concatenate([block.values for block in same_cases], axis=1)


def _by_time(by_case: Sequence[np.ndarray], cases: int) -> np.ndarray:
    """The cases of one time share its observation, so they are resampled together."""
    return np.reshape(by_case, (-1, cases, *by_case[0].shape)).sum(axis=1)


def _showcase(stamp: str, obs: np.ndarray, ensemble: np.ndarray, bilinear: np.ndarray | None) -> Showcase:
    fields = {"Observed": obs} | ({} if bilinear is None else {"Coarse rain, interpolated": bilinear[0]})
    fields["Ensemble mean"] = ensemble.mean(axis=0)
    return Showcase(stamp, fields | {f"Member {n}": rain.copy() for n, rain in enumerate(ensemble[:EXAMPLE_MEMBERS])})
