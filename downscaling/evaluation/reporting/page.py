"""One self-contained page of findings, tables and figures, with each figure also as a file."""

import base64
import dataclasses
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import matplotlib as mpl
from matplotlib.figure import Figure

from downscaling import files
from downscaling.evaluation.case_scores import TRACE
from downscaling.evaluation.climate_comparison import BIAS_METRICS
from downscaling.evaluation.climate_study import ClimateStudy
from downscaling.evaluation.league import Table
from downscaling.evaluation.reporting import climate_figures, curves, maps, score_maps
from downscaling.evaluation.scorecard import Scorecard
from downscaling.evaluation.verdicts import verdict
from downscaling.forecasting.model import Model
from downscaling.settings import BASELINES

MOST_DRAWN = 4  # Models in one figure.
# Journals want fonts embedded whole, and files that are the same each time suit version control.
STYLE = {"font.size": 9, "axes.titlesize": 9, "pdf.fonttype": 42, "svg.hashsalt": "rain"}
UNDATED: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {"Software": None}}


class Section(NamedTuple):
    """What the page says of one region."""

    card: Scorecard
    table: Table
    featured: Sequence[str]  # The models that get a verdict. The first few are drawn too.
    predictors: Sequence[str]
    climate: ClimateStudy | None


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
    environment.globals |= {"curves": curves, "score_maps": score_maps, "climate_figures": climate_figures}
    environment.globals |= {"verdict": verdict, "drawn": _drawn, "bias_metrics": BIAS_METRICS, "trace": TRACE}
    regions = [section.card.region for section in report.sections]
    synthetic = [region.name for region in regions if region.is_synthetic]
    synthetic += [f"the training of {name}" for name, model in report.models.items() if model.history["synthetic"]]
    with mpl.rc_context(STYLE):  # type: ignore[arg-type]
        places = [maps.Place.of(region) for region in regions] if figure_format != "none" else []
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
    lines = curves.styles(models, baselines or [name for name in card.baselines if name != "zeros"])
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
