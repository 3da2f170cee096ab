"""The figures of the report."""

import math
from collections.abc import Mapping
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.colors import CenteredNorm, Normalize, PowerNorm
from matplotlib.figure import Figure

import verification
from downscaling.data.periods import SEASONS
from downscaling.evaluation import climate as climates
from downscaling.evaluation.comparison import TRUTH, Change, Comparison, rms
from downscaling.evaluation.scorecard import Scorecard

RAIN_COLOURS = mpl.colormaps["YlGnBu"].with_extremes(bad="0.8")  # Ordered by lightness, so it suits all readers.
DRY_TO_WET = mpl.colormaps["BrBG"].with_extremes(bad="0.8")
DENSITY_BINS = 50

Maps = Mapping[str, np.ndarray]  # By title.


def rain_figure(fields: Maps, units: str, columns: int = 3) -> Figure:
    """Maps on one scale."""
    return _maps(fields, columns, RAIN_COLOURS, PowerNorm(0.5, 0, _high(fields, 0.999)), units, "max")


def bias_figure(comparison: Comparison, statistic: str) -> Figure:
    fields = {f"{name}\nRMS {rms(bias):.1%}": bias for name, bias in comparison.bias(statistic).items()}
    return _percentages(fields, 3 if len(fields) > 4 else len(fields), "Bias (%)")


def seasons_figure(comparison: Comparison) -> Figure:
    """Mean rain, with a row for each season."""
    fields = {
        f"{name}, {SEASONS[season]}": climate.maps(season=season)["mean"]
        for season in comparison.climates[TRUTH].seasons
        for name, climate in comparison.climates.items()
    }
    return rain_figure(fields, "mm", len(comparison.climates))


def wet_figure(comparison: Comparison) -> Figure:
    fields = {
        f"{name}, {depth:g} mm": 100 * maps[key]
        for key, depth in zip(climates.WET_NAMES, climates.WET, strict=True)
        for name, maps in comparison.maps.items()
    }
    return _maps(fields, len(comparison.maps), RAIN_COLOURS, Normalize(0, _high(fields, 1)), "% of times", "neither")


def maxima_figure(comparison: Comparison) -> Figure:
    fields = {name: climate.annual_maximum for name, climate in comparison.climates.items()}
    return rain_figure(fields, "mm", len(fields))


def change_figure(change: Change) -> Figure:
    """The change in mean rain, over the year and then in each season."""
    fields, seasons = change.maps(), next(iter(change.climates.values())).seasons
    for season in seasons if len(seasons) > 1 else []:
        fields |= {f"{name}, {SEASONS[season]}": field for name, field in change.maps(season).items()}
    return _percentages(fields, len(change.climates), "Change (%)")


def distribution_figure(comparison: Comparison) -> Figure:
    """The log density, and the Q-Q plot at the centiles of Addison et al."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    densities = figure.add_subplot(121, xlabel="Rain (mm)", ylabel="Density (per mm)", yscale="log")
    pairs = figure.add_subplot(122, xlabel="Observed centile (mm)", ylabel="Centile (mm)")
    sums = {name: climate.by_time.sum(axis=0) for name, climate in comparison.climates.items()}
    centiles = {name: climates.centiles(total, (*verification.CENTILES, 1 - 1e-6)) for name, total in sums.items()}
    edges = np.linspace(0, max(np.nan_to_num([found[-1] for found in centiles.values()]).max(), 1), DENSITY_BINS + 1)
    for name, total in sums.items():
        style: dict[str, Any] = {"color": "black", "linewidth": 2.5} if name == TRUTH else {}
        densities.plot((edges[1:] + edges[:-1]) / 2, climates.density(total, edges), drawstyle="steps-mid", **style)
        pairs.plot(centiles[TRUTH][:-1], centiles[name][:-1], "-" if style else ".-", label=_title(name), **style)
    pairs.legend(frameon=False)
    for axes in densities, pairs:
        axes.grid(alpha=0.3)
    return figure


def spectra_figure(card: Scorecard) -> Figure:
    """Mean power by wavelength. The constant term, which has no wavelength, is left out."""
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel="Wavelength along the longer side (fine cells)", ylabel="Power (dB)")
    for name, spectrum in card.spectra.items():
        if spectrum[1:].any():
            wavelengths = max(card.region.grid.shape) / np.arange(1, len(spectrum))
            style = {"color": "black", "linewidth": 2.5} if name == TRUTH else {}
            axes.semilogx(wavelengths, 10 * np.ma.log10(spectrum[1:]), label=_title(name), base=2, **style)
    if axes.lines:
        axes.legend(frameon=False)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_xaxis()
    axes.grid(alpha=0.3)
    return figure


def _percentages(shares: Maps, columns: int, label: str) -> Figure:
    fields = {title: 100 * share for title, share in shares.items()}
    return _maps(fields, columns, DRY_TO_WET, CenteredNorm(0, min(_high(fields, 0.98), 100)), label, "both")


def _maps(fields: Maps, columns: int, colours: Any, norm: Normalize, label: str, extend: str) -> Figure:
    """Laid out by hand: Matplotlib's own layout takes longer than all the rest."""
    (height, width), rows = next(iter(fields.values())).shape, math.ceil(len(fields) / columns)
    across = 9 / max(columns, 3)  # In inches, like the others.
    down, title = 0.95 * across * min(max(height / width, 0.3), 1.5), 0.3 + 0.17 * next(iter(fields)).count("\n")
    figure = Figure(figsize=(columns * across + 1, rows * (down + title) + 0.1))
    inches = np.tile(figure.get_size_inches(), 2)
    for number, (name, field) in enumerate(fields.items()):
        place = number % columns * across, 0.1 + (rows - 1 - number // columns) * (down + title), 0.95 * across, down
        axes = figure.add_axes(tuple(place / inches), xticks=[], yticks=[])
        axes.set_title(_title(name), fontsize=9, y=1)
        image = axes.imshow(field, colours, norm, origin="lower", interpolation="nearest")
    length = min(rows * down, 3.5)
    bar = figure.add_axes(tuple((columns * across, (inches[1] - length - title) / 2 + 0.05, 0.15, length) / inches))
    figure.colorbar(image, bar, extend=extend).set_label(label, parse_math=False)
    return figure


def _high(fields: Maps, level: float) -> float:
    """A quantile of the magnitudes, to end a colour scale at."""
    values = np.concatenate([np.abs(field[np.isfinite(field)]) for field in fields.values()])
    return (float(np.quantile(values, level)) if len(values) else 0) or 1


def _title(name: str) -> str:
    return name.replace("_", " ")
