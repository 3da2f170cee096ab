"""Opens and checks one paired dataset, and reads its fields by name, in given units and the network orientation."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from downscaling.cf import axes, opening, units
from downscaling.cf.declaration import Declaration
from downscaling.cf.opening import decoded, explained, open_dataset
from downscaling.cf.periods import with_declared_units
from downscaling.cf.times import as_stamps, lead_seconds
from downscaling.cf.units import require_plain_rain
from downscaling.data.grid import NestedGrid, find_grid
from downscaling.data.schema import CASE_DIMS, COARSE, COARSE_RAIN, FINE, RAIN_FIELDS, TARGET, Fields
from downscaling.data.standard_form import Timing, standardise, with_timing
from downscaling.errors import InputError
from downscaling.runtime.files import expand_paths, is_url, user_location

type Source = xr.Dataset | Path | str  # Text is a URL.
type Data = xr.Dataset | str | os.PathLike[str] | Iterable[xr.Dataset | str | os.PathLike[str]]


@dataclasses.dataclass(frozen=True, eq=False)
class Paired:
    """A lazily opened dataset in the form of `docs/data.md`, with or without its target."""

    dataset: xr.Dataset
    source: str  # The name of the dataset in messages.
    grid: NestedGrid
    timing: Timing
    lone_member: str  # The label of its one input member, if it has a label but no dimension of them.
    declared: Declaration
    path: Path | None  # The local file or folder, if it was opened from one.

    @functools.cached_property
    def stamps(self) -> np.ndarray:
        return as_stamps(self.dataset.indexes["time"])

    @functools.cached_property
    def months(self) -> np.ndarray:
        """The month in which each period starts, if there are bounds. The day that ends on 1 December is November's."""
        return self._bound(0).astype("U7")

    @functools.cached_property
    def ends(self) -> np.ndarray:
        return self._bound(-1)

    @functools.cached_property
    def cases(self) -> dict[str, xr.Variable]:
        return {dim: self.dataset[dim].variable for dim in CASE_DIMS if dim in self.dataset.sizes}

    @functools.cached_property
    def predictors(self) -> dict[str, str]:
        return self._fields({"time", *COARSE}, optional=set(CASE_DIMS))

    @functools.cached_property
    def static(self) -> dict[str, str]:
        return self._fields(set(FINE), optional=set())

    @property
    def period_hours(self) -> float | None:
        return self.timing.period_hours

    @property
    def rain_scale(self) -> float:
        """The factor from the target's units to mm/h."""
        return self._rain_scale(TARGET)

    @functools.cached_property
    def case_labels(self) -> list[tuple[int, str]]:
        """The lead in seconds and the input member of each case, also where `.sel` has left no dimension for them."""
        given = [dim for dim in CASE_DIMS if dim in self.cases or (dim in self.dataset and not self.dataset[dim].dims)]
        leads, labels = (self.dataset[dim].variable if dim in given else xr.Variable((), 0) for dim in CASE_DIMS)
        seconds = np.atleast_1d(lead_seconds(leads, f"'lead_time' in {self.source}").values).tolist()
        return [(lead, label) for lead in seconds for label in axes.labels_of(labels.values)]

    def labels_at(self, row: int) -> list[tuple[int, str]]:
        """Returns the `case_labels` of one time, with the lead and the member however the file gives them."""
        leads = self.timing.leads
        return [
            (lead if leads is None else int(leads[row]), self.lone_member or label) for lead, label in self.case_labels
        ]

    @property
    def has_target(self) -> bool:
        return TARGET in self.dataset and set(self.dataset[TARGET].dims) - {"input_member"} == {"time", *FINE}

    @property
    def runs(self) -> int:
        """The number of targets per time: one, or one for each input member. Case n belongs to run `n % runs`."""
        return self.dataset[TARGET].sizes.get("input_member", 1)

    def without(self, names: Iterable[str]) -> "Paired":
        dataset = self.dataset.drop_vars(names, errors="ignore")
        dataset.set_close(self.dataset.close)
        return dataclasses.replace(self, dataset=dataset)

    def units_of(self, name: str) -> str:
        if not (found := str(self.dataset[name].attrs.get("units", "")).strip()):
            raise InputError(f"{name!r} in {self.source} has no units. Set its attribute 'units' ('1' if it has none).")
        return found

    def require_target(self) -> None:
        if not self.has_target:
            raise InputError(
                f"{self.source} lacks the target {TARGET}(time, y, x); it has {list(self.dataset)}. "
                f"Add the observed rain with those dimensions, or name it with "
                f"{self.declared.option('variable', 'NAME')}."
            )
        self.read_targets(np.array([], int))

    def require_plain_predictors(self) -> None:
        """Raises `InputError` for a coarse field with further dimensions, which would otherwise be silently ignored."""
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
                if name := next((name for name in missing if name in self.dataset), ""):
                    raise InputError(
                        f"{name!r} in {self.source} has the dimensions {self.dataset[name].dims}, not {form}. "
                        "Put it on that grid, call any members' dimension 'input_member', and select one entry of "
                        "any other."
                    )
                raise InputError(
                    f"{self.source} lacks {missing} on ({', '.join(form)}), where it has {list(found)}. Add them, "
                    "or train a model on the fields that you have (--config.data.predictors=A,B)."
                )
            for name in wanted:
                self._in_units(name, np.zeros(1, np.float32), wanted[name])

    def read_targets(self, rows: np.ndarray) -> np.ndarray:
        """Returns `[time, run, H, W]` in mm/h, with NaN where nothing was observed."""
        rain = self.read_recorded_targets(rows)
        if trace := opening.trace_of(self.dataset[TARGET]):
            rain[rain <= trace * self.rain_scale] = 0
        return rain

    def read_recorded_targets(self, rows: np.ndarray) -> np.ndarray:
        """Returns the targets without removing the traces of rain that packing may leave in dry cells."""
        return self._read(TARGET, units.RAIN_UNITS, ("time", "input_member", *FINE), rows)

    def read_predictors(self, rows: np.ndarray, fields: Fields) -> np.ndarray:
        """Returns the predictors as `[time, case, h, w, P]`."""
        sizes = {"time": len(rows)} | {dim: self.dataset.sizes[dim] for dim in (*self.cases, *COARSE)}
        result = np.empty((*sizes.values(), len(fields)), np.float32)
        for channel, name in enumerate(fields):
            result[..., channel] = self._read(name, fields[name], tuple(sizes), rows)
        return result.reshape(len(rows), -1, *result.shape[-3:])

    def read_static(self, fields: Fields) -> np.ndarray:
        """Returns the static fields as `[H, W, S]`."""
        channels = [self._read(name, fields[name], FINE)[..., None] for name in fields]
        return np.concatenate([np.empty((*self.grid.shape, 0), np.float32), *channels], axis=-1)

    def read_raw(self, name: str, dims: Sequence[str], rows: np.ndarray | None = None) -> np.ndarray:
        """Returns some times of a field in its own units, with these dimensions and in the network orientation."""
        field = self.dataset[name] if rows is None else self.dataset[name].isel(time=rows)
        with explained(f"Cannot read {name!r} from {self.source}"), np.errstate(over="ignore"):
            return self.grid.orient(field.compute()).variable.set_dims(dims).values.astype(np.float32)

    def packing_step(self, name: str, wanted_units: str) -> float:
        one_step = np.array([0, opening.packing_step(self.dataset[name])])
        return float(np.ptp(self._in_units(name, one_step, wanted_units)))

    def _bound(self, side: int) -> np.ndarray:
        return self.stamps if (found := self.timing.bound(side)) is None else found

    def _fields(self, dims: set[str], optional: set[str]) -> dict[str, str]:
        numeric = (name for name, field in self.dataset.items() if field.dtype.kind in "biuf")
        names = sorted(str(name) for name in numeric if set(self.dataset[name].dims) - optional == dims)
        return {n: units.RAIN_UNITS if n in RAIN_FIELDS else str(self.dataset[n].attrs.get("units", "")) for n in names}

    def _read(self, name: str, wanted_units: str, dims: Sequence[str], rows: np.ndarray | None = None) -> np.ndarray:
        return self._in_units(name, self.read_raw(name, dims, rows), wanted_units)

    def _in_units(self, name: str, values: np.ndarray, wanted_units: str) -> np.ndarray:
        what = f"{name!r} in {self.source}"
        if name not in RAIN_FIELDS:
            opening.require_declared_gaps(values, what)
            return units.convert(values, self.units_of(name), wanted_units, what)
        scale = self._rain_scale(name)
        opening.require_rain(values, self.units_of(name), self.period_hours, what)
        return np.maximum(values * np.float32(scale), 0)

    def _rain_scale(self, name: str) -> float:
        """Returns the factor from a field's units to mm/h, after checking that it is rain with a known period."""
        found_units = self.units_of(name)
        require_plain_rain(self.dataset[name], dataclasses.replace(self.declared, units=""), self.source)
        if units.rain_kind(found_units) == "depth" and self.timing.doubt:
            raise InputError(f"{name!r} is a depth ({found_units!r}) with no accumulation period. {self.timing.doubt}")
        return units.rain_scale(found_units, self.period_hours, f"{name!r} in {self.source}")


def as_paired(
    dataset: xr.Dataset, source: str, factor: int | None = None, declared: Declaration = Declaration()
) -> Paired:
    """Decodes `dataset`, and checks its grids and times.

    Args:
        factor: The factor of the model that will take the dataset as its input, if there is one.
        declared: What the user says about the target or, for a model's inputs, about the coarse rain.
    """
    with explained(f"Cannot decode {source}"):
        dataset = decoded(dataset, source)
    return _checked(dataset, source, None, factor, declared)


def _checked(dataset: xr.Dataset, source: str, path: Path | None, factor: int | None, declared: Declaration) -> Paired:
    rain = TARGET if factor is None else COARSE_RAIN
    with explained(f"Cannot make sense of {source}"):
        if declared.variable and declared.variable != rain:
            if declared.variable not in dataset.data_vars:
                raise InputError(f"{source} has no variable {declared.variable!r}; it has {list(dataset)}. Name one.")
            dataset = dataset.drop_vars(rain, errors="ignore").rename({declared.variable: rain})
        dataset = with_declared_units(dataset, rain, declared) if rain in dataset else dataset
        dataset, timing = with_timing(dataset, declared, source, rain)
        labels = list(axes.find_members(dataset, dataset))
        dataset = standardise(dataset, source, factor)
        lone_member = labels[0] if len(labels) == 1 and "input_member" not in dataset.dims else ""
        paired = Paired(dataset, source, find_grid(dataset, source, factor), timing, lone_member, declared, path)
        if len(set(paired.case_labels)) < len(paired.case_labels) or not paired.case_labels:
            raise InputError(f"{source} needs each of its {' and '.join(paired.cases)} once. Give each its own label.")
    return paired


def is_paired(source: Source) -> bool:
    """Returns whether this looks like a paired dataset, and not like a provider's own file."""
    try:
        with contextlib.nullcontext(source) if isinstance(source, xr.Dataset) else open_dataset(source) as dataset:
            fields = [field for field in dataset.values() if field.ndim > 1]
            has_two_grids = TARGET in dataset and any(not set(f.dims[-2:]) & set(dataset[TARGET].dims) for f in fields)
            return has_two_grids or any("coarse" in str(name) for name in (*dataset.dims, *dataset.variables))
    except InputError:
        return False


def as_sources(data: Data) -> list[Source]:
    """Returns a list of Datasets, paths and URLs. Text may hold patterns, and several paths separated by commas."""
    if isinstance(data, str):
        return [user_location(text) for text in expand_paths(data) or ["''"]]
    if isinstance(data, xr.Dataset | os.PathLike):
        return [data if isinstance(data, xr.Dataset) else Path(data).expanduser()]
    if isinstance(data, xr.DataArray | np.ndarray | Mapping) or not isinstance(data, Iterable) or not (data := [*data]):
        raise InputError(f"Cannot use this {type(data).__name__} as data. Give a Dataset, a path, or a list of those.")
    return [source for item in data for source in as_sources(item)]


def open_paired(source: Source, factor: int | None = None, declared: Declaration = Declaration()) -> Paired:
    """Opens a Dataset, a NetCDF file, or a Zarr folder or URL, reading no more than its coordinates."""
    if isinstance(source, xr.Dataset):
        origin = f" from {source.encoding['source']}" if "source" in source.encoding else ""
        return as_paired(source, f"the {'input ' if factor else ''}dataset{origin}", factor, declared)
    dataset = open_dataset(source)
    paired = _checked(dataset, str(source), None if is_url(source) else Path(source), factor, declared)
    paired.dataset.set_close(dataset.close)
    return paired
