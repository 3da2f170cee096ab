"""The figures of the report."""

import math

import matplotlib as mpl
import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from downscaling.evaluation.scorecard import Scorecard

RAIN_COLOURS = mpl.colormaps["YlGnBu"].with_extremes(bad="0.8")  # Ordered by lightness, so it suits all readers.


def example_figure(card: Scorecard) -> Figure:
    """Maps of the observed rain, the input and some members, on one scale."""
    fields, (height, width) = card.showcase.fields, card.region.grid.shape
    rows, aspect = math.ceil(len(fields) / 3), min(max(height / width, 0.3), 1.5)
    figure = Figure(figsize=(10, rows * (2.9 * aspect + 0.4)), layout="constrained")
    values = np.concatenate([field[~np.isnan(field)] for field in fields.values()])
    norm = PowerNorm(0.5, 0, np.quantile(values, 0.999) or 1)
    for number, (title, field) in enumerate(fields.items(), 1):
        axes = figure.add_subplot(rows, 3, number, title=title, xticks=[], yticks=[])
        image = axes.imshow(field, RAIN_COLOURS, norm, origin="lower", interpolation="nearest")
    figure.colorbar(image, ax=figure.axes, extend="max", shrink=0.9).set_label(card.region.rain_units, parse_math=False)
    return figure


def spectra_figure(card: Scorecard) -> Figure:
    """Mean power by wavelength. The constant term, which has no wavelength, is left out."""
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel="Wavelength along the longer side (fine cells)", ylabel="Power (dB)")
    for name, spectrum in card.spectra.items():
        if spectrum[1:].any():
            wavelengths = max(card.region.grid.shape) / np.arange(1, len(spectrum))
            style = {"color": "black", "linewidth": 2.5} if name == "observed" else {}
            axes.semilogx(wavelengths, 10 * np.ma.log10(spectrum[1:]), label=name.replace("_", " "), base=2, **style)
    if axes.lines:
        axes.legend(frameon=False)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_xaxis()
    axes.grid(alpha=0.3)
    return figure
