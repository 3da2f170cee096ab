"""Records, each of which is one field of a provider's file at one time, and the checks that every format shares."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Hashable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pyproj

from downscaling import limits
from downscaling.cf import opening, totals, units
from downscaling.cf.declaration import Declaration
from downscaling.cf.periods import Kind
from downscaling.cf.times import EARLIEST, HOUR, LATEST, stamp
from downscaling.cf.units import RAIN
from downscaling.errors import InputError
from downscaling.geometry.grids import Grid, Rectilinear, is_angular
from downscaling.geometry.regridding import Window

RAINS = (RAIN, "cp")  # They are read as rates in mm/h.
LEAST_DIFFERENCE = -10  # Coarse packing can make the difference of running totals this negative, in mm/h.


class Damaged(InputError):
    """A file that is cut short, or is not what its provider sent."""

    def __init__(self, source: str, cause: Any = None) -> None:
        message = f"{source} is damaged or cut short ({cause}). Download it again, or leave it out."
        super().__init__(source if cause is None else message)  # A worker's error is rebuilt from its message.


class Query(NamedTuple):
    """What a reader may skip, and what the user says that the files are."""

    names: frozenset[str] | None = None
    span: tuple[int, int] = (-(2**62), 2**62)  # Periods that touch this span, in seconds, are wanted.
    declared: Declaration = Declaration()
    most_times: int | None = None  # The number of times that is enough for each field.
    without_members: frozenset[str] = frozenset()

    def wants(self, name: str) -> bool:
        return self.names is None or name in self.names


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    """One map of one field, which is read on demand. Times are seconds since 1970 in `calendar`."""

    name: str  # It includes any pressure level in hPa, as in "u700".
    units: str
    start: int
    end: int  # A snapshot ends at its start.
    grid: Grid
    source: str  # The name of its file, for messages.
    load: Callable[[Window], np.ndarray]  # It returns the file's own order and `units`, with NaN for gaps.
    kind: Kind = "mean"
    calendar: str = "standard"
    issued: int | None = None  # The start of its forecast.
    member: str = ""
    is_preliminary: bool = False
    is_along_grid: bool = False  # Whether a wind lies along the grid's axes, and not east and north.
    scan_minutes: int = 0  # The minutes between a radar's scans.
    doubt: str = ""  # Why its period is not known, which is an error only if it is used.
    before: "Record | None" = None  # The earlier running total that is subtracted from it.
    is_stated: bool = True  # Whether the format defines it as a running total. If not, it must never fall.
    rank: int = 0  # Where files give a field in several forms, such as totals and rates, the lowest rank is used.
    is_rain: bool = False  # Whether it is the file's rain, though it was asked for by another name.
    model: tuple[tuple[str, str], ...] = ()  # The attributes that name the climate model which made it.

    @property
    def hours(self) -> float:
        return (self.end - self.start) / HOUR

    @property
    def lead_hours(self) -> float | None:
        return None if self.issued is None else (self.end - self.issued) / HOUR

    @property
    def is_running(self) -> bool:
        """Whether an earlier record of its run may have to be subtracted from it, as with some forecasts' means."""
        return self.kind in ("running", "counter") or (self.issued is not None and self.end > self.start)

    @property
    def read_units(self) -> str:
        return units.RAIN_UNITS if self.name in RAINS else self.units

    def convert(self, values: np.ndarray, wanted_units: str) -> np.ndarray:
        return units.convert(values, self.read_units, wanted_units, f"{self.name!r} in {self.source}")

    def read(self, window: Window) -> np.ndarray:
        """Returns the values of its period, in `read_units`."""
        values = self._since_before(window, self.before) if self.before else self.load(window)
        if self.name not in RAINS:
            return values
        what = f"The rain of {self.source}"
        rain = values * values.dtype.type(units.rain_scale(self.units, self.hours, what))
        low, high = (float(extreme.reduce(rain, axis=None, initial=0)) for extreme in (np.fmin, np.fmax))
        if low < (LEAST_DIFFERENCE if self.before else opening.LEAST_RAIN) or high > 2 * opening.MOST_RAIN:
            raise InputError(
                f"{what} runs from {low:.4g} to {high:.4g} mm/h at {stamp(self.end, self.calendar)}. Check its units, "
                "that its gaps are declared, and that it is the product that you take it for. Set any slightly "
                "negative values to 0."
            )
        return np.maximum(rain, 0, out=rain) if low < 0 else rain

    def _since_before(self, window: Window, before: "Record") -> np.ndarray:
        later, earlier = self.load(window), units.convert(before.load(window), before.units, self.units, self.source)
        if self.kind == "mean":  # Both are means since the start of `before`.
            return later + (later - earlier) * (before.hours / self.hours)
        is_checked = self.name in RAINS and not self.is_stated
        what = f"The rain of {self.source} at {stamp(self.end, self.calendar)}"
        return totals.amount_between(earlier, later, 1 / units.rain_scale(self.units, 1) if is_checked else 0, what)


def at_pressure(name: str, level: str) -> str:
    """Returns a name with its level. CORDEX's have theirs already, and "u10" and "u100" are at heights in m."""
    if name.endswith(level):
        return name
    return name + level + ("hPa" if name in ("u", "v") and level in ("10", "100") else "")


def joined(records: Iterable[Record]) -> list[Record]:
    """Returns the records with consecutive steps of a running total joined, as each difference adds packing noise."""
    result: list[Record] = []
    for record in records:
        if result and record.before and record.before.load is result[-1].load:
            first = result.pop()
            record = dataclasses.replace(record, start=first.start, before=first.before)
        result.append(record)
    return result


def import_optional(module: str, extra: str, need: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{need} needs the package {module} ({error}). Run: pip install 'rainfall-downscaling[{extra}]'."
        ) from error


@dataclasses.dataclass
class UnpackingBudget:
    """The size to which one file may still unpack. All its members share it, or nesting would multiply it."""

    source: str
    size: int
    _spent: dict[Hashable, tuple[int, int]] = dataclasses.field(default_factory=dict)
    _bytes: int = 0
    _parts: int = 0

    @property
    def most_parts(self) -> int:
        return limits.FREE_PARTS + self.size // limits.SMALLEST_PART

    def spend(self, purpose: Hashable, size: int = 0, parts: int = 0) -> None:
        """Records the totals so far for one `purpose`, so that unpacking something again costs nothing."""
        old_size, old_parts = self._spent.get(purpose, (0, 0))
        self._spent[purpose] = max(size, old_size), max(parts, old_parts)
        self._bytes += max(size - old_size, 0)
        self._parts += max(parts - old_parts, 0)
        most = limits.FREE_BYTES + limits.LARGEST_RATIO * self.size
        if self._bytes > most or self._parts > self.most_parts:
            limit = f"{most / 2**30:.1f} GiB" if self._bytes > most else f"{self.most_parts:,} files and fields"
            raise InputError(
                f"{self.source} unpacks to over {limit}, the limit for a file of its size. "
                "If you trust it, unpack it yourself."
            )


def require_valid(record: Record) -> None:
    if not EARLIEST <= record.start <= record.end <= LATEST:
        raise Damaged(record.source, f"a period of {record.name!r} runs backwards, or lies outside the years 1 to 9999")
    require_on_earth(record.grid, record.source)


def require_on_earth(grid: Grid, source: str) -> None:
    if fault := _grid_fault(grid):
        raise Damaged(source, f"its grid {fault}")


@functools.lru_cache(16)
def _grid_fault(grid: Grid) -> str:
    if not min(grid.shape):
        return "is empty"
    x, y = grid.centres()
    if not all((np.abs(part) < 1e9).all() for part in (x, y)) or (is_angular(grid.crs) and np.abs(y).max() > 91):
        return "has coordinates that no place has"
    if isinstance(grid, Rectilinear):
        if not all(0 <= step < 1e9 for step in grid.step) or not all(np.diff(a).all() for a in (grid.y, grid.x)):
            return "has cells of an impossible size"
        if is_angular(grid.crs) and np.ptp(x) > 720:
            return "goes round the Earth more than twice"
    try:
        return "" if len(grid.outline()[0]) else "lies off the Earth"
    except pyproj.exceptions.ProjError as error:
        return f"has no known projection: {error}"
