"""The writing of a forecast file. The processes of a job share its times, and so can the jobs of an array."""

import dataclasses
import itertools
import struct
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from downscaling.data.region import Region, fingerprint_predictors
from downscaling.errors import InputError
from downscaling.forecasting import output
from downscaling.forecasting.domain import Domain
from downscaling.forecasting.model import Model
from downscaling.runtime import cluster, devices, files
from downscaling.runtime.progress import log
from downscaling.runtime.resuming import Part, Parts, fingerprint

FINGERPRINT = "fingerprint"  # This global attribute tells whether a forecast file is current.
_PLACE = struct.Struct("<2Q")
MEMORY_ADVICE = "Forecast a smaller area, or use a device with more memory."


class Share(NamedTuple):
    """The number of this job, and the number of jobs that share a forecast."""

    number: int
    of: int


def forecast_fingerprint(model: Model, region: Region, data: Any, members: int, seed: int, units: str) -> str:
    """Returns the fingerprint that tells whether a forecast file is current. `data` identifies the inputs' values."""
    place = region.grid.reversed_dims, region.grid.describe()
    return fingerprint(model.fingerprint, data, members, seed, units, place, output.REVISION)


def is_current(path: Path, wanted: str) -> bool:
    return cluster.by_leader(lambda: output.read_attribute(path, FINGERPRINT) == wanted and output.is_intact(path))


def write_forecast(
    path: Path,
    model: Model,
    region: Region,
    members: int,
    seed: int,
    units: str,
    attributes: dict[str, str],
    share: Share | None = None,
    domain: Domain | None = None,
    require_own: Callable[[], None] = lambda: None,
) -> None:
    """Draws a forecast into a file. It resumes the work of any earlier jobs with the same model and inputs.

    A job with a `share` draws only that part of the times, and a job without one writes the file.

    Args:
        attributes: Further global attributes of the file.
        domain: The domain of the inputs, if they have been checked already.
        require_own: Raises if a file at `path` may not be replaced. It is called while no other job can write there.
    """
    domain = domain or model.check(region)
    frame = model.frame(region, domain, members, seed, units)
    inputs = fingerprint_predictors(region, model.schema.predictors), domain.static, frame.target, frame.is_blank
    parts = Parts.beside(path, forecast_fingerprint(model, region, inputs, members, seed, units))
    frame = dataclasses.replace(frame, attributes=frame.attributes | attributes)

    def draw(wanted: np.ndarray) -> None:
        missing = np.setdiff1d(wanted, cluster.by_leader(lambda: list(saved_times(parts))))
        if len(missing) < len(wanted):
            log.info("Resuming after the %d times that were drawn before.", len(wanted) - len(missing))
        if len(times := cluster.my_share(missing)):
            fields = frame.compressed(model.blocks(region[times], domain, members, seed), times)
            with devices.explaining_failures(MEMORY_ADVICE):
                save_fields(parts, fields, frame.fields_per_time)

    def merge() -> None:
        if lost := len(region) - len(saved := saved_times(parts)):
            raise InputError(f"{parts.folder} lacks {lost} times. All processes must see that folder. Run it again.")
        files.require_space(path.parent, parts.size)
        output.to_file(path, frame, saved_fields(saved), require_own)
        parts.remove()

    if share:
        draw(cluster.share_of(np.arange(len(region)), *share))
        log.info("Drew share %d of %d. When all are done, the same command with no share writes %s.", *share, path)
        return
    with cluster.held_by_leader(lambda: files.exclusively(path)):
        cluster.by_leader(require_own)
        draw(np.arange(len(region)))
        cluster.by_leader(merge)
    log.info("Wrote %s.", path)


def save_fields(parts: Parts, fields: Iterator[output.StoredField], fields_per_time: int) -> None:
    """Saves each field as two pieces, its place and its values. A part ends once all its times are complete.

    A part may have several times, because on a small grid the members of several are drawn together.
    """

    def pieces(first: output.StoredField) -> Iterator[bytes]:
        times = set()
        for count, (time, number, data) in enumerate(itertools.chain([first], fields), 1):
            yield from (_PLACE.pack(time, number), data)
            times.add(time)
            if count == len(times) * fields_per_time:
                return

    parts.save((uuid.uuid4().hex, pieces(first)) for first in fields)


def saved_times(parts: Parts) -> dict[int, Part]:
    """Returns the part that holds each finished time."""
    places = range(0, sys.maxsize, 2)
    return {_PLACE.unpack(place)[0]: part for part in parts.finished().values() for place in part.pieces(places)}


def saved_fields(saved: dict[int, Part]) -> Iterator[output.StoredField]:
    """Yields each field of the `saved_times` once, even if two jobs have drawn it."""
    for part in dict.fromkeys(saved.values()):
        for place, data in itertools.batched(part.pieces(), 2):
            time, number = _PLACE.unpack(place)
            if saved[time] == part:
                yield time, number, data
