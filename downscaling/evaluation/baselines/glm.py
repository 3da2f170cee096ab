"""A Bernoulli-gamma model for each cell: logistic odds of rain, and a gamma amount with a log link.

Both are linear in the leading principal components of the weather, and in the cell's own interpolated coarse rain.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np
from scipy import special

from downscaling.data.grid import nearest_cells
from downscaling.errors import InputError
from downscaling.evaluation.baselines.observed import Patterns, has_coarse_rain, interpolated_in_turn, observed_in_turn

COMPONENTS = 20
MOST_DEVIATIONS = 5  # Components are clipped at this many standard deviations, since the log link is exponential.
RIDGE = 15.0
DRY = 0.01  # Less than this many mm is dry. The traces of rain in model output would distort the gamma's shape.
MOST_CELLS, MOST_VALUES = 2**14, 5 * 10**7  # The fit takes at most this many cells, and this many values in all.
BLOCK_VALUES = 2**19
MOST_STEPS = 30


@dataclasses.dataclass(frozen=True)
class Glm:
    projection: np.ndarray  # [value of a pattern, component]
    odds: np.ndarray  # [fitted cell, coefficient], for the intercept, each component and the local rain
    amounts: np.ndarray
    dispersion: np.ndarray  # [fitted cell]
    fitted_cell: np.ndarray  # The index of the coefficients that each cell takes, [H, W].
    hours: float  # Amounts are depths in mm over this accumulation period.
    highest: float  # The highest amount in training, which bounds the mean.

    def distribution(self, pattern: np.ndarray, interpolated: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """Returns the probability of rain, its mean in mm/h when it falls, and its gamma shape, each `[H, W]`."""
        components = np.clip(pattern @ self.projection, -MOST_DEVIATIONS, MOST_DEVIATIONS)
        shared, cells = np.append(np.float32(1), components), self.fitted_cell
        local = 0 if interpolated is None else np.log1p(interpolated * self.hours)
        odds, amount = ((b[:, :-1] @ shared)[cells] + b[cells, -1] * local for b in (self.odds, self.amounts))
        mean = np.exp(np.minimum(amount, math.log(self.highest))) / self.hours
        return special.expit(odds), mean, 1 / self.dispersion[cells]

    def __call__(
        self, pattern: np.ndarray, interpolated: np.ndarray | None, members: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Returns `[M, H, W]`, in which every cell of every member is an independent draw."""
        chance, mean, shape = (field.ravel() for field in self.distribution(pattern, interpolated))
        ensemble, scale = np.zeros((members, chance.size), np.float32), mean / shape
        for member in ensemble:
            wet = np.flatnonzero(rng.random(chance.size, np.float32) < chance)
            member[wet] = rng.standard_gamma(shape[wet]) * scale[wet]
        return ensemble.reshape(members, *self.fitted_cell.shape)


def fit_glm(patterns: Patterns) -> Glm:
    """Fits the model. On a large grid it takes a regular subset of the cells, and of many times a random subset."""
    shape, hours = patterns.times.grid.shape, patterns.times.target.nominal_hours
    step = math.ceil(math.sqrt(math.prod(shape) / MOST_CELLS))
    is_fitted = np.zeros(shape, bool)
    is_fitted[::step, ::step] = True
    rows = np.sort(np.random.default_rng(0).permutation(len(patterns.times))[: MOST_VALUES // is_fitted.sum()])
    times, projection = patterns.times[rows], _principal_components(patterns.library[rows])
    shared = np.c_[np.ones(len(rows), np.float32), patterns.library[rows] @ projection]

    def depths(fields: Iterator[np.ndarray]) -> np.ndarray:
        lattice = (field[::step, ::step].ravel() * hours for field in fields)
        return np.fromiter(lattice, (np.float32, is_fitted.sum()), len(rows)).T

    rain = depths(observed_in_turn(times))
    local = depths(interpolated_in_turn(times)) if has_coarse_rain(times) else np.zeros_like(rain)
    if not len(cells := np.flatnonzero(~np.isnan(rain).all(axis=1))):
        raise InputError(f"Too few cells of {times.source} are observed for a GLM. Leave it out of evaluate.baselines.")
    is_fitted[is_fitted] = np.isin(np.arange(len(rain)), cells)
    blocks = np.array_split(cells, math.ceil(len(cells) / max(BLOCK_VALUES // len(rows), 1)))
    fits = [_fit_cells(shared, np.log1p(local[block]), rain[block]) for block in blocks]
    odds, amounts, dispersion = map(np.concatenate, zip(*fits, strict=True))
    fitted_cell = (np.cumsum(is_fitted).reshape(shape) - 1)[*nearest_cells(~is_fitted)]
    return Glm(projection, odds, amounts, dispersion, fitted_cell, hours, max(float(np.nanmax(rain)), DRY))


def _principal_components(library: np.ndarray) -> np.ndarray:
    """Returns the projection on the leading principal components, scaled to give each a variance of 1."""
    variances, axes = np.linalg.eigh((library.T @ library).astype(float) / len(library))
    leading = np.flatnonzero(variances > 1e-4)[-COMPONENTS:]
    return (axes[:, leading] / np.sqrt(variances[leading])).astype(np.float32)


def _fit_cells(shared: np.ndarray, local: np.ndarray, rain: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the odds, amounts and dispersion of `Glm`. `shared` is `[time, K]`, and the others `[cell, time]`."""
    is_observed, is_wet = ~np.isnan(rain), rain >= DRY
    amounts, wet_times = np.where(is_wet, rain, 0), is_wet.sum(axis=1)

    def bernoulli(linear: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chance = special.expit(linear) * is_observed
        return chance - is_wet, chance * (1 - chance)

    def gamma(linear: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ratio = amounts * np.exp(-linear.clip(-20, 20))
        return is_wet - ratio, ratio

    # Adding 0.5 keeps the constant forecast finite in a cell that is almost always dry.
    odds, _ = _newton(bernoulli, shared, local, special.logit((wet_times + 0.5) / (is_observed.sum(axis=1) + 1)))
    means, linear = _newton(gamma, shared, local, np.log((amounts.sum(axis=1) + 0.5) / (wet_times + 0.5)))
    pearson, freedom = np.sum(gamma(linear)[0] ** 2, axis=1), np.maximum(wet_times - means.shape[1], 0)
    return odds, means, np.clip((pearson + 1) / (freedom + 1), 0.01, 10).astype(np.float32)


def _newton(
    derivatives: Callable[[np.ndarray], tuple[np.ndarray, ...]],
    shared: np.ndarray,
    local: np.ndarray,
    intercepts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each cell's coefficients and linear predictor. A ridge penalty pulls them towards a constant forecast."""
    size = shared.shape[1]
    prior = np.pad(intercepts[:, None], [(0, 0), (0, size)]).astype(np.float32)
    products = (shared[:, :, None] * shared[:, None]).reshape(len(shared), -1)  # All Hessians become one product.
    coefficients, hessian = prior.copy(), np.empty((len(prior), size + 1, size + 1))

    def linear() -> np.ndarray:
        return coefficients[:, :-1] @ shared.T + coefficients[:, -1:] * local

    for _ in range(MOST_STEPS):
        slope, curvature = derivatives(linear())
        gradient = np.c_[slope @ shared, np.sum(slope * local, axis=1)] + RIDGE * (coefficients - prior)
        hessian[:, :-1, :-1] = (curvature @ products).reshape(-1, size, size)
        hessian[:, -1, :-1] = hessian[:, :-1, -1] = (curvature * local) @ shared
        hessian[:, -1, -1] = np.sum(curvature * local**2, axis=1)
        step = np.linalg.solve(hessian + RIDGE * np.eye(size + 1), gradient[..., None])[..., 0]
        lengths = np.linalg.norm(step, axis=1, keepdims=True)
        coefficients -= step / np.maximum(lengths, 1)  # Far from the optimum a full step overshoots.
        if lengths.max() < 0.01:
            break
    return coefficients, linear()
