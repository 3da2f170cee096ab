"""Converts units, and finds the variable that holds the rain.

Files give rain as a depth, a rate or a mass flux, and the library uses mm/h. Statistics and snow never count as rain.
"""

import functools
import re
from collections.abc import Hashable, Sequence

import cf_units
import numpy as np
import xarray as xr

from downscaling.cf.declaration import Declaration
from downscaling.errors import InputError

RAIN_UNITS = "mm/h"
# Providers write these units, which UDUNITS does not know or misreads.
SPELLINGS = {"(0 - 1)": "1", "mb": "hPa", "gpm": "m", "m of water equivalent": "m"}
_SYMBOLS = {"m": "min", "h": "h", "d": "day"}
_WORDS = {
    "kg": "kg",
    "mm": "mm",
    "dy": "day",
    "day": "day",
    "hr": "h",
    "hrs": "h",
    "hour": "hour",
}  # The case is ignored.
# This matches "mm/3h" and "mm 3h-1". UDUNITS rejects the first, and reads the second as 3 mm/h.
_COUNTED = re.compile(
    r"(?P<depth>.+?)(?P<per>\s*/\s*|\s+per\s+|\s+)\(?(?P<count>\d+(?:\.\d+)?)[\s_-]*"
    r"(?P<unit>min|mins|minutes?|h|hours?|hourly|d|days?)\)?(?P<inverse>(?:\^|\*\*)?-1)?"
)
# 1 kg m-2 of water is 1 mm deep.
RAIN_KINDS = {RAIN_UNITS: "rate", "kg m-2 h-1": "rate", "mm": "depth", "kg m-2": "depth"}

RAIN = "precipitation"
# These patterns match lower-case names. If a file has several, the one in the earliest row is chosen.
STANDARD_NAMES = (
    "precipitation_flux|precipitation_amount|lwe_precipitation_rate|lwe_thickness_of_precipitation_amount",
    "rainfall_flux|rainfall_amount|rainfall_rate|thickness_of_rainfall_amount",
)
NAMES = (
    "precipitation|precipitationcal|tp|total_precipitation|pr",
    r"precip|pre|prec|prcp|pcp|ppt|rr|tot_prec|prectot(corr)?|apcp(_\w+)?|total_precipitation_\w+|precipitation_amount",
    r"prate(_\w+)?|(m?tp|avg_tp)r(ate)?|precipitation_rate(_surface\w*)?|rain|rainf|rainfall(_amount)?|rain_?rate",
)
_STATISTICS = (
    r"probabilit\w*|chance|(per)?centiles?|quantiles?|median|spread|standard[ _](deviation|error)|std\w*|variance|"
    r"uncertainty|(random ?)?error|anomal\w*|maximum|minimum|return[ _]period"
)
_IN_NAMES = rf"prob|pctl?|max|(?<!\d)(?<!\d )min|sd|err|cnt|count|{_STATISTICS}"
_SNOW = r"snow\w*|solid|frozen|hail|graupel|melt\w*"
_OF_PLAIN_RAIN = r"quantile( \w+)? (map|match)\w*|(error|variance) (correct|scal|adjust)\w*|(incl\w*|with|and) snow\w*"
_PRODUCTS = r"chirps?|imerg|persiann\w*|cmorph|mswep|gsmap|qpe|precip\w*|rain\w*"
_PARTS = r"convective_|stratiform_|large_scale_"


def converts(source: str, target: str) -> bool:
    return _parse(source).is_convertible(_parse(target))


def convert(values: np.ndarray, source: str, target: str, what: str) -> np.ndarray:
    """Converts `values` from the units `source` to `target`. `what` names the values in an error."""
    if source == target:
        return values
    if not converts(source, target):
        raise InputError(f"{what} is in {source!r}, which cannot be converted to {target!r}. Correct its units.")
    return _parse(source).convert(values.astype(np.float64), _parse(target)).astype(values.dtype)


def rain_kind(units: str) -> str | None:
    """Returns "rate" or "depth", or None if these are not units of rain."""
    return RAIN_KINDS.get(_as_rain(units))


def rain_scale(units: str, period_hours: float | None, what: str = "Rain") -> float:
    """Returns the factor that converts rain in `units` to mm/h. A depth needs `period_hours`."""
    if not (known := _as_rain(units)):
        raise InputError(f"{what} is in {units!r}, which is not a unit of rain. Use one like 'mm/h' or 'kg m-2 s-1'.")
    if not (hours := 1 if RAIN_KINDS[known] == "rate" else period_hours):
        raise InputError(
            f"{what} is a depth ({units!r}) with no accumulation period. Give it the attribute period_hours, "
            "or give the time bounds, or use a rate such as 'mm/h'."
        )
    return _parse(units).convert(1.0, known) / hours


def implied_period(units: str, period_hours: float | None) -> float | None:
    """Returns `period_hours` if it is given, or else the hours that the units imply: 3 for mm/3h and 24 for mm/day."""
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
    """Returns whether a rate is in mm or m per `hours`, so that it equals the total over that period."""
    return bool(np.isclose(rain_scale(units, None) * hours, [1, 1000], rtol=1e-3).any())


def without_month(units: str) -> str | None:
    """Returns the depth unit of "mm/month" or the like, which is that month's total and not a fixed rate."""
    found = re.fullmatch(r"(.+?)(\s*/\s*mon(th)?|\s+mon(th)?\^?-1)", units)
    return found[1] if found else None


def nominal_hours(units: str, period_hours: float | None) -> float:
    """Returns the hours over which rain is measured as a depth. Shorter or unknown periods count as one hour."""
    return max(implied_period(units, period_hours) or 1.0, 1.0)


def _as_rain(units: str) -> str:
    """Returns the unit in `RAIN_KINDS` that `units` can be converted to, or "" if there is none."""
    return next((known for known in RAIN_KINDS if converts(units, known)), "")


def _respelled(units: str) -> str:
    """Corrects common spellings. For example, UDUNITS reads "Mm" as megametres, which no weather file means."""
    return re.sub(r"[A-Za-z]+", lambda word: _WORDS.get(word[0].lower(), word[0]), SPELLINGS.get(units, units))


def cf_spelling(units: str) -> str:
    """Returns a spelling of the units that means the same to UDUNITS, and so to any CF tool, as it does here."""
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


def find_rain(dataset: xr.Dataset, names: Sequence[Hashable], declared: Declaration, source: str) -> Hashable | None:
    """Returns the variable among `names` that holds the rain, or None if none is known to be rain."""
    if declared.variable:
        if declared.variable in names:
            require_plain_rain(dataset[declared.variable], declared, source)
        return declared.variable if declared.variable in names else None
    ranks = {name: rank for name in names if (rank := _rank(dataset[name], declared))}
    if len(best := [name for name in ranks if ranks[name] == min(ranks.values())]) > 1:
        choices = " or ".join(declared.option("variable", str(name)) for name in best[:10])
        raise InputError(f"{source} has several variables that may be the rain. Choose one, with {choices}.")
    return best[0] if best else None


def rain_units(field: xr.DataArray, declared: Declaration) -> str:
    return declared.units or str(field.attrs.get("units", field.attrs.get("Units", ""))).strip()


def resembles_rain(field: xr.DataArray) -> bool:
    """Returns whether a variable may be rain. Heights, winds and vapour can have rain's units, so names count too."""
    unit, texts = rain_units(field, Declaration()), _texts(field, "standard_name", "long_name")
    is_named = re.search("precip|rain", f"{field.name} {texts}".lower()) or _listed(field.name, (*NAMES, "cp"))
    return bool(rain_kind(unit) and (is_named or re.match(r"mm\W*\d*[hd]|kg.*s", unit.lower())))


def require_plain_rain(field: xr.DataArray, declared: Declaration, source: str) -> None:
    """Raises `InputError` if a variable that is to be used as rain states that it is something else."""
    what = f"{field.name!r} in {source}"
    if cause := contradiction(field):
        raise InputError(f"{what} is not an amount or rate of rain: {cause}. Give the rain, or correct its metadata.")
    if not rain_kind(rain_units(field, declared)):
        raise InputError(ask_for_units(field, declared, source))


def ask_for_units(field: xr.DataArray, declared: Declaration, source: str) -> str:
    cause = f"is in {unit!r}, which is not a unit of rain" if (unit := rain_units(field, declared)) else "has no units"
    return f"{field.name!r} in {source} {cause}. If it is rain, give its units, as in {declared.option('units', 'mm')}."


def contradiction(field: xr.DataArray) -> str:
    """Returns the evidence that a variable is snow or a statistic of rain, or "" if there is none."""
    methods = re.sub(r"\(.*?\)", "", str(field.attrs.get("cell_methods", "")))
    if re.search(rf":\s*(max|min|range|mid_range|mode|root_mean|sum_of|{_STATISTICS})", methods):
        return f"its cell_methods are {methods.strip()!r}"
    for key in "standard_name", "long_name":
        words = re.sub(_OF_PLAIN_RAIN, "", " ".join(re.findall("[a-z]+", _texts(field, key))))
        is_snow = re.search(rf"\b({_SNOW})\b", words) and not re.search(r"\b(total|rain|liquid and|and liquid)", words)
        if re.search(rf"\b({_STATISTICS})\b", words) or is_snow or re.search(r"\btotal snow", words):
            return f"its {key} is {field.attrs[key]!r}"
    for key, values in ("GRIB_dataType", ("es", "ep")), ("GRIB_stepType", ("max", "min", "sd", "rms")):
        if str(field.attrs.get(key)) in values:
            return f"its {key} is {field.attrs[key]!r}"
    levels = [key for key in (*field.dims, *field.coords) if re.search("centile|quantile|threshold", str(key).lower())]
    return f"it has the coordinate {levels[0]!r}" if levels else ""


def names_another(name: str) -> bool:
    """Returns whether the name of a variable or a file is that of a statistic, or of snow."""
    return bool(re.search(rf"\b({_IN_NAMES}|{_SNOW})\b|max\b", " ".join(re.findall(r"[a-z]+|\d+", name.lower()))))


def names_rain(name: str) -> bool:
    """Returns whether a file's name has a usual word for rain, or names a product that holds only rain."""
    return any(_listed(word, (*NAMES, _PRODUCTS)) for word in re.findall("[a-z]+", name.lower()))


def _rank(field: xr.DataArray, declared: Declaration) -> tuple[int, int] | None:
    """Returns a rank that is lower the more surely a variable is the rain, or None if it is not known to be rain."""
    standard_name, name = _texts(field, "standard_name"), str(field.name).lower()
    by_standard_name, by_name = _listed(standard_name.replace(" ", "_"), STANDARD_NAMES), _listed(name, NAMES)
    is_other = names_another(name) or "coarse" in name or re.search(_PARTS, standard_name)
    if is_other or contradiction(field) or not (by_standard_name or by_name):
        return None
    unit = rain_units(field, declared)
    if unit and not rain_kind(unit) and by_name != 1:  # A name in the first row gets an error about its units later.
        return None
    return (0 if by_name == 1 else by_standard_name or 1 + by_name), by_name or len(NAMES) + 1


def _listed(name: Hashable, rows: Sequence[str]) -> int:
    """Returns the number of the first row that matches `name`, counting from 1, or 0 if none matches."""
    return next((n for n, row in enumerate(rows, 1) if re.fullmatch(row, str(name).lower())), 0)


def _texts(field: xr.DataArray, *keys: str) -> str:
    return " ".join(str(field.attrs.get(key, "")) for key in keys).lower().strip()
