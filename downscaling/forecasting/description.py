"""The form of `model.json`. A stranger may have written it, so all of it is checked before it is used."""

import dataclasses
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec

from downscaling.data.calibration import Calibration
from downscaling.data.grid import LARGEST_FACTOR
from downscaling.data.summary import YEAR, TrainingSummary
from downscaling.data.transforms import Transforms

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Dimension = Literal["y", "x", "y_coarse", "x_coarse"]


class Coordinate(TypedDict):
    dims: list[Dimension]
    attrs: dict[str, Any]


class GridDescription(TypedDict):
    shape: tuple[Count, Count]
    coarse_shape: tuple[Count, Count]
    reversed_dims: tuple[Dimension, ...]
    coords: dict[str, Coordinate]


class Seen(TypedDict):
    """The first and the last time of each stretch."""

    train: list[str]
    validation: list[str]


class Inherited(TypedDict):
    bounds: tuple[float, float, float, float] | None
    dates: list[list[str]]


class History(TypedDict):
    """The parts that a later run relies on."""

    seed: int
    steps: int
    members: int
    synthetic: bool
    dates_seen: dict[str, Seen]
    dates_inherited: NotRequired[list[Inherited]]
    recipes: NotRequired[dict[str, str]]
    chosen_step: NotRequired[int]


@dataclasses.dataclass(frozen=True)
class Description:
    family: str
    checksum: str  # Of the weights.
    architecture: dict[str, Any]
    precision: Literal["bfloat16", "tf32", "float32"]
    factor: Annotated[int, msgspec.Meta(ge=1, le=LARGEST_FACTOR)]
    rain_units: str
    period_hours: Annotated[float, msgspec.Meta(ge=0, le=1e6)] | None
    history: History
    transforms: Transforms
    sites: dict[str, GridDescription]
    sampler: dict[str, Any] | None = None
    calibration: Calibration | None = None
    patch: tuple[Count, Count] = (0, 0)
    summary: TrainingSummary | None = None
    # Before 0.8.0, `precision` was a setting that CPUs ignored. Such a model is read as float32, which they used.
    precision_was_used: bool = False

    def __post_init__(self) -> None:
        rain, root, knots = self.transforms.rain, self.transforms.root, self.calibration
        seen = self.history["dates_seen"]
        inherited = [dates for one in self.history.get("dates_inherited", []) for dates in one["dates"]]
        spans = [*inherited, *(one["train"] for one in seen.values()), *(one["validation"] for one in seen.values())]
        claims = {
            "predictors": len(self.transforms.predictors) > 0,
            "transforms of rain": rain.hours >= 1 and rain.cap > 0 and (not root or min(root.scale, root.cap) > 0),
            "scales": all(channel.scale for channel in self.transforms.predictors + self.transforms.static),
            "summaries": not self.summary or _is_possible(self.summary, len(self.transforms.predictors)),
            "knots": not knots or len(knots.outputs) == len(knots.targets) > 0,
            "patches": self.patch == (0, 0) or all(side and side % self.factor == 0 for side in self.patch),
            "dates": set(seen) <= set(self.sites) and all(len(ends) % 2 == 0 for ends in spans),
            "grids": all(g["shape"] == tuple(self.factor * n for n in g["coarse_shape"]) for g in self.sites.values()),
        }
        if wrong := [what for what, holds in claims.items() if not holds]:
            raise ValueError(f"its {wrong[0]} are impossible")


def _is_possible(summary: TrainingSummary, predictors: int) -> bool:
    rows = summary.least_peaks + summary.least_evenness
    has_rows = len(summary.least_peaks) == len(summary.least_evenness) and {len(row) for row in rows} == {predictors}
    return has_rows and summary.step_hours >= 0 and all(0 <= day < YEAR for day in summary.days)
