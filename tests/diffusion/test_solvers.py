"""The noise process and the samplers, on mixtures of Gaussians, whose score is known exactly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from diffusion_jax import sde, solvers
from diffusion_jax.settings import USUAL_STEPS
from tests.helpers import normal

MEAN, STD = -0.5, 0.25
# Weights, means and standard deviations.
GAUSSIAN = [1.0], [MEAN], [STD]
RAIN = [0.45, 0.35, 0.17, 0.03], [-1, -0.8, -0.55, -0.2], [0.002, 0.08, 0.15, 0.25]  # Of the root; nearly half is dry.
HEAVY_TAILED = [0.9, 0.09, 0.01], [0.0, 0.0, 0.0], [0.1, 0.3, 0.9]  # Its kurtosis is 35.
POOL, STARTS = normal(2**20), np.random.default_rng(0).choice(2**20 - 10**5, 3 * 2048, replace=False)


def exact_noise(mixture, noisy, level):
    """Mode by mode, since XLA is slow to reduce along a short axis."""
    level = level[:, None, None]
    modes = [(weight, noisy - mean, std**2 + level**2) for weight, mean, std in zip(*mixture, strict=True)]
    logs = [np.log(weight) - (jnp.log(variance) + gap**2 / variance) / 2 for weight, gap, variance in modes]
    shares = [jnp.exp(log - functools.reduce(jnp.maximum, logs)) for log in logs]
    slopes = (share * gap / variance for share, (_, gap, variance) in zip(shares, modes, strict=True))
    return level * sum(slopes) / sum(shares)


def problem(mixture, draws):
    return solvers.Problem(functools.partial(exact_noise, mixture), draws, float(np.dot(*mixture[:2])))


def exact_quantile(mixture, level):
    weights, means, stds = map(np.array, mixture)
    return optimize.brentq(lambda y: weights @ stats.norm.cdf(y, means, stds) - level, -9, 9)


def random_draws(shape, seeds=(0,)):
    """Each is a stretch of one pool from a start of its own. Drawing anew would take most of the time."""

    def draw(number, seed):
        start = jnp.asarray(STARTS)[number + 2048 * seed]
        sign = 1 - 2 * (start % 2)  # Or the pool's own mean would add up over the steps.
        return sign * jax.lax.dynamic_slice(POOL, [start], [np.prod(shape)]).reshape(shape)

    return lambda number: jnp.stack([draw(number, seed) for seed in seeds])


def solve(method, mixture, shape):
    """At its usual steps, which are enough to repay optimising the program."""
    run = functools.partial(solvers.METHODS[method], problem(mixture, random_draws(shape)), USUAL_STEPS[method])
    return np.asarray(jax.jit(run, compiler_options={"xla_backend_optimization_level": 2})())


def exact_moments(method, steps):
    """On a Gaussian a method is linear, so its response to each draw alone gives its mean and spread with no noise."""
    with jax.enable_x64():
        impulses = problem(GAUSSIAN, lambda number: 1.0 * (jnp.arange(2 * steps + 2) == number + 1)[None, None])
        mean, *responses = np.asarray(solvers.METHODS[method](impulses, steps)).ravel()
    return mean, np.linalg.norm(responses - mean)


def test_the_schedule_has_the_published_values():
    times = jnp.array([0.001, 0.1, 0.5, 1])
    np.testing.assert_allclose(sde.alpha(times), [0.999945, 0.946722, 0.281183, 0.00657159], rtol=1e-5)
    np.testing.assert_allclose(sde.sigma(times), [1.09944e-4, 0.103718, 0.920936, 0.999957], rtol=1e-5)
    np.testing.assert_allclose(sde.g_squared(times), [2.63631e-5, 0.411058, 9.98718, 20], rtol=1e-5)
    assert sde.level_at(1.0) == pytest.approx(sde.HIGHEST_LEVEL, rel=1e-5)


@given(st.floats(1e-5, 1))
def test_the_schedule_solves_its_sde_and_can_be_inverted(time):
    assert sde.time_at(sde.level_at(time)) == pytest.approx(time, rel=1e-5)
    with jax.enable_x64():
        growth = jax.grad(lambda t: sde.sigma(t) ** 2)(time)
        assert float(growth) == pytest.approx(float(sde.g_squared(time) - sde.beta(time) * sde.sigma(time) ** 2))


@pytest.mark.parametrize("mixture", [RAIN, HEAVY_TAILED], ids=["rain", "heavy-tailed"])
@pytest.mark.parametrize("method", sorted(set(solvers.METHODS) - {"short_dpm_solver"}))
def test_each_method_gives_the_mean_spread_and_tails(method, mixture):
    weights, means, stds = map(np.array, mixture)
    mean = weights @ means
    std = np.sqrt(weights @ (stds**2 + means**2) - mean**2)
    draws = solve(method, mixture, (200, 200))
    # Four standard errors of 40,000 draws, and for the spread 3% for the steps.
    assert draws.mean() == pytest.approx(mean, abs=0.02 * std)
    assert draws.std() == pytest.approx(std, rel=0.09 if mixture is HEAVY_TAILED else 0.05)
    for level in 0.9, 0.99, 0.999:
        quantile = exact_quantile(mixture, level)
        error = np.sqrt(level * (1 - level) / draws.size) / (weights @ stats.norm.pdf(quantile, means, stds))
        assert np.quantile(draws, level) == pytest.approx(quantile, abs=3 * error + 0.03 * (quantile - mean))


@pytest.mark.parametrize("spread", [0.25, 0.5, 1])
def test_eight_calls_find_a_cases_own_mean_and_spread(spread):
    """The case lies far from the mean of the data, and has that share of its standard deviation."""
    start, case = jnp.array([[[-1.0, 1.0]]]), ([1.0], [1.5], [0.5 * spread])
    from_afar = problem(case, lambda _: start)._replace(mean=0.0, std=0.5)
    low, high = np.ravel(solvers.short_dpm_solver(from_afar, USUAL_STEPS["short_dpm_solver"]))
    assert (high + low) / 2 == pytest.approx(1.5, abs=1e-3) and (high - low) / 2 == pytest.approx(
        0.5 * spread, rel=0.05
    )


def test_the_default_keeps_the_tail_of_rain():
    """Evenly spaced quantiles as the start leave no sampling noise."""
    start = jnp.asarray(stats.norm.ppf((np.arange(40_000) + 0.5) / 40_000).reshape(1, 200, 200))
    roots = np.asarray(solvers.dpm_solver(problem(RAIN, lambda _: start), USUAL_STEPS["dpm_solver"]))
    rain = 200 * np.maximum((roots + 1) / 2, 0) ** 2
    found = rain.mean(), np.mean(rain >= 1), *np.quantile(rain, [0.99, 0.999])
    np.testing.assert_allclose(found, [3.78, 0.465, 41.5, 79.0], rtol=0.03)


@pytest.mark.parametrize(("steps", "is_kept"), [(USUAL_STEPS["dpm_solver"], True), (25, False)])
def test_the_default_is_about_the_cheapest_that_keeps_a_heavy_tail_within_5_per_cent(steps, is_kept):
    centile = solvers.dpm_solver(problem(HEAVY_TAILED, lambda _: jnp.full((1, 1, 1), stats.norm.ppf(0.999))), steps)
    assert (abs(centile.item() / exact_quantile(HEAVY_TAILED, 0.999) - 1) < 0.05) == is_kept


@pytest.mark.parametrize(
    ("method", "steps", "order"), [("dpm_solver", 64, 2), ("stochastic_dpm_solver", 64, 2), ("euler_maruyama", 100, 1)]
)
def test_the_order_of_convergence(method, steps, order):
    limit = STD if method == "euler_maruyama" else STD**2 / np.hypot(STD, solvers.LOWEST_LEVEL)
    coarse, fine = (exact_moments(method, count)[1] - limit for count in (steps, 2 * steps))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.2)


def test_euler_maruyama_has_the_error_of_the_published_steps():
    np.testing.assert_allclose(exact_moments("euler_maruyama", 100), [-0.5028, 0.2527], atol=1e-4)
    np.testing.assert_allclose(exact_moments("euler_maruyama", 1000), [-0.5003, 0.2502], atol=1e-4)


def test_the_corrector_adds_the_spread_of_its_own_step_size():
    draws = solve("predictor_corrector", GAUSSIAN, (250, 400))
    # Langevin steps of 2 x 0.16^2 variances settle at a variance of 1 / (1 - 0.16^2).
    assert draws.std() == pytest.approx(STD / np.sqrt(1 - 0.16**2), abs=0.002)


def test_the_probability_flow_follows_the_exact_path():
    x = np.linspace(-3, 3, 7, dtype=np.float32).reshape(1, 1, 7)
    result = solvers.probability_flow(problem(GAUSSIAN, lambda _: jnp.asarray(x)), 1000)
    exact = MEAN + (x / sde.alpha(1.0) - MEAN) * STD / np.hypot(STD, sde.HIGHEST_LEVEL)
    np.testing.assert_allclose(result, exact, atol=2e-4)


def test_the_runge_kutta_step_is_of_fifth_order():
    def error(size):  # Of one step of dx = x t ds, t = 1 - s.
        one = jnp.ones((1, 1, 1))
        moved = solvers.runge_kutta(lambda x, t: x * t, one, one, one, size * one)[0]
        return float(moved[0, 0, 0]) - np.exp(size - size**2 / 2)

    with jax.enable_x64():
        assert np.log2(error(0.04) / error(0.02)) == pytest.approx(6, abs=0.2)


def test_a_wide_mode_is_centred_on_its_own_mean_whatever_the_start():
    """A wet day shifts all cells at once, and such a mode is wide. Uncorrected, this one would come out at 18."""
    wet_day = problem(([1.0], [20.0], [15.0]), lambda _: jnp.zeros((1, 1, 1)))._replace(mean=0.0)
    assert solvers.dpm_solver(wet_day, 20).item() == pytest.approx(20, abs=0.1)
    assert solvers.dpm_solver(wet_day._replace(is_reliable_at_start=False), 20).item() == pytest.approx(18, abs=0.2)


@pytest.mark.parametrize("method", solvers.METHODS)
def test_a_member_does_not_depend_on_its_batch(method):
    problems = [problem(RAIN, random_draws((2, 2), seeds)) for seeds in [(1, 2), (2,)]]
    pair, alone = jax.jit(lambda: [solvers.METHODS[method](one, 60) for one in problems])()
    np.testing.assert_allclose(pair[1], alone[0], atol=1e-4)


@pytest.mark.parametrize(
    ("method", "calls"), [("dpm_solver", 7), ("stochastic_dpm_solver", 7), ("predictor_corrector", 14)]
)
def test_a_method_compiles_whole_and_makes_the_stated_calls(method, calls):
    made = []

    def counted(noisy, level):
        jax.debug.callback(made.append, level)
        return exact_noise(GAUSSIAN, noisy, level)

    jax.jit(
        lambda: solvers.METHODS[method](solvers.Problem(counted, random_draws((1, 1)), 0.0), 7)
    )().block_until_ready()
    jax.effects_barrier()
    assert len(made) == calls
