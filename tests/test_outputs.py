"""Forecast files say when and where they hold, in a form that other programs understand."""

import contextlib
import json

import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import xarray as xr
from compliance_checker.runner import CheckSuite, ComplianceChecker
from rasterio.warp import transform

import cgan_jax
import verification
from downscaling.cli.commands import main
from downscaling.data.paired import as_paired
from downscaling.forecasting.output import timeline_of
from downscaling.runtime import files
from downscaling.settings import ALLOWANCES
from tests.helpers import ROOT, STORED, TINY, as_region, run, with_target

DAYS = pd.date_range("2016-03-01", periods=5)
POLE = {"grid_north_pole_latitude": 39.25, "grid_north_pole_longitude": -162.0}
LAMBERT = pyproj.CRS("+proj=lcc +lat_1=45 +lat_2=55 +lat_0=50 +lon_0=10 +x_0=400000 +y_0=300000 +R=6371229")
ROTATED = pyproj.CRS("+proj=ob_tran +o_proj=longlat +o_lat_p=39.25 +lon_0=18 +R=6371229")


def forecast_file(inputs, folder, *flags, workdir=STORED / "model", name="rain.nc"):
    inputs.to_netcdf(folder / "inputs.nc")
    command = f"--workdir={workdir}", f"--inputs={folder}/inputs.nc", f"--output={folder / name}"
    assert run(*command, "--config.sample.members=3", *flags) == 0
    return folder / name


def on_grid(inputs, kind):
    """Returns the inputs on another kind of grid, and the longitudes and latitudes of their fine cells."""
    if kind == "regular":
        return inputs, np.meshgrid(inputs["lon"], inputs["lat"])
    step, unit = {
        "rotated": (0.01, "degrees"),
        "projected": (1000.0, "m"),
    }.get(kind, (1.0, "km"))
    y, x = step * (np.arange(10) + 3.5), step * (np.arange(12) - 2.5)
    crs, metres = (ROTATED, 1) if kind == "rotated" else (LAMBERT, 1000 / step)
    places = pyproj.Transformer.from_crs(crs, "+proj=longlat +R=6371229").transform(
        *np.meshgrid(x * metres, y * metres)
    )
    mapping = POLE | {"grid_mapping_name": "rotated_latitude_longitude"}
    if kind != "rotated":
        mapping = {key: value for key, value in LAMBERT.to_cf().items() if "name" not in key and key != "crs_wkt"}
        mapping |= {key: mapping[key] / metres for key in ("false_easting", "false_northing")}
        mapping |= {"grid_mapping_name": "lambert_conformal_conic"}
    mapping |= {"crs_wkt": LAMBERT.to_wkt()} if "WKT" in kind else {}
    axes = {"y": y, "x": x, "y_coarse": y.reshape(-1, 2).mean(1), "x_coarse": x.reshape(-1, 2).mean(1)}
    coords = {dim: (dim, values, {"units": unit}) for dim, values in axes.items()}
    inputs = inputs.drop_vars(["lat", "lon", "lat_coarse", "lon_coarse"]).assign_coords(coords)
    return inputs.assign(projection=((), np.int32(0), mapping)), places


def cf_errors(path):
    CheckSuite.load_all_available_checkers()
    report = path.with_suffix(".json")
    ComplianceChecker.run_checker(str(path), ["cf:1.8"], 0, "lenient", None, None, str(report), "json")
    return [text for result in json.loads(report.read_text())["cf:1.8"]["high_priorities"] for text in result["msgs"]]


@pytest.mark.filterwarnings("ignore")  # The checker's own.
@pytest.mark.parametrize("kind", ["regular", "rotated", "projected", "projected in km", "in km with a WKT in m"])
@pytest.mark.parametrize("variable", ["precipitation", "precipitation_mean"])
def test_gdal_and_a_cf_checker_accept_the_grid(inputs, tmp_path, kind, variable):
    inputs, (lon, lat) = on_grid(inputs, kind)
    inputs = inputs.assign_coords(lead_time=("time", [6, 12, 18, 24]))
    path = forecast_file(inputs, tmp_path, "--allow=cell-size", *["--products"] * (variable != "precipitation"))
    assert not cf_errors(path)
    with rasterio.open(f"netcdf:{path}:{variable}") as raster:
        field = raster.read(1)
        row, column = np.unravel_index(field.argmax(), field.shape)
        found = transform(raster.crs, "+proj=longlat +R=6371229", *np.transpose([raster.xy(row, column)]))
    first = xr.load_dataset(path)[variable].values.reshape(-1, 10, 12)[0]
    np.testing.assert_allclose(np.ravel(found), [lon.flat[first.argmax()], lat.flat[first.argmax()]], atol=1e-4)


def test_a_grid_that_has_only_a_wkt_keeps_its_place(model, inputs):
    inputs, places = on_grid(inputs, "projected")
    inputs["projection"].attrs = {"spatial_ref": LAMBERT.to_wkt()}
    rain = model.sample(inputs, 1)["precipitation"]
    assert pyproj.CRS(rain[rain.attrs["grid_mapping"]].attrs["crs_wkt"]) == LAMBERT
    np.testing.assert_allclose([rain["lon"], rain["lat"]], places, atol=1e-6)


def test_the_cells_of_a_rotated_grid_have_a_size(inputs):
    assert as_paired(on_grid(inputs, "rotated")[0], "inputs").grid.cell_size == pytest.approx(1.112)


def test_a_forecast_is_scored_against_the_days_that_it_is_for(model, inputs, tmp_path):
    """As CHIRPS is, the observations are stamped at the start of each day, and the forecast is at its end."""
    inputs = inputs.assign_coords(time=DAYS[1:]).assign_attrs(period_hours=24)
    inputs = inputs.assign(time_bnds=(("time", "side"), np.c_[DAYS[:-1], DAYS[1:]]))
    forecast = with_target(model, period_hours=24.0, units="mm/day").sample(inputs, 5)
    np.testing.assert_array_equal(forecast[forecast["time"].attrs["bounds"]], inputs["time_bnds"])
    forecast.to_netcdf(tmp_path / "rain.nc")
    members = forecast["precipitation"].values.astype(float)
    observed = np.minimum(0.8 * members[:, 0], 500)
    coords = {"time": DAYS[:-1], "latitude": inputs["lat"].values, "longitude": inputs["lon"].values}
    chirps = xr.Dataset({"precip": (tuple(coords), observed, {"units": "mm/day", "time_step": "day"})}, coords)
    chirps.to_netcdf(tmp_path / "chirps.nc")
    assert main(["score", f"{tmp_path}/rain.nc", f"{tmp_path}/chirps.nc", f"--output={tmp_path}/scores.csv"]) == 0
    crps = np.abs(members - observed[:, None]).mean() - np.abs(members[:, None] - members[:, :, None]).mean() / 2
    assert pd.read_csv(tmp_path / "scores.csv", index_col="metric").loc["crps", "value"] == pytest.approx(crps, 1e-4)


def test_a_map_is_labelled_with_its_window(inputs):
    inputs = inputs.assign_coords(time=DAYS[1:] + pd.Timedelta("6h"), lead_time=("time", [30] * 4))
    title = timeline_of(as_region(inputs.assign_attrs(period_hours=24))).title({"time": 0})
    assert title == "2016-03-01 06:00 to 2016-03-02 06:00\nlead 30 h"


def test_a_model_with_a_location_map_leaves_the_cells_blank_that_it_never_saw_observed(weather, tmp_path):
    weather["precipitation"] = weather["precipitation"].fillna(0)
    weather["precipitation"][:, :3] = np.nan
    weather.to_netcdf(tmp_path / "coast.nc")
    options = f"--config.data.paths={tmp_path}/coast.nc", "--config.model.location_channels=2", "--mode=train"
    assert run(*TINY, *options, "--config.train.steps=12", f"--workdir={tmp_path}/run") == 0
    model, today = cgan_jax.load(tmp_path / "run"), weather.isel(time=[0, 1])
    written = xr.load_dataset(forecast_file(today, tmp_path, workdir=tmp_path / "run"))
    products = model.products(today, 3)
    for field in written["precipitation"], model.sample(today, 3)["precipitation"], products["exceedance"]:
        assert field[..., :3, :].isnull().all() and field[..., 3:, :].notnull().all()
    everywhere = model.sample(today, 3, allow="unobserved-cells")["precipitation"]
    assert everywhere.notnull().all()
    np.testing.assert_allclose(everywhere[..., 3:, :], written["precipitation"][..., 3:, :], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["rain.tif", "rain.zarr", "rain.GRIB2"])
def test_an_output_never_has_the_name_of_another_format(tmp_path, capsys, name):
    assert run(f"--workdir={STORED}/model", f"--inputs={STORED}/inputs.nc", f"--output={tmp_path / name}") == 1
    assert f"--output={tmp_path}/rain.nc" in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["members", "products", "score"])
def test_a_file_that_another_job_finishes_just_before_the_lock_is_kept(tmp_path, monkeypatch, capsys, command):
    output, exclusively = tmp_path / ("out.csv" if command == "score" else "out.nc"), files.exclusively

    def start():
        if command == "score":
            return main(["score", f"{STORED}/forecast.nc", f"{STORED}/forecast.nc", f"--output={output}"])
        paths = f"--workdir={STORED}/model", f"--inputs={STORED}/inputs.nc", f"--output={output}"
        return run(*paths, *["--products"] * (command == "products"))

    with exclusively(output):
        assert start() == 1 and "Another job is writing" in capsys.readouterr().err

    @contextlib.contextmanager
    def after_another_job(path):
        path.write_text("Another job's.")
        with exclusively(path):
            yield

    monkeypatch.setattr(files, "exclusively", after_another_job)
    assert start() == 1 and "exists" in capsys.readouterr().err and output.read_text() == "Another job's."


def test_a_plain_score_finds_the_members_by_their_label():
    rng = np.random.default_rng(0)
    ensemble = xr.DataArray(rng.normal(size=(20, 20)) + np.arange(20)[:, None], dims=("time", "member"))
    obs = xr.DataArray(rng.normal(size=20) + np.arange(20), dims="time")
    expected = abs(ensemble - obs).mean() - abs(ensemble - ensemble.rename(member="other")).mean() / 2
    assert float(np.mean(verification.crps(ensemble, obs))) == pytest.approx(float(expected), rel=1e-5)
    with pytest.raises(ValueError, match="members along axis 0"):
        verification.crps(ensemble, obs, axis=0)
    with pytest.raises(ValueError, match="members along axis 0"):
        verification.crps(ensemble.rename(time="date", member="ens"), obs.values)


def test_the_manual_shows_all_that_can_be_allowed():
    page = (ROOT / "docs/forecasting.md").read_text()
    assert not [name for name in ALLOWANCES if f"`{name}`" not in page]
