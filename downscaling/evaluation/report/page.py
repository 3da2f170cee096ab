"""What a reader wants first, in words: is a model better than the baselines, by how much, and where is it weak?

One self-contained page of findings, tables and figures, with each figure also as a file.
"""

import base64
import dataclasses
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import matplotlib as mpl
from matplotlib.figure import Figure

from downscaling.evaluation.climate import BIAS_METRICS
from downscaling.evaluation.climate_evaluation import ClimateEvaluation
from downscaling.evaluation.report import figures, maps
from downscaling.evaluation.scorecard import TRACE, Scorecard
from downscaling.evaluation.tables import Table
from downscaling.forecasting.model import Model
from downscaling.runtime import files
from downscaling.settings import BASELINES
from verification import Interval

MOST_DRAWN = 4  # Models in one figure.
# Journals want fonts embedded whole, and files that are the same each time suit version control.
STYLE = {"font.size": 9, "axes.titlesize": 9, "pdf.fonttype": 42, "svg.hashsalt": "rain"}
UNDATED: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {"Software": None}}


class Finding(NamedTuple):
    words: str
    interval: str
    standing: str  # "good", "weak", or "unclear" where it is small or within chance.


_UNKNOWN = Finding("n/a", "", "unclear")


def verdict(card: Scorecard, name: str) -> dict[str, Finding]:
    scores, rival = card.scores[name], card.scores[card.rival]["crps"].value
    gap = Interval(*(n / rival if rival else math.nan for n in card.difference(name, card.rival)["crps"]))
    standing = "good" if gap.high < 0 else "weak" if gap.low > 0 else "unclear"
    side = {"good": "better", "weak": "worse"}.get(standing, "lower" if gap.value < 0 else "higher")
    words = f"{abs(gap.value):.1%} {side}" + (", within chance" if standing == "unclear" else "")
    spread = Interval(*(n - 1 for n in scores.get("spread_skill_ratio", [math.nan] * 3)))
    return {
        "skill": Finding(words, _span(gap, "+.1%"), standing) if math.isfinite(gap.value) else _UNKNOWN,
        "mean": _fault(scores["relative_bias"], 0.05, "too dry", "too wet"),
        "spread": _fault(spread, 0.1, "too narrow", "too wide"),
        "heavy": _fault(scores["heavy_rain_bias"], 0.2, "too rare", "too common"),
        "light": _fault(scores["light_rain_bias"], 0.02, "of the area too little", "of the area too much"),
    }


def _fault(error: Interval, tolerance: float, below: str, above: str) -> Finding:
    """An error is a weakness if it is beyond both `tolerance` and chance."""
    if not math.isfinite(error.value):
        return _UNKNOWN
    span = _span(error, "+.0%")
    if abs(error.value) <= tolerance:
        return Finding(f"about right ({error.value:+.0%})", span, "unclear")
    words = f"{abs(error.value):.0%} {below if error.value < 0 else above}"
    # With no event in any member, all resamples agree however few were observed.
    is_clear = (error.low > 0 or error.high < 0) and error.low < error.high
    return Finding(words, span, "weak") if is_clear else Finding(f"{words}, within chance", span, "unclear")


def _span(interval: Interval, form: str) -> str:
    return f"{interval.low:{form}} to {interval.high:{form}}" if math.isfinite(interval.low + interval.high) else ""


class Section(NamedTuple):
    """What the page says of one region."""

    card: Scorecard
    table: Table
    featured: Sequence[str]  # The models that get a verdict. The first few are drawn too.
    predictors: Sequence[str]
    climate: ClimateEvaluation | None


@dataclasses.dataclass(frozen=True)
class Report:
    models: Mapping[str, Model]
    logs: Mapping[str, Sequence[dict[str, float]]]  # Of training, for the models that have one.
    sections: Sequence[Section]
    tables: Sequence[Table] = ()  # Across the regions.
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()


def render_report(report: Report, figure_format: str) -> tuple[str, dict[str, bytes]]:
    """The page, and the figures by the names of their files."""
    saved: dict[str, bytes] = {}

    def embed(figure: Figure, name: str) -> str:
        name = "-".join(map(files.safe_name, name.split("/")))
        saved[f"{name}.{figure_format}"] = _encoded(figure, figure_format, 300)
        return "data:image/png;base64," + base64.b64encode(_encoded(figure, "png", 120)).decode()

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"embed": embed, "number": _number, "percent": _percent, "readable": maps.readable}
    environment.globals |= {"figures": figures}
    environment.globals |= {"verdict": verdict, "drawn": _drawn, "bias_metrics": BIAS_METRICS, "trace": TRACE}
    regions = [section.card.region for section in report.sections]
    synthetic = [region.name for region in regions if region.is_synthetic]
    synthetic += [f"the training of {name}" for name, model in report.models.items() if model.history["synthetic"]]
    with mpl.rc_context(STYLE):  # type: ignore[arg-type]
        places = [maps.MapLayout.of(region) for region in regions] if figure_format != "none" else []
        is_all_synthetic = len(synthetic) == len(regions) + len(report.models)
        page = environment.get_template("report.html").render(
            **vars(report), places=places, synthetic=synthetic, is_all_synthetic=is_all_synthetic
        )
    return page, saved


class _Drawn(NamedTuple):
    models: Sequence[str]
    reference: str  # The baseline that maps are compared with.
    lines: dict[str, dict[str, Any]]  # The style of each forecast that has rain,
    ensembles: dict[str, dict[str, Any]]  # and of those with several members.


def _drawn(section: Section) -> _Drawn:
    """Which forecasts a region's figures show: more would be unreadable. The tables have them all."""
    card, models = section.card, list(section.featured[:MOST_DRAWN])
    outside = [name for name in card.baselines if name not in BASELINES]
    baselines = [name for name in card.baselines if name not in ("zeros", "climatology", "quantile_mapping")]
    lines = figures.styles(models, baselines or [name for name in card.baselines if name != "zeros"])
    ensembles = {name: style for name, style in lines.items() if card.members[name] > 1}
    return _Drawn(models, card.best("crps", outside) if outside else card.rival, lines, ensembles)


def _encoded(figure: Figure, file_format: str, dpi: int) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=file_format, dpi=dpi, metadata=UNDATED[file_format])
    figure.set_layout_engine("none")  # Once is enough.
    return image.getvalue()


def _percent(share: float) -> str:
    return f"{share:.1%}".replace("nan%", "n/a")


def _number(value: float, sign: str = "") -> str:
    return f"{value:{sign}#.3g}".rstrip(".").replace("inf", "\N{INFINITY}").replace("+nan", "nan").replace("nan", "n/a")
