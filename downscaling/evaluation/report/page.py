"""The report: one self-contained page of findings, tables and figures."""

import base64
import io
import math
from typing import Any, NamedTuple

import jinja2
import matplotlib as mpl
from matplotlib.figure import Figure

from downscaling.evaluation import tables
from downscaling.evaluation.climate import BIAS_METRICS
from downscaling.evaluation.report import figures, maps
from downscaling.evaluation.results import Evaluation
from downscaling.evaluation.scorecard import TRACE, Scorecard, limited
from downscaling.runtime import files
from verification import Interval

GENERATOR = '<meta name="generator" content="rainfall-downscaling">'
# Without a date or a version in them, the files are the same each time.
UNDATED: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {"Software": None}}


class Finding(NamedTuple):
    """One cell of the report's summary."""

    words: str
    interval: str = ""
    standing: str = "unclear"  # It is "good" or "weak" only if the finding is large and statistically significant.


def render_report(result: Evaluation, figure_format: str = "") -> tuple[str, dict[str, bytes]]:
    """Returns the page and, if a format is given, each figure as a file of that format, by its name."""
    saved: dict[str, bytes] = {}

    def embed(figure: Figure, name: str) -> str:
        if figure_format:
            name = "-".join(map(files.safe_name, name.split("/")))
            saved[f"{name}.{figure_format}"] = _encoded(figure, figure_format, 300)
        return "data:image/png;base64," + base64.b64encode(_encoded(figure, "png", 120)).decode()

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"embed": embed, "number": _number, "percent": _percent, "readable": maps.readable}
    environment.globals |= {"figures": figures, "tables": tables, "verdict": verdict, "generator": GENERATOR}
    synthetic = [name for name, region in result.regions.items() if region.card.region.is_synthetic]
    synthetic += [f"the training of {name}" for name, model in result.models.items() if model.history["synthetic"]]
    with mpl.rc_context(figures.STYLE):  # type: ignore[arg-type]
        page = environment.get_template("report.html").render(
            result=result,
            names=list(dict.fromkeys(name for region in result.regions.values() for name in region.card.models)),
            notes=[*result.notes, *(result.published[1:] if result.published[0] else ())],
            has_figures=figure_format != "none",
            synthetic=synthetic,
            is_all_synthetic=len(synthetic) == len(result.regions) + len(result.models),
            bias_metrics=BIAS_METRICS,
            trace=TRACE,
        )
    return page, saved


def verdict(card: Scorecard, name: str) -> dict[str, Finding]:
    """Says in words whether a model is better than the baselines, by how much, and where it is weak."""
    scores = card.scores[name]
    spread = Interval(*(n - 1 for n in scores.get("spread_skill_ratio", [math.nan] * 3)))
    return {
        "skill": _skill(card, name),
        "mean": judge(scores["relative_bias"], 0.05, "too dry", "too wet"),
        "spread": judge(spread, 0.1, "too narrow", "too wide"),
        "heavy": judge(scores["heavy_rain_bias"], 0.2, "too rare", "too common"),
        "light": judge(scores["light_rain_bias"], 0.02, "of the area too little", "of the area too much"),
    }


def judge(error: Interval, tolerance: float, below: str, above: str) -> Finding:
    """Calls an error a weakness, about right or uncertain.

    It is a weakness if it exceeds `tolerance` and is statistically significant. It is about right if it is within
    `tolerance`, and its whole interval is within twice that.
    """
    if not math.isfinite(error.value):
        return Finding("n/a")
    span, is_small = _span(error, 0), abs(error.value) <= tolerance
    if is_small and error.low >= -2 * tolerance and error.high <= 2 * tolerance:
        return Finding(f"about right ({_signed(error.value, 0)})", span)
    # With no event in any member, all resamples agree however few events were observed.
    if not is_small and (error.low > 0 or error.high < 0) and error.low < error.high:
        return Finding(f"{abs(error.value):.0%} {below if error.value < 0 else above}", span, "weak")
    return Finding(f"uncertain ({_signed(error.value, 0)})", span)


def _skill(card: Scorecard, name: str) -> Finding:
    if not (baseline := card.best_baseline) or not (crps := card.scores[baseline]["crps"].value) > 0:
        return Finding("n/a" if baseline else "no baseline")
    gap = limited(Interval(*(n / crps for n in card.difference(name, baseline)["crps"])), -1)
    standing = "good" if gap.high < 0 else "weak" if gap.low > 0 else "unclear"
    side = {"good": "better", "weak": "worse"}.get(standing, "lower" if gap.value < 0 else "higher")
    words = f"{abs(gap.value):.1%} {side}" + (", not statistically significant" if standing == "unclear" else "")
    return Finding(words, _span(gap, 1), standing)


def _span(interval: Interval, decimals: int) -> str:
    ends = interval.low, interval.high
    return " to ".join(_signed(end, decimals) for end in ends) if math.isfinite(sum(ends)) else ""


def _signed(share: float, decimals: int) -> str:
    """Returns a percentage with its sign. It has one more decimal if it is below 1%, and no sign if that is 0."""
    decimals += abs(share) < 0.01
    return f"{share:+.{decimals}%}" if round(100 * share, decimals) else "0%"


def _encoded(figure: Figure, file_format: str, dpi: int) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=file_format, dpi=dpi, metadata=UNDATED[file_format])
    figure.set_layout_engine("none")  # The layout need not be computed again.
    return image.getvalue()


def _percent(share: float) -> str:
    return f"{share:z.1%}".replace("nan%", "n/a")


def _number(value: float, sign: str = "") -> str:
    return f"{value:{sign}#.3g}".rstrip(".").replace("inf", "\N{INFINITY}").replace("+nan", "nan").replace("nan", "n/a")
