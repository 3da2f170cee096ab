import jax
import numpy as np
import pytest
import xarray as xr
from scipy import signal

import verification as v
from tests.verification.samples import assert_same, case

TRIALS = 2000  # A coverage of 95% then has a standard error of 0.5%.


def persistent(dates, correlation, seed=0):
    """`[dates, TRIALS]` of a standard normal AR(1) process."""
    noise = np.random.default_rng(seed).standard_normal((dates + 100, TRIALS))
    return signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise, axis=0)[100:]


SERIES = {  # Each with its true mean.
    "independent": lambda dates: (persistent(dates, 0), 0),
    "AR(1) 0.5": lambda dates: (persistent(dates, 0.5), 0),
    "AR(1) 0.8": lambda dates: (persistent(dates, 0.8), 0),
    "AR(1) 0.8 under noise": lambda dates: (persistent(dates, 0.8) + persistent(dates, 0, seed=1), 0),
    "lognormal": lambda dates: (np.exp(persistent(dates, 0.5)), np.exp(0.5)),
}


def coverage(name, dates):
    scores, truth = SERIES[name](dates)
    interval = v.bootstrap(scores)
    return np.mean((interval.low <= truth) & (truth <= interval.high))


@pytest.mark.parametrize("name", SERIES)
def test_a_95_percent_interval_covers_about_95_percent(name):
    assert 0.915 < coverage(name, 365) < 0.965


@pytest.mark.parametrize("correlation", [0, 0.7])
def test_the_test_rejects_about_5_percent_of_equal_forecasts_and_most_unequal_ones(correlation):
    series = persistent(200, correlation).T
    false, true = (np.mean([v.diebold_mariano(s + gap, 0 * s).p_value < 0.05 for s in series]) for gap in (0, 0.7))
    assert 0.035 < false < 0.07 and true > 0.9


def test_an_interval_has_the_width_that_theory_gives():
    interval = v.bootstrap(persistent(2000, 0.5)[:, :50], level=0.8)
    assert np.mean(interval.high - interval.low) == pytest.approx(2 * 1.2816 * np.sqrt(3 / 2000), rel=0.07)


def test_a_difference_is_paired_date_by_date():
    weather = 10 * persistent(100, 0.5)[:, 0]
    model = np.where(np.arange(100) % 7, weather - 0.01, np.nan)
    assert_same(v.bootstrap(model, weather), (-0.01,) * 3)
    assert v.diebold_mariano(weather, weather) == (0, 0, 1)


def test_tallies_are_pooled_anew_in_each_resample():
    ensemble, obs = case(0, 4, (40, 6, 7))
    obs[:] = np.nan_to_num(obs) + np.arange(40)[:, None, None] % 3
    ensemble = np.nan_to_num(ensemble)
    stack = jax.vmap(v.rmseem.tally, in_axes=(1, 0))(ensemble, obs)
    interval, of_squares = v.bootstrap(stack), v.bootstrap(((ensemble.mean(0) - obs) ** 2).mean((1, 2)))
    assert_same(interval.value, v.rmseem(ensemble, obs))
    assert_same(np.square(interval), np.array(of_squares), rtol=0.003)  # The widening is linear, and the root is not.
    assert_same(v.bootstrap([v.rmseem.tally(ensemble[:, date], obs[date]) for date in range(40)]), interval)
    assert v.bootstrap(stack, stack) == (0, 0, 0)


def test_dates_with_no_score_count_for_nothing():
    scores = persistent(20, 0.5)[:, 0]
    assert v.bootstrap(np.r_[scores, np.full(380, np.nan)]) == v.bootstrap(scores)
    assert_same(v.bootstrap([np.nan] * 30 + [3.0]), (3, np.nan, np.nan))
    for dates in "time", "valid_time":
        assert_same(v.bootstrap(xr.DataArray([scores], dims=("lat", dates))), v.bootstrap(scores[:, None]))


def test_tallies_are_compared_on_the_same_dates_and_points():
    ensemble, obs = case(0, 4, (20, 6, 7))
    ensemble[:, :5] *= 10
    late, holed = ensemble.copy(), ensemble.copy()
    late[:, :5] = holed[:, :, 3] = np.nan
    whole, late, holed = (jax.vmap(v.rmseem.tally, (1, 0))(members, obs) for members in (ensemble, late, holed))
    assert v.bootstrap(late, whole) == (0, 0, 0)
    with pytest.raises(ValueError, match="different points"):
        v.bootstrap(holed, whole)


def test_one_date_has_no_interval_and_an_infinite_score_stays_infinite():
    assert_same(v.bootstrap([3.0]), (3, np.nan, np.nan))
    ensemble, obs = case(0)
    assert v.bootstrap([v.ralsd.tally(0 * ensemble, obs)] * 5) == (np.inf,) * 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: v.bootstrap(np.ones(9), np.ones(8)), "same dates"),
        (lambda: v.bootstrap([]), "same dates"),
        (lambda: v.bootstrap(np.ones(9), level=95), "level"),
        (lambda: v.bootstrap(np.ones(9), block=9), "block"),
        (lambda: v.bootstrap(v.rmseem.tally(*case(0))), "each date"),
        (lambda: v.bootstrap(v.rmseem.tally(*case(0), over=0)), "each date"),
        (lambda: v.bootstrap([v.rmseem.tally(*case(0))], [v.bias.tally(*case(0))]), "one score"),
        (lambda: v.diebold_mariano(np.ones((9, 2)), np.ones((9, 2))), "one score for each date"),
        (lambda: v.diebold_mariano(np.ones(9), np.ones(9), horizon=0), "horizon"),
    ],
)
def test_what_cannot_be_resampled_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


if __name__ == "__main__":
    for name in SERIES:
        print(name, *(f"{coverage(name, dates):.1%}" for dates in (30, 100, 365, 1000)), sep=" | ")
