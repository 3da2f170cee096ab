"""Files as xarray, CDO and NCO write them give the same values, and the same forecast, as clean ones."""

import shutil
import subprocess

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import cgan_jax
from downscaling import InputError
from downscaling.data.paired import as_paired, is_paired
from downscaling.data.region import open_regions
from tests import forms
from tests.forms import BACKWARDS, FORMS
from tests.helpers import STORED, TINY, as_region, run

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata", "ignore::zarr.errors.UnstableSpecificationWarning"
)
STATIC = ["elevation", "land_fraction"]


def assert_same_values(paths, clean, tolerance=1e-6):
    (region,) = open_regions(paths)
    fields = {"precipitation_coarse": "mm/h", "sp": "Pa", "u700": "m/s"}
    assert list(region.static_units) == STATIC and len(region.predictor_units) == 9
    assert len(region.case_labels) == 1 and region.grid.matches(as_region(clean).grid)
    np.testing.assert_array_equal(region.times(), clean["time"])
    found = {"precipitation": region.targets()[:, 0], "elevation": region.read_static({"elevation": "m"})[..., 0]}
    found |= dict(zip(fields, np.moveaxis(region.predictors(fields)[:, 0], -1, 0), strict=True))
    for name, values in found.items():
        np.testing.assert_allclose(values, clean[name], 0, tolerance * float(abs(clean[name]).max()))
    return region


def assert_same_forecast(forecast, times=slice(None)):
    expected = xr.load_dataset(STORED / "forecast.nc")["precipitation"].isel(time=times)
    rain = forecast["precipitation"].sortby(["lat", "lon"])
    assert rain.dims == expected.dims
    for name in "time", "lat", "lon":
        np.testing.assert_array_equal(rain[name], expected[name])
    np.testing.assert_allclose(rain, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_gives_the_same_values(weather, form, tmp_path):
    FORMS[form](weather.copy(deep=True)).to_netcdf(tmp_path / "form.nc")
    assert_same_values([tmp_path / "form.nc"], weather)
    assert is_paired(tmp_path / "form.nc")


@pytest.mark.parametrize(
    "form",
    [name for name in FORMS if not any(w in name for w in ("2-D", "NaN", "projected", "metres", "lead", "starts"))],
)
def test_every_form_of_inputs_gives_the_same_forecast(model, inputs, form):
    inputs["precipitation"] = inputs["cp"].isel(y_coarse=0, x_coarse=0, drop=True) * inputs["land_fraction"]
    inputs["precipitation"].attrs["units"] = "mm/h"
    assert_same_forecast(model.sample(FORMS[form](inputs).drop_vars("precipitation"), 3, 7))


@given(st.data())
def test_forms_combine(_weather, data):
    changed = _weather.isel(time=slice(3))
    changed = changed.isel({dim: BACKWARDS for dim in changed.dims if data.draw(st.booleans())})
    names = data.draw(st.permutations([("lat", "lon"), ("latitude", "longitude"), ("lat_2", "lon_2"), ("y", "x")]))
    changed = forms.on_own_dims(changed, *names[:2]).rename(time=data.draw(st.sampled_from(["t", "valid_time"])))
    region = as_region(changed.transpose(*data.draw(st.permutations(list(changed.dims)))))
    np.testing.assert_array_equal(region.targets()[:, 0], _weather["precipitation"][:3])
    np.testing.assert_array_equal(region.predictors({"sp": "Pa"})[:, 0, ..., 0], _weather["sp"][:3])


@pytest.mark.parametrize(
    "write",
    [
        lambda d, path: d.to_netcdf(path, format="NETCDF3_CLASSIC"),
        lambda d, path: d.to_netcdf(path, format="NETCDF3_64BIT_DATA", engine="netcdf4", unlimited_dims=["time"]),
        lambda d, path: d.to_zarr(path, zarr_format=2),
        lambda d, path: d.to_zarr(path, zarr_format=3, consolidated=False),
    ],
    ids=["NetCDF3", "CDF5", "Zarr 2", "Zarr 3"],
)
def test_packed_files_give_the_same_values_and_the_same_dry_cells(weather, write, tmp_path):
    write(forms.packed(weather.copy(deep=True)), tmp_path / "packed")
    region = assert_same_values([tmp_path / "packed"], weather, tolerance=1e-5)
    assert (region.targets()[:, 0][weather["precipitation"] == 0] == 0).all()
    assert region.predictors({"precipitation_coarse": "mm/h"}).min() >= 0


def test_a_missing_value_of_another_type_marks_gaps(weather, tmp_path):
    forms.with_missing_value(weather).to_netcdf(tmp_path / "marked.nc")
    assert_same_values([tmp_path / "marked.nc"], weather)


def test_files_that_overlap_in_time_are_joined_if_they_agree(weather, tmp_path):
    forms.packed(weather.isel(time=slice(20, None)).copy(deep=True)).to_netcdf(tmp_path / "late.nc")
    weather.isel(time=slice(25)).to_netcdf(tmp_path / "early.nc")
    assert_same_values([tmp_path / "late.nc", tmp_path / "early.nc"], weather, tolerance=1e-5)
    weather["sp"][22, 0, 0] += 50
    weather.isel(time=slice(25)).to_netcdf(tmp_path / "other.nc")
    with pytest.raises(InputError, match=r"01-29T10:00:00 comes twice in .*other.nc and .*late.nc.*'sp'"):
        open_regions([tmp_path / "late.nc", tmp_path / "other.nc"])


def test_longitudes_sorted_from_0_to_360_are_joined_at_greenwich(weather):
    across = weather.assign_coords({name: (weather[name] + 76.96) % 360 for name in ("lon", "lon_coarse")})
    region = as_region(across.sortby(["lon", "lon_coarse"]))
    np.testing.assert_array_equal(region.targets()[:, 0], weather["precipitation"])


@pytest.mark.parametrize("time", [slice(None), 3])
def test_fields_on_one_grid_have_a_factor_of_1(weather, time):
    rain = weather["precipitation"].isel(time=time, y=BACKWARDS)
    fields = {
        "precipitation": rain,
        "wind": rain + 1,
        "still": xr.ones_like(rain),
        "elevation": weather["elevation"][::-1],
    }
    region = as_region(xr.Dataset(fields).swap_dims(y="lat", x="lon"))
    assert (region.grid.factor, list(region.predictor_units), list(region.static_units)) == (
        1,
        ["still", "wind"],
        ["elevation"],
    )
    np.testing.assert_array_equal(region.predictors(region.predictor_units)[..., 1], region.targets() + 1)
    np.testing.assert_array_equal(region.targets().squeeze(), weather["precipitation"][time])


def as_era5(inputs):
    coarse = inputs.drop_dims(["y", "x"]).swap_dims(y_coarse="lat_coarse", x_coarse="lon_coarse")
    coarse = coarse.rename(lat_coarse="latitude", lon_coarse="longitude").isel(latitude=BACKWARDS)
    return coarse.assign_coords(longitude=(coarse["longitude"] % 360).astype("f4"), number=0, expver="0001")


@pytest.mark.parametrize(
    ("change", "times"),
    [
        (lambda d: as_era5(d).rename(time="valid_time"), slice(None)),
        (lambda d: as_era5(d).rename(time="valid_time").isel(valid_time=2), [2]),
        (lambda d: d.isel(time=2).reset_coords(), [2]),
        (
            lambda d: d.drop_dims(["y", "x"]).rename(y_coarse="y", x_coarse="x", lat_coarse="lat", lon_coarse="lon"),
            slice(None),
        ),
    ],
    ids=[
        "ERA5",
        "one time of it",
        "time as a variable",
        "y and x",
    ],
)
def test_inputs_with_the_coarse_grid_alone_or_a_single_time(model, inputs, change, times):
    assert_same_forecast(model.sample(change(inputs), 3, 7), times)


def test_a_dataset_that_was_opened_undecoded_is_decoded(model, inputs, tmp_path):
    inputs["sp"].encoding = {"dtype": "i4", "scale_factor": 0.001, "add_offset": 9e4, "_FillValue": -1}
    inputs.to_netcdf(tmp_path / "inputs.nc")
    assert_same_forecast(model.sample(xr.load_dataset(tmp_path / "inputs.nc", decode_cf=False), 3, 7))


def test_an_ensemble_of_inputs_is_known_by_its_usual_names(inputs):
    assert as_paired(as_era5(inputs).drop_vars("number").expand_dims(number=[3, 5]), "a", 2).case_labels == [
        (0, "3"),
        (0, "5"),
    ]


def test_the_command_takes_a_pattern_and_zarrs_own_attributes(inputs, tmp_path):
    inputs["lat"].attrs |= {"is_regular": True, "origin": {"datum": None}}
    for number, times in enumerate([[3, 0], [1, 2]]):
        inputs.isel(time=times).drop_encoding().to_zarr(tmp_path / f"part{number}.zarr")
    flags = "--config.seed=7", "--config.sample.members=3", f"--output={tmp_path}/rain.nc"
    assert run(f"--workdir={STORED}/model", f"--inputs={tmp_path}/part*.zarr", *flags) == 0
    assert_same_forecast(xr.load_dataset(tmp_path / "rain.nc"))


@pytest.mark.parametrize(
    "commands",
    [
        "cdo -f nc merge coarse.nc -invertlat fine.nc out.nc",
        "cdo -f nc4 -z zip -b F64 -setmissval,-9e33 -merge fine.nc coarse.nc all.nc && cdo splitmon all.nc out",
        "ncks -A coarse.nc fine.nc && ncpdq -a time,lon,-lat fine.nc all.nc && ncks -3 --mk_rec_dmn time all.nc out.nc",
    ],
)
def test_what_cdo_and_nco_write_gives_the_same_values(weather, commands, tmp_path):
    if not shutil.which(tool := commands.split()[0]):
        pytest.skip(f"{tool} is not on the PATH")
    named = forms.on_own_dims(weather, coarse=("latitude", "longitude"))
    named.drop_dims(["lat", "lon"]).to_netcdf(tmp_path / "coarse.nc")
    named.drop_dims(["latitude", "longitude"]).to_netcdf(tmp_path / "fine.nc")
    subprocess.run(commands, shell=True, cwd=tmp_path, check=True, capture_output=True)
    assert_same_values(sorted(tmp_path.glob("out*.nc")), weather)


def test_a_run_on_an_ordinary_file_ends_with_the_model_and_scores_of_a_clean_one(finished, weather, tmp_path):
    written = forms.merged_with_era5(weather).isel(lat=BACKWARDS).transpose("longitude", ...)
    for name, times in ("coast", slice(22)), ("coast_later", slice(20, None)):
        part = written.isel(time=times)
        part.sel(valid_time=part["time"].values).to_netcdf(tmp_path / f"{name}.nc", format="NETCDF3_64BIT")
    assert run(*TINY, f"--config.data.paths={tmp_path}/coast*.nc", f"--workdir={tmp_path}/run") == 0
    assert cgan_jax.load(tmp_path / "run").fingerprint == cgan_jax.load(finished).fingerprint
    assert (tmp_path / "run/scores.csv").read_text() == (finished / "scores.csv").read_text()


def test_a_fine_field_that_changes_among_files_of_one_time_is_not_static(weather, tmp_path):
    weather = weather.assign(spread=weather["precipitation"] + 1).isel(time=slice(5))
    for name, times in ("a", [0]), ("b", [1]), ("c", [2, 3, 4]):
        weather.isel(time=times).to_netcdf(tmp_path / f"{name}.nc")
    assert_same_values(sorted(tmp_path.glob("*.nc")), weather)
    assert_same_values(sorted(tmp_path.glob("[ab].nc")), weather.isel(time=slice(2)))


def test_files_that_were_packed_apart_may_share_an_all_but_dry_time(weather, tmp_path):
    weather["precipitation"][20] *= 1e-3
    for name, times in ("early", slice(21)), ("late", slice(20, None)):
        forms.packed(weather.isel(time=times).copy(deep=True)).to_netcdf(tmp_path / f"{name}.nc")
    assert_same_values(sorted(tmp_path.glob("*.nc")), weather, tolerance=2e-5)  # A step.


def test_a_mean_with_bounds_of_no_length_is_no_snapshot(weather):
    daily = forms.with_bounds(forms.in_units(weather, "precipitation", "mm/day", 24), 0)
    assert as_region(daily).target.implied_period == 0
    daily["precipitation"].attrs["cell_methods"] = "time: mean"
    assert as_region(daily).target.implied_period == 24


def test_times_with_a_zone_are_taken_in_utc(model, inputs):
    zoned = inputs.indexes["time"].tz_localize("UTC").tz_convert("Africa/Nairobi")
    assert_same_forecast(model.sample(inputs.assign_coords(time=zoned), 3, 7))


def test_a_folder_may_have_a_comma_in_its_name(finished, weather_file, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "Leeds, UK"))
    shutil.copy(weather_file, "coast.nc")
    for paths in ["--config.data.paths=coast.nc"], [], [f"--config.data.paths={tmp_path}/Leeds, UK/coast.nc"]:
        assert run("--workdir=.", "--mode=sample", *paths) == 0
