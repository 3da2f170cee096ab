"""Reads NetCDF files, Zarr stores and xarray objects as `cf` interprets them, and the Met Office's PP by iris."""

import dataclasses
import functools
import itertools
import math
import re
import tempfile
import uuid
import warnings
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from downscaling.cf import axes, lazy, opening, providers, units
from downscaling.cf.declaration import Declaration
from downscaling.cf.periods import Periods, find_periods
from downscaling.cf.times import DAY, Times, find_times
from downscaling.cf.units import RAIN
from downscaling.errors import InputError
from downscaling.geometry.grids import Grid
from downscaling.geometry.regridding import WHOLE, Window
from downscaling.limits import LONGEST_AXIS, MOST_FIELDS, MOST_SERIES, require_at_most, require_shape
from downscaling.readers.archives import Blob, on_disk
from downscaling.readers.records import RAINS, Query, Record, at_pressure, import_optional

NAMES = providers.NAMES | dict.fromkeys(["pr", "precip", "precipitationCal"], RAIN) | {"prc": "cp"}
NAMES |= {"ua": "u", "va": "v", "ta": "t", "hus": "q", "x_wind": "u", "y_wind": "v", "air_temperature": "t"}
NAMES |= {"eastward_wind": "u", "northward_wind": "v"}
ALONG_GRID = ("x_wind", "y_wind", "grid_eastward_wind", "grid_northward_wind")


class OpenDataset:
    """An xarray object or the URL of a Zarr store, which is interpreted like a NetCDF file called `name`."""

    def __init__(self, given: xr.Dataset | xr.DataArray | str, name: str) -> None:
        self.name, self.url, self.token = name, given if isinstance(given, str) else "", uuid.uuid4().hex
        advice = "Check that it can be reached, and that fsspec's package for any URL is installed."
        self.reading = functools.partial(opening.explained, f"Cannot read {name}", advice)
        self.series = functools.cache(functools.partial(_series.__wrapped__, self, ""))  # A global cache would keep it.
        with self.reading(), warnings.catch_warnings(action="ignore"):
            if isinstance(given, str):
                given = xr.open_dataset(given, engine="zarr", decode_cf=False, create_default_indexes=False)
            self.raw = given.to_dataset(name=given.name or RAIN) if isinstance(given, xr.DataArray) else given
            require_at_most(sum(self.raw.sizes.values()), LONGEST_AXIS, "entries along its dimensions", name)
            fields = {key: _read_by_chunk(field.variable) for key, field in self.raw.items()}
            self.dataset = opening.decoded(self.raw.assign(fields), name)

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.url, self.token)


@functools.lru_cache(8)
def _reopen(url: str, token: str) -> OpenDataset:
    """Opens a store in a worker, once for each job. The store may have changed since a job with another token."""
    return OpenDataset(url, url)


def _read_by_chunk(field: xr.Variable) -> xr.Variable:
    """Returns the same values, so that a chunk of several maps is fetched only if it is needed, and only once."""
    is_computed = "original_shape" not in field.encoding  # If so, Dask computes a whole chunk to give any part.
    chunks = field.encoding.get("preferred_chunks") or {d: max(n) for d, n in field.chunksizes.items() if is_computed}
    if field._in_memory or math.prod(chunks.get(dim, 1) for dim in field.dims[:-2]) == 1:
        return field
    plain = lazy.computed(field, lambda key: field[key].values)
    plain.encoding["preferred_chunks"] = chunks
    cached = lazy.quick_to_read(plain, field.dims)  # It joins chunks only along the dimensions that are not named.
    del cached.encoding["preferred_chunks"]
    return cached


@dataclasses.dataclass(frozen=True)
class _Maps:
    """The maps of one variable at one level and for one member. It holds no open file."""

    blob: Blob | OpenDataset
    kind: str
    name: Hashable
    plane: tuple[Hashable, ...]  # The dimensions of a map.
    along: dict[Hashable, int]  # The sizes of the dimensions of time, along which the maps are numbered.
    place: dict[Hashable, int]  # The index in each other dimension.
    is_rain: bool
    hides_zeros: bool = False

    def __call__(self, number: int, window: Window = WHOLE) -> np.ndarray:
        time = dict(zip(self.along, np.unravel_index(number, tuple(self.along.values())), strict=True))
        index = self.place | time | dict(zip(self.plane[::-1], window[::-1], strict=False))
        with self.blob.reading():
            dataset = _dataset(self.blob, self.kind)
            field = dataset.variables[self.name].isel(index, missing_dims="ignore")
            require_shape(field.shape, self.blob.name)
            field = field.load()
            if "expver" in field.dims:  # The final version is used, or else the preliminary one, but never their sum.
                versions = (field.isel(expver=n) for n in np.argsort(dataset["expver"].values))
                field = functools.reduce(lambda final, other: final.fillna(other), versions)
            values = np.atleast_2d(field.transpose(*self.plane).values.astype(float))
        # In one map of another field a lone high value may be real, such as the first sunlight at dawn.
        fill_values = opening.RAIN_FILL_VALUES if self.is_rain else opening.LOW_FILL_VALUES
        opening.require_declared_gaps(values, f"{self.name!r} in {self.blob.name}", fill_values)
        if self.is_rain and (trace := opening.trace_of(dataset[self.name])):
            values[np.abs(values) <= trace] = 0
        return np.where(values == 0, np.nan, values) if self.hides_zeros else values


class _Timing(NamedTuple):
    """The times and the status of each map of a variable."""

    starts: np.ndarray
    ends: np.ndarray
    issued: np.ndarray | None = None
    is_preliminary: np.ndarray | None = None
    is_filled: np.ndarray | bool = True


class _Series(NamedTuple):
    template: Record
    timing: _Timing
    maps: _Maps


def scan(blob: Blob | OpenDataset, query: Query, kind: str = "") -> Iterator[Record]:
    find_series = blob.series if isinstance(blob, OpenDataset) else functools.partial(_series, blob, kind)
    found, count = [], 0
    for series in find_series(query.names, query.declared):
        timing = series.timing
        is_wanted = timing.is_filled & (timing.ends >= query.span[0]) & (timing.starts <= query.span[1])
        found.append((series, numbers := np.flatnonzero(is_wanted)[: query.most_times].copy()))
        require_at_most(count := count + len(numbers), MOST_FIELDS, "or more fields", blob.name)
    for (template, timing, maps), numbers in found:
        for number in numbers.tolist():
            yield dataclasses.replace(
                template,
                start=int(timing.starts[number]),
                end=int(timing.ends[number]),
                issued=None if timing.issued is None else int(timing.issued[number]),
                is_preliminary=timing.is_preliminary is not None and bool(timing.is_preliminary[number]),
                load=functools.partial(maps, number),
            )


def field_name(text: str) -> str:
    """Returns a provider's name for a field as it is known here: "tp" is "precipitation", and "ua850" is "u850"."""
    stem = text.strip().rstrip("0123456789")
    return NAMES.get(stem, stem) + text.strip().removeprefix(stem)


def _dataset(blob: Blob | OpenDataset, kind: str) -> xr.Dataset:
    return blob.dataset if isinstance(blob, OpenDataset) else _open(blob, kind)[0]


@functools.lru_cache(8)
def _open(blob: Blob, kind: str) -> tuple[xr.Dataset, Any]:
    """Returns the dataset, with the file that must live as long as it does."""
    local = _from_pp(blob) if kind == "pp" else on_disk(blob)
    dataset = opening.open_decoded(Path(local.name), blob.name)
    for coord in dataset.coords.values():
        require_shape(coord.shape, blob.name)
    return dataset, local


close_files = _open.cache_clear  # A file is opened again if it is still needed.


def _from_pp(blob: Blob) -> Any:
    iris, file = import_optional("iris", "pp", f"Reading {blob.name}"), tempfile.NamedTemporaryFile(suffix=".nc")  # noqa: SIM115
    with warnings.catch_warnings(action="ignore"):
        try:
            cubes = iris.load(on_disk(blob).name)
            for cube in cubes:
                cube.data  # noqa: B018 Reading it now tells a missing unpacker from a failed write.
        except Exception as error:  # Iris raises many kinds of error.
            if "mo_pack" in str(error):
                raise InputError(f"{blob.name} is packed, which needs mo_pack. Install it from conda-forge.") from error
            raise
        iris.save(cubes, file.name)
    return file


@functools.lru_cache(16)  # A month's file is read for many days.
def _series(blob: Blob | OpenDataset, kind: str, names: frozenset[str] | None, declared: Declaration) -> list[_Series]:
    with blob.reading():
        dataset, found, query = _dataset(blob, kind), list[_Series](), Query(names)
        fields = [key for key, field in dataset.items() if field.size and field.ndim and field.dtype.kind in "iuf"]
        try:
            rain = units.find_rain(dataset, fields, declared, blob.name)
        except InputError:
            if names and RAIN in names:
                raise
            rain = None
        for key in fields:
            for name in _wanted_names(dataset[key], key == rain, names):
                if grid := axes.find_grid(dataset, dataset[key], blob.name):
                    maps = _Maps(blob, kind, key, grid[1], {}, {}, key == rain or name in RAINS)
                    found += _series_of(dataset, maps, name, grid[0], declared)
                elif name == RAIN and names:
                    raise InputError(
                        f"{key!r} in {blob.name} is on no grid that can be placed on the Earth. Give it latitudes and "
                        "longitudes in degrees_north and degrees_east, or projected axes and a grid mapping."
                    )
        return [series for series in found if query.wants(series.template.name)]


def _wanted_names(field: xr.DataArray, is_the_rain: bool, wanted: frozenset[str] | None) -> list[str]:
    """Returns those of a variable's names that are wanted. Only the file's rain is ever called "precipitation"."""
    own = field_name(str(field.name))
    if own == RAIN and not is_the_rain:
        own = f"{field.name}_statistic" if field.name == RAIN else str(field.name)
    names = dict.fromkeys([RAIN, own] if is_the_rain else [own])
    if wanted is None:
        return list(names)[:1]
    return [name for name in names if any(re.fullmatch(rf"{re.escape(name)}[\d.]*(hPa)?", one) for one in wanted)]


def _series_of(dataset: xr.Dataset, maps: _Maps, name: str, grid: Grid, declared: Declaration) -> Iterator[_Series]:
    field, source = dataset[maps.name], maps.blob.name
    times = find_times(dataset, source, field.dims)
    along = dict(times.stamps.sizes) if times else {}
    others = [dim for dim in field.dims if dim not in (*maps.plane, *along, "expver")]
    require_at_most(math.prod(field.sizes[dim] for dim in others), MOST_SERIES, "levels and members", source)
    levels, labels = axes.find_levels(field), axes.find_members(dataset, field)
    timing, meaning = _timed(maps, times, declared, name)
    labelled = [dim for choices in (levels, labels) for dim in next(iter(choices.values()))]
    if times and (extra := [dim for dim in others if dim not in labelled and field.sizes[dim] > 1]):
        meaning["doubt"] = f"{field.name!r} in {source} has the dimensions {extra}. Select one entry of each."
    if name == RAIN and not units.rain_kind(meaning["units"]):
        meaning["doubt"] = units.ask_for_units(field, declared, source)
    # Below ground, the Unified Model's pressure levels hold 0.
    is_unified = "um_stash_source" in field.attrs or re.search("Unified Model|UKCP", str(dataset.attrs.get("source")))
    meaning["is_along_grid"] = bool({field.name, field.attrs.get("standard_name")} & set(ALONG_GRID))
    meaning["scan_minutes"] = max(int(field.attrs.get("scan_minutes", 0)), 0)  # `open_rainfall` sets it for radar.
    meaning["model"] = tuple(axes.model_names(dataset.attrs).items())
    for (level, at_level), (member, of_member) in itertools.product(levels.items(), labels.items()):
        place = dict.fromkeys(others, 0) | at_level | of_member
        own = dataclasses.replace(maps, along=along, place=place, hides_zeros=bool(is_unified and level))
        meaning |= {"name": at_pressure(name, level), "member": member, "load": functools.partial(own, 0)}
        yield _Series(Record(start=0, end=0, grid=grid, source=source, is_stated=False, **meaning), timing, own)


def _timed(maps: _Maps, times: Times | None, declared: Declaration, name: str) -> tuple[_Timing, dict[str, Any]]:
    """Returns the times of a variable's maps, and what their records have in common."""
    dataset, source, is_the_rain = _dataset(maps.blob, maps.kind), maps.blob.name, maps.is_rain and name != "cp"
    field = dataset[maps.name]
    declared = declared if is_the_rain else dataclasses.replace(declared, units="")
    if times is None:
        doubt = f"{field.name!r} in {source} has no dates. Give it a coordinate 'time' with CF units and calendar."
        meaning = {"units": units.rain_units(field, declared), "doubt": doubt}
        return _Timing(np.zeros(1, int), np.zeros(1, int)), meaning
    is_rain = maps.is_rain or units.resembles_rain(field)
    periods = find_periods(dataset, [field.name], times, declared, source, is_rain=is_rain)
    meaning = {"units": periods.units, "kind": periods.kind, "calendar": times.calendar, "doubt": periods.doubt}
    stamps, is_preliminary = times.stamps.values.ravel(), None
    if "expver" in field.coords and "expver" not in field.dims and providers.is_from_ecmwf(dataset, field):
        is_preliminary = field["expver"].variable.set_dims(times.stamps.sizes).values.astype(int).ravel() == 5
    # The ARCO store has room for times that it does not hold yet.
    ends = (("valid_time_start", "0001-01-01"), ("valid_time_stop", "9999-12-31"))
    first, last = (np.datetime64(str(dataset.attrs.get(key, usual))[:10]).astype(int) for key, usual in ends)
    is_filled = (stamps // DAY >= first) & (stamps // DAY <= last) if "valid_time_start" in dataset.attrs else True
    timing = _Timing(periods.starts.ravel(), periods.ends.ravel(), _issued(times, periods), is_preliminary, is_filled)
    return timing, meaning | {"is_rain": is_the_rain}


def _issued(times: Times, periods: Periods) -> np.ndarray | None:
    """Returns the start of each map's forecast. A series that was put together from many forecasts counts as none."""
    if times.starts is None or times.leads is None or periods.is_analysis or times.calendar != "standard":
        return None
    is_stitched = times.run_dim is None and len(times.dims) == 1 and np.ptp(times.leads.values)
    return None if is_stitched and periods.kind != "running" else times.starts.values.ravel()
