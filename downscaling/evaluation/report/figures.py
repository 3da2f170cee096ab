"""Maps of the regions, of an example and of the scores: figures 1 to 4 of Cooper et al.

Line plots: spectra, the FSS, calibration and the course of training.

Figures of a climate: those of Addison et al., and the field's usual ones.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

import verification
from downscaling.cf import units
from downscaling.data.region import Region
from downscaling.data.schema import COARSE_RAIN
from downscaling.data.splits import SEASONS
from downscaling.evaluation import climate as climates
from downscaling.evaluation.climate import TRUTH, Change, ClimateComparison, ratio, rms
from downscaling.evaluation.report import maps
from downscaling.evaluation.report.maps import WIDTH, MapLayout, Panel, Scale, readable
from downscaling.evaluation.scorecard import LOG_OFFSET, Scorecard
from downscaling.forecasting.model import Model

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
MOST_POINTS = 40  # Of a loss.
UNPLOTTED = ("step", "second", "norm", "validation", "generator_loss", "critic_loss")  # Parts of names.

DENSITY_BINS = 50

Maps = Mapping[str, np.ndarray]  # By title.


def regions_figure(cards: Sequence[Scorecard], places: Sequence[MapLayout]) -> Figure:
    """Each region's elevation, if all have one, and its observed mean rain."""
    rows, rain = [], [card.mean_rain * card.criteria.to_rate * 24 for card in cards]
    heights = [field for card in cards if (field := _elevation(card.region)) is not None]
    layers = [(rain, maps.rain_scale(rain, "Observed mean rain (mm/day)"))]
    for fields, scale in ([(heights, _elevation_scale(heights))] if len(heights) == len(cards) else []) + layers:
        rows.append([Panel(c.region.name, f, scale, p) for c, f, p in zip(cards, fields, places, strict=True)])
    if len(cards) == 1:
        return maps.draw([[panel for row in rows for panel in row]])
    return maps.draw([row[start : start + 4] for start in range(0, len(cards), 4) for row in rows])


def example_figure(card: Scorecard, place: MapLayout, names: Sequence[str], predictors: Sequence[str]) -> Figure:
    """Inputs and the truth, and below them each model's mean and members."""
    region, shown = card.region, card.showcase
    forecasts = {name: np.where(np.isnan(shown.obs), np.nan, shown.fields[name]) for name in names}
    rain = maps.rain_scale([shown.obs, *forecasts.values()], f"Rain ({region.rain_units})")
    top = [Panel("Observed", shown.obs, rain, place)]
    others = [name for name in predictors if name != COARSE_RAIN]
    for name in [name for name in predictors if name == COARSE_RAIN] + others[:1]:
        unit = region.first.predictors[name]
        field = region[shown.time : shown.time + 1].predictors({name: unit})[0, shown.case, ..., 0]
        if name == COARSE_RAIN:
            top.append(Panel("Input: coarse rain", field / card.criteria.to_rate, rain, place, region.grid.factor))
        else:
            scale = maps.plain_scale([field], f"{name} ({unit})", "magma")
            top.append(Panel(f"Input: {name}", field, scale, place, region.grid.factor))
    if (heights := _elevation(region)) is not None:
        top.append(Panel("Input: elevation", heights, _elevation_scale([heights]), place))
    titles = ["mean", *(f"member {number}" for number in range(9))]
    rows = [[Panel(f"{n}: {t}", f, rain, place) for t, f in zip(titles, forecasts[n], strict=False)] for n in names]
    return maps.draw([top, *rows])


def crps_figure(card: Scorecard, place: MapLayout, names: Sequence[str], reference: str) -> Figure:
    unit = card.region.rain_units
    rain = Panel("Observed mean rain", card.mean_rain, maps.rain_scale([card.mean_rain], f"Rain ({unit})"), place)
    return _against(card, place, names, reference, "crps", f"CRPS ({unit})", rain)


def log_crps_figure(card: Scorecard, place: MapLayout, names: Sequence[str], reference: str) -> Figure:
    heights = _elevation(card.region)
    last = None if heights is None else Panel("Elevation", heights, _elevation_scale([heights]), place)
    return _against(card, place, names, reference, "log_crps", f"CRPS of {LOG_RAIN}", last)


def variogram_figure(card: Scorecard, place: MapLayout, names: Sequence[str]) -> Figure:
    rows, labels = (
        [],
        {"variogram": f"Score of rain ({card.region.rain_units})", "log_variogram": f"Score of {LOG_RAIN}"},
    )
    for metric, label in labels.items():
        fields = {name: card.map(name, metric) for name in names}
        scale, kind = maps.plain_scale(fields.values(), label), "log rain" if "log" in metric else "rain"
        rows.append([Panel(f"{n}: {kind}", field, scale, place, card.criteria.block) for n, field in fields.items()])
    return maps.draw(rows)


def _against(
    card: Scorecard, place: MapLayout, names: Sequence[str], reference: str, metric: str, label: str, last: Panel | None
) -> Figure:
    scores = {name: card.map(name, metric) for name in names}
    gaps = {name: field - card.map(reference, metric) for name, field in scores.items()}
    scale = maps.plain_scale(scores.values(), label)
    gap_scale = maps.centred_scale(gaps.values(), "Difference (blue: the model is better)", "RdBu_r")
    rows = [
        [Panel(n, scores[n], scale, place), Panel(f"{n} less {reference}", gaps[n], gap_scale, place)] for n in names
    ]
    rows[0] += [last] if last else []
    return maps.draw(rows)


def _elevation(region: Region) -> np.ndarray | None:
    is_known = units.converts(region.first.static.get("elevation", "1"), "m")
    return region.first.read_static({"elevation": "m"})[..., 0] if is_known else None


def _elevation_scale(fields: Sequence[np.ndarray]) -> Scale:
    return maps.plain_scale(fields, "Elevation (m)", "YlOrBr")


def styles(models: Sequence[str], baselines: Sequence[str]) -> dict[str, dict[str, Any]]:
    solid, others = itertools.cycle(itertools.product(("-", "--", ":"), MODEL_COLOURS)), itertools.cycle(OTHER_LINES)
    lines: dict[str, tuple[Any, ...]] = {name: (*next(solid)[::-1], 1.9) for name in models}
    lines |= {name: (*(BASELINE_LINES.get(name) or next(others)), 1.3) for name in baselines}
    keys = "color", "linestyle", "linewidth", "label"
    return {name: dict(zip(keys, (*line, readable(name)), strict=True)) for name, line in lines.items()}


def spectra_figure(card: Scorecard, lines: Mapping[str, dict[str, Any]]) -> Figure:
    """Mean power by wavelength. The constant term, which has no wavelength, is left out."""
    figure, ((power, gaps),) = panels_of(1, 2, 3.2, "Wavelength along the longer side (fine cells)")
    spectra = {name: np.asarray(card.details[name].spectra.result())[:, 1:] for name in lines}
    decibels = {name: 10 * np.ma.log10(pair) for name, pair in spectra.items()}
    observed = next(iter(decibels.values()))[1]
    wavelengths = max(card.region.grid.shape) / np.arange(1, len(observed) + 1)
    for axes, zero, label in (power, 0, "Power (dB)"), (gaps, observed, "Power over the observed (dB)"):
        axes.plot(wavelengths, observed - zero, **TRUTH_STYLE)
        for name, (spectrum, _) in decibels.items():
            axes.plot(wavelengths, spectrum - zero, **lines[name])
        axes.set(ylabel=label, xlim=(max(*card.region.grid.shape, 4), 2))
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    return with_legend(figure)


def fss_figure(card: Scorecard, lines: Mapping[str, dict[str, Any]]) -> Figure:
    thresholds, windows = card.criteria.thresholds, card.criteria.windows
    figure, (row,) = panels_of(1, len(thresholds), 2.6, "Window (fine cells)", sharey=True)
    for name, style in lines.items():
        for axes, scores in zip(row, np.transpose([tally.result() for tally in card.details[name].fss]), strict=True):
            axes.plot(windows, scores, marker=".", **style)
    for axes, threshold in zip(row, thresholds, strict=True):
        axes.set(xscale="log", ylim=(0, 1.02), title=f"{threshold:g} mm or more")
        axes.set_xticks(windows, map(str, windows))
        axes.minorticks_off()
    row[0].set_ylabel("Fractions skill score")
    return with_legend(figure)


def ranks_figure(card: Scorecard, lines: Mapping[str, dict[str, Any]]) -> Figure:
    figure, (row,) = panels_of(1, 2, 2.8, "Rank of the observation among the members")
    titles = "All cells", f"Cells with {card.criteria.thresholds[0]:g} mm or more on average"
    for axes, part, title in zip(row, ("ranks", "wet_ranks"), titles, strict=True):
        for name, style in lines.items():
            counts = np.asarray(getattr(card.details[name], part).result())
            axes.plot(ratio(counts, counts.mean()), drawstyle="steps-mid", **style)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=title, ylabel="Count over a flat histogram's")
        axes.set_yscale("log", base=2, nonpositive="mask")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_ylim(min(axes.get_ylim()[0], 0.5), max(axes.get_ylim()[1], 2))
        axes.locator_params("x", integer=True)
    return with_legend(figure)


def calibration_figure(card: Scorecard, lines: Mapping[str, dict[str, Any]]) -> Figure:
    """Reliability diagrams above, and ROC curves below."""
    thresholds = card.criteria.thresholds
    figure, (upper, lower) = panels_of(2, len(thresholds), 2.35, "", sharey=True)
    for index, threshold in enumerate(thresholds):
        for order, (name, style) in enumerate(lines.items()):
            reliability, roc = card.details[name].reliability.result(), card.details[name].roc.result()
            is_used = np.asarray(reliability.weight[index]) >= 20  # A frequency among fewer cells is mostly noise.
            points = (np.asarray(part[index])[is_used] for part in (reliability.probability, reliability.frequency))
            upper[index].plot(*points, marker=".", **style)
            lower[index].plot(roc.false_alarm_rate[index], roc.hit_rate[index], **style)
            if np.isfinite(area := float(roc.area[index])):
                lower[index].text(0.98, 0.09 * (len(lines) - order) - 0.06, f"{area:.3f}", ha="right", c=style["color"])
        upper[index].set(title=f"{threshold:g} mm or more", xlabel="Forecast probability")
        lower[index].set(xlabel="False alarm rate")
    for axes in (*upper, *lower):
        axes.plot([0, 1], [0, 1], color="black", linewidth=0.8, zorder=1)
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    upper[0].set_ylabel("Observed frequency")
    lower[0].set_ylabel("Hit rate")
    return with_legend(figure)


def training_figure(logs: Mapping[str, Sequence[dict[str, float]]], models: Mapping[str, Model]) -> Figure:
    """The validation CRPS with a star at the chosen checkpoint, and the terms of the losses."""
    terms = dict.fromkeys(
        key for rows in logs.values() for key in rows[0] if not any(part in key for part in UNPLOTTED)
    )
    rain_units = ", ".join(dict.fromkeys(models[name].rain_units for name in logs))
    titles = {"validation_crps": f"Validation CRPS ({rain_units})"} | {
        term: readable(term).capitalize() for term in terms
    }
    columns = math.ceil(len(titles) / math.ceil(len(titles) / 4))
    figure, rows = panels_of(math.ceil(len(titles) / columns), columns, 2.3, "Step")
    panels = dict(zip(titles, rows.flat, strict=False))
    for name, style in styles(list(logs), []).items():
        chosen = models[name].history["chosen_step"]
        for key, axes in panels.items():
            points = {row["step"]: row[key] for row in logs[name] if key in row}
            marker = "." if key == "validation_crps" else ""
            series = np.array(list(points.items())).reshape(-1, 2)
            if not marker and len(series) > MOST_POINTS:  # Single steps are mostly noise.
                series = np.array([part.mean(axis=0) for part in np.array_split(series, MOST_POINTS)])
            axes.plot(*series.T, **style | {"marker": marker, "linewidth": 1})
            if marker and chosen in points:
                axes.plot(chosen, points[chosen], "*", c=style["color"], markersize=13, mec="black", mew=0.6)
    for key, axes in panels.items():
        axes.set_title(titles[key], parse_math=False)
        axes.set_xlabel("Step")
        axes.locator_params("x", nbins=4, integer=True)
        late = np.concatenate([y[len(y) // 10 :] for y in (np.array(line.get_ydata(), float) for line in axes.lines)])
        if key != "validation_crps" and len(late) and np.ptp(late):  # The first steps would flatten all the others.
            axes.set_ylim(late.min() - 0.1 * np.ptp(late), late.max() + 0.5 * np.ptp(late))
    for axes in rows.flat[len(titles) :]:
        axes.remove()
    return with_legend(figure)


def panels_of(rows: int, columns: int, height: float, xlabel: str, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(min(WIDTH + 0.25, 4.7 * columns), rows * height + 0.5), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, **options)
    for axes in grid.flat:
        axes.grid(alpha=0.3)
    for axes in grid[-1]:
        axes.set_xlabel(xlabel)
    return figure, grid


def with_legend(figure: Figure) -> Figure:
    first: Axes = figure.axes[0]
    handles, labels = first.get_legend_handles_labels()
    columns = min(len(labels), 4 if max(map(len, labels), default=0) > 14 else 6) or 1
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, handlelength=2.8)
    return figure


def depths_figure(fields: Maps, place: MapLayout, columns: int) -> Figure:
    return maps.on_one_scale(fields, columns, maps.rain_scale(fields.values(), "Rain (mm)"), place)


def bias_figure(comparison: ClimateComparison, place: MapLayout) -> Figure:
    fields = {f"{name}\nRMS {rms(bias):.1%}": bias for name, bias in comparison.bias("mean").items()}
    return _percentages(fields, place, 3 if len(fields) > 4 else len(fields), "Bias (%)")


def seasons_figure(comparison: ClimateComparison, place: MapLayout) -> Figure:
    """Mean rain, with a row for each season."""
    fields = {
        f"{name}, {SEASONS[season]}": climate.maps(season=season)["mean"]
        for season in comparison.climates[TRUTH].seasons
        for name, climate in comparison.climates.items()
    }
    return depths_figure(fields, place, len(comparison.climates))


def wet_figure(comparison: ClimateComparison, place: MapLayout) -> Figure:
    fields = {
        f"{name}, {depth:g} mm": 100 * found[key]
        for key, depth in zip(climates.WET_NAMES, climates.WET, strict=True)
        for name, found in comparison.maps.items()
    }
    scale = Scale("YlGnBu", Normalize(0, maps.high(fields.values(), 1)), "% of times", "neither")
    return maps.on_one_scale(fields, len(comparison.maps), scale, place)


def maxima_figure(comparison: ClimateComparison, place: MapLayout) -> Figure:
    fields = {name: climate.annual_maximum for name, climate in comparison.climates.items()}
    return depths_figure(fields, place, len(fields))


def change_figure(change: Change, place: MapLayout) -> Figure:
    """The change in mean rain, over the year and then in each season."""
    fields, seasons = change.maps(), next(iter(change.climates.values())).seasons
    for season in seasons if len(seasons) > 1 else []:
        fields |= {f"{name}, {SEASONS[season]}": field for name, field in change.maps(season).items()}
    return _percentages(fields, place, len(change.climates), "Change (%)")


def distribution_figure(comparison: ClimateComparison) -> Figure:
    """The log density, and the Q-Q plot at the centiles of Addison et al."""
    figure, ((densities, pairs),) = panels_of(1, 2, 3.4, "Rain (mm)")
    densities.set(ylabel="Density (per mm)", yscale="log")
    pairs.set(xlabel="Observed centile (mm)", ylabel="Centile (mm)")
    sums = {name: climate.by_time.sum(axis=0) for name, climate in comparison.climates.items()}
    centiles = {name: climates.centiles(total, (*verification.CENTILES, 1 - 1e-6)) for name, total in sums.items()}
    edges = np.linspace(0, max(np.nan_to_num([found[-1] for found in centiles.values()]).max(), 1), DENSITY_BINS + 1)
    models = [name for name in sums if name not in (TRUTH, "bilinear")]
    lines = styles(models, ["bilinear"]) | {TRUTH: TRUTH_STYLE}
    for name, total in sums.items():
        density = climates.density(total, edges)
        densities.plot((edges[1:] + edges[:-1]) / 2, density, drawstyle="steps-mid", **lines[name])
        pairs.plot(centiles[TRUTH][:-1], centiles[name][:-1], marker="" if name == TRUTH else ".", **lines[name])
    return with_legend(figure)


def _percentages(shares: Maps, place: MapLayout, columns: int, label: str) -> Figure:
    fields = {title: 100 * share for title, share in shares.items()}
    return maps.on_one_scale(fields, columns, maps.centred_scale(fields.values(), label, "BrBG", 100), place)
