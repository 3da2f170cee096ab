"""From a paired dataset to batches: transforms, the cache, rain classes and synthetic weather."""

import contextlib
import dataclasses
import functools
import itertools
import shutil

import jax
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import verification
from cgan_jax.family import CGAN
from downscaling import InputError
from downscaling.cf import units
from downscaling.config import from_dict
from downscaling.data import synthetic
from downscaling.data.schema import Target
from downscaling.data.splits import open_splits
from downscaling.data.target_transforms import LogTransform
from downscaling.data.transforms import Channel, Moments
from downscaling.evaluation.baselines.observed import bilinear
from downscaling.runtime.sharding import Feed, make_mesh
from downscaling.settings import DataSettings
from downscaling.training.examples import from_disk, prepare_examples
from tests.helpers import normal


def prepare(paths, cache, **changes):
    settings = dataclasses.replace(DataSettings(patch=6, min_observed=0.0), **changes)
    with contextlib.closing(open_splits(paths, settings, cache, {})) as data:
        return prepare_examples(data, from_dict(CGAN, {"data": vars(settings)}))


def first_batch(examples, size, seed=0, step=0):
    with contextlib.closing(
        from_disk(examples, Feed(make_mesh(), (1, size)), (np.arange(size)[None], size, seed, step), 0)
    ) as batches:
        return jax.tree.map(np.array, next(batches))


@given(st.floats(0, 100), st.sampled_from([0, 1 / 12, 1, 6, 24]))
def test_the_rain_transform_comes_back(rain, period):
    transform = LogTransform(units.nominal_hours("mm/h", period))
    assert transform.inverse(transform.forward(np.float32(rain)), (0, 500)) == pytest.approx(rain, rel=1e-5, abs=1e-12)


def test_hourly_rain_takes_the_papers_transform_and_cap():
    hourly = (target := Target.rain("mm/h", 1)).transform
    np.testing.assert_allclose(hourly.forward(np.array([0, 9, 99])), [0, 1, 2])
    assert hourly.inverse(np.float32(80), target.valid_range) == pytest.approx(500, rel=1e-5)
    assert LogTransform(24).forward(np.array(9 / 24)) == pytest.approx(1)


@given(st.integers(1, 5))
def test_moments_merge_to_those_of_the_whole(cut):
    images = 1e5 + normal(6, 3, 4, 2).astype(float)
    images[:2, ..., 0] = np.nan
    merged = Moments.of(images[:cut]).merge(Moments.of(images[cut:]))
    np.testing.assert_allclose(merged.mean, np.nanmean(images, (0, 1, 2)))
    np.testing.assert_allclose(merged.squares / merged.count, np.nanvar(images, (0, 1, 2)))


@pytest.mark.parametrize(
    ("channel", "plausible", "impossible"),
    [
        (Channel("sp", "Pa", 1e5, 97_000, 104_000), [60_000, 108_000], [1013, 1e7]),
        (Channel("sp", "Pa", 9e4, 66_000, 104_000), [50_000], [1013, 1e7]),
        (Channel("tas", "K", 280, 265, 300), [230, 325], [15, 560, -999]),
        (Channel("tas", "degC", 10, -8, 27), [-45, 52], [288]),
        (Channel("elevation", "m", 5, 0, 30), [8000, -400], [-32768, 30_000]),
        (Channel("tisr", "J m-2", 3e6, 2.9e6, 3.1e6), [0], [1e9]),
        (Channel("precipitation_coarse", "mm/h", 0, 0, 0.01), [20], [900]),
    ],
)
def test_other_climates_pass_and_wrong_units_do_not(channel, plausible, impossible):
    for value in plausible:
        channel.check(np.full((2, 2), value), "file.nc")
    for value in impossible:
        with pytest.raises(InputError, match=channel.name):
            channel.check(np.full((2, 2), value), "file.nc")


def test_patches_are_the_papers_transforms_of_the_file_at_their_origin(weather, weather_file, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "downscaling.training.cache.BLOCK_SIDE", 4
    )  # So that patches cross blocks, and the last blocks are padded.
    examples = prepare([weather_file], tmp_path)
    train = weather.isel(time=slice(28)).astype(float)
    expected = {name: train[name] / abs(train[name]).max() for name in ("cape", "tclw", "tcwv", "tisr", "u700", "v700")}
    expected |= {name: np.log10(1 + train[name]) for name in ("cp", "precipitation_coarse")}
    expected["sp"] = (train["sp"] - train["sp"].mean()) / np.sqrt(train["sp"].var(["y_coarse", "x_coarse"]).mean())
    predictors = np.stack([expected[channel.name] for channel in examples.transforms.predictors], -1)
    static = np.stack([train["elevation"].clip(5) / train["elevation"].max(), train["land_fraction"]], -1)
    draws = examples.draws(np.arange(60)[None], 60, 0, 0)[0]
    for example in zip(*(part[0] for part in (*first_batch(examples, 60)[:3], draws)), strict=True):
        _, time, y, x, _ = example[3]
        fine = slice(2 * y, 2 * y + 6), slice(2 * x, 2 * x + 6)
        np.testing.assert_allclose(example[0], predictors[time, y : y + 3, x : x + 3], atol=1e-4)
        np.testing.assert_allclose(example[1], static[fine], atol=1e-6)
        np.testing.assert_allclose(example[2][..., 0], np.log10(1 + train["precipitation"][time][fine]), atol=1e-6)


def test_patches_are_drawn_by_rain_class_and_wholly_observed_as_in_the_paper(weather_file, tmp_path):
    targets = first_batch(prepare([weather_file], tmp_path, min_observed=1.0), 1500).target[0]
    classes = np.minimum((4 * (targets > 0.1).mean((1, 2, 3))).astype(int), 3)
    assert not np.isnan(targets).any()
    # 0.05 is four standard errors.
    np.testing.assert_allclose(np.bincount(classes) / 1500, [0.4, 0.3, 0.2, 0.1], atol=0.05)


def test_a_dry_region_with_a_constant_predictor_and_gaps_in_another_gives_finite_batches(weather, tmp_path):
    weather["precipitation"] *= 0
    weather["tcwv"][:], weather["cape"][:], weather["u700"][:, 0] = 3, 0, np.nan
    weather.to_netcdf(tmp_path / "dry.nc")
    for scaling in "paper", "standard":
        batch = first_batch(prepare([tmp_path / "dry.nc"], tmp_path, scaling=scaling), 20)
        assert np.abs(batch.predictors).max() < 50 and np.isfinite(batch.static).all()


def test_a_batch_depends_on_the_seed_and_the_step_alone(weather_file, tmp_path):
    examples = prepare([weather_file], tmp_path)
    in_order = [batch.draws for batch in itertools.islice(examples.batches(np.arange(8)[None], 8, 0, 0), 4)]
    resumed, reseeded = (examples.draws(np.arange(8)[None], 8, seed, step)[0] for seed, step in [(0, 3), (1, 0)])
    np.testing.assert_array_equal(resumed, in_order[3])
    assert (in_order[2] != in_order[3]).any() and (reseeded != in_order[0]).any()


def test_the_cache_is_keyed_by_the_values_of_the_training_period(weather, weather_file, tmp_path):
    def caches_after(path):
        prepare([path], tmp_path)
        return sum(entry.is_dir() for entry in (tmp_path / "examples").iterdir())

    path = tmp_path / "copy.nc"
    shutil.copy(weather_file, path)
    assert caches_after(weather_file) == caches_after(path) == 1
    for time, expected in (39, 1), (0, 2):
        weather["precipitation"][time] += 1
        weather.to_netcdf(path)
        assert caches_after(path) == expected


@functools.cache
def climate(name):
    return synthetic.make_region(name, 120, coarse_shape=(5, 5), factor=6)


@pytest.mark.parametrize("name", synthetic.CLIMATES)
def test_synthetic_rain_is_intermittent_heavy_tailed_correlated_and_has_gaps(name):
    rain = climate(name)["precipitation"].values
    observed = rain[~np.isnan(rain)]
    assert 0.5 < (observed == 0).mean() < 0.95 and 0.01 < np.isnan(rain).mean() < 0.3
    assert np.quantile(observed, 0.999) > 5 * observed[observed > 0].mean()
    assert np.ma.corrcoef(*(np.ma.masked_invalid(r).ravel() for r in (rain[..., 1:], rain[..., :-1])))[0, 1] > 0.7


def test_synthetic_rain_is_enhanced_by_terrain():
    data = climate("mountains")
    high, mean = data["elevation"] > data["elevation"].median(), data["precipitation"].mean("time")
    assert mean.where(high).mean() > 1.3 * mean.where(~high).mean()


def test_true_members_are_exchangeable_with_the_target_and_beat_the_coarse_forecast():
    data = climate("coast")
    members, obs = synthetic.true_members(data, 9, seed=1).swapaxes(0, 1), data["precipitation"].values
    best = np.nanmean(verification.crps(members[1:], obs))
    against_a_member = verification.crps(members[1:], np.where(np.isnan(obs), np.nan, members[0]))
    assert np.nanmean(against_a_member) == pytest.approx(best, rel=0.15)  # The sampling error of 120 hours.
    coarse = np.stack([bilinear(rain, 6) for rain in data["precipitation_coarse"].values])
    assert best < 0.6 * np.nanmean(np.abs(coarse - obs))


def test_every_lead_is_trained_on(weather, tmp_path):
    weather["cape"] = xr.ones_like(weather["cape"]) * xr.DataArray([1.0, 2.0, 3.0], dims="lead_time")
    weather["cape"].attrs["units"] = "J/kg"
    weather.to_netcdf(tmp_path / "leads.nc")
    batch = first_batch(prepare([tmp_path / "leads.nc"], tmp_path, predictors="cape"), 40)
    np.testing.assert_allclose(np.unique(batch.predictors), [1 / 3, 2 / 3, 1], rtol=1e-6)


def test_a_gap_in_a_predictor_is_taken_for_its_training_mean():
    pressure = Channel("sp", "Pa", mean=99_000, low=9e4, high=1.1e5, offset=1e5, scale=500)
    np.testing.assert_array_equal(pressure.forward(np.array([np.nan, 100_500]), LogTransform(1)), [-2, 1])
