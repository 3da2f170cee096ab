"""One paired dataset: checks its form, and reads its fields by name, in given units and directions."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from downscaling.data import units
from downscaling.data.form import CASE_DIMS, COARSE, FINE, RAIN_FIELDS, TARGET, tidy
from downscaling.data.grid import Grid, find_grid
from downscaling.errors import InputError

LEAST_RAIN = -0.02  # In mm/h. Packing leaves small negative values.
MOST_RAIN = 3000.0  # In mm over the period. Anything beyond these two marks a gap or has the wrong unit.
DAY = 86_400  # Seconds.
GAP_MARKS = np.array([-999, -999.9, -9999, -9999.9, -99999, -32767, -32768], np.float32)

Fields = Mapping[str, str]  # Names, and the units to read them in. Rain is always read in mm/h.


@dataclasses.dataclass(frozen=True, eq=False)
class Paired:
    """A lazily opened dataset in the form of `docs/data.md`, with or without its target."""

    dataset: xr.Dataset
    source: str  # Its name in messages.
    grid: Grid

    @functools.cached_property
    def stamps(self) -> np.ndarray:
        """Its times as ISO 8601 text, which sorts and compares alike in every calendar."""
        return np.array([time.isoformat()[:19] for time in self.dataset.indexes["time"].round("s")], "U19")

    @functools.cached_property
    def cases(self) -> dict[str, xr.Variable]:
        """The coordinates of its `CASE_DIMS`."""
        return {dim: self.dataset[dim].variable for dim in CASE_DIMS if dim in self.dataset.sizes}

    @functools.cached_property
    def predictors(self) -> dict[str, str]:
        return self._fields({"time", *COARSE}, optional=set(CASE_DIMS))

    @functools.cached_property
    def static(self) -> dict[str, str]:
        return self._fields(set(FINE), optional=set())

    @functools.cached_property
    def period_hours(self) -> float | None:
        """The accumulation period of its rain: 0 for snapshots, and None if the file does not say."""
        owners = {"the file": self.dataset} | {name: self.dataset[name] for name in RAIN_FIELDS if name in self.dataset}
        stated = {name: owner.attrs["period_hours"] for name, owner in owners.items() if "period_hours" in owner.attrs}
        bounds = self.dataset["time"].encoding.get("bounds", self.dataset["time"].attrs.get("bounds"))
        if not stated and bounds in self.dataset.variables:
            ends = self.dataset[bounds].transpose(..., "time", missing_dims="ignore").values
            lengths = np.diff(ends, axis=0).astype("m8[s]").astype(int)
            # Tools that sum 24 hourly fields may give the first and last stamps as bounds, 23 hours apart.
            if (length := lengths.max()) != lengths.min() or (length and max(length, DAY) % min(length, DAY)):
                raise InputError(
                    f"The time bounds of {self.source} are {lengths.min() / 3600:g} to {length / 3600:g} hours apart. "
                    "They must give one period that fits into days. Correct them, or set the attribute period_hours."
                )
            return float(length / 3600)
        try:
            hours = [float(value) for value in stated.values()]
        except (TypeError, ValueError):
            hours = [np.nan]
        if hours and not (min(hours) >= 0 and np.allclose(hours, hours[0], rtol=1e-3)):
            raise InputError(f"The rain of {self.source} needs one period, as a number of hours; it has {stated}.")
        return hours[0] if hours else None

    @functools.cached_property
    def case_labels(self) -> list[tuple[int, str]]:
        """The lead in seconds and the input member of each case, also where `.sel` has left no dimension for them."""
        given = [dim for dim in CASE_DIMS if dim in self.cases or (dim in self.dataset and not self.dataset[dim].dims)]
        leads, members = (np.atleast_1d(self.dataset[dim] if dim in given else 0) for dim in CASE_DIMS)
        if leads.dtype.kind == "m":
            seconds = leads / np.timedelta64(1, "s")
        else:
            lead_units = self.dataset["lead_time"].attrs.get("units", "h") if "lead_time" in given else "h"
            seconds = units.convert(leads.astype(float), lead_units, "s", f"'lead_time' in {self.source}")
        names = [f"{member:g}" if members.dtype.kind == "f" else str(member) for member in members.tolist()]
        return [(round(lead), name) for lead in seconds for name in names]

    def units_of(self, name: str) -> str:
        if not (found := str(self.dataset[name].attrs.get("units", "")).strip()):
            raise InputError(
                f"{name!r} in {self.source} has no units. Give it the attribute 'units' ('1' if it has none)."
            )
        return found

    def require_target(self) -> None:
        if TARGET not in self.dataset or set(self.dataset[TARGET].dims) != {"time", *FINE}:
            raise InputError(
                f"{self.source} lacks the target {TARGET}(time, y, x); it has {list(self.dataset)}. "
                "Add the observed rain under that name and with those dimensions."
            )
        self.read_target(np.array([], int))

    def require_plain_predictors(self) -> None:
        """Raises `InputError` for a coarse field with further dimensions, which would otherwise be left out unseen."""
        for name, field in self.dataset.items():
            if {"time", *COARSE} <= set(field.dims) and name not in self.predictors:
                raise InputError(
                    f"{name!r} in {self.source} has the dimensions {field.dims}. Make a variable of each level, or "
                    "name the predictors to use with --config.data.predictors=A,B."
                )

    def require(self, predictors: Fields, static: Fields) -> None:
        """Raises `InputError` unless all these fields are there, in units that convert."""
        for wanted, found, form in (predictors, self.predictors, ("time", *COARSE)), (static, self.static, FINE):
            if missing := [name for name in wanted if name not in found]:
                raise InputError(
                    f"{self.source} lacks {missing} on ({', '.join(form)}), where it has {list(found)}. Add them, "
                    "or train a model on the fields that you have (--config.data.predictors=A,B)."
                )
            for name in wanted:
                self._in_units(name, np.zeros(1, np.float32), wanted[name])

    def read_target(self, rows: np.ndarray) -> np.ndarray:
        """`[time, H, W]` in mm/h, NaN where not observed."""
        return self._read(TARGET, units.RAIN_UNITS, ("time", *FINE), rows)

    def read_predictors(self, rows: np.ndarray, fields: Fields) -> np.ndarray:
        """`[time, case, h, w, P]`."""
        sizes = {"time": len(rows)} | {dim: self.dataset.sizes[dim] for dim in (*self.cases, *COARSE)}
        result = np.empty((*sizes.values(), len(fields)), np.float32)
        for channel, name in enumerate(fields):
            result[..., channel] = self._read(name, fields[name], tuple(sizes), rows)
        return result.reshape(len(rows), -1, *result.shape[-3:])

    def read_static(self, fields: Fields) -> np.ndarray:
        """`[H, W, S]`."""
        channels = [self._read(name, fields[name], FINE)[..., None] for name in fields]
        return np.concatenate([np.empty((*self.grid.shape, 0), np.float32), *channels], axis=-1)

    def _fields(self, dims: set[str], optional: set[str]) -> dict[str, str]:
        names = sorted(str(name) for name, field in self.dataset.items() if set(field.dims) - optional == dims)
        return {n: units.RAIN_UNITS if n in RAIN_FIELDS else str(self.dataset[n].attrs.get("units", "")) for n in names}

    def _read(self, name: str, wanted_units: str, dims: Sequence[str], rows: np.ndarray | None = None) -> np.ndarray:
        field = self.dataset[name] if rows is None else self.dataset[name].isel(time=rows)
        try:
            values = self.grid.orient(field.compute()).variable.set_dims(dims).values
        except (OSError, RuntimeError) as error:
            raise InputError(f"Cannot read {name!r} from {self.source} ({error}). Copy or write it again.") from error
        return self._in_units(name, values.astype(np.float32), wanted_units)

    def _in_units(self, name: str, values: np.ndarray, wanted_units: str) -> np.ndarray:
        what, found_units = f"{name!r} in {self.source}", self.units_of(name)
        if name not in RAIN_FIELDS:
            if flag := _undeclared_gap(values):
                raise InputError(
                    f"{what} has the value {flag:g}. If it marks a gap, declare it as _FillValue or use NaN."
                )
            return units.convert(values, found_units, wanted_units, what)
        rain = values * np.float32(units.rain_scale(found_units, self.period_hours, what))
        most = MOST_RAIN / units.nominal_hours(found_units, self.period_hours)
        if (impossible := (rain < LEAST_RAIN) | (rain > most)).any():
            raise InputError(
                f"{what} has the value {values[impossible][0]:g} {found_units}, which cannot be rain. If it marks a "
                "gap, declare it as _FillValue or replace it with NaN; if not, correct the units."
            )
        return np.maximum(rain, 0)


def _undeclared_gap(values: np.ndarray) -> float | None:
    """An absurd value, or one of the usual marks of a gap that lies far below all the others."""
    if (absurd := np.abs(values) > 1e19).any():
        return values[absurd][0]
    lowest = np.fmin.reduce(values, axis=None, initial=0)
    return lowest if lowest in GAP_MARKS and not ((values > lowest) & (values < lowest / 2)).any() else None


def as_paired(dataset: xr.Dataset, source: str, factor: int | None = None) -> Paired:
    """Checks the grids and times of `dataset`. `factor` is that of the model which it is to feed, if there is one."""
    dataset = tidy(dataset)
    times = dataset.indexes.get("time")
    if not isinstance(times, pd.DatetimeIndex | xr.CFTimeIndex) or times.empty or times.hasnans:
        raise InputError(
            f"{source} needs a dimension 'time' with a date for each entry. "
            "Name it so, and give it CF units such as 'hours since 1970-01-01'."
        )
    return Paired(dataset, source, find_grid(dataset, source, factor))


def open_paired(path: Path, factor: int | None = None) -> Paired:
    """Opens a NetCDF file or a Zarr folder, reading no more than its coordinates."""
    if not path.exists():
        raise InputError(f"There is no {path}. Give the path of a NetCDF file or a Zarr folder.")
    try:
        dataset = xr.open_dataset(
            path, engine="zarr" if path.is_dir() else "netcdf4", cache=False, decode_timedelta=False
        )
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot open {path} as NetCDF or Zarr ({error}). Copy or write it again.") from error
    paired = as_paired(dataset, str(path), factor)
    paired.dataset.set_close(dataset.close)
    return paired
