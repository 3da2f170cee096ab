"""Which times train a model, which choose its checkpoint, and which test it."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from downscaling.data.region import Region
from downscaling.errors import InputError

TENTHS = {"train": 7, "validation": 1, "test": 2}
_DATE = r"\d{4}(?:-(?:0[1-9]|1[0-2])(?:-(?:0[1-9]|[12]\d|3[01])(?:T\d\d(?::\d\d(?::\d\d)?)?)?)?)?"
_RANGE = re.compile(rf"(?:(?P<region>[\w.-]+)=)?(?P<start>{_DATE})(?:\s*(?:/|:|\.\.)\s*(?P<end>{_DATE}))?")

Span = tuple[str, str]  # ISO 8601 dates of any precision, both included: ("2016", "2018-06").
Splits = dict[str, Region]  # By the names in `TENTHS`.


def split_regions(
    regions: Sequence[Region], ranges: Mapping[str, str], earlier: Mapping[str, Mapping[str, Span]]
) -> list[Splits]:
    """Splits each region's times.

    Args:
        regions: With all their times.
        ranges: For each split, text such as `2016/2018,portland=2018/2019`. Splits with none share the other times.
        earlier: By region, the `spans` that this experiment began with, so that adding data moves no split.
    """
    asked = {split: _parse(split, ranges[split], [region.name for region in regions]) for split in TENTHS}
    masks = [_split(region, asked, earlier.get(region.name, {})) for region in regions]
    seen = np.array([], "U19")
    for split in TENTHS:
        for region, mask in zip(regions, masks, strict=True):
            if not mask[split].any():
                raise InputError(
                    f"{region.source} has too few times: of its {len(region)}, from {region.stamps[0]} to "
                    f"{region.stamps[-1]}, none is left for the {split} period. A 70/10/20 split needs 10 or more. "
                    f"Add data, or set --config.data.{split}=START/END to dates that it has."
                )
            if not asked[split][region.name]:  # One region's share may be another's training period.
                mask[split] &= ~np.isin(region.stamps, seen)
            if not mask[split].any():
                raise InputError(
                    f"The model would see all the {split} times of {region.source} in other regions. Give all regions "
                    "the same periods, with --config.data.train, --config.data.validation and --config.data.test."
                )
        seen = np.concatenate(
            [seen, *(region.stamps[mask[split]] for region, mask in zip(regions, masks, strict=True))]
        )
    return [{split: region[mask[split]] for split in TENTHS} for region, mask in zip(regions, masks, strict=True)]


def spans(splits: Splits) -> dict[str, Span]:
    return {split: (str(times.stamps[0]), str(times.stamps[-1])) for split, times in splits.items()}


def _parse(split: str, text: str, names: Sequence[str]) -> dict[str, list[Span]]:
    """The spans of each region: its own if it is named, and the unnamed ones if not."""
    found: dict[str | None, list[Span]] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        match = _RANGE.fullmatch(item)
        if not match:
            raise InputError(
                f"config.data.{split} has {item!r}. Write a range as START/END, such as 2016/2018 or "
                "2016-01-01/2018-06-30, with REGION= before it if it is for one region."
            )
        if match["region"] not in (None, *names):
            raise InputError(f"config.data.{split} names the region {match['region']!r}. Use one of {list(names)}.")
        found.setdefault(match["region"], []).append((match["start"], match["end"] or match["start"]))
    return {name: found.get(name, found.get(None, [])) for name in names}


def _split(
    region: Region, asked: Mapping[str, Mapping[str, list[Span]]], earlier: Mapping[str, Span]
) -> dict[str, np.ndarray]:
    masks = {split: _within(region.stamps, asked[split][region.name]) for split in TENTHS if asked[split][region.name]}
    uses = sum(masks.values(), np.zeros(len(region), int))
    if (uses > 1).any():
        raise InputError(
            f"{region.stamps[uses > 1][0]} in {region.source} is in more than one of config.data.train, validation "
            "and test. Change the ranges so that they do not overlap."
        )
    free, shares = uses == 0, {split: tenths for split, tenths in TENTHS.items() if split not in masks}
    if earlier:
        return masks | {split: free & _within(region.stamps, [earlier[split]]) for split in shares}
    sizes = [free.sum() * tenths // sum(shares.values()) for tenths in shares.values()]
    share_of_time = np.searchsorted(np.cumsum(sizes[:-1]), np.cumsum(free))
    return masks | {split: free & (share_of_time == index) for index, split in enumerate(shares)}


def _within(stamps: np.ndarray, ranges: Sequence[Span]) -> np.ndarray:
    return np.any([(stamps >= start) & (stamps.astype(f"U{len(end)}") <= end) for start, end in ranges], axis=0)
