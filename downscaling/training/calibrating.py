"""Fits a trained model's calibration on the training period, with its times shared among the processes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from downscaling import cluster, devices
from downscaling.data.calibration import BINS, Calibration, Histograms
from downscaling.data.region import Region
from downscaling.forecasting.members import whole_cases
from downscaling.forecasting.model import Model
from downscaling.forecasting.writing import MEMORY_ADVICE
from downscaling.progress import log, progress

MOST_MEMBERS = 4


def fit_calibration(model: Model, regions: Sequence[Region], fields: int, seed: int) -> Calibration | None:
    """From about so many `fields`. Each region has the share of them that it has of the training cases."""
    cases = sum(len(region) * len(region.first.case_labels) for region in regions)
    members, histograms = min(math.ceil(fields / cases), MOST_MEMBERS), Histograms(model.transforms.target)
    counts = np.zeros((2, BINS), int)
    for region in regions:
        times = cluster.my_share(region.at_most(math.ceil(len(region) * fields / cases)))
        blocks, observations = model.outputs(times, model.site(region), members, seed), times.observations()
        with devices.explaining_failures(MEMORY_ADVICE), progress(None, "Calibrating", unit="field") as bar:
            for outputs in whole_cases(blocks):
                counts += histograms.count(outputs, np.stack(list(itertools.islice(observations, len(outputs)))))
                bar.update(members * len(outputs))
    calibration = histograms.fit(np.sum(cluster.gather(counts.tolist()), axis=0), members)
    if calibration is None:
        log.info("The training period has too few wet cells to calibrate on, so the outputs stay as they are.")
    return calibration
