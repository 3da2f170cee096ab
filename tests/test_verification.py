import itertools
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import verification
from verification import crps, ralsd, rapsd, rmseem, variogram_score

seeds = st.integers(0, 2**31)


def rain(seed, *shape):
    """Half of it is exactly zero, so ties are the rule."""
    return np.maximum(np.random.default_rng([seed, len(shape)]).normal(0, 3, shape), 0).astype(np.float32)


def with_gaps(field):
    return np.where(np.random.default_rng(0).random(field.shape) < 0.2, np.nan, field)


@given(seeds, st.sampled_from([1, 2, 7, 70]))
def test_crps_is_the_integral_of_the_squared_difference_of_distributions(seed, members):
    ensemble, obs = rain(seed, members, 6), rain(seed, 6)
    expected = []
    for x, y in zip(ensemble.T.astype(float), obs, strict=True):
        knots = np.sort([*x, y])
        expected.append(sum(((x <= a).mean() - (y <= a)) ** 2 * (b - a) for a, b in itertools.pairwise(knots)))
    np.testing.assert_allclose(crps(ensemble, obs), expected, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(crps(ensemble.T, obs, axis=-1), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("members", [2, 8])
def test_fair_crps_of_a_normal_ensemble_does_not_depend_on_its_size(members):
    draws = np.random.default_rng(0).standard_normal((members + 1, 200_000))
    # E|X - Y| / 2 for two standard normals; 0.006 is over four standard errors.
    assert crps(draws[1:], draws[0], fair=True).mean() == pytest.approx(np.pi**-0.5, abs=0.006)


def test_crps_survives_a_large_offset_narrow_integers_and_masked_arrays():
    ensemble, obs = np.array([[1, 5], [3, 5]], np.uint8), np.array([4, 0], np.uint8)
    np.testing.assert_allclose(crps(ensemble, obs), [1.5, 5])
    np.testing.assert_allclose(crps(ensemble + 1e7, obs + 1e7), [1.5, 5])
    np.testing.assert_allclose(crps(ensemble, np.ma.masked_equal(obs, 0)), [1.5, np.nan])


@given(seeds)
def test_rmseem_is_over_the_points_where_nothing_is_missing(seed):
    ensemble, obs = rain(seed, 4, 5, 6), with_gaps(rain(seed, 5, 6))
    ensemble[2, 0, 0] = np.nan
    assert rmseem(ensemble, obs) == pytest.approx(np.sqrt(np.nanmean((ensemble.mean(0) - obs) ** 2)), rel=1e-5)


@pytest.mark.parametrize("shape", [(8, 8), (7, 7), (6, 9), (9, 6), (1, 5)])
def test_rapsd_is_the_mean_power_in_each_ring(shape):
    field = rain(0, 2, *shape)
    power = np.abs(np.fft.fft2(field.astype(float))) ** 2 / np.prod(shape)
    rings = np.rint(np.hypot(*np.meshgrid(*(np.fft.fftfreq(n, 1 / n) for n in shape), indexing="ij")))
    expected = np.stack([power[:, rings == r].mean(-1) for r in range((max(shape) + 1) // 2)], -1)
    np.testing.assert_allclose(rapsd(field), expected, rtol=1e-4)


def test_ralsd_averages_spectra_before_the_logarithm_and_zeroes_gaps_in_both():
    obs = with_gaps(rain(0, 3, 8, 10))
    filled = np.nan_to_num(obs, nan=99)
    assert ralsd(np.stack([filled, 3 * filled]), obs) == pytest.approx(10 * np.log10((1 + 9) / 2), rel=1e-5)
    assert ralsd(np.zeros((1, *obs.shape)), obs) == np.inf


@pytest.mark.parametrize("options", [{}, {"p": 1.0, "decay": 0.5, "max_distance": 1.5}, {"max_distance": 50.0}])
def test_variogram_score_equals_a_loop_over_pairs(options):
    ensemble, obs = rain(1, 3, 4, 9), with_gaps(rain(1, 4, 9))
    p, decay, reach = ({"p": 0.5, "decay": 0.175, "max_distance": 5} | options).values()
    cells, total = list(zip(*np.nonzero(~np.isnan(obs)), strict=True)), 0
    for i, j in itertools.combinations(cells, 2):
        if (distance := np.hypot(*np.subtract(i, j))) <= reach:
            forecast = np.mean(np.abs(ensemble[:, *i] - ensemble[:, *j]) ** p)
            total += np.exp(-decay * distance) * (abs(obs[i] - obs[j]) ** p - forecast) ** 2
    assert variogram_score(ensemble, obs, **options) == pytest.approx(total / len(cells), rel=1e-5)


@pytest.mark.parametrize("score", [crps, rmseem, ralsd, variogram_score])
def test_scores_have_finite_gradients_give_nan_for_no_data_and_never_broadcast(score):
    ensemble, obs = rain(0, 3, 6, 6), with_gaps(rain(0, 6, 6))
    gradient = jax.grad(lambda members: jax.numpy.nansum(score(members, obs)))(ensemble)
    assert np.isfinite(gradient).all() and gradient.any() and not gradient[:, np.isnan(obs)].any()
    assert np.isnan(score(ensemble, np.full_like(obs, np.nan))).all()
    with pytest.raises(ValueError, match="members along axis"):
        score(ensemble, obs[:1])


def test_fair_crps_refuses_one_member():
    with pytest.raises(ValueError, match="two members"):
        crps(np.zeros((1, 3)), np.zeros(3), fair=True)


def test_importing_it_brings_nothing_of_the_data_stack():
    check = "import sys, verification; sys.exit(bool({'xarray', 'flax', 'downscaling'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_crps_of_a_real_ensemble(real_data):
    data = xr.load_dataset(real_data / "real/frankfurt_ifs_ens.nc")
    for fair, expected in (False, 0.9146), (True, 0.9051):
        score = crps(data["forecast"].values, data["observation"].values, axis=1, fair=fair)
        assert score.mean() == pytest.approx(expected, abs=5e-5)


def test_cases_worked_out_in_float64(real_data):
    if not (path := real_data.parent / "cases/verification.json").exists():
        pytest.skip(f"There is no {path}")
    cases = [case for case in json.loads(path.read_text()) if case["function"] in verification.__all__]
    assert cases
    for case in cases:
        arguments = [np.array(value, float).astype(case["dtype"]) for value in case["args"]]
        result = getattr(verification, case["function"])(*arguments, **case["kwargs"])
        np.testing.assert_allclose(result, np.array(case["expected"], float), case["rtol"], err_msg=case["id"])
