"""A picture of a file of forecast products."""

import itertools
from pathlib import Path

import numpy as np
import xarray as xr
from matplotlib.colors import Normalize

from downscaling import files
from downscaling.data.region import Region
from downscaling.evaluation.reporting import maps
from downscaling.forecasting.products import CHANCES, MEAN, QUANTILES

MOST_ROWS = 8


def draw_products(source: Path, region: Region, path: Path, mark: str) -> None:
    """A row for each of the first times and leads: the mean, the highest quantile, and two chances."""
    place, restore = maps.Place.of(region), region.grid.restore
    with xr.open_dataset(source, decode_timedelta=False) as products:
        leading = {dim: size for dim, size in products[MEAN].sizes.items() if dim in ("time", "lead_time")}
        indices = list(itertools.islice(np.ndindex(*leading.values()), MOST_ROWS))
        cases = [products.isel(dict(zip(leading, index, strict=True))) for index in indices]
        amounts = [{"mean": restore(case[MEAN].values)} for case in cases]
        for case, found in zip(cases, amounts, strict=True):
            if QUANTILES in case:
                found[f"{case['quantile'].values[-1]:.1%} quantile"] = restore(case[QUANTILES][-1].values)
        rain = maps.rain_scale((field for found in amounts for field in found.values()), products[MEAN].units)
        chance = maps.Scale("PuBu", Normalize(0, 1), "Probability", "neither")
        thresholds, rows = products["threshold"], []
        for index, case, found in zip(indices, cases, amounts, strict=True):
            when = str(region.stamps[index[0]])[:16]
            if "lead_time" in leading:
                leads = list(dict.fromkeys(seconds for seconds, _ in region.first.case_labels))
                when += f" at {leads[index[1]] / 3600:g} h"
            row = [maps.Panel(f"{when}\n{title}", field, rain, place) for title, field in found.items()]
            for number in dict.fromkeys([0, len(thresholds) // 2]):
                title = f"{when}\n{thresholds.values[number]:g} {thresholds.units} or more"
                row.append(maps.Panel(title, restore(case[CHANCES][number].values), chance, place))
            rows.append(row)
    with files.atomically(path) as partial:
        maps.draw(rows).savefig(partial, format="png", dpi=150, metadata={"Source": mark})
