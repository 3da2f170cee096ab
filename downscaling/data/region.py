"""Groups paired datasets into regions, joins those of each region in time, and fingerprints their values."""

import dataclasses
import functools
import hashlib
import itertools
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from downscaling.cf.declaration import Declaration
from downscaling.cf.periods import same_period
from downscaling.cf.units import RAIN_UNITS
from downscaling.data.grid import NestedGrid
from downscaling.data.paired import Paired, Source, open_paired
from downscaling.data.schema import TARGET, Fields, Target
from downscaling.data.standard_form import HAD_TIMES
from downscaling.errors import InputError
from downscaling.runtime.files import is_url, safe_name
from downscaling.runtime.progress import progress
from downscaling.runtime.resuming import fingerprint, fingerprint_files

CHUNK_VALUES = 2**23  # The number of values that are read at once.


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """Some times of the paired datasets on one grid, in order. Nothing is read until it is asked for."""

    name: str
    files: tuple[Paired, ...]
    stamps: np.ndarray  # The times, as ISO 8601 text.
    places: np.ndarray  # `[time, 2]`: the number of each time's file, and its row in that file.

    def __len__(self) -> int:
        return len(self.stamps)

    def __getitem__(self, times: slice | np.ndarray) -> "Region":
        return dataclasses.replace(self, stamps=self.stamps[times], places=self.places[times])

    @property
    def grid(self) -> NestedGrid:
        return self.files[0].grid

    @property
    def source(self) -> str:
        return self.files[0].source + (f" and {len(self.files) - 1} more" if len(self.files) > 1 else "")

    @functools.cached_property
    def target(self) -> Target:
        """The observed variable. Only a region whose files have a target has one."""
        return Target.rain(self.files[0].units_of(TARGET), self.period_hours)

    @property
    def period_hours(self) -> float | None:
        return self.files[0].period_hours

    @property
    def predictor_units(self) -> Fields:
        return self.files[0].predictors

    @property
    def static_units(self) -> Fields:
        return self.files[0].static

    @property
    def case_labels(self) -> list[tuple[int, str]]:
        """The lead in seconds and the input member of each set of inputs that a time has."""
        return self.files[0].case_labels

    @property
    def runs(self) -> int:
        """The number of targets that a time has: one, or one for each input member."""
        return self.files[0].runs

    @property
    def attributes(self) -> Mapping[Any, Any]:
        """The global attributes of its earliest file."""
        return self.files[0].dataset.attrs

    @property
    def is_synthetic(self) -> bool:
        return any(file.dataset.attrs.get("synthetic") == "true" for file in self.files)

    @property
    def ends(self) -> np.ndarray:
        """The end of each period as ISO 8601 text, or its stamp if no time bounds give the end."""
        return self._read(lambda file, rows: file.ends[rows])

    @property
    def bounds(self) -> np.ndarray | None:
        """`[time, 2]`: the start and the end of each period in seconds, if every file says when its periods end."""
        if any(file.timing.bounds is None for file in self.files):
            return None
        return self._read(lambda file, rows: np.asarray(file.timing.bounds).T[rows])

    @property
    def leads(self) -> np.ndarray:
        """The lead of each time's first case, in seconds. It is 0 where the inputs are not forecasts."""
        return self._read(lambda file, rows: np.array([file.labels_at(row)[0][0] for row in rows]))

    @property
    def months(self) -> np.ndarray:
        """The month of each time, such as "1999-12". Months match across calendars, although days do not."""
        return self._read(lambda file, rows: file.months[rows]) if len(self) else self.stamps

    def labels(self) -> list[list[tuple[int, str]]]:
        """Returns the lead in seconds and the input member of each case of each time."""
        return [self.files[file].labels_at(row) for file, row in self.places]

    def times(self) -> xr.Variable:
        values = self._read(lambda file, rows: file.dataset["time"].values[rows])
        return xr.Variable("time", values, {"standard_name": "time"})

    def close(self) -> None:
        """Closes its files. While a file is open, xarray may keep reading it even after another has replaced it."""
        for file in self.files:
            if file.path:
                file.dataset.close()

    def read_static(self, fields: Fields) -> np.ndarray:
        """Returns the static fields as `[H, W, S]`."""
        return self.files[0].read_static(fields)

    def targets(self) -> np.ndarray:
        """Returns `[time, run, H, W]` in mm/h, with NaN where nothing was observed."""
        return self._read(Paired.read_targets)

    def observations(self) -> Iterator[np.ndarray]:
        """Yields the target of each case of each time."""
        cases = range(len(self.case_labels))
        return (runs[case % len(runs)] for chunk in self.chunks() for runs in chunk.targets() for case in cases)

    def predictors(self, fields: Fields) -> np.ndarray:
        """Returns the predictors as `[time, case, h, w, P]`."""
        return self._read(lambda file, rows: file.read_predictors(rows, fields))

    def chunks(self, fields: int = 1) -> Iterator["Region"]:
        """Yields consecutive parts that are small enough to read whole, even with this many fine fields per time."""
        coarse = np.prod(self.grid.coarse_shape) * len(self.predictor_units) * len(self.case_labels)
        fine = np.prod(self.grid.shape) * max(fields, self.runs if self.files[0].has_target else 1)
        size = max(1, CHUNK_VALUES // int(fine + coarse))
        return (self[start : start + size] for start in range(0, len(self), size))

    def random_subset(self, count: int) -> "Region":
        """Returns a random choice of times. It ignores the config's seed, so all runs are scored on the same ones."""
        return self[np.sort(np.random.default_rng(0).permutation(len(self))[:count])]

    def _read(self, read: Callable[[Paired, np.ndarray], np.ndarray]) -> np.ndarray:
        runs = itertools.groupby(self.places, key=lambda place: place[0])
        return np.concatenate([read(self.files[file], np.array(list(run))[:, 1]) for file, run in runs])


def join(name: str, files: Sequence[Paired], *, by_start: bool = False) -> Region:
    """Returns the files of one grid as a region. The files and their times may be in any order, and may overlap.

    With `by_start`, forecasts from different starts are all kept, so that a valid time may come several times.
    """
    files = _without_changing_fields(files)
    for file in files[1:]:
        _check_joinable(files[0], file, by_start)
    stamps = np.concatenate([file.stamps for file in files])
    places = np.array([(number, row) for number, file in enumerate(files) for row in range(len(file.stamps))])
    region = Region(name, tuple(files), stamps, places)
    leads = region.leads if by_start else np.zeros(len(region))
    order = np.lexsort([-leads, stamps])
    region, leads = region[order], leads[order]
    is_repeat = np.append(False, (region.stamps[1:] == region.stamps[:-1]) & (leads[1:] == leads[:-1]))
    for earlier, later in zip(region[np.roll(is_repeat, -1)].chunks(), region[is_repeat].chunks(), strict=True):
        if by_start:
            _require_same_members(earlier, later)
        _require_same_values(earlier, later)
    return region[~is_repeat]


def open_regions(
    sources: Sequence[Source],
    factor: int | None = None,
    declared: Declaration = Declaration(),
    *,
    by_start: bool = False,
) -> list[Region]:
    """Returns one region for each grid, named after the attribute `region` or else after its earliest file."""
    groups: list[list[Paired]] = []
    stems = {open_paired(source, factor, declared): _stem(source) for source in sources}
    for file in stems:
        if group := next((group for group in groups if same_place(group[0], file)), None):
            group.append(file)
        else:
            groups.append([file])
    regions: dict[str, Region] = {}
    for group in groups:
        group.sort(key=lambda file: min(file.stamps))
        name = safe_name(str(group[0].dataset.attrs.get("region", stems[group[0]])))
        if name in regions:
            raise InputError(
                f"{regions[name].source} and {group[0].source} are on different grids, yet both are called {name!r}. "
                "Rename one, or give it another attribute 'region'."
            )
        regions[name] = join(name, group, by_start=by_start)
    return list(regions.values())


def same_place(a: Paired, b: Paired) -> bool:
    """Returns whether two datasets are on one grid. Without coordinates, their static fields decide."""
    matches = a.grid.matches(b.grid)
    return not _static_differences(a, b) if matches is None else matches


def _stem(source: Source) -> str:
    location = source.encoding.get("source", "region") if isinstance(source, xr.Dataset) else source
    return Path(str(location).partition("?")[0] if is_url(location) else str(location)).stem


def _static_differences(a: Paired, b: Paired) -> list[str]:
    shared = ({name: units} for name, units in a.static.items() if name in b.static)
    is_same = functools.partial(np.allclose, rtol=1e-3, atol=1e-3, equal_nan=True)
    return [name for one in shared for name in one if not is_same(a.read_static(one), b.read_static(one))]


def _without_changing_fields(files: Sequence[Paired]) -> list[Paired]:
    """Drops the fields that were constant in time in one file, but are not the same in all files."""
    doubtful = {name for file in files for name in file.static if file.dataset[name].encoding.get(HAD_TIMES)}
    changing = {name for name in doubtful if not all(name in file.static for file in files)}
    changing |= {name for file in files[1:] if doubtful for name in _static_differences(files[0], file)} & doubtful
    return [file.without(changing) if changing else file for file in files]


def _require_same_members(a: Region, b: Region) -> None:
    for pair in np.unique(np.c_[a.places[:, 0], b.places[:, 0]], axis=0):
        one, other = (a.files[number] for number in pair)
        if one.lone_member != other.lone_member and one.lone_member and other.lone_member:
            raise InputError(
                f"{one.source} and {other.source} hold the members {one.lone_member} and {other.lone_member} of the "
                "same times. Forecast them one at a time, or join them along a dimension 'input_member'."
            )


def _require_same_values(a: Region, b: Region) -> None:
    """Raises `InputError` unless the regions agree at each time, to within the precision of their packing."""
    files = [a.files[number] for number in np.union1d(a.places[:, 0], b.places[:, 0])]
    shared = {name: unit for name, unit in files[0].predictors.items() if all(name in f.predictors for f in files)}
    for name in [TARGET] * all(file.has_target for file in files) + list(shared):
        one, other = (r.targets() if name == TARGET else r.predictors({name: shared[name]}) for r in (a, b))
        spread = np.ptp(one[~np.isnan(one)]) if np.isfinite(one).any() else 0
        step = max(file.packing_step(name, shared.get(name, RAIN_UNITS)) for file in files)
        is_same = np.isclose(one, other, 1e-4, 1e-3 * spread + step, equal_nan=True).reshape(len(a), -1).all(axis=1)
        if not is_same.all():
            sources = dict.fromkeys(r.files[r.places[is_same.argmin(), 0]].source for r in (a, b))
            raise InputError(
                f"The time {a.stamps[is_same.argmin()]} comes twice in {' and '.join(sources)}, with different values "
                f"of {name!r}. Keep one of the two; if these are different regions, give each its own lat and lon."
            )


def _check_joinable(first: Paired, other: Paired, by_start: bool) -> None:
    # Forecasts that keep a lead for each time need to agree only in their members.
    part = slice(int(by_start and first.timing.leads is not None and other.timing.leads is not None), None)
    labels = [[label[part] for label in file.case_labels] for file in (first, other)]
    agreements = {
        "calendars": first.timing.calendar == other.timing.calendar,
        "accumulation periods": same_period(first.period_hours, other.period_hours),
        "lead times or input members": labels[0] == labels[1]
        and not (first.has_target and other.has_target and first.runs != other.runs),
        f"static fields {(changed := _static_differences(first, other))}": not changed,
    }
    if differences := [what for what, agree in agreements.items() if not agree]:
        raise InputError(
            f"{first.source} and {other.source} are on one grid, but have different {' and '.join(differences)}, "
            "so they cannot be joined in time. Make them agree, or use one of them."
        )


def fingerprint_values(region: Region, predictors: Fields, static: Fields, cache: Path) -> str:
    """Returns a fingerprint of the region's times, target and given fields. Reading them also checks their values.

    A moved or rewritten file keeps it. It is cached while the files keep their paths, sizes and modification times.
    """
    labels = region.stamps.tolist(), region.case_labels, region.period_hours
    request = fingerprint(labels, predictors, static)
    memo = cache / "fingerprints" / fingerprint(request, fingerprint_sources(region))
    remembered, _, check = (memo.read_text("latin-1") if memo.exists() else "").partition(" ")
    if check == fingerprint(remembered):  # A cached fingerprint that is cut short or damaged is computed again.
        return remembered
    targets, inputs = hashlib.sha256(), hashlib.sha256(_bytes(region.read_static(static)))
    for chunk in progress(list(region.chunks()), f"Checking {region.name}"):
        targets.update(_bytes(chunk._read(Paired.read_recorded_targets)))
        inputs.update(_bytes(chunk.predictors(predictors)))
    result = fingerprint(request, region.grid.shape, targets.hexdigest(), inputs.hexdigest())
    if all(file.path for file in region.files):
        memo.parent.mkdir(parents=True, exist_ok=True)
        # This is one small write, and every job that shares the cache writes the same bytes.
        memo.write_text(f"{result} {fingerprint(result)}")
    return result


def fingerprint_predictors(region: Region, predictors: Fields) -> str:
    """Returns a fingerprint of the region's times and predictors. It reads them on every call."""
    values = hashlib.sha256()
    for chunk in region.chunks():
        values.update(_bytes(chunk.predictors(predictors)))
    return fingerprint(region.stamps.tolist(), region.labels(), predictors, values.hexdigest())


def fingerprint_sources(region: Region) -> str:
    """Returns a fingerprint of the region's files and of what is declared about them, without reading them.

    Data in memory or at a URL may change without notice, so it gets a new fingerprint each time.
    """
    return fingerprint([(fingerprint_files(f.path) if f.path else uuid.uuid4().hex, f.declared) for f in region.files])


def _bytes(values: np.ndarray) -> bytes:
    return np.where(np.isnan(values), np.float32(np.nan), values).tobytes()  # NaN has many bit patterns.
