"""One field of a provider's file, and the times that describe it."""

import dataclasses
import datetime
import functools
import importlib
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Literal, NamedTuple

import cftime
import numpy as np

from downscaling.data import units
from downscaling.data.reading import MOST_RAIN
from downscaling.errors import InputError
from downscaling.geometry.meshes import Mesh
from downscaling.geometry.regridding import Window

RAIN = "precipitation"
RAINS = (RAIN, "cp")  # They are read as rates in mm/h.
HOUR, DAY = 3600, 86_400
EPOCH = "seconds since 1970-01-01"
CALENDARS = {"gregorian": "standard", "proleptic_gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
PRODUCTS = {  # What a file that cannot speak for itself may be declared as.
    "era5": "ERA5's hourly totals",
    "era5-land": "ERA5-Land's totals since 00 UTC",
    "era5-monthly": "monthly means of ERA5 or ERA5-Land",
    "hourly": "the hour that ends at each stamp",
    "daily": "the calendar day that holds each stamp",
    "snapshots": "rates at an instant",
}


class Damaged(InputError):
    """A file that is cut short, or is not what its provider sent."""

    def __init__(self, source: str, cause: Any = None) -> None:
        message = f"{source} is damaged or cut short ({cause}). Download it again, or leave it out."
        super().__init__(source if cause is None else message)  # A worker's error is rebuilt from its message.


class Query(NamedTuple):
    """What a reader may skip, and what the user says that the files are."""

    names: frozenset[str] | None = None
    span: tuple[int, int] = (-(2**62), 2**62)  # In seconds. Periods that touch it are wanted.
    product: str = ""
    most_times: int | None = None  # Of each field, if a few will do.

    def wants(self, name: str) -> bool:
        return self.names is None or name in self.names


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    """Times are seconds since 1970 in `calendar`."""

    name: str  # With any pressure level in hPa: "u700".
    units: str
    start: int
    end: int  # The same as `start` for a snapshot.
    mesh: Mesh
    source: str  # Its file, for messages.
    load: Callable[[Window], np.ndarray]  # In the file's own order and `units`, with NaN for gaps.
    # A running total is since `start`, as are the others of its run. Other rain is told by its units alone.
    kind: Literal["mean", "total", "running"] = "mean"
    calendar: str = "standard"
    issued: int | None = None  # The start of its forecast.
    member: str = ""
    is_preliminary: bool = False
    is_along_grid: bool = False  # For a wind: along the mesh's axes, in place of east and north.
    scan_minutes: int = 0  # For a radar's snapshot: how often the product has one.
    doubt: str = ""  # Why its period is not known, which is an error only if it is used.
    before: "Record | None" = None  # The running total that is taken off it.

    @property
    def hours(self) -> float:
        return (self.end - self.start) / HOUR

    @property
    def read_units(self) -> str:
        return units.RAIN_UNITS if self.name in RAINS else self.units

    def convert(self, values: np.ndarray, wanted_units: str) -> np.ndarray:
        """From `read_units`."""
        return units.convert(values, self.read_units, wanted_units, f"{self.name!r} in {self.source}")

    def read(self, window: Window) -> np.ndarray:
        """In `read_units`."""
        values = self.load(window)
        if self.before:
            values = values - units.convert(self.before.load(window), self.before.units, self.units, self.source)
        if self.name not in RAINS:
            return values
        what = f"The rain of {self.source}"
        rain = values * values.dtype.type(units.rain_scale(self.units, self.hours, what))
        low, high = (float(extreme.reduce(rain, axis=None, initial=0)) for extreme in (np.fmin, np.fmax))
        if low < -10 or high > 2 * MOST_RAIN:  # Coarse packing makes differences a little negative.
            raise InputError(
                f"{what} runs from {low:.4g} to {high:.4g} mm/h at {stamp(self.end, self.calendar)}. Check its units, "
                "that its gaps are declared, and that it is the product that you take it for."
            )
        return np.maximum(rain, 0, out=rain) if low < 0 else rain


def at_pressure(name: str, level: str) -> str:
    """CORDEX's names have their level already, and "u10" and "u100" are the winds at those heights in m."""
    if name.endswith(level):
        return name
    return name + level + ("hPa" if name in ("u", "v") and level in ("10", "100") else "")


def joined(records: Iterable[Record]) -> list[Record]:
    """Consecutive steps of a running total become one, since each difference would add its packing's noise."""
    result: list[Record] = []
    for record in records:
        if result and record.before and record.before.load is result[-1].load:
            first = result.pop()
            record = dataclasses.replace(record, start=first.start, before=first.before)
        result.append(record)
    return result


def seconds(*fields: Any, calendar: Any = "standard") -> int:
    """Of a year, month, day and so on."""
    if calendar == "standard":  # Many times as quick.
        return int(datetime.datetime(*fields).replace(tzinfo=datetime.UTC).timestamp())
    return int(cftime.date2num(functools.partial(cftime.datetime, calendar=calendar)(*fields), EPOCH))


def dates(times: Any, calendar: str) -> Any:
    return cftime.num2date(times, EPOCH, cf_calendar(calendar))


def cf_calendar(calendar: str) -> str:
    return "proleptic_gregorian" if calendar == "standard" else calendar


def stamp(time: int, calendar: str) -> str:
    return str(dates(time, calendar).isoformat()[:16])


def month_of(time: int, calendar: str = "standard") -> tuple[int, int]:
    """Its start and end."""
    date = dates(time, calendar)
    following = date.year + date.month // 12, date.month % 12 + 1
    return seconds(date.year, date.month, 1, calendar=calendar), seconds(*following, 1, calendar=calendar)


def ask_for_product(source: str, cause: str, *products: str) -> str:
    choices = "; ".join(f"{product} for {PRODUCTS[product]}" for product in products)
    return f"{source} {cause}. Say what it holds, as its product: {choices}."


def optional(module: str, extra: str, need: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{need} needs the package {module} ({error}). Run: pip install 'rainfall-downscaling[{extra}]'."
        ) from error
