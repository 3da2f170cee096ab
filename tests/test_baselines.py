import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn import linear_model

import verification
from downscaling.data.region import open_regions
from downscaling.data.splits import split_regions
from downscaling.evaluation.baselines import FITTERS, fit_baselines, glm, observed, rainfarm
from downscaling.evaluation.baselines.observed import bilinear
from downscaling.settings import BASELINES, DataSettings
from tests.helpers import as_region, normal


def forecasts(training, times, names, members=20):
    """By name, `[time, member, H, W]`."""
    fitted = fit_baselines(training, training.predictor_units, names)
    cases = list(fitted.cases(times, members))
    return {name: np.stack([forecast(case) for case in cases]) for name, forecast in fitted.forecasters.items()}


@pytest.mark.parametrize(("sample_values", "tolerance"), [(10**8, 1e-4), (120 * 20, 0.03)])
def test_quantile_mapping_undoes_a_monotone_bias_in_each_cell(weather, monkeypatch, sample_values, tolerance):
    monkeypatch.setattr(observed, "SAMPLE_VALUES", sample_values)
    weather["precipitation_coarse"][:] = np.random.default_rng(0).uniform(1, 2, (40, 5, 6))
    interpolated = np.stack([bilinear(rain, 2) for rain in weather["precipitation_coarse"].values])
    weather["precipitation"][:] = truth = np.sqrt(interpolated) * np.arange(1, 13)
    region = as_region(weather)
    (mapped,) = forecasts(region, region, ["quantile_mapping"]).values()
    assert np.abs(mapped[:, 0] / truth - 1).mean() < tolerance


def test_every_baseline_has_a_fitting_function():
    assert set(FITTERS) == set(BASELINES)


def test_the_order_in_which_times_are_stored_changes_no_baseline(weather):
    coarse = weather[["precipitation_coarse", "sp"]]
    leads = xr.concat([coarse, coarse.roll(time=7)], xr.Variable("lead_time", [6, 12], {"units": "hours"}))
    dataset = leads.assign(precipitation=weather["precipitation"]).assign_attrs(weather.attrs)
    regions = as_region(dataset), as_region(dataset.isel(time=slice(None, None, -1)))
    np.testing.assert_equal(*(forecasts(region[:30], region[30:32], BASELINES, 3) for region in regions))
    assert 10 < observed.one_case_each(regions[0], np.tile([0, 1], (40, 1))).sum() < 30  # Both leads are learnt from.


def test_climatology_takes_each_cell_from_the_times_at_which_it_was_observed(weather):
    weather["precipitation"][:] = np.arange(40)[:, None, None]
    weather["precipitation"][:25, 5, 5] = weather["precipitation"][:30, 0, 0] = np.nan
    region = as_region(weather.drop_vars("precipitation_coarse"))
    found = forecasts(region[:30], region[30:31], BASELINES)
    members = found["climatology"][0]
    assert list(found) == ["zeros", "climatology", "analogues", "glm"] and all(
        np.isfinite(f).all() for f in found.values()
    )
    assert members.max() < 30 and members[:, 5, 5].min() >= 25 and len(set(members[:, 2, 2])) == 20


@pytest.mark.parametrize("held", [0, 10**6])
def test_analogues_are_the_nearest_times_and_the_next_nearest_fill_their_gaps(weather, monkeypatch, held):
    monkeypatch.setattr(observed, "HELD_VALUES", held)
    weather = weather[["precipitation", "precipitation_coarse", "sp"]]
    values = np.stack([np.log1p(weather["precipitation_coarse"]), weather["sp"]], axis=1).astype(float)
    spread = values[:30].std(0)
    spread = np.maximum(spread, np.sqrt((spread**2).mean((1, 2), keepdims=True)) / 2)
    standard = (values - values[:30].mean(0)) / spread * np.array([3, 1])[:, None, None]
    nearest = np.argsort(((standard[:30] - standard[30]) ** 2).sum((1, 2, 3)))
    weather["precipitation"][:] = np.arange(40)[:, None, None]
    weather["precipitation"][nearest[1], 5, 5] = np.nan
    region = as_region(weather)
    members = forecasts(region[:30], region[30:31], ["analogues"], 4)["analogues"][0]
    assert (
        members[:, 2, 2].tolist() == nearest[:4].tolist()
        and members[:, 5, 5].tolist() == nearest[[0, 5, 2, 3]].tolist()
    )


def test_the_glm_of_a_cell_is_that_of_scikit_learn(monkeypatch):
    monkeypatch.setattr(glm, "RIDGE", 1e-3)  # Theirs leaves the intercept free.
    rng, features = np.random.default_rng(0), normal(4000, 3)
    is_wet = rng.random(4000) < 1 / (1 + np.exp(features @ [1, -0.5, 0.3]))
    rain = is_wet * rng.gamma(2, np.exp(1 + features @ [0.3, 0, 0.5]) / 2)
    rain[:100] = np.nan
    odds, amounts, dispersion = glm._fit_cells(np.c_[np.ones(4000), features[:, :2]], features[None, :, 2], rain[None])
    wet = rain >= glm.DRY
    logistic = linear_model.LogisticRegression(C=1e6, tol=1e-8).fit(features[100:], wet[100:])
    gamma = linear_model.GammaRegressor(alpha=0, tol=1e-8).fit(features[wet], rain[wet])
    for ours, theirs in (odds, logistic), (amounts, gamma):
        np.testing.assert_allclose(ours[0], np.append(theirs.intercept_, theirs.coef_), atol=2e-3)
    assert dispersion[0] == pytest.approx(0.5, rel=0.1)


@pytest.mark.parametrize("most_cells", [30, 120])
def test_the_glm_draws_from_its_distribution_and_a_large_grid_borrows_from_a_lattice(weather, monkeypatch, most_cells):
    monkeypatch.setattr(glm, "MOST_CELLS", most_cells)
    monkeypatch.setattr(observed, "PATTERN_LENGTH", 60)
    weather["precipitation"][:] = np.exp(0.3 * normal(40, 10, 12)) * np.where(np.arange(12) < 6, 1, 10)
    region = as_region(weather)
    found = observed.fit_patterns(region, region.predictor_units)
    model, pattern = glm.fit_glm(found), found.library[0]
    chance, mean, shape = model.distribution(pattern, None)
    members = model(pattern, None, 4000, np.random.default_rng(0))
    assert len(model.odds) == most_cells and len(pattern) == 2 * 2 * 9
    assert mean[:, :5].max() < 2 and mean[:, 6:].min() > 5
    np.testing.assert_allclose(members.mean(0), chance * mean, rtol=0.05)
    np.testing.assert_allclose((members**2).mean(0), chance * mean**2 * (1 + 1 / shape), rtol=0.1)


@given(st.integers(2, 7), st.integers(1, 4), st.integers(1, 4))
def test_rainfarm_smooths_over_a_disc(factor, height, width):
    coarse, radius = normal(height, width), round(factor / np.sqrt(np.pi))
    disc = np.add.outer(*[np.arange(-radius, radius + 1) ** 2] * 2) <= radius**2
    expected = ndimage.convolve(np.kron(coarse, np.ones((factor, factor))), disc * 1.0, mode="constant")
    np.testing.assert_allclose(rainfarm._smoothed(coarse, factor), expected, atol=1e-4)
    assert np.isfinite(rainfarm.downscale(np.abs(coarse), factor, 2, np.random.default_rng(0))).all()


def test_rainfarm_carries_on_the_coarse_slope_and_keeps_the_total():
    wavenumbers = np.hypot(*np.meshgrid(*[np.fft.fftfreq(24)] * 2)) + (np.arange(24 * 24) == 0).reshape(24, 24)
    white = np.fft.fft2(normal(24, 24))
    field = np.fft.ifft2(white / np.abs(white) * wavenumbers**-1.25).real
    coarse = 3 + 0.3 * field / field.std()
    members = rainfarm.downscale(coarse, 8, 6, np.random.default_rng(0))
    power = np.asarray(verification.rapsd(np.log(members))).mean(0)
    assert rainfarm.spectral_slope(coarse) == pytest.approx(2.5)
    assert np.polyfit(np.log(np.arange(30, 96)), np.log(power[30:]), 1)[0] == pytest.approx(-2.5, abs=0.15)
    assert members.mean() == pytest.approx(3, rel=0.07)  # The smoothing loses a little.
    assert not rainfarm.downscale(0 * coarse, 8, 2, np.random.default_rng(0)).any()


def test_rainfarm_has_the_spectrum_of_pysteps(real_data):
    theirs = pytest.importorskip("pysteps.downscaling.rainfarm")
    coarse = (
        open_regions([real_data / "real/radar_meteoswiss.nc"])[0].files[0].dataset["precipitation_coarse"].values[10]
    )
    peers = [theirs.downscale(coarse.astype(float), 10, kernel_type="tophat") for _ in range(20)]
    ours = rainfarm.downscale(coarse, 10, 20, np.random.default_rng(0))
    assert verification.spectral_distance(*(verification.rapsd(np.array(m)).mean(0) for m in (ours, peers))) < 1


def test_baselines_on_real_data_match_or_beat_an_independent_calculation(real_data):
    expected = 1.635, 1.477, 1.278, 1.368, 0.832, 0.821
    (splits,) = split_regions(open_regions([real_data / "real/iberia_050deg.nc"]), DataSettings(), {})
    found = forecasts(splits["train"], splits["test"], set(BASELINES) - {"rainfarm"})
    obs = splits["test"].targets()[:, 0]
    scores = [24 * np.nanmean(verification.crps(members, obs, axis=1)) for members in found.values()]
    assert (
        np.abs(np.subtract(scores, expected))[:4] < (1e-3, 0.04, 1e-3, 0.01)
    ).all()  # The second is of random draws.
    assert scores[4] < expected[4] and scores[5] < expected[5]
