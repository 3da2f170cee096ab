"""NetCDF and Zarr: ERA5, IMERG, UKCP18, CORDEX and CMIP. The Met Office's PP comes here through iris."""

import dataclasses
import functools
import itertools
import math
import re
import tempfile
import warnings
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import netCDF4
import numpy as np
import xarray as xr

from downscaling.data import units
from downscaling.data.form import MEMBER_DIMS
from downscaling.data.opening import require_whole
from downscaling.data.reading import LOW_MARKS, require_declared_gaps
from downscaling.errors import InputError
from downscaling.geometry.meshes import Mesh
from downscaling.geometry.regridding import WHOLE, Window
from downscaling.readers import ecmwf, limits
from downscaling.readers.archives import Blob, on_disk
from downscaling.readers.axes import find_mesh
from downscaling.readers.cf_times import Context, Timing, find_time, find_timing
from downscaling.readers.records import RAIN, Query, Record, at_pressure, optional

NAMES = ecmwf.NAMES | dict.fromkeys(["pr", "precip", "precipitationCal"], RAIN) | {"prc": "cp"}
NAMES |= {"ua": "u", "va": "v", "ta": "t", "hus": "q", "x_wind": "u", "y_wind": "v", "air_temperature": "t"}
NAMES |= {"eastward_wind": "u", "northward_wind": "v"}
RAIN_STANDARD_NAMES = (
    "precipitation_flux",
    "lwe_precipitation_rate",
    "lwe_thickness_of_precipitation_amount",
    "precipitation_amount",
)
ALONG_GRID = ("x_wind", "y_wind", "grid_eastward_wind", "grid_northward_wind")
MEMBER_ATTRIBUTES = ("variant_label", "driving_variant_label", "driving_model_ensemble_member")
MOST_SERIES = 10**5  # Of one variable: its levels times its members.


@dataclasses.dataclass(frozen=True)
class _Maps:
    """One variable at one level and for one member. It holds no open file."""

    blob: Blob
    kind: str
    name: Hashable
    plane: tuple[Hashable, ...]  # The dimensions of a map,
    along: tuple[Hashable, ...]  # and of time.
    place: dict[Hashable, int]  # In the others.
    hides_zeros: bool = False

    def __call__(self, number: int, window: Window = WHOLE) -> np.ndarray:
        index = self.place | dict.fromkeys(self.along, number) | dict(zip(self.plane[::-1], window[::-1], strict=False))
        with self.blob.reading():
            dataset = _open(self.blob, self.kind)[0]
            field = dataset.variables[self.name].isel(index)
            limits.require_shape(field.shape, self.blob.name)
            field = field.load()
            if "expver" in field.dims:  # The final version, or else the preliminary one; never their sum.
                versions = (field.isel(expver=n) for n in np.argsort(dataset["expver"].values))
                field = functools.reduce(xr.Variable.fillna, versions)
            values = np.atleast_2d(field.transpose(*self.plane).values.astype(float))
        # In one map a lone high value may be real, such as the first cell of the dawn.
        require_declared_gaps(values, f"{self.name!r} in {self.blob.name}", LOW_MARKS)
        return np.where(values == 0, np.nan, values) if self.hides_zeros else values


class _Series(NamedTuple):
    template: Record
    timing: Timing
    maps: _Maps


def scan(blob: Blob, query: Query, kind: str) -> Iterator[Record]:
    found, count = [], 0
    for series in _series(blob, kind, query.names, query.product):
        timing = series.timing
        is_wanted = timing.is_valid & (timing.ends >= query.span[0]) & (timing.starts <= query.span[1])
        found.append((series, numbers := np.flatnonzero(is_wanted)[: query.most_times].copy()))
        limits.require_at_most(count := count + len(numbers), limits.MOST_FIELDS, "or more fields", blob.name)
    for (template, timing, maps), numbers in found:
        for number in numbers.tolist():
            yield dataclasses.replace(
                template,
                start=int(timing.starts[number]),
                end=int(timing.ends[number]),
                is_preliminary=number in timing.preliminary,
                load=functools.partial(maps, number),
            )


def field_name(text: str) -> str:
    """A provider's name for a field, as it is known here: "tp" is "precipitation", and "ua850" is "u850"."""
    stem = text.strip().rstrip("0123456789")
    return NAMES.get(stem, stem) + text.strip().removeprefix(stem)


@functools.lru_cache(8)
def _open(blob: Blob, kind: str) -> tuple[xr.Dataset, Any]:
    """With the file that must live as long as it does."""
    local = _from_pp(blob) if kind == "pp" else on_disk(blob)
    if kind == "netcdf3":
        require_whole(Path(local.name))
    options, lengths = _look_into_zarr(local.name) if kind == "zarr" else _look_into_netcdf(local.name)
    # xarray reads every dimension's coordinate at once.
    limits.require_at_most(sum(lengths), limits.LONGEST_AXIS, "entries along its dimensions", blob.name)
    dataset = xr.open_dataset(local.name, decode_times=False, decode_timedelta=False, cache=False, **options)
    for coord in dataset.coords.values():
        limits.require_shape(coord.shape, blob.name)
    return dataset, local


def _look_into_netcdf(path: str) -> tuple[dict[str, Any], list[int]]:
    """How to open it, and the lengths of its dimensions."""
    with netCDF4.Dataset(path) as file:
        group = "Grid" if "Grid" in file.groups else None  # IMERG's.
        dimensions = file.dimensions | (file[group].dimensions if group else {})
        return {"engine": "netcdf4", "group": group}, [len(dimension) for dimension in dimensions.values()]


def _look_into_zarr(path: str) -> tuple[dict[str, Any], list[int]]:
    import zarr

    arrays = [array for _, array in zarr.open_group(path, mode="r").arrays()]
    return {"engine": "zarr", "chunks": None}, list({length for array in arrays for length in array.shape})


def _from_pp(blob: Blob) -> Any:
    iris, file = optional("iris", "pp", f"Reading {blob.name}"), tempfile.NamedTemporaryFile(suffix=".nc")  # noqa: SIM115
    with warnings.catch_warnings(action="ignore"):
        try:
            cubes = iris.load(on_disk(blob).name)
            for cube in cubes:
                cube.data  # noqa: B018 Reading it now tells a missing unpacker from a failed write.
        except Exception as error:  # Iris has many kinds.
            if "mo_pack" in str(error):
                raise InputError(f"{blob.name} is packed, which needs mo_pack. Install it from conda-forge.") from error
            raise
        iris.save(cubes, file.name)
    return file


@functools.lru_cache(16)  # A month's file serves many days.
def _series(blob: Blob, kind: str, names: frozenset[str] | None, product: str) -> list[_Series]:
    with blob.reading():
        dataset, found = _open(blob, kind)[0], list[_Series]()
        for key, field in dataset.data_vars.items():
            is_wanted = names is None or any(
                re.fullmatch(rf"{re.escape(_name(field))}[\d.]*(hPa)?", name) for name in names
            )
            if (
                is_wanted
                and field.size
                and field.dtype.kind in "iuf"
                and (grid := find_mesh(dataset, field, blob.name))
            ):
                found += _variable(dataset, _Maps(blob, kind, key, grid[1], (), {}), grid[0], product)
        return [series for series in found if Query(names).wants(series.template.name)]


def _name(field: xr.DataArray) -> str:
    is_rain = field.attrs.get("standard_name") in RAIN_STANDARD_NAMES and field.name != "precipitation_coarse"
    return RAIN if is_rain else field_name(str(field.name))


def _variable(dataset: xr.Dataset, maps: _Maps, mesh: Mesh, product: str) -> Iterator[_Series]:
    field, source = dataset[maps.name], maps.blob.name
    along = () if (time := find_time(dataset, field)) is None else time.dims
    others = [dim for dim in field.dims if dim not in (*maps.plane, *along, "expver")]
    limits.require_at_most(math.prod(field.sizes[dim] for dim in others), MOST_SERIES, "levels and members", source)
    name, levels, members = _name(field), _levels(field), _members(dataset, field)
    maps = dataclasses.replace(maps, along=along, place=dict.fromkeys(others, 0))
    totals = (key for key in ("tp", "total_precipitation") if key in dataset and dataset[key].dims == field.dims)
    rain = next((dataclasses.replace(maps, name=key) for key in totals), None)
    is_ensemble = bool(members.keys() - {"", "0"}) or field.attrs.get("GRIB_dataType") in ("em", "es")
    context = Context(source, name, mesh, is_ensemble, product, rain)
    timing = find_timing(dataset, field, time, context)
    labelled = [dim for choices in (levels, members) for dim in next(iter(choices.values()))]
    if extra := [dim for dim in others if dim not in labelled and field.sizes[dim] > 1] + list(along[1:]):
        cause = (
            f"{field.name!r} in {source} has the dimensions {extra}. Select one of each; forecasts are read from GRIB."
        )
        timing = timing._replace(meaning=timing.meaning | {"doubt": cause})
    # Below ground, the Unified Model's pressure levels hold 0.
    is_unified = "um_stash_source" in field.attrs or re.search("Unified Model|UKCP", str(dataset.attrs.get("source")))
    is_along_grid = bool({field.name, field.attrs.get("standard_name")} & set(ALONG_GRID))
    for (level, at_level), (member, of_member) in itertools.product(levels.items(), members.items()):
        own = dataclasses.replace(maps, place=maps.place | at_level | of_member, hides_zeros=bool(is_unified and level))
        options: dict[str, Any] = {"name": at_pressure(name, level), "member": member, "is_along_grid": is_along_grid}
        template = Record(
            start=0, end=0, mesh=mesh, source=source, load=functools.partial(own, 0), **options | timing.meaning
        )
        yield _Series(template, timing, own)


def _levels(field: xr.DataArray) -> dict[str, dict[Hashable, int]]:
    """By the suffix of its name, where each pressure level is."""
    for key, coord in field.coords.items():
        given = str(coord.attrs.get("units", "hPa" if key == "level" and coord.max() > 137 else ""))
        if coord.ndim <= 1 and coord.dtype.kind in "iuf" and given and units.converts(given, "hPa"):
            pressures = units.convert(np.atleast_1d(coord.values).astype(float), given, "hPa", str(key))
            return {f"{pressure:.5g}": dict.fromkeys(coord.dims, n) for n, pressure in enumerate(pressures)}
    return {"": {}}


def _members(dataset: xr.Dataset, field: xr.DataArray) -> dict[str, dict[Hashable, int]]:
    for key in (*MEMBER_DIMS, "input_member"):
        if key in field.dims or (key in field.coords and not field[key].dims):
            labels = (f"{n:g}" if isinstance(n, float) else str(n) for n in np.atleast_1d(field[key].values).tolist())
            return {label: dict.fromkeys(field[key].dims, n) for n, label in enumerate(labels)}
    return {next((str(dataset.attrs[key]) for key in MEMBER_ATTRIBUTES if key in dataset.attrs), ""): {}}
