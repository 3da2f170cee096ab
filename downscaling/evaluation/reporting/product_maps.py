"""A picture of a file of forecast products."""

from pathlib import Path

import xarray as xr
from matplotlib.colors import Normalize

from downscaling import files
from downscaling.data.region import Region
from downscaling.evaluation.reporting import maps
from downscaling.forecasting.products import CHANCES, MEAN, QUANTILES, Products

MOST_ROWS = 8


def draw_products(source: Path, region: Region, products_of: Products, path: Path, mark: str) -> None:
    """Draws a row for each of the first times and leads: the mean, the highest quantile, and two chances."""
    frame, leading = products_of.frame, products_of.leading
    place, restore = maps.Place.of(region, frame.grid), frame.grid.restore
    with xr.open_dataset(source, decode_timedelta=False) as products:
        groups = range(len(region) * frame.fields_per_time // products_of.members)[:MOST_ROWS]
        indices = [dict(zip(leading, products_of.place(group), strict=True)) for group in groups]
        cases = [products.isel(index) for index in indices]
        amounts = [{"mean": restore(case[MEAN].values)} for case in cases]
        for case, found in zip(cases, amounts, strict=True):
            if QUANTILES in case:
                found[f"{case['quantile'].values[-1]:.1%} quantile"] = restore(case[QUANTILES][-1].values)
        rain = maps.rain_scale((field for found in amounts for field in found.values()), products[MEAN].units)
        chance = maps.Scale("PuBu", Normalize(0, 1), "Probability", "neither")
        thresholds, rows = products["threshold"], []
        for index, case, found in zip(indices, cases, amounts, strict=True):
            when = frame.timeline.title(index)
            row = [maps.Panel(f"{when}\n{title}", field, rain, place) for title, field in found.items()]
            for number in dict.fromkeys([0, len(thresholds) // 2]):
                title = f"{when}\n{thresholds.values[number]:g} {thresholds.units} or more"
                row.append(maps.Panel(title, restore(case[CHANCES][number].values), chance, place))
            rows.append(row)
    with files.atomically(path) as partial:
        maps.draw(rows).savefig(partial, format="png", dpi=150, metadata={"Source": mark})
