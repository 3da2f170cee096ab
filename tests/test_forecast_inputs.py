"""New inputs to a forecast: their times and members are kept, and what is unlike training is refused."""

import dataclasses
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import cgan_jax
from downscaling import InputError
from downscaling.data.paired import as_paired
from downscaling.data.region import join
from downscaling.data.transforms import magnitudes, summarise_training
from downscaling.forecasting import storage
from downscaling.forecasting.adjustment import fit_adjustment
from tests.advice import flags_in, options_in
from tests.helpers import TINY, as_region, run, with_target

HOUR, DAY = np.timedelta64(1, "h"), np.timedelta64(1, "D")


@pytest.fixture(scope="module")
def trained(finished):
    """Unlike the stored fixtures, it has all the facts that the checks need."""
    return cgan_jax.load(finished)


@pytest.fixture
def today(weather):
    return weather.drop_vars("precipitation").isel(time=slice(-4, None))


def members_of(model, inputs, **options):
    return model.sample(inputs, 2, **options)["precipitation"]


def assert_same(rain, expected):
    np.testing.assert_allclose(rain, expected, rtol=1e-3, atol=1e-5)


def assert_differ(rain, other):
    assert np.abs(rain.values - other.values).mean() > 0.01 * np.abs(rain.values).mean()


def scaled(dataset, name, factor):
    return dataset.assign({name: dataset[name].copy(data=factor * dataset[name].values)})


def assert_refused_unless_allowed(model, inputs, message):
    with pytest.raises(InputError, match=message) as error:
        model.sample(inputs, 1)
    assert members_of(model, inputs, **options_in(error.value)[-1]).notnull().all()


START = {"standard_name": "forecast_reference_time"}
FORMS_OF_A_LEAD = {
    "WeatherBench": lambda d: d.rename(time="init_time").assign_coords(prediction_timedelta=DAY),
    "cfgrib": lambda d: d.assign_coords(time=d.time.assign_attrs(START), step=DAY, valid_time=d.time + DAY),
    "iris": lambda d: d.assign_coords(
        time=(d.time + DAY).assign_attrs(standard_name="time"),
        forecast_reference_time=d.time.variable,
        forecast_period=((), 24, {"units": "hours"}),
    ),
}


@pytest.mark.parametrize("form", FORMS_OF_A_LEAD)
def test_a_forecast_is_stamped_with_its_valid_time_and_keeps_its_start_and_lead(trained, today, form):
    rain = members_of(trained, FORMS_OF_A_LEAD[form](today))
    np.testing.assert_array_equal(rain["time"], today["time"] + DAY)
    np.testing.assert_array_equal(rain["forecast_reference_time"], today["time"])
    assert (rain["lead_time"] == 24).all() and rain["lead_time"].attrs["units"] == "hours"
    assert_same(rain, members_of(trained, today.assign_coords(time=today["time"] + DAY, lead_time=24)))


@pytest.mark.parametrize("name", ["number", "realization", "member_id", "input_member"])
def test_input_members_one_at_a_time_are_those_of_a_joint_run(trained, today, name):
    joint = today.assign(cape=today["cape"].expand_dims({name: [0, 1, 7]}))
    together = members_of(trained, joint)
    assert_differ(together.sel(input_member=1), together.sel(input_member=7))
    for label in 0, 1, 7:
        for alone in joint.sel({name: label}), joint.sel({name: [label]}):
            assert_same(members_of(trained, alone).squeeze(), together.sel(input_member=label))


@pytest.fixture
def two_runs(today):
    """They start 6 hours apart, with the same weather at every step, and two of their valid times are the same."""
    fields = today.drop_dims(["y", "x"]).isel(time=0, drop=True)
    starts = xr.DataArray(pd.date_range("2016-03-01", periods=2, freq="6h"), dims="time", attrs=START)
    runs = fields.expand_dims(time=2, step=6 * HOUR * np.arange(1, 4)).assign_coords(time=starts)
    return runs.assign_coords(valid_time=runs["time"] + runs["step"])


def test_two_starts_with_one_valid_time_have_their_own_noise_and_labels(trained, two_runs):
    forecast = trained.sample(two_runs, 2)
    rain = forecast["precipitation"]
    assert rain.dims == ("forecast_reference_time", "lead_time", "member", "y", "x")
    np.testing.assert_array_equal(rain["time"], two_runs["valid_time"])
    np.testing.assert_array_equal(forecast["time_bounds"].diff("bounds"), np.full((2, 3, 1), HOUR))
    assert rain["lead_time"].values.tolist() == [6, 12, 18]
    assert_differ(rain[0, 1], rain[1, 0])
    for number in 0, 1:
        assert_same(members_of(trained, two_runs.isel(time=number)), rain[number])
    assert_same(trained.products(two_runs, 2)["precipitation_mean"], rain.mean("member"))


def test_the_command_takes_each_start_from_a_file_of_its_own(finished, trained, two_runs, tmp_path):
    for number in 0, 1:
        two_runs.isel(time=number).to_netcdf(tmp_path / f"run{number}.nc")
    command = f"--workdir={finished}", f"--inputs={tmp_path}/run?.nc", "--config.sample.members=2"
    assert run(*command, f"--output={tmp_path}/rain.nc") == 0
    written = xr.load_dataset(tmp_path / "rain.nc", decode_timedelta=False)["precipitation"]
    xr.testing.assert_allclose(
        written.drop_vars("crs", errors="ignore"), members_of(trained, two_runs).drop_vars("crs"), atol=1e-4
    )


def test_gaps_where_training_had_none_are_refused(trained, today):
    today["cape"][1, :2] = np.nan
    for inputs in today, today.isel(y=slice(8), y_coarse=slice(4)):
        assert_refused_unless_allowed(trained, inputs, f"'cape'.*gaps at {str(today.time.values[1])[:13]}")


def test_a_value_outside_the_valid_range_is_a_gap_in_a_target_and_in_an_input(trained, weather, today):
    expected = weather["precipitation"].values.copy()
    weather["precipitation"][3, 4], expected[3, 4] = 255, np.nan
    weather["precipitation"].attrs["valid_range"] = np.float32([0, 250])
    np.testing.assert_array_equal(as_paired(weather, "weather").read_targets(np.arange(40))[:, 0], expected)
    today["cp"][0, 0, 0], today["cp"].attrs["valid_max"] = 255, 250.0
    with pytest.raises(InputError, match=r"'cp'.*has gaps"):
        trained.sample(today, 1)


@pytest.mark.parametrize("name", ["precipitation_coarse", "tclw"])
@pytest.mark.parametrize("times", [1, 4])
def test_a_predictor_that_is_a_thousand_times_too_small_is_refused(trained, today, name, times):
    assert_refused_unless_allowed(trained, scaled(today.isel(time=slice(times)), name, 1e-3), f"'{name}'.*units")


def test_dry_spells_pass(trained, today):
    dry = scaled(scaled(today, "precipitation_coarse", 0), "cp", 0)
    members_of(trained, dry)
    dry["precipitation_coarse"][0, 0, 0] = 1e-3
    members_of(trained, dry)


@given(st.integers(0, 2**32 - 1), st.integers(1, 40))
def test_the_summary_has_the_least_peak_of_every_window(_weather, seed, count):
    values = np.random.default_rng(seed).normal(size=(count, 1, 2, 3, 2))
    summary = summarise_training([as_region(_weather)[:count]], [magnitudes(values)])
    assert len(summary.least_peaks) == count.bit_length()
    for level, found in enumerate(summary.least_peaks):
        windows = np.lib.stride_tricks.sliding_window_view(np.abs(values), 2**level, axis=0)
        np.testing.assert_allclose(found, windows.max(axis=(1, 2, 3, 5)).min(axis=0))


def test_other_static_fields_on_a_training_grid_are_refused(trained, today):
    assert_refused_unless_allowed(trained, scaled(today, "elevation", 0.9), "'elevation'.*not the field")
    today["elevation"].values = today["elevation"].values.round()  # As packing does.
    members_of(trained, today)


def test_hourly_rates_with_no_stated_period_are_not_drawn_as_days(trained, today):
    daily, rates = with_target(trained, period_hours=24.0), today.drop_attrs(deep=False)
    hours = rates.assign_coords(time=pd.date_range("2016-03-01", periods=4, freq="h"))
    with pytest.raises(InputError, match=r"periods of 24 hours.*1 hours apart") as error:
        daily.sample(hours, 1)
    assert members_of(daily, hours, **options_in(error.value)[-1]).attrs["period_hours"] == 24
    members_of(daily, rates)


def joined(*datasets):
    return join("inputs", [as_paired(one, f"file {n}", 2) for n, one in enumerate(datasets)], by_start=True)


def test_the_checks_see_the_same_in_a_file_for_each_time(trained, today):
    hours = today.drop_attrs(deep=False).assign_coords(time=pd.date_range("2016-03-01", periods=4, freq="h"))
    with pytest.raises(InputError, match="1 hours apart"):
        with_target(trained, period_hours=24.0).check_like_training(joined(*(hours.isel(time=n) for n in range(4))))
    peaks = [np.zeros(9), *trained.summary.least_peaks[1:]]  # As if training had had one dry time.
    model = dataclasses.replace(trained, summary=dataclasses.replace(trained.summary, least_peaks=peaks))
    with pytest.raises(InputError, match="units are most likely wrong"):
        model.check_like_training(joined(*(scaled(today, "cp", 1e-3).isel(time=n) for n in range(4))))


def test_files_of_one_time_are_told_apart_by_their_leads_and_members(today):
    assert joined(*(today.assign_coords(lead_time=lead) for lead in (24, 48))).leads.tolist() == [172800, 86400] * 4
    with pytest.raises(InputError, match="members 1 and 2"):
        joined(today.assign_coords(number=1), today.assign(realization=2).assign_coords(number=0))


def test_cells_of_another_size_are_refused(trained, today):
    def stretched(factor):
        names = "lat", "lon", "lat_coarse", "lon_coarse"
        return today.assign_coords({n: today[n].mean() + factor * (today[n] - today[n].mean()) for n in names})

    assert_refused_unless_allowed(trained, stretched(10), "km across")
    members_of(trained, stretched(1.2))


@pytest.mark.parametrize(("years", "is_refused"), [(1, False), (2, True)])
def test_july_is_refused_by_a_model_of_winters(trained, weather, today, years, is_refused):
    dates = [pd.date_range(f"{2010 + year}-12-01", periods=20, freq="4D") for year in range(years)]
    winters = as_region(weather.isel(time=slice(20 * years)).assign_coords(time=np.concatenate(dates)))
    sizes = magnitudes(winters.predictors(trained.schema.predictors))
    model = dataclasses.replace(trained, summary=summarise_training([winters], [sizes]))

    def on(day):
        return today.isel(time=[0]).assign_coords(time=[np.datetime64(day, "ns")])

    members_of(model, on("2031-04-01"))  # 45 days after 15 February.
    for day in "2031-04-02", "2031-07-15":
        assert_refused_unless_allowed(model, on(day), "season") if is_refused else members_of(model, on(day))


def test_a_stored_model_skips_the_checks_for_which_it_lacks_the_facts(model, inputs):
    inputs["cape"][1, :2] = np.nan
    assert members_of(model, scaled(inputs, "precipitation_coarse", 1e-3)).notnull().all()


def test_a_stored_model_whose_units_were_misread_in_training_is_refused(model, inputs):
    with pytest.raises(InputError, match="Train it again"):
        with_target(model, units="mm 3h-1").sample(inputs, 1)


def test_an_adjustment_is_not_applied_to_a_future_file_of_another_gcm(finished, trained, weather, tmp_path):
    fields = trained.schema.predictors
    weather = weather.assign_coords(time=pd.date_range("2015", periods=40, freq="10D"))
    past = as_region(weather.assign_attrs(source_id="MPI-ESM1-2-LR", source="MPI-ESM1.2-LR (2017) historical"))
    adjustment = dataclasses.replace(fit_adjustment(past, as_region(weather), fields), region="coast")
    storage.save_adjustment(adjustment, "gcm", shutil.copytree(finished / "model", tmp_path / "model"))
    model, future = cgan_jax.load(tmp_path), weather.assign_coords(time=weather["time"] + 30_000 * DAY)
    members_of(model, future.assign_attrs(source_id="MPI-ESM1-2-LR", source="ssp585"), adjust="gcm")
    for key in "source_id", "source", "driving_model_id":
        with pytest.raises(InputError, match=r"MPI-ESM1.2-LR.*CanESM5"):
            model.sample(future.assign_attrs({key: "CanESM5"}), 1, adjust="gcm")


@pytest.mark.parametrize("name", ["precipitation_coarse", "tp"])
def test_a_target_that_is_a_day_late_does_not_train(weather, tmp_path, capsys, name):
    weather = weather.rename(precipitation_coarse=name)
    daily = weather.assign_coords(time=pd.date_range("2016-01-01", periods=40)).assign_attrs(period_hours=24)
    daily.assign(precipitation=daily["precipitation"].roll(time=1)).to_netcdf(tmp_path / "late.nc")
    command = *TINY, f"--config.data.paths={tmp_path}/late.nc", f"--workdir={tmp_path}/run"
    assert run(*command) == 1 and "24 hours earlier" in (error := capsys.readouterr().err)
    assert run(*command, *flags_in(error), "--dry-run") == 0


def test_the_command_names_the_option_that_allows_an_input(finished, today, tmp_path, capsys):
    scaled(today, "elevation", 2).to_netcdf(tmp_path / "today.nc")
    command = f"--workdir={finished}", f"--inputs={tmp_path}/today.nc", f"--output={tmp_path}/rain.nc"
    assert run(*command) == 1 and not (tmp_path / "rain.nc").exists()
    assert run(*command, *flags_in(capsys.readouterr().err)) == 0
