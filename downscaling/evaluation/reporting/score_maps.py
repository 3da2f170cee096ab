"""Maps of the regions, of an example and of the scores: figures 1 to 4 of Cooper et al."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from downscaling.cf import units
from downscaling.data.form import COARSE_RAIN
from downscaling.data.region import Region
from downscaling.evaluation.case_scores import LOG_OFFSET
from downscaling.evaluation.reporting import maps
from downscaling.evaluation.reporting.maps import Panel, Place, Scale
from downscaling.evaluation.scorecard import Scorecard

LOG_RAIN = f"log(r + {LOG_OFFSET:g} mm/h)"


def regions_figure(cards: Sequence[Scorecard], places: Sequence[Place]) -> Figure:
    """Each region's elevation, if all have one, and its observed mean rain."""
    rows, rain = [], [card.mean_rain * card.criteria.to_rate * 24 for card in cards]
    heights = [field for card in cards if (field := _elevation(card.region)) is not None]
    layers = [(rain, maps.rain_scale(rain, "Observed mean rain (mm/day)"))]
    for fields, scale in ([(heights, _elevation_scale(heights))] if len(heights) == len(cards) else []) + layers:
        rows.append([Panel(c.region.name, f, scale, p) for c, f, p in zip(cards, fields, places, strict=True)])
    if len(cards) == 1:
        return maps.draw([[panel for row in rows for panel in row]])
    return maps.draw([row[start : start + 4] for start in range(0, len(cards), 4) for row in rows])


def example_figure(card: Scorecard, place: Place, names: Sequence[str], predictors: Sequence[str]) -> Figure:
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


def crps_figure(card: Scorecard, place: Place, names: Sequence[str], reference: str) -> Figure:
    unit = card.region.rain_units
    rain = Panel("Observed mean rain", card.mean_rain, maps.rain_scale([card.mean_rain], f"Rain ({unit})"), place)
    return _against(card, place, names, reference, "crps", f"CRPS ({unit})", rain)


def log_crps_figure(card: Scorecard, place: Place, names: Sequence[str], reference: str) -> Figure:
    heights = _elevation(card.region)
    last = None if heights is None else Panel("Elevation", heights, _elevation_scale([heights]), place)
    return _against(card, place, names, reference, "log_crps", f"CRPS of {LOG_RAIN}", last)


def variogram_figure(card: Scorecard, place: Place, names: Sequence[str]) -> Figure:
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
    card: Scorecard, place: Place, names: Sequence[str], reference: str, metric: str, label: str, last: Panel | None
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
