import jax
import numpy as np
import pytest

import verification as v
from tests.verification.samples import OPTIONS, POOLED, SCORES, assert_same, case, rain


@pytest.mark.parametrize("name", POOLED)
def test_date_by_date_equals_all_at_once(name):
    ensemble, obs = case(0, 4, (5, 6, 7))
    obs[1], obs[2], ensemble[:, 2], obs[3] = np.nan, 0, 0, obs[3] * 10  # A mean of the dates' scores would be far off.
    tallies = [getattr(v, name).tally(ensemble[:, date], obs[date], **OPTIONS[name]) for date in range(5)]
    expected = SCORES[name](ensemble, obs)
    assert_same(sum(tallies).result(), expected)
    assert_same(v.Tally.stack(tallies[::-1]).sum().result(), expected)
    assert_same(jax.tree.map(lambda part: part[3], v.Tally.stack(tallies).result()), tallies[3].result())


def test_quantiles_and_maps_add_up_too():
    values = rain(0, 6, 20, 30)
    assert_same(sum(map(v.rounded_quantiles.tally, values)).result(), v.rounded_quantiles(values))
    halves = [v.wet_day_frequency.tally(part, threshold=1, over=0) for part in (values[:2], values[2:])]
    assert_same(sum(halves).result(), (values >= 1).mean(0))


def test_a_long_sum_loses_nothing_where_float32_would_stall():
    values = np.r_[2.0**26, np.full(100_000, 0.3)].astype(np.float32)
    assert np.cumsum(values)[-1] == 2**26

    def add(total, value):
        return total + v.mean.tally(value), None

    total, _ = jax.lax.scan(add, v.mean.tally(np.float32(np.nan)), values)
    assert total.result() == pytest.approx(values.mean(dtype=float), rel=2e-7)


def test_one_call_counts_past_the_limit_of_float32():
    points = 2**24 + 2**22
    ensemble, obs = np.full((1, points), 0.1, np.float32), np.zeros(points, np.float32)
    assert_same(v.rank_histogram(ensemble, obs), np.array([points, 0]))
    assert_same(v.reliability(ensemble, obs, threshold=1).weight, np.array([points, 0]))
    assert_same(v.bias(ensemble, obs), 0.1)


def test_tallies_of_different_things_do_not_add():
    ensemble, obs = case(0)
    fss = v.fss.tally(ensemble[0], obs, threshold=1, window=3)
    assert_same((fss + v.fss.tally(ensemble[0], obs, threshold=np.float32(1), window=3)).result(), fss.result())
    traced = jax.jit(lambda threshold: fss + v.fss.tally(ensemble[0], obs, threshold=threshold, window=3))(1.0)
    assert traced.points == 2 * fss.points
    for a, b in [
        (fss, v.fss.tally(ensemble[0], obs, threshold=jax.numpy.array(2.0), window=3)),
        (fss, v.fss.tally(ensemble[0], obs, threshold=2, window=3)),
        (fss, v.fss.tally(ensemble[0], obs, threshold=1, window=5)),
        (v.rmseem.tally(ensemble, obs), v.spread.tally(ensemble, obs)),
        (v.rank_histogram.tally(ensemble, obs), v.rank_histogram.tally(ensemble[:3], obs)),
    ]:
        with pytest.raises(ValueError, match="tallies of one score"):
            a + b
