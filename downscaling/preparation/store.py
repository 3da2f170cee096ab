"""The dataset's file, and the finished chunks that wait to join it.

Workers compress each time as HDF5 would. Joining, and adding to a file, then only copies bytes.
"""

import contextlib
import dataclasses
import itertools
import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import netCDF4
import numpy as np
import xarray as xr
from isal import isal_zlib

from downscaling.cf.members import member_coordinate
from downscaling.cf.times import HOUR, START, cf_calendar
from downscaling.config import flatten
from downscaling.data.schema import FINE, TARGET
from downscaling.errors import InputError
from downscaling.preparation.plan import Plan
from downscaling.preparation.survey import are_among
from downscaling.runtime import files
from downscaling.runtime.resuming import fingerprint

LOG = "preparation/log"  # In a group, where readers of the dataset do not look.
STATIC_UNITS = {"elevation": "m", "land_fraction": "1"}


@dataclasses.dataclass
class Result:
    """Fields, notes and starts are by the end of a period. A time with a note but no fields is left out."""

    fields: dict[int, dict[str, bytes]] = dataclasses.field(default_factory=dict)
    notes: dict[int, str] = dataclasses.field(default_factory=dict)
    starts: dict[int, int] = dataclasses.field(default_factory=dict)  # Of the inputs' forecasts.
    static: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    damage: list[str] = dataclasses.field(default_factory=list)  # That was skipped.


def pack(values: np.ndarray) -> bytes:
    return isal_zlib.compress(values.astype("<f4").tobytes(), 2)


def remove_dataset(path: Path) -> None:
    """Deletes a dataset, and any chunks that wait to join it."""
    files.remove(path)
    files.remove(_parts_of(path))


def _parts_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.parts")


class Store:
    """What has been made so far, in the file and beside it. A time that is once whole is never lost."""

    def __init__(self, path: Path, plan: Plan, sources: set[str]) -> None:
        """`sources` stands for all the files that are given now."""
        self._path, self._plan = path, plan
        self._description = json.loads(json.dumps(plan.description()))
        self._origin = fingerprint(plan.recipe.target.paths, plan.recipe.inputs.paths)
        self._parts = _parts_of(path) / fingerprint(self._description, self._origin)
        self._foreign: set[int] = set()  # Times from files at other paths, which are no longer given.
        self._done: dict[str, list[str]] = {}  # By a piece of work, the files that it was made from.
        self._spans: dict[str, list[int]] = {}  # And its first and last time.
        self._static: dict[str, np.ndarray] = {}
        self._starts: dict[int, int] = {}
        self.places: dict[int, Path | int] = {}  # Of each time: a part, or a row of the file.
        self.notes: dict[int, str] = {}
        self.kept: set[int] = set()  # Times that the present files no longer give whole.
        if path.exists():
            self._read_file(sources)
        self._count = 0
        for part in sorted(self._parts.glob("[!.]*.npz")):
            self._read_part(part)

    def has(self, key: str, sources: set[str]) -> bool:
        """Files that have gone since do not count, so that they can be deleted once they are used."""
        return key in self._done and are_among(sources, self._done[key])

    def add(self, key: str, ends: Sequence[int], sources: Iterable[str], result: Result) -> None:
        if self._foreign & (result.fields.keys() - result.notes.keys()):
            raise InputError(
                f"{self._path} has some of the same times from other files, and the two would be mixed. Remove it, or "
                "choose another output."
            )
        log: dict[str, Any] = {
            "key": key,
            "sources": sorted(sources),
            "ends": list(result.fields),
            "notes": result.notes,
            "starts": result.starts,
        }
        log["span"] = [*ends[:1], *ends[-1:]]
        arrays: dict[str, Any] = {
            f"{end}/{name}": np.frombuffer(data, np.uint8)
            for end, found in result.fields.items()
            for name, data in found.items()
        }
        arrays |= result.static
        path = self._parts / f"{self._count:08d}.npz"
        with files.atomically(path) as partial, partial.open("wb") as file:
            np.savez(file, log=json.dumps(log), **arrays)
        self._read_part(path)

    def finish(self) -> None:
        """Writes the file anew, if anything has been added."""
        if self._count:
            with files.atomically(self._path) as partial:
                self._create(partial)
                self._copy(partial)
        files.remove(self._parts.parent)

    def _read_file(self, sources: set[str]) -> None:
        try:
            with h5py.File(self._path) as file:
                log = json.loads(file[LOG][()].tobytes())
                self._require_alike(flatten(log["description"]))
                if not all(map(_is_as_packed, (file[name] for name in self._plan.variables))):
                    raise ValueError("A tool has stored it anew, so its bytes cannot be copied.")
                self._static = {name: file[name][:] for name in STATIC_UNITS if name in file}
                self.places = {int(end) * HOUR: row for row, end in enumerate(file["time"][:])}
            self._done, self._spans = dict(log["done"]), dict(log.get("spans", {}))
            self.notes = {int(end): note for end, note in log["notes"].items()}
            self._starts = {int(end): int(start) for end, start in log.get("starts", {}).items()}
            if log["origin"] != self._origin and not are_among(itertools.chain(*self._done.values()), sources):
                self._foreign = self.places.keys() - self.notes.keys()
        except InputError:
            raise
        except (OSError, RuntimeError, KeyError, ValueError, TypeError, AttributeError):
            raise InputError(
                f"{self._path} exists, and is not as 'prepare' wrote it. Remove it, or choose another output."
            ) from None

    def _require_alike(self, old: dict[str, Any]) -> None:
        new = flatten(self._description)
        if changes := [
            f"its {name} is {old[name]}, not {new[name]}" for name in new if old.get(name, new[name]) != new[name]
        ]:
            raise InputError(
                f"{self._path} was made another way: {'; '.join(changes)}. Remove it, or choose another output."
            )

    def _read_part(self, path: Path) -> None:
        with _open_part(path) as part:
            log = json.loads(part["log"].item())
            self._static |= {name: part[name] for name in STATIC_UNITS if name in part}
        if span := log.get("span"):  # Other dates cut time into other chunks, whose work this one replaces.
            for key, (first, last) in list(self._spans.items()):
                if first <= span[1] and span[0] <= last:
                    del self._done[key], self._spans[key]
            self._spans[log["key"]] = span
        self._done[log["key"]], self._count = log["sources"], int(path.stem) + 1
        notes = {int(end): note for end, note in log["notes"].items()}
        self.notes |= {end: note for end, note in notes.items() if end not in self.places}
        self.kept |= notes.keys() - self.notes.keys()
        for end in log["ends"]:
            if end not in notes:
                self.kept.discard(end)
                self.notes.pop(end, None)
            if end not in notes or end not in self.places:
                self.places[end] = path
                self._starts.pop(end, None)
                self._starts |= {end: start} if (start := log.get("starts", {}).get(str(end))) is not None else {}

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
            dataset[name] = FINE, values, {"units": STATIC_UNITS[name]} | _placing(coordinates, FINE)
        dataset.attrs = {"Conventions": "CF-1.8", "period_hours": hours, "recipe": json.dumps(plan.recipe.treatment())}
        dataset.attrs |= dict(plan.model)
        dataset.to_netcdf(path, engine="netcdf4", encoding={name: {"_FillValue": None} for name in coordinates.coords})
        with netCDF4.Dataset(path, "a") as file:
            for name, (dims, units) in plan.variables.items():
                options: dict[str, Any] = {"shuffle": False, "chunksizes": (1, *plan.shape(name)), "endian": "little"}
                variable = file.createVariable(name, "<f4", ("time", *dims), "zlib", fill_value=np.nan, **options)
                variable.setncatts({"units": units} | _placing(coordinates, dims, [] if name == TARGET else labels))
            work = {"origin": self._origin, "done": self._done, "spans": self._spans, "notes": self.notes}
            work["starts"] = self._starts
            log = json.dumps({"description": self._description} | work).encode()
            group, name = LOG.split("/")
            file.createGroup(group).createDimension("byte", len(log))
            file[group].createVariable(name, "u1", "byte", "zlib")[:] = np.frombuffer(log, np.uint8)

    def _copy(self, path: Path) -> None:
        with (
            h5py.File(path, "r+") as new,
            h5py.File(self._path) if self._path.exists() else contextlib.nullcontext() as old,
        ):
            rows = [(place, row, end) for row, (end, place) in enumerate(sorted(self.places.items()))]
            for name in self._plan.variables:  # One after another, so that each lies together in the file.
                write, corner = new[name].id.write_direct_chunk, (0,) * (new[name].ndim - 1)
                for place, group in itertools.groupby(rows, lambda row: row[0]):
                    if isinstance(place, int):
                        write((next(group)[1], *corner), old[name].id.read_direct_chunk((place, *corner))[1])  # type: ignore[index]
                        continue
                    with _open_part(place) as part:
                        for _, row, end in group:
                            write((row, *corner), part[f"{end}/{name}"].tobytes())


@contextlib.contextmanager
def _open_part(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, np.load(file) as part:
            yield part
    except (zipfile.BadZipFile, EOFError, ValueError, KeyError) as error:
        raise InputError(f"{path} is damaged ({error}). Remove it, and its times will be made again.") from error


def _is_as_packed(variable: Any) -> bool:
    found = variable.dtype, variable.chunks, variable.compression, variable.shuffle, variable.fletcher32
    return bool(found == (np.dtype("<f4"), (1, *variable.shape[1:]), "gzip", False, False))


def _placing(coordinates: xr.Dataset, dims: tuple[str, ...], labels: Iterable[str] = ()) -> dict[str, str]:
    names = [
        str(name) for name, coord in coordinates.coords.items() if coord.dims and {*coord.dims} <= {*dims} - {name}
    ]
    return {"coordinates": " ".join([*names, *labels])} | ({"grid_mapping": "crs"} if "crs" in coordinates else {})
