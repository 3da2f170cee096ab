"""A forecast, from its inputs to its file. The processes of a job share its times, and so can the jobs of an array."""

import dataclasses
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from downscaling import cluster, devices, files
from downscaling.data.fingerprint import inputs_digest
from downscaling.data.region import Region
from downscaling.data.transforms import fields_of
from downscaling.errors import InputError
from downscaling.forecasting import output
from downscaling.forecasting.journal import Journal
from downscaling.forecasting.model import Model
from downscaling.forecasting.site import Site
from downscaling.progress import log

MEMORY_ADVICE = "Forecast a smaller area, or use a device with more memory."


class Share(NamedTuple):
    """Which of several jobs this is."""

    number: int
    of: int


def request_of(model: Model, region: Region, data: Any, members: int, seed: int, rain_units: str) -> str:
    """What a forecast file is marked with, to tell whether it is current. `data` stands for the inputs' values."""
    place = region.grid.reversed_dims, region.grid.describe()
    return files.digest(model.digest, data, members, seed, rain_units, place, output.REVISION)


def is_current(path: Path, request: str) -> bool:
    return cluster.by_leader(lambda: output.read_attribute(path, "request") == request and output.is_whole(path))


def write_forecast(
    path: Path,
    model: Model,
    region: Region,
    members: int,
    seed: int,
    rain_units: str,
    marks: dict[str, str],
    share: Share | None = None,
    site: Site | None = None,
    require_own: Callable[[], None] = lambda: None,
) -> None:
    """Goes on from where any jobs with the same model and inputs stopped. `marks` become global attributes.

    A job with a `share` draws only that part of the times, and leaves the file to one with none.

    Args:
        site: That of the inputs, if they have been checked already.
        require_own: Raises if a file at `path` may not be replaced. It is called while no other job can write there.
    """
    site = site or model.check(region)
    frame = model.frame(region, site, members, seed, rain_units)
    inputs = (
        inputs_digest(region, fields_of(model.transforms.predictors)),
        zlib.crc32(site.static.tobytes()),
        frame.scale,
        frame.is_blank,
    )
    journal = Journal(
        path, request_of(model, region, inputs, members, seed, rain_units), len(region), frame.fields_per_time
    )
    frame = dataclasses.replace(frame, attributes=frame.attributes | marks)

    def draw(wanted: np.ndarray) -> None:
        missing = np.intersect1d(wanted, cluster.by_leader(lambda: journal.missing_times().tolist())).astype(int)
        if len(missing) < len(wanted):
            log.info("Going on after the %d times that were drawn before.", len(wanted) - len(missing))
        if len(times := cluster.my_share(missing)):
            with devices.explaining_failures(MEMORY_ADVICE):
                journal.append(frame.chunks(model.blocks(region[times], site, members, seed), times))

    def merge() -> None:
        if len(lost := journal.missing_times()):
            raise InputError(
                f"{journal.folder} lacks {len(lost)} times. All processes must see that folder. Run it again."
            )
        files.require_space(path.parent, journal.size)
        output.to_file(path, frame, journal.chunks(), require_own)
        journal.remove()

    if share:
        draw(cluster.share_of(np.arange(len(region)), *share))
        log.info("Drew share %d of %d. When all are done, the same command with no share writes %s.", *share, path)
        return
    with cluster.held_by_leader(lambda: files.exclusively(path)):
        cluster.by_leader(require_own)
        draw(np.arange(len(region)))
        cluster.by_leader(merge)
    log.info("Wrote %s.", path)
