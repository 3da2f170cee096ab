"""`evaluate`: brings forecasts and observations from xarray or files to the same times and cells, and scores them."""

import dataclasses
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xarray as xr

from downscaling.cf.axes import member_names
from downscaling.cf.declaration import FIELDS, Declaration, declare
from downscaling.cf.opening import open_dataset, require_declared_gaps
from downscaling.cf.periods import same_period
from downscaling.cf.times import HOUR, to_seconds
from downscaling.cf.units import implied_period, rain_kind
from downscaling.config import as_text
from downscaling.data.paired import Data, Paired, as_paired, as_sources
from downscaling.data.region import Region, join, open_regions
from downscaling.data.schema import DATES_SEEN, FINE, TARGET
from downscaling.data.splits import recorded_dates, within
from downscaling.errors import InputError, in_python_terms
from downscaling.evaluation.results import Evaluation, Task, run_tasks
from downscaling.evaluation.scoring import Forecast, plan_scoring
from downscaling.forecasting import output
from downscaling.forecasting.model import Model
from downscaling.runtime.files import safe_name
from downscaling.runtime.progress import log
from downscaling.settings import BASELINES, RESERVED_NAMES, EvaluateSettings, build, comma_separated

type Given = xr.Dataset | xr.DataArray | str | os.PathLike[str]


def evaluate(
    forecasts: Mapping[str, Given | Model],
    observations: Data | xr.DataArray,
    *,
    training: Data | None = None,
    baselines: str | Iterable[str] = BASELINES,
    own_baselines: Mapping[str, Given] | None = None,
    split: Literal["test", "validation"] = "test",
    thresholds: Iterable[float] = (),
    variogram_block: int = 1,
    **declared: Any,
) -> Evaluation:
    """Scores forecasts of one region against observations, on the same times and cells and with equally many members.

    Dates that one of our models has seen in training or validation are left out for all the forecasts.

    Args:
        forecasts: By name, each forecast on the observations' grid, with any members along `member`: a Dataset, a
            DataArray, a path or a Zarr URL. A `Model` may stand for its forecast, which is then drawn from the
            observations' predictors with the members and seed of its config, and the report shows its training too.
        observations: The observed rain, or a paired dataset that holds it, or their paths.
        training: A paired dataset to fit the baselines on, usually the one that was given to `train`. They are fitted
            on the models' training dates, or, if those are not known, on all its times that are not scored.
        baselines: The names of the baselines to fit on `training`.
        own_baselines: By name, further forecasts that count as baselines, which the models are judged against.
        split: With "validation", only the models' validation dates are scored. Use those to tune a model.
        thresholds: Depths in mm for the figures of reliability and skill. By default, some that suit the period.
        variogram_block: The variogram score is of means over square blocks with this many cells on a side.
        **declared: `variable`, `product`, `period_hours` and `units` say what the observations are, as they do for
            `open_rainfall`.
    """
    with in_python_terms("evaluate"), tempfile.TemporaryDirectory() as scratch:
        others = dict(own_baselines or {})
        _require_names(forecasts, others, split)
        if unknown := [name for name in declared if name not in FIELDS]:
            raise TypeError(f"There is no keyword argument {unknown[0]!r}. See help(downscaling.evaluate).")
        if training is None and baselines is not BASELINES and as_text(baselines):
            raise InputError("The baselines need data to be fitted on. Give a paired dataset as training=.")
        values = {"baselines": as_text(baselines) or "zeros", "thresholds": [*map(float, thresholds)]}
        settings = build(EvaluateSettings, values | {"variogram_block": variogram_block}, "evaluate.")
        paired = None if training is None or not as_text(baselines) else _open_region(training, "the training data")
        observed = _open_region(observations, "the observations", declare(**declared), like=paired)
        models = {name: model for name, model in forecasts.items() if isinstance(model, Model)}
        arrays = {
            name: _open_forecast(_drawn(given, observed, split) if isinstance(given, Model) else given, name, observed)
            for name, given in {**forecasts, **others}.items()
        }
        region, notes = _times_to_score(observed, arrays, split)
        sizes = {name: size for name, file in arrays.items() if (size := file.dataset.sizes["member"]) > 1}
        if (members := min(sizes.values(), default=20)) < max(sizes.values(), default=0):
            _note(
                notes, f"All ensembles are cut to {members} members, the size of {min(sizes, key=sizes.__getitem__)}."
            )
        fitted, inputs = _baseline_data(paired, region, arrays, settings) if paired else (None, region)
        predictors = {
            name: unit for name, unit in inputs.predictor_units.items() if paired and name in paired.predictor_units
        }
        scoring = plan_scoring(region, fitted, predictors, members, settings, list(arrays))
        streams = {
            name: _checked(name, _as_forecast(file, region, members), region, notes) for name, file in arrays.items()
        }
        scoring = dataclasses.replace(
            scoring, inputs=inputs, own_baselines={name: streams.pop(name) for name in others}
        )
        attributes = {name: file.dataset.attrs for name, file in arrays.items() if name not in models}
        notes += [
            f"{n} is {found['model_description']}." for n, found in attributes.items() if "model_description" in found
        ]
        warnings = [
            f"{n}: {output.SYNTHETIC}" for n, found in attributes.items() if found.get("warning") == output.SYNTHETIC
        ]
        with run_tasks(
            [Task(scoring, streams, climate=(region, [], ""))], Path(scratch), models, notes, warnings
        ) as result:
            return result  # type: ignore[return-value]


def _require_names(forecasts: Any, own_baselines: Mapping[str, Any], split: str) -> None:
    if isinstance(forecasts, xr.Dataset) or not isinstance(forecasts, Mapping) or not forecasts:
        raise InputError('Give the forecasts by name, as in evaluate({"mine": forecast}, observations).')
    for name in (names := [*forecasts, *own_baselines]):
        if name != safe_name(str(name)) or name in RESERVED_NAMES or names.count(name) > 1:
            raise InputError(
                f"The name {name!r} is taken or not allowed. Give each forecast a name of its own, in letters, digits, "
                f"- and _, that is none of: observed, {', '.join(BASELINES)}."
            )
    if split not in ("test", "validation"):
        raise InputError(f'split is {split!r}. Give "test" or "validation".')


def _as_dataset(given: xr.Dataset | xr.DataArray, variable: str = "") -> xr.Dataset:
    """Returns a Dataset in which a lone field is called `precipitation`, and whose grid has coordinates."""
    dataset = given.to_dataset(name=variable or TARGET) if isinstance(given, xr.DataArray) else given
    fields = [name for name, field in dataset.items() if field.ndim > 2]
    dataset = dataset.rename({fields[0]: TARGET}) if len(fields) == 1 and not variable else dataset
    bare = [dim for dim in FINE if dim in dataset.dims and not any(dim in c.dims for c in dataset.coords.values())]
    return dataset.assign_coords({dim: np.arange(dataset.sizes[dim]) for dim in bare if len(fields) == 1})


def _open_region(
    data: Data | xr.DataArray, what: str, declared: Declaration = Declaration(), like: Region | None = None
) -> Region:
    """Opens observed rain on one grid, which must be that of `like`."""
    if isinstance(data, xr.Dataset | xr.DataArray):
        data = _as_dataset(data, declared.variable)
    region, *others = open_regions(as_sources(data), declared=declared)
    if others:
        raise InputError(
            f"{what.capitalize()} must be on one grid, but {others[0].source} is on another. Take one at a time."
        )
    for file in region.files:
        if "member" in file.dataset.dims:
            raise InputError(f"{what.capitalize()} must have no dimension 'member'. Give the forecasts first.")
        file.require_target()
    name = like.name if like and region.name == "region" else region.name
    return dataclasses.replace(region, name=name, files=tuple(_aligned(f, like) if like else f for f in region.files))


def _aligned(file: Paired, like: Region) -> Paired:
    """Checks that a file has the cells and the accumulation period of `like`, and gives it the same directions."""
    periods = implied_period(file.units_of(TARGET), file.period_hours), like.target.implied_period
    if not same_period(*periods):
        raise InputError(
            f"The rain of {file.source} is over {periods[0]:g} hours, and that of {like.source} over {periods[1]:g}. "
            "Sum or average one to the period of the other."
        )
    if (is_same := file.grid.has_fine_cells_of(like.grid)) is False:
        raise InputError(
            f"{file.source} ({file.grid.describe()}) is not on the grid of {like.source} ({like.grid.describe()}). "
            "Bring it there with downscaling.regrid, or select the same cells in both."
        )
    if is_same:
        return file
    log.warning("Warning: %s and %s share no coordinates, so cells are paired by position.", file.source, like.source)
    return dataclasses.replace(file, grid=dataclasses.replace(file.grid, reversed_dims=like.grid.reversed_dims))


def _drawn(model: Model, observed: Region, split: str) -> xr.Dataset:
    """Returns the model's forecast for the times of the split that the observations have."""
    if not observed.predictor_units:
        raise InputError("A Model needs its predictors. Give the whole paired dataset as the observations.")
    seen = model.dates_seen(observed.grid)
    is_seen = within(observed.stamps, seen["any" if split == "test" else split])
    if not len(times := observed[~is_seen if split == "test" else is_seen]):
        raise InputError(f"{observed.source} has no {split} times for {model}. Give observations of other dates.")
    request = times, model.check_like_training(times), model.history["members"], model.history["seed"]
    return output.to_dataset(model.frame(*request, observed.target.units), model.blocks(*request))


def _open_forecast(given: Given, name: str, observed: Region) -> Paired:
    """Returns a forecast as a dataset whose target has the dimension `member`."""
    if not isinstance(given, xr.Dataset | xr.DataArray):
        source, *others = as_sources(given)
        if others:
            raise InputError(f"The forecast {name!r} has several files. Open them with xr.open_mfdataset.")
        given = source if isinstance(source, xr.Dataset) else open_dataset(source)
    if TARGET not in (dataset := _as_dataset(given)):
        raise InputError(
            f"The forecast {name!r} has the variables {list(dataset)}. Give only the one with its members."
        )
    dims = [dim for dim in member_names(dataset[TARGET]) if dim in dataset[TARGET].dims and dim != "input_member"]
    dataset = dataset.drop_vars(dims, errors="ignore").rename_dims(
        {dim: "member" for dim in dims[:1] if dim != "member"}
    )
    recorded = {key: value for key, value in dataset[TARGET].attrs.items() if key in DATES_SEEN.values()}
    file = as_paired(dataset.assign_attrs(recorded), f"the forecast {name!r}")
    if dataset.attrs.get("format_version") == 1:
        log.warning("Warning: %s does not record the dates that its model has seen. Draw it again.", file.source)
    if TARGET not in file.dataset or set(file.dataset[TARGET].dims) - {"member", *file.cases} != {"time", *FINE}:
        raise InputError(f"{file.source} has the dimensions {dataset[TARGET].dims}. Give (time, member, y, x).")
    if len(set(file.stamps)) < len(file.stamps):
        raise InputError(f"{file.source} has several forecasts for one valid time. Select one lead or start of it.")
    if rain_kind(file.units_of(TARGET)) == "depth" and file.timing.doubt:
        raise InputError(f"{file.source} is a depth with no accumulation period. Set its attribute period_hours.")
    if "member" not in file.dataset.dims:
        file = dataclasses.replace(file, dataset=file.dataset.assign_coords(member=[0]))
    return _aligned(file, observed)


def _times_to_score(observed: Region, forecasts: Mapping[str, Paired], split: str) -> tuple[Region, list[str]]:
    """Returns the observed times of the split that all the forecasts have, with their cases, and any notes on them."""
    first = next(iter(forecasts.values()))
    if first.cases and not observed.files[0].cases:  # Each lead or input member meets the same observation.
        with_cases = (dataclasses.replace(f, dataset=f.dataset.assign_coords(first.cases)) for f in observed.files)
        observed = join(observed.name, list(with_cases))
    if split == "validation" and not any(DATES_SEEN[split] in f.dataset.attrs for f in forecasts.values()):
        raise InputError(
            'No forecast records validation dates on this grid. Select the dates yourself, with split="test".'
        )
    notes: list[str] = []
    coverage = [np.isin(observed.ends, file.ends) for file in forecasts.values()]
    is_kept = np.any(coverage, axis=0)
    for (name, file), has in zip(forecasts.items(), coverage, strict=True):
        _require_comparable(file, observed)
        _require_same_step(join(name, [file]), observed)
        if not (is_kept & has).any():
            raise InputError(
                f"{file.source} ({min(file.ends)} to {max(file.ends)}) has no time in common with the observations "
                f"({observed.ends[0]} to {observed.ends[-1]}), or with the other forecasts. Check their "
                "dates, and give the models the same test split."
            )
        if count := np.sum(is_kept & ~has):
            _note(notes, f"{count} of the {is_kept.sum()} times are left out, because {name} lacks them.")
        is_restricted = split == "validation" and DATES_SEEN[split] in file.dataset.attrs
        is_seen = within(
            file.stamps, recorded_dates(file.dataset.attrs, split if is_restricted else "any", file.source)
        )
        is_wanted = is_seen if is_restricted else ~is_seen
        has_wanted = np.isin(observed.ends, file.ends[is_wanted])
        if count := np.sum(is_kept & has & ~has_wanted):
            cause = f"{name} has seen them" if not is_restricted else f"{name} was not validated on them"
            _note(notes, f"{count} of the {np.sum(is_kept & has)} times are left out, because {cause}.")
        is_kept &= has_wanted
    if not is_kept.any():
        remedy = 'Forecast other dates, or score the validation dates with split="validation".'
        raise InputError(
            " ".join(
                ["Nothing is left to score.", *notes, remedy if split == "test" else "Forecast the validation dates."]
            )
        )
    return observed[is_kept], notes


def _require_comparable(file: Paired, observed: Region) -> None:
    if (file.cases or observed.files[0].cases) and file.case_labels != observed.case_labels:
        raise InputError(f"{file.source} has other leads or input members than the rest. Select the same ones in all.")
    for one, other in ((a, b) for known in observed.files for a, b in ((file, known), (known, file))):
        if one.timing.calendar != other.timing.calendar:
            raise InputError(f"{one.source} and {other.source} have different calendars. Convert one of them.")
        if other.timing.bound(-1) is None and (one.ends != one.stamps).any():
            raise InputError(
                f"The times of {one.source} are not the ends of its periods, and {other.source} has no time bounds to "
                "say what its own are. Give it time bounds too, or stamp both at the ends of their periods."
            )


def _require_same_step(forecast: Region, observed: Region) -> None:
    """Raises `InputError` if one of the two may have been resampled to a longer period."""
    for one, other in (forecast, observed), (observed, forecast):
        steps, finest = _steps(one), _steps(other).min(initial=np.inf)
        is_regular = len(steps) > 0 and steps.max() < 1.2 * steps.min()  # Months differ a little in length.
        # Resampling drops the time bounds, but keeps attributes that state the old period.
        if is_regular and steps.min() > finest and one.files[0].timing.bound(-1) is None:
            raise InputError(
                f"The times of {one.source} are {steps.min():g} hours apart with no time bounds, and those of "
                f"{other.source} {finest:g}, so their periods may differ. Sum or average both to one period. If they "
                "have the same period already, select the same times in both."
            )


def _steps(times: Region) -> np.ndarray:
    """Returns the hours from each time to the next."""
    return np.diff(np.unique(to_seconds(times.times()).values)) / HOUR


def _note(notes: list[str], text: str) -> None:
    """Tells the user now, and in the report, how the comparison differs from what they gave."""
    notes.append(text)
    log.warning("%s", text)


def _checked(name: str, forecast: Forecast, region: Region, notes: list[str]) -> Forecast:
    """Reads a forecast, and notes any negative rain and any gaps in cells that are observed."""
    observed = lost = negative = 0
    for members, obs in zip(forecast.ensembles(region, None), region.observations(), strict=True):
        lowest = members.min(axis=0)[~np.isnan(obs)]
        observed, lost, negative = observed + lowest.size, lost + np.isnan(lowest).sum(), negative + (lowest < 0).sum()
    if lost == observed > 0:
        raise InputError(f"The forecast {name!r} has a gap in every observed cell. Drop any member that is all NaN.")
    if lost:
        _note(notes, f"{lost:,} of the {observed:,} observed values are left out, because {name} has gaps there.")
    if negative:
        _note(notes, f"{name} has negative rain at {negative:,} of the {observed:,} values. It is scored as it is.")
    return forecast if lost else forecast._replace(blank=False)


def _baseline_data(
    paired: Region, region: Region, forecasts: Mapping[str, Paired], settings: EvaluateSettings
) -> tuple[Region, Region]:
    """Returns the times to fit the baselines on, and the scored times with the predictors that they need."""
    is_free = ~np.isin(paired.ends, region.ends)
    dates = [span for f in forecasts.values() for span in recorded_dates(f.dataset.attrs, "train", f.source)]
    is_trained_on = is_free & within(paired.stamps, dates)
    if not len(fitted := paired[is_trained_on if is_trained_on.any() else is_free]):
        raise InputError(
            f"All the times of {paired.source} are scored, so none is left to fit the baselines on. "
            "Forecast only the test dates."
        )
    inputs = region if region.predictor_units else paired[~is_free]
    if inputs.grid.factor == paired.grid.factor and (len(inputs), inputs.case_labels) == (
        len(region),
        region.case_labels,
    ):
        return fitted, inputs
    if set(comma_separated(settings.baselines)) - {"zeros", "climatology"}:
        raise InputError(
            "Most baselines need the predictors of the scored times. Give a paired dataset as the observations, or "
            'keep to baselines=["zeros", "climatology"].'
        )
    return fitted, region


def _as_forecast(file: Paired, region: Region, size: int) -> Forecast:
    is_alike = file.units_of(TARGET) == region.target.units
    scale, rows = 1 if is_alike else file.rain_scale / region.target.scale, {end: n for n, end in enumerate(file.ends)}
    file = dataclasses.replace(file, dataset=file.dataset.isel(member=slice(size)))

    def ensembles(times: Region, members: int | None) -> Iterator[np.ndarray]:
        for chunk in times.chunks(file.dataset.sizes["member"] * len(file.case_labels)):
            wanted = np.array([rows[end] for end in chunk.ends])
            values = file.read_raw(TARGET, ("time", *file.cases, "member", *FINE), wanted)
            require_declared_gaps(values, file.source)
            yield from values.reshape(-1, *values.shape[-3:])[:, :members] * np.float32(scale)

    return Forecast(ensembles, uuid.uuid4().hex, blank=None)
