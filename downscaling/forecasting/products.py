"""The products that forecasters issue in place of members: means, quantiles, class counts and probabilities.

Members are counted one at a time on the device that drew them, so memory does not grow with their number.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import netCDF4
import numpy as np
import xarray as xr

from downscaling.data.schema import FINE
from downscaling.forecasting.members import Block
from downscaling.forecasting.output import EmptyVariable, Frame, create_file
from downscaling.runtime import files
from downscaling.runtime.progress import progress
from downscaling.settings import ProductSettings

BINS, LIGHT = 256, 0.1  # The bins have equal widths in `log(LIGHT + depth)`, in mm. The first is for no rain.
SHORT_THRESHOLDS = (0.1, 0.5, 1, 2, 5, 10, 20)  # These depths in mm are for accumulation periods under 6 hours.
LONG_THRESHOLDS = (1, 5, 10, 25, 50, 100)
MEAN, QUANTILES, COUNTS, EXCEEDANCE = "precipitation_mean", "precipitation_quantile", "class_count", "exceedance"

Fields = dict[str, np.ndarray]


class Counts(NamedTuple):
    total: jax.Array  # [cell], in mm
    lost: jax.Array  # The rounding error of the total, as in Kahan's summation.
    reached: jax.Array  # The number of members at or above each threshold, [threshold, cell].
    histograms: jax.Array | None  # [bin, cell]


@dataclasses.dataclass(frozen=True)
class Counter:
    """Pure functions of `Counts`. Equal counters share their compiled code."""

    cells: int
    count_type: np.dtype  # It must hold the number of members.
    hours: float  # The factor from mm/h to mm.
    cap: float  # The upper limit of the rain, in mm/h.
    thresholds: tuple[float, ...]  # These are depths in mm.
    levels: tuple[float, ...]  # The levels of the quantiles.

    @property
    def _bin_width(self) -> float:
        return float(np.log1p(self.cap * self.hours / LIGHT)) / (BINS - 1)

    @functools.partial(jax.jit, static_argnums=0)
    def start(self) -> Counts:
        """Returns the counts of no members."""
        histograms = jnp.zeros((BINS, self.cells), self.count_type) if self.levels else None
        total, lost = jnp.zeros((2, self.cells), jnp.float32)
        return Counts(total, lost, jnp.zeros((len(self.thresholds), self.cells), jnp.int32), histograms)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def add(self, counts: Counts, member: jax.Array) -> Counts:
        """Counts a field in mm/h. The arrays of `counts` are reused for the result."""
        depths, histograms = member.ravel() * self.hours, counts.histograms
        term = depths + counts.lost
        total = counts.total + term
        if histograms is not None:
            bins = jnp.minimum(jnp.ceil(jnp.log1p(depths / LIGHT) / self._bin_width), BINS - 1).astype(jnp.int32)
            histograms = histograms.at[bins, jnp.arange(self.cells)].add(1, unique_indices=True)
        reached = counts.reached + (depths >= np.array(self.thresholds, np.float32)[:, None])
        return Counts(total, term - (total - counts.total), reached, histograms)

    def quantiles(self, histograms: jax.Array, members: int) -> jax.Array:
        """Returns `[level, cell]` in mm, as `np.quantile` would if each member were in the middle of its bin."""
        ranks = np.array(self.levels)[:, None] * (members - 1)
        return self._between(histograms, np.stack([np.floor(ranks), np.ceil(ranks)]).astype(np.int32), ranks % 1)

    @functools.partial(jax.jit, static_argnums=0)
    def _between(self, histograms: jax.Array, whole_ranks: jax.Array, shares: jax.Array) -> jax.Array:
        """Returns the values that lie these `shares` of the way from the members of one rank to those of another."""

        def pass_bin(state: tuple[jax.Array, jax.Array], in_bin: jax.Array) -> tuple[tuple[jax.Array, jax.Array], None]:
            running = state[0] + in_bin.astype(jnp.int32)
            return (running, state[1] + (running <= whole_ranks)), None

        first = jnp.zeros(self.cells, jnp.int32), jnp.zeros((2, len(shares), self.cells), jnp.uint8)
        (_, bins), _ = jax.lax.scan(pass_bin, first, histograms, unroll=8)
        centres = LIGHT * np.expm1(np.maximum(np.arange(BINS) - 0.5, 0) * self._bin_width)
        lower, upper = jnp.asarray(centres, jnp.float32)[bins]
        return lower + shares * (upper - lower)


class Products:
    """The products of one forecast. Each time and lead has its own, from the members of all its input members."""

    def __init__(self, frame: Frame, settings: ProductSettings) -> None:
        self.frame, self.levels = frame, np.unique(settings.quantiles)
        self.hours = frame.target.nominal_hours
        self.thresholds = np.unique(settings.thresholds or (SHORT_THRESHOLDS if self.hours < 6 else LONG_THRESHOLDS))
        self.inputs = frame.sizes.get("input_member", 1)
        self.members = self.inputs * frame.members
        self.leading = {dim: size for dim, size in frame.sizes.items() if dim not in ("input_member", "member", *FINE)}
        levels = tuple(self.thresholds.tolist()), tuple(self.levels.tolist())
        count_type = np.promote_types(np.uint16, np.min_scalar_type(self.members))
        self._counter = Counter(
            math.prod(frame.grid.shape), count_type, self.hours, frame.target.valid_range[1], *levels
        )

    def gather(self, blocks: Iterable[Block]) -> Iterator[tuple[tuple[int, ...], Fields]]:
        """Yields the index and the fields of each finished time and lead, in the target's units and directions."""
        unfinished, frame = dict[int, tuple[int, Counts]](), self.frame
        with progress(None, "Sampling", total=len(frame.timeline.places) * frame.fields_per_time, unit="member") as bar:
            for block in blocks:
                for case, members in enumerate(block.values, block.first_case):
                    counted, counts = unfinished.pop(group := case // self.inputs, None) or (0, self._counter.start())
                    for member in members:
                        counts = self._counter.add(counts, member)
                    bar.update(len(members))
                    if counted + len(members) < self.members:
                        unfinished[group] = counted + len(members), counts
                    else:
                        yield self.place(group), self._fields(counts)

    def _fields(self, counts: Counts) -> Fields:
        to_units, reached = 1 / self.frame.target.scale / self.hours, np.asarray(counts.reached)
        found = {
            MEAN: np.asarray(counts.total) * (to_units / self.members),
            EXCEEDANCE: reached / np.float32(self.members),
            COUNTS: -np.diff(reached, axis=0, prepend=np.int32(self.members), append=np.int32(0)),
        }
        if counts.histograms is not None:
            found[QUANTILES] = np.asarray(self._counter.quantiles(counts.histograms, self.members)) * to_units
        return {
            name: self.frame.finished(a.reshape(*a.shape[:-1], *self.frame.grid.shape), _blank(a.dtype))
            for name, a in found.items()
        }

    def place(self, group: int) -> tuple[int, ...]:
        """Returns the index along `leading` of one time and lead, which are counted in the order of drawing."""
        return self.frame.place(*divmod(group * self.members, self.frame.fields_per_time))[: len(self.leading)]

    def variables(self) -> dict[str, EmptyVariable]:
        rain = self.frame.target_attributes()
        plain = {"units": "1"} | {name: rain[name] for name in rain if name == "grid_mapping"}
        amount = {name: value for name, value in rain.items() if name != "standard_name"}
        found = {
            MEAN: ((), np.float32, rain | {"long_name": "mean of the members"}),
            QUANTILES: (("quantile",), np.float32, amount | {"long_name": "quantile of the members"}),
            EXCEEDANCE: (
                ("threshold",),
                np.float32,
                plain | {"long_name": "share of members at or above the threshold"},
            ),
            COUNTS: (("rain_class",), np.int32, plain | {"long_name": "members from this class's edge to the next's"}),
        }
        wanted = (name for name in found if name != QUANTILES or len(self.levels))
        return {name: ((*self.leading, *found[name][0], *FINE), *found[name][1:]) for name in wanted}

    def coordinates(self) -> xr.Dataset:
        period = self.frame.target.implied_period
        depth = {"units": "mm" if period == self.hours else "mm h-1"}
        dataset = self.frame.coordinates().drop_vars(["member", "input_member"], errors="ignore")
        dataset = dataset.assign_coords(
            threshold=("threshold", self.thresholds.astype(float), depth | {"long_name": "threshold of rain"}),
            rain_class=("rain_class", np.append(0.0, self.thresholds), depth | {"long_name": "lower edge"}),
        )
        if len(self.levels):
            dataset.coords["quantile"] = "quantile", self.levels, {"units": "1", "long_name": "level of the quantile"}
        for name in dataset.coords.keys() & {"threshold", "rain_class", "quantile"}:
            dataset.variables[name].encoding["_FillValue"] = None
        return dataset.assign_attrs(members=self.members)

    def to_dataset(self, blocks: Iterable[Block]) -> xr.Dataset:
        dataset = self.coordinates()
        sizes = self.frame.sizes | dict(dataset.sizes)
        for name, (dims, dtype, attributes) in self.variables().items():
            dataset[name] = dims, np.full([sizes[dim] for dim in dims], _blank(dtype), dtype), attributes
        for index, fields in self.gather(blocks):
            for name, values in fields.items():
                dataset[name].values[index] = values
        return dataset

    def to_file(self, path: Path, blocks: Iterable[Block], before_replacing: Callable[[], None]) -> None:
        with files.atomically(path) as partial:
            create_file(partial, self.coordinates(), self.frame.grid, self.variables())
            with netCDF4.Dataset(partial, "a") as file:
                if len(self.frame.timeline.places) < math.prod(self.frame.timeline.sizes.values()):
                    for index in np.ndindex(*self.leading.values()):  # Some starts lack some leads.
                        file[COUNTS][index] = 0
                for index, fields in self.gather(blocks):
                    for name, values in fields.items():
                        file[name][index] = values
            before_replacing()


def _blank(dtype: Any) -> float:
    """Returns the value of a cell that has no members: none are counted, and all else is unknown."""
    return np.nan if np.dtype(dtype).kind == "f" else 0
