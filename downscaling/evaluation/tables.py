"""Tables of scores, as CSV and as text. Those that compare forecasts give each difference a paired interval."""

import csv
import dataclasses
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from downscaling.evaluation.scorecard import LOG_SCORES, SCORES, Scorecard
from verification import Interval, bootstrap

Scores = Mapping[str, Mapping[str, Interval]]  # The keys are the forecast and then the metric.
OWN_INPUTS = "_own_inputs"  # This ends the name of a model that is driven by other inputs than the rest.
ABBREVIATIONS = """crps: continuous ranked probability score. rmseem: root mean square error of the ensemble mean.
ralsd: radially averaged log spectral distance, in dB."""
LEGEND = f"{ABBREVIATIONS} Lower scores are better, and the best bias is 0."
COLUMNS = ("model", "region", "metric", "value", "low", "high")

Published = Mapping[tuple[str, str, str], float]  # The keys are (region, forecast, metric).
Group = tuple[Scorecard, Sequence[str]]  # A region's results, and the names of some of its models.
HALVES = {"ralsd_first_half": "RALSD, first half", "ralsd_last_half": "RALSD, last half"}


def scores_frame(regions: Mapping[str, Scores]) -> pd.DataFrame:
    """Returns the rows of `scores.csv`."""
    rows = (
        (model, region, metric, *map(float, score))
        for region, forecasts in regions.items()
        for model, scores in forecasts.items()
        for metric, score in scores.items()
    )
    return pd.DataFrame(rows, columns=list(COLUMNS))


def to_csv(frame: pd.DataFrame) -> str:
    return _rows_to_csv(list(frame), frame.itertuples(index=False))


def _rows_to_csv(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    cells = ([cell if cell is None or isinstance(cell, str) else f"{cell:.6g}" for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows([header, *cells])
    return text.getvalue()


def cards_to_text(cards: Sequence[Scorecard]) -> str:
    """Returns a table for each region, with the main scores of each forecast and a line on what was scored."""
    texts, metrics = [], (*SCORES, "bias")
    for card in cards:
        rows = [[model, *(f"{scores[m].value:.4g}" for m in metrics)] for model, scores in card.scores.items()]
        table = _aligned([[f"{card.region.name} ({card.region.target.units})", *metrics], *rows])
        texts.append(f"{table}\n{_counts(card)}")
    return "\n\n".join([*texts, LEGEND])


def _counts(card: Scorecard) -> str:
    counts = f"Times: {len(card.region)}. Scored cells: {np.isfinite(card.mean_rain).sum()}."
    cases = zip(("lead times", "input members"), map(set, zip(*card.region.case_labels, strict=True)), strict=True)
    pooled = (f"Pooled {name}: {len(labels)}." for name, labels in cases if len(labels) > 1)
    return " ".join([counts, f"Members: {max(card.members.values())}.", *pooled])


def intervals_to_text(title: str, scores: Mapping[str, Interval]) -> str:
    """Returns a table with a row for each metric of one forecast."""
    return _aligned([[title, *COLUMNS[3:]], *([m, *(f"{n:.4g}" for n in score)] for m, score in scores.items())])


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    width = max(len(row[0]) for row in rows)
    return "\n".join(row[0].ljust(width) + "".join(cell.rjust(12) for cell in row[1:]) for row in rows)


class Cell(NamedTuple):
    score: Interval
    difference: Interval | None = None  # The score minus the one that the table's caption names.
    is_best: bool = False  # This needs a statistically significant lead over all the others.
    published: float | None = None


@dataclasses.dataclass(frozen=True)
class Table:
    name: str  # The name of its file.
    caption: str
    keys: tuple[str, ...]  # The headings of the labels of a row.
    columns: dict[str, str]  # The title of each column, by its name.
    rows: Mapping[Any, dict[str, Cell]]  # The keys are tuples of labels. A row may lack some columns.

    def to_csv(self) -> str:
        parts = ("", "_low", "_high", "_difference", "_difference_low", "_difference_high", "_best", "_published")

        def values(cell: Cell | None) -> list[Any]:
            if cell is None:
                return [None] * len(parts)
            return [*cell.score, *(cell.difference or [None] * 3), cell.is_best, cell.published]

        rows = ([*key, *(n for c in self.columns for n in values(cells.get(c)))] for key, cells in self.rows.items())
        return _rows_to_csv([*self.keys, *(column + part for column in self.columns for part in parts)], rows)


def region_table(card: Scorecard, published: Published, reference: str | None = None) -> Table:
    """Returns every score of every forecast. Differences are from `reference`, or else from the best."""
    metrics, names = SCORES | LOG_SCORES, list(card.members)
    columns = {metric: _column(card, metric, names, published, reference) for metric in metrics}
    rows = {(name,): {metric: columns[metric][name] for metric in metrics} for name in names}
    caption = f"Scores, and each one minus {f'that of {reference}' if reference else 'the best'}"
    return Table(card.region.name, caption, ("model",), metrics, rows)


def cross_tables(cards: Sequence[Scorecard], published: Published) -> list[Table]:
    """Returns Tables 2 to 5 of Cooper et al., one for each score, with forecasts as rows and regions as columns."""
    names = dict.fromkeys([*(n for card in cards for n in card.models), *(n for card in cards for n in card.baselines)])
    tables = []
    for number, (metric, title) in enumerate(SCORES.items(), 2):
        columns = {card.region.name: _column(card, metric, list(card.members), published) for card in cards}
        rows = {(name,): {region: cells[name] for region, cells in columns.items() if name in cells} for name in names}
        caption = f"Table {number}. {title}, and each one minus the best in its region"
        tables.append(Table(f"table{number}_{metric}", caption, ("model",), {r: r for r in columns}, rows))
    return tables


def orography_table(groups: Sequence[Group], published: Published) -> Table:
    """Returns Table 6 of Cooper et al. The models of each group differ only in their static fields."""
    caption = "Table 6. The same model with other static fields, and each score minus that of the first"
    return Table("table6_orography", caption, ("region", "model"), SCORES, _grouped(groups, published))


def repeats_table(groups: Sequence[Group], published: Published) -> Table:
    """Returns Table 7 of Cooper et al. The models of each group differ only in their seed."""
    rows = _grouped(groups, published)
    for card, names in groups:
        middle = len(card.region) // 2
        for column, half in zip(HALVES, (slice(middle), slice(middle, None)), strict=True) if middle else ():
            stacks = {n: jax.tree.map(lambda leaf, half=half: leaf[half], card.compared[n]["ralsd"]) for n in names}
            for name, stack in stacks.items():
                difference = None if name == names[0] else bootstrap(stack, stacks[names[0]])
                figure = published.get((card.region.name, name, column))
                rows[card.region.name, name][column] = Cell(bootstrap(stack), difference, published=figure)
    caption = "Table 7. The same model trained again, and each score minus that of the first run"
    return Table("table7_repeats", caption, ("region", "model"), SCORES | HALVES, rows)


def differences_frame(cards: Sequence[Scorecard]) -> pd.DataFrame:
    """Returns each model's scores minus those of every later forecast."""
    rows = (
        (name, other, card.region.name, metric, *map(float, interval))
        for card in cards
        for index, name in enumerate(card.models)
        for other in list(card.members)[index + 1 :]
        for metric, interval in card.difference(name, other).items()
    )
    return pd.DataFrame(rows, columns=["model", "other", *COLUMNS[1:]])


def _grouped(groups: Sequence[Group], published: Published) -> dict[tuple[str, ...], dict[str, Cell]]:
    rows: dict[tuple[str, ...], dict[str, Cell]] = {}
    for card, names in groups:
        columns = {metric: _column(card, metric, names, published, names[0]) for metric in SCORES}
        rows |= {(card.region.name, name): {metric: columns[metric][name] for metric in SCORES} for name in names}
    return rows


def _column(
    card: Scorecard, metric: str, names: Sequence[str], published: Published, reference: str | None = None
) -> dict[str, Cell]:
    best = card.best(metric, names)
    reference = reference or best

    def cell(name: str) -> Cell:
        score = card.scores[name][metric]
        difference = (
            card.difference(name, reference)[metric] if name != reference and np.isfinite(score.value) else None
        )
        is_best = name == best and card.is_clearly_best(name, metric, names)
        return Cell(score, difference, is_best, published.get((card.region.name, name, metric)))

    return {name: cell(name) for name in names}
