"""What holds for any input: propriety, member order, masks and scale."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import verification as v
from tests.verification.samples import SCORES, assert_same, case, rain, seeds

PROPER = ["crps", "log_crps", "threshold_weighted_crps", "pooled_crps", "brier", "energy_score", "variogram_score"]


@pytest.mark.parametrize("name", PROPER)
@given(seeds, st.floats(0.01, 1))
def test_no_forecast_beats_the_distribution_that_the_observations_come_from(name, seed, change):
    truth = rain(seed, 4, 6, 7)
    rival = np.maximum(truth + np.float32(change) * (rain(seed + 1, 4, 6, 7) - 1), 0)
    # The observation is each member of the truth in turn, so these are exact expectations.
    honest, other = (np.mean([SCORES[name](forecast, obs) for obs in truth]) for forecast in (truth, rival))
    assert honest <= other * (1 + 1e-5)


@pytest.mark.parametrize("name", SCORES)
@given(seeds, st.permutations(range(4)))
def test_neither_member_order_nor_values_under_a_mask_matter(name, seed, order):
    ensemble, obs = case(seed)
    hidden = np.isnan(ensemble.sum(0) + obs)
    masked = np.ma.masked_array(np.where(hidden, 1e6, obs), hidden)
    assert_same(SCORES[name](np.where(hidden, 1e6, ensemble)[order], masked), SCORES[name](ensemble, obs), atol=1e-5)


@pytest.mark.parametrize("name", ["rmseem", "rank_histogram", "roc", "energy_score", "variogram_score", "ensemble_fss"])
def test_an_unobserved_border_is_as_good_as_none(name):
    ensemble, obs = case(0)
    framed = (
        np.pad(ensemble, [(0, 0), (1, 2), (3, 0)], constant_values=5),
        np.pad(obs, [(1, 2), (3, 0)], constant_values=np.nan),
    )
    assert_same(SCORES[name](*framed), SCORES[name](ensemble, obs))


@pytest.mark.parametrize("name", SCORES)
def test_with_nothing_observed_there_is_no_score(name):
    ensemble, obs = case(0)
    for part in jax.tree.leaves(SCORES[name](ensemble, obs * np.nan)):
        assert np.isnan(part).all() or (part.shape == (5,) and not part.any())  # The latter are counts.


@pytest.mark.parametrize(
    ("name", "power"),
    [("crps", 1), ("rmseem", 1), ("spread", 1), ("energy_score", 1), ("variogram_score", 1), ("rank_histogram", 0)],
)
@given(seeds, st.floats(1e-6, 1e6))
def test_scores_follow_the_scale_and_ignore_a_large_offset(name, power, seed, scale):
    ensemble, obs = case(seed)
    score, scale = SCORES[name](ensemble, obs), np.float32(scale)
    assert_same(SCORES[name](ensemble * scale, obs * scale) / scale**power, score, rtol=1e-4)
    assert_same(SCORES[name](ensemble + 101_325, obs + 101_325), score)  # Steps of 1/8 are still exact.


def test_a_large_offset_changes_only_the_first_bin_of_a_spectrum():
    field = rain(0, 15, 21)
    assert_same(v.rapsd(field + 101_325)[1:], v.rapsd(field)[1:])


@pytest.mark.parametrize("members", [4, 70])
def test_an_infinite_member_is_a_bad_forecast_and_no_gap(members):
    ensemble, obs = rain(0, members, 3), rain(0, 3)
    ensemble[0, 0], ensemble[:2, 1] = np.inf, (np.inf, -np.inf)
    assert np.isposinf(v.crps(ensemble, obs, fair=True)).tolist() == [True, True, False]
    assert not np.isfinite(v.rmseem(ensemble, obs)) and not np.isfinite(v.energy_score(ensemble, obs))
