"""Names data by its values, so that a moved or rewritten file is still recognised, and a changed one is not."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from downscaling import files
from downscaling.data.paired import Fields
from downscaling.data.region import Region
from downscaling.progress import progress


def fingerprint(region: Region, predictors: Fields, static: Fields, cache: Path) -> str:
    """A digest of the region's times, target and given fields. Reading them all also checks their values.

    The answer is remembered for as long as the files keep their paths, sizes and times of change.
    """
    labels = region.stamps.tolist(), region.first.case_labels, region.first.period_hours
    request = files.digest(labels, predictors, static)
    memo = cache / "fingerprints" / files.digest(request, file_status(region))
    remembered, _, check = (memo.read_text("latin-1") if memo.exists() else "").partition(" ")
    if check == files.digest(remembered):  # One that was cut short or damaged is taken again.
        return remembered
    targets, inputs = hashlib.sha256(), hashlib.sha256(_bytes(region.first.read_static(static)))
    for chunk in progress(list(region.chunks()), f"Checking {region.name}"):
        targets.update(_bytes(chunk.recorded_targets()))
        inputs.update(_bytes(chunk.predictors(predictors)))
    result = files.digest(request, region.grid.shape, targets.hexdigest(), inputs.hexdigest())
    memo.parent.mkdir(parents=True, exist_ok=True)
    # One small write, with the same bytes from every job that shares the cache.
    memo.write_text(f"{result} {files.digest(result)}")
    return result


def inputs_digest(region: Region, predictors: Fields) -> str:
    """Of the region's times and predictors alone. It reads them each time."""
    values = hashlib.sha256()
    for chunk in region.chunks():
        values.update(_bytes(chunk.predictors(predictors)))
    return files.digest(region.stamps.tolist(), region.labels(), predictors, values.hexdigest())


def file_status(region: Region) -> list[Any]:
    """Returns what changes if any of the region's files does, or what is declared about it. It reads none of them."""
    return [(path_status(Path(file.source)), dataclasses.astuple(file.declared)) for file in region.files]


def _bytes(values: np.ndarray) -> bytes:
    return np.where(np.isnan(values), np.float32(np.nan), values).tobytes()  # NaN has many bit patterns.


def path_status(path: Path) -> list[tuple[Path, int, int, int]]:
    entries = {entry: entry.stat() for entry in [path.resolve(), *sorted(path.resolve().rglob("*"))]}
    return [(entry, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for entry, status in entries.items()]
