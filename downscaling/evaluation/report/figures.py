"""The figures of the report. Each function takes the result of `evaluate`, and returns a Matplotlib figure.

`region` may be left out if the result has only one. In the figures of a climate, `number` chooses among several: for
a comparison, 0 is that of the scored times and the others are those of any GCMs.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

import verification
from downscaling.cf import units
from downscaling.data.region import Region
from downscaling.data.schema import COARSE_RAIN
from downscaling.data.splits import SEASONS
from downscaling.errors import InputError
from downscaling.evaluation import climate as climates
from downscaling.evaluation.climate import TRUTH, rms
from downscaling.evaluation.report import maps
from downscaling.evaluation.report.maps import WIDTH, MapAxes, Panel, Scale, readable
from downscaling.evaluation.results import Evaluation, RegionResults
from downscaling.evaluation.scorecard import LOG_OFFSET, Scorecard, ratio
from downscaling.forecasting.model import Model

__all__ = ["bias", "calibration", "change", "crps", "distribution", "example", "fss", "gcm_example", "log_crps"]
__all__ += ["maxima", "ranks", "regions", "seasons", "spectra", "training", "variogram", "wet_frequency"]

MOST_DRAWN = 4  # One figure shows at most this many models.
# Journals ask for TrueType fonts. The salt makes an SVG file the same each time.
STYLE = {"font.size": 9, "axes.titlesize": 9, "pdf.fonttype": 42, "svg.hashsalt": "rain"}
LOG_RAIN = f"log(r + {LOG_OFFSET:g} mm/h)"

# Mostly Okabe and Ito's colours, which suit colour-blind readers. Baselines are thin broken lines.
MODEL_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#5D3A9B", "#E69F00", "#56B4E9")
BASELINE_LINES: dict[str, tuple[str, Any]] = {
    "bilinear": ("0.4", ":"),
    "rainfarm": ("#E69F00", "-."),
    "analogues": ("#56B4E9", "--"),
    "glm": ("#CC79A7", (0, (7, 1.5))),
}
OTHER_LINES = (("#882255", "--"), ("#999933", "-."), ("0.15", "--"), ("#882255", ":"), ("#999933", ":"))
TRUTH_STYLE: dict[str, Any] = {"color": "black", "linewidth": 2.5, "label": "observed", "zorder": 1}
MOST_POINTS = 40  # The curve of a loss is averaged down to this many points.
UNPLOTTED = ("step", "second", "norm", "validation", "generator_loss", "critic_loss")  # Names with these are skipped.
DENSITY_BINS = 50
CLIMATE_NEEDS = {
    "comparisons": "statistics of the climate, and this result has none",
    "changes": "times in at least two climate periods, such as a present and a future one",
    "examples": "forecasts that were driven by a global climate model (GCM)",
}


class Shown(NamedTuple):
    """What the figures of one region show. More forecasts would be unreadable, but the tables have them all."""

    card: Scorecard
    place: MapAxes
    models: Sequence[str]
    reference: str | None  # The maps are compared with this baseline, which is also that of the summary.
    lines: dict[str, dict[str, Any]]  # This is the line style of each forecast that has rain.
    ensembles: dict[str, dict[str, Any]]  # These are the styles of those that have several members.


def shown(result: Evaluation, region: str | None) -> Shown:
    found = _results_of(result, region)
    card, models = found.card, list(found.featured[:MOST_DRAWN])
    baselines = [name for name in card.baselines if name not in ("zeros", "climatology", "quantile_mapping")]
    lines = _styles(models, baselines or [name for name in card.baselines if name != "zeros"])
    ensembles = {name: style for name, style in lines.items() if card.members[name] > 1}
    return Shown(card, found.axes, models, card.best_baseline, lines, ensembles)


def _styled[**Arguments](draw: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    """Draws in the report's style, without changing Matplotlib's settings for anything else."""

    @functools.wraps(draw)
    def in_style(*arguments: Arguments.args, **options: Arguments.kwargs) -> Figure:
        with mpl.rc_context(STYLE):  # type: ignore[arg-type]
            return draw(*arguments, **options)

    return in_style


@_styled
def regions(result: Evaluation) -> Figure:
    """Draws the observed mean rain of each region, and its elevation if all the regions have one."""
    found = _regions_of(result).values()
    cards, places = [one.card for one in found], [one.axes for one in found]
    rows, rain = [], [card.mean_rain * card.criteria.to_rate * 24 for card in cards]
    heights = [field for card in cards if (field := _elevation(card.region)) is not None]
    layers = [(rain, maps.rain_scale(rain, "Observed mean rain (mm/day)"))]
    for fields, scale in ([(heights, _elevation_scale(heights))] if len(heights) == len(cards) else []) + layers:
        rows.append([Panel(c.region.name, f, scale, p) for c, f, p in zip(cards, fields, places, strict=True)])
    if len(cards) == 1:
        return maps.draw([[panel for row in rows for panel in row]])
    return maps.draw([row[start : start + 4] for start in range(0, len(cards), 4) for row in rows])


@_styled
def example(result: Evaluation, region: str | None = None) -> Figure:
    """Draws the inputs and the observed rain of the wettest time, and each model's mean and some of its members."""
    card, place, names, *_ = shown(result, region)
    times, wettest = card.region, card.wettest
    predictors = [name for name in _results_of(result, region).task.scoring.predictors if name in times.predictor_units]
    forecasts = {name: np.where(np.isnan(wettest.obs), np.nan, wettest.fields[name]) for name in names}
    rain = maps.rain_scale([wettest.obs, *forecasts.values()], f"Rain ({times.target.units})")
    top = [Panel("Observed", wettest.obs, rain, place)]
    others = [name for name in predictors if name != COARSE_RAIN]
    for name in [name for name in predictors if name == COARSE_RAIN] + others[:1]:
        unit = times.predictor_units[name]
        field = times[wettest.time : wettest.time + 1].predictors({name: unit})[0, wettest.case, ..., 0]
        if name == COARSE_RAIN:
            top.append(Panel("Input: coarse rain", field / card.criteria.to_rate, rain, place, times.grid.factor))
        else:
            scale = maps.plain_scale([field], f"{name} ({unit})", "magma")
            top.append(Panel(f"Input: {name}", field, scale, place, times.grid.factor))
    if (heights := _elevation(times)) is not None:
        top.append(Panel("Input: elevation", heights, _elevation_scale([heights]), place))
    titles = ["mean", *(f"member {number}" for number in range(9))]
    titled = ({f"{n}: {t}": f for t, f in zip(titles, forecasts[n], strict=False)} for n in names)
    rows = [row if card.members[n] > 1 else {n: forecasts[n][0]} for n, row in zip(names, titled, strict=True)]
    return maps.draw([top, *([Panel(title, field, rain, place) for title, field in row.items()] for row in rows)])


@_styled
def crps(result: Evaluation, region: str | None = None) -> Figure:
    """Draws maps of the continuous ranked probability score, and of its difference from the best baseline's."""
    card, place, *_ = view = shown(result, region)
    unit = card.region.target.units
    rain = Panel("Observed mean rain", card.mean_rain, maps.rain_scale([card.mean_rain], f"Rain ({unit})"), place)
    return _score_maps(view, "crps", f"CRPS ({unit})", rain)


@_styled
def log_crps(result: Evaluation, region: str | None = None) -> Figure:
    """Draws the maps of `crps` for the logarithm of rain."""
    card, place, *_ = view = shown(result, region)
    heights = _elevation(card.region)
    last = None if heights is None else Panel("Elevation", heights, _elevation_scale([heights]), place)
    return _score_maps(view, "log_crps", f"CRPS of {LOG_RAIN}", last)


@_styled
def variogram(result: Evaluation, region: str | None = None) -> Figure:
    """Draws maps of what each place adds to the variogram score, of rain and of its logarithm."""
    card, place, models, reference, *_ = shown(result, region)
    names = [*models, *filter(None, [reference])]
    rows, unit = [], card.region.target.units
    labels = {"variogram": f"Score of rain ({unit})", "log_variogram": f"Score of {LOG_RAIN}"}
    for metric, label in labels.items():
        fields = {name: card.map(name, metric) for name in names}
        scale, kind = maps.plain_scale(fields.values(), label), "log rain" if "log" in metric else "rain"
        rows.append([Panel(f"{n}: {kind}", field, scale, place, card.criteria.block) for n, field in fields.items()])
    return maps.draw(rows)


@_styled
def spectra(result: Evaluation, region: str | None = None) -> Figure:
    """Draws the mean power spectra by wavelength, without the constant term."""
    card, lines = (view := shown(result, region)).card, view.lines
    figure, ((power, gaps),) = _panels_of(1, 2, 3.2, "Wavelength along the longer side (fine cells)")
    powers = {name: np.asarray(card.details[name].spectra.result())[:, 1:] for name in lines}
    decibels = {name: 10 * np.ma.log10(pair) for name, pair in powers.items()}
    observed = next(iter(decibels.values()))[1]
    wavelengths = max(card.region.grid.shape) / np.arange(1, len(observed) + 1)
    for axes, zero, label in (power, 0, "Power (dB)"), (gaps, observed, "Power minus the observed (dB)"):
        axes.plot(wavelengths, observed - zero, **TRUTH_STYLE)
        for name, (spectrum, _) in decibels.items():
            axes.plot(wavelengths, spectrum - zero, **lines[name])
        axes.set(ylabel=label, xlim=(max(*card.region.grid.shape, 4), 2))
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    return _with_legend(figure)


@_styled
def fss(result: Evaluation, region: str | None = None) -> Figure:
    """Draws the fractions skill score against the size of the window, for each threshold."""
    card, lines = (view := shown(result, region)).card, view.lines
    thresholds, windows = card.criteria.thresholds, card.criteria.windows
    figure, (row,) = _panels_of(1, len(thresholds), 2.6, "Window (fine cells)", sharey=True)
    for name, style in lines.items():
        for axes, scores in zip(row, np.transpose([tally.result() for tally in card.details[name].fss]), strict=True):
            axes.plot(windows, scores, marker=".", **style)
    for axes, threshold in zip(row, thresholds, strict=True):
        axes.set(xscale="log", ylim=(0, 1.02), title=f"{threshold:g} mm or more")
        axes.set_xticks(windows, map(str, windows))
        axes.minorticks_off()
    row[0].set_ylabel("Fractions skill score")
    return _with_legend(figure)


@_styled
def ranks(result: Evaluation, region: str | None = None) -> Figure:
    """Draws the rank histograms of the ensembles, for all cells and for wet cells."""
    card, lines = (view := shown(result, region)).card, view.ensembles
    figure, (row,) = _panels_of(1, 2, 2.8, "Rank of the observation among the members")
    titles = "All cells", f"Cells with {card.criteria.thresholds[0]:g} mm or more on average"
    for axes, part, title in zip(row, ("ranks", "wet_ranks"), titles, strict=True):
        for name, style in lines.items():
            counts = np.asarray(getattr(card.details[name], part).result())
            axes.plot(ratio(counts, counts.mean()), drawstyle="steps-mid", **style)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=title, ylabel="Count relative to a flat histogram")
        axes.set_yscale("log", base=2, nonpositive="mask")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_ylim(min(axes.get_ylim()[0], 0.5), max(axes.get_ylim()[1], 2))
        axes.locator_params("x", integer=True)
    return _with_legend(figure)


@_styled
def calibration(result: Evaluation, region: str | None = None) -> Figure:
    """Draws reliability diagrams above and receiver operating characteristic curves below, for each threshold."""
    card, lines = (view := shown(result, region)).card, view.ensembles
    thresholds = card.criteria.thresholds
    figure, (upper, lower) = _panels_of(2, len(thresholds), 2.35, "", sharey=True)
    for index, threshold in enumerate(thresholds):
        for order, (name, style) in enumerate(lines.items()):
            reliability, roc = card.details[name].reliability.result(), card.details[name].roc.result()
            is_used = np.asarray(reliability.weight[index]) >= 20  # A frequency among fewer cells is mostly noise.
            points = (np.asarray(part[index])[is_used] for part in (reliability.probability, reliability.frequency))
            upper[index].plot(*points, marker=".", **style)
            lower[index].plot(roc.false_alarm_rate[index], roc.hit_rate[index], **style)
            if np.isfinite(area := float(roc.area[index])):
                height = 0.09 * (len(lines) - order) - 0.06
                lower[index].text(0.98, height, f"Area: {area:.3f}", ha="right", c=style["color"])
        upper[index].set(title=f"{threshold:g} mm or more", xlabel="Forecast probability")
        lower[index].set(xlabel="False alarm rate")
    for axes in (*upper, *lower):
        axes.plot([0, 1], [0, 1], color="black", linewidth=0.8, zorder=1)
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    upper[0].set_ylabel("Observed frequency")
    lower[0].set_ylabel("Hit rate")
    return _with_legend(figure)


@_styled
def training(result: Evaluation | Model) -> Figure:
    """Draws the validation CRPS of a model, or of a result's models, and the terms of the losses.

    A star marks the chosen checkpoint. Each family has its own panels for its losses, which are not comparable.
    """
    if not isinstance(result, Evaluation | Model):
        raise InputError(f"Give a model or the result of `downscaling.evaluate`, and not a {type(result).__name__}.")
    models = {result.family.name: result} if isinstance(result, Model) else result.models
    if not (logs := {name: model.training_log for name, model in models.items() if model.training_log}):
        raise InputError("There is no training log to draw. Give a model that `train` has returned.")
    families = {name: models[name].family.name for name in logs}
    terms = [(families[n], key) for n in logs for key in logs[n][0] if not any(part in key for part in UNPLOTTED)]
    rain_units = ", ".join(dict.fromkeys(models[name].schema.target.units for name in logs))
    titles = {("", "validation_crps"): f"Validation CRPS ({rain_units})"}  # All the families share this panel.
    form = "{} of {}" if len(set(families.values())) > 1 else "{}"
    titles |= {(family, key): readable(form.format(key.capitalize(), family)) for family, key in terms}
    columns = math.ceil(len(titles) / math.ceil(len(titles) / 4))
    figure, rows = _panels_of(math.ceil(len(titles) / columns), columns, 2.3, "Step")
    panels = dict(zip(titles, rows.flat, strict=False))
    for name, style in _styles(list(logs), []).items():
        chosen = models[name].history["chosen_step"]
        for (family, key), axes in panels.items():
            points = {row["step"]: row[key] for row in logs[name] if key in row and family in ("", families[name])}
            marker = "." if key == "validation_crps" else ""
            series = np.array(list(points.items())).reshape(-1, 2)
            if not marker and len(series) > MOST_POINTS:  # Single steps are mostly noise.
                series = np.array([part.mean(axis=0) for part in np.array_split(series, MOST_POINTS)])
            axes.plot(*series.T, **style | {"marker": marker, "linewidth": 1})
            if marker and chosen in points:
                axes.plot(chosen, points[chosen], "*", c=style["color"], markersize=13, mec="black", mew=0.6)
    for (family, key), axes in panels.items():
        axes.set_title(titles[family, key], parse_math=False)
        axes.set_xlabel("Step")
        axes.locator_params("x", nbins=4, integer=True)
        late = np.concatenate([y[len(y) // 10 :] for y in (np.array(line.get_ydata(), float) for line in axes.lines)])
        if key != "validation_crps" and len(late) and np.ptp(late):  # The first steps would flatten all the others.
            axes.set_ylim(late.min() - 0.1 * np.ptp(late), late.max() + 0.5 * np.ptp(late))
    for axes in rows.flat[len(titles) :]:
        axes.remove()
    return _with_legend(figure)


@_styled
def bias(result: Evaluation, region: str | None = None, number: int = 0) -> Figure:
    """Draws maps of the mean rain divided by the observed mean, minus 1."""
    comparison, place = _climate(result, region, "comparisons", number)
    fields = {f"{name}\nRMS {rms(error):.1%}": error for name, error in comparison.bias("mean").items()}
    return _percentage_maps(fields, place, 3 if len(fields) > 4 else len(fields), "Bias (%)")


@_styled
def seasons(result: Evaluation, region: str | None = None, number: int = 0) -> Figure:
    """Draws maps of the mean rain, with a row for each season."""
    comparison, place = _climate(result, region, "comparisons", number)
    fields = {
        f"{name}, {SEASONS[season]}": climate.maps(season=season)["mean"]
        for season in comparison.climates[TRUTH].seasons
        for name, climate in comparison.climates.items()
    }
    return _depth_maps(fields, place, len(comparison.climates))


@_styled
def wet_frequency(result: Evaluation, region: str | None = None, number: int = 0) -> Figure:
    """Draws maps of how often the rain reaches 0.1 mm and 1 mm."""
    comparison, place = _climate(result, region, "comparisons", number)
    fields = {
        f"{name}, {depth:g} mm": 100 * found[key]
        for key, depth in zip(climates.WET_NAMES, climates.WET, strict=True)
        for name, found in comparison.maps.items()
    }
    scale = Scale("YlGnBu", Normalize(0, maps.scale_limit(fields.values(), 1)), "% of times", "neither")
    return maps.on_one_scale(fields, len(comparison.maps), scale, place)


@_styled
def maxima(result: Evaluation, region: str | None = None, number: int = 0) -> Figure:
    """Draws maps of the mean annual maximum."""
    comparison, place = _climate(result, region, "comparisons", number)
    fields = {name: climate.annual_maximum for name, climate in comparison.climates.items()}
    return _depth_maps(fields, place, len(fields))


@_styled
def change(result: Evaluation, region: str | None = None, number: int = 0) -> Figure:
    """Draws maps of the change in mean rain between two climate periods, over the year and in each season."""
    found, place = _climate(result, region, "changes", number)
    fields, present = found.maps(), next(iter(found.climates.values())).seasons
    for season in present if len(present) > 1 else []:
        fields |= {f"{name}, {SEASONS[season]}": field for name, field in found.maps(season).items()}
    return _percentage_maps(fields, place, len(found.climates), "Change (%)")


@_styled
def distribution(result: Evaluation, region: str | None = None, number: int = 0) -> Figure:
    """Draws the log density of the rain, and its quantile-quantile plot at the centiles of Addison et al."""
    comparison, _ = _climate(result, region, "comparisons", number)
    figure, ((densities, pairs),) = _panels_of(1, 2, 3.4, "Rain (mm)")
    densities.set(ylabel="Density (per mm)", yscale="log")
    pairs.set(xlabel="Observed centile (mm)", ylabel="Forecast centile (mm)")
    sums = {name: climate.by_time.sum(axis=0) for name, climate in comparison.climates.items()}
    centiles = {name: climates.centiles(total, (*verification.CENTILES, 1 - 1e-6)) for name, total in sums.items()}
    edges = np.linspace(0, max(np.nan_to_num([found[-1] for found in centiles.values()]).max(), 1), DENSITY_BINS + 1)
    models = [name for name in sums if name not in (TRUTH, "bilinear")]
    lines = _styles(models, ["bilinear"]) | {TRUTH: TRUTH_STYLE}
    for name, total in sums.items():
        density = climates.density(total, edges)
        densities.plot((edges[1:] + edges[:-1]) / 2, density, drawstyle="steps-mid", **lines[name])
        pairs.plot(centiles[TRUTH][:-1], centiles[name][:-1], marker="" if name == TRUTH else ".", **lines[name])
    return _with_legend(figure)


@_styled
def gcm_example(result: Evaluation, region: str | None = None, number: int = 0) -> Figure:
    """Draws some members for a wet time of a GCM, beside the GCM's own rain."""
    (_, fields), place = _climate(result, region, "examples", number)
    return _depth_maps(fields, place, 4)


def _regions_of(result: Evaluation) -> Mapping[str, RegionResults]:
    if not isinstance(result, Evaluation):
        raise InputError(f"Give this figure the result of `downscaling.evaluate`, and not a {type(result).__name__}.")
    return result.regions


def _results_of(result: Evaluation, region: str | None) -> RegionResults:
    if region not in _regions_of(result) and (region or len(result.regions) > 1):
        raise InputError(f"The result has the regions {list(result.regions)}. Name one of them as `region`.")
    return result.regions[region or next(iter(result.regions))]


def _climate(result: Evaluation, region: str | None, kind: str, number: int) -> tuple[Any, MapAxes]:
    items = getattr((found := _results_of(result, region)).climate, kind, [])
    if not items:
        raise InputError(f"This figure cannot be drawn from this result. It needs {CLIMATE_NEEDS[kind]}.")
    if not 0 <= number < len(items):
        raise InputError(f"For this result, `number` must be from 0 to {len(items) - 1}, and not {number}.")
    return list(items.values() if isinstance(items, dict) else items)[number], found.axes


def _score_maps(view: Shown, metric: str, label: str, last: Panel | None) -> Figure:
    """Draws a row for each model: the map of a score, and that minus the reference's."""
    scores = {name: view.card.map(name, metric) for name in view.models}
    scale = maps.plain_scale(scores.values(), label)
    rows = [[Panel(name, field, scale, view.place)] for name, field in scores.items()]
    if view.reference:
        gaps = {name: field - view.card.map(view.reference, metric) for name, field in scores.items()}
        gap_scale = maps.centred_scale(gaps.values(), "Difference (blue: the model is better)", "RdBu_r")
        for row, (name, gap) in zip(rows, gaps.items(), strict=True):
            row.append(Panel(f"{name} minus {view.reference}", gap, gap_scale, view.place))
    rows[0] += [last] if last else []
    return maps.draw(rows)


def _depth_maps(fields: Mapping[str, np.ndarray], place: MapAxes, columns: int) -> Figure:
    return maps.on_one_scale(fields, columns, maps.rain_scale(fields.values(), "Rain (mm)"), place)


def _elevation(region: Region) -> np.ndarray | None:
    is_known = units.converts(region.static_units.get("elevation", "1"), "m")
    return region.read_static({"elevation": "m"})[..., 0] if is_known else None


def _elevation_scale(fields: Sequence[np.ndarray]) -> Scale:
    return maps.plain_scale(fields, "Elevation (m)", "YlOrBr")


def _styles(models: Sequence[str], baselines: Sequence[str]) -> dict[str, dict[str, Any]]:
    solid, others = itertools.cycle(itertools.product(("-", "--", ":"), MODEL_COLOURS)), itertools.cycle(OTHER_LINES)
    lines: dict[str, tuple[Any, ...]] = {name: (*next(solid)[::-1], 1.9) for name in models}
    lines |= {name: (*(BASELINE_LINES.get(name) or next(others)), 1.3) for name in baselines}
    keys = "color", "linestyle", "linewidth", "label"
    return {name: dict(zip(keys, (*line, readable(name)), strict=True)) for name, line in lines.items()}


def _panels_of(rows: int, columns: int, height: float, xlabel: str, **options: Any) -> tuple[Figure, Any]:
    figure = maps.NotebookFigure(figsize=(min(WIDTH + 0.25, 4.7 * columns), rows * height + 0.5), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, **options)
    for axes in grid.flat:
        axes.grid(alpha=0.3)
    for axes in grid[-1]:
        axes.set_xlabel(xlabel)
    return figure, grid


def _with_legend(figure: Figure) -> Figure:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    columns = min(len(labels), 4 if max(map(len, labels), default=0) > 14 else 6) or 1
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, handlelength=2.8)
    return figure


def _percentage_maps(shares: Mapping[str, np.ndarray], place: MapAxes, columns: int, label: str) -> Figure:
    fields = {title: 100 * share for title, share in shares.items()}
    return maps.on_one_scale(fields, columns, maps.centred_scale(fields.values(), label, "BrBG", 100), place)
