"""A trained model: all that turns physical inputs into members of rain."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import numbers
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr
from flax.errors import FlaxError

from downscaling.cf import units
from downscaling.cf.declaration import FIELDS, Declaration, declare
from downscaling.cf.periods import same_period
from downscaling.config import as_text
from downscaling.data.grid import NestedGrid
from downscaling.data.paired import Data, Source, as_sources, is_paired
from downscaling.data.region import Region, open_regions
from downscaling.data.schema import DATES_SEEN, Schema
from downscaling.data.splits import Span, spans_of
from downscaling.data.transforms import TrainingSummary, Transforms
from downscaling.errors import Diverged, InputError, in_python_terms
from downscaling.family import Family, Layout, Sampler
from downscaling.forecasting import output
from downscaling.forecasting.adjustment import Adjustment
from downscaling.forecasting.calibration import Calibration, finish
from downscaling.forecasting.domain import (
    Domain,
    find_domain,
    require_cell_size,
    require_period,
    require_season,
    require_static,
    require_values,
    usual_gaps,
)
from downscaling.forecasting.members import Block, MemberProgram, case_key
from downscaling.forecasting.output import timeline_of
from downscaling.forecasting.products import Products
from downscaling.limits import LARGEST_SEED, MOST_MEMBERS
from downscaling.runtime.resuming import fingerprint
from downscaling.settings import INPUT_OVERRIDES, Allowed, ProductSettings, SampleSettings, build

_program_of = functools.lru_cache(8)(MemberProgram)  # Models that differ only in weights or inputs compile once.


def new_history(**known: Any) -> dict[str, Any]:
    """Returns a `Model.history` with every entry that later runs rely on."""
    training = {"seed": 0, "steps": 0, "patience": 0, "members": SampleSettings.members, "synthetic": False}
    return training | {"description": "", "dates_seen": {}, "dates_inherited": [], "recipes": {}} | known


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained model, as `train` and `load` return it.

    Attributes:
        family: The kind of model.
        architecture: The family's `model` settings.
        precision: The arithmetic that it was validated and calibrated in, and therefore computes in.
        schema: The names and units of its inputs, its target, and the factor between its grids.
        transforms: How its inputs are scaled.
        domains: The regions that it was trained on, by name.
        weights: A nested dict of arrays.
        history: How it was trained, on which dates, and its validation scores.
        patch: The shape of its training examples, in fine cells.
        sampling: The family's `sampler` settings, if it has any.
        calibration: The quantile mapping that is applied to the network's outputs, if one was fitted.
        adjustments: The stored bias adjustments for the inputs of GCMs, by name.
        summary: Statistics of the training inputs, to check new inputs against. Models before 0.7.0 lack them.
        training_log: The losses and validation scores during training. They are not saved with the model.
    """

    family: Family
    architecture: Any
    precision: str
    schema: Schema
    transforms: Transforms
    domains: dict[str, Domain]
    weights: Any
    history: dict[str, Any]
    patch: tuple[int, int] = (0, 0)
    sampling: Any = None
    calibration: Calibration | None = None
    adjustments: dict[str, Adjustment] = dataclasses.field(default_factory=dict)
    summary: TrainingSummary | None = None
    training_log: Sequence[dict[str, float]] = ()
    adjust: str = ""  # The name of the adjustment that the present forecast uses.
    allowed: Allowed = Allowed()  # What the present forecast accepts although it is unlike training.

    def __repr__(self) -> str:
        fields, target = ", ".join([*self.schema.predictors, *self.schema.static]), self.schema.target
        return f"<{self.family.name} model of {target.name} ({target.units}) from {fields}>"

    def sample(
        self,
        inputs: Data,
        members: int,
        seed: int = 0,
        *,
        adjust: str = "",
        allow: str | Iterable[str] = (),
        **reading: Any,
    ) -> xr.Dataset:
        """Returns an ensemble for each time of `inputs`, as `precipitation(time, member, y, x)`.

        Args:
            inputs: A paired dataset, or its paths or URL. It needs no target, and on a training grid no static fields.
                If the training data came from `prepare`, these may also be the provider's own files, open or not.
            members: The number of members to draw. Asking for more gives the same first ones.
            seed: Together with the valid time, the lead and the input member, it determines the members.
            adjust: For a GCM's own fields, the name of the stored adjustment to the training climate.
            allow: What to accept although it is unlike training, such as "season". An error names the word to give.
            **reading: `variable`, `product`, `period_hours` and `units` say what the coarse rain is, as they do for
                `open_rainfall`. For a provider's files, `leads` and `without_members` replace those of the recipe,
                and `region` chooses the recipe if the model has several.
        """
        with self._forecasting(inputs, members, seed, adjust, allow, reading) as (frame, draw):
            return output.to_dataset(frame, draw())

    def products(
        self,
        inputs: Data,
        members: int,
        seed: int = 0,
        *,
        thresholds: Iterable[float] = (),
        quantiles: Iterable[float] = ProductSettings.quantiles,
        adjust: str = "",
        allow: str | Iterable[str] = (),
        **reading: Any,
    ) -> xr.Dataset:
        """Returns the mean, quantiles, class counts and exceedance probabilities of what `sample` would give.

        Memory does not grow with the number of members. The other arguments are those of `sample`.

        Args:
            thresholds: Depths in mm over the accumulation period. By default, some that suit that period.
            quantiles: Levels from 0 to 1. They are read from histograms, and are accurate to about 2%.
        """
        levels = {"thresholds": [*map(float, thresholds)], "quantiles": [*map(float, quantiles)]}
        chosen = build(ProductSettings, levels, "products.")
        with self._forecasting(inputs, members, seed, adjust, allow, reading) as (frame, draw):
            return Products(frame, chosen).to_dataset(draw(on_device=True))

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the model as JSON and plain arrays, for `load` and for the commands' `--workdir`.

        Args:
            folder: A new or empty folder. One that holds any other files is always refused.
            overwrite: Whether to replace a different model that is already there.
        """
        from downscaling.forecasting.storage import save_for_user  # That module imports this one.

        save_for_user(self, Path(folder).expanduser().resolve(), overwrite)

    @contextlib.contextmanager
    def _forecasting(
        self, inputs: Data, members: int, seed: int, adjust: str, allow: str | Iterable[str], reading: dict[str, Any]
    ) -> Iterator[tuple[output.Frame, Callable[..., Iterator[Block]]]]:
        """Checks the arguments of a forecast, and gives its frame and a function that draws its members."""
        for name, value, low, high in ("members", members, 1, MOST_MEMBERS), ("seed", seed, 0, LARGEST_SEED):
            if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
                raise InputError(f"{name} is {value!r}. Give a whole number between {low} and {high:,}.")
        recipe = reading.pop("region", None)
        if unknown := [name for name in reading if f"inputs.{name}" not in INPUT_OVERRIDES]:
            raise TypeError(f"There is no keyword argument {unknown[0]!r}. See help(downscaling.Model.sample).")
        model = dataclasses.replace(self.adjusted(adjust) if adjust else self, allowed=Allowed.of(allow))
        vars(model)["checksum"] = self.checksum  # It has the same weights, which are slow to hash.
        declared = declare(**{name: value for name, value in reading.items() if name in FIELDS})
        overrides = {f"inputs.{name}": as_text(value) for name, value in reading.items() if value is not None}
        with (
            in_python_terms("inputs", "allow", "region"),
            model.open_inputs(as_sources(inputs), declared, overrides, recipe) as region,
        ):
            request = region, model.check_like_training(region), members, seed
            yield model.frame(*request), functools.partial(model.blocks, *request)

    @contextlib.contextmanager
    def open_inputs(
        self,
        sources: Sequence[Source],
        declared: Declaration,
        overrides: Mapping[str, str],
        recipe: str | None = None,
        beside: Path | None = None,
    ) -> Iterator[Region]:
        """Opens the inputs of a forecast. A provider's own files are first prepared as the training data was.

        Args:
            declared: What the user says about a paired dataset.
            overrides: The same for a provider's files, as the text of some `INPUT_OVERRIDES`.
            recipe: The region whose recipe prepares those files.
            beside: The forecast file. Prepared inputs are kept next to it, so that a stopped job can resume.
        """
        with contextlib.ExitStack() as stack:
            if not self.are_paired(sources):
                from downscaling.preparation.pipeline import prepared_inputs  # The readers are slow to import.

                beside = beside or Path(stack.enter_context(tempfile.TemporaryDirectory()), "forecast.nc")
                options = (
                    list(self.schema.predictors),
                    sources,
                    beside,
                    overrides,
                    "missing-times" in self.allowed.names,
                )
                sources = [stack.enter_context(prepared_inputs(self.history["recipes"], recipe, *options))]
                declared = Declaration(prefix=declared.prefix)
            elif idle := [name for name in overrides if name.removeprefix("inputs.") not in FIELDS]:
                raise InputError(
                    f"--config.{idle[0]} is for providers' files. Leave it out, and select in the dataset itself."
                )
            region, *others = open_regions(sources, self.schema.factor, declared, by_start=True)
            stack.callback(region.close)
            if others:
                raise InputError(
                    f"{region.source} and {others[0].source} are on different grids. Forecast them one at a time."
                )
            yield region

    def are_paired(self, sources: Sequence[Source]) -> bool:
        """Returns whether it takes these inputs as paired datasets, and not as a provider's own files."""
        is_complete = (isinstance(one, xr.Dataset) and set(self.schema.predictors) <= set(one) for one in sources)
        return not self.history["recipes"] or all(is_complete) or all(map(is_paired, sources))

    @property
    def layout(self) -> Layout:
        schema, transform = self.schema, self.schema.target.transform
        cells = sum(math.prod(domain.grid.shape) for domain in self.domains.values())
        sizes = len(schema.predictors), len(schema.static), schema.factor, self.patch, cells
        return Layout(*sizes, transform.mean, transform.std)

    @property
    def sampler(self) -> Sampler:
        return self.family.sampler(self.layout, self.precision, self.architecture, *filter(None, [self.sampling]))

    @functools.cached_property
    def checksum(self) -> str:
        """A hash of the weights."""
        return hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(self.weights))).hexdigest()

    @property
    def fingerprint(self) -> str:
        """A hash of all that its members depend on, apart from their inputs."""
        network = self.checksum, self.architecture, self.precision, self.sampling
        return fingerprint(network, self.transforms, self.schema, self.calibration, self.adjustments.get(self.adjust))

    def dates_seen(self, grid: NestedGrid) -> dict[str, list[Span]]:
        """Returns the dates of its splits on this grid, as "train" and "validation", and "any" that it may know there.

        Those are the dates that it trained on anywhere, and those that it was validated on or inherited in an area that
        overlaps. A checkpoint that was chosen on distant weather knows nothing of this region's.
        """
        found: dict[str, list[Span]] = {"train": [], "validation": [], "any": []}
        for name, seen in self.history["dates_seen"].items():
            own = self.domains[name].grid
            found["any"] += spans_of(seen["train"] + seen["validation"] * own.may_overlap(grid.bounds))
            for split in seen if own.matches(grid) is not False else ():
                found[split] += spans_of(seen[split])
        near = (seen["dates"] for seen in self.history["dates_inherited"] if grid.may_overlap(seen["bounds"]))
        return found | {"any": found["any"] + [span for dates in near for ends in dates for span in spans_of(ends)]}

    def adjusted(self, name: str) -> "Model":
        """Returns the same model, with the stored adjustment of that name applied to its inputs."""
        if name not in self.adjustments:
            raise InputError(
                f"The model has no adjustment {name!r}; it has {sorted(self.adjustments)}. Fit it with the command's "
                "--mode=sample --adjust=NAME, in the work directory and on inputs that overlap the training split."
            )
        return dataclasses.replace(self, adjust=name)

    def domain(self, region: Region) -> Domain:
        return find_domain(region, self.domains, self.schema.static, self.family.has_location_map(self.architecture))

    def check(self, region: Region) -> Domain:
        """Reads all the inputs and returns their domain. Raises `InputError` unless they suit the model."""
        if not self.summary and units.counted_hours(self.schema.target.units) not in (None, 1):
            raise InputError(
                f"The model was trained by a release before 0.7.0, which misread the units of its target "
                f"({self.schema.target.units!r}), so its rain would be far too heavy. Train it again."
            )
        domain = self.domain(region)
        if self.adjust:
            self.check_adjustment(region)
        self.check_fields(region, domain.static)
        return domain

    def check_adjustment(self, region: Region) -> None:
        """Raises `InputError` unless the chosen adjustment was fitted on this grid and for this GCM."""
        adjustment = self.adjustments[self.adjust]
        if self.domains[adjustment.region].grid.matches(region.grid) is False:
            raise InputError(
                f"The adjustment {self.adjust!r} is for the grid of {adjustment.region}, and {region.source} is on "
                "another. Use one that was fitted on its own grid, or none."
            )
        adjustment.require_same_gcm(region, self.adjust)

    def check_like_training(self, region: Region) -> Domain:
        """Runs `check`, and also raises `InputError` if the inputs are unlike those of training."""
        domain, predictors = self.check(region), self.transforms.predictors
        require_period(region, self.schema.target.implied_period, self.schema.target.units, predictors)
        if trained := [known for known in self.domains.values() if known.grid.matches(region.grid)]:
            require_static(region, domain, trained, self.transforms.static, self.allowed)
        else:
            require_cell_size(region, self.domains, self.allowed)
        if self.summary:
            require_season(region, self.summary, self.allowed)
            gaps = usual_gaps(domain, self.domains)
            require_values(region, predictors, self.summary, gaps, self.allowed)
        return domain

    def check_fields(self, region: Region, static: np.ndarray) -> None:
        """Raises `InputError` if a field is missing, has impossible values or has another accumulation period."""
        predictors = self.transforms.predictors
        for index, channel in enumerate(self.transforms.static):
            channel.check(static[..., index], region.source)
        period = self.schema.target.implied_period
        for file in region.files:
            file.require(self.schema.predictors, {})
            if not same_period(file.period_hours, period):
                raise InputError(
                    f"The rain of {file.source} has a period of {file.period_hours:g} hours, but the model was trained "
                    f"on {period:g}. Give it inputs of that period, or train a model on this one."
                )
        for chunk in region.chunks():
            values = chunk.predictors(self.schema.predictors)
            if len(missing := np.argwhere(np.isnan(values).all(axis=(2, 3)))):
                time, _, index = missing[0].tolist()
                raise InputError(
                    f"{predictors[index].name!r} in {region.source} is missing everywhere at {chunk.stamps[time]}. "
                    "Fill it, or drop that time."
                )
            for index, channel in enumerate(predictors):
                channel.check(values[..., index], region.source)

    def blocks(
        self, region: Region, domain: Domain, members: int, seed: int, *, physical: bool = True, on_device: bool = False
    ) -> Iterator[Block]:
        """Yields the members for inputs that have passed `check`.

        Args:
            physical: Whether they are calibrated and in the target's internal units, or as the network gives them.
            on_device: Whether they stay on an accelerator, for further work there.
        """
        transforms, target, nearest = self.transforms, self.schema.target, jax.device_put(domain.nearest_modelled)
        steps: Any = {"calibration": self.calibration, "transform": target.transform, "valid_range": target.valid_range}

        def cases() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for chunk in region.chunks():
                values = chunk.predictors(self.schema.predictors)
                values = self.adjustments[self.adjust](values) if self.adjust else values
                times = transforms.forward(transforms.predictors, values)
                for stamp, labels, time in zip(chunk.stamps.tolist(), chunk.labels(), times, strict=True):
                    for label, predictors in zip(labels, time, strict=True):
                        yield predictors, case_key(int(seed), stamp, *label)

        def finished(outputs: jax.Array) -> jax.Array:
            values, is_finite = finish(outputs, nearest, **(steps if physical else {}))
            if not is_finite:
                raise Diverged(
                    f"The model's output for {region.source} is not finite. Train it again with a lower learning rate."
                )
            return values

        program, static = _program_of(self.sampler), transforms.forward(transforms.static, domain.static)
        try:
            yield from program.blocks(self.weights, cases(), static, members, finished, on_device, domain.cells)
        except FlaxError as error:
            raise InputError(
                f"The model's weights do not fit its network ({error}). Copy it again, or undo any change to its code."
            ) from error

    def frame(self, region: Region, domain: Domain, members: int, seed: int, in_units: str = "") -> output.Frame:
        """Returns all of a forecast except its values. Those are in the model's own units, or else `in_units`."""
        target = self.schema.target
        period = region.files[0].timing.known_hours if target.period_hours is None else target.period_hours
        target = dataclasses.replace(target, units=in_units or target.units, period_hours=period)
        attributes = {
            "source": f"{self.family.name} model {self.fingerprint}",
            "seed": int(seed),
            "model_description": self.history["description"],
            "sampler": self.sampling and " ".join(f"{name}={value}" for name, value in vars(self.sampling).items()),
            "input_adjustment": self.adjust and f"{self.adjust}, {self.adjustments[self.adjust].description}",
            "warning": self.history["synthetic"] * output.SYNTHETIC,
        }
        for split, spans in self.dates_seen(domain.grid).items():
            attributes[DATES_SEEN[split]] = ",".join(dict.fromkeys(map("/".join, spans)))
        attributes = {name: value for name, value in attributes.items() if value not in ("", None)}
        modelled, is_blank = domain.modelled, False
        if self.family.has_location_map(self.architecture):  # It has learnt nothing about the unobserved cells.
            modelled = modelled if domain.ever_observed is None or domain.ever_observed.all() else domain.ever_observed
            is_blank = modelled is not None and "unobserved-cells" not in self.allowed.names
        return output.Frame(timeline_of(region), members, domain.grid, modelled, is_blank, target, attributes)
