import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import cgan_jax
from downscaling.data.schema import Target
from downscaling.data.target_transforms import LogTransform, RootTransform
from downscaling.forecasting.calibration import Calibration, Histograms

TRANSFORMS = LogTransform(24.0), RootTransform(0.2, 0.5, 0.0, 0.5)


def calibrated(transform, outputs, obs):
    histograms = Histograms(Target("precipitation", "mm/day", 24, transform, (0, 100)))
    counts = sum(histograms.count(*parts) for parts in zip(np.split(outputs, 2), np.split(obs, 2), strict=True))
    calibration = histograms.fit(counts, outputs.shape[1])
    return calibration and transform.inverse(calibration(outputs), (0, 100))


@given(st.sampled_from(TRANSFORMS), st.sampled_from([0, 0.3, 0.8]), st.floats(0.5, 1.5), st.integers(0, 99))
def test_outputs_get_the_observed_dry_share_mean_and_tail_and_keep_their_order(transform, dry, spread, seed):
    rng = np.random.default_rng(seed)
    obs = (0.01 + rng.gamma(0.7, 0.3, (40, 50, 100))) * (rng.random((40, 50, 100)) >= dry)
    obs[:, :5] = np.nan
    outputs = (0.3 * spread * rng.standard_normal((40, 2, 50, 100))).astype(np.float32)
    outputs[:, :, :5] += 1  # What is drawn where nothing was observed must not count.
    rain, seen = calibrated(transform, outputs, obs)[:, :, 5:].ravel(), obs[:, 5:]
    assert (rain == 0).mean() == pytest.approx((seen == 0).mean(), abs=1e-3)
    assert rain[rain > 0].min() == pytest.approx(0.01, rel=0.02)
    assert rain.mean() == pytest.approx(seen.mean(), rel=0.02)
    assert np.quantile(rain, 0.995) == pytest.approx(np.quantile(seen, 0.995), rel=0.03)
    assert (np.diff(rain[np.argsort(outputs[:, :, 5:].ravel())]) >= -1e-6).all()


def test_a_saturated_softplus_gets_the_dry_share_too():
    rng = np.random.default_rng(0)
    obs = rng.gamma(0.7, 0.3, (10, 50, 100)) * (rng.random((10, 50, 100)) < 0.2)
    outputs = np.logaddexp(0, rng.normal(-20, 5, (10, 1, 50, 100))).astype(np.float32)
    assert (calibrated(TRANSFORMS[0], outputs, obs) > 0).mean() == pytest.approx((obs > 0).mean(), abs=1e-3)


def test_a_few_wet_cells_give_no_calibration():
    obs = np.zeros((2, 50, 50))
    obs[0, :5] = 1
    assert calibrated(TRANSFORMS[0], np.ones((2, 1, 50, 50)), obs) is None


def test_a_trained_model_is_exactly_dry_as_often_as_its_training_period(finished, weather_file):
    training = xr.load_dataset(weather_file).isel(time=slice(28))
    obs, rain = training["precipitation"], cgan_jax.load(finished).sample(training, 20, seed=1)["precipitation"]
    wet, observed = ((field > 0).where(obs.notnull()).mean().item() for field in (rain, obs))
    assert 0.2 < observed < 0.6 and wet == pytest.approx(observed, abs=0.03)


@given(st.lists(st.integers(-40, 40), min_size=2, max_size=20), st.booleans())
def test_the_mapping_is_linear_between_its_knots_and_only_shifts_above_them(knots, has_dry):
    outputs, values = np.sort(knots) / 10, np.arange(-500, 500, dtype=np.float32) / 100 + 0.005  # Knots may repeat.
    targets = np.linspace(0.1, 1.5, len(knots)) ** 2
    expected = np.interp(values, outputs, targets, -np.inf if has_dry else None) + np.maximum(values - outputs[-1], 0)
    calibration = Calibration(tuple(outputs.tolist()), tuple(targets.tolist()), has_dry)
    np.testing.assert_allclose(calibration(values), expected, atol=2e-5)
