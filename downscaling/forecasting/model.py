"""A trained model: all that turns physical inputs into members of rain."""

import dataclasses
import functools
import hashlib
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import xarray as xr
from flax.errors import FlaxError

from downscaling.cf import units
from downscaling.cf.declaration import Declaration, declare
from downscaling.cf.periods import same_period
from downscaling.data.paired import as_paired
from downscaling.data.region import Region, join
from downscaling.data.transforms import TrainingSummary, Transforms, fields_of
from downscaling.errors import Diverged, InputError
from downscaling.family import Family, Layout, Sampler
from downscaling.forecasting import domain, output
from downscaling.forecasting.adjustment import Adjustment
from downscaling.forecasting.calibration import Calibration, finish
from downscaling.forecasting.domain import Domain, find_domain
from downscaling.forecasting.members import Block, MemberProgram, case_key
from downscaling.forecasting.output import timeline_of
from downscaling.forecasting.products import Products
from downscaling.limits import LARGEST_SEED, MOST_MEMBERS
from downscaling.runtime import devices
from downscaling.runtime.resuming import fingerprint
from downscaling.settings import Allowed, ProductSettings, build

_program_of = functools.lru_cache(8)(MemberProgram)  # Models that differ only in weights or inputs compile once.


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    family: Family
    architecture: Any  # The family's `model` settings.
    precision: str  # The arithmetic that it was validated and calibrated in, and so computes in.
    factor: int
    transforms: Transforms
    rain_units: str
    period_hours: float | None
    sites: dict[str, Domain] = dataclasses.field(repr=False)  # The regions that it was trained on.
    weights: Any = dataclasses.field(repr=False)
    history: dict[str, Any]  # How it was trained, and on which dates.
    patch: tuple[int, int] = (0, 0)  # The shape of its training examples, in fine cells.
    sampling: Any = None  # The family's `sampler` settings, if it has any.
    calibration: Calibration | None = None
    adjustments: dict[str, Adjustment] = dataclasses.field(default_factory=dict, repr=False)  # Those stored,
    adjust: str = ""  # and the name of the one in use.
    summary: TrainingSummary | None = dataclasses.field(default=None, repr=False)  # Earlier models lack it.
    allowed: Allowed = Allowed()  # For the forecast in hand. It is not stored.

    def sample(
        self,
        inputs: xr.Dataset,
        members: int,
        seed: int = 0,
        *,
        adjust: str = "",
        allow: str | Iterable[str] = (),
        **declared: Any,
    ) -> xr.Dataset:
        """Returns an ensemble for each time of `inputs`, as `precipitation(time, member, y, x)`.

        Args:
            inputs: A paired dataset, which needs no target. On a training grid it needs no static fields either.
            members: How many to draw. Asking for more gives the same first ones.
            seed: With the valid time, lead, input member and its number, it settles each member.
            adjust: For a GCM's own fields, the name of the stored adjustment to the training climate.
            allow: What to accept though it is unlike training, such as "season". The error names it.
            declared: `variable`, `product`, `period_hours` and `units` say what the coarse rain is, as they do for
                `open_rainfall`.
        """
        frame, draw = self._begin(inputs, members, seed, adjust, allow, declare(**declared))
        remedy = "Take fewer times or members, or use `products` or the command, which hold none of them."
        devices.require_memory(4 * math.prod(frame.sizes.values()), "The forecast", remedy)
        return output.to_dataset(frame, draw())

    def products(
        self,
        inputs: xr.Dataset,
        members: int,
        seed: int = 0,
        *,
        thresholds: Iterable[float] = (),
        quantiles: Iterable[float] = ProductSettings.quantiles,
        adjust: str = "",
        allow: str | Iterable[str] = (),
        **declared: Any,
    ) -> xr.Dataset:
        """Returns the mean, quantiles, class counts and exceedance probabilities of what `sample` would give.

        Args:
            thresholds: In mm over the period. If there are none, some that suit it.
            quantiles: From 0 to 1. They are read off histograms, to about 2%.
        """
        levels = {"thresholds": [*map(float, thresholds)], "quantiles": [*map(float, quantiles)]}
        chosen = build(ProductSettings, levels, "products.")
        frame, draw = self._begin(inputs, members, seed, adjust, allow, declare(**declared))
        return Products(frame, chosen, self.transforms.rain).to_dataset(draw(on_device=True))

    def _begin(
        self,
        inputs: xr.Dataset,
        members: int,
        seed: int,
        adjust: str,
        allow: str | Iterable[str],
        declared: Declaration,
    ) -> tuple[output.Frame, functools.partial[Iterator[Block]]]:
        for name, value, low, high in ("members", members, 1, MOST_MEMBERS), ("seed", seed, 0, LARGEST_SEED):
            if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
                raise InputError(f"{name} is {value!r}. Give a whole number between {low} and {high:,}.")
        if not isinstance(inputs, xr.Dataset):
            raise InputError(f"inputs is a {type(inputs).__name__}. Give a Dataset, such as xr.open_dataset(path).")
        model = dataclasses.replace(self.adjusted(adjust) if adjust else self, allowed=Allowed.of(allow))
        vars(model)["checksum"] = self.checksum  # It has the same weights, which are slow to hash.
        region = join("inputs", [as_paired(inputs, "the input dataset", self.factor, declared)], by_start=True)
        site = model.check_new(region)
        request = region, site, members, seed
        return model.frame(*request, self.rain_units), functools.partial(model.blocks, *request)

    @property
    def implied_period(self) -> float | None:
        return units.implied_period(self.rain_units, self.period_hours)

    @property
    def layout(self) -> Layout:
        transforms, cells = self.transforms, sum(math.prod(site.grid.shape) for site in self.sites.values())
        moments = (transforms.root.mean, transforms.root.std) if transforms.root else ()
        return Layout(len(transforms.predictors), len(transforms.static), self.factor, self.patch, cells, *moments)

    @property
    def sampler(self) -> Sampler:
        return self.family.sampler(self.layout, self.precision, self.architecture, *filter(None, [self.sampling]))

    @functools.cached_property
    def checksum(self) -> str:
        """Of the weights."""
        return hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(self.weights))).hexdigest()

    @property
    def digest(self) -> str:
        """Tells this model's forecasts from any other's."""
        adjustment = self.adjust and self.adjustments[self.adjust].digest
        parts = self.checksum, self.transforms, self.precision, self.sampling, adjustment
        return fingerprint(*parts, *filter(None, [self.calibration, self.transforms.imported_parts]))

    def adjusted(self, name: str) -> "Model":
        """The same model, with the stored adjustment of that name applied to its inputs."""
        if name not in self.adjustments:
            raise InputError(
                f"The model has no adjustment {name!r}; it has {sorted(self.adjustments)}. Fit it with "
                "--mode=sample --adjust=NAME, in the work directory and on inputs that overlap the training period."
            )
        return dataclasses.replace(self, adjust=name)

    def site(self, region: Region) -> Domain:
        is_tied = self.family.has_location_map(self.architecture)
        return find_domain(region, self.sites, fields_of(self.transforms.static), is_tied)

    def check(self, region: Region) -> Domain:
        """Reads through all the inputs, and raises `InputError` unless they suit the model. Gives their site."""
        if not self.summary and units.counted_hours(self.rain_units) not in (None, 1):
            raise InputError(
                f"The model was trained by a release before 0.7.0, which misread the units {self.rain_units!r} of its "
                "target, so its rain would be far too heavy. Train it again."
            )
        site = self.site(region)
        if self.adjust:
            self.check_adjustment(region)
        self.check_fields(region, site.static)
        return site

    def check_adjustment(self, region: Region) -> None:
        adjustment = self.adjustments[self.adjust]
        if self.sites[adjustment.region].grid.matches(region.grid) is False:
            raise InputError(
                f"The adjustment {self.adjust!r} is for the grid of {adjustment.region}, and {region.source} is on "
                "another. Use one that was fitted on its own grid, or none."
            )
        adjustment.require_same_gcm(region, self.adjust)

    def check_new(self, region: Region) -> Domain:
        """Does the same for the inputs of a user's forecast, which must also be like those of training."""
        site, predictors = self.check(region), self.transforms.predictors
        domain.require_period(region, self.implied_period, self.rain_units, predictors)
        if trained := [known for known in self.sites.values() if known.grid.matches(region.grid)]:
            domain.require_static(region, site, trained, self.transforms.static, self.allowed)
        else:
            domain.require_cell_size(region, self.sites, self.allowed)
        if self.summary:
            domain.require_season(region, self.summary, self.allowed)
            gaps = domain.usual_gaps(site, self.sites)
            domain.require_values(region, predictors, self.summary, gaps, self.allowed)
        return site

    def check_fields(self, region: Region, static: np.ndarray) -> None:
        predictors = self.transforms.predictors
        for index, channel in enumerate(self.transforms.static):
            channel.check(static[..., index], region.source)
        period = self.implied_period
        for file in region.files:
            file.require(fields_of(predictors), {})
            if not same_period(file.period_hours, period):
                raise InputError(
                    f"The rain of {file.source} has a period of {file.period_hours:g} hours, but the model was trained "
                    f"on {period:g}. Give it inputs of that period, or train a model on this one."
                )
        for chunk in region.chunks():
            values = chunk.predictors(fields_of(predictors))
            if len(missing := np.argwhere(np.isnan(values).all(axis=(2, 3)))):
                time, _, index = missing[0].tolist()
                raise InputError(
                    f"{predictors[index].name!r} in {region.source} is missing everywhere at {chunk.stamps[time]}. "
                    "Fill it, or drop that time."
                )
            for index, channel in enumerate(predictors):
                channel.check(values[..., index], region.source)

    def blocks(
        self, region: Region, site: Domain, members: int, seed: int, *, as_rain: bool = True, on_device: bool = False
    ) -> Iterator[Block]:
        """Yields the members for inputs that have passed `check`.

        Args:
            as_rain: Whether they are calibrated and in mm/h, or else as the network gives them.
            on_device: Whether they stay on an accelerator, for further work there.
        """
        transforms, nearest = self.transforms, jax.device_put(site.nearest_modelled)
        steps: dict[str, Any] = {"calibration": self.calibration, "transform": transforms.target} if as_rain else {}

        def cases() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for chunk in region.chunks():
                values = chunk.predictors(fields_of(transforms.predictors))
                values = self.adjustments[self.adjust](values) if self.adjust else values
                times = transforms.forward(transforms.predictors, values)
                for stamp, labels, time in zip(chunk.stamps.tolist(), chunk.labels(), times, strict=True):
                    for label, predictors in zip(labels, time, strict=True):
                        yield predictors, case_key(int(seed), stamp, *label)

        def finished(outputs: jax.Array) -> jax.Array:
            values, is_finite = finish(outputs, nearest, **steps)
            if not is_finite:
                raise Diverged(
                    f"The model's output for {region.source} is not finite. Train it again, at a lower rate."
                )
            return values

        static = transforms.forward_static(site.static, site.cells)
        try:
            yield from _program_of(self.sampler).blocks(self.weights, cases(), static, members, finished, on_device)
        except FlaxError as error:
            raise InputError(f"The model's weights do not fit its architecture ({error}). Copy it again.") from error

    def frame(self, region: Region, site: Domain, members: int, seed: int, rain_units: str) -> output.Frame:
        """All of a forecast but its values."""
        period = region.first.timing.known_hours if self.period_hours is None else self.period_hours
        attributes = {"source": f"{self.family.name} model {self.digest}", "seed": int(seed)}
        if self.sampling:
            attributes["sampler"] = " ".join(f"{name}={value}" for name, value in vars(self.sampling).items())
        if self.adjust:
            attributes["input_adjustment"] = f"{self.adjust}, {self.adjustments[self.adjust].description}"
        if self.history["synthetic"]:
            attributes["warning"] = "The model was trained on synthetic weather."
        scale = 1 / units.rain_scale(rain_units, period)
        modelled, is_blank = site.modelled, False
        if self.family.has_location_map(self.architecture):  # It has learnt nothing about the other cells.
            modelled = modelled if site.ever_observed is None or site.ever_observed.all() else site.ever_observed
            is_blank = modelled is not None and "unobserved-cells" not in self.allowed.names
        return output.Frame(
            timeline_of(region), members, site.grid, modelled, is_blank, rain_units, scale, period, attributes
        )
