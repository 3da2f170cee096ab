"""Whole runs of the command, on a tiny model."""

import csv
import dataclasses
import json
import shutil
import subprocess
import sys
import time
import types

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import cgan_jax
import verification
from downscaling.cli.commands import main as downscaling_main
from downscaling.settings import BASELINES
from downscaling.training.checkpoints import schedule
from tests.forms import awkward
from tests.helpers import ROOT, TINY, run


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def read_log(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def read_scores(path):
    return {(row["model"], row["metric"]): float(row["value"]) for row in csv.DictReader(path.read_text().splitlines())}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_the_scores_are_those_of_the_forecast_file_on_the_test_period(finished, weather):
    forecast, obs = xr.load_dataset(finished / "forecasts/coast.nc")["precipitation"], weather["precipitation"][32:]
    for name in "time", "lat", "lon":
        np.testing.assert_array_equal(forecast[name], obs[name])
    np.testing.assert_array_equal(forecast["time"], obs["time"])
    scores = read_scores(finished / "scores.csv")
    assert (finished / "scores.csv").read_text().startswith("model,region,metric,value,low,high\n")
    assert {model for model, _ in scores} == {"cgan", *BASELINES}
    expected = np.nanmean(verification.crps(forecast.values, obs.values, axis=1))
    assert scores["cgan", "crps"] == pytest.approx(expected, rel=1e-4)
    again = cgan_jax.load(finished).sample(weather.isel(time=slice(32, None)), members=5, seed=0)
    xr.testing.assert_allclose(again["precipitation"], forecast)


def test_the_report_says_that_the_weather_is_synthetic(finished):
    page = (finished / "report.html").read_text()
    assert "synthetic weather" in page and f"{read_scores(finished / 'scores.csv')['cgan', 'crps']:.3g}" in page
    assert "<img" not in page and not (finished / "figures").exists()


def test_the_papers_schedule_validates_33_checkpoints_from_the_last_third():
    saves = schedule(320_000, 100)
    assert list(saves) == list(range(3200, 320_001, 3200))
    assert [step for step in saves if saves[step]] == list(saves)[-33:]
    assert schedule(2, 100) == {1: False, 2: True} and schedule(7, 1) == {7: True}


def test_the_model_is_the_checkpoint_with_the_best_validation_scores(finished, weather):
    validated = {row["step"]: row for row in read_log(finished) if "validation_crps" in row}
    best = min(validated, key=lambda n: validated[n]["validation_crps"] * (1 + validated[n]["validation_ralsd"] / 100))
    model = dataclasses.replace(cgan_jax.load(finished), calibration=None)  # That is fitted afterwards.
    assert list(validated) == [18, 20, 22, 24] and model.history["chosen_step"] == best
    period = weather.isel(time=slice(28, 32))
    members = model.sample(
        period, json.loads((finished / "config.json").read_text())["config"]["train"]["validation_members"], 0
    )
    score = np.nanmean(
        verification.crps(members["precipitation"].values, period["precipitation"].values, axis=1, fair=True)
    )
    assert score == pytest.approx(validated[best]["validation_crps"], rel=1e-4)


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(finished, weather_file, tmp_path):
    arguments = *TINY, f"--config.data.paths={weather_file}", f"--workdir={tmp_path}"
    with subprocess.Popen([sys.executable, "-m", "cgan_jax.main", *arguments]) as process:
        while not (tmp_path / "checkpoints/6").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "model").exists()
    assert run(*arguments) == 0
    assert cgan_jax.load(tmp_path).fingerprint == cgan_jax.load(finished).fingerprint
    for row, expected in zip(read_log(tmp_path), read_log(finished), strict=True):
        assert all(row[name] == expected[name] for name in expected if "second" not in name)


def test_a_work_directory_of_format_1_resumes(tmp_path):
    workdir = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "run")
    assert (
        run(
            f"--workdir={workdir}", f"--config.data.paths={workdir}/coast.nc", "--config.train.steps=26", "--mode=train"
        )
        == 0
    )
    assert [row["step"] for row in read_log(workdir)] == [25, 26]


def test_training_never_reads_the_test_period(finished, weather, tmp_path, capsys):
    for name in "precipitation", "cape":
        weather[name][32:] = -np.inf  # Reading it would be an error.
    weather.to_netcdf(tmp_path / "coast.nc")
    workdir = tmp_path / "run"
    assert run(*TINY, f"--config.data.paths={tmp_path}/coast.nc", f"--workdir={workdir}", "--mode=train") == 0
    assert cgan_jax.load(workdir).fingerprint == cgan_jax.load(finished).fingerprint
    assert "quantile_mapping" in capsys.readouterr().out and ("bilinear", "crps") in read_scores(
        workdir / "validation/scores.csv"
    )
    assert not (workdir / "scores.csv").exists() and not (workdir / "forecasts").exists()


def test_a_saved_experiment_goes_on_with_more_members_or_steps(copy):
    forecast = copy / "forecasts/coast.nc"
    written = forecast.stat().st_mtime_ns
    assert run(f"--workdir={copy}", "--mode=evaluate") == 0 and forecast.stat().st_mtime_ns == written
    assert run(f"--workdir={copy}", "--mode=sample", "--config.sample.members", "7") == 0
    assert xr.load_dataset(forecast).sizes["member"] == 7 and not (copy / "scores.csv").exists()
    assert run(f"--workdir={copy}", "--config.train.steps=48") == 0
    assert [row["step"] for row in read_log(copy)] == list(range(1, 49))
    assert cgan_jax.load(copy).fingerprint in xr.load_dataset(forecast).attrs["source"]


def test_trying_other_settings_does_not_change_what_the_first_command_gives(copy, weather_file):
    scores = (copy / "scores.csv").read_text()
    assert run(f"--workdir={copy}", "--mode=evaluate", "--config.data.test=2016-02-20", "--config.train.steps=48") == 0
    assert (copy / "scores.csv").read_text() != scores
    assert run(*TINY, f"--config.data.paths={weather_file}", f"--workdir={copy}") == 0
    assert (copy / "scores.csv").read_text() == scores


def test_another_experiment_never_overwrites_a_work_directory(copy, weather, tmp_path, capsys):
    weather["cape"][3] += 1
    weather.to_netcdf(tmp_path / "coast.nc")
    results = {path: data for path, data in contents(copy).items() if "cache" not in path.parts}
    for change, message in [
        ("--config.model.features=5", "model.features is 4, not 5"),
        ("--config.seed=1", "seed is 0, not 1"),
        ("--config.train.steps=10", "train.steps is 24, not 10"),
        (f"--config.data.paths={tmp_path}/coast.nc", "data of ['coast'] has changed"),
    ]:
        assert run(f"--workdir={copy}", change) == 1 and message in capsys.readouterr().err
        assert results.items() <= contents(copy).items()


def test_a_loss_that_is_not_finite_stops_the_run_and_spares_the_checkpoints(copy, monkeypatch, capsys):
    from downscaling.training.examples import Examples

    cut, before = Examples.cut, contents(copy / "checkpoints") | contents(copy / "model")
    monkeypatch.setattr(Examples, "cut", lambda *a: cut(*a)._replace(predictors=np.inf + cut(*a).predictors))
    assert run(f"--workdir={copy}", "--config.train.steps=25") == 1
    assert "diverged at step 25" in capsys.readouterr().err
    assert contents(copy / "checkpoints") | contents(copy / "model") == before


def test_two_regions_with_leads_other_units_and_no_static_fields(weather, tmp_path):
    weather = weather.drop_vars(["elevation", "land_fraction"]).convert_calendar("360_day", align_on="year")
    weather = weather.isel(time=np.unique(weather["time"], return_index=True)[1])
    weather["cp"] = weather["cp"].expand_dims(lead_time=[6, 12])
    weather.to_netcdf(tmp_path / "a.nc")
    other = weather.isel(y=slice(5, None, -1), y_coarse=slice(3))
    other.assign(precipitation=(other["precipitation"] / 1000).assign_attrs(units="m")).to_netcdf(tmp_path / "b.nc")
    assert run(*TINY, f"--config.data.paths={tmp_path}/a.nc,{tmp_path}/b.nc", f"--workdir={tmp_path}/run") == 0
    forecast = xr.load_dataset(tmp_path / "run/forecasts/b.nc")["precipitation"]
    assert forecast.dims == ("time", "lead_time", "member", "y", "x") and forecast.attrs["units"] == "m"
    obs = (other["precipitation"].sel(time=forecast["time"]) / 1000).broadcast_like(forecast.isel(member=0))
    expected = np.nanmean(verification.crps(forecast.values, obs.values, axis=2))
    assert read_scores(tmp_path / "run/scores.csv")["cgan", "crps"] == pytest.approx(
        expected, rel=1e-4
    )  # The last is b.


def test_the_score_command_agrees_with_an_experiments_own_scores(finished, weather_file, tmp_path):
    files = [str(finished / "forecasts/coast.nc"), str(weather_file)]
    assert downscaling_main(["score", *files, f"--output={tmp_path}/scores.csv"]) == 0
    own, other = (pd.read_csv(path / "scores.csv", index_col="metric") for path in (finished, tmp_path))
    own = own[own["model"] == "cgan"].loc[other.index, ["value", "low", "high"]]
    np.testing.assert_allclose(other.loc[own.index, own.columns], own, rtol=1e-4)


def test_constant_dry_and_unobserved_fields_train_and_give_finite_forecasts(weather, tmp_path):
    awkward(weather).to_netcdf(tmp_path / "coast.nc")
    assert run(*TINY, f"--config.data.paths={tmp_path}/coast.nc", f"--workdir={tmp_path}/run") == 0
    assert np.isfinite(xr.load_dataset(tmp_path / "run/forecasts/coast.nc")["precipitation"]).all()
    assert all(
        np.isfinite(v) for (_, metric), v in read_scores(tmp_path / "run/scores.csv").items() if metric == "crps"
    )


def test_a_forecast_is_drawn_again_when_the_test_periods_inputs_or_the_coordinates_change(copy, weather, tmp_path):
    before = xr.load_dataset(copy / "forecasts/coast.nc")["precipitation"]
    weather["tclw"][-1] *= 2
    for name, data in ("wetter", weather), ("moved", weather.assign_coords(lat=weather["lat"] + 0.001)):
        (tmp_path / name).mkdir()
        data.to_netcdf(tmp_path / name / "coast.nc")
        assert run(f"--workdir={copy}", "--mode=sample", f"--config.data.paths={tmp_path}/{name}/coast.nc") == 0
        after = xr.load_dataset(copy / "forecasts/coast.nc")["precipitation"]
        assert [np.array_equal(a, b) for a, b in zip(after, before, strict=True)] == [True] * 7 + [False]
        assert np.array_equal(after["lat"], data["lat"]) and not (copy / "report.html").exists()


def test_a_step_too_large_for_the_memory_is_refused_and_leaves_the_directory_free(
    weather_file, tmp_path, monkeypatch, capsys
):
    arguments = *TINY, f"--config.data.paths={weather_file}", f"--workdir={tmp_path}", "--mode=train"
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(total=2**14))
    for seed in 0, 1:
        assert run(*arguments, f"--config.seed={seed}") == 1 and "train.batch_size" in capsys.readouterr().err
    assert run(*arguments, "--config.sample.members=9") == 1 and "Scoring 9 members" in capsys.readouterr().err


def test_no_result_outlives_its_model(copy, capsys):
    assert run(f"--workdir={copy}", "--mode=sample", "--config.train.steps=48") == 0
    assert "model of 24 steps" in capsys.readouterr().err
    assert run(f"--workdir={copy}", "--mode=train", "--config.evaluate.baselines=zeros") == 0
    assert cgan_jax.load(copy).history["chosen_step"] > 24 and not (copy / "forecasts/coast.nc").exists()
    assert run(f"--workdir={copy}", "--config.train.steps=72") == 0
    assert not [path for path in (copy / "validation").rglob("*") if path.is_file()]
