"""Describes what providers' files or a paired dataset hold, in words and in maps."""

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from downscaling.cf.declaration import Declaration
from downscaling.cf.times import stamp
from downscaling.cf.units import RAIN_UNITS
from downscaling.data.alignment import check_alignment, coarse_rain_among
from downscaling.data.paired import is_paired
from downscaling.data.region import Region, open_regions
from downscaling.data.schema import COARSE_RAIN, TARGET
from downscaling.errors import InputError
from downscaling.geometry.grids import GEOGRAPHIC, Grid, Rectilinear
from downscaling.geometry.regridding import regridder
from downscaling.readers import archives, catalogue, rasters, terrain
from downscaling.readers.records import RAINS, Query, Record
from downscaling.runtime import files

MOST_MAPS, CANDIDATES, MAP_SIDE = 12, 8, 300
SIGNATURE = "python -m downscaling inspect"


class Map(NamedTuple):
    title: str
    values: np.ndarray  # The rows run from south to north.
    extent: tuple[float, float, float, float] | None = None


def inspect(patterns: Sequence[str], declared: Declaration, output: Path | None) -> None:
    """Prints what the files hold, and draws maps of them in a PNG file."""
    paths = archives.find_files(patterns)
    output = output or Path(f"{files.safe_name(paths[0].name)}.png")
    files.require_format(output, ".png")
    with files.exclusively(output):
        if output.exists() and SIGNATURE.encode() not in output.read_bytes()[:300]:
            raise InputError(f"{output} exists, and 'inspect' did not write it. Choose another --output.")
        if is_paired(paths[0]):
            maps = [one for region in open_regions(paths, declared=declared, by_start=True) for one in _paired(region)]
        else:
            maps = _providers_files(paths, declared)
        if maps:
            with files.atomically(output) as partial:
                _figure(maps[:MOST_MAPS]).savefig(partial, format="png", dpi=110, metadata={"Software": SIGNATURE})
            print(f"Maps are in {output}.")


def _paired(region: Region) -> list[Map]:
    file = region.files[0]
    with contextlib.closing(file.dataset):
        period = "not stated" if file.period_hours is None else f"{file.period_hours:g} hours"
        print(f"{region.source}: {region.grid.describe()}, a factor of {region.grid.factor}.")
        print(f"{len(region):,} times from {region.stamps[0]} to {region.stamps[-1]}; the period is {period}.")
        for title, fields in ("Predictors", file.predictors), ("Static fields", file.static):
            print(f"{title}: {', '.join(f'{name} ({file.units_of(name)})' for name in fields) or 'none'}.")
        for dim, labels in file.cases.items():
            print(f"{dim}: {labels.values}.")
        sample, maps = region.random_subset(4 * CANDIDATES), []
        if file.has_target:
            targets = (rain for chunk in sample.chunks() for rain in chunk.targets())
            totals, gaps = np.array([(np.nansum(rain), np.isnan(rain).mean()) for rain in targets]).T
            print(f"In {len(sample)} of those times, {1 - gaps.mean():.0%} of the target is observed.")
            sample = sample[np.argsort(-totals)]
            maps.append(Map(f"{TARGET} ({RAIN_UNITS}), {sample.stamps[0]}", sample[:1].targets()[0, 0]))
        if file.has_target and (rain := coarse_rain_among(file.predictors)):
            print(check_alignment(region, rain))
        predictors = dict(sorted(file.predictors.items(), key=lambda item: item[0] != COARSE_RAIN))
        coarse = sample[:1].predictors(predictors)[0, 0]
        for fields, values in (predictors, coarse), (file.static, file.read_static(file.static)):
            maps += [Map(f"{name} ({units})", values[..., n]) for n, (name, units) in enumerate(fields.items())]
        return maps


def _providers_files(paths: Sequence[Path], declared: Declaration) -> list[Map]:
    series, maps = collections.defaultdict[tuple, list[Record]](list), []
    for path in paths:
        if (tiles := terrain.tiles_in(path)) and not any(map(rasters.is_dated, tiles)):
            maps += [found for tile in tiles for found in _tile(tile)]
            continue
        for record in catalogue.scan(path, Query(declared=declared)):
            series[record.name not in RAINS, record.name, record.grid, record.doubt].append(record)
    if not series and not maps:
        raise InputError(f"{paths[0]} holds no rain, and no other map that is read here. See docs/providers.md.")
    for (_, name, grid, doubt), found in sorted(series.items(), key=lambda item: item[0][:2]):
        if not (records := found if doubt else catalogue.settle(found)):
            doubt = "It is a running total, and gives no period without a later one."
        print(f"{name} ({found[0].read_units}): {grid}\n    {doubt or _describe_times(records)}")
        if len(maps) < MOST_MAPS and records and not (doubt and name in RAINS):
            maps.append(_quick_look(records, grid))
    return maps


def _describe_times(records: Sequence[Record]) -> str:
    def span(values: set[float]) -> str:
        return " to ".join(f"{value:g}" for value in dict.fromkeys([min(values), max(values)]))

    first, last, hours = records[0], records[-1], {record.hours for record in records}
    parts = [
        f"{len({record.end for record in records}):,} times, "
        f"{stamp(first.end, first.calendar)} to {stamp(last.end, last.calendar)}",
        f"ends of periods of {span(hours)} hours" if any(hours) else "snapshots",
        f"{first.calendar} calendar",
    ]
    if leads := {lead for record in records if (lead := record.lead_hours) is not None}:
        parts.append(f"leads of {span(leads)} hours")
    members = {record.member for record in records}
    return "; ".join(parts + [f"{len(members)} members"] * (len(members) > 1))


def _quick_look(records: Sequence[Record], grid: Grid) -> Map:
    """Returns a map in latitude and longitude, whatever the file's grid. For rain it is the wettest of a few."""
    lon, lat = grid.outline()
    extent = lon.min() - 1e-3, lon.max() + 1e-3, lat.min() - 1e-3, lat.max() + 1e-3
    view = Rectilinear(GEOGRAPHIC, np.linspace(*extent[2:], MAP_SIDE), np.linspace(*extent[:2], MAP_SIDE))
    to_grid = regridder(grid, view, "nearest")
    candidates = records[:: math.ceil(len(records) / CANDIDATES)] if records[0].name in RAINS else records[:1]
    record, values = max(
        ((r, to_grid(r.read(to_grid.window))) for r in candidates), key=lambda pair: np.nansum(pair[1])
    )
    return Map(f"{record.name} ({record.read_units}), {stamp(record.end, record.calendar)}", values, extent)


def _tile(blob: archives.Blob) -> Iterator[Map]:
    with rasters.open_raster(blob) as tile:
        grid = rasters.raster_grid(tile, blob.name)
        print(f"{blob.name}: a GeoTIFF of {tile.dtypes[0]}, {grid}.")
        values = tile.read(1, out_shape=(min(tile.height, MAP_SIDE), min(tile.width, MAP_SIDE)), masked=True)
        left, bottom, right, top = tile.bounds
        yield Map(Path(blob.name).name, values.astype(float).filled(np.nan)[::-1], (left, right, bottom, top))


def _figure(maps: Sequence[Map]) -> Figure:
    columns, rows = min(len(maps), 3), math.ceil(len(maps) / 3)
    figure = Figure(figsize=(5 * columns, 4 * rows), layout="constrained")
    for number, (title, values, extent) in enumerate(maps, 1):
        axes = figure.add_subplot(rows, columns, number, facecolor="0.8")
        axes.set_title(title, fontsize=10, parse_math=False)
        top = np.quantile(values[np.isfinite(values)], 0.999) if np.isfinite(values).any() else 1
        style: dict[str, Any] = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
        figure.colorbar(axes.imshow(values, "YlGnBu", vmax=top, extent=extent, **style), extend="max")
    return figure
