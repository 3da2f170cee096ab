"""Which times train a model, which choose its checkpoint, and which test it."""

from collections.abc import Mapping, Sequence

import numpy as np

from downscaling.data import periods
from downscaling.data.periods import Span, within
from downscaling.data.region import Region
from downscaling.errors import InputError
from downscaling.settings import DataSettings

TENTHS = {"train": 7, "validation": 1, "test": 2}

Splits = dict[str, Region]  # By the names in `TENTHS`.


def split_regions(
    regions: Sequence[Region], settings: DataSettings, earlier: Mapping[str, Mapping[str, Sequence[str]]]
) -> list[Splits]:
    """Splits each region's times.

    Args:
        regions: With all their times.
        settings: Splits with no ranges, such as `2016/2018,portland=2018/2019`, share the other times.
        earlier: By region, the `spans` that this experiment began with, so that adding data moves no split.
    """
    names = [region.name for region in regions]
    asked = {split: periods.parse_ranges(f"config.data.{split}", getattr(settings, split), names) for split in TENTHS}
    masks = [_split(region, asked, settings, earlier.get(region.name, {})) for region in regions]
    seen = np.array([], "U19")
    for split in TENTHS:
        for region, mask in zip(regions, masks, strict=True):
            if not mask[split].any():
                raise InputError(
                    f"{region.source} has too few times: of its {len(region)}, from {region.stamps[0]} to "
                    f"{region.stamps[-1]}, none is left for the {split} period. A 70/10/20 split needs 10 or more, "
                    "and one by seasons 3 years in a period. "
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


def spans(splits: Splits) -> dict[str, list[str]]:
    """For each split, the first and the last time of each of its stretches, in one list."""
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
        return masks | {split: free & within(region.stamps, periods.spans_of(earlier[split])) for split in shares}
    if settings.split == "seasons" and shares:
        period = periods.index_of(region.stamps, periods.of_region(region, settings.periods))
        share_of_time = _deal_seasons(region.months, period, free, list(shares.values()))
    elif settings.split == "random_days" and shares:
        share_of_time = _deal_days(region.stamps, free, list(shares.values()))
    else:
        sizes = [free.sum() * tenths // sum(shares.values()) for tenths in shares.values()]
        share_of_time = np.searchsorted(np.cumsum(sizes[:-1]), np.cumsum(free))
    return masks | {split: free & (share_of_time == index) for index, split in enumerate(shares)}


def _deal_days(stamps: np.ndarray, free: np.ndarray, tenths: Sequence[int]) -> np.ndarray:
    """As Addison et al. did: of the shuffled days, the first tenth is held back and the next two are scored."""
    days, dealt = stamps.astype("U10"), np.zeros(len(stamps), int)
    shuffled = np.random.default_rng(42).permutation(np.unique(days[free]))
    ends = np.cumsum(tenths[1:], dtype=int) * len(shuffled) // sum(tenths)
    for share, part in enumerate(np.split(shuffled, ends)[:-1], 1):
        dealt[np.isin(days, part)] = share
    return dealt


def _deal_seasons(months: np.ndarray, period: np.ndarray, free: np.ndarray, tenths: Sequence[int]) -> np.ndarray:
    """The share of each time. Within a period, the years of each season are dealt at random, the same in every run."""
    years, seasons = periods.years_and_seasons(months)
    shares = np.zeros(len(months), int)
    for group in np.unique(np.c_[period, seasons][free], axis=0):
        is_in_group = free & (period == group[0]) & (seasons == group[1])
        order = np.random.default_rng(group + 1).permutation(np.unique(years[is_in_group]))
        if len(order) >= len(tenths):
            sizes = [max(1, round(len(order) * part / sum(tenths))) for part in tenths[1:]]
            for share, dealt in enumerate(np.split(order, np.cumsum(sizes))[:-1], 1):
                shares[is_in_group & np.isin(years, dealt)] = share
    return shares
