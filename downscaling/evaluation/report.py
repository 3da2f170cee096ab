"""One self-contained page of scores and figures."""

import base64
import io
from collections.abc import Sequence

import jinja2
from matplotlib.figure import Figure

from downscaling.evaluation import figures
from downscaling.evaluation.climate_study import ClimateStudy
from downscaling.evaluation.comparison import BIAS_METRICS
from downscaling.evaluation.scorecard import METRICS, Scorecard
from downscaling.forecasting.model import Model
from downscaling.settings import Settings


def render_report(
    model: Model, scorecards: Sequence[Scorecard], studies: Sequence[ClimateStudy], settings: Settings
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("downscaling.evaluation", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"png": _data_address, "number": _number, "percent": _percent}
    page = environment.get_template("report.html")
    return page.render(
        model=model,
        cards=scorecards,
        studies=studies,
        settings=settings,
        metrics=METRICS,
        bias_metrics=BIAS_METRICS,
        figures=figures,
    )


def _data_address(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def _percent(share: float) -> str:
    return f"{share:.1%}".replace("nan%", "n/a")


def _number(value: float) -> str:
    return f"{value:#.3g}".rstrip(".").replace("inf", "\N{INFINITY}").replace("nan", "n/a")
