"""Rows of maps with coordinates and colour bars, for the report and for products. Unobserved cells are grey."""

import dataclasses
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, Normalize, PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from downscaling.data.grid import NestedGrid
from downscaling.data.region import Region
from downscaling.data.schema import FINE
from downscaling.forecasting.products import EXCEEDANCE, MEAN, QUANTILES, Products
from downscaling.runtime import files

WIDTH = 9.0  # The width of a full row. All these lengths are in inches.
LEFT, GAP, TITLE, TICKS, BAR = 0.55, 0.12, 0.17, 0.22, 0.62
MOST_ROWS = 8


class NotebookFigure(Figure):
    """A figure that a notebook shows even though pyplot, whose state is global, does not know of it."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png", dpi=110)
        return image.getvalue()


class Scale(NamedTuple):
    """A colour scale. Each is ordered by lightness, or diverges in hues that colour-blind readers can tell apart."""

    colours: str
    norm: Normalize
    label: str
    extend: str


class Ticks(NamedTuple):
    places: list[float]  # These are counted in fine cells.
    labels: list[str]


@dataclasses.dataclass(frozen=True, eq=False)
class MapAxes:
    """The axes of a region's maps. Cells keep their rows and columns, and ticks give the coordinates at the edges."""

    shape: tuple[int, int]
    aspect: float  # The height of a cell divided by its width.
    ticks: tuple[Ticks, Ticks]  # The ticks on the left side, and those along the bottom.
    coast: list[np.ndarray]

    @classmethod
    def of(cls, region: Region, grid: NestedGrid | None = None) -> "MapAxes":
        """Returns the axes of a region. `grid` replaces its own, which may lack the coordinates of the fine cells."""
        grid, aspect = grid or region.grid, 1.0
        ticks = [_ticks(np.arange(side), "{:g}".format) for side in grid.shape]
        if (places := grid.lat_lon()) is not None and np.isfinite(places).any(axis=(1, 2)).all():
            lat, lon = places
            ticks = [_ticks(_edge(lat.T), _degrees("NS")), _ticks(_edge(lon), _degrees("EW"))]
            steps = (np.diff(places, axis=axis) * [[[1]], [[np.cos(np.radians(np.nanmean(lat)))]]] for axis in (1, 2))
            up, across = (np.ma.median(np.ma.masked_invalid(np.hypot(*step))) if step.size else 1 for step in steps)
            aspect = float(up / across) if up and across else 1.0
        elif all(dim in grid.coords and "units" in grid.coords[dim].attrs for dim in FINE):
            axes = (grid.orient(grid.coords[dim]) for dim in FINE)
            ticks = [_ticks(a.values, lambda value, a=a: f"{value:g} {a.attrs['units']}") for a in axes]
        return cls(grid.shape, aspect, (ticks[0], ticks[1]), _coast(region))


class Panel(NamedTuple):
    title: str
    field: np.ndarray  # It has a value for each cell, or for each block of cells.
    scale: Scale
    place: MapAxes
    block: int = 1


def rain_scale(fields: Iterable[np.ndarray], label: str, level: float = 0.999) -> Scale:
    return Scale("YlGnBu", PowerNorm(0.5, 0, scale_limit(fields, level)), label, "max")


def plain_scale(fields: Iterable[np.ndarray], label: str, colours: str = "viridis") -> Scale:
    values = _finite(fields)
    low, top = np.quantile(values, (0, 0.995)) if len(values) else (0, 0)
    return Scale(colours, Normalize(low, top if top > low else low + 1), label, "max")


def centred_scale(fields: Iterable[np.ndarray], label: str, colours: str, most: float = np.inf) -> Scale:
    return Scale(colours, CenteredNorm(0, min(scale_limit(fields, 0.98), most)), label, "both")


def scale_limit(fields: Iterable[np.ndarray], level: float) -> float:
    """Returns a quantile of the absolute values, at which a colour scale can end."""
    values = np.abs(_finite(fields))
    return (float(np.quantile(values, level)) or float(values.max()) if len(values) else 0) or 1


def on_one_scale(fields: Mapping[str, np.ndarray], columns: int, scale: Scale, place: MapAxes) -> Figure:
    panels = [Panel(title, field, scale, place) for title, field in fields.items()]
    return draw([panels[start : start + columns] for start in range(0, len(panels), columns)])


def draw(rows: Sequence[Sequence[Panel]]) -> Figure:
    """Draws rows of maps above a colour bar for each scale. It places them itself, as Matplotlib's layout is slow."""
    panels, columns = [panel for row in rows for panel in row], max(map(len, rows))
    is_shared = all(panel.place is panels[0].place for panel in panels)
    gap = GAP if is_shared else LEFT + GAP
    across = (WIDTH - LEFT + gap) / max(columns, 3) - gap
    down = across * min(max(max(p.place.aspect * p.place.shape[0] / p.place.shape[1] for p in panels), 0.2), 1.5)
    step = down + TITLE * (1.6 + max(panel.title.count("\n") for panel in panels)) + (0 if is_shared else TICKS)
    width = LEFT + columns * (across + gap) - gap + 0.25
    figure = NotebookFigure(figsize=(width, len(rows) * step + TICKS + BAR))
    inches, images = np.tile(figure.get_size_inches(), 2), {}
    for number, row in enumerate(rows):
        for column, panel in enumerate(row):
            box = LEFT + column * (across + gap), BAR + TICKS + (len(rows) - 1 - number) * step, across, down
            is_lowest = all(len(lower) <= column for lower in rows[number + 1 :])
            axes = figure.add_axes(tuple(box / inches))
            images[id(panel.scale)] = (
                panel.scale,
                _map(axes, panel, not (is_shared and column), is_lowest or not is_shared),
            )
    room = (width - LEFT - 0.25 + gap) / len(images)
    length = min(room - gap - 0.2, 3.6)
    for number, (scale, image) in enumerate(images.values()):
        box = LEFT + number * room + (room - gap - length) / 2, BAR - 0.17, length, 0.11
        bar = figure.colorbar(
            image, figure.add_axes(tuple(box / inches)), orientation="horizontal", extend=scale.extend
        )
        bar.set_label(scale.label, fontsize=9, labelpad=2, parse_math=False)
        bar.set_ticks(_bar_ticks(scale.norm))
        bar.ax.xaxis.set_major_formatter("{x:g}")
        bar.ax.tick_params(labelsize=8)
    return figure


def readable(name: str) -> str:
    return name.replace("_", " ")


def _map(axes: Axes, panel: Panel, has_rows: bool, has_columns: bool) -> Any:
    place, (height, width) = panel.place, np.array(panel.field.shape) * panel.block - 0.5
    colours = mpl.colormaps[panel.scale.colours].with_extremes(bad="0.78")
    extent = -0.5, width, -0.5, height
    image = axes.imshow(panel.field, colours, panel.scale.norm, origin="lower", extent=extent, interpolation="none")
    if place.coast:
        axes.add_collection(mpl.collections.LineCollection(place.coast, colors="0.15", linewidths=0.5))
    drawn = axes.get_position(original=True).size * axes.figure.get_size_inches()  # type: ignore[union-attr]
    inches_a_cell = min(drawn[0] / place.shape[1], drawn[1] / (place.shape[0] * place.aspect))
    along = place.ticks[1]
    is_crowded = (np.abs(np.diff(along.places)) * inches_a_cell < 0.07 * max(map(len, along.labels))).any()
    shown = place.ticks[0], Ticks(along.places[::2], along.labels[::2]) if is_crowded else along
    for axis, ticks, is_shown in zip((axes.yaxis, axes.xaxis), shown, (has_rows, has_columns), strict=True):
        axis.set_ticks(*(ticks if is_shown else ([], [])), fontsize=7.5, parse_math=False)
    axes.set(xlim=(-0.5, place.shape[1] - 0.5), ylim=(-0.5, place.shape[0] - 0.5), aspect=place.aspect)
    axes.tick_params(length=2, pad=1.5)
    axes.set_title(readable(panel.title), fontsize=9, y=1, pad=4, parse_math=False)
    return image


def _bar_ticks(norm: Any) -> list[float]:
    low, top = norm.vmin, norm.vmax
    if not isinstance(norm, PowerNorm):
        return [tick for tick in MaxNLocator(4).tick_values(low, top) if low <= tick <= top]
    round_numbers = LogLocator(subs=(1, 2, 5)).tick_values(top / 100, top)
    return [0, *[tick for tick in round_numbers if top / 40 <= tick <= top][-4:]]


def _finite(fields: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([field[np.isfinite(field)] for field in fields])


def _edge(field: np.ndarray) -> np.ndarray:
    """Returns the first finite value in each column. Padding may have left the outer rows NaN."""
    return field[np.isfinite(field).argmax(axis=0), np.arange(field.shape[1])]


def _ticks(values: np.ndarray, label: Any) -> Ticks:
    cells = np.flatnonzero(np.isfinite(values))
    cells = cells[np.argsort(values[cells])]
    low, top = values[cells[0]], values[cells[-1]]
    margin = 0.06 * (top - low)  # Labels at the very ends would run into the next panel's.
    ticks = [
        tick for tick in MaxNLocator(5, steps=[1, 2, 5]).tick_values(low, top) if low + margin <= tick <= top - margin
    ] or [low]
    return Ticks(np.interp(ticks, values[cells], cells).tolist(), [label(round(float(tick), 6)) for tick in ticks])


def _degrees(sides: str) -> Any:
    def label(value: float) -> str:
        value = (value + 180) % 360 - 180
        return f"{abs(value):g}\N{DEGREE SIGN}{sides[value < 0] if value else ''}"

    return label


def _coast(region: Region) -> list[np.ndarray]:
    if "land_fraction" not in region.static_units or min(region.grid.shape) < 2:
        return []
    land = region.read_static({"land_fraction": region.static_units["land_fraction"]})[..., 0]
    if not np.nanmax(land, initial=0) > 2 * np.nanmin(land, initial=np.inf):
        return []
    (lines,) = Figure().add_subplot().contour(land, [np.nanmax(land) / 2]).allsegs
    return [line for line in lines if len(line) >= 8]  # Tiny lakes and islands would clutter the map.


def draw_products(source: Path, region: Region, products_of: Products, path: Path, fingerprint: str) -> None:
    """Draws a row for each of the first times and leads: the mean, the highest quantile, and two probabilities."""
    frame, leading = products_of.frame, products_of.leading
    place, restore = MapAxes.of(region, frame.grid), frame.grid.restore
    with xr.open_dataset(source, decode_timedelta=False) as products:
        groups = range(len(region) * frame.fields_per_time // products_of.members)[:MOST_ROWS]
        indices = [dict(zip(leading, products_of.place(group), strict=True)) for group in groups]
        cases = [products.isel(index) for index in indices]
        amounts = [{"mean": restore(case[MEAN].values)} for case in cases]
        for case, found in zip(cases, amounts, strict=True):
            if QUANTILES in case:
                found[f"{case['quantile'].values[-1]:.1%} quantile"] = restore(case[QUANTILES][-1].values)
        rain = rain_scale((field for found in amounts for field in found.values()), products[MEAN].units)
        probability = Scale("PuBu", Normalize(0, 1), "Probability", "neither")
        thresholds, rows = products["threshold"], []
        for index, case, found in zip(indices, cases, amounts, strict=True):
            when = frame.timeline.title(index)
            row = [Panel(f"{when}\n{title}", field, rain, place) for title, field in found.items()]
            for number in dict.fromkeys([0, len(thresholds) // 2]):
                title = f"{when}\n{thresholds.values[number]:g} {thresholds.units} or more"
                row.append(Panel(title, restore(case[EXCEEDANCE][number].values), probability, place))
            rows.append(row)
    with files.atomically(path) as partial:
        draw(rows).savefig(partial, format="png", dpi=150, metadata={"Source": fingerprint})
