"""The one evaluation behind `evaluate`, an experiment, an ablation and `compare`: scores, tables and the report."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from downscaling.data.region import Region
from downscaling.errors import InputError
from downscaling.evaluation import tables
from downscaling.evaluation.climate import ClimateEvaluation, GcmForecasts, evaluate_climate, write_climate
from downscaling.evaluation.scorecard import Scorecard
from downscaling.evaluation.scoring import Forecast, RegionScoring
from downscaling.forecasting.model import Model
from downscaling.runtime import cluster, files
from downscaling.runtime.progress import log

if TYPE_CHECKING:
    from downscaling.evaluation.report.maps import MapAxes

UNFINISHED = ".scoring"  # This folder keeps the sums of a long evaluation, so that it can resume.


class Task(NamedTuple):
    """What to evaluate in one region.

    Attributes:
        scoring: Its times, baselines and settings.
        forecasts: The models' forecasts, by name.
        featured: The models that the report's summary and figures show. By default, it shows all.
        climate: The last three arguments of `evaluate_climate`, if the climate is to be evaluated.
        groups: In a comparison, the groups of models that differ only in their static fields, and only in their seed.
    """

    scoring: RegionScoring
    forecasts: Mapping[str, Forecast]
    featured: Sequence[str] = ()
    climate: tuple[Region, Sequence[GcmForecasts], str] | None = None
    groups: tuple[Sequence[Sequence[str]], Sequence[Sequence[str]]] | None = None


@dataclasses.dataclass(frozen=True)
class RegionResults:
    """The scores of one region, and what the report derives from them when it is asked to."""

    task: Task
    card: Scorecard

    @property
    def featured(self) -> Sequence[str]:
        return self.task.featured or self.card.models

    @functools.cached_property
    def climate(self) -> ClimateEvaluation | None:
        return self.task.climate and evaluate_climate(self.card.region, self.task.forecasts, *self.task.climate)

    @functools.cached_property
    def axes(self) -> "MapAxes":
        from downscaling.evaluation.report.maps import MapAxes  # Matplotlib is slow to import.

        return MapAxes.of(self.card.region)


@dataclasses.dataclass(frozen=True, repr=False)
class Evaluation:
    """The results of `evaluate`. Printing it shows the main scores, and `downscaling.figures` draws it.

    Attributes:
        regions: The detailed results of each region, by name.
        models: The trained models among the forecasts, by name.
        notes: What the report says about how the forecasts were compared.
        warnings: What a reader of the scores must know.
    """

    regions: Mapping[str, RegionResults]
    models: Mapping[str, Model]
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def __repr__(self) -> str:
        return tables.cards_to_text(self._cards)

    @property
    def scores(self) -> pd.DataFrame:
        """Every score with its 95% interval, in the columns `model`, `region`, `metric`, `value`, `low` and `high`."""
        return tables.scores_frame({name: region.card.scores for name, region in self.regions.items()})

    @property
    def differences(self) -> pd.DataFrame:
        """Each model's scores minus those of every later forecast, `other`, with paired 95% intervals."""
        return tables.differences_frame(self._cards)

    def report(self, path: str | os.PathLike[str] = "report.html") -> Path:
        """Writes the report as one HTML file, and returns its path. It replaces only an earlier report."""
        from downscaling.evaluation.report import page  # Matplotlib is slow to import.

        if (path := Path(path).expanduser()).suffix.lower() not in (".html", ".htm"):
            raise InputError(f"The report is an HTML page. Name it {path.stem or 'report'}.html, and not {path}.")
        if path.exists() and not (path.is_file() and files.has_signature(path, page.GENERATOR)):
            raise InputError(f"{path} exists, and is not a report. Remove it, or choose another name.")
        files.write_text(path, page.render_report(self)[0])
        return path

    def write(self, folder: Path, with_report: bool = True) -> None:
        """Writes the files of a command into its own folder: the scores, and then the report, tables and figures."""
        texts = {"scores.csv": tables.to_csv(self.scores)}
        if not with_report:
            files.write_text(folder / "scores.csv", texts["scores.csv"])
            return
        files.replace_listed(folder, texts)
        from downscaling.evaluation.report import page

        if climates := [region.climate for region in self.regions.values() if region.climate]:
            write_climate(climates, folder / "climate")
        if self.cross_tables:
            texts |= {f"{table.name}.csv": table.to_csv() for table in self.cross_tables}
            texts["differences.csv"] = tables.to_csv(self.differences)
        figure_format = next(iter(self.regions.values())).task.scoring.settings.figures
        texts["report.html"], figures = page.render_report(self, figure_format)
        files.replace_listed(folder / "figures", figures)
        files.replace_listed(folder, texts)
        log.info("Wrote %s.", folder / "report.html")

    @functools.cached_property
    def published(self) -> tuple[tables.Published, str]:
        """Any published scores that a model's family shows beside ours in the tables, and a note on them."""
        sources = (model.family.published for model in self.models.values() if model.family.published)
        return next((source(self._cards, self.models) for source in sources), ({}, ""))

    @functools.cached_property
    def cross_tables(self) -> list[tables.Table]:
        """The tables of a comparison, which run across the regions."""
        compared = [(region.card, groups) for region in self.regions.values() if (groups := region.task.groups)]
        found = tables.cross_tables(self._cards, self.published[0]) if compared else []
        for index, make in enumerate((tables.orography_table, tables.repeats_table)):
            if groups_of_kind := [(card, names) for card, groups in compared for names in groups[index]]:
                found.append(make(groups_of_kind, self.published[0]))
        return found

    @property
    def _cards(self) -> list[Scorecard]:
        return [region.card for region in self.regions.values()]


@contextlib.contextmanager
def run_tasks(
    tasks: Sequence[Task],
    folder: Path,
    models: Mapping[str, Model],
    notes: Sequence[str] = (),
    warnings: Sequence[str] = (),
) -> Iterator[Evaluation | None]:
    """Scores the regions, and gives the evaluation to the leader of the job. Any other process gets None and waits.

    The sums of a long run are kept in `folder` until the block ends, so that the same command can resume.
    """
    cards = [task.scoring.score(task.forecasts, folder / UNFINISHED) for task in tasks]
    regions = {card.region.name: RegionResults(task, card) for task, card in zip(tasks, cards, strict=True) if card}
    yield Evaluation(regions, models, notes, warnings) if cluster.is_leader() else None
    cluster.by_leader(lambda: files.remove(folder / UNFINISHED))
