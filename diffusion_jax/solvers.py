"""The solvers that turn noise into samples. Each is one XLA loop, and keeps the examples of a batch independent."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from diffusion_jax import sde

LAST_TIME = 1e-3  # The paper's methods stop at this time.
LOWEST_LEVEL = 0.002  # The fast methods stop at this noise level.
ACTIVE_LEVELS = 20, 0.04  # Little changes outside these levels, which are in standard deviations of the data.
SIGNAL_TO_NOISE = 0.16  # This sets the step size of the corrector.
TOLERANCE = 1e-5  # The probability flow has this tolerance, both absolute and relative.

Arrays = Any  # This is a tuple of arrays.


class Problem(NamedTuple):
    """What a solver needs in order to sample the data y.

    Attributes:
        predict_noise: Returns z for `u = y + level z`, `[B, H, W]`, and for `level`, `[B]`.
        normal: Returns the standard normal draw with a given number, `[B, H, W]`.
        mean: The approximate mean of y.
        is_reliable_at_start: Whether the denoised field is reliable at the highest noise level.
        std: The approximate standard deviation of y.
    """

    predict_noise: Callable[[jax.Array, jax.Array], jax.Array]
    normal: Callable[[jax.Array | int], jax.Array]
    mean: float
    is_reliable_at_start: bool = True
    std: float = 0.5


def dpm_solver(problem: Problem, steps: int, *, stochastic: bool = False) -> jax.Array:
    """Samples at logarithmically spaced noise levels. The stochastic form renews part of the noise at each step."""
    return _multistep(problem, np.geomspace(sde.HIGHEST_LEVEL, LOWEST_LEVEL, steps), stochastic)


def short_dpm_solver(problem: Problem, steps: int) -> jax.Array:
    """Samples in few steps. The first finds this case's mean, and the others cover only the `ACTIVE_LEVELS`."""
    top, bottom = problem.std * np.array(ACTIVE_LEVELS)
    return _multistep(problem, np.append(sde.HIGHEST_LEVEL, np.geomspace(top, bottom, steps - 1)), stochastic=False)


def _multistep(problem: Problem, levels: np.ndarray, stochastic: bool) -> jax.Array:
    """Runs DPM-Solver++ 2M (Lu et al. 2022), which is of second order and calls the network once a step."""
    following = np.append(levels[1:], 0)  # The last step then gives the denoised field itself.
    kept, lengths = (following / levels) ** (2 if stochastic else 1), np.diff(np.log(levels))
    reaches = np.zeros(len(levels))  # Each is half of a step's length, relative to the step before.
    reaches[1:-1] = lengths[1:] / lengths[:-1] / 2

    def step(state: Arrays, inputs: Arrays) -> tuple[Arrays, None]:
        (noisy, previous), (number, level, keep, reach, fresh) = state, inputs
        denoised = noisy - level * problem.predict_noise(noisy, jnp.full(len(noisy), level))
        # The result depends on the start. Unless that is centred on this case's own mean, wet days get too dry.
        noisy += jnp.where((number == 0) & problem.is_reliable_at_start, denoised - problem.mean, 0)
        noisy = keep * noisy + (1 - keep) * (denoised + reach * (denoised - previous))
        return (noisy + fresh * problem.normal(1 + number) if stochastic else noisy, denoised), None

    start = problem.mean + sde.HIGHEST_LEVEL * problem.normal(0)
    schedule = jnp.arange(len(levels)), *jnp.array([levels, kept, reaches, following * np.sqrt(1 - kept)], start.dtype)
    return jax.lax.scan(step, (start, start), schedule)[0][0]


def euler_maruyama(problem: Problem, steps: int, *, corrects: bool = False) -> jax.Array:
    """Solves the reverse SDE to first order. If `corrects` is true, a Langevin step comes before each step."""

    def step(state: Arrays, inputs: Arrays) -> tuple[Arrays, None]:
        x, (number, time) = state[0], inputs
        if corrects:
            score, noise = _score(problem, x, time), problem.normal(2 + 2 * number)
            size = 2 * jnp.maximum(1 - sde.beta(time) / steps, 0) * (SIGNAL_TO_NOISE * _rms(noise) / _rms(score)) ** 2
            x += size * score + jnp.sqrt(2 * size) * noise
        mean = _reverse_drift(problem, x, time, 1 / steps)
        return (mean + jnp.sqrt(sde.g_squared(time) / steps) * problem.normal(1 + 2 * number), mean), None

    start = problem.normal(0)
    return jax.lax.scan(step, (start, start), (jnp.arange(steps), jnp.linspace(1, LAST_TIME, steps)))[0][1]


def probability_flow(problem: Problem, steps: int) -> jax.Array:
    """Solves the ODE that has the SDE's marginals by Dormand and Prince's RK45, and takes a last step with no noise.

    Each example has its own step size, of at least `1 / steps`.
    """

    def slope(x: jax.Array, time: jax.Array) -> jax.Array:  # This is the slope backwards in time.
        return (sde.beta(time) * x + sde.g_squared(time) * _score(problem, x, time)) / 2

    def step(state: Arrays) -> Arrays:
        x, first_slope, left, size = state
        size = jnp.minimum(jnp.maximum(size, 1 / steps), left)
        moved, last_slope, error = runge_kutta(slope, x, first_slope, LAST_TIME + left, size)
        excess = _rms(error / (TOLERANCE * (1 + jnp.maximum(jnp.abs(x), jnp.abs(moved)))))
        is_rejected = (excess > 1) & (size > 1 / steps)
        return (
            jnp.where(is_rejected, x, moved),
            jnp.where(is_rejected, first_slope, last_slope),
            jnp.where(is_rejected, left, left - size),
            size * jnp.clip(0.9 * excess**-0.2, 0.2, 10),
        )

    x = problem.normal(0)
    ones = jnp.ones((len(x), 1, 1), x.dtype)
    start = x, slope(x, ones), (1 - LAST_TIME) * ones, 0.01 * ones
    x = jax.lax.while_loop(lambda state: (state[2] > 0).any(), step, start)[0]
    return _reverse_drift(problem, x, LAST_TIME * ones, LAST_TIME)


def runge_kutta(
    slope: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, first: jax.Array, time: jax.Array, size: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Takes a fifth-order step back from `time`, given the `first` slope. Returns the new x, its slope and error."""
    from scipy.integrate import RK45  # JAX requires SciPy, but does not load it.

    weights = jnp.asarray(np.pad(np.vstack([np.pad(RK45.A, ((0, 0), (0, 1))), RK45.B]), ((0, 0), (0, 1))), x.dtype)
    shares = jnp.asarray(np.append(RK45.C, 1), x.dtype)

    def change(row: jax.Array, slopes: jax.Array) -> jax.Array:
        return size * jnp.tensordot(row, slopes, 1, precision="highest")

    def stage(number: int, slopes: jax.Array) -> jax.Array:
        return slopes.at[number].set(slope(x + change(weights[number], slopes), time - shares[number] * size))

    slopes = jax.lax.fori_loop(1, 7, stage, jnp.zeros((7, *x.shape), x.dtype).at[0].set(first))
    return x + change(weights[-1], slopes), slopes[-1], change(jnp.asarray(RK45.E, x.dtype), slopes)


METHODS: dict[str, Callable[[Problem, int], jax.Array]] = {
    "dpm_solver": dpm_solver,
    "short_dpm_solver": short_dpm_solver,
    "stochastic_dpm_solver": lambda problem, steps: dpm_solver(problem, steps, stochastic=True),
    "euler_maruyama": euler_maruyama,
    "predictor_corrector": lambda problem, steps: euler_maruyama(problem, steps, corrects=True),
    "probability_flow": probability_flow,
}


def _score(problem: Problem, x: jax.Array, time: jax.Array) -> jax.Array:
    """Returns the score function at `x`. `time` is a scalar, or `[B, 1, 1]`."""
    level = jnp.broadcast_to(sde.level_at(time).ravel(), len(x))
    return -problem.predict_noise(x / sde.alpha(time), level) / sde.sigma(time)


def _reverse_drift(problem: Problem, x: jax.Array, time: jax.Array, size: float) -> jax.Array:
    return x + size * (sde.beta(time) * x / 2 + sde.g_squared(time) * _score(problem, x, time))


def _rms(fields: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.mean(fields**2, axis=(1, 2), keepdims=True))
