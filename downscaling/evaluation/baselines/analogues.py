"""An analogue ensemble: the rain that fell at the training times whose weather was most like this one's."""

import dataclasses
import math

import numpy as np

from downscaling.data.form import RAIN_FIELDS
from downscaling.evaluation.baselines.past import Climatology, read_observed
from downscaling.evaluation.baselines.patterns import Patterns

RAIN_WEIGHT = 3.0  # Of coarse rain in the distance, against 1 for any other predictor.
HELD_VALUES = 2**25  # The rain of a longer training period is read when it is needed.
ROUNDS = 3


@dataclasses.dataclass(frozen=True)
class Analogues:
    patterns: Patterns
    weights: np.ndarray  # Of the squared difference in each value of a pattern.
    lengths: np.ndarray  # [time]: the weighted squares of the library's patterns.
    held: np.ndarray | None  # [time, H, W]
    climatology: Climatology

    def __call__(self, pattern: np.ndarray, members: int, rng: np.random.Generator) -> np.ndarray:
        """Gaps are filled from the next nearest times, and at last from the climatology."""
        distances = self.lengths - 2 * self.patterns.library @ (self.weights * pattern)  # Squared, less a constant.
        first, *others = np.resize(np.argsort(distances, kind="stable"), (ROUNDS, members))
        ensemble = self._rain(first)
        for times in others:
            if len(lacking := np.flatnonzero([(np.isnan(m) & self.climatology.ever_observed).any() for m in ensemble])):
                for member, spare in zip(lacking, self._rain(times[lacking]), strict=True):
                    np.copyto(ensemble[member], spare, where=np.isnan(ensemble[member]))
        for field in ensemble:
            np.copyto(field, self.climatology.rain[rng.integers(len(self.climatology.rain))], where=np.isnan(field))
        return ensemble

    def _rain(self, times: np.ndarray) -> np.ndarray:
        return read_observed(self.patterns.times[times]) if self.held is None else self.held[times]


def fit_analogues(patterns: Patterns, climatology: Climatology) -> Analogues:
    by_predictor = [RAIN_WEIGHT**2 if name in RAIN_FIELDS else 1 for name in patterns.predictors]
    weights, times = np.resize(np.array(by_predictor, np.float32), len(patterns.mean)), patterns.times
    held = read_observed(times) if len(times) * math.prod(times.grid.shape) <= HELD_VALUES else None
    return Analogues(patterns, weights, patterns.library**2 @ weights, held, climatology)
