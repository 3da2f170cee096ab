"""Forecasts from a stored model."""

import dataclasses
import shutil
import tracemalloc

import numpy as np
import pytest
import xarray as xr

import cgan_jax
from benchmarks.timing import compilations
from downscaling import InputError
from downscaling.data.paired import as_paired
from downscaling.data.region import join
from downscaling.errors import Diverged
from downscaling.forecasting.members import MemberProgram
from downscaling.forecasting.writing import Share, write_forecast
from tests.helpers import ROOT, STORED, as_region, assert_stored_members, run, with_target

BACKWARDS = slice(None, None, -1)


@pytest.fixture
def expected():
    return xr.load_dataset(STORED / "forecast.nc")["precipitation"]


def assert_same_members(forecast, expected):
    assert_stored_members(forecast["precipitation"], expected)


def test_a_forecast_says_what_it_is(model, inputs):
    forecast = model.sample(inputs, members=3, seed=7)
    assert forecast["precipitation"].dims == ("time", "member", "y", "x")
    assert forecast["precipitation"].attrs["units"] == "mm/h" and "too little spread" in forecast.attrs["comment"]


def test_a_member_depends_on_its_seed_time_and_number_alone(model, inputs, expected):
    assert_same_members(model.sample(inputs, 70, 7).isel(member=slice(3)), expected)
    assert_same_members(model.sample(inputs.isel(time=2), 1, 7), expected.isel(time=[2], member=[0]))
    later = inputs.assign_coords(time=inputs["time"] + np.timedelta64(1, "m"))
    for other in model.sample(inputs, 3, 8), model.sample(later, 3, 7), expected.roll(member=1).to_dataset():
        assert np.abs(other["precipitation"].values / expected.values - 1).mean() > 0.01


def test_other_numbers_of_dates_and_members_compile_nothing(model, inputs):
    model.sample(inputs, 3)
    with compilations() as compiled:
        for dates, members in (1, 1), (2, 70), (3, 2):
            cgan_jax.load(STORED).sample(inputs.isel(time=slice(dates)), members)
    assert not compiled


def test_inputs_are_taken_by_name_unit_and_direction(model, inputs, expected):
    inputs["sp"] = (inputs["sp"] / 100).assign_attrs(units="hPa")
    changed = inputs[list(inputs)[::-1]].isel(y=BACKWARDS, x_coarse=BACKWARDS).transpose("x_coarse", ...)
    assert_same_members(model.sample(changed, 3, 7), expected.isel(y=BACKWARDS))


def test_on_a_training_grid_the_model_brings_its_own_static_fields(model, inputs, expected):
    assert_same_members(model.sample(inputs.drop_dims(["y", "x"]), 3, 7), expected)
    assert_same_members(model.sample(inputs.drop_vars("elevation"), 3, 7), expected)


def test_a_new_region_is_accepted_with_static_fields_and_refused_without(model, inputs):
    region = inputs.isel(y=slice(6), y_coarse=slice(3))
    assert model.sample(region, 2, 0)["precipitation"].shape == (4, 2, 6, 12)
    moved = inputs.assign_coords(lat=inputs["lat"] + 1, lat_coarse=inputs["lat_coarse"] + 1)
    with pytest.raises(InputError, match="elevation"):
        model.sample(moved.drop_vars("elevation"), 2, 0)


def test_leads_and_input_members_pass_through_each_with_its_own_noise(model, inputs):
    leads = xr.DataArray([6, 12], dims="lead_time", attrs={"units": "hours"})
    inputs["cp"] = inputs["cp"].expand_dims(input_member=[1, 2, 3])
    inputs["cape"] = inputs["cape"].expand_dims(lead_time=2)
    inputs = inputs.assign_coords(lead_time=leads)
    rain = model.sample(inputs, 2, 0)["precipitation"]
    assert rain.dims == ("time", "lead_time", "input_member", "member", "y", "x")
    assert len(np.unique(rain[0, ..., 0, 0])) == 2 * 3 * 2
    one = inputs.sel(lead_time=12, input_member=[2]).assign_coords(lead_time=np.timedelta64(720, "m"))
    np.testing.assert_allclose(model.sample(one, 2, 0)["precipitation"][:, 0], rain[:, 1, 1], rtol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.drop_vars("cape"), "lacks.*cape"),
        (lambda d: d.assign(sp=d["sp"].assign_attrs(units="hPa")), "'sp'.*Check its units"),
        (lambda d: d.assign(sp=d["sp"].assign_attrs(units="K")), "'sp'.*cannot be converted"),
        (lambda d: d.assign(tcwv=d["tcwv"].where(d["time"] != d["time"][1])), "'tcwv'.*missing everywhere"),
        (lambda d: d.assign_attrs(period_hours=24), "period of 24 hours"),
        (lambda d: d.isel(y=slice(None, None, 2), x=slice(None, None, 2)), "factor of 1"),
        (lambda d: d.assign(tcwv=d["tcwv"].where(d["tcwv"] < d["tcwv"].max(), np.inf)), "'tcwv'.*_FillValue"),
        (lambda d: d.assign(cape=d["cape"].where(d["cape"] < d["cape"].max(), 9999)), "'cape'.*9999"),
        (lambda d: d.assign(sp=d["sp"].assign_attrs(units="hPa") / 1e4), "'sp'"),
        (lambda d: d.drop_vars("time"), "a date for each"),
        (lambda d: d.isel(time=[]), "has no times"),
        (lambda d: d.expand_dims(input_member=[1, 1]), "each of its input_member once"),
        (lambda d: d.assign(cp=d["cp"].expand_dims(lead_time=["soon"])), "Cannot make sense"),
        (lambda d: d.drop_dims(["y", "x"]).isel(y_coarse=np.arange(10) // 2, x_coarse=np.arange(12) // 2), "fine grid"),
        (lambda d: d.assign_coords(step=np.timedelta64(1, "D")), "when a forecast starts or when it is valid"),
        (lambda d: d.rename(time="init_time"), "nothing says when it is valid"),
        (lambda d: d.rename(time="init_time").assign_coords(step=24), "'step'.*no units"),
        (lambda d: d.assign(sp=d["sp"].expand_dims(expver=[1, 5])), "'sp'.*'expver'"),
        (lambda d: d["cp"], "Give a Dataset"),
    ],
)
def test_unsuitable_inputs_are_refused(model, inputs, change, message):
    with pytest.raises(InputError, match=message):
        model.sample(change(inputs), 2, 0)


def test_the_command_needs_the_model_folder_alone_and_overwrites_only_its_own_file(inputs, expected, tmp_path, capsys):
    shutil.copytree(STORED / "model", tmp_path / "model")
    inputs.convert_calendar("noleap").to_netcdf(tmp_path / "inputs.nc")
    command = f"--workdir={tmp_path}", "--mode=sample", f"--inputs={tmp_path}/inputs.nc", "--config.seed=7"
    for members, status in (3, 0), (3, 0), (5, 1):
        assert run(*command, f"--output={tmp_path}/new/rain.nc", f"--config.sample.members={members}") == status
    assert_same_members(xr.load_dataset(tmp_path / "new/rain.nc"), expected.convert_calendar("noleap"))
    before = (tmp_path / "inputs.nc").read_bytes()
    assert run(*command, f"--output={tmp_path}/inputs.nc") == 1
    assert "exists" in capsys.readouterr().err and (tmp_path / "inputs.nc").read_bytes() == before


def test_a_forecast_that_fails_leaves_no_file(model, inputs, tmp_path):
    region = join("inputs", [as_paired(inputs, "inputs")])
    params = model.weights["params"]
    broken = {"params": params | {"output": params["output"] | {"bias": np.full(1, np.nan, np.float32)}}}
    with pytest.raises(Diverged):
        write_forecast(tmp_path / "rain.nc", dataclasses.replace(model, weights=broken), region, 2, 0, "mm/h", {})
    assert not (tmp_path / "rain.nc").exists()


def test_a_file_is_written_as_its_members_are_made(model, inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(MemberProgram, "_sizes", lambda *_: (3, 16))  # Small calls, as on a large grid.
    region = join("inputs", [as_paired(inputs, "inputs")])
    domain, peaks = model.check(region), []
    for members in 32, 128, 1280:  # The first compiles.
        tracemalloc.start()
        write_forecast(tmp_path / "rain.nc", model, region, members, 0, "mm/h", {})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 0.25 * 1280 * inputs.sizes["time"] * domain.static[..., 0].nbytes


def test_forecasts_are_in_the_units_of_the_models_target(model, inputs, expected):
    forecast = with_target(model, units="mm/day").sample(inputs, 3, 7)
    assert_same_members(forecast, expected * 24)


def test_a_model_of_rain_per_day_with_no_stated_period_refuses_hourly_inputs(model, inputs):
    with pytest.raises(InputError, match="trained on 24"):
        with_target(model, units="mm/day", period_hours=None).sample(inputs, 1, 0)


def test_a_grid_mapping_is_carried_over(model, inputs):
    inputs["pole"] = xr.DataArray(np.bytes_(b" "), attrs={"grid_mapping_name": "rotated_latitude_longitude"})
    forecast = model.sample(inputs, 1, 0)
    assert forecast[forecast["precipitation"].attrs["grid_mapping"]].attrs.items() >= inputs["pole"].attrs.items()


@pytest.mark.parametrize("name", ["elevation", "tclw"])
def test_times_that_were_drawn_from_other_inputs_are_not_taken_up(model, inputs, name, tmp_path):
    write_forecast(tmp_path / "rain.nc", model, as_region(inputs), 2, 0, "mm/h", {}, Share(0, 2))
    inputs[name].values *= 2
    write_forecast(tmp_path / "rain.nc", model, as_region(inputs), 2, 0, "mm/h", {})
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "rain.nc"), model.sample(inputs, 2, 0, allow="static"))


def test_a_location_map_knows_its_grid_by_the_coordinates_of_either_cells():
    stored = ROOT / "tests/fixtures/format-1-tapered"
    grid = cgan_jax.load(stored).domains["coast"].grid
    fine_only = dataclasses.replace(grid, coords=grid.coords.drop_vars(["lat_coarse", "lon_coarse"]))
    coarse = xr.load_dataset(stored / "inputs.nc").drop_dims(["y", "x"])
    moved = (coarse.assign_coords(lon_coarse=coarse["lon_coarse"] + cells * 0.02) for cells in (0, 1))
    assert [fine_only.matches(as_paired(one, "inputs", 2).grid) for one in moved] == [True, False]
