"""Which variable of a dataset is rain. Only known amounts and rates are: never probabilities, extremes or snow."""

import re
from collections.abc import Hashable, Sequence

import xarray as xr

from downscaling.cf import units
from downscaling.cf.declaration import Declaration
from downscaling.errors import InputError

RAIN = "precipitation"
# Where a file has several of these, those of an earlier row are preferred. All is in lower case.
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


def find_rain(dataset: xr.Dataset, names: Sequence[Hashable], declared: Declaration, source: str) -> Hashable | None:
    """Returns the variable among `names` that holds the rain, or None if none is known to."""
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
    """Heights, winds and water vapour are in units that rain can have too, so for those the names must say it."""
    unit, texts = rain_units(field, Declaration()), _texts(field, "standard_name", "long_name")
    is_named = re.search("precip|rain", f"{field.name} {texts}".lower()) or _listed(field.name, (*NAMES, "cp"))
    return bool(units.rain_kind(unit) and (is_named or re.match(r"mm\W*\d*[hd]|kg.*s", unit.lower())))


def require_plain_rain(field: xr.DataArray, declared: Declaration, source: str) -> None:
    """Raises `InputError` if a variable that is to be used as rain states that it is something else."""
    what = f"{field.name!r} in {source}"
    if cause := contradiction(field):
        raise InputError(
            f"{what} is no plain amount or rate of rain: {cause}. Give the rain itself, or correct that if it is wrong."
        )
    if not units.rain_kind(rain_units(field, declared)):
        raise InputError(ask_for_units(field, declared, source))


def ask_for_units(field: xr.DataArray, declared: Declaration, source: str) -> str:
    cause = f"is in {unit!r}, which is no unit of rain" if (unit := rain_units(field, declared)) else "has no units"
    return f"{field.name!r} in {source} {cause}. If it is rain, give its units, as in {declared.option('units', 'mm')}."


def contradiction(field: xr.DataArray) -> str:
    """Returns the statement which shows that a variable is a statistic of rain, or is snow. It may have none."""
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
    """Returns whether a word of a file's name is a usual one for rain, or is a product that holds only rain."""
    return any(_listed(word, (*NAMES, _PRODUCTS)) for word in re.findall("[a-z]+", name.lower()))


def _rank(field: xr.DataArray, declared: Declaration) -> tuple[int, int] | None:
    """Returns how surely a variable is the rain, where less is surer, or None if it is not known to be rain."""
    standard_name, name = _texts(field, "standard_name"), str(field.name).lower()
    by_standard_name, by_name = _listed(standard_name.replace(" ", "_"), STANDARD_NAMES), _listed(name, NAMES)
    is_other = names_another(name) or "coarse" in name or re.search(_PARTS, standard_name)
    if is_other or contradiction(field) or not (by_standard_name or by_name):
        return None
    unit = rain_units(field, declared)
    if unit and not units.rain_kind(unit) and by_name != 1:  # A surer name gets an error about its units.
        return None
    return (0 if by_name == 1 else by_standard_name or 1 + by_name), by_name or len(NAMES) + 1


def _listed(name: Hashable, rows: Sequence[str]) -> int:
    """Returns the number of the row that has this name, from 1, or 0 if none has."""
    return next((n for n, row in enumerate(rows, 1) if re.fullmatch(row, str(name).lower())), 0)


def _texts(field: xr.DataArray, *keys: str) -> str:
    return " ".join(str(field.attrs.get(key, "")) for key in keys).lower().strip()
