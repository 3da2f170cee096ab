"""Sorts paired datasets into regions, and joins those of each in time."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from downscaling.cf.declaration import Declaration
from downscaling.cf.periods import same_period
from downscaling.cf.units import RAIN_UNITS
from downscaling.data.form import TARGET
from downscaling.data.paired import Paired, open_paired
from downscaling.data.region import Region
from downscaling.data.tidying import HAD_TIMES
from downscaling.errors import InputError
from downscaling.files import safe_name


def join(name: str, files: Sequence[Paired], *, by_start: bool = False) -> Region:
    """Returns the files of one grid as a region. They may come in any order, and their times may too, and may overlap.

    With `by_start`, forecasts from different starts are all kept, so that a valid time may come several times.
    """
    files = _without_changing_fields(files)
    for file in files[1:]:
        _check_joinable(files[0], file, by_start)
    stamps = np.concatenate([file.stamps for file in files])
    places = np.array([(number, row) for number, file in enumerate(files) for row in range(len(file.stamps))])
    region = Region(name, tuple(files), stamps, places)
    leads = region.leads if by_start else np.zeros(len(region))
    order = np.lexsort([-leads, stamps])
    region, leads = region[order], leads[order]
    is_repeat = np.append(False, (region.stamps[1:] == region.stamps[:-1]) & (leads[1:] == leads[:-1]))
    for earlier, later in zip(region[np.roll(is_repeat, -1)].chunks(), region[is_repeat].chunks(), strict=True):
        if by_start:
            _require_same_members(earlier, later)
        _require_same_values(earlier, later)
    return region[~is_repeat]


def open_regions(
    paths: Sequence[Path], factor: int | None = None, declared: Declaration = Declaration(), *, by_start: bool = False
) -> list[Region]:
    """One region for each grid among the files, named by the attribute `region` or else by its earliest file."""
    groups: list[list[Paired]] = []
    for file in (open_paired(path, factor, declared) for path in paths):
        if group := next((group for group in groups if same_place(group[0], file)), None):
            group.append(file)
        else:
            groups.append([file])
    regions: dict[str, Region] = {}
    for group in groups:
        group.sort(key=lambda file: min(file.stamps))
        label = str(group[0].dataset.attrs.get("region", Path(group[0].source).stem))
        name = safe_name(label)
        if name in regions:
            raise InputError(
                f"{regions[name].source} and {group[0].source} are on different grids, yet both are called {name!r}. "
                "Rename one, or give it another attribute 'region'."
            )
        regions[name] = join(name, group, by_start=by_start)
    return list(regions.values())


def same_place(a: Paired, b: Paired) -> bool:
    """Grids with no coordinates can still be told apart by their static fields."""
    matches = a.grid.matches(b.grid)
    return not _static_differences(a, b) if matches is None else matches


def _static_differences(a: Paired, b: Paired) -> list[str]:
    shared = ({name: units} for name, units in a.static.items() if name in b.static)
    is_same = functools.partial(np.allclose, rtol=1e-3, atol=1e-3, equal_nan=True)
    return [name for one in shared for name in one if not is_same(a.read_static(one), b.read_static(one))]


def _without_changing_fields(files: Sequence[Paired]) -> list[Paired]:
    """A field that seemed static in a short file is not, if the others have it otherwise."""
    doubtful = {name for file in files for name in file.static if file.dataset[name].encoding.get(HAD_TIMES)}
    changing = {name for name in doubtful if not all(name in file.static for file in files)}
    changing |= {name for file in files[1:] if doubtful for name in _static_differences(files[0], file)} & doubtful
    return [file.without(changing) if changing else file for file in files]


def _require_same_members(a: Region, b: Region) -> None:
    for pair in np.unique(np.c_[a.places[:, 0], b.places[:, 0]], axis=0):
        one, other = (a.files[number] for number in pair)
        if one.lone_member != other.lone_member and one.lone_member and other.lone_member:
            raise InputError(
                f"{one.source} and {other.source} hold the members {one.lone_member} and {other.lone_member} of the "
                "same times. Forecast them one at a time, or join them along a dimension 'input_member'."
            )


def _require_same_values(a: Region, b: Region) -> None:
    """At each time, to within what packing changes."""
    files = [a.files[number] for number in np.union1d(a.places[:, 0], b.places[:, 0])]
    shared = {name: unit for name, unit in files[0].predictors.items() if all(name in f.predictors for f in files)}
    for name in [TARGET] * all(file.has_target for file in files) + list(shared):
        one, other = (r.targets() if name == TARGET else r.predictors({name: shared[name]}) for r in (a, b))
        spread = np.ptp(one[~np.isnan(one)]) if np.isfinite(one).any() else 0
        step = max(file.packing_step(name, shared.get(name, RAIN_UNITS)) for file in files)
        is_same = np.isclose(one, other, 1e-4, 1e-3 * spread + step, equal_nan=True).reshape(len(a), -1).all(axis=1)
        if not is_same.all():
            sources = dict.fromkeys(r.files[r.places[is_same.argmin(), 0]].source for r in (a, b))
            raise InputError(
                f"The time {a.stamps[is_same.argmin()]} comes twice in {' and '.join(sources)}, with different values "
                f"of {name!r}. Keep one of the two; if these are different regions, give each its own lat and lon."
            )


def _check_joinable(first: Paired, other: Paired, by_start: bool) -> None:
    # Forecasts that keep a lead for each time need to agree only in their members.
    part = slice(int(by_start and first.timing.leads is not None and other.timing.leads is not None), None)
    labels = [[label[part] for label in file.case_labels] for file in (first, other)]
    agreements = {
        "calendars": first.timing.calendar == other.timing.calendar,
        "accumulation periods": same_period(first.period_hours, other.period_hours),
        "lead times or input members": labels[0] == labels[1]
        and not (first.has_target and other.has_target and first.runs != other.runs),
        f"static fields {(changed := _static_differences(first, other))}": not changed,
    }
    if differences := [what for what, agree in agreements.items() if not agree]:
        raise InputError(
            f"{first.source} and {other.source} are on one grid, but have different {' and '.join(differences)}, "
            "so they cannot be joined in time. Make them agree, or use one of them."
        )
