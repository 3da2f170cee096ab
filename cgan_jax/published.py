"""The figures in tables 2 to 7 of Cooper et al. (2023), and functions that recognise their regions and models."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from cgan_jax.settings import COOPER_MODEL
from downscaling.data.cooper_regions import CORNERS, SIDE
from downscaling.data.grid import NestedGrid
from downscaling.data.region import Region
from downscaling.evaluation.scorecard import Scorecard
from downscaling.evaluation.tables import OWN_INPUTS, Published
from downscaling.forecasting.model import Model

NOTE = (
    "Figures marked as published are those of Cooper et al. (2023), for 256 hours of 2020 (2021 in Portland). Their "
    "variogram score may count each pair of cells twice, and so be twice ours: compare its rankings, not its levels."
)

_N = None
# Each score and forecast has a figure for each of the four regions, in the order of `CORNERS`.
_IN_EVERY_REGION: dict[str, dict[str, tuple[float | None, ...]]] = {
    "crps": {
        "portland": (0.068, 0.106, 0.278, 0.231),
        "sioux_city": (0.069, 0.060, 0.137, 0.120),
        "washington": (0.064, 0.057, 0.113, 0.101),
        "uk": (0.083, 0.080, 0.139, 0.097),
        "uk_hres": (0.073, 0.060, 0.122, 0.096),
        "uk_hres_own_inputs": (_N, _N, _N, 0.086),
        "all_regions": (0.060, 0.058, 0.109, 0.098),
        "ifs_ensemble": (0.070, 0.060, 0.123, 0.098),
        "ifs_member": (0.102, 0.095, 0.188, 0.144),
        "ifs_hres": (0.101, 0.088, 0.185, 0.141),
        "bilinear": (0.096, 0.086, 0.181, 0.155),
        "quantile_mapping": (0.086, 0.088, 0.175, 0.162),
        "zeros": (0.097, 0.071, 0.147, 0.131),
    },
    "rmseem": {
        "portland": (0.341, 0.614, 1.074, 0.698),
        "sioux_city": (0.379, 0.601, 0.878, 0.518),
        "washington": (0.362, 0.581, 0.828, 0.447),
        "uk": (0.416, 0.622, 0.879, 0.429),
        "uk_hres": (0.405, 0.593, 0.853, 0.459),
        "all_regions": (0.349, 0.582, 0.816, 0.437),
        "ifs_ensemble": (0.385, 0.681, 0.921, 0.453),
        "bilinear": (0.349, 0.625, 0.881, 0.472),
        "zeros": (0.483, 0.634, 0.941, 0.509),
    },
    "ralsd": {
        "portland": (1.607, 5.524, 2.333, 4.792),
        "sioux_city": (1.144, 6.886, 1.026, 3.935),
        "washington": (4.659, 3.508, 1.427, 12.047),
        "uk": (4.665, 10.357, 7.066, 1.473),
        "uk_hres": (11.321, 5.595, 4.873, 0.792),
        "all_regions": (4.202, 1.377, 1.528, 5.223),
        "ifs_ensemble": (6.896, 7.621, 8.164, 15.042),
        "ifs_member": (5.407, 6.173, 7.285, 14.836),
        "ifs_hres": (3.445, 4.775, 5.672, 13.373),
        "bilinear": (5.860, 9.012, 7.775, 15.031),
    },
    "variogram": {
        "portland": (1.479, 2.377, 5.791, 4.928),
        "sioux_city": (1.511, 2.283, 4.313, 3.119),
        "washington": (1.360, 1.805, 3.762, 2.618),
        "uk": (2.027, 3.318, 4.675, 2.358),
        "uk_hres": (1.588, 1.761, 3.602, 2.197),
        "all_regions": (1.255, 1.921, 3.396, 2.321),
        "ifs_ensemble": (2.665, 2.752, 5.772, 2.046),
        "ifs_member": (1.714, 2.240, 4.343, 2.673),
        "ifs_hres": (1.786, 2.168, 4.417, 2.579),
        "bilinear": (1.581, 1.979, 3.883, 2.615),
    },
}
_METRICS = ("crps", "rmseem", "ralsd", "variogram", "ralsd_first_half", "ralsd_last_half")
# Tables 6 and 7 score each model in its own region.
_IN_OWN_REGION: dict[tuple[str, str], tuple[float | None, ...]] = {
    ("uk", "uk_gmted2010"): (0.0970, 0.459, 1.736, 2.357, _N, _N),
    ("uk", "uk_ifs_operational"): (0.0970, 0.432, 2.197, 2.336, _N, _N),
    ("portland", "portland"): (_N, _N, _N, _N, 1.800, 1.441),
    ("portland", "portland_repeat"): (0.064, 0.334, 2.055, 1.300, 2.363, 1.701),
    ("sioux_city", "sioux_city"): (_N, _N, _N, _N, 5.701, 7.951),
    ("sioux_city", "sioux_city_repeat"): (0.062, 0.585, 1.838, 2.333, 1.642, 2.109),
    ("washington", "washington"): (_N, _N, _N, _N, 1.165, 1.715),
    ("washington", "washington_repeat"): (0.112, 0.831, 3.206, 3.454, 2.478, 4.100),
    ("uk", "uk"): (_N, _N, _N, _N, 1.042, 2.011),
    ("uk", "uk_repeat"): (0.094, 0.419, 1.021, 2.271, 1.132, 1.018),
}


def published_figures(cards: Sequence[Scorecard], models: Mapping[str, Model]) -> tuple[Published, str]:
    """Returns the published figures to show beside ours, and a note. There are none unless a model matches theirs."""
    theirs: dict[str, str] = {}
    for name, model in models.items():
        theirs[name] = model_name(model, list(theirs.values()))
    theirs |= {name + OWN_INPUTS: model + OWN_INPUTS for name, model in theirs.items() if model}
    return {
        (card.region.name, name, metric): value
        for card in cards
        if any(map(theirs.get, card.models))
        for name in card.members
        for metric, value in _figures(card.region, theirs.get(name, "" if name in card.models else name)).items()
        if metric != "variogram" or card.criteria.block == 10
    }, NOTE


def _figures(region: Region, forecast: str) -> dict[str, float]:
    """Returns the published figures by metric. There are none unless the region is theirs, with real hourly mm/h."""
    place = _region_name(region.grid)
    if not place or region.is_synthetic or (region.period_hours, region.target.units) != (1, "mm/h"):
        return {}
    own = dict(zip(_METRICS, _IN_OWN_REGION.get((place, forecast), ()), strict=False))
    column = list(CORNERS).index(place)
    crossed = {m: rows[forecast][column] for m, rows in _IN_EVERY_REGION.items() if forecast in rows}
    return {metric: value for metric, value in (own | crossed).items() if value is not None}


def model_name(model: Model, taken: Collection[str]) -> str:
    """Returns the name of the published model that `model` reproduces, or "". A second match is the repeat run."""
    places = [_region_name(domain.grid) for domain in model.domains.values()]
    if model.history["description"] != COOPER_MODEL or not (places and all(places)):
        return ""
    if len(places) > 1:
        return "all_regions" if sorted(places) == sorted(CORNERS) else ""
    (dataset,) = model.domains
    name = dataset if dataset in ("uk_hres", "uk_gmted2010", "uk_ifs_operational") else places[0]
    return next((choice for choice in (name, f"{name}_repeat") if choice not in taken), "")


def _region_name(grid: NestedGrid) -> str:
    for name, (south, west) in CORNERS.items() if grid.bounds else ():
        if np.allclose(np.array(grid.bounds), (south, south + SIDE, west, west + SIDE), rtol=0, atol=0.5):
            return name
    return ""
