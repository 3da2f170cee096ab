"""The layout of a forecast, as a Dataset in memory or as a CF NetCDF file that is written one field at a time."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import netCDF4
import numpy as np
import xarray as xr
from isal import isal_zlib

from downscaling.cf import axes, units
from downscaling.cf.axes import mapping_name
from downscaling.cf.times import EPOCH, HOUR, START, cf_calendar, lead_seconds, to_dates, to_seconds
from downscaling.data.grid import NestedGrid
from downscaling.data.region import Region
from downscaling.data.schema import DATES_SEEN, FINE, TARGET, Target
from downscaling.errors import InputError
from downscaling.forecasting.members import Block
from downscaling.runtime import devices, files
from downscaling.runtime.devices import map_ahead
from downscaling.runtime.progress import progress

BOUNDS = "time_bounds"
_LEAD = {"standard_name": "forecast_period", "long_name": "time from the start of the forecast to its valid time"}
_START = {"standard_name": START, "long_name": "start of the forecast"}

INDEPENDENCE = (
    "Members are independent draws, and so are times: a member has no continuity from one time to the next, "
    "and sums over time have too little spread."
)
MODELLED = {"long_name": "1 where rain was observed in training; the model knows nothing of any other cell"}
SYNTHETIC = "The model was trained on synthetic weather."
MEMBER = {"standard_name": "realization", "units": "1"}
REVISION = 2  # Increase it when forecast files gain metadata, so that an experiment writes its files again.
CHECKSUM = "chunk_checksum"  # This global attribute is the sum of the CRC-32 of each stored field.
THREADED_CELLS = 2**15  # Decompressing a smaller field takes less time than passing it to a thread.
_UNREADABLE = (OSError, RuntimeError, AttributeError, KeyError, ValueError)  # A missing or damaged file raises these.
_STANDARD_NAMES = {
    "mm": "lwe_thickness_of_precipitation_amount",
    "kg m-2": "precipitation_amount",
    "mm/h": "lwe_precipitation_rate",
    "kg m-2 h-1": "precipitation_flux",
}

type EmptyVariable = tuple[tuple[str, ...], Any, dict[str, Any]]  # It has dimensions, a dtype and attributes.

type StoredField = tuple[int, int, bytes]  # The time, the field's number within it, and its compressed values.


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The valid times of a forecast, their bounds, and the starts, leads and members of its inputs.

    A *row* is one time of the inputs.
    """

    sizes: dict[str, int]  # The dimensions that the rows fill: `time`, or the starts and the leads.
    places: np.ndarray  # [row, dimension]
    cases: dict[str, int]  # The dimensions within a row.
    coords: xr.Dataset
    calendar: str

    def title(self, index: dict[str, int]) -> str:
        """Returns the period of one field in words, with its lead if it has one."""
        one = self.coords.isel(index)
        ends = one[BOUNDS].values if BOUNDS in one else np.atleast_1d(one["time"].values)
        text = " to ".join(time.isoformat(" ")[:16] for time in xr.IndexVariable("time", ends).to_index())
        if "lead_time" not in one:
            return text
        return f"{text}\nlead {lead_seconds(one['lead_time'].variable, 'The lead').values / HOUR:g} h"


def timeline_of(region: Region) -> Timeline:
    """Returns the timeline of a forecast from these inputs.

    It runs along `time`. Only where several starts share a valid time does it run along the starts and the leads.
    """
    file, times, leads, bounds = region.files[0], region.times(), region.leads, region.bounds
    calendar, stamps = file.timing.calendar, to_seconds(times)
    coords: dict[str, Any] = {dim: _case_labels(dim, labels) for dim, labels in file.cases.items()}
    sizes, places = {"time": len(region)}, np.arange(len(region))[:, None]
    offsets = None if bounds is None else xr.Variable(("time", "bounds"), bounds) - stamps
    if len(set(region.stamps)) < len(region):
        (starts, rows), (steps, columns) = (np.unique(a, return_inverse=True) for a in (stamps.values - leads, leads))
        sizes, places = {START: len(starts), "lead_time": len(steps)}, np.c_[rows, columns]
        stamps = xr.Variable(START, starts) + xr.Variable("lead_time", steps)
        times = xr.Variable(stamps.dims, to_dates(stamps.values, calendar), times.attrs)
        coords[START] = START, to_dates(starts, calendar), _START
        coords["lead_time"] = "lead_time", steps / HOUR, _LEAD | {"units": "hours"}
        if offsets is not None and np.ptp(offsets.values, axis=0).any():
            raise InputError(
                f"The files of {region.source} are stamped at different ends of their periods. Stamp them all alike."
            )
        offsets = None if offsets is None else offsets[0]
    elif "lead_time" in coords or leads.any():
        if "lead_time" not in coords:
            coords["lead_time"] = xr.Variable("time", leads / HOUR, _LEAD | {"units": "hours"})
        issued = stamps - lead_seconds(coords["lead_time"], f"'lead_time' in {region.source}")
        coords[START] = issued.dims, to_dates(issued.values, calendar), _START
    if offsets is not None:
        ends = stamps + offsets
        coords[BOUNDS] = ends.dims, to_dates(ends.values, calendar)
        times.attrs = times.attrs | {"bounds": BOUNDS}
    if len(labels := {member for row in region.labels() for _, member in row}) == 1 and labels != {"0"}:
        label = xr.Variable((), axes.member_coordinate([*labels])[0])
        coords.setdefault("input_member", _case_labels("input_member", label))
    cases = {dim: len(labels) for dim, labels in file.cases.items()}
    return Timeline(sizes, places, cases, xr.Dataset(coords=coords | {"time": times}), calendar)


def _case_labels(dim: str, labels: xr.Variable) -> xr.Variable:
    """Returns the user's own leads or input members, in a form that CF allows."""
    values = labels.values
    if values.dtype.kind in "iu" and np.abs(values).max() < 2**31:
        values = values.astype(np.int32)
    if dim == "input_member":
        return xr.Variable(labels.dims, values, {"long_name": "member of the input ensemble"})
    unit = {} if values.dtype.kind == "m" else {"units": labels.attrs.get("units", "hours")}
    stored_as = {"dtype": labels.attrs["dtype"]} if "dtype" in labels.attrs else {}  # xarray knows durations by it.
    return xr.Variable(labels.dims, values, _LEAD | unit | stored_as)


def deflate(field: np.ndarray) -> bytes:
    """Returns a float32 field after HDF5's shuffle and deflate filters. HDF5 would use one thread and a slower zlib."""
    planes = np.ascontiguousarray(field, "<f4").view(np.uint8).reshape(-1, 4).T
    return isal_zlib.compress(np.ascontiguousarray(planes), 1)


def inflate(chunk: bytes, field: np.ndarray) -> None:
    """Fills a contiguous float32 `field` with the values of a chunk."""
    planes = np.frombuffer(isal_zlib.decompress(chunk, bufsize=field.nbytes), np.uint8).reshape(4, -1)
    np.stack(list(planes), axis=1, out=field.view(np.uint8).reshape(-1, 4))


@dataclasses.dataclass(frozen=True)
class Frame:
    """A forecast without its values."""

    timeline: Timeline
    members: int
    grid: NestedGrid
    modelled: np.ndarray | None  # The cells that the model knows, [H, W]; or None if it knows them all.
    is_blank: bool  # Whether the other cells are NaN.
    target: Target  # It has the units of the forecast.
    attributes: dict[str, Any]

    @property
    def sizes(self) -> dict[str, int]:
        leading = self.timeline.sizes | self.timeline.cases
        return leading | {"member": self.members} | dict(zip(FINE, self.grid.shape, strict=True))

    @property
    def fields_per_time(self) -> int:
        return math.prod(self.timeline.cases.values()) * self.members

    def place(self, time: int, field: int) -> tuple[int, ...]:
        """Returns the index of a field along all dimensions but the grid's."""
        within = np.unravel_index(field, (*self.timeline.cases.values(), self.members))
        return tuple(map(int, (*self.timeline.places[time], *within)))

    def coordinates(self) -> xr.Dataset:
        member = xr.Variable("member", np.arange(self.members, dtype=np.int32), MEMBER)
        dataset = self._fine_coordinates.assign_coords(self.timeline.coords.coords).assign_coords(member=member)
        if self.modelled is not None:
            dataset.coords["modelled"] = FINE, self.grid.restore(self.modelled).astype(np.int8), MODELLED
        dataset = dataset.drop_encoding()
        # CF 1.8 has no 64-bit integers, and whole seconds are exact in float64.
        dates = {"units": EPOCH, "calendar": cf_calendar(self.timeline.calendar), "dtype": "float64"}
        for name, coordinate in dataset.variables.items():
            is_date = name in ("time", BOUNDS, START) and name in self.timeline.coords
            coordinate.encoding = (dates if is_date else {}) | {"_FillValue": None}
        attributes = {"Conventions": "CF-1.8", "title": "Downscaled rainfall ensemble", "comment": INDEPENDENCE}
        attributes["history"] = "Drawn by rainfall-downscaling."
        return dataset.assign_attrs(attributes | {"format_version": files.FORMAT_VERSION} | self.attributes)

    def target_attributes(self) -> dict[str, Any]:
        unit = units.cf_spelling(self.target.units)
        attributes: dict[str, Any] = {"long_name": self.target.name, "units": unit}
        attributes |= {"standard_name": name for known, name in _STANDARD_NAMES.items() if units.converts(unit, known)}  # noqa: B035
        if self.target.period_hours is not None:
            attributes["period_hours"] = self.target.period_hours
        attributes |= {name: self.attributes[name] for name in DATES_SEEN.values() if name in self.attributes}
        if BOUNDS in self.timeline.coords:
            attributes["cell_methods"] = "time: sum" if units.rain_kind(unit) == "depth" else "time: mean"
        return attributes | ({"grid_mapping": name} if (name := mapping_name(self._fine_coordinates)) else {})

    @functools.cached_property
    def _fine_coordinates(self) -> xr.Dataset:
        return self.grid.fine_coordinates()

    def finished(self, fields: np.ndarray, blank: float = np.nan) -> np.ndarray:
        """Returns `[..., H, W]` fields in the file's directions, with `blank` where the model knows nothing."""
        return self.grid.restore(np.where(self.modelled, fields, blank) if self.is_blank else fields)  # type: ignore[arg-type]

    def each_field[Result](
        self, store: Callable[[int, int, np.ndarray], Result], blocks: Iterable[Block], times: int
    ) -> Iterator[Result]:
        """Yields `store(time, number, values)` for each field of the blocks, and runs it on all cores.

        It is given the time among `times`, the field's number within it, and its values in the target's units and
        directions.
        """
        each, to_units = self.fields_per_time, np.float32(1 / self.target.scale)

        def of_block(block: Block) -> list[Result]:
            cases = enumerate(self.finished(block.values[..., 0]) * to_units, block.first_case)
            return [
                store(*divmod(number, each), field)
                for case, members in cases
                for number, field in enumerate(members, case * self.members + block.first_member)
            ]

        with progress(None, "Sampling", total=times * each, unit="member") as bar:
            for results in map_ahead(of_block, blocks, devices.cores()):
                yield from results
                bar.update(len(results))

    def compressed(self, blocks: Iterable[Block], times: np.ndarray) -> Iterator[StoredField]:
        """Yields each field of the blocks of these times, compressed so that writing the file only copies bytes."""
        return self.each_field(lambda t, number, field: (int(times[t]), number, deflate(field)), blocks, len(times))


def to_dataset(frame: Frame, blocks: Iterable[Block]) -> xr.Dataset:
    remedy = "Take fewer times or members, or use `products` or the command, which hold none of them."
    devices.require_memory(4 * math.prod(frame.sizes.values()), "The forecast", remedy)
    rain = np.full(tuple(frame.sizes.values()), np.nan, np.float32)

    def store(time: int, number: int, field: np.ndarray) -> None:
        rain[frame.place(time, number)] = field

    for _ in frame.each_field(store, blocks, len(frame.timeline.places)):
        pass
    return frame.coordinates().assign({frame.target.name: (tuple(frame.sizes), rain, frame.target_attributes())})


def to_file(path: Path, frame: Frame, fields: Iterable[StoredField], before_replacing: Callable[[], None]) -> None:
    """Writes a forecast file from all its `Frame.compressed` fields."""
    with files.atomically(path) as partial:
        rain = tuple(frame.sizes), np.float32, frame.target_attributes()
        create_file(partial, frame.coordinates(), frame.grid, {frame.target.name: rain})
        with h5py.File(partial, "r+") as file:
            stored, checksum = file[frame.target.name].id, 0
            for time, number, data in fields:
                stored.write_direct_chunk((*frame.place(time, number), 0, 0), data)
                checksum += isal_zlib.crc32(data)
            file.attrs[CHECKSUM] = np.bytes_(str(checksum))
        before_replacing()


def create_file(path: Path, coordinates: xr.Dataset, grid: NestedGrid, variables: Mapping[str, EmptyVariable]) -> None:
    """Writes a NetCDF file with the coordinates and with empty variables, whose fields are each a compressed chunk."""
    coordinates.reset_coords().to_netcdf(path, engine="netcdf4")
    auxiliary = " ".join(str(name) for name in coordinates.coords if name not in (*coordinates.dims, BOUNDS))
    with netCDF4.Dataset(path, "a") as file:
        file.setncatts({"coordinates": BOUNDS} if BOUNDS in coordinates else {})  # Else xarray sees a data variable.
        for dim, size in zip(FINE, grid.shape, strict=True):
            if dim not in file.dimensions:
                file.createDimension(dim, size)
        for name, (dims, dtype, attributes) in variables.items():
            chunk = (1,) * (len(dims) - 2) + grid.shape
            fill = np.nan if np.dtype(dtype).kind == "f" else None
            stored = file.createVariable(
                name, dtype, dims, "zlib", complevel=1, shuffle=True, chunksizes=chunk, fill_value=fill
            )
            stored.setncatts(attributes | ({"coordinates": auxiliary} if auxiliary else {}))


def read_attribute(path: Path, name: str) -> Any:
    """Returns a global attribute of a forecast file, or None if there is no such file or attribute."""
    with contextlib.suppress(*_UNREADABLE), netCDF4.Dataset(path) as file:
        return file.__dict__.get(name)
    return None


def read_members(path: Path) -> int:
    """Returns the number of members in a forecast file, or 0 if there is no such file."""
    with contextlib.suppress(*_UNREADABLE), netCDF4.Dataset(path) as file:
        return len(file.dimensions["member"])
    return 0


def is_intact(path: Path) -> bool:
    """Returns whether every field of a forecast file is as it was written. It decompresses none of them."""
    with contextlib.suppress(*_UNREADABLE), h5py.File(path) as file:
        stored, corners = file[TARGET].id, list[tuple[int, ...]]()
        stored.chunk_iter(lambda chunk: corners.append(chunk.chunk_offset))
        checksum = sum(isal_zlib.crc32(stored.read_direct_chunk(corner)[1]) for corner in corners)
        return checksum == int(file.attrs[CHECKSUM])
    return False


def read_ensembles(
    path: Path, grid: NestedGrid, kept: np.ndarray | None = None, members: int | None = None
) -> Generator[np.ndarray, None, None]:
    """Yields `[member, H, W]` for each case of the `kept` times, in the file's units and the networks' directions."""
    with h5py.File(path) as file, ThreadPoolExecutor(devices.cores()) as pool:
        stored, (*cases, count, height, width) = file[TARGET].id, file[TARGET].shape
        for case in np.ndindex(*cases):
            if kept is None or kept[case[0]]:
                chunks = [stored.read_direct_chunk((*case, member, 0, 0))[1] for member in range(count)[:members]]
                ensemble = np.empty((len(chunks), height, width), np.float32)
                list((pool.map if height * width >= THREADED_CELLS else map)(inflate, chunks, ensemble))
                yield grid.restore(ensemble)
