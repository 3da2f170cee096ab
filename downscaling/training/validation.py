"""Scores weights on the validation split, and calibrates a model on the training split.

The processes of a job share the times among them.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import verification
from downscaling.data.region import Region
from downscaling.errors import Stopped
from downscaling.forecasting.calibration import BINS, Calibration, Histograms
from downscaling.forecasting.domain import Domain
from downscaling.forecasting.members import join_members
from downscaling.forecasting.model import Model
from downscaling.forecasting.writing import MEMORY_ADVICE
from downscaling.runtime import cluster, devices
from downscaling.runtime.devices import map_ahead
from downscaling.runtime.progress import log, progress
from downscaling.settings import TrainSettings
from downscaling.training.checkpoints import CRPS, RALSD

EXAMPLE_MEMBERS, EXAMPLE_CANDIDATES = 3, 16
WORST_RALSD = 100.0  # This replaces the infinite RALSD of a forecast with no rain.
CALIBRATION_MEMBERS = 4


@dataclasses.dataclass(frozen=True)
class Validation:
    model: Model
    regions: Sequence[tuple[Region, Domain]]
    settings: TrainSettings
    seed: int

    def scores(self, weights: Any) -> dict[str, float]:
        """Returns the CRPS over all observed cells, in the target's units, and the regions' mean RALSD if it is used.

        If one process is asked to stop, all raise `Stopped`.
        """
        sums, distances = np.zeros(2), []
        is_fair = self.settings.validation_score == "fair_crps" and self.settings.validation_members > 1
        for region, domain in self.regions:
            times, spectra = cluster.my_share(region), np.zeros((2, math.ceil(max(region.grid.shape) / 2)))
            ensembles = self._draw(times, domain, self.settings.validation_members, weights)
            for obs, ensemble in zip(times.observations(), ensembles, strict=True):
                if cluster.stop_is_requested():
                    break
                scores = np.asarray(verification.crps(ensemble, obs, fair=is_fair))
                sums += np.nansum(scores, dtype=float), np.sum(~np.isnan(scores))
                if self.settings.decibel_cost and not np.isnan(obs).all():
                    spectra += np.array(verification.mean_spectra(ensemble, obs))
            if self.settings.decibel_cost:
                distances.append(verification.spectral_distance(*np.sum(cluster.gather(spectra.tolist()), axis=0)))
        total, cells, stops = np.sum(cluster.gather([*sums.tolist(), cluster.stop_is_requested()]), axis=0)
        if stops:
            raise Stopped
        found = {CRPS: float(total / cells) / self.model.schema.target.scale}
        return found | ({RALSD: float(np.nan_to_num(distances).clip(max=WORST_RALSD).mean())} if distances else {})

    def examples(self, weights: Any) -> dict[str, np.ndarray]:
        """Returns `[N, H, W]` for each region: a wet observation, followed by some members for its time."""
        found = {}
        for region, domain in self.regions:
            choice = region.random_subset(EXAMPLE_CANDIDATES)
            targets = choice.targets()[:, 0]
            time = int(np.nansum(targets, axis=(1, 2)).argmax())
            members = next(self._draw(choice[time : time + 1], domain, EXAMPLE_MEMBERS, weights))
            found[region.name] = np.concatenate([targets[time, None], members])
        return found

    def _draw(self, times: Region, domain: Domain, members: int, weights: Any) -> Iterator[Any]:
        model = dataclasses.replace(self.model, weights=weights)
        blocks = model.blocks(times, domain, members, self.seed, on_device=True)
        with devices.explaining_failures(MEMORY_ADVICE):
            yield from (ensemble for cases in join_members(blocks) for ensemble in cases[..., 0])


def fit_calibration(model: Model, regions: Sequence[Region], fields: int, seed: int) -> Calibration | None:
    """Fits a calibration to about `fields` generated fields, shared among the regions by their numbers of cases."""
    cases = sum(len(region) * len(region.case_labels) for region in regions)
    members, histograms = min(math.ceil(fields / cases), CALIBRATION_MEMBERS), Histograms(model.schema.target)
    counts = np.zeros((2, BINS), int)

    def count(pair: tuple[np.ndarray, np.ndarray]) -> tuple[int, np.ndarray]:
        return len(pair[0]), histograms.count(*pair)

    for region in regions:
        times = cluster.my_share(region.random_subset(math.ceil(len(region) * fields / cases)))
        observations = times.observations()
        drawn = join_members(model.blocks(times, model.domain(region), members, seed, physical=False))
        pairs = ((outputs[..., 0], np.stack(list(itertools.islice(observations, len(outputs))))) for outputs in drawn)
        with devices.explaining_failures(MEMORY_ADVICE), progress(None, "Calibrating", unit="field") as bar:
            for size, found in map_ahead(count, pairs, devices.cores()):
                counts += found
                bar.update(members * size)
    calibration = histograms.fit(np.sum(cluster.gather(counts.tolist()), axis=0), members)
    if calibration is None:
        log.info("The training split has too few wet cells to calibrate on, so the outputs stay as they are.")
    return calibration
