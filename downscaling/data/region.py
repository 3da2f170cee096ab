"""A region: the paired datasets on one grid, joined in time."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import xarray as xr

from downscaling.data.form import TARGET
from downscaling.data.grid import Grid
from downscaling.data.paired import Fields, Paired

CHUNK_VALUES = 2**23  # How much is read at once.


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """Some times of a region, in order. Nothing is read until it is asked for."""

    name: str
    files: tuple[Paired, ...]
    stamps: np.ndarray  # [time], ISO 8601 text
    places: np.ndarray  # [time, 2]: the file, and the row in it

    def __len__(self) -> int:
        return len(self.stamps)

    def __getitem__(self, times: slice | np.ndarray) -> "Region":
        return dataclasses.replace(self, stamps=self.stamps[times], places=self.places[times])

    @property
    def first(self) -> Paired:
        """The file that speaks for all in what they share: grid, cases, period and static fields."""
        return self.files[0]

    @property
    def grid(self) -> Grid:
        return self.first.grid

    @property
    def source(self) -> str:
        return self.first.source + (f" and {len(self.files) - 1} more" if len(self.files) > 1 else "")

    @property
    def rain_units(self) -> str:
        return self.first.units_of(TARGET)

    @property
    def is_synthetic(self) -> bool:
        return any(file.dataset.attrs.get("synthetic") == "true" for file in self.files)

    @property
    def ends(self) -> np.ndarray:
        """Like `stamps`, but of the periods' ends wherever time bounds give them."""
        return self._read(lambda file, rows: file.ends[rows])

    @property
    def bounds(self) -> np.ndarray | None:
        """`[time, 2]`: the start and the end of each period in seconds, if every file says when its periods end."""
        if any(file.timing.bounds is None for file in self.files):
            return None
        return self._read(lambda file, rows: np.asarray(file.timing.bounds).T[rows])

    @property
    def leads(self) -> np.ndarray:
        """The lead of each time's first case, in seconds. It is 0 where the inputs are no forecast."""
        return self._read(lambda file, rows: np.array([file.labels_at(row)[0][0] for row in rows]))

    def labels(self) -> list[list[tuple[int, str]]]:
        """Returns the lead in seconds and the input member of each case of each time."""
        return [self.files[file].labels_at(row) for file, row in self.places]

    def times(self) -> xr.Variable:
        values = self._read(lambda file, rows: file.dataset["time"].values[rows])
        return xr.Variable("time", values, {"standard_name": "time"})

    @property
    def months(self) -> np.ndarray:
        """Of each time, as in "1999-12". They match across calendars, where days do not."""
        return self._read(lambda file, rows: file.months[rows]) if len(self) else self.stamps

    def targets(self) -> np.ndarray:
        """`[time, run, H, W]` in mm/h, NaN where not observed."""
        return self._read(Paired.read_targets)

    def recorded_targets(self) -> np.ndarray:
        return self._read(Paired.read_recorded_targets)

    def observations(self) -> Iterator[np.ndarray]:
        """The target of each case in turn."""
        cases = range(len(self.first.case_labels))
        return (runs[case % len(runs)] for chunk in self.chunks() for runs in chunk.targets() for case in cases)

    def predictors(self, fields: Fields) -> np.ndarray:
        """`[time, case, h, w, P]`."""
        return self._read(lambda file, rows: file.read_predictors(rows, fields))

    def chunks(self) -> Iterator["Region"]:
        """Consecutive parts that are small enough to read whole."""
        coarse = np.prod(self.grid.coarse_shape) * len(self.first.predictors) * len(self.first.case_labels)
        fine = np.prod(self.grid.shape) * (self.first.runs if self.first.has_target else 1)
        size = max(1, CHUNK_VALUES // int(fine + coarse))
        return (self[start : start + size] for start in range(0, len(self), size))

    def at_most(self, count: int) -> "Region":
        """A random choice of times. It ignores the config's seed, so that all runs are scored on the same ones."""
        return self[np.sort(np.random.default_rng(0).permutation(len(self))[:count])]

    def _read(self, read: Callable[[Paired, np.ndarray], np.ndarray]) -> np.ndarray:
        runs = itertools.groupby(self.places, key=lambda place: place[0])
        return np.concatenate([read(self.files[file], np.array(list(run))[:, 1]) for file, run in runs])
