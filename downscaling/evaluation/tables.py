"""Scores as CSV, and as text for a terminal."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from downscaling.evaluation.case_scores import SCORES
from downscaling.evaluation.scorecard import Scorecard
from verification import Interval

Scores = Mapping[str, Mapping[str, Interval]]  # By forecast, then by metric.
COLUMNS = ("model", "region", "metric", "value", "low", "high")


def to_csv(regions: Mapping[str, Scores]) -> str:
    rows = (
        (model, region, metric, *score)
        for region, forecasts in regions.items()
        for model, scores in forecasts.items()
        for metric, score in scores.items()
    )
    return rows_to_csv(COLUMNS, rows)


def rows_to_csv(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    """Numbers get six digits, and None an empty cell."""
    text = io.StringIO()
    cells = ([cell if cell is None or isinstance(cell, str) else f"{cell:.6g}" for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows([header, *cells])
    return text.getvalue()


def cards_to_text(split: str, cards: Sequence[Scorecard]) -> str:
    """For each region, the main scores of each forecast."""
    texts, metrics = [f"Scores on the {split} period:"], (*SCORES, "bias")
    for card in cards:
        rows = [[model, *(f"{scores[m].value:.4g}" for m in metrics)] for model, scores in card.scores.items()]
        texts.append(_aligned([[f"{card.region.name} ({card.region.rain_units})", *metrics], *rows]))
    return "\n\n".join(texts)


def intervals_to_text(title: str, scores: Mapping[str, Interval]) -> str:
    """A row for each metric of one forecast."""
    return _aligned([[title, *COLUMNS[3:]], *([m, *(f"{n:.4g}" for n in score)] for m, score in scores.items())])


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    width = max(len(row[0]) for row in rows)
    return "\n".join(row[0].ljust(width) + "".join(cell.rjust(12) for cell in row[1:]) for row in rows)
