"""Fits a trained model's calibration on the training period, with its times shared among the processes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from downscaling import cluster, cpu, devices
from downscaling.data.calibration import BINS, Calibration, Histograms
from downscaling.data.region import Region
from downscaling.forecasting.members import whole_cases
from downscaling.forecasting.model import Model
from downscaling.forecasting.writing import MEMORY_ADVICE
from downscaling.progress import log, progress
from downscaling.threads import map_ahead

MOST_MEMBERS = 4


def fit_calibration(model: Model, regions: Sequence[Region], fields: int, seed: int) -> Calibration | None:
    """From about so many `fields`. Each region has the share of them that it has of the training cases."""
    cases = sum(len(region) * len(region.first.case_labels) for region in regions)
    members, histograms = min(math.ceil(fields / cases), MOST_MEMBERS), Histograms(model.transforms.target)
    counts = np.zeros((2, BINS), int)

    def count(pair: tuple[np.ndarray, np.ndarray]) -> tuple[int, np.ndarray]:
        return len(pair[0]), histograms.count(*pair)

    for region in regions:
        times = cluster.my_share(region.at_most(math.ceil(len(region) * fields / cases)))
        observations = times.observations()
        drawn = whole_cases(model.blocks(times, model.site(region), members, seed, as_rain=False))
        pairs = ((outputs, np.stack(list(itertools.islice(observations, len(outputs))))) for outputs in drawn)
        with devices.explaining_failures(MEMORY_ADVICE), progress(None, "Calibrating", unit="field") as bar:
            for size, found in map_ahead(count, pairs, cpu.cores()):
                counts += found
                bar.update(members * size)
    calibration = histograms.fit(np.sum(cluster.gather(counts.tolist()), axis=0), members)
    if calibration is None:
        log.info("The training period has too few wet cells to calibrate on, so the outputs stay as they are.")
    return calibration
