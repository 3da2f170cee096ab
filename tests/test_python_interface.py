"""`train`, `load`, `Model.save` and `evaluate`, against the command and against `verification` itself."""

import gc
import logging
import os
import random
import signal
import sys
import types

import jax
import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import downscaling
import verification
from configs import own_region
from downscaling import InputError, figures
from downscaling.data import synthetic
from downscaling.errors import in_python_terms
from downscaling.evaluation.report.page import judge
from downscaling.runtime.progress import progress
from tests.helpers import STORED, TINY
from verification import Interval

OVERRIDES = dict(flag.removeprefix("--config.").split("=") for flag in TINY[1:])
TEST = slice(32, None)


def global_state():
    handlers = [
        (logger.level, list(logger.handlers)) for logger in map(logging.getLogger, (None, "downscaling", "absl"))
    ]
    signals = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)]
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    return (
        environment,
        dict(jax.config.values),
        jax.devices(),
        gc.get_threshold(),
        random.getstate(),
        handlers,
        signals,
        dict(mpl.rcParams),
    )


@pytest.fixture(scope="module")
def trained(_weather):
    return downscaling.train(_weather, "own_region", overrides=OVERRIDES)


@pytest.fixture(scope="module")
def forecast(trained, _weather):
    return trained.sample(_weather.isel(time=TEST), members=5, seed=0)


@pytest.fixture(scope="module")
def result(trained, _weather):
    return downscaling.evaluate({"cgan": trained}, _weather, training=_weather)


def crps_of(result, name="mine"):
    return result.scores.set_index(["model", "metric"]).loc[(name, "crps"), "value"]


def plain_crps(forecast, observed):
    return float(np.nanmean(verification.crps(forecast["precipitation"].values, observed.values, axis=1)))


def test_the_weights_forecast_and_scores_are_those_of_the_command(trained, forecast, result, finished):
    assert trained.fingerprint == downscaling.load(finished).fingerprint
    xr.testing.assert_equal(forecast, xr.load_dataset(finished / "forecasts/coast.nc"))
    written = pd.read_csv(finished / "scores.csv").assign(region="region")
    pd.testing.assert_frame_equal(result.scores, written, rtol=1e-5)


def test_a_forecast_of_all_dates_gets_the_same_scores_since_those_that_were_seen_are_left_out(trained, result, weather):
    again = downscaling.evaluate({"cgan": trained.sample(weather, 5)}, weather["precipitation"], training=weather)
    pd.testing.assert_frame_equal(again.scores, result.scores, rtol=1e-5)
    alone = downscaling.evaluate({"mine": trained.sample(weather, 5)["precipitation"]}, weather)
    assert crps_of(alone) == crps_of(again, "cgan")
    assert "32 of the 40 times are left out" in again.notes[0] and "no critic" in again.notes[1]


def test_a_remote_store_and_a_config_dict_give_the_same_model_and_nothing_global_changes(
    trained, weather, tmp_path, monkeypatch
):
    weather.to_zarr("memory://coast.zarr", mode="w", consolidated=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before = global_state()
    model = downscaling.train("memory://coast.zarr", own_region.get_config(), overrides=OVERRIDES)
    scored = downscaling.evaluate({"mine": model.sample("memory://coast.zarr", 5)}, "memory://coast.zarr")
    figures.spectra(scored)
    assert global_state() == before and model.fingerprint == trained.fingerprint
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_work_directory_knows_data_in_memory_by_its_values(finished, weather_file, tmp_path):
    (tmp_path / "model").symlink_to(finished / "model")
    (tmp_path / "config.json").write_bytes((finished / "config.json").read_bytes())
    data = xr.open_dataset(weather_file, chunks={"time": 7})
    model = downscaling.train(data, overrides=OVERRIDES, workdir=tmp_path)
    assert str(weather_file) in (tmp_path / "config.json").read_text()
    assert model.fingerprint == downscaling.load(finished).fingerprint and not (tmp_path / "checkpoints").exists()
    with pytest.raises(InputError, match=r"has changed.*another workdir="):
        downscaling.train(data.assign(cape=data["cape"] * 1.5), overrides=OVERRIDES, workdir=tmp_path)


def test_the_generator_beats_the_climatology_and_the_coarse_forecast():
    data = synthetic.make_region("coast", 200, coarse_shape=(5, 6), factor=2)
    longer = {"train.steps": 500, "train.checkpoints": 1, "train.batch_size": 8, "optimizer.generator_rate": 0.01}
    model = downscaling.train(data, overrides=OVERRIDES | longer)
    result = downscaling.evaluate({"mine": model}, data, training=data, baselines="climatology,bilinear")
    assert (result.differences.query("metric == 'crps'")["high"] < 0).tolist() == [True, True]


def test_a_saved_model_gives_the_same_forecast_and_replaces_nothing_unasked(
    trained, forecast, model, weather, tmp_path
):
    for _ in range(2):
        trained.save(tmp_path / "model")
    xr.testing.assert_identical(downscaling.load(tmp_path / "model").sample(weather.isel(time=TEST), 5), forecast)
    with pytest.raises(InputError, match="overwrite=True"):
        model.save(tmp_path / "model")
    with pytest.raises(InputError, match="other files"):
        model.save(tmp_path, overwrite=True)
    model.save(tmp_path / "model", overwrite=True)
    assert downscaling.load(tmp_path).fingerprint == downscaling.load(STORED).fingerprint


def test_paths_give_the_forecast_of_the_dataset(model, inputs):
    xr.testing.assert_identical(model.sample(STORED / "inputs.nc", 2), model.sample(inputs, 2))


FORMS = {
    "as it is": lambda f: f,
    "a DataArray with another name": lambda f: f["precipitation"].rename("rain"),
    "north up, and transposed": lambda f: f.isel(y=slice(None, None, -1)).transpose("x", "member", ...),
    "other names": lambda f: f.rename(member="number"),
    "later times first": lambda f: f.isel(time=slice(None, None, -1)),
    "other units": lambda f: f.assign(precipitation=(f["precipitation"] / 3600).assign_attrs(units="kg m-2 s-1")),
    "no coordinates": lambda f: f.drop_vars(["lat", "lon", "y", "x", "crs"]),
    "lazy": lambda f: f.chunk(time=3),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_a_forecast_gets_the_plain_score(form, forecast, weather):
    result = downscaling.evaluate({"mine": FORMS[form](forecast)}, weather)
    assert set(result.scores["model"]) == {"mine"}
    assert crps_of(result) == pytest.approx(plain_crps(forecast, weather["precipitation"][TEST]), rel=1e-5)


def test_forecasts_are_compared_on_the_same_times_cells_and_members(forecast, weather):
    other = forecast.isel(time=slice(1, None)).copy(deep=True)
    other["precipitation"][2, 3, :4] = np.nan
    larger = xr.concat([forecast, forecast + 9], "member", data_vars="minimal", coords="minimal", compat="override")
    result = downscaling.evaluate({"mine": larger}, weather, own_baselines={"other": other})
    observed = weather["precipitation"][33:].copy()
    count, lost = int(observed.count()), int(observed[2, :4].count())
    observed[2, :4] = np.nan
    assert crps_of(result) == pytest.approx(plain_crps(forecast.isel(time=slice(1, None)), observed), rel=1e-5)
    assert crps_of(result) == crps_of(result, "other") and result.regions["region"].card.best_baseline == "other"
    assert result.notes[:3] == [
        "1 of the 8 times are left out, because other lacks them.",
        "All ensembles are cut to 5 members, the size of other.",
        f"{lost} of the {count} observed values are left out, because other has gaps there.",
    ]


def test_the_baselines_do_not_depend_on_the_units_of_the_observations(weather):
    rain = weather["precipitation"].drop_attrs(deep=False)
    rates = weather.drop_attrs(deep=False).assign(precipitation=rain.assign_attrs(units="mm/h"))
    daily = rates.assign(precipitation=(rain * 24).assign_attrs(units="mm/day"))
    options = {"training": rates, "baselines": "analogues,glm"}
    one, other = (downscaling.evaluate({"mine": d["precipitation"][TEST]}, d, **options) for d in (rates, daily))
    for name in "analogues", "glm":
        assert crps_of(other, name) == pytest.approx(24 * crps_of(one, name), rel=1e-4)


def test_resampled_rain_is_not_scored_against_that_of_a_shorter_period(weather):
    rain = weather["precipitation"].assign_coords(time=pd.date_range("2020-01-01", periods=40, freq="h"))
    for forecast, observed in (rain, rain.resample(time="6h").mean()), (rain.resample(time="6h").mean(), rain):
        with pytest.raises(InputError, match="6 hours apart with no time bounds"):
            downscaling.evaluate({"mine": forecast}, observed)


def test_each_lead_meets_the_observation_of_its_valid_time(forecast, weather):
    rain = forecast["precipitation"]
    leads = xr.concat([rain, rain * 2], xr.DataArray([24, 48], dims="lead_time", attrs={"units": "hours"}))
    expected = np.mean([plain_crps(forecast * n, weather["precipitation"][TEST]) for n in (1, 2)])
    result = downscaling.evaluate({"mine": leads.assign_attrs(rain.attrs)}, weather[["precipitation"]])
    assert crps_of(result) == pytest.approx(expected, rel=1e-5)


def test_the_validation_dates_are_scored_only_if_they_are_asked_for(trained, weather):
    seen = trained.sample(weather.isel(time=slice(26, 32)), 5)
    with pytest.raises(InputError, match=r'has seen them.*split="validation"'):
        downscaling.evaluate({"mine": seen}, weather)
    expected = plain_crps(seen.isel(time=slice(2, None)), weather["precipitation"][28:32])
    assert crps_of(downscaling.evaluate({"mine": seen}, weather, split="validation")) == pytest.approx(expected, 1e-5)


def start_stamped(forecast):
    hour = np.timedelta64(1, "h")
    bounds = ("time", "side"), np.stack([forecast["time"].values, forecast["time"].values + hour], axis=1)
    forecast = forecast.drop_vars("time_bounds", errors="ignore").assign(time_bounds=bounds)
    forecast["time"].attrs["bounds"] = "time_bounds"
    return forecast


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.assign_coords(lat=f["lat"] + 0.01, y=f["y"] + 0.01), "not on the grid"),
        (lambda f: f.isel(x=slice(4)), "not on the grid"),
        (
            lambda f: f["precipitation"].assign_attrs(period_hours=6).drop_vars("time_bounds", errors="ignore"),
            "over 6 hours",
        ),
        (lambda f: f["precipitation"].drop_attrs(deep=False), "has no units"),
        (
            lambda f: f["precipitation"].assign_coords(time=f["time"].values + np.timedelta64(1, "h")),
            "no time in common",
        ),
        (lambda f: f.expand_dims(level=2), "has the dimensions"),
        (lambda f: f.where(f > 0, -9999), "_FillValue"),
        (lambda f: f.where(f["member"] > 0), "a gap in every observed cell"),
        (lambda f: f.isel(time=[]), "has no times"),
        (start_stamped, "not the ends of its periods"),
    ],
)
def test_a_forecast_that_does_not_fit_the_observations_is_refused(change, message, forecast, weather):
    with pytest.raises(InputError, match=message):
        downscaling.evaluate({"mine": change(forecast)}, weather)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: downscaling.train(d, overrides={"train.step": 1}), r'Did you mean overrides=\{"train.steps"'),
        (lambda d: downscaling.train(d, "own_regoin"), "no config file own_regoin"),
        (lambda d: downscaling.train(d, "all_regions:demo"), "synthetic weather"),
        (lambda d: downscaling.train(d["precipitation"]), "Give a Dataset"),
        (lambda d: downscaling.train(None), "names no data"),
        (lambda d: downscaling.train(d.isel(time=[0, 1])), r'overrides=\{"data.\w+": "START/END"\}'),
        (lambda d: downscaling.evaluate(d, d), "by name"),
        (lambda d: downscaling.evaluate({"mine": d}, d, baselines="glm"), "as training="),
        (lambda d: downscaling.train(d, overrides={"train": {"steps": 1}}), "is a section"),
        (lambda d: downscaling.evaluate({"mine": d["precipitation"]}, d, split="validation"), "No forecast records"),
        (
            lambda d: downscaling.evaluate({"mine": d["precipitation"]}, d, training=d, baselines="nope"),
            "^baselines is 'nope'",
        ),
        (lambda d: downscaling.evaluate({"=cmd()": d}, d), "not allowed"),
        (lambda d: downscaling.evaluate({"mine": d["precipitation"]}, d, training=d), "none is left to fit"),
    ],
)
def test_errors_name_what_to_do_in_python(call, message, weather):
    with pytest.raises(InputError, match=message):
        call(weather)


def test_options_are_rewritten_without_the_punctuation_around_them():
    with pytest.raises(InputError) as error, in_python_terms("inputs", "allow"):
        raise InputError("Add --config.inputs.period_hours=6; or --allow=a,b. Set --config.data.predictors=A,B.")
    assert str(error.value) == 'Add period_hours=6; or allow="a,b". Set overrides={"data.predictors": "A,B"}.'


def test_the_report_holds_the_public_figures_and_replaces_only_a_report(result, tmp_path, monkeypatch):
    drawn = {}

    def noted(name, draw):
        return lambda *arguments: drawn.setdefault(name, draw(*arguments))

    for name in figures.__all__:
        monkeypatch.setattr(figures, name, noted(name, getattr(figures, name)))
    page = result.report(tmp_path / "report.html").read_text()
    assert set(figures.__all__) - set(drawn) == {"change", "gcm_example"} and page.count("<img") == len(drawn)
    assert all(isinstance(figure, mpl.figure.Figure) for figure in drawn.values())
    assert drawn["spectra"]._repr_png_().startswith(b"\x89PNG")
    assert "no critic" in page and "Cooper" not in page and "root mean square error of the ensemble mean" in page
    (tmp_path / "mine.html").write_text("<p>Notes</p>")
    with pytest.raises(InputError, match="not a report"):
        result.report(tmp_path / "mine.html")


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ((0.03, -0.28, 1.07), "uncertain (+3%)"),
        ((0.4, -0.28, 1.07), "uncertain (+40%)"),
        ((0.03, np.nan, np.nan), "uncertain (+3%)"),
        ((0.03, -0.02, 0.08), "about right (+3%)"),
        ((-0.3, -0.4, -0.2), "30% too dry"),
    ],
)
def test_a_wide_interval_is_called_uncertain(error, words):
    assert judge(Interval(*error), 0.05, "too dry", "too wet").words == words


def test_progress_is_shown_in_a_notebook_without_any_logging(monkeypatch):
    written = []
    kernel = types.SimpleNamespace(pub_thread=None, write=written.append, flush=lambda: None)
    monkeypatch.setattr(sys, "stdout", kernel)
    progress(None, "Training", total=9).refresh()
    assert "Training" in "".join(written)
