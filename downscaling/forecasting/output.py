"""The form of a forecast, as a dataset in memory or as a CF NetCDF file that is written block by block."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import netCDF4
import numpy as np
import xarray as xr
from isal import isal_zlib

from downscaling import cpu, files
from downscaling.cf import units
from downscaling.cf.georeference import mapping_name
from downscaling.data.form import FINE, TARGET
from downscaling.data.grid import Grid
from downscaling.forecasting.compression import deflate, inflate
from downscaling.forecasting.members import Block
from downscaling.forecasting.timeline import BOUNDS, Timeline
from downscaling.progress import progress
from downscaling.threads import map_ahead

INDEPENDENCE = (
    "Members are independent draws, and so are times: a member has no continuity from one time to the next, "
    "and sums over time have too little spread."
)
MODELLED = {"long_name": "1 where rain was observed in training; the model knows nothing of any other cell"}
MEMBER = {"standard_name": "realization", "units": "1"}
REVISION = 2  # Raise it when forecast files come to say more, so that an experiment draws its own again.
CHECKSUM = "chunk_checksum"  # A global attribute: the sum of the CRC-32 of each stored field.
THREADED_CELLS = 2**15  # A smaller field is decompressed sooner than it is handed to a thread.
_STANDARD_NAMES = {
    "mm": "lwe_thickness_of_precipitation_amount",
    "kg m-2": "precipitation_amount",
    "mm/h": "lwe_precipitation_rate",
    "kg m-2 h-1": "precipitation_flux",
}


class Chunk(NamedTuple):
    """One member of one case, compressed as the file stores it."""

    time: int
    field: int  # Counts through the cases and members of the time.
    data: bytes


class Form(NamedTuple):
    """A variable without its values."""

    dims: tuple[str, ...]
    dtype: Any
    attributes: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Frame:
    """A forecast without its values."""

    timeline: Timeline
    members: int
    grid: Grid
    modelled: np.ndarray | None  # [H, W], unless the model knows every cell.
    is_blank: bool  # Whether the other cells are NaN.
    units: str
    scale: float  # From mm/h to `units`.
    period_hours: float | None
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
        for name, coordinate in dataset.variables.items():
            coordinate.encoding = self.timeline.encoding.get(name, {"_FillValue": None})
        attributes = {"Conventions": "CF-1.8", "title": "Downscaled rainfall ensemble", "comment": INDEPENDENCE}
        attributes["history"] = "Drawn by rainfall-downscaling."
        return dataset.assign_attrs(attributes | {"format_version": files.FORMAT_VERSION} | self.attributes)

    def rain_attributes(self) -> dict[str, Any]:
        unit = units.cf_spelling(self.units)
        attributes: dict[str, Any] = {"long_name": "precipitation", "units": unit}
        attributes |= {"standard_name": name for known, name in _STANDARD_NAMES.items() if units.converts(unit, known)}  # noqa: B035
        if self.period_hours is not None:
            attributes["period_hours"] = self.period_hours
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
        """Yields `store(time, number, values)` for each field in order, and runs it on all cores.

        It is given the time among `times`, the field's number within it, and its values in the target's units and
        directions.
        """
        each = self.fields_per_time

        def of_block(block: Block) -> list[Result]:
            cases = enumerate(self.finished(block.values) * np.float32(self.scale), block.first_case)
            return [
                store(*divmod(number, each), field)
                for case, members in cases
                for number, field in enumerate(members, case * self.members + block.first_member)
            ]

        with progress(None, "Sampling", total=times * each, unit="member") as bar:
            for results in map_ahead(of_block, blocks, cpu.cores()):
                yield from results
                bar.update(len(results))

    def chunks(self, blocks: Iterable[Block], times: np.ndarray) -> Iterator[Chunk]:
        """Of the blocks of these times. With HDF5's shuffle and deflate done here, joining them is a mere copy."""
        return self.each_field(
            lambda t, number, field: Chunk(int(times[t]), number, deflate(field)), blocks, len(times)
        )


def to_dataset(frame: Frame, blocks: Iterable[Block]) -> xr.Dataset:
    rain = np.full(tuple(frame.sizes.values()), np.nan, np.float32)

    def store(time: int, number: int, field: np.ndarray) -> None:
        rain[frame.place(time, number)] = field

    for _ in frame.each_field(store, blocks, len(frame.timeline.places)):
        pass
    return frame.coordinates().assign({TARGET: (tuple(frame.sizes), rain, frame.rain_attributes())})


def to_file(path: Path, frame: Frame, chunks: Iterable[Chunk], before_replacing: Callable[[], None]) -> None:
    with files.atomically(path) as partial:
        rain = Form(tuple(frame.sizes), np.float32, frame.rain_attributes())
        create_file(partial, frame.coordinates(), frame.grid, {TARGET: rain})
        with h5py.File(partial, "r+") as file:
            stored, checksum = file[TARGET].id, 0
            for time, number, data in chunks:
                stored.write_direct_chunk((*frame.place(time, number), 0, 0), data)
                checksum += isal_zlib.crc32(data)
            file.attrs[CHECKSUM] = np.bytes_(str(checksum))
        before_replacing()


def create_file(path: Path, coordinates: xr.Dataset, grid: Grid, variables: Mapping[str, Form]) -> None:
    """With room for the variables, each field of which is a compressed chunk."""
    coordinates.reset_coords().to_netcdf(path, engine="netcdf4")
    auxiliary = " ".join(str(name) for name in coordinates.coords if name not in (*coordinates.dims, BOUNDS))
    with netCDF4.Dataset(path, "a") as file:
        file.setncatts({"coordinates": BOUNDS} if BOUNDS in coordinates else {})  # So xarray takes it for no field.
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
    """A global attribute of a forecast file, or None if there is no such file or attribute."""
    try:
        with netCDF4.Dataset(path) as file:
            return file.__dict__.get(name)
    except (OSError, RuntimeError, AttributeError, UnicodeError):
        return None


def is_whole(path: Path) -> bool:
    """Returns whether every field of a forecast file is as it was written. It decompresses none of them."""
    try:
        with h5py.File(path) as file:
            stored, corners = file[TARGET].id, list[tuple[int, ...]]()
            stored.chunk_iter(lambda chunk: corners.append(chunk.chunk_offset))
            checksum = sum(isal_zlib.crc32(stored.read_direct_chunk(corner)[1]) for corner in corners)
            return checksum == int(file.attrs[CHECKSUM])
    except (OSError, RuntimeError, KeyError, ValueError):
        return False


def read_blank(path: Path, grid: Grid) -> np.ndarray:
    """Returns `[H, W]`: the cells in which a forecast file has no rain, since its model knows nothing of them."""
    with contextlib.closing(read_ensembles(path, grid, members=1)) as ensembles:
        return np.isnan(next(ensembles)[0])


def read_members(path: Path) -> int:
    """How many a forecast file has; 0 if there is no such file."""
    try:
        with netCDF4.Dataset(path) as file:
            return len(file.dimensions.get("member", ()))
    except (OSError, RuntimeError, AttributeError, UnicodeError):
        return 0


def read_ensembles(
    path: Path, grid: Grid, kept: np.ndarray | None = None, members: int | None = None
) -> Generator[np.ndarray, None, None]:
    """Each case of the `kept` times in turn, `[member, H, W]` in the file's units and the networks' directions."""
    with h5py.File(path) as file, ThreadPoolExecutor(cpu.cores()) as pool:
        stored, (*cases, count, height, width) = file[TARGET].id, file[TARGET].shape
        for case in np.ndindex(*cases):
            if kept is None or kept[case[0]]:
                chunks = [stored.read_direct_chunk((*case, member, 0, 0))[1] for member in range(count)[:members]]
                ensemble = np.empty((len(chunks), height, width), np.float32)
                list((pool.map if height * width >= THREADED_CELLS else map)(inflate, chunks, ensemble))
                yield grid.restore(ensemble)
