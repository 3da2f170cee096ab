"""Date ranges, climate periods and seasons, and the division of data into training, validation and test splits.

Dates are compared as ISO 8601 text, which works in every calendar.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from downscaling.cf.declaration import declared_in
from downscaling.cf.periods import same_period
from downscaling.cf.units import implied_period
from downscaling.data.paired import Source
from downscaling.data.region import Region, fingerprint_values, open_regions
from downscaling.data.schema import DATES_SEEN, TARGET, Schema
from downscaling.errors import InputError
from downscaling.family import Layout
from downscaling.settings import DataSettings, comma_separated

SEASONS = ("DJF", "MAM", "JJA", "SON")
LONGEST_GAP = 5  # A gap of more years than this starts a new climate period.
_DATE = r"\d{4}(?:-(?:0[1-9]|1[0-2])(?:-(?:0[1-9]|[12]\d|3[01])(?:T\d\d(?::\d\d(?::\d\d)?)?)?)?)?"
_RANGE = re.compile(rf"(?:(?P<region>[\w.-]+)=)?(?P<start>{_DATE})(?:\s*(?:/|:|\.\.)\s*(?P<end>{_DATE}))?")

Span = tuple[str, str]  # The first and the last date, of any precision: ("2016", "2018-06").
ClimatePeriods = dict[str, Span]  # They are in order, with names such as "1980-2000".
Splits = dict[str, Region]  # The keys are those of `TENTHS`.

TENTHS = {"train": 7, "validation": 1, "test": 2}  # The default share of each split.


def parse_ranges(field: str, text: str, names: Sequence[str]) -> dict[str, list[Span]]:
    """Returns each region's spans in the config's `field`: those given with its name, or else those with no name."""
    found: dict[str | None, list[Span]] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        match = _RANGE.fullmatch(item)
        if not match:
            raise InputError(
                f"{field} has {item!r}. Write a range as START/END, such as 2016/2018 or "
                "2016-01-01/2018-06-30, with REGION= before it if it is for one region."
            )
        if match["region"] not in (None, *names):
            raise InputError(f"{field} names the region {match['region']!r}. Use one of {list(names)}.")
        found.setdefault(match["region"], []).append((match["start"], match["end"] or match["start"]))
    return {name: found.get(name, found.get(None, [])) for name in names}


def recorded_dates(attributes: Mapping[Any, Any], split: str, source: str) -> list[Span]:
    """Returns the dates that a forecast's attributes say its model has seen, for one key of `DATES_SEEN`."""
    text = str(attributes.get(name := DATES_SEEN[split], ""))
    return parse_ranges(f"The attribute {name} of {source}", text, [""])[""]


def within(stamps: np.ndarray, ranges: Sequence[Span]) -> np.ndarray:
    """Returns whether each stamp is in any range. It bisects, since a split by random days has thousands of ranges."""
    spans = [(start, f"{end}~") for start, end in ranges if start < f"{end}~"]  # The tilde sorts after any later part.
    starts, ends = np.sort(np.array(spans, str).reshape(-1, 2), axis=0).T
    return np.searchsorted(starts, stamps, "right") > np.searchsorted(ends, stamps)


def spans_of(ends: Sequence[str]) -> list[Span]:
    """Returns spans from their stored form, which is one flat list of first and last times."""
    return list(zip(ends[::2], ends[1::2], strict=True))


def climate_periods(region: Region, text: str) -> ClimatePeriods:
    """Returns the climate periods that `config.data.periods` names, or else the stretches of data between long gaps."""
    stamps = np.concatenate([file.stamps for file in region.files])
    if "=" in text:
        raise InputError(f"config.data.periods is {text!r}, but all regions share them. Give ranges with no names.")
    if not (spans := sorted(parse_ranges("config.data.periods", text, [""])[""])):
        years = np.unique(stamps.astype("U4"))
        stretches = np.split(years, 1 + np.flatnonzero(np.diff(years.astype(int)) > LONGEST_GAP))
        spans = [(str(stretch[0]), str(stretch[-1])) for stretch in stretches]
    periods = {f"{start[:4]}-{end[:4]}": (start, end) for start, end in spans}
    uses = np.sum([within(stamps, [span]) for span in spans], axis=0)
    if len(periods) < len(spans) or uses.max() != 1:
        raise InputError(
            f"config.data.periods is {text!r}, and {region.source} runs from {min(stamps)} to {max(stamps)}. "
            "Give ranges of years that hold some of its times and do not overlap."
        )
    return periods


def climate_period_indices(stamps: np.ndarray, periods: ClimatePeriods) -> np.ndarray:
    """Returns the index of each time's climate period, or -1 if it is in none."""
    return np.select([within(stamps, [span]) for span in periods.values()], range(len(periods)), -1)


def years_and_seasons(months: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each month's year and index in `SEASONS`. December counts in the next year, to keep winters whole."""
    counts = np.array([12 * int(month[:4]) + int(month[5:]) for month in months], int)
    return counts // 12, counts % 12 // 3


def split_regions(
    regions: Sequence[Region], settings: DataSettings, earlier: Mapping[str, Mapping[str, Sequence[str]]]
) -> list[Splits]:
    """Splits each region's times.

    Args:
        regions: The regions, with all their times.
        settings: A split may have ranges, such as `2016/2018,portland=2018/2019`. The others share the remaining times.
        earlier: For each region, the `spans` that this experiment began with, so that adding data moves no split.
    """
    names = [region.name for region in regions]
    asked = {split: parse_ranges(f"config.data.{split}", getattr(settings, split), names) for split in TENTHS}
    masks = [_split(region, asked, settings, earlier.get(region.name, {})) for region in regions]
    seen = np.array([], "U19")
    for split in TENTHS:
        name = "training" if split == "train" else split
        for region, mask in zip(regions, masks, strict=True):
            if not mask[split].any():
                raise InputError(
                    f"{region.source} has too few times: of its {len(region)}, from {region.stamps[0]} to "
                    f"{region.stamps[-1]}, none is left for the {name} split. A 70/10/20 split needs 10 or more, "
                    "and a split by seasons needs 3 years in a climate period. "
                    f"Add data, or set --config.data.{split}=START/END to dates that it has."
                )
            if not asked[split][region.name]:  # These times may be in an earlier split of another region.
                mask[split] &= ~np.isin(region.stamps, seen)
            if not mask[split].any():
                raise InputError(
                    f"The model would see all the {name} times of {region.source} in other regions. Give all regions "
                    "the same splits, with --config.data.train, --config.data.validation and --config.data.test."
                )
        used = (region.stamps[mask[split]] for region, mask in zip(regions, masks, strict=True))
        seen = np.concatenate([seen, *used])
    return [{split: region[mask[split]] for split in TENTHS} for region, mask in zip(regions, masks, strict=True)]


def spans(splits: Splits) -> dict[str, list[str]]:
    """Returns, for each split, the first and the last time of each of its stretches, in one flat list."""
    stamps = np.sort(np.concatenate([times.stamps for times in splits.values()]))

    def ends(times: Region) -> list[str]:
        changes = np.flatnonzero(np.diff(np.isin(stamps, times.stamps), prepend=False, append=False))
        return stamps[changes - np.arange(len(changes)) % 2].tolist()

    return {split: ends(times) for split, times in splits.items()}


def _split(
    region: Region,
    asked: Mapping[str, Mapping[str, list[Span]]],
    settings: DataSettings,
    earlier: Mapping[str, Sequence[str]],
) -> dict[str, np.ndarray]:
    masks = {split: within(region.stamps, asked[split][region.name]) for split in TENTHS if asked[split][region.name]}
    uses = sum(masks.values(), np.zeros(len(region), int))
    if (uses > 1).any():
        raise InputError(
            f"{region.stamps[uses > 1][0]} in {region.source} is in more than one of config.data.train, validation "
            "and test. Change the ranges so that they do not overlap."
        )
    free, shares = uses == 0, {split: tenths for split, tenths in TENTHS.items() if split not in masks}
    if earlier:
        return masks | {split: free & within(region.stamps, spans_of(earlier[split])) for split in shares}
    if settings.split == "seasons" and shares:
        period = climate_period_indices(region.stamps, climate_periods(region, settings.periods))
        share_of_time = _assign_seasons(region.months, period, free, list(shares.values()))
    elif settings.split == "random_days" and shares:
        share_of_time = _assign_days(region.stamps, free, list(shares.values()))
    else:
        sizes = [free.sum() * tenths // sum(shares.values()) for tenths in shares.values()]
        share_of_time = np.searchsorted(np.cumsum(sizes[:-1]), np.cumsum(free))
    return masks | {split: free & (share_of_time == index) for index, split in enumerate(shares)}


def _assign_days(stamps: np.ndarray, free: np.ndarray, tenths: Sequence[int]) -> np.ndarray:
    """Returns each time's split. As in Addison et al., the shuffled days go to validation first, and then to test."""
    days, shares = stamps.astype("U10"), np.zeros(len(stamps), int)
    shuffled = np.random.default_rng(42).permutation(np.unique(days[free]))
    ends = np.cumsum(tenths[1:], dtype=int) * len(shuffled) // sum(tenths)
    for share, part in enumerate(np.split(shuffled, ends)[:-1], 1):
        shares[np.isin(days, part)] = share
    return shares


def _assign_seasons(months: np.ndarray, period: np.ndarray, free: np.ndarray, tenths: Sequence[int]) -> np.ndarray:
    """Returns each time's split. In each climate period, each season's years are assigned at random by a fixed seed."""
    years, seasons = years_and_seasons(months)
    shares = np.zeros(len(months), int)
    for group in np.unique(np.c_[period, seasons][free], axis=0):
        is_in_group = free & (period == group[0]) & (seasons == group[1])
        order = np.random.default_rng(group + 1).permutation(np.unique(years[is_in_group]))
        if len(order) >= len(tenths):
            sizes = [max(1, round(len(order) * part / sum(tenths))) for part in tenths[1:]]
            for share, chosen in enumerate(np.split(order, np.cumsum(sizes))[:-1], 1):
                shares[is_in_group & np.isin(years, chosen)] = share
    return shares


@dataclasses.dataclass(frozen=True)
class SplitData:
    """The data of one experiment: its regions, checked against one another and split in time."""

    regions: dict[str, Splits]
    schema: Schema  # Its units and accumulation period are those of the first region.
    cache: Path

    def split(self, name: str) -> list[Region]:
        """Returns the times of each region that are in the split "train", "validation" or "test"."""
        return [splits[name] for splits in self.regions.values()]

    def fingerprint(self, region: Region) -> str:
        """Returns the fingerprint of the schema's fields in some times. Computing it reads and checks them all."""
        return fingerprint_values(region, self.schema.predictors, self.schema.static, self.cache)

    @functools.cached_property
    def fingerprints(self) -> dict[str, dict[str, str]]:
        """For each region, the fingerprints of its training split and of its validation split."""
        used = "train", "validation"
        return {name: {split: self.fingerprint(found[split]) for split in used} for name, found in self.regions.items()}

    @property
    def record(self) -> dict[str, dict[str, Any]]:
        """For each region, what a work directory stores to recognise this data again."""
        return {n: {"spans": spans(self.regions[n]), "fingerprints": self.fingerprints[n]} for n in self.regions}

    def patch_shape(self, longest: int) -> tuple[int, int]:
        """Returns the shape of a training patch in coarse cells, given its longest side in fine cells."""
        shapes = (region.grid.coarse_shape for region in self.split("train"))
        height, width = (min(max(1, longest // self.schema.factor), *sides) for sides in zip(*shapes, strict=True))
        return height, width

    def layout(self, longest: int) -> Layout:
        """Returns the sizes that a network will get, given the longest side of a patch in fine cells."""
        schema, cells = self.schema, sum(math.prod(region.grid.shape) for region in self.split("train"))
        height, width = (side * schema.factor for side in self.patch_shape(longest))
        return Layout(len(schema.predictors), len(schema.static), schema.factor, (height, width), cells)

    def close(self) -> None:
        for region in self.split("train"):
            region.close()


def open_splits(
    sources: Sequence[Source],
    settings: DataSettings,
    cache: Path,
    earlier: Mapping[str, Mapping[str, Sequence[str]]],
    inherited: Schema | None = None,
) -> SplitData:
    """Opens, checks and splits paired datasets, without reading any field.

    Args:
        earlier: See `split_regions`.
        inherited: The schema of a model to fine-tune, whose fields and units are then used.
    """
    regions = open_regions(sources, declared=declared_in(settings, "--config.data."))
    first = regions[0].files[0]
    if not (settings.predictors or inherited):
        first.require_plain_predictors()
    chosen = sorted(set(comma_separated(settings.predictors)) or first.predictors)
    predictors = inherited.predictors if inherited else {name: first.predictors.get(name, "") for name in chosen}
    first.require_target()
    schema = Schema(predictors, (inherited or first).static, regions[0].target, first.grid.factor)
    for file in (file for region in regions for file in region.files):
        file.require_target()
        file.require(schema.predictors, schema.static)
        if not predictors:
            raise InputError(f"{file.source} has no predictors. Add variables on (time, y_coarse, x_coarse).")
        periods = implied_period(file.units_of(TARGET), file.period_hours), schema.target.implied_period
        if file.grid.factor != schema.factor or not same_period(*periods):
            raise InputError(
                f"{file.source} has a factor of {file.grid.factor} and a period of {periods[0]} hours, but "
                f"{first.source} has {schema.factor} and {periods[1]}. Train a model for each of them."
            )
    splits = zip((region.name for region in regions), split_regions(regions, settings, earlier), strict=True)
    return SplitData(dict(splits), schema, cache)
