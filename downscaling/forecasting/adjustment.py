"""The adjustment of a GCM's fields to the climate that a model was trained on, cell by cell.

It is fitted once, on the months that both have. A fit for each climate period would erase the change between them.
"""

import dataclasses
import json

import numpy as np

from downscaling.cf.axes import model_names, other_model
from downscaling.data.region import Region
from downscaling.data.schema import RAIN_FIELDS, Fields
from downscaling.errors import InputError
from downscaling.runtime.resuming import fingerprint

FEWEST_MONTHS = 12  # With fewer, the difference between the two is mostly weather.
LARGEST_GAIN = 10.0  # A cell that hardly varies in one of them would otherwise have its noise amplified.


@dataclasses.dataclass(frozen=True, eq=False)
class Adjustment:
    """The mapping `gain * values + shift`. Its arrays are `[h, w, P]`, in the model's units."""

    gain: np.ndarray
    shift: np.ndarray
    region: str  # The training region.
    months: np.ndarray  # The months that it was fitted on.
    gcm_calendar: str
    gcm_cases: str  # A fingerprint of the GCM's times and members in those months.
    gcm_moments: np.ndarray  # The GCM's mean and standard deviation in those months, by which it is recognised.
    gcm_names: str = "{}"  # The attributes that named the GCM, in JSON.

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (self.gain * values + self.shift).astype(np.float32)

    @property
    def description(self) -> str:
        return f"fitted on {len(self.months)} months from {self.months[0]} to {self.months[-1]}"

    @property
    def names(self) -> dict[str, str]:
        return dict(json.loads(self.gcm_names))

    def require_same_gcm(self, gcm: Region, name: str) -> None:
        """Raises `InputError` if a file names another GCM. Only its name identifies a file of future dates."""
        for file in gcm.files:
            if names := other_model(self.names, model_names(file.dataset.attrs)):
                raise InputError(
                    f"The adjustment {name!r} was fitted on {names[0]!r}, and {file.source} is from {names[1]!r}. Fit "
                    "this GCM's own, on its historical run and under another name. If it is the same GCM, give the "
                    "file the attributes source_id and source of the first."
                )

    def is_for_another_gcm(self, gcm: Region, fields: Fields) -> bool:
        """Returns whether `gcm` differs from the fitted GCM in its calendar, or in its climate in the same months."""
        shared = gcm[np.isin(gcm.months, self.months)]
        if _calendar(gcm) != self.gcm_calendar:
            return True
        if len(set(shared.months)) < 0.9 * len(self.months) or gcm.grid.coarse_shape != self.gain.shape[:2]:
            return False
        # Other members of the same GCM have other weather, which moves their statistics a little.
        tolerance = 0.01 if _cases(shared) == self.gcm_cases else 0.25
        return bool((_distance(_moments(shared, fields), self.gcm_moments) > tolerance).any())


def fit_adjustment(gcm: Region, training: Region, fields: Fields) -> Adjustment:
    """Matches each cell's mean and spread, over times and input members. Rain is only scaled, so that dry stays dry."""
    months = np.intersect1d(gcm.months, training.months)
    if len(months) < FEWEST_MONTHS:
        raise InputError(
            f"{gcm.source} ({gcm.months[0]} to {gcm.months[-1]}) shares {len(months)} months with the training split "
            f"({training.months[0]} to {training.months[-1]}), and an adjustment needs {FEWEST_MONTHS}. Give the GCM's "
            "historical run too, or use its fields unadjusted."
        )
    gcm, training = (region[np.isin(region.months, months)] for region in (gcm, training))
    (mean, std), (wanted_mean, wanted_std) = moments = np.array([_moments(gcm, fields), _moments(training, fields)])
    is_rain = np.isin(list(fields), RAIN_FIELDS)
    with np.errstate(divide="ignore", invalid="ignore"):
        gain = np.where(is_rain, wanted_mean / mean, wanted_std / std)
    gain = np.where(np.isfinite(gain), gain, 1).clip(1 / LARGEST_GAIN, LARGEST_GAIN)
    shift = np.where(is_rain, 0, np.nan_to_num(wanted_mean - gain * mean))
    names = json.dumps(model_names(gcm.attributes))
    return Adjustment(gain, shift, training.name, months, _calendar(gcm), _cases(gcm), moments[0], names)


def drift(gcm: Region, training: Region, fields: Fields, adjustment: Adjustment | None) -> dict[str, float]:
    """Returns how far each field's mean is from that of training, in standard deviations of the training data."""
    mean, trained = _moments(gcm, fields)[0], _moments(training, fields)
    moved = np.array([adjustment(mean) if adjustment else mean, trained[1]])
    return dict(zip(fields, _distance(moved, trained)[0].tolist(), strict=True))


def _distance(moments: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Returns `[2, P]`: the root mean square difference over cells, in the reference's standard deviations."""
    scaled = np.ma.masked_invalid(moments - reference) / np.ma.masked_invalid(reference[1])
    return np.sqrt((scaled**2).mean(axis=(1, 2)).filled(0))


def _calendar(region: Region) -> str:
    return region.files[0].dataset["time"].dt.calendar.replace("proleptic_gregorian", "standard")


def _cases(region: Region) -> str:
    return fingerprint(region.stamps.tolist(), region.case_labels)


def _moments(region: Region, fields: Fields) -> np.ndarray:
    """Returns `[2, h, w, P]`: the mean and the standard deviation, with NaN where a cell has no value."""
    count, total, squares = np.zeros((3, *region.grid.coarse_shape, len(fields)))
    for chunk in region.chunks():
        values = chunk.predictors(fields).astype(float)
        count += np.sum(~np.isnan(values), axis=(0, 1))
        total += np.nansum(values, axis=(0, 1))
        squares += np.nansum(values**2, axis=(0, 1))
    with np.errstate(invalid="ignore"):
        mean = total / count
        std = np.sqrt(np.maximum(squares / count - mean**2, 0))
    return np.array([mean, np.where(std < 1e-6 * np.abs(mean), 0, std)])  # A smaller spread is only rounding.
