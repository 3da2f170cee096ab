"""Date ranges, the periods of a climate run, and seasons. They work on ISO 8601 text, so in every calendar."""

import re
from collections.abc import Sequence

import numpy as np

from downscaling.data.region import Region
from downscaling.errors import InputError

SEASONS = ("DJF", "MAM", "JJA", "SON")
LONGEST_GAP = 5  # Years, within a period.
_DATE = r"\d{4}(?:-(?:0[1-9]|1[0-2])(?:-(?:0[1-9]|[12]\d|3[01])(?:T\d\d(?::\d\d(?::\d\d)?)?)?)?)?"
_RANGE = re.compile(rf"(?:(?P<region>[\w.-]+)=)?(?P<start>{_DATE})(?:\s*(?:/|:|\.\.)\s*(?P<end>{_DATE}))?")

Span = tuple[str, str]  # ISO 8601 dates of any precision, both included: ("2016", "2018-06").
Periods = dict[str, Span]  # In order, by names such as "1980-2000".


def parse_ranges(field: str, text: str, names: Sequence[str]) -> dict[str, list[Span]]:
    """The spans of each region in the config's `field`: its own if it is named, and the unnamed ones if not."""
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


def within(stamps: np.ndarray, ranges: Sequence[Span]) -> np.ndarray:
    """By bisection, since a split by random days has thousands of ranges."""
    spans = [(start, f"{end}~") for start, end in ranges if start < f"{end}~"]  # The tilde sorts after any later part.
    starts, ends = np.sort(np.array(spans, str).reshape(-1, 2), axis=0).T
    return np.searchsorted(starts, stamps, "right") > np.searchsorted(ends, stamps)


def spans_of(ends: Sequence[str]) -> list[Span]:
    """From the form in which they are stored: each first and last time, in one list."""
    return list(zip(ends[::2], ends[1::2], strict=True))


def of_region(region: Region, text: str) -> Periods:
    """Those that `config.data.periods` names, or else the stretches of the region's files between long gaps."""
    stamps = np.concatenate([file.stamps for file in region.files])
    if "=" in text:
        raise InputError(f"config.data.periods is {text!r}, but all regions have the same. Give ranges with no names.")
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


def index_of(stamps: np.ndarray, periods: Periods) -> np.ndarray:
    """The period of each time, or -1."""
    return np.select([within(stamps, [span]) for span in periods.values()], range(len(periods)), -1)


def years_and_seasons(months: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A year starts in the December before it, so that no winter is cut. Seasons are indices of `SEASONS`."""
    counts = np.array([12 * int(month[:4]) + int(month[5:]) for month in months], int)
    return counts // 12, counts % 12 // 3
