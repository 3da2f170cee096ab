"""Opens providers' fields as lazy xarray arrays, and regrids such arrays."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from downscaling.cf import lazy
from downscaling.cf.axes import axis_attributes, find_grid, mapping_attributes, member_coordinate, member_order
from downscaling.cf.declaration import Declaration, declare
from downscaling.cf.times import HOUR, stamp, to_dates
from downscaling.cf.units import RAIN
from downscaling.errors import InputError
from downscaling.geometry.grids import GEOGRAPHIC, Grid, Pair, Rectilinear, Reduced, transform, wrap
from downscaling.geometry.regridding import regridder
from downscaling.limits import MOST_FIELDS, require_at_most
from downscaling.readers import catalogue
from downscaling.readers.archives import mention
from downscaling.readers.catalogue import Locations
from downscaling.readers.grib import HRAP
from downscaling.readers.netcdf import field_name
from downscaling.readers.records import Query, Record

Leads = tuple[float, float] | None


def open_rainfall(
    paths: Locations,
    *,
    variable: str | None = None,
    product: str | None = None,
    period_hours: float | None = None,
    units: str | None = None,
    leads: Leads = None,
) -> xr.DataArray:
    """Opens the rain of providers' files lazily, in mm/h, with NaN where there is no value.

    The result and the other arguments are as in `open_field`.

    Args:
        variable: The file's own name for its rain, if that is not a known one.
        units: The units of the rain, if the file gives none or wrong ones.
    """
    return open_declared(paths, RAIN, declare(variable, product, period_hours, units), leads)


def open_field(
    paths: Locations, name: str, *, product: str | None = None, leads: Leads = None, period_hours: float | None = None
) -> xr.DataArray:
    """Opens one field of providers' files lazily, as `(time, [input_member,] y, x)` with `lat` and `lon`.

    `time` is the end of each period, and `attrs["period_hours"]` its length, which is 0 for a snapshot. Where periods
    differ that is their mean, and the coordinate `period_hours` has each. Rows run south to north.

    Args:
        paths: Files, folders or patterns, which may be packed in any way; URLs of Zarr stores; or xarray objects.
        name: ECMWF's short name or the file's own, with any pressure level in hPa: `sp`, `u700`.
        product: What the values are, for a file that does not state its periods. The error lists the choices.
        leads: The shortest and the longest lead to use, in hours. Each time takes its latest forecast among those.
        period_hours: The period to keep, where files mix several. For a file that states none, it declares that
            each period is so long and ends at its time stamp.
    """
    return open_declared(paths, field_name(name), declare(None, product, period_hours), leads)


def open_declared(paths: Locations, name: str, declared: Declaration, leads: Leads = None) -> xr.DataArray:
    """Opens a field as `open_field` does. Its errors name the options in the form that `declared` gives."""
    files, query = catalogue.find_sources(paths), Query(frozenset([name]), declared=declared)
    records = [record for path in files for record in catalogue.scan(path, query)]
    if not records:
        raise catalogue.missing_field(files, name, declared)
    if name != RAIN and all(record.is_rain for record in records):
        records = [dataclasses.replace(record, name=RAIN) for record in records]
    records = [record for record in records if record.grid is HRAP] or records  # Stage IV's tars hold Alaska too.
    if len({record.member for record in records} - {""}) == 1:  # Only some formats label a lone member.
        records = [dataclasses.replace(record, member="") for record in records]
    if any(not one.doubt for one in records) and declared.period_hours:  # It chooses among files of several periods.
        records = [one for one in records if not (one.doubt and one.hours and one.hours != declared.period_hours)]
    if not (records := catalogue.settle(records)):
        raise InputError(f"{mention(files)} has no period: a running total needs a later one too. Give more steps.")
    return _as_array(_one_series(_whole_hours(records), leads, declared), mention(files))


def _as_array(records: Sequence[Record], source: str) -> xr.DataArray:
    first, members = records[0], sorted({record.member for record in records}, key=member_order)
    by_time = {record.end: record for record in records}
    require_at_most(len(by_time) * len(members), MOST_FIELDS, "pairs of a time and a member", source)
    found = {(record.end, record.member): record for record in records}
    table = np.array([[found.get((end, member)) for member in members] for end in by_time], object)
    hours = np.array([record.hours for record in by_time.values()])
    coords: dict[str, Any] = {"time": ("time", to_dates(list(by_time), first.calendar), {"standard_name": "time"})}
    coords |= {"period_hours": ("time", hours)} if np.ptp(hours) else {}
    if all(record.issued is not None for record in records):
        coords["lead_time"] = "time", [record.lead_hours for record in by_time.values()], {"units": "hours"}
    coords |= {"input_member": member_coordinate(members)} if len(members) > 1 else {}
    plane, order, grid = _coordinates(first.grid)
    dims = "time", *(["input_member"] if len(members) > 1 else []), *plane
    shape = *table.shape[: len(dims) - len(plane)], *first.grid.shape[-len(plane) :]
    read = functools.partial(_read, table if len(members) > 1 else table[:, 0], order, first.read_units, shape)
    attributes = {"units": first.read_units, "period_hours": float(hours.mean())}
    attributes |= {"grid_mapping": "crs"} if "crs" in grid else {}
    attributes |= {"scan_minutes": first.scan_minutes} if first.scan_minutes and not hours.any() else {}
    if first.is_along_grid and (wind := re.match(r"([uv])(\d|as$|$)", first.name)):
        attributes["standard_name"] = {"u": "x_wind", "v": "y_wind"}[wind[1]]
    return xr.Dataset({first.name: (dims, lazy.lazy(shape, np.float32, read), attributes)}, coords | grid)[first.name]


def regrid(field: xr.DataArray, like: xr.DataArray | xr.Dataset, method: str = "bilinear") -> xr.DataArray:
    """Returns `field` on the grid of `like`, by "bilinear", "nearest" or "conservative" weights that skip gaps."""
    if isinstance(like, xr.Dataset):
        arrays = sorted(
            like.values(), key=lambda array: array.name != RAIN
        )  # For a paired dataset this finds the fine grid.
        maps = (array for array in arrays if find_grid(array.coords.to_dataset(), array, "like"))
        like = next(maps, xr.DataArray(0).expand_dims(dict(like.sizes)).assign_coords(like.coords))
    (source, plane), (target, new_plane) = (_grid_of(array, what) for array, what in ((field, "field"), (like, "like")))
    to_grid, field = regridder(source, target, method), field.transpose(..., *plane)
    leading = field.shape[: -len(plane)]
    values = np.empty((*leading, *target.shape), np.result_type(field.dtype, np.float32))
    for place in np.ndindex(leading):
        values[place] = to_grid(field.variable[(*place, *to_grid.window[-len(plane) :])].values)
    old_crs, new_crs = ({k for k, c in a.coords.items() if "grid_mapping_name" in c.attrs} for a in (field, like))
    coords = {k: c.variable for k, c in field.coords.items() if not {*c.dims} & {*plane} and k not in old_crs}
    coords |= {k: c.variable for k, c in like.coords.items() if {*c.dims} & {*new_plane} or k in new_crs}
    attributes = {key: value for key, value in field.attrs.items() if key != "grid_mapping"}
    attributes |= {"grid_mapping": key for key in coords if "grid_mapping_name" in coords[key].attrs}  # noqa: B035
    values = values.reshape(*leading, *target.shape[-len(new_plane) :])
    return xr.DataArray(values, coords, (*field.dims[: len(leading)], *new_plane), field.name, attributes)


def _grid_of(array: xr.DataArray, what: str) -> tuple[Grid, tuple[Any, ...]]:
    if not (found := find_grid(array.coords.to_dataset(), array, what)):
        raise InputError(f"The argument {what!r} has no grid. Give it the coordinates lat and lon, or a grid mapping.")
    return found


def _whole_hours(records: list[Record]) -> list[Record]:
    """Returns the records with NaN for each hour of ERA5-Land's hourly series that lacks the hour before it."""

    def is_land(record: Record) -> bool:
        return record.kind == "running" and record.issued is None

    def blank(one: Record) -> Record:
        return dataclasses.replace(one, start=one.end - HOUR, before=None, load=lambda part: one.load(part) * np.nan)

    is_hourly = any(is_land(record) and record.before and record.hours == 1 for record in records)
    return [blank(record) if is_hourly and is_land(record) and record.hours > 1 else record for record in records]


def _one_series(records: list[Record], leads: Leads, declared: Declaration) -> list[Record]:
    """Returns the chosen records, which have one grid and calendar, and no periods of a member that overlap."""
    first = records[0]
    for record in records:
        if record.grid != first.grid:
            raise catalogue.different_grids(first, record)
        if record.calendar != first.calendar:
            raise InputError(f"{first.source} and {record.source} have different calendars. Open them separately.")
    kept = records if declared.period_hours is None else _of_length(records, declared.period_hours)
    if leads:
        timely = (record for record in kept if leads[0] <= (record.lead_hours or 0) <= leads[1])
        latest = {(one.end, one.member): one for one in sorted(timely, key=lambda one: one.issued or 0)}
        kept = sorted(latest.values(), key=lambda record: record.end)
    if not kept:
        lengths = ", ".join(f"{hours:g}" for hours in sorted({record.hours for record in records})[:10])
        raise InputError(
            f"Nothing in {first.source} has those leads and that period; it has periods of {lengths} hours. "
            "See it with 'python -m downscaling inspect'."
        )
    for a, b in itertools.pairwise(sorted(kept, key=lambda record: record.member)):
        if a.member == b.member and (b.start < a.end or a.end == b.end):
            raise InputError(
                f"The periods that end at {stamp(a.end, a.calendar)} in {a.source} and at "
                f"{stamp(b.end, b.calendar)} in {b.source} overlap. {_remedy_for_overlap(a, b, declared)}"
            )
    return kept


def _of_length(records: list[Record], hours: float) -> list[Record]:
    """Returns the records of so many hours. A running total counts whole too, as GEFS's 6 hours beside its 3."""
    wholes = [dataclasses.replace(one, start=one.before.start, before=None) for one in records if one.before]
    found = (record for record in [*wholes, *records] if np.isclose(record.hours, hours, rtol=1e-3))
    return sorted({(one.end, one.member, one.issued): one for one in found}.values(), key=lambda record: record.end)


def _remedy_for_overlap(a: Record, b: Record, declared: Declaration) -> str:
    if a.issued != b.issued and declared.prefix in ("", "--config.evaluate."):
        option = declared.option("leads", "LOW/HIGH") if declared.prefix else "leads=(LOW, HIGH)"
        return f"Choose one series, with {option}."
    if a.issued == b.issued and not np.isclose(a.hours, b.hours):
        return f"Choose one series, with {declared.option('period_hours', a.hours)} or {b.hours:g}."
    return f"Give only files whose periods follow each other{', or declare a shorter one' * bool(declared.hours)}."


def _coordinates(grid: Grid) -> tuple[tuple[str, ...], list[np.ndarray], dict[str, Any]]:
    """Returns the dimensions, the file's index of each row and column, and the coordinates."""
    names = [(name, axis_attributes(GEOGRAPHIC, axis)) for axis, name in enumerate(("lat", "lon"))]
    if isinstance(grid, Reduced):
        lon, lat = (part[0] for part in grid.centres())
        cells = {name: ("cell", values, attrs) for (name, attrs), values in zip(names, (lat, wrap(lon)), strict=True)}
        return ("cell",), [np.arange(grid.shape[1])], cells
    order, projected = [np.arange(side) for side in grid.shape], dict[str, Any]()
    if isinstance(grid, Rectilinear):
        x = grid.x
        if grid.crs == GEOGRAPHIC:
            x = wrap(x) if grid.is_cyclic else x + wrap(x.mean()) - x.mean()
        order = [np.argsort(grid.y), np.argsort(x)]
        axes = zip(("y", "x"), (np.sort(grid.y), np.sort(x).round(9)), strict=True)
        if grid.crs == GEOGRAPHIC:
            return ("y", "x"), order, {name: (*axis, attrs) for (name, attrs), axis in zip(names, axes, strict=True)}
        projected = {dim: (dim, values, axis_attributes(grid.crs, axis)) for axis, (dim, values) in enumerate(axes)}
        projected["crs"] = (), np.int32(0), mapping_attributes(grid.crs)

    @functools.lru_cache(1)  # A radar has millions of cells, and each of `lat` and `lon` comes with the other.
    def places(rows: tuple[int, ...], columns: tuple[int, ...]) -> Pair:
        cells = np.ix_(order[0][list(rows)], order[1][list(columns)])
        x, y = (np.broadcast_to(part, grid.shape)[cells] for part in grid.centres())
        lon, lat = transform(x, y, grid.crs, GEOGRAPHIC)
        return wrap(lon), lat

    def read(axis: int, key: lazy.Key) -> np.ndarray:
        return places(*map(tuple, lazy.indices(key, grid.shape)))[1 - axis].copy()

    for axis, (name, attrs) in enumerate(names):
        projected[name] = ("y", "x"), lazy.lazy(grid.shape, np.float64, functools.partial(read, axis)), attrs
    return ("y", "x"), order, projected


def _read(
    table: np.ndarray, order: list[np.ndarray], wanted_units: str, shape: tuple[int, ...], parts: lazy.Key
) -> np.ndarray:
    key = lazy.indices(parts, shape)
    records, cells = table[np.ix_(*key[: table.ndim])], [a[k] for a, k in zip(order, key[table.ndim :], strict=True)]
    result = np.full(tuple(map(len, key)), np.nan, np.float32)
    for place, record in np.ndenumerate(records) if result.size else ():
        if record:
            window = [slice(None), *(slice(part.min(), part.max() + 1) for part in cells)][-2:]
            values = record.convert(record.read(tuple(window)), wanted_units)
            for axis, part in enumerate(cells, -len(cells)):
                values = values.take(part - part.min(), axis)
            result[place] = values
    return result
