"""Whole runs of the emulator on a tiny synthetic climate."""

import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import diffusion_jax
import verification
from diffusion_jax.family import DIFFUSION
from diffusion_jax.main import main
from downscaling import InputError, config
from downscaling.data import synthetic_climate
from downscaling.experiment.workdir import Workdir
from downscaling.forecasting.model import Model
from tests.helpers import ROOT

CORNER = {"y": slice(6), "x": slice(8), "y_coarse": slice(6), "x_coarse": slice(8)}
TINY = {
    "model.features": 8,
    "model.multipliers": 1,
    "model.blocks": 1,
    "model.preconditioning": "edm",
    "model.head_convolutions": 1,
    "model.dropout": 0,
    "data.scaling": "standard",
    "optimizer.rate": 0.01,
    "optimizer.warmup_steps": 10,
    "train.steps": 300,
    "train.checkpoints": 1,
    "sampler.steps": 8,
    "sample.members": 4,
    "gcm.members": 2,
    "evaluate.figures": "none",
}


def run(*arguments):
    return main([str(argument) for argument in arguments])


def with_a_constant(dataset):
    """And that is NaN over the sea."""
    return dataset.assign(still=xr.ones_like(dataset["vo850"]).where(dataset["x_coarse"] > 1))


def start(folder):
    """Two runs with their own rain, some of it dry or never observed, and a GCM in another calendar."""
    first = with_a_constant(synthetic_climate.make_run(360).isel(CORNER))
    first["precipitation"][5::60], first["precipitation"][6::60] = 0.0, np.nan
    paired = xr.concat([first, first.roll(time=120)], "input_member")
    paired["precipitation"][..., :2, :3] = np.nan
    paired.to_netcdf(folder / "uplands.nc")
    gcm = with_a_constant(synthetic_climate.make_gcm(360).isel(CORNER)).convert_calendar("noleap", align_on="date")
    gcm.to_netcdf(folder / "gcm.nc")
    options = TINY | {
        "data.predictors": "vo850,still",
        "data.paths": folder / "uplands.nc",
        "gcm.paths": folder / "gcm.nc",
    }
    flags = [f"--config.{name}={value}" for name, value in options.items()]
    return run(f"--config={ROOT}/configs/ukcp18.py", f"--workdir={folder}/run", *flags)


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulated")
    assert start(folder) == 0
    return folder


@pytest.fixture
def gcm(emulated):
    return xr.load_dataset(emulated / "gcm.nc")


def rain(path):
    return xr.load_dataset(path)["precipitation"]


def test_the_model_learns_and_each_run_is_scored_against_its_own_rain(emulated):
    forecast, scores = rain(emulated / "run/forecasts/uplands.nc"), pd.read_csv(emulated / "run/scores.csv")
    crps = scores[scores["metric"] == "crps"].set_index("model")["value"]
    obs = rain(emulated / "uplands.nc").sel(time=forecast["time"]).transpose("time", ...)
    assert forecast.dims == ("time", "input_member", "member", "y", "x") and forecast["time"].dt.calendar == "360_day"
    assert crps["diffusion"] == pytest.approx(np.nanmean(verification.crps(forecast.values, obs.values, axis=2)), 1e-4)
    assert max(crps["diffusion"], crps["ablation"]) < 0.7 * crps["climatology"]


def test_rain_is_finite_and_never_negative_and_unmodelled_cells_are_marked(emulated):
    mapped = rain(emulated / "run/forecasts/uplands.nc")
    assert (mapped.notnull() == mapped["modelled"]).all() and mapped.min() == 0
    forecast = rain(emulated / "run/ablation/forecasts/uplands.nc")  # It has no location map.
    assert np.isfinite(forecast).all() and forecast.min() == 0
    np.testing.assert_array_equal(
        forecast["modelled"], rain(emulated / "uplands.nc").notnull().any(["time", "input_member"])
    )
    np.testing.assert_array_equal(forecast[..., 1, 0], forecast[..., 2, 0])


def test_the_report_compares_both_models_with_and_without_the_adjustment(emulated, tmp_path):
    table = pd.read_csv(emulated / "run/climate/scores.csv", index_col=["region", "model", "metric"])["value"]
    forecast = rain(emulated / "run/ablation/forecasts/uplands.nc")
    obs = rain(emulated / "uplands.nc").sel(time=forecast["time"])
    forecast = forecast.where(obs.notnull())
    expected = forecast.mean(["time", "input_member", "member"]) / obs.mean(["time", "input_member"]) - 1
    maps = xr.load_dataset(emulated / "run/climate/bias-uplands.nc")["bias"]
    np.testing.assert_allclose(maps.sel(source="ablation"), expected, atol=1e-4)
    assert table["uplands", "ablation", "rms_mean"] == pytest.approx(np.nanmean(expected**2) ** 0.5, rel=1e-3)
    adjusted, unadjusted = (table["uplands/gcm", f"diffusion_{kind}", "mean"] for kind in ("adjusted", "unadjusted"))
    assert unadjusted < adjusted - 0.2  # The GCM's storms are too weak.
    past, future = (rain(emulated / f"run/driven/gcm/adjusted-{p}.nc") for p in ("1980-1985", "2060-2065"))
    change = future.where(future["modelled"]).mean().item() / past.where(past["modelled"]).mean().item() - 1
    assert table["uplands/gcm/1980-1985_to_2060-2065", "diffusion_adjusted", "mean"] == pytest.approx(change, abs=1e-4)
    workdir = shutil.copytree(emulated / "run", tmp_path / "run")
    assert run(f"--workdir={workdir}", "--config.evaluate.figures=png", "--config.evaluate.baselines=zeros") == 0
    assert (workdir / "figures/uplands-gcm-bias.png").read_bytes().startswith(b"\x89PNG")
    page = (workdir / "report.html").read_text()
    assert "Driven by a GCM" in page and "From 1980-1985 to 2060-2065" in page and "location_channels=0" in page


def test_a_stored_adjustment_serves_a_future_file_on_another_machine(emulated, gcm, tmp_path):
    expected = rain(emulated / "run/driven/gcm/adjusted-2060-2065.nc")
    shutil.copytree(emulated / "run/model", tmp_path / "model")
    future = gcm.sel(time=expected["time"])
    future.to_netcdf(tmp_path / "future.nc")
    command = f"--workdir={tmp_path}", f"--inputs={tmp_path}/future.nc", "--config.sample.members=2"
    assert run(*command, f"--output={tmp_path}/rain.nc", "--adjust=gcm") == 0
    xr.testing.assert_allclose(rain(tmp_path / "rain.nc"), expected, atol=1e-3)
    in_memory = diffusion_jax.load(tmp_path).sample(future, 2, adjust="gcm")
    xr.testing.assert_allclose(in_memory["precipitation"], expected, atol=1e-3)
    assert "months" in in_memory.attrs["input_adjustment"]
    assert run(*command, f"--output={tmp_path}/other.nc", "--adjust=other") == 1


def test_an_adjustment_is_fitted_on_first_use_and_never_taken_for_another_gcms(emulated, gcm, tmp_path, capsys):
    workdir = shutil.copytree(emulated / "run", tmp_path / "run")
    gcm.assign(vo850=(2 * gcm["vo850"] + 1e-5).assign_attrs(units="s-1")).to_netcdf(tmp_path / "other.nc")
    command = f"--workdir={workdir}", f"--inputs={tmp_path}/other.nc", f"--output={tmp_path}/rain.nc"
    assert run(*command, "--adjust=gcm") == 1 and "another calendar or climate" in capsys.readouterr().err
    assert run(*command, "--adjust=other", "--config.sample.members=2") == 0
    expected = rain(workdir / "driven/gcm/adjusted-2020-2025.nc")  # A linear bias is undone whole.
    xr.testing.assert_allclose(rain(tmp_path / "rain.nc").sel(time=expected["time"]), expected, atol=0.01)
    assert sorted(diffusion_jax.load(workdir).adjustments) == ["gcm", "other"]


def test_another_sampler_replaces_the_forecasts_but_not_the_model(emulated, tmp_path):
    workdir = shutil.copytree(emulated / "run", tmp_path / "run")
    command = f"--workdir={workdir}", "--mode=sample", "--config.evaluate.ablation="
    assert run(*command) == 0 and (workdir / "report.html").exists()
    (workdir / "climate/mine.nc").write_text("mine")
    assert run(*command, "--config.sampler.steps=3", "--config.gcm.inputs=adjusted") == 0
    assert not list(workdir.glob("driven/gcm/unadjusted*"))
    assert "steps=3" in xr.load_dataset(workdir / "driven/gcm/adjusted-1980-1985.nc").attrs["sampler"]
    assert not (workdir / "report.html").exists() and [p.name for p in workdir.glob("climate/*")] == ["mine.nc"]
    saved = Workdir(workdir).saved_config(DIFFUSION)
    assert config.override(saved, {"sampler.method": "euler_maruyama"}).sections["sampler"].steps == 0


def test_a_gcms_climate_depends_neither_on_its_layout_nor_on_how_much_of_the_test_period_is_drawn(
    emulated, gcm, tmp_path
):
    workdir = shutil.copytree(emulated / "run", tmp_path / "run")
    gcm.drop_dims(["y", "x"]).isel(y_coarse=slice(None, None, -1)).to_netcdf(tmp_path / "gcm.nc")
    options = f"gcm.paths={tmp_path}/gcm.nc", "sample.times=20", "evaluate.ablation=", "gcm.inputs=adjusted"
    assert run(f"--workdir={workdir}", *(f"--config.{option}" for option in options)) == 0
    new, old = (xr.load_dataset(path / "climate/bias-uplands-gcm.nc")["bias"] for path in (workdir, emulated / "run"))
    xr.testing.assert_allclose(new, old.sel(source=new["source"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda d: d.assign_coords(lat=d["lat"] + 1, lat_coarse=d["lat_coarse"] + 1),
            "lat 53 to.*location map.*lat 52",
        ),
        (lambda d: d.isel(x=slice(7), x_coarse=slice(7)), "6x7 cells.*location map"),
        (lambda d: d.rename(vo850="vo"), "lacks.*vo850"),
        (lambda d: d.assign(vo850=d["vo850"].assign_attrs(units="m/s")), "'vo850'.*cannot be converted"),
    ],
)
def test_unsuitable_inputs_are_refused(emulated, gcm, change, message):
    with pytest.raises(InputError, match=message):
        diffusion_jax.load(emulated / "run").sample(change(gcm), 1)


def test_with_no_location_map_a_new_and_larger_region_is_sampled_in_windows(emulated):
    inputs = with_a_constant(synthetic_climate.make_run(30).isel(y=slice(13), y_coarse=slice(13)))
    forecast = diffusion_jax.load(emulated / "run/ablation").sample(inputs, 2)["precipitation"]
    assert forecast.shape == (30, 2, 13, 24) and "modelled" not in forecast.coords
    assert xr.corr(np.sqrt(forecast).mean("member"), np.sqrt(inputs["precipitation"])) > 0.7


def test_a_killed_job_goes_on_where_it_stopped(emulated, gcm, tmp_path, monkeypatch, capsys):
    command = f"--workdir={emulated}/run", f"--inputs={emulated}/gcm.nc", f"--output={tmp_path}/rain.nc"
    with subprocess.Popen([sys.executable, "-m", "diffusion_jax.main", *command]) as process:
        while not (logs := list(tmp_path.glob(".rain.nc.parts/*"))) or logs[0].stat().st_size < 100_000:
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    assert not (tmp_path / "rain.nc").exists()
    logs[0].write_bytes(logs[0].read_bytes()[:-9])  # As if in the middle of a write.
    blocks, drawn = Model.blocks, []
    monkeypatch.setattr(Model, "blocks", lambda *a: drawn.append(len(a[1])) or blocks(*a))
    assert run(*command, "--shares=2", "--share=1") == 0 and not (tmp_path / "rain.nc").exists()
    assert run(*command) == 0 and "Resuming" in capsys.readouterr().err
    assert drawn[0] == gcm.sizes["time"] // 2 and 0 < drawn[1] < drawn[0] - 16
    xr.testing.assert_equal(
        rain(tmp_path / "rain.nc"), diffusion_jax.load(emulated / "run").sample(gcm, 4)["precipitation"]
    )
    assert [path.name for path in tmp_path.iterdir()] == ["rain.nc"]


def test_the_papers_config_has_the_papers_settings():
    values = config.flatten(config.read_config(f"{ROOT}/configs/ukcp18.py", DIFFUSION).to_dict())
    published = {"train.steps": 100_000, "train.batch_size": 16, "optimizer.rate": 2e-4, "optimizer.warmup_steps": 5000}
    published |= {"model.features": 128, "model.location_channels": 8, "model.preconditioning": "sub_vp"}
    assert published.items() <= values.items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=configs/ukcp18.py"], "data/ukcp18_cpm.nc"),
        (["--config=configs/own_region.py"], "another model or command"),
        (["--config=configs/own_region_diffusion.py:gpu", "--config.sampler.method=ddim"], "dpm_solver"),
        (["--config=configs/ukcp18.py:demo", "--config.gcm.paths=none.nc"], "none.nc"),
        (["--config=configs/ukcp18.py:demo", "--config.evaluate.ablation=data.test=2000"], "tested in the same way"),
        (["--config=configs/ukcp18.py:demo", "--config.evaluate.ablation=model.multipliers=1,2,seed=x"], "seed"),
        (["--config=configs/ukcp18.py:demo", "--config.model.multipliers="], "1 to 8 numbers"),
    ],
)
def test_a_bad_config_is_refused_before_any_work(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run(*arguments) == 1 and message in capsys.readouterr().err and not list(tmp_path.iterdir())
