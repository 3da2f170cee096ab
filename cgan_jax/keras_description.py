"""A description of a Keras generator's inputs and their scaling, which its file of weights does not hold."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from downscaling.errors import InputError


class Field(NamedTuple):
    """One input channel, `(x - offset) / scale`. Here x is the field in `units`, with `floor` as any lower limit."""

    name: str
    units: str
    offset: float = 0.0
    scale: float = 1.0
    floor: float | None = None
    is_logarithmic: bool = False  # If true, x is `log10(1 + the field)`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description:
    predictors: Sequence[Field]  # The predictors and the static fields are in the order of the channels.
    static: Sequence[Field]
    period_hours: float  # The generator returns `log10(1 + the mean mm/h over this many hours)`.
    padding: str  # Copy this from the generator's config, since the weights do not show it.
    noise_channels: int = 4
    cap: float = 100.0  # This is the highest rain rate, in mm/h.
    # These pairs are the first and last dates of training and validation. No score uses those dates.
    dates_seen: Sequence[tuple[str, str]] = ()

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
                    f"{field.name!r} has an invalid scaling. Give it a finite offset and a scale other than 0."
                )


def _is_span(dates: object) -> bool:
    if not isinstance(dates, tuple | list) or len(dates) != 2:
        return False
    are_dates = all(isinstance(date, str) and re.fullmatch(r"\d{4}(-\d\d){0,2}", date) for date in dates)
    return are_dates and dates[0][: len(dates[1])] <= dates[1]
