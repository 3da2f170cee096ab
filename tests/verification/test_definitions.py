"""Each score against its definition in float64, or against theory."""

import itertools
import json

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import verification as v
from tests.verification.samples import assert_same, case, rain, seeds, valid_part, with_gaps

AREAS = np.linspace(0.5, 2, 6)[:, None]


def crps_by_pairs(ensemble, obs, fair=False):
    x, size = np.asarray(ensemble, float), len(ensemble)
    return np.abs(x - obs).mean(0) - np.abs(x[:, None] - x).sum((0, 1)) / (2 * size * (size - fair))


def crps_by_integral(members, obs, start=-np.inf):
    knots = np.maximum(np.sort([*members, obs]).astype(float), start)
    return sum(((members <= a).mean() - (obs <= a)) ** 2 * (b - a) for a, b in itertools.pairwise(knots))


@given(seeds, st.sampled_from([1, 2, 7, 70]))
def test_crps_is_the_integral_of_the_squared_difference_of_distributions(seed, members):
    ensemble, obs = rain(seed, members, 6), rain(seed, 6)
    assert_same(v.crps(ensemble, obs), np.array([*map(crps_by_integral, ensemble.T, obs)]))
    above = [crps_by_integral(x, y, start=1.5) for x, y in zip(ensemble.T, obs, strict=True)]
    assert_same(v.threshold_weighted_crps(ensemble, obs, threshold=1.5), np.array(above))


@pytest.mark.parametrize(("members", "points"), [(13, 9), (51, 9), (52, 9), (513, 520)])
def test_crps_is_right_for_each_way_of_sorting(members, points):
    ensemble, obs = case(0, members, (points,))  # The last has two blocks of points, which overlap.
    some = np.r_[:4, -5:0]
    assert_same(np.asarray(v.crps(ensemble, obs, fair=True))[some], crps_by_pairs(ensemble[:, some], obs[some], True))


@pytest.mark.parametrize("axis", [1, -1, -3])
def test_the_member_axis_may_be_anywhere_even_if_all_have_one_length(axis):
    ensemble, obs = case(0, 3, (3, 3))
    moved = np.moveaxis(ensemble, 0, axis)
    assert_same(v.crps(moved, obs, axis=axis), crps_by_pairs(ensemble, obs))
    assert_same(v.brier(moved, obs, axis=axis, threshold=1), v.brier(ensemble, obs, threshold=1))


def test_variants_of_the_crps():
    ensemble, obs = case(0)
    blend = 0.9 * crps_by_pairs(ensemble, obs, fair=True) + 0.1 * crps_by_pairs(ensemble, obs)
    assert_same(v.almost_fair_crps(ensemble, obs, alpha=0.9), blend)
    logarithms = crps_by_pairs(*(np.log(a.astype(float) + 0.01) for a in (ensemble, obs)))
    assert_same(v.log_crps(ensemble, obs), logarithms)
    assert_same(v.log_crps(ensemble, np.where(obs == 0, -0.02, obs)), logarithms)  # Negative rain is no gap.


@pytest.mark.parametrize("members", [2, 8])
def test_fair_scores_of_a_calibrated_ensemble_do_not_depend_on_its_size(members):
    obs, *ensemble = np.random.default_rng(0).standard_normal((members + 1, 200_000))
    ensemble = np.stack(ensemble)
    # E|X - Y| / 2 for two standard normals, and p (1 - p). The tolerances are over four standard errors.
    assert v.crps(ensemble, obs, fair=True).mean() == pytest.approx(np.pi**-0.5, abs=0.006)
    assert v.brier(ensemble, obs, threshold=0, fair=True).mean() == pytest.approx(0.25, abs=0.004)
    assert v.spread_skill_ratio(ensemble, obs) == pytest.approx(1, abs=0.01)


def test_brier_scores_integrate_to_the_crps():
    ensemble, obs = case(0)
    steps = np.arange(1, 8 * 15) / 8
    assert_same(sum(v.brier(ensemble, obs, threshold=step) for step in steps) / 8, crps_by_pairs(ensemble, obs))


@pytest.mark.parametrize(("size", "stride"), [(2, None), (4, 2), (3, 3), (2, 5), (9, 1)])
@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_pooling_is_over_the_valid_cells_of_each_window(size, stride, pooling):
    ensemble, obs = case(0)
    obs[:2, :2] = np.nan
    fields = np.ma.masked_array([obs, *ensemble], [np.isnan(ensemble.sum(0) + obs)] * 5, dtype=float)
    step = stride or size
    rows, columns = ([i for i in range(0, side, step) if i == 0 or i - step + size < side] for side in obs.shape)
    windows = [[getattr(fields[:, i : i + size, j : j + size], pooling)((1, 2)) for j in columns] for i in rows]
    pooled = np.moveaxis([[window.filled(np.nan) for window in row] for row in windows], -1, 0)
    score = v.pooled_crps(ensemble, obs, size=size, stride=stride, pooling=pooling)
    assert_same(score, crps_by_pairs(pooled[1:], pooled[0]))


@given(seeds, st.sampled_from([None, AREAS]))
def test_moments_are_weighted_means_over_valid_points(seed, weights):
    ensemble, obs = case(seed)
    x, y, w = valid_part(ensemble, obs, 1 if weights is None else weights)
    error, squares, variance, truth = (
        np.average(a, weights=w) for a in (x.mean(0) - y, (x.mean(0) - y) ** 2, x.var(0, ddof=1), y)
    )
    expected = {
        v.bias: error,
        v.normalised_bias: error / truth,
        v.rmseem: squares**0.5,
        v.spread: variance**0.5,
        v.spread_skill_ratio: (5 / 4 * variance / squares) ** 0.5,
    }
    for score, value in expected.items():
        assert_same(score(ensemble, obs, weights=weights), value)


def test_pooling_over_time_alone_gives_maps():
    ensemble, obs = rain(0, 3, 20, 4, 5), with_gaps(rain(0, 20, 4, 5))
    obs[:, 0, 0] = 0
    expected = np.nanmean(ensemble.mean(0) - obs, 0) / np.where(np.nanmean(obs, 0), np.nanmean(obs, 0), np.nan)
    assert_same(v.normalised_bias(ensemble, obs, over=0), expected)
    assert_same(v.wet_day_frequency(obs, threshold=1, over=0), (obs >= 1).sum(0) / (~np.isnan(obs)).sum(0))
    assert_same(v.mean(obs, over=(1, 2)), np.nanmean(obs, (1, 2)))


@given(seeds, st.sampled_from([None, AREAS]))
def test_rank_histogram_shares_each_tie_among_its_ranks(seed, weights):
    ensemble, obs = case(seed)
    x, y, w = valid_part(ensemble, obs, 1 if weights is None else weights)
    expected = np.zeros(5)
    for below, tied, weight in zip((x < y).sum(0), (x == y).sum(0), w, strict=True):
        expected[below : below + tied + 1] += weight / (tied + 1)
    assert_same(v.rank_histogram(ensemble, obs, weights=weights), expected)


@pytest.mark.parametrize(("bins", "groups"), [(None, [[0], [1], [2], [3], [4]]), (2, [[0, 1], [2, 3, 4]])])
def test_reliability_is_the_frequency_of_the_event_at_each_probability(bins, groups):
    ensemble, obs = case(0, 4, (30, 40))
    x, y = valid_part(ensemble, obs)
    count = (x >= 1).sum(0)
    chosen = [np.isin(count, group) for group in groups]
    probability, frequency, weight = np.array([(count[c].mean() / 4, (y[c] >= 1).mean(), c.sum()) for c in chosen]).T
    area = np.average(np.abs(frequency - probability), weights=weight)
    assert_same(v.reliability(ensemble, obs, threshold=1, bins=bins), (probability, frequency, weight, area))


@pytest.mark.parametrize(("fair", "weights", "side"), [(False, None, 7), (True, AREAS, 3000)])
def test_energy_score_is_that_of_one_vector_of_valid_points(fair, weights, side):
    ensemble, obs = case(0, 4, (6, side))
    ensemble[1] = ensemble[0]
    x, y, w = valid_part(ensemble, obs, 1 if weights is None else weights)
    between = np.sqrt(((x[:, None] - x) ** 2 * w).sum(-1)).sum() / (2 * 4 * (4 - fair))
    expected = np.sqrt(((x - y) ** 2 * w).sum(-1)).mean() - between
    assert_same(v.energy_score(ensemble, obs, fair=fair, weights=weights), expected)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4, 9), {}),
        ((4, 9), {"p": 1.0, "decay": 0.5, "max_distance": 1.5}),
        ((1, 9), {"max_distance": np.inf}),
        ((5, 1), {}),
    ],
)
def test_variogram_score_and_map_equal_a_loop_over_pairs(options, shape):
    ensemble, obs = rain(1, 3, *shape), with_gaps(rain(1, *shape))
    p, decay, reach = ({"p": 0.5, "decay": 0.175, "max_distance": 5} | options).values()
    halves = obs.astype(float) * 0
    for i, j in itertools.combinations(zip(*np.nonzero(~np.isnan(obs)), strict=True), 2):
        if (distance := np.hypot(*np.subtract(i, j))) <= reach:
            forecast = np.mean(np.abs(ensemble[:, *i] - ensemble[:, *j]) ** p)
            halves[*zip(i, j, strict=True)] += (
                np.exp(-decay * distance) * (abs(obs[i] - obs[j]) ** p - forecast) ** 2 / 2
            )
    assert_same(v.variogram_map(ensemble, obs, **options), halves)
    assert_same(v.variogram_score(ensemble, obs, **options), np.nanmean(halves))


@pytest.mark.parametrize("shape", [(8, 8), (7, 7), (6, 9), (9, 6), (1, 5)])
def test_rapsd_is_the_mean_power_in_each_ring(shape):
    field = rain(0, 2, *shape)
    power = np.abs(np.fft.fft2(field.astype(float))) ** 2 / np.prod(shape)
    rings = np.rint(np.hypot(*np.meshgrid(*(np.fft.fftfreq(n, 1 / n) for n in shape), indexing="ij")))
    expected = np.stack([power[:, rings == r].mean(-1) for r in range((max(shape) + 1) // 2)], -1)
    assert_same(v.rapsd(field), expected)


def test_ralsd_averages_spectra_before_the_logarithm_and_zeroes_gaps_in_both():
    obs = with_gaps(rain(0, 3, 8, 10))
    filled = np.nan_to_num(obs, nan=99)
    assert v.ralsd(np.stack([filled, 3 * filled]), obs) == pytest.approx(10 * np.log10((1 + 9) / 2), rel=1e-5)
    assert v.ralsd(np.zeros((1, *obs.shape)), obs) == np.inf
    # Uniform fields have power in bin 0 alone, and the other bins are left out.
    assert v.ralsd(np.full((1, 7, 9), 0.6), np.full((7, 9), 0.3)) == pytest.approx(20 * np.log10(2), rel=1e-5)


@pytest.mark.parametrize("window", [1, 2, 5, 40])
def test_fss_equals_a_loop_over_windows(window):
    ensemble, obs = case(0)
    valid = ~np.isnan(ensemble.sum(0) + obs)
    events = (np.stack([obs, *ensemble]) >= 1) & valid
    spans = [slice(max(i - window // 2, 0), i + (window + 1) // 2) for i in range(7)]
    o, *members = np.array([events[:, spans[i], spans[j]].sum((1, 2)) for i, j in np.argwhere(valid)], float).T

    def expected(f, w=1):
        return 1 - np.sum(w * (f - o) ** 2) / np.sum(w * (f**2 + o**2))

    options = {"threshold": 1, "window": window}
    assert_same(v.fss(ensemble[-1], obs, **options), expected(members[-1]))
    assert_same(v.ensemble_fss(ensemble, obs, **options, method="members"), expected(np.array(members)))
    weighted = expected(np.mean(members, 0), np.broadcast_to(AREAS, obs.shape)[valid])
    assert_same(v.ensemble_fss(ensemble, obs, **options, weights=AREAS), weighted)


def test_fss_is_nan_with_no_event_and_zero_with_no_hit():
    dry, wet = np.zeros((3, 3)), np.full((3, 3), 2)
    assert np.isnan(v.fss(dry, dry, threshold=1, window=3)) and v.fss(wet, dry, threshold=1, window=3) == 0


@given(seeds, st.sampled_from([1, 2, 1000]), st.sampled_from([1e-3, 1, 1e6]))
def test_quantiles_equal_numpys(seed, size, scale):
    rng, levels = np.random.default_rng(seed), (0, *v.CENTILES, 1)
    values = with_gaps(np.float32(scale) * (rain(seed, size) - rng.exponential(size=size) * (rng.random(size) < 0.5)))
    values = values.astype(np.float32)
    # A level in float32 is off by 1e-4 of a rank.
    assert_same(v.quantiles(values, levels=levels), np.nanquantile(values.astype(float), levels), 1e-4, 3e-4 * scale)
    found = np.sort(values[~np.isnan(values)])
    rounded = v.rounded_quantiles(values, levels=[0, 0.4321, 1])
    assert_same(rounded, np.quantile(found, [0, 0.4321, 1], method="inverted_cdf"), rtol=2**-8, atol=0)


def test_the_default_levels_are_the_27_centiles():
    assert len(v.CENTILES) == 27 and v.CENTILES[::9] == (0.1, 0.91, 0.991) and v.CENTILES[8::9] == (0.9, 0.99, 0.999)


def test_the_scorecard_holds_the_scores_that_it_names():
    ensemble, obs = case(0)
    card = v.scorecard(ensemble, obs, thresholds=[0.5], windows=[3], block=2, fair=True)
    expected = {
        "crps": np.nanmean(crps_by_pairs(ensemble, obs, fair=True)),
        **{
            n: getattr(v, n)(ensemble, obs) for n in ("rmseem", "bias", "spread_skill_ratio", "rank_histogram", "ralsd")
        },
        "brier_0.5": np.nanmean(v.brier(ensemble, obs, threshold=0.5, fair=True)),
        "variogram": v.variogram_score(*v.pool(ensemble, obs, size=2)),
        "fss_0.5_3": v.ensemble_fss(ensemble, obs, threshold=0.5, window=3),
    }
    assert card.keys() == expected.keys()
    assert_same(card, expected)


def test_crps_of_a_real_ensemble(real_data):
    data = xr.load_dataset(real_data / "real/frankfurt_ifs_ens.nc")
    for fair, expected in (False, 0.9146), (True, 0.9051):
        score = v.crps(data["forecast"].values, data["observation"].values, axis=1, fair=fair)
        assert score.mean() == pytest.approx(expected, abs=5e-5)


def test_cases_worked_out_in_float64(real_data):
    if not (path := real_data.parent / "cases/verification.json").exists():
        pytest.skip(f"There is no {path}")
    cases = json.loads(path.read_text())
    assert cases
    for one in cases:
        arguments = [np.array(value, float).astype(one["dtype"]) for value in one["args"]]
        result = getattr(v, one["function"])(*arguments, **one["kwargs"])
        np.testing.assert_allclose(result, np.array(one["expected"], float), one["rtol"], err_msg=one["id"])
