"""What all the forecasts for a region are tried on: its times, its baselines and the size of an ensemble."""

import dataclasses
from collections.abc import Sequence

from downscaling.data.paired import Fields
from downscaling.data.region import Region
from downscaling.evaluation.baselines import fit_baselines
from downscaling.evaluation.case_scores import Criteria
from downscaling.evaluation.outside import Outside, common_size, open_outside, shared_times
from downscaling.evaluation.scorecard import Ensembles, Scorecard, score_region
from downscaling.settings import EvaluateSettings, comma_separated


@dataclasses.dataclass(frozen=True)
class Trial:
    region: Region  # The times that are scored.
    training: Region  # What the baselines are fitted on,
    predictors: Fields  # and may use.
    outside: dict[str, Outside]
    members: int
    settings: EvaluateSettings

    def score(self, models: Ensembles) -> Scorecard:
        region, settings = self.region, self.settings
        baselines = fit_baselines(self.training, self.predictors, comma_separated(settings.baselines))
        outside = {name: forecast.ensembles(region, self.members) for name, forecast in self.outside.items()}
        return score_region(models, outside, baselines, region, Criteria.of(region, settings), self.members)


def plan_trial(
    region: Region,
    training: Region,
    predictors: Fields,
    members: int,
    settings: EvaluateSettings,
    models: Sequence[str],
) -> Trial:
    """Outside forecasts are opened and checked now. They may leave fewer times, or fewer members."""
    outside = open_outside(region, settings, models)
    times = region[shared_times(region, outside)]
    return Trial(times, training, predictors, outside, common_size(members, outside), settings)
