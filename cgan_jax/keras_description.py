"""What a file of Keras weights does not say: which fields the generator takes, and how they were scaled."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from downscaling.errors import InputError


class Field(NamedTuple):
    """One channel: `(x - offset) / scale`, where x is the field in `units`, raised to any `floor`."""

    name: str
    units: str
    offset: float = 0.0
    scale: float = 1.0
    floor: float | None = None
    is_logarithmic: bool = False  # If so, x is `log10(1 + the field)`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description:
    predictors: Sequence[Field]  # In the order of the network's channels, like `static`.
    static: Sequence[Field]
    period_hours: float  # The generator gives `log10(1 + the mean mm/h over so many hours)`.
    padding: str  # As in its config. Nothing in the weights tells it.
    noise_channels: int = 4
    cap: float = 100.0  # In mm/h.
    dates_seen: Sequence[tuple[str, str]] = ()  # First and last dates of training and validation. No score uses those.

    def __post_init__(self) -> None:
        if self.padding != "reflect":
            raise InputError(f"The padding is {self.padding!r}, but only a generator with 'reflect' can be imported.")
        if not (self.period_hours > 0 and self.cap > 0):
            raise InputError(f"period_hours is {self.period_hours} and cap is {self.cap}. Make both positive.")
        if not all(map(_is_span, self.dates_seen)):
            raise InputError(f"dates_seen is {self.dates_seen!r}. Give a list of pairs, such as [('2016', '2019-06')].")
        names = [field.name for field in (*self.predictors, *self.static)]
        for field in (*self.predictors, *self.static):
            if names.count(field.name) > 1:
                raise InputError(f"Two channels have the name {field.name!r}. Give each its own.")
            if not (field.scale and math.isfinite(field.scale + field.offset)):
                raise InputError(
                    f"{field.name!r} cannot be scaled so. Give it a finite offset and a scale other than 0."
                )


def _is_span(dates: object) -> bool:
    if not isinstance(dates, tuple | list) or len(dates) != 2:
        return False
    are_dates = all(isinstance(date, str) and re.fullmatch(r"\d{4}(-\d\d){0,2}", date) for date in dates)
    return are_dates and dates[0][: len(dates[1])] <= dates[1]
