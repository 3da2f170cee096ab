"""Records as labelled arrays that read only what is asked of them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from downscaling.errors import InputError
from downscaling.geometry.meshes import GEOGRAPHIC, Mesh, Pair, Rectilinear, Reduced, transform, wrap
from downscaling.geometry.regridding import regridder
from downscaling.readers import catalogue
from downscaling.readers.archives import Paths, find_files, mention
from downscaling.readers.axes import axis_attributes, find_mesh, mapping_attributes
from downscaling.readers.cf import field_name
from downscaling.readers.grib import HRAP
from downscaling.readers.limits import MOST_FIELDS, require_at_most
from downscaling.readers.records import HOUR, RAIN, Query, Record, dates, stamp


def open_rainfall(
    paths: Paths,
    *,
    product: str | None = None,
    leads: tuple[float, float] | None = None,
    period_hours: float | None = None,
) -> xr.DataArray:
    """Any supported product's rain in mm/h, with NaN where there is no value. The rest is as in `open_field`."""
    return open_field(paths, RAIN, product=product, leads=leads, period_hours=period_hours)


def open_field(
    paths: Paths,
    name: str,
    *,
    product: str | None = None,
    leads: tuple[float, float] | None = None,
    period_hours: float | None = None,
) -> xr.DataArray:
    """One field of providers' files, lazily, as `(time, [input_member,] y, x)` with `lat` and `lon`.

    `time` is the end of each period, and `attrs["period_hours"]` its length, which is 0 for a snapshot. Where periods
    differ that is their mean, and the coordinate `period_hours` has each. Rows run south to north.

    Args:
        paths: Files, folders or patterns. They may be packed in any way.
        name: ECMWF's short name or the file's own, with any pressure level in hPa: `sp`, `u700`.
        product: For a file that cannot speak for itself; the error lists the choices.
        leads: The shortest and the longest lead to use, in hours. Each time takes its latest forecast among those.
        period_hours: The period to keep, where files mix several.
    """
    files, name, declared = find_files(paths), field_name(name), catalogue.product_name(product)
    query = Query(frozenset([name]), product=declared)
    records = [record for path in files for record in catalogue.scan(path, query)]
    records = [record for record in records if record.mesh is HRAP] or records  # Its tars also hold Alaska's grid.
    if len({record.member for record in records} - {""}) == 1:  # Only some formats label a lone member.
        records = [dataclasses.replace(record, member="") for record in records]
    records = catalogue.settle(records)
    if not records:
        raise catalogue.lacking(files, name, declared)
    return _as_array(_one_series(_whole_hours(records), leads, period_hours), mention(files))


def _as_array(records: Sequence[Record], source: str) -> xr.DataArray:
    first, members = records[0], sorted({record.member for record in records}, key=member_order)
    by_time = {record.end: record for record in records}
    require_at_most(len(by_time) * len(members), MOST_FIELDS, "pairs of a time and a member", source)
    found = {(record.end, record.member): record for record in records}
    table = np.array([[found.get((end, member)) for member in members] for end in by_time], object)
    hours = np.array([record.hours for record in by_time.values()])
    coords = {"time": time_coordinate(list(by_time), first.calendar)}
    coords |= {"period_hours": ("time", hours)} if np.ptp(hours) else {}
    if all(record.issued is not None for record in records):
        coords["lead_time"] = "time", [catalogue.lead_hours(record) for record in by_time.values()], {"units": "hours"}
    coords |= {"input_member": member_labels(members)} if len(members) > 1 else {}
    plane, order, grid = _coordinates(first.mesh)
    dims = "time", *(["input_member"] if len(members) > 1 else []), *plane
    read = functools.partial(_read, table if len(members) > 1 else table[:, 0], order, first.read_units)
    shape = *table.shape[: len(dims) - len(plane)], *first.mesh.shape[-len(plane) :]
    attributes = {"units": first.read_units, "period_hours": float(hours.mean())} | (
        {"grid_mapping": "crs"} if "crs" in grid else {}
    )
    return xr.Dataset({first.name: (dims, _lazy(shape, np.float32, read), attributes)}, coords | grid)[first.name]


def regrid(field: xr.DataArray, like: xr.DataArray | xr.Dataset, method: str = "bilinear") -> xr.DataArray:
    """`field` on the grid of `like`, by "bilinear", "nearest" or "conservative" weights, which leave gaps out."""
    if isinstance(like, xr.Dataset):
        arrays = sorted(like.values(), key=lambda array: array.name != RAIN)  # A paired dataset's is its fine grid.
        maps = (array for array in arrays if _find_mesh(array, "like"))
        like = next(maps, xr.DataArray(0).expand_dims(dict(like.sizes)).assign_coords(like.coords))
    (source, plane), (target, new_plane) = (_mesh_of(array, what) for array, what in ((field, "field"), (like, "like")))
    move, field = regridder(source, target, method), field.transpose(..., *plane)
    leading = field.shape[: -len(plane)]
    values = np.empty((*leading, *target.shape), np.result_type(field.dtype, np.float32))
    for place in np.ndindex(leading):
        values[place] = move(field.variable[(*place, *move.window[-len(plane) :])].values)
    coords = {
        key: c.variable
        for key, c in field.coords.items()
        if not {*c.dims} & {*plane} and "grid_mapping_name" not in c.attrs
    }
    coords |= {
        key: c.variable for key, c in like.coords.items() if {*c.dims} & {*new_plane} or "grid_mapping_name" in c.attrs
    }
    attributes = {key: value for key, value in field.attrs.items() if key != "grid_mapping"}
    attributes |= {"grid_mapping": key for key in coords if "grid_mapping_name" in coords[key].attrs}  # noqa: B035
    shape = *leading, *target.shape[-len(new_plane) :]
    return xr.DataArray(
        values.reshape(shape), coords, (*field.dims[: len(leading)], *new_plane), field.name, attributes
    )


def time_coordinate(times: Sequence[int], calendar: str) -> Any:
    if calendar == "standard" and max(map(abs, times)) < 2**63 / 1e9:
        return np.array(times, "M8[s]").astype("M8[ns]")
    return dates(np.array(times), calendar)


def member_order(member: str) -> tuple[int, str]:
    return len(member), member


def member_labels(members: Sequence[str]) -> np.ndarray:
    return np.array(members, int if all(member.isdigit() for member in members) else str)


def _find_mesh(array: xr.DataArray, what: str) -> tuple[Mesh, tuple[Any, ...]] | None:
    mappings = [key for key, coord in array.coords.items() if "grid_mapping_name" in coord.attrs]
    return find_mesh(
        array.coords.to_dataset(), array.assign_attrs(grid_mapping=mappings[0]) if mappings else array, what
    )


def _mesh_of(array: xr.DataArray, what: str) -> tuple[Mesh, tuple[Any, ...]]:
    if not (found := _find_mesh(array, what)):
        raise InputError(f"The argument {what!r} has no grid. Give it the coordinates lat and lon, or a grid mapping.")
    return found


def _whole_hours(records: list[Record]) -> list[Record]:
    """In ERA5-Land's hourly series, an hour that lacks the one before it has no value."""
    is_land = [record.kind == "running" and record.issued is None for record in records]
    if not any(record.before and record.hours == 1 for record in itertools.compress(records, is_land)):
        return records

    def blank(record: Record) -> Record:
        return dataclasses.replace(
            record, start=record.end - HOUR, before=None, load=lambda window: record.load(window) * np.nan
        )

    return [
        blank(record) if land and record.hours > 1 else record for record, land in zip(records, is_land, strict=True)
    ]


def _one_series(records: list[Record], leads: tuple[float, float] | None, period_hours: float | None) -> list[Record]:
    """On one grid and calendar, with no two periods of a member that overlap."""
    first = records[0]
    for record in records:
        if record.mesh != first.mesh:
            raise catalogue.different_grids(first, record)
        if record.calendar != first.calendar:
            raise InputError(f"{first.source} and {record.source} have different calendars. Open them apart.")
    kept = [record for record in records if period_hours is None or np.isclose(record.hours, period_hours)]
    if leads:
        timely = (record for record in kept if leads[0] <= (catalogue.lead_hours(record) or 0) <= leads[1])
        latest = {
            (record.end, record.member): record for record in sorted(timely, key=lambda record: record.issued or 0)
        }
        kept = sorted(latest.values(), key=lambda record: record.end)
    if not kept:
        raise InputError(
            f"Nothing in {first.source} has those leads and that period. See it with 'python -m downscaling inspect'."
        )
    for a, b in itertools.pairwise(sorted(kept, key=lambda record: record.member)):
        if a.member == b.member and (b.start < a.end or a.end == b.end):
            remedy = "leads=(LOW, HIGH)" if a.issued != b.issued else f"period_hours={a.hours:g} or {b.hours:g}"
            raise InputError(
                f"The periods that end at {stamp(a.end, a.calendar)} in {a.source} and at "
                f"{stamp(b.end, b.calendar)} in {b.source} overlap. Choose one series, with {remedy}."
            )
    return kept


def _coordinates(mesh: Mesh) -> tuple[tuple[str, ...], list[np.ndarray], dict[str, Any]]:
    """The dimensions, the file's index of each row and column, and the coordinates."""
    names = [(name, axis_attributes(GEOGRAPHIC, axis)) for axis, name in enumerate(("lat", "lon"))]
    if isinstance(mesh, Reduced):
        lon, lat = (part[0] for part in mesh.centres())
        cells = {name: ("cell", values, attrs) for (name, attrs), values in zip(names, (lat, wrap(lon)), strict=True)}
        return ("cell",), [np.arange(mesh.shape[1])], cells
    order, grid = [np.arange(side) for side in mesh.shape], dict[str, Any]()
    if isinstance(mesh, Rectilinear):
        x = mesh.x
        if mesh.crs == GEOGRAPHIC:
            x = wrap(x) if mesh.is_cyclic else x + wrap(x.mean()) - x.mean()
        order = [np.argsort(mesh.y), np.argsort(x)]
        axes = zip(("y", "x"), (np.sort(mesh.y), np.sort(x).round(9)), strict=True)
        if mesh.crs == GEOGRAPHIC:
            return ("y", "x"), order, {name: (*axis, attrs) for (name, attrs), axis in zip(names, axes, strict=True)}
        grid = {dim: (dim, values, axis_attributes(mesh.crs, axis)) for axis, (dim, values) in enumerate(axes)}
        grid["crs"] = (), np.int32(0), mapping_attributes(mesh.crs)

    @functools.lru_cache(1)  # A radar has millions of cells, and each of `lat` and `lon` comes with the other.
    def places(rows: tuple[int, ...], columns: tuple[int, ...]) -> Pair:
        cells = np.ix_(order[0][list(rows)], order[1][list(columns)])
        x, y = (np.broadcast_to(part, mesh.shape)[cells] for part in mesh.centres())
        return transform(x, y, mesh.crs, GEOGRAPHIC)

    def read(axis: int, key: list[np.ndarray]) -> np.ndarray:
        return places(*map(tuple, key))[1 - axis].copy()

    for axis, (name, attrs) in enumerate(names):
        grid[name] = ("y", "x"), _lazy(mesh.shape, np.float64, functools.partial(read, axis)), attrs
    return ("y", "x"), order, grid


def _read(table: np.ndarray, order: list[np.ndarray], wanted_units: str, key: list[np.ndarray]) -> np.ndarray:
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


def _lazy(shape: tuple[int, ...], dtype: Any, read: Callable[[list[np.ndarray]], np.ndarray]) -> Any:
    return indexing.LazilyIndexedArray(_Array(shape, np.dtype(dtype), read))


class _Array(BackendArray):
    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, read: Callable[[list[np.ndarray]], np.ndarray]) -> None:
        self.shape, self.dtype, self._read = shape, dtype, read

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._outer)

    def _outer(self, key: tuple[Any, ...]) -> np.ndarray:
        picked = [np.arange(side)[part] for side, part in zip(self.shape, key, strict=True)]
        return self._read([np.atleast_1d(part) for part in picked]).reshape([len(part) for part in picked if part.ndim])

    def __deepcopy__(self, memo: Any) -> "_Array":
        return self  # It cannot change.
