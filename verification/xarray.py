"""The scores for `xarray.DataArray`s: dimensions are matched by name, and coordinates and units must agree.

Each function takes the options of the function of the same name in `verification`, and these:

- `member_dim`, if it is none of `MEMBER_DIMS`;
- `grid_dims`, the (row, column) dimensions for a spatial score, if they are none of `GRID_DIMS`;
- `keep`, the dimensions that a pooled score should not pool: `keep="time"` gives a series.

The arrays are loaded whole. For more than fits in memory, add up a score's `tally` date by date.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr

import verification
from verification.calls import MEMBER_DIMS, as_array, require_weights

LEAD_NAMES = ("step", "lead", "lead_time", "leadtime", "forecast_period", "prediction_timedelta")
GRID_DIMS = (
    ("y", "x"),
    ("lat", "lon"),
    ("latitude", "longitude"),
    ("rlat", "rlon"),
    ("grid_latitude", "grid_longitude"),
    ("projection_y_coordinate", "projection_x_coordinate"),
)
_LONGITUDES = ("lon", "longitude", "rlon", "grid_longitude", "grid_north_pole_longitude")
# These say how a field was made, not what it shows, so a forecast and its observations may differ in them.
_PROVENANCE = {*MEMBER_DIMS, *LEAD_NAMES, "forecast_reference_time", "expver"}


def align(ensemble: xr.DataArray, other: xr.DataArray, name: str = "obs") -> xr.DataArray:
    """Returns `other` with its labels in the ensemble's order. Raises `ValueError` rather than drop or add a label."""
    if any(ensemble.sizes.get(dim) != size for dim, size in other.sizes.items()):
        raise ValueError(
            f"Expected {name} on the ensemble's dimensions, {dict(ensemble.sizes)}: got {dict(other.sizes)}. "
            "Rename them, and select the same labels in both."
        )
    _require_same_projection(ensemble, other, name)
    shared = [
        label
        for label, values in ensemble.coords.items()
        if label in other.coords and (label in other.dims or label not in _PROVENANCE) and not _is_projection(values)
    ]
    for dim in other.dims:
        keys = [dim] if dim in shared else [key for key in shared if ensemble[key].dims == other[key].dims == (dim,)]
        if not all(_agree(key, ensemble[key], other[key]) for key in keys):
            wanted, found = (np.lexsort([_rank(key, array[key].values) for key in keys]) for array in (ensemble, other))
            other = other.isel({dim: found[np.argsort(wanted)]})
    for label in shared:
        if not _agree(label, ensemble[label], other[label]):
            raise ValueError(
                f"The ensemble and {name} have different {label!r} coordinates, from {ensemble[label].values.flat[0]} "
                f"and from {other[label].values.flat[0]}. Select the same labels in both, regrid one, or drop that "
                "coordinate if it does not matter."
            )
    return other


def find_member_dim(ensemble: xr.DataArray, member_dim: Hashable | None = None) -> Hashable:
    """Returns `member_dim`, or else the one dimension that is in `MEMBER_DIMS`. Raises `ValueError` if it is absent."""
    found = [dim for dim in ensemble.dims if dim in (MEMBER_DIMS if member_dim is None else [member_dim])]
    if len(found) != 1:
        raise ValueError(f"Expected one member dimension among {ensemble.dims}. Name it with member_dim.")
    return found[0]


def find_grid_dims(field: xr.DataArray, grid_dims: Sequence[Hashable] | None = None) -> tuple[Hashable, ...]:
    """Returns `grid_dims`, or else the first pair in `GRID_DIMS` that the field has. Raises `ValueError` if absent."""
    for pair in GRID_DIMS if grid_dims is None else [grid_dims]:
        if len(set(pair) & set(field.dims)) == len(pair) == 2:
            return tuple(pair)
    raise ValueError(f"Expected the two dimensions of a grid among {field.dims}. Name them with grid_dims.")


@dataclasses.dataclass(eq=False)
class _Named:
    """A score of `verification`, for labelled arrays."""

    score: Any
    pointwise: bool = False
    spatial: bool = False
    has_members: bool = True
    by_field: bool = False  # Whether the result keeps all dimensions except the grid's, even without `keep`.
    result_dims: tuple[str, ...] = ()  # The names of the axes that the score adds.

    def __post_init__(self) -> None:
        self.__doc__ = f"Scores labelled arrays: see `verification.xarray`.\n\n{self.score.__doc__}"

    def __call__(self, ensemble: xr.DataArray, obs: xr.DataArray | None = None, **options: Any) -> Any:
        result, kept = self._apply(self.score, ensemble, obs, **options)

        def labelled(values: jax.Array, name: str) -> xr.DataArray:
            dims = (*kept.dims, *self.result_dims)[: values.ndim]
            return xr.DataArray(np.array(values), kept.coords, dims, name)

        parts = result._asdict() if hasattr(result, "_asdict") else result
        if isinstance(parts, dict):
            return xr.Dataset({name: labelled(values, name) for name, values in parts.items()})
        named = labelled(result, self.score.__name__)
        if "level" in self.result_dims:
            named = named.assign_coords(level=list(options.get("levels", verification.CENTILES)))
        return named.transpose(*ensemble.dims, ..., missing_dims="ignore")

    def tally(self, ensemble: xr.DataArray, obs: xr.DataArray | None = None, **options: Any) -> verification.Tally:
        """Returns the `Tally` of a pooled score, with the dimensions of `keep` as leading axes."""
        return self._apply(self.score.tally, ensemble, obs, **options)[0]

    def _apply(
        self,
        score: Callable[..., Any],
        ensemble: xr.DataArray,
        obs: xr.DataArray | None,
        *,
        member_dim: Hashable | None = None,
        grid_dims: Sequence[Hashable] | None = None,
        keep: str | Sequence[Hashable] = (),
        weights: xr.DataArray | None = None,
        **options: Any,
    ) -> tuple[Any, xr.DataArray]:
        """Returns the score's result, and an array with the dimensions and coordinates that remain."""
        _require_labelled(options, ensemble, obs, weights)
        members = [find_member_dim(ensemble, member_dim)] if self.has_members else []
        points, keep = ensemble.isel(dict.fromkeys(members, 0), drop=True), [keep] if isinstance(keep, str) else keep
        grid = find_grid_dims(points, grid_dims) if self.spatial and options.get("spatial", True) else ()
        dims = _in_order(points, keep, grid)
        arrays = [ensemble.transpose(*keep, *members, *dims[len(keep) :])]
        arrays += [] if obs is None else [_as_observed(points, obs).transpose(*dims)]
        named = {} if weights is None else {"weights": _as_weights(points.transpose(*dims), weights, keep)}
        score = functools.partial(score, **options)
        for _ in keep:
            score = jax.vmap(score)
        result = jax.block_until_ready(score(*(as_array(array.values) for array in arrays), **named))
        left = dims if self.pointwise else dims[:-2] if self.by_field else keep
        return result, points.isel({dim: 0 for dim in dims if dim not in left}, drop=True).transpose(*left)


def _require_labelled(options: Mapping[str, Any], *arrays: Any) -> None:
    if not all(array is None or isinstance(array, xr.DataArray) for array in arrays):
        raise TypeError("Expected DataArrays. Select one variable of a Dataset; for arrays, use `verification`.")
    if by_position := options.keys() & {"axis", "over"}:
        raise TypeError(f"{by_position.pop()} is for plain arrays. Use member_dim and keep.")


def _in_order(points: xr.DataArray, keep: Sequence[Hashable], grid: Sequence[Hashable]) -> list[Hashable]:
    """Returns the dimensions in the order that a score needs: those of `keep` first, and the grid's last."""
    others = [dim for dim in points.dims if dim not in grid]
    if not set(keep) <= set(others):
        raise ValueError(f"Expected keep to be among {others}: got {list(keep)}.")
    return [*keep, *(dim for dim in others if dim not in keep), *grid]


def _as_weights(points: xr.DataArray, weights: xr.DataArray, keep: Sequence[Hashable]) -> Any:
    """Returns the weights with all the axes of `points`. The axes of `keep` get their full length, for `vmap`."""
    sizes = {dim: size if dim in keep else weights.sizes.get(dim, 1) for dim, size in points.sizes.items()}
    values = as_array(align(points, weights, "weights").variable.set_dims(sizes).values)
    require_weights(values)  # Under `vmap` the score cannot see them.
    return values


def _as_observed(points: xr.DataArray, obs: xr.DataArray) -> xr.DataArray:
    if missing := [dim for dim in points.dims if dim not in obs.dims]:
        raise ValueError(
            f"The ensemble has the dimensions {missing}, which obs lacks. Select one label of each, or, if the same "
            "observations hold for all, add them with obs.expand_dims."
        )
    units = [str(array.attrs.get("units", "")) for array in (points, obs)]
    if all(units) and not _same_units(*units):
        raise ValueError(f"The ensemble is in {units[0]!r} and obs in {units[1]!r}. Convert one of them.")
    return align(points, obs)


def _same_units(a: str, b: str) -> bool:
    import cf_units

    try:
        return a == b or cf_units.Unit(a) == cf_units.Unit(b)
    except ValueError:
        return False


def _is_projection(coordinate: xr.DataArray) -> bool:
    return "grid_mapping_name" in coordinate.attrs


def _require_same_projection(ensemble: xr.DataArray, other: xr.DataArray, name: str) -> None:
    """Raises `ValueError` if the CF grid mappings differ, since equal coordinates then mean different places."""
    ours, theirs = (
        {key: value for c in array.coords.values() if _is_projection(c) for key, value in c.attrs.items()}
        for array in (ensemble, other)
    )
    for key in sorted(ours.keys() & theirs.keys()):
        values = [xr.DataArray(np.ravel(attributes[key])) for attributes in (ours, theirs)]
        is_binding = key == "grid_mapping_name" or all(value.dtype.kind in "iuf" for value in values)
        if is_binding and (values[0].size != values[1].size or not _agree(key, *values)):
            raise ValueError(
                f"The ensemble and {name} have different projections: {key} is {ours[key]} and {theirs[key]}. "
                "Regrid one."
            )


def _rank(name: Hashable, labels: np.ndarray) -> np.ndarray:
    is_angle = name in _LONGITUDES and labels.dtype.kind in "iuf"
    return np.unique((labels + 1e-3) % 360 if is_angle else labels, return_inverse=True)[1]


def _agree(name: Hashable, a: xr.DataArray, b: xr.DataArray) -> bool:
    """Returns whether two coordinates agree. Numbers may differ by float32 rounding, and longitudes by 360 degrees."""
    first, second = (labels.variable.set_dims({**a.sizes, **b.sizes}).values for labels in (a, b))
    kinds = {first.dtype.kind, second.dtype.kind}
    if not kinds <= set("iuf") or ("f" not in kinds and name not in _LONGITUDES):
        try:
            return np.array_equal(first, second)
        except TypeError:  # The dates have different calendars.
            return False
    if (np.isnan(first) != np.isnan(second)).any():
        return False
    difference = first.astype(float) - second
    if name in _LONGITUDES:
        return not (np.abs((difference + 180) % 360 - 180) > 1e-4).any()
    return not (np.abs(difference) > 5e-7 * np.fmax.reduce(np.abs(first), axis=None, initial=0)).any()


crps = _Named(verification.crps, pointwise=True)
almost_fair_crps = _Named(verification.almost_fair_crps, pointwise=True)
log_crps = _Named(verification.log_crps, pointwise=True)
threshold_weighted_crps = _Named(verification.threshold_weighted_crps, pointwise=True)
brier = _Named(verification.brier, pointwise=True)
variogram_map = _Named(verification.variogram_map, pointwise=True, spatial=True)

rmseem = _Named(verification.rmseem)
bias = _Named(verification.bias)
normalised_bias = _Named(verification.normalised_bias)
spread = _Named(verification.spread)
spread_skill_ratio = _Named(verification.spread_skill_ratio)
energy_score = _Named(verification.energy_score)
rank_histogram = _Named(verification.rank_histogram, result_dims=("rank",))
reliability = _Named(verification.reliability, result_dims=("bin",))
roc = _Named(verification.roc, result_dims=("point",))
precision_recall = _Named(verification.precision_recall, result_dims=("point",))

pooled_crps = _Named(verification.pooled_crps, spatial=True, by_field=True, result_dims=("window_y", "window_x"))
variogram_score = _Named(verification.variogram_score, spatial=True)
ralsd = _Named(verification.ralsd, spatial=True)
ensemble_fss = _Named(verification.ensemble_fss, spatial=True)
scorecard = _Named(verification.scorecard, spatial=True, result_dims=("rank",))

fss = _Named(verification.fss, spatial=True, has_members=False)
rapsd = _Named(verification.rapsd, spatial=True, has_members=False, by_field=True, result_dims=("wavenumber",))
mean = _Named(verification.mean, has_members=False)
wet_day_frequency = _Named(verification.wet_day_frequency, has_members=False)
quantiles = _Named(verification.quantiles, has_members=False, result_dims=("level",))
rounded_quantiles = _Named(verification.rounded_quantiles, has_members=False, result_dims=("level",))
