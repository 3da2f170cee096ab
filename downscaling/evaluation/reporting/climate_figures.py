"""Figures of a climate: those of Addison et al., and the field's usual ones."""

from collections.abc import Mapping

import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

import verification
from downscaling.data.periods import SEASONS
from downscaling.evaluation import climate as climates
from downscaling.evaluation.climate_comparison import TRUTH, Change, Comparison, rms
from downscaling.evaluation.reporting import curves, maps
from downscaling.evaluation.reporting.maps import Place, Scale

DENSITY_BINS = 50

Maps = Mapping[str, np.ndarray]  # By title.


def depths_figure(fields: Maps, place: Place, columns: int) -> Figure:
    return maps.on_one_scale(fields, columns, maps.rain_scale(fields.values(), "Rain (mm)"), place)


def bias_figure(comparison: Comparison, place: Place) -> Figure:
    fields = {f"{name}\nRMS {rms(bias):.1%}": bias for name, bias in comparison.bias("mean").items()}
    return _percentages(fields, place, 3 if len(fields) > 4 else len(fields), "Bias (%)")


def seasons_figure(comparison: Comparison, place: Place) -> Figure:
    """Mean rain, with a row for each season."""
    fields = {
        f"{name}, {SEASONS[season]}": climate.maps(season=season)["mean"]
        for season in comparison.climates[TRUTH].seasons
        for name, climate in comparison.climates.items()
    }
    return depths_figure(fields, place, len(comparison.climates))


def wet_figure(comparison: Comparison, place: Place) -> Figure:
    fields = {
        f"{name}, {depth:g} mm": 100 * found[key]
        for key, depth in zip(climates.WET_NAMES, climates.WET, strict=True)
        for name, found in comparison.maps.items()
    }
    scale = Scale("YlGnBu", Normalize(0, maps.high(fields.values(), 1)), "% of times", "neither")
    return maps.on_one_scale(fields, len(comparison.maps), scale, place)


def maxima_figure(comparison: Comparison, place: Place) -> Figure:
    fields = {name: climate.annual_maximum for name, climate in comparison.climates.items()}
    return depths_figure(fields, place, len(fields))


def change_figure(change: Change, place: Place) -> Figure:
    """The change in mean rain, over the year and then in each season."""
    fields, seasons = change.maps(), next(iter(change.climates.values())).seasons
    for season in seasons if len(seasons) > 1 else []:
        fields |= {f"{name}, {SEASONS[season]}": field for name, field in change.maps(season).items()}
    return _percentages(fields, place, len(change.climates), "Change (%)")


def distribution_figure(comparison: Comparison) -> Figure:
    """The log density, and the Q-Q plot at the centiles of Addison et al."""
    figure, ((densities, pairs),) = curves.panels_of(1, 2, 3.4, "Rain (mm)")
    densities.set(ylabel="Density (per mm)", yscale="log")
    pairs.set(xlabel="Observed centile (mm)", ylabel="Centile (mm)")
    sums = {name: climate.by_time.sum(axis=0) for name, climate in comparison.climates.items()}
    centiles = {name: climates.centiles(total, (*verification.CENTILES, 1 - 1e-6)) for name, total in sums.items()}
    edges = np.linspace(0, max(np.nan_to_num([found[-1] for found in centiles.values()]).max(), 1), DENSITY_BINS + 1)
    models = [name for name in sums if name not in (TRUTH, "bilinear")]
    styles = curves.styles(models, ["bilinear"]) | {TRUTH: curves.TRUTH_STYLE}
    for name, total in sums.items():
        density = climates.density(total, edges)
        densities.plot((edges[1:] + edges[:-1]) / 2, density, drawstyle="steps-mid", **styles[name])
        pairs.plot(centiles[TRUTH][:-1], centiles[name][:-1], marker="" if name == TRUTH else ".", **styles[name])
    return curves.with_legend(figure)


def _percentages(shares: Maps, place: Place, columns: int, label: str) -> Figure:
    fields = {title: 100 * share for title, share in shares.items()}
    return maps.on_one_scale(fields, columns, maps.centred_scale(fields.values(), label, "BrBG", 100), place)
