"""What forecasters issue in place of members. It is gathered as they are drawn, so memory does not grow with them."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr

from downscaling import files
from downscaling.cf import units
from downscaling.data.form import FINE
from downscaling.data.transforms import RainTransform
from downscaling.forecasting.members import Block
from downscaling.forecasting.output import Form, Frame, create_file
from downscaling.progress import progress
from downscaling.settings import ProductSettings

SHORT_THRESHOLDS, LONG_THRESHOLDS = (0.1, 0.5, 1, 2, 5, 10, 20), (1, 5, 10, 25, 50, 100)  # In mm; long from 6 hours.
BINS, LIGHT = 256, 0.1  # A cell's histogram is even in `log(LIGHT + depth)`, in mm. Its first bin is for no rain.
ROWS_AT_ONCE = 2**12  # Of those histograms, when quantiles are read off them.
MEAN, QUANTILES, COUNTS, CHANCES = "precipitation_mean", "precipitation_quantile", "class_count", "exceedance"

Fields = dict[str, np.ndarray]


class Products:
    """Those of one forecast. Each time and lead has its own, from the members of all its input members."""

    def __init__(self, frame: Frame, settings: ProductSettings, rain: RainTransform) -> None:
        self.frame, self.levels = frame, np.unique(settings.quantiles)
        self.hours = units.nominal_hours(frame.units, frame.period_hours)
        self.thresholds = np.unique(settings.thresholds or (SHORT_THRESHOLDS if self.hours < 6 else LONG_THRESHOLDS))
        self.bin_width = math.log1p(rain.cap * self.hours / LIGHT) / (BINS - 1)
        self.inputs = frame.sizes.get("input_member", 1)
        self.members = self.inputs * frame.members
        self.leading = {dim: size for dim, size in frame.sizes.items() if dim not in ("input_member", "member", *FINE)}

    def gather(self, blocks: Iterable[Block]) -> Iterator[tuple[tuple[int, ...], Fields]]:
        """Each time and lead's index with its fields, in the target's units and directions, once it is complete."""
        tallies, frame = dict[int, _Tally](), self.frame
        with progress(None, "Sampling", total=len(frame.timeline.places) * frame.fields_per_time, unit="member") as bar:
            for block in blocks:
                for case, members in enumerate(block.values, block.first_case):
                    if (group := case // self.inputs) not in tallies:
                        tallies[group] = _Tally(self)
                    for member in members:
                        tallies[group].add(member)
                    bar.update(len(members))
                    if tallies[group].members == self.members:
                        yield self.place(group), tallies.pop(group).fields()

    def place(self, group: int) -> tuple[int, ...]:
        """Returns the index along `leading` of one time and lead, which are counted in the order of drawing."""
        return self.frame.place(*divmod(group * self.members, self.frame.fields_per_time))[: len(self.leading)]

    def variables(self) -> dict[str, Form]:
        rain = self.frame.rain_attributes()
        plain = {"units": "1"} | {name: rain[name] for name in rain if name == "grid_mapping"}
        amount = {name: value for name, value in rain.items() if name != "standard_name"}
        found = {
            MEAN: ((), np.float32, rain | {"long_name": "mean of the members"}),
            QUANTILES: (("quantile",), np.float32, amount | {"long_name": "quantile of the members"}),
            CHANCES: (("threshold",), np.float32, plain | {"long_name": "share of members at or above the threshold"}),
            COUNTS: (("rain_class",), np.int32, plain | {"long_name": "members from this class's edge to the next's"}),
        }
        wanted = (name for name in found if name != QUANTILES or len(self.levels))
        return {name: Form((*self.leading, *found[name][0], *FINE), *found[name][1:]) for name in wanted}

    def coordinates(self) -> xr.Dataset:
        period = units.implied_period(self.frame.units, self.frame.period_hours)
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


class _Tally:
    """The members of one time and lead so far."""

    def __init__(self, products: Products) -> None:
        self._products, self.members, cells = products, 0, math.prod(products.frame.grid.shape)
        self._sum, self._reached = np.zeros(cells), np.zeros((len(products.thresholds), cells), np.int32)
        count_type = np.promote_types(np.uint16, np.min_scalar_type(products.members))
        self._histograms = np.zeros((cells * bool(len(products.levels)), BINS), count_type)

    def add(self, member: np.ndarray) -> None:
        """In mm/h."""
        depths = member.ravel() * np.float32(self._products.hours)
        self.members += 1
        self._sum += depths
        self._reached += depths >= self._products.thresholds.astype(np.float32)[:, None]
        if len(self._histograms):
            bins = np.minimum(np.ceil(np.log1p(depths / LIGHT) / self._products.bin_width), BINS - 1).astype(int)
            self._histograms.reshape(-1)[np.arange(0, self._histograms.size, BINS) + bins] += 1

    def fields(self) -> Fields:
        frame = self._products.frame
        to_units = frame.scale / self._products.hours
        found = {
            MEAN: self._sum * (to_units / self.members),
            CHANCES: self._reached / np.float32(self.members),
            COUNTS: -np.diff(self._reached, axis=0, prepend=np.int32(self.members), append=np.int32(0)),
        }
        if len(self._histograms):
            parts = np.split(self._histograms, range(ROWS_AT_ONCE, len(self._histograms), ROWS_AT_ONCE))
            found[QUANTILES] = np.concatenate([self._quantiles(part) for part in parts], axis=1) * to_units
        return {
            name: frame.finished(a.reshape(*a.shape[:-1], *frame.grid.shape), _blank(a.dtype))
            for name, a in found.items()
        }

    def _quantiles(self, histograms: np.ndarray) -> np.ndarray:
        """As `np.quantile` would give them, `[level, cell]`, had each member been in the middle of its bin."""
        centres = LIGHT * np.expm1(np.maximum(np.arange(BINS) - 0.5, 0) * self._products.bin_width)
        # The running count through all the cells rises, so one search finds a rank in each of them.
        running, firsts = np.cumsum(histograms, dtype=np.int64), np.arange(len(histograms)) * self.members
        ranks = self._products.levels[:, None] * (self.members - 1)
        lower, upper = (
            centres[np.searchsorted(running, firsts + whole(ranks).astype(int), "right") % BINS]
            for whole in (np.floor, np.ceil)
        )
        return lower + (ranks % 1) * (upper - lower)
