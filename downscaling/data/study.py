"""The data of one experiment: its regions, checked against one another and split in time."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from downscaling.cf.declaration import declared_in
from downscaling.cf.periods import same_period
from downscaling.data.fingerprint import fingerprint
from downscaling.data.joining import open_regions
from downscaling.data.paired import Fields
from downscaling.data.rain_transforms import RainTransform
from downscaling.data.region import Region
from downscaling.data.splits import Splits, spans, split_regions
from downscaling.data.transforms import Transforms, fields_of
from downscaling.errors import InputError
from downscaling.settings import DataSettings, comma_separated


@dataclasses.dataclass(frozen=True)
class Study:
    """Units and the period are those of the first region."""

    regions: dict[str, Splits]
    predictors: Fields
    static: Fields
    cache: Path

    @functools.cached_property
    def fingerprints(self) -> dict[str, dict[str, str]]:
        """By region, of its training and its validation period. Taking them reads and checks all those values."""
        return {
            name: {s: fingerprint(found[s], self.predictors, self.static, self.cache) for s in ("train", "validation")}
            for name, found in self.regions.items()
        }

    def patch_shape(self, longest: int) -> tuple[int, int]:
        """In coarse cells, given the longest side in fine ones."""
        shapes = (region.grid.coarse_shape for region in self.period("train"))
        height, width = (min(max(1, longest // self.factor), *sides) for sides in zip(*shapes, strict=True))
        return height, width

    def period(self, split: str) -> list[Region]:
        return [splits[split] for splits in self.regions.values()]

    def close(self) -> None:
        """While a file is open, xarray may go on reading it even after another has taken its name."""
        for file in (file for region in self.period("train") for file in region.files):
            file.dataset.close()

    @property
    def first(self) -> Region:
        return self.period("train")[0]

    @property
    def identity(self) -> dict[str, dict[str, Any]]:
        """By region, what a work directory keeps to know this data again."""
        return {
            name: {"spans": spans(self.regions[name]), "fingerprints": self.fingerprints[name]} for name in self.regions
        }

    @property
    def factor(self) -> int:
        return self.first.grid.factor

    @property
    def rain(self) -> RainTransform:
        return RainTransform(self.first.first.nominal_hours)


def open_study(
    paths: Sequence[Path],
    settings: DataSettings,
    cache: Path,
    earlier: Mapping[str, Mapping[str, Sequence[str]]],
    inherited: Transforms | None = None,
) -> Study:
    """Opens, checks and splits paired datasets. It reads no field. For `earlier` see `splits`.

    To fine-tune a model, the fields and their units are those of its transforms.
    """
    regions = open_regions(paths, declared=declared_in(settings, "--config.data."))
    first = regions[0].first
    if not (settings.predictors or inherited):
        first.require_plain_predictors()
    chosen = sorted(set(comma_separated(settings.predictors)) or first.predictors)
    predictors: Fields = {name: first.predictors.get(name, "") for name in chosen}
    predictors, static = (
        map(fields_of, (inherited.predictors, inherited.static)) if inherited else (predictors, first.static)
    )
    for file in (file for region in regions for file in region.files):
        file.require_target()
        file.require(predictors, static)
        if not predictors:
            raise InputError(
                f"{file.source} has no predictors. Add one or more variables on (time, y_coarse, x_coarse)."
            )
        periods = file.implied_period, first.implied_period
        if file.grid.factor != first.grid.factor or not same_period(*periods):
            raise InputError(
                f"{file.source} has a factor of {file.grid.factor} and a period of {periods[0]} hours, but "
                f"{first.source} has {first.grid.factor} and {periods[1]}. Train a model for each of them."
            )
    all_splits = split_regions(regions, settings, earlier)
    splits = {region.name: found for region, found in zip(regions, all_splits, strict=True)}
    return Study(splits, predictors, static, cache)
