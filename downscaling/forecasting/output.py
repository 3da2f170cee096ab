"""The form of a forecast, as a dataset in memory or as a CF NetCDF file that is written block by block."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr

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

    def coordinates(self) -> xr.Dataset:
        member = xr.Variable("member", np.arange(self.members, dtype=np.int32), {"standard_name": "realization"})
        dataset = self.grid.coords.drop_dims(COARSE, errors="ignore")
        dataset = dataset.assign_coords({"time": self.times, "member": member} | self.cases).drop_encoding().copy()
        if self.site.cells is not None and (self.site.cells < 0).any():
            dataset.coords["modelled"] = FINE, self.grid.restore(self.site.cells >= 0).astype(np.int8), MODELLED
        for coordinate in dataset.coords.values():
            coordinate.attrs.pop("bounds", None)  # They are not carried over.
        attributes = {"Conventions": "CF-1.8", "format_version": files.FORMAT_VERSION, "comment": INDEPENDENCE}
        return dataset.assign_attrs(attributes | self.attributes)

    def rain_attributes(self) -> dict[str, Any]:
        attributes: dict[str, Any] = {"long_name": "precipitation", "units": self.units}
        if self.period_hours is not None:
            attributes["period_hours"] = self.period_hours
        mappings = [name for name, coord in self.grid.coords.coords.items() if "grid_mapping_name" in coord.attrs]
        return attributes | ({"grid_mapping": mappings[0]} if mappings else {})

    def fill(self, rain: Any, blocks: Iterable[Block]) -> None:
        """Writes the blocks into an array of `sizes`, in the units and directions of the target."""
        shape = tuple(self.sizes.values())
        with progress(None, "Sampling", total=math.prod(shape[:-2]), unit="member") as bar:
            for block in blocks:
                members = slice(block.first_member, block.first_member + block.values.shape[1])
                for case, values in enumerate(block.values, block.first_case):
                    rain[*np.unravel_index(case, shape[:-3]), members] = self.grid.restore(values) * self.scale
                    bar.update(len(values))


def to_dataset(frame: Frame, blocks: Iterable[Block]) -> xr.Dataset:
    rain = np.empty(tuple(frame.sizes.values()), np.float32)
    frame.fill(rain, blocks)
    return frame.coordinates().assign({TARGET: (tuple(frame.sizes), rain, frame.rain_attributes())})


def to_file(path: Path, frame: Frame, blocks: Iterable[Block]) -> None:
    coordinates = frame.coordinates()
    with files.atomically(path) as partial:
        coordinates.reset_coords().to_netcdf(partial, engine="netcdf4")
        with netCDF4.Dataset(partial, "a") as file:
            for dim in (dim for dim in FINE if dim not in file.dimensions):
                file.createDimension(dim, frame.sizes[dim])
            chunk = (1,) * (len(frame.sizes) - 2) + frame.grid.shape
            rain = file.createVariable(TARGET, "f4", tuple(frame.sizes), "zlib", complevel=1, chunksizes=chunk)
            rain.setncatts(frame.rain_attributes())
            if auxiliary := [str(name) for name in coordinates.coords if name not in coordinates.dims]:
                rain.setncattr("coordinates", " ".join(auxiliary))
            frame.fill(rain, blocks)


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
