"""The adjustment of a GCM's inputs, and the climate statistics, against xarray and NumPy."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import verification
from downscaling import InputError
from downscaling.data import splits, synthetic_climate
from downscaling.data.paired import as_paired
from downscaling.data.region import join
from downscaling.evaluation import climate
from downscaling.evaluation.climate import ClimateComparison, changes
from downscaling.forecasting.adjustment import drift, fit_adjustment
from downscaling.settings import DataSettings

RUN = synthetic_climate.make_run(360)
FIELDS = {"vo850": "s-1", "precipitation_coarse": "mm/h"}


def as_region(dataset):
    return join("region", [as_paired(dataset, "region.nc", 1)])


def summary(rain):
    """Of `[time, member, y, x]` in mm."""
    region = as_region(RUN)
    return climate.summarise(np.asarray(rain), region, 1.0, splits.climate_periods(region, ""))


def with_coarse_rain(dataset):
    return dataset.assign(precipitation_coarse=(1e5 * dataset["vo850"]).clip(0).assign_attrs(units="mm/h"))


def test_an_adjustment_matches_each_cell_in_the_shared_months_and_keeps_the_change():
    training = with_coarse_rain(RUN.sel(time=slice(None, "2000")))
    gcm = with_coarse_rain(synthetic_climate.make_gcm(900)).convert_calendar("noleap", align_on="date")
    adjustment, raw = fit_adjustment(as_region(gcm), as_region(training), FIELDS), as_region(gcm).predictors(FIELDS)
    adjusted, wanted, is_past = adjustment(raw), as_region(training).predictors(FIELDS), gcm["time"].dt.year < 2000
    np.testing.assert_allclose(adjusted[is_past].mean((0, 1)), wanted.mean((0, 1)), rtol=1e-3, atol=1e-9)
    np.testing.assert_allclose(adjusted[is_past, ..., 0].std((0, 1)), wanted[..., 0].std((0, 1)), rtol=1e-3)
    np.testing.assert_array_equal(adjusted[..., 1] == 0, raw[..., 1] == 0)

    def change(values):  # Of vorticity in its own past spreads, and of rain as a ratio.
        past, future = values[is_past], values[~is_past].mean((0, 1))
        return ((future - past.mean((0, 1))) / past.std((0, 1)))[..., 0], (future / past.mean((0, 1)))[..., 1]

    np.testing.assert_allclose(change(adjusted), change(raw), atol=1e-3)
    assert not adjustment.is_for_another_gcm(as_region(gcm), FIELDS)
    assert not adjustment.is_for_another_gcm(as_region(gcm.sel(time=~is_past)), FIELDS)
    assert not adjustment.is_for_another_gcm(as_region(gcm.isel(input_member=[0])), FIELDS)
    stronger = gcm.assign(vo850=2 * gcm["vo850"]).isel(time=slice(1, None))
    for other in gcm.roll(x_coarse=9), stronger, gcm.sel(time=~is_past).convert_calendar("standard"):
        assert adjustment.is_for_another_gcm(as_region(other), FIELDS)
    shifted = training.assign(vo850=training["vo850"] + 2 * training["vo850"].std("time"))
    assert drift(as_region(shifted), as_region(training), FIELDS, None) == pytest.approx(
        dict(zip(FIELDS, [2, 0], strict=True)), abs=1e-4
    )
    assert max(drift(as_region(gcm.sel(time=is_past)), as_region(training), FIELDS, adjustment).values()) < 1e-3


def test_an_adjustment_needs_shared_months_and_survives_constant_or_missing_cells():
    with pytest.raises(InputError, match=r"region\.nc.*shares 0 months.*historical"):
        fit_adjustment(
            as_region(RUN.sel(time=slice("2050", None))), as_region(RUN).random_subset(9)[:2], {"vo850": "s-1"}
        )
    gcm = RUN.copy(deep=True)
    gcm["vo850"][:, 0, :2] = np.array([3e-5, np.nan])
    adjustment = fit_adjustment(as_region(gcm), as_region(RUN), {"vo850": "s-1"})
    np.testing.assert_array_equal(adjustment.gain[0, :2, 0], 1)
    np.testing.assert_allclose(adjustment.shift[0, :2, 0], [RUN["vo850"][:, 0, 0].mean() - 3e-5, 0], rtol=1e-4)


@pytest.mark.parametrize("text", ["1980/2025,2020/2065", "1900", "a=1980/1990", "last century"])
def test_bad_periods_are_refused(text):
    with pytest.raises(InputError, match=r"config\.data\.periods"):
        splits.climate_periods(as_region(RUN), text)


@given(st.integers(0, 1000), st.floats(0.05, 2), st.floats(1, 100))
def test_centiles_from_the_histogram_are_within_a_bin(seed, shape, scale):
    rain = np.random.default_rng(seed).gamma(shape, scale, (1, 2, 200, 200)).astype(np.float32)
    terms, histogram = climate._sums(rain[0])
    found = climate.centiles(np.append(terms.sum((1, 2)), histogram), verification.CENTILES)
    np.testing.assert_allclose(found, np.quantile(rain, verification.CENTILES), rtol=0.016, atol=0.008)


def test_a_comparison_has_the_statistics_of_the_whole_period():
    rng = np.random.default_rng(0)
    obs = RUN["precipitation"].where(rng.random(RUN["precipitation"].shape) > 0.1).expand_dims("member", 1).copy()
    obs[..., 0, 0] = np.nan
    rain = obs.isel(member=0) * xr.DataArray(rng.gamma(9, 0.1, (360, 3, 24, 24)), dims=obs.dims)
    rain = rain.transpose(*obs.dims)
    comparison, over = (
        ClimateComparison("a", {"observed": summary(obs), "model": summary(rain)}, True),
        ("time", "member"),
    )
    year = (obs["time"].dt.year + (obs["time"].dt.month == 12)).rename("year")
    statistics = {
        "mean": lambda a: a.mean(),
        "centile_99": lambda a: a.quantile(0.99),
        "centile_99.9": lambda a: a.quantile(0.999),
        "wet_1mm": lambda a: (a >= 1).sum() / a.count(),
        "annual_maximum": lambda a: a.groupby(year).max().mean(),
    }
    for name, statistic in statistics.items():
        score = comparison.scores["model"][name]
        assert score.value == pytest.approx(
            float(statistic(rain) / statistic(obs)) - 1, abs=0.005 if "centile" in name else 1e-4
        )
    mean = comparison.scores["model"]["mean"]
    assert mean.low < -0.1 < mean.high and mean.high - mean.low < 0.01  # So narrow only if the days are paired.
    for name in "mean", "std":
        bias = getattr(rain, name)(over) / getattr(obs, name)(over) - 1
        np.testing.assert_allclose(comparison.bias(name)["model"], bias, atol=1e-4)
        assert comparison.scores["model"][f"rms_{name}"].value == pytest.approx(np.nanmean(bias**2) ** 0.5, rel=1e-3)
    for number, season in enumerate(splits.SEASONS):
        expected = rain.groupby("time.season").mean(over).sel(season=season)
        np.testing.assert_allclose(comparison.climates["model"].maps(season=number)["mean"], expected, rtol=1e-4)
    edges = np.linspace(0, 20, 6)
    expected = np.histogram(obs.values[obs.notnull()], edges)[0] / obs.count().item() / 4
    np.testing.assert_allclose(climate.density(summary(obs).by_time.sum(0), edges), expected, rtol=1e-3)


def test_the_change_between_periods():
    past, pattern = RUN["precipitation"].values[:120, None], np.linspace(-0.2, 0.4, 24)
    truth, model = (summary(np.concatenate([past, 2 * past, past * (1 + p)])) for p in (pattern, pattern / 2))
    middle, last = changes("a", {"observed": truth, "model": model})
    assert middle.periods == ("1980-1985", "2020-2025") and last.periods == ("1980-1985", "2060-2065")
    for name in "mean", "centile_99.9", "mean_JJA":
        assert middle.scores["model"][name].value == pytest.approx(1, abs=1e-3)
    np.testing.assert_allclose(last.maps()["observed"], np.tile(pattern, (24, 1)), atol=1e-5)
    assert last.scores["model"]["correlation"].value == pytest.approx(1)
    assert last.scores["model"]["rms_map"].value == pytest.approx(np.sqrt(np.mean(pattern**2)) / 2, rel=1e-4)


def test_the_published_split_deals_random_days_and_survives_being_saved():
    region = as_region(RUN)
    (found,) = splits.split_regions([region], DataSettings(split="random_days"), {})
    shuffled = region.stamps.copy()
    np.random.default_rng(42).shuffle(shuffled)
    assert [len(found[name]) for name in splits.TENTHS] == [252, 36, 72]
    assert found["test"].stamps.tolist() == sorted(shuffled[36:108])  # The days that the paper scores.
    (again,) = splits.split_regions([region], DataSettings(), {"region": splits.spans(found)})
    assert splits.spans(again) == splits.spans(found)
