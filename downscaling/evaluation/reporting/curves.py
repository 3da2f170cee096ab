"""Line plots: spectra, the FSS, calibration and the course of training."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from downscaling.evaluation.climate import ratio
from downscaling.evaluation.reporting.maps import WIDTH, readable
from downscaling.evaluation.scorecard import Scorecard
from downscaling.forecasting.model import Model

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
