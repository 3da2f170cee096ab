"""Tries weights on the validation period, with its times shared among the processes."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import verification
from downscaling import cluster, devices, stopping
from downscaling.cf import units
from downscaling.data.region import Region
from downscaling.errors import Stopped
from downscaling.forecasting.members import whole_cases
from downscaling.forecasting.model import Model
from downscaling.forecasting.site import Site
from downscaling.forecasting.writing import MEMORY_ADVICE
from downscaling.settings import TrainSettings
from downscaling.training.checkpoints import CRPS, RALSD

EXAMPLE_MEMBERS, EXAMPLE_CHOICE = 3, 16
WORST_RALSD = 100.0  # It stands for the infinite one of a forecast with no rain.


@dataclasses.dataclass(frozen=True)
class Validation:
    model: Model
    regions: Sequence[tuple[Region, Site]]
    settings: TrainSettings
    seed: int

    def scores(self, weights: Any) -> dict[str, float]:
        """The CRPS in the model's units over all observed cells, and the regions' mean RALSD if it is wanted.

        If one process must stop, all do.
        """
        sums, distances = np.zeros(2), []
        is_fair = self.settings.validation_score == "fair_crps" and self.settings.validation_members > 1
        for region, site in self.regions:
            times, spectra = cluster.my_share(region), np.zeros((2, math.ceil(max(region.grid.shape) / 2)))
            for obs, ensemble in zip(
                times.observations(), self._draw(times, site, self.settings.validation_members, weights), strict=True
            ):
                if stopping.is_asked():
                    break
                scores = np.asarray(verification.crps(ensemble, obs, fair=is_fair))
                sums += np.nansum(scores, dtype=float), np.sum(~np.isnan(scores))
                if self.settings.decibel_cost and not np.isnan(obs).all():
                    spectra += np.array(verification.mean_spectra(ensemble, obs))
            if self.settings.decibel_cost:
                distances.append(verification.spectral_distance(*np.sum(cluster.gather(spectra.tolist()), axis=0)))
        total, cells, stops = np.sum(cluster.gather([*sums.tolist(), stopping.is_asked()]), axis=0)
        if stops:
            raise Stopped
        found = {CRPS: float(total / cells) / units.rain_scale(self.model.rain_units, self.model.period_hours)}
        return found | ({RALSD: float(np.nan_to_num(distances).clip(max=WORST_RALSD).mean())} if distances else {})

    def examples(self, weights: Any) -> dict[str, np.ndarray]:
        """For each region, a wet observation and then some members for it, `[N, H, W]`."""
        found = {}
        for region, site in self.regions:
            choice = region.at_most(EXAMPLE_CHOICE)
            targets = choice.targets()[:, 0]
            time = int(np.nansum(targets, axis=(1, 2)).argmax())
            members = next(self._draw(choice[time : time + 1], site, EXAMPLE_MEMBERS, weights))
            found[region.name] = np.concatenate([targets[time, None], members])
        return found

    def _draw(self, times: Region, site: Site, members: int, weights: Any) -> Iterator[Any]:
        blocks = dataclasses.replace(self.model, weights=weights).blocks(
            times, site, members, self.seed, on_device=True
        )
        with devices.explaining_failures(MEMORY_ADVICE):
            yield from itertools.chain.from_iterable(whole_cases(blocks))
