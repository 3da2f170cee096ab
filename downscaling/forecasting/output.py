"""The form of a forecast, as a dataset in memory or as a CF NetCDF file that is written block by block."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import netCDF4
import numpy as np
import xarray as xr
from isal import isal_zlib

from downscaling import files
from downscaling.data.form import COARSE, FINE, TARGET
from downscaling.data.grid import Grid
from downscaling.forecasting.members import Block
from downscaling.forecasting.site import Site
from downscaling.progress import progress

INDEPENDENCE = (
    "Members are independent draws, and so are times: a member has no continuity from one time to the next, "
    "and sums over time have too little spread."
)
MODELLED = {"long_name": "1 where rain was observed in training; any other cell repeats the nearest such cell"}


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

    times: xr.Variable
    cases: dict[str, xr.Variable]
    members: int
    site: Site
    units: str
    scale: float  # From mm/h to `units`.
    period_hours: float | None
    attributes: dict[str, Any]

    @property
    def grid(self) -> Grid:
        return self.site.grid

    @property
    def sizes(self) -> dict[str, int]:
        leading = {"time": len(self.times)} | {dim: len(labels) for dim, labels in self.cases.items()}
        return leading | {"member": self.members} | dict(zip(FINE, self.grid.shape, strict=True))

    @property
    def fields_per_time(self) -> int:
        return math.prod(list(self.sizes.values())[1:-2])

    def coordinates(self) -> xr.Dataset:
        member = xr.Variable("member", np.arange(self.members, dtype=np.int32), {"standard_name": "realization"})
        dataset = self.grid.coords.drop_dims(COARSE, errors="ignore")
        dataset = dataset.assign_coords({"time": self.times, "member": member} | self.cases).drop_encoding().copy()
        if self.site.cells is not None and (self.site.cells < 0).any():
            dataset.coords["modelled"] = FINE, self.grid.restore(self.site.cells >= 0).astype(np.int8), MODELLED
        for coordinate in dataset.coords.values():
            # Bounds are not carried over, and Zarr has kinds of attribute that NetCDF lacks.
            kept = {k: v for k, v in coordinate.attrs.items() if np.asarray(v, object).ndim < 2 and k != "bounds"}
            coordinate.attrs = {k: v for k, v in kept.items() if np.asarray(v).dtype.kind in "iufSU"}
        attributes = {"Conventions": "CF-1.8", "format_version": files.FORMAT_VERSION, "comment": INDEPENDENCE}
        return dataset.assign_attrs(attributes | self.attributes)

    def rain_attributes(self) -> dict[str, Any]:
        attributes: dict[str, Any] = {"long_name": "precipitation", "units": self.units}
        if self.period_hours is not None:
            attributes["period_hours"] = self.period_hours
        mappings = [name for name, coord in self.grid.coords.coords.items() if "grid_mapping_name" in coord.attrs]
        return attributes | ({"grid_mapping": mappings[0]} if mappings else {})

    def fields(self, blocks: Iterable[Block], times: int) -> Iterator[tuple[int, int, np.ndarray]]:
        """The time among `times`, the number within it and the values of each, in the target's units and directions."""
        each = self.fields_per_time
        with progress(None, "Sampling", total=times * each, unit="member") as bar:
            for block in blocks:
                for case, members in enumerate(
                    self.grid.restore(block.values) * np.float32(self.scale), block.first_case
                ):
                    for number, field in enumerate(members, case * self.members + block.first_member):
                        yield (*divmod(number, each), field)
                    bar.update(len(members))

    def chunks(self, blocks: Iterable[Block], times: np.ndarray) -> Iterator[Chunk]:
        """Of the blocks of these times. With HDF5's shuffle and deflate done here, joining them is a mere copy."""
        for time, number, field in self.fields(blocks, len(times)):
            shuffled = np.ascontiguousarray(field, "<f4").view(np.uint8).reshape(-1, 4).T.tobytes()
            yield Chunk(int(times[time]), number, isal_zlib.compress(shuffled, 1))


def to_dataset(frame: Frame, blocks: Iterable[Block]) -> xr.Dataset:
    rain = np.empty(tuple(frame.sizes.values()), np.float32)
    for time, number, field in frame.fields(blocks, len(rain)):
        rain.reshape(len(rain), -1, *field.shape)[time, number] = field
    return frame.coordinates().assign({TARGET: (tuple(frame.sizes), rain, frame.rain_attributes())})


def to_file(path: Path, frame: Frame, chunks: Iterable[Chunk]) -> None:
    with files.atomically(path) as partial:
        rain = Form(tuple(frame.sizes), np.float32, frame.rain_attributes())
        create_file(partial, frame.coordinates(), frame.grid, {TARGET: rain})
        with h5py.File(partial, "r+") as file:
            stored, places = file[TARGET].id, list(np.ndindex(file[TARGET].shape[1:-2]))
            for time, number, data in chunks:
                stored.write_direct_chunk((time, *places[number], 0, 0), data)


def create_file(path: Path, coordinates: xr.Dataset, grid: Grid, variables: Mapping[str, Form]) -> None:
    """With room for the variables, each field of which is a compressed chunk."""
    coordinates.reset_coords().to_netcdf(path, engine="netcdf4")
    auxiliary = " ".join(str(name) for name in coordinates.coords if name not in coordinates.dims)
    with netCDF4.Dataset(path, "a") as file:
        for dim, size in zip(FINE, grid.shape, strict=True):
            if dim not in file.dimensions:
                file.createDimension(dim, size)
        for name, (dims, dtype, attributes) in variables.items():
            chunk = (1,) * (len(dims) - 2) + grid.shape
            stored = file.createVariable(name, dtype, dims, "zlib", complevel=1, shuffle=True, chunksizes=chunk)
            stored.setncatts(attributes | ({"coordinates": auxiliary} if auxiliary else {}))


def read_attribute(path: Path, name: str) -> Any:
    """A global attribute of a forecast file, or None if there is no such file or attribute."""
    try:
        with netCDF4.Dataset(path) as file:
            return file.__dict__.get(name)
    except OSError:
        return None


def read_members(path: Path) -> int:
    """How many a forecast file has; 0 if there is no such file."""
    try:
        with netCDF4.Dataset(path) as file:
            return len(file.dimensions.get("member", ()))
    except OSError:
        return 0


def read_ensembles(
    path: Path, grid: Grid, kept: np.ndarray | None = None, members: int | None = None
) -> Iterator[np.ndarray]:
    """Each case of the `kept` times in turn, `[member, H, W]` in the file's units and the networks' directions."""
    with netCDF4.Dataset(path) as file:
        file.set_auto_mask(False)
        file[TARGET].set_var_chunk_cache(0)  # Each is read once, and a comparison has many files open.
        for case in np.ndindex(file[TARGET].shape[:-3]):
            if kept is None or kept[case[0]]:
                yield grid.restore(file[TARGET][*case, :members])
