"""The file of a paired dataset, and the finished chunks that are not yet merged into it.

Workers compress each time as HDF5 would, so that merging chunks or extending a file only copies bytes.
"""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import h5py
import netCDF4
import numpy as np
import xarray as xr
from isal import isal_zlib

from downscaling.cf.axes import member_coordinate
from downscaling.cf.times import HOUR, START, cf_calendar
from downscaling.config import flatten
from downscaling.data.schema import FINE, TARGET
from downscaling.errors import InputError
from downscaling.preparation.plan import Plan
from downscaling.runtime import files
from downscaling.runtime.files import upgrade
from downscaling.runtime.resuming import Part, Parts, fingerprint, read_parts

LOG = "preparation/log"  # It is in a group, where readers of the dataset do not look.
STATIC_UNITS = {"elevation": "m", "land_fraction": "1"}


@dataclasses.dataclass
class Result:
    """A finished chunk, by the end of each period. A time with a note but no fields is left out."""

    fields: dict[int, dict[str, bytes]] = dataclasses.field(default_factory=dict)
    notes: dict[int, str] = dataclasses.field(default_factory=dict)
    starts: dict[int, int] = dataclasses.field(default_factory=dict)  # When each time's forecast started.
    static: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    damage: list[str] = dataclasses.field(default_factory=list)  # The errors that were skipped.


def pack(values: np.ndarray) -> bytes:
    return isal_zlib.compress(values.astype("<f4").tobytes(), 2)


def remove_dataset(path: Path) -> None:
    """Deletes a dataset, and any chunks that are not yet merged into it."""
    files.remove(path)
    Parts.beside(path, "").remove()


class Store:
    """The times that have been made so far, in the file and beside it. A time that was once complete is never lost."""

    def __init__(self, path: Path, plan: Plan, fingerprints: set[str]) -> None:
        """Reads the earlier work. `fingerprints` are those of all the files that are given now."""
        self._path, self._plan, self._count = path, plan, 0
        self._description = json.loads(json.dumps(plan.description()))
        self._origin = fingerprint(plan.recipe.target.paths, plan.recipe.inputs.paths)
        self._parts = Parts.beside(path, fingerprint(self._description, self._origin))
        self._from_other_files: set[int] = set()  # Times from files at other paths, which are no longer given.
        self._done: dict[str, list[str]] = {}  # The fingerprints of the files that each chunk was made from.
        self._spans: dict[str, list[int]] = {}  # The first and the last time of each chunk.
        self._static: dict[str, np.ndarray] = {}
        self._starts: dict[int, int] = {}
        self.places: dict[int, tuple[Part | None, int]] = {}  # Each time's part and first piece, or its file row.
        self.notes: dict[int, str] = {}
        self.kept: set[int] = set()  # Times that the present files no longer give completely.
        if path.exists():
            self._read_file(fingerprints)
        for name, part in sorted(self._parts.finished().items()):
            self._read_part(name, part)

    def has(self, key: str, fingerprints: set[str]) -> bool:
        """Returns whether a chunk is current. Files that have been deleted since it was made do not count."""
        return key in self._done and fingerprints.issubset(self._done[key])

    def add(self, key: str, ends: Sequence[int], fingerprints: set[str], result: Result) -> None:
        """Saves a chunk as a part, whose pieces are its log, its static fields, and each variable of each time."""
        if self._from_other_files & (result.fields.keys() - result.notes.keys()):
            raise InputError(
                f"{self._path} has some of the same times from other files, and the two would be mixed. Remove it, or "
                "choose another output."
            )
        log = {"key": key, "sources": sorted(fingerprints), "span": [*ends[:1], *ends[-1:]], "notes": result.notes}
        log |= {"static": list(result.static), "starts": {end: result.starts.get(end) for end in result.fields}}
        pieces = [json.dumps(log).encode(), *(values.astype("<f4").tobytes() for values in result.static.values())]
        pieces += [fields[name] for fields in result.fields.values() for name in self._plan.variables]
        (saved,) = read_parts(self._parts.save([(f"{self._count:08d}", pieces)]))
        self._read_part(*saved)

    def finish(self) -> None:
        """Writes the file again if anything has been added, and deletes the parts."""
        if self._count:
            with files.atomically(self._path) as partial:
                self._create(partial)
                self._copy(partial)
        self._parts.remove()

    def _read_file(self, fingerprints: set[str]) -> None:
        try:
            with h5py.File(self._path) as file:
                log = upgrade("dataset", json.loads(file[LOG][()].tobytes()))
                self._require_alike(flatten(log["description"]))
                if not all(map(_is_as_packed, (file[name] for name in self._plan.variables))):
                    raise ValueError("A tool has rewritten it, so its bytes cannot be copied.")
                self._static = {name: file[name][:] for name in STATIC_UNITS if name in file}
                self.places = {int(end) * HOUR: (None, row) for row, end in enumerate(file["time"][:])}
            self._done, self._spans = dict(log["done"]), dict(log["spans"])
            self.notes = {int(end): note for end, note in log["notes"].items()}
            self._starts = {int(end): int(start) for end, start in log["starts"].items()}
            if log["origin"] != self._origin and not fingerprints.issuperset(itertools.chain(*self._done.values())):
                self._from_other_files = self.places.keys() - self.notes.keys()
        except InputError:
            raise
        except (OSError, RuntimeError, KeyError, ValueError, TypeError, AttributeError):
            raise InputError(
                f"{self._path} exists, and is not as 'prepare' wrote it. Remove it, or choose another output."
            ) from None

    def _require_alike(self, old: dict[str, Any]) -> None:
        new = flatten(self._description)
        changed = [name for name in new if old.get(name, new[name]) != new[name]]
        if changes := "; ".join(f"its {name} is {old[name]}, not {new[name]}" for name in changed):
            raise InputError(f"{self._path} was made another way: {changes}. Remove it, or choose another output.")

    def _read_part(self, name: str, part: Part) -> None:
        log = json.loads(next(pieces := part.pieces()))
        for field in log["static"]:
            self._static[field] = np.frombuffer(next(pieces), "<f4").reshape(self._plan.grids.fine.shape)
        if span := log["span"]:  # Other dates cut time into other chunks, and this chunk replaces those.
            for key, (first, last) in list(self._spans.items()):
                if first <= span[1] and span[0] <= last:
                    del self._done[key], self._spans[key]
            self._spans[log["key"]] = span
        self._done[log["key"]], self._count = log["sources"], int(name) + 1
        notes, starts = ({int(end): value for end, value in log[key].items()} for key in ("notes", "starts"))
        self.notes |= {end: note for end, note in notes.items() if end not in self.places}
        self.kept |= notes.keys() - self.notes.keys()
        for number, (end, start) in enumerate(starts.items()):
            if end not in notes:
                self.kept.discard(end)
                self.notes.pop(end, None)
            if end not in notes or end not in self.places:
                self.places[end] = part, 1 + len(log["static"]) + number * len(self._plan.variables)
                self._starts.pop(end, None)
                self._starts |= {} if start is None else {end: start}

    def _create(self, path: Path) -> None:
        plan, ends = self._plan, np.array(sorted(self.places)) // HOUR
        hours, used = plan.recipe.period_hours, {dim for variable in plan.variables.values() for dim in variable.dims}
        time = {"units": "hours since 1970-01-01", "calendar": cf_calendar(plan.calendar), "standard_name": "time"}
        cases = {
            "lead_time": ("lead_time", [low for low, _ in plan.recipe.inputs.windows], {"units": "hours"}),
            "input_member": ("input_member", member_coordinate(plan.members)),
        }
        coordinates = plan.grids.coordinates()
        dataset = coordinates.reset_coords().assign({dim: cases[dim] for dim in cases if dim in used})
        dataset["time"] = "time", ends, time | {"bounds": "time_bounds"}
        dataset["time_bounds"] = ("time", "bounds"), np.c_[ends - hours, ends]
        labels: dict[str, Any] = {}
        if self._starts.keys() >= self.places.keys() and "lead_time" not in used:
            starts = [self._starts[end] / HOUR for end in sorted(self.places)]
            labels[START] = "time", starts, time | {"standard_name": START}
        if plan.lone_member:
            labels["realization"] = (), member_coordinate([plan.lone_member])[0]
        dataset = dataset.assign(labels)
        for name, values in self._static.items():
            dataset[name] = FINE, values, {"units": STATIC_UNITS[name]} | _georeference(coordinates, FINE)
        dataset.attrs = {"Conventions": "CF-1.8", "period_hours": hours, "recipe": json.dumps(plan.recipe.treatment())}
        dataset.attrs |= dict(plan.model)
        dataset.to_netcdf(path, engine="netcdf4", encoding={name: {"_FillValue": None} for name in coordinates.coords})
        with netCDF4.Dataset(path, "a") as file:
            for name, (dims, units) in plan.variables.items():
                options: dict[str, Any] = {"shuffle": False, "chunksizes": (1, *plan.shape(name)), "endian": "little"}
                variable = file.createVariable(name, "<f4", ("time", *dims), "zlib", fill_value=np.nan, **options)
                variable.setncatts(
                    {"units": units} | _georeference(coordinates, dims, [] if name == TARGET else labels)
                )
            work = {"done": self._done, "spans": self._spans, "notes": self.notes, "starts": self._starts}
            log = json.dumps({"description": self._description, "origin": self._origin} | work).encode()
            group, name = LOG.split("/")
            file.createGroup(group).createDimension("byte", len(log))
            file[group].createVariable(name, "u1", "byte", "zlib")[:] = np.frombuffer(log, np.uint8)

    def _copy(self, path: Path) -> None:
        old: Any = h5py.File(self._path) if self._path.exists() else contextlib.nullcontext()
        places = [self.places[end] for end in sorted(self.places)]
        with old, h5py.File(path, "r+") as new:
            for offset, name in enumerate(self._plan.variables):  # In this order each variable is contiguous on disk.
                variable, rows, corner = new[name].id, itertools.count(), (0,) * (new[name].ndim - 1)
                for part, group in itertools.groupby(places, lambda place: place[0]):
                    numbers = [number for _, number in group]
                    from_file = (old[name].id.read_direct_chunk((row, *corner))[1] for row in numbers)
                    for data in part.pieces({number + offset for number in numbers}) if part else from_file:
                        variable.write_direct_chunk((next(rows), *corner), data)


def _is_as_packed(variable: Any) -> bool:
    found = variable.dtype, variable.chunks, variable.compression, variable.shuffle, variable.fletcher32
    return bool(found == (np.dtype("<f4"), (1, *variable.shape[1:]), "gzip", False, False))


def _georeference(coordinates: xr.Dataset, dims: tuple[str, ...], labels: Iterable[str] = ()) -> dict[str, str]:
    names = [str(name) for name, one in coordinates.coords.items() if one.dims and {*one.dims} <= {*dims} - {name}]
    return {"coordinates": " ".join([*names, *labels])} | ({"grid_mapping": "crs"} if "crs" in coordinates else {})
