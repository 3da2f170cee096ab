"""What a paired dataset or a model holds, and the names of its variables and dimensions."""

import dataclasses
import math
from collections.abc import Mapping

from downscaling.cf import units
from downscaling.data.target_transforms import LogTransform, Range, TargetTransform

TARGET, COARSE_RAIN = "precipitation", "precipitation_coarse"
RAIN_FIELDS = (TARGET, COARSE_RAIN, "tp", "cp")
TERRAIN = ("elevation", "land_fraction")
FINE, COARSE = ("y", "x"), ("y_coarse", "x_coarse")
LAT_LON = ("lat", "lon", "lat_coarse", "lon_coarse")
CASE_DIMS = ("lead_time", "input_member")  # A *case* is one combination of these: a set of inputs for a time.
# A forecast and its variable record in these attributes which dates its model has seen.
DATES_SEEN = {"train": "training_dates", "validation": "validation_dates", "any": "dates_seen_by_model"}

Fields = Mapping[str, str]  # The names of some fields, and the units to read them in. Rain is always read in mm/h.


@dataclasses.dataclass(frozen=True)
class Target:
    """A variable that a model generates. The library computes in *internal units*, which for rain are mm/h.

    Attributes:
        name: Its name in datasets and forecasts.
        units: Its units in datasets, forecasts and scores.
        period_hours: Its accumulation period, if the data states one.
        transform: Maps values in internal units to what a network learns.
        valid_range: The lowest and the highest value that a member may have, in internal units.
    """

    name: str
    units: str
    period_hours: float | None
    transform: TargetTransform
    valid_range: Range

    @classmethod
    def rain(cls, rain_units: str, period_hours: float | None) -> "Target":
        """Returns rain with the transform of Cooper et al., and their limit of 500 mm in an hour."""
        hours = units.nominal_hours(rain_units, period_hours)
        highest = 500 / math.sqrt(hours)  # Record depths grow about as the square root of the period.
        return cls(TARGET, rain_units, period_hours, LogTransform(hours), (0.0, highest))

    @property
    def scale(self) -> float:
        """The factor from its `units` to internal units."""
        return units.rain_scale(self.units, self.period_hours)

    @property
    def implied_period(self) -> float | None:
        """The accumulation period in hours: the stated one, or else the one that units such as mm/day imply."""
        return units.implied_period(self.units, self.period_hours)

    @property
    def nominal_hours(self) -> float:
        """The hours over which depths and thresholds are counted."""
        return units.nominal_hours(self.units, self.period_hours)


@dataclasses.dataclass(frozen=True)
class Schema:
    """What a dataset holds, or what a model takes and gives.

    Attributes:
        predictors: The fields on the coarse grid, with their units, in the order of the network's channels.
        static: The fields on the fine grid that do not change with time, in the same form.
        target: The variable to generate.
        factor: The number of fine cells along each side of a coarse cell.
    """

    predictors: Fields
    static: Fields
    target: Target
    factor: int
