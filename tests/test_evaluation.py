import numpy as np
import pytest

import verification
from downscaling.data.paired import as_paired
from downscaling.data.region import join, open_regions
from downscaling.data.splits import split_regions
from downscaling.evaluation import baselines
from downscaling.evaluation.baselines import fit_baselines
from downscaling.evaluation.scorecard import score_region
from downscaling.settings import DataSettings, EvaluateSettings, SampleSettings, Settings
from tests.helpers import normal

SETTINGS = Settings(sample=SampleSettings(members=20), evaluate=EvaluateSettings(variogram_block=2))


def as_region(dataset):
    return join("region", [as_paired(dataset, "region.nc")])


def test_scores_time_by_time_equal_those_of_the_whole_period_in_the_targets_units(weather):
    weather["precipitation"] = (weather["precipitation"] * 24).assign_attrs(units="mm/day")
    weather["precipitation"][33] = np.nan
    region, obs = as_region(weather), weather["precipitation"].values[30:]
    ensembles = np.abs(10 * normal(10, 4, 10, 12))
    card = score_region({"model": ensembles}, fit_baselines(region[:30]), region[30:], SETTINGS)

    def block_means(fields):
        masked = np.ma.masked_array(fields, np.broadcast_to(np.isnan(obs)[:, None], fields.shape))
        return masked.reshape(10, -1, 5, 2, 6, 2).mean((3, 5)).filled(np.nan)

    blocks, observed_blocks = block_means(ensembles), block_means(obs[:, None])[:, 0]
    variograms = [verification.variogram_score(*pair) for pair in zip(blocks, observed_blocks, strict=True)]
    members = ensembles.swapaxes(0, 1)
    expected = {
        "crps": np.nanmean(verification.crps(members, obs)),
        "rmseem": verification.rmseem(members, obs),
        "ralsd": verification.ralsd(members, obs),
        "variogram": np.average(np.nan_to_num(variograms), weights=(~np.isnan(observed_blocks)).sum((1, 2))),
        "bias": np.nanmean(members.mean(0) - obs),
    }
    for metric, value in expected.items():
        score = card.scores["model"][metric]
        assert score.value == pytest.approx(float(value), rel=1e-4) and score.low < score.value < score.high
    assert card.scores["zeros"]["crps"].value == pytest.approx(np.nanmean(obs), rel=1e-5)


def test_differences_are_paired(weather):
    region = as_region(weather)
    card = score_region(
        {"model": np.zeros((10, 1, 10, 12), np.float32)}, fit_baselines(region[:30]), region[30:], SETTINGS
    )
    assert (
        card.differences["zeros"]["crps"] == (0, 0, 0)
        and card.scores["zeros"]["crps"].low < card.scores["zeros"]["crps"].high
    )


@pytest.mark.parametrize(("sample_values", "tolerance"), [(10**8, 1e-4), (120 * 20, 0.03)])
def test_quantile_mapping_undoes_a_monotone_bias_in_each_cell(weather, monkeypatch, sample_values, tolerance):
    monkeypatch.setattr(baselines, "SAMPLE_VALUES", sample_values)
    weather["precipitation_coarse"][:] = np.random.default_rng(0).uniform(1, 2, (40, 5, 6))
    interpolated = np.stack([baselines.bilinear(rain, 2) for rain in weather["precipitation_coarse"].values])
    weather["precipitation"][:] = truth = np.sqrt(interpolated) * np.arange(1, 13)
    region = as_region(weather)
    mapped = np.stack([forecasts["quantile_mapping"][0] for forecasts in fit_baselines(region).forecasts(region, 2, 0)])
    assert np.abs(mapped / truth - 1).mean() < tolerance


def test_climatology_takes_each_cell_from_the_times_at_which_it_was_observed(weather):
    weather["precipitation"][:] = np.arange(40)[:, None, None]
    weather["precipitation"][:25, 5, 5] = weather["precipitation"][:30, 0, 0] = np.nan
    region = as_region(weather.drop_vars("precipitation_coarse"))
    forecasts = next(fit_baselines(region[:30]).forecasts(region[30:], 20, 0))
    members = forecasts["climatology"]
    assert set(forecasts) == {"zeros", "climatology"} and np.isfinite(members).all()
    assert members.max() < 30 and members[:, 5, 5].min() >= 25 and len(set(members[:, 2, 2])) == 20


def test_baselines_on_real_data_match_an_independent_calculation(real_data):
    regions = open_regions([real_data / "real/iberia_025deg.nc"])
    (splits,) = split_regions(regions, DataSettings(), {})
    zeros = np.zeros((181, 1, 50, 70), np.float32)
    scores = score_region({"model": zeros}, fit_baselines(splits["train"]), splits["test"], SETTINGS).scores
    # The last depends on its random draws.
    for name, expected, tolerance in (
        ("zeros", 1.156, 1e-3),
        ("bilinear", 1.044, 1e-3),
        ("quantile_mapping", 1.276, 0.01),
        ("climatology", 1.142, 0.04),
    ):
        assert scores[name]["crps"].value == pytest.approx(expected, abs=tolerance)
