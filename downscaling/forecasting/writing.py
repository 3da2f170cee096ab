"""A forecast, from its inputs to its file."""

import dataclasses
from pathlib import Path
from typing import Any

from downscaling import files
from downscaling.data.fingerprint import file_status
from downscaling.data.region import Region
from downscaling.forecasting import journal, output
from downscaling.forecasting.model import Model
from downscaling.progress import log


def request_of(model: Model, region: Region, data: Any, members: int, seed: int, rain_units: str) -> str:
    """What a forecast file is marked with, to tell whether it is current. `data` stands for the inputs' values."""
    return files.digest(model.digest, data, members, seed, rain_units, region.grid.reversed_dims)


def write_forecast(
    path: Path, model: Model, region: Region, members: int, seed: int, rain_units: str, marks: dict[str, str]
) -> None:
    """Goes on from where a killed job with the same model and inputs stopped. `marks` become global attributes."""
    site = model.check(region)
    frame = model.frame(region, site, members, seed, rain_units)
    request = files.digest(model.digest, region.stamps.tolist(), file_status(region), members, seed)
    with journal.resumable(
        path, request, members, lambda first: model.blocks(region, site, members, seed, first_case=first)
    ) as blocks:
        output.to_file(path, dataclasses.replace(frame, attributes=frame.attributes | marks), blocks)
    log.info("Wrote %s.", path)
