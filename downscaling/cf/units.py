"""Units, and rain in particular: a depth, a rate or a mass flux in files, and always mm/h inside."""

import functools
import re

import cf_units
import numpy as np

from downscaling.errors import InputError

RAIN_UNITS = "mm/h"
# What providers write, where UDUNITS does not know it or takes it for something else.
SPELLINGS = {"(0 - 1)": "1", "mb": "hPa", "gpm": "m", "m of water equivalent": "m"}
_SYMBOLS = {"m": "min", "h": "h", "d": "day"}
_WORDS = {"kg": "kg", "mm": "mm", "dy": "day", "day": "day", "hr": "h", "hrs": "h", "hour": "hour"}  # In any case.
# As in "mm/3h" and "mm 3h-1". UDUNITS rejects the first, and takes the second for 3 mm/h.
_COUNTED = re.compile(
    r"(?P<depth>.+?)(?P<per>\s*/\s*|\s+per\s+|\s+)\(?(?P<count>\d+(?:\.\d+)?)[\s_-]*"
    r"(?P<unit>min|mins|minutes?|h|hours?|hourly|d|days?)\)?(?P<inverse>(?:\^|\*\*)?-1)?"
)
# Of water, 1 kg m-2 is 1 mm.
RAIN_KINDS = {RAIN_UNITS: "rate", "kg m-2 h-1": "rate", "mm": "depth", "kg m-2": "depth"}


def converts(source: str, target: str) -> bool:
    return _parse(source).is_convertible(_parse(target))


def convert(values: np.ndarray, source: str, target: str, what: str) -> np.ndarray:
    """`values` from the units `source` to `target`. `what` names them in an error."""
    if source == target:
        return values
    if not converts(source, target):
        raise InputError(f"{what} is in {source!r}, which cannot be converted to {target!r}. Correct its units.")
    return _parse(source).convert(values.astype(np.float64), _parse(target)).astype(values.dtype)


def rain_kind(units: str) -> str | None:
    """Either "rate" or "depth"; None for what is no unit of rain."""
    return RAIN_KINDS.get(_as_rain(units))


def rain_scale(units: str, period_hours: float | None, what: str = "Rain") -> float:
    """The number by which rain in `units` is multiplied to give mm/h."""
    if not (known := _as_rain(units)):
        raise InputError(f"{what} is in {units!r}, which is no unit of rain. Use one such as 'mm/h' or 'kg m-2 s-1'.")
    if not (hours := 1 if RAIN_KINDS[known] == "rate" else period_hours):
        raise InputError(
            f"{what} is a depth ({units!r}) with no accumulation period. Give it the attribute period_hours, "
            "or give the time bounds, or use a rate such as 'mm/h'."
        )
    return _parse(units).convert(1.0, known) / hours


def implied_period(units: str, period_hours: float | None) -> float | None:
    """The accumulation period. Rain that is given per day, with no other period, is taken for daily."""
    if period_hours is not None:
        return period_hours
    return counted_hours(units) or (24.0 if re.search(r"\b(d|days?)(\b|-?\d)", _respelled(units)) else None)


def counted_hours(units: str) -> float | None:
    """Returns the length of the period that units such as "mm/3h" name. Ordinary rates name none."""
    found = _COUNTED.fullmatch(_respelled(units))
    if not found or bool(found["per"].strip()) == bool(found["inverse"]):
        return None
    return float(found["count"]) * {"m": 1 / 60, "h": 1, "d": 24}[found["unit"][0]] or None


def is_per(units: str, hours: float) -> bool:
    """Returns whether a rate is in mm or m per so many hours, and so is the same number as that period's total."""
    return bool(np.isclose(rain_scale(units, None) * hours, [1, 1000], rtol=1e-3).any())


def without_month(units: str) -> str | None:
    """Returns the depth in units such as "mm/month", which means the month's own total and no fixed rate."""
    found = re.fullmatch(r"(.+?)(\s*/\s*mon(th)?|\s+mon(th)?\^?-1)", units)
    return found[1] if found else None


def nominal_hours(units: str, period_hours: float | None) -> float:
    """The period over which rain is measured as a depth. Rates over less than an hour are much like hourly ones."""
    return max(implied_period(units, period_hours) or 1.0, 1.0)


def _as_rain(units: str) -> str:
    """The unit among `RAIN_KINDS` that these convert to; empty if there is none."""
    return next((known for known in RAIN_KINDS if converts(units, known)), "")


def _respelled(units: str) -> str:
    """The capitals of "Mm" and "MM" would mean megametres, which no weather file does."""
    return re.sub(r"[A-Za-z]+", lambda word: _WORDS.get(word[0].lower(), word[0]), SPELLINGS.get(units, units))


def cf_spelling(units: str) -> str:
    """Returns units that UDUNITS, and so any CF tool, reads as they are read here."""
    text = _respelled(units)
    if counted_hours(units) and (found := _COUNTED.fullmatch(text)):
        return f"{found['depth']}/({found['count']} {_SYMBOLS[found['unit'][0]]})"
    return units if text == re.sub(r"\bhr\b", "h", units) else text


@functools.cache
def _parse(units: str) -> cf_units.Unit:
    try:
        with cf_units.suppress_errors():
            return cf_units.Unit(cf_spelling(units))
    except ValueError:
        return cf_units.Unit("unknown")  # It converts to nothing, and the caller's error says so.
