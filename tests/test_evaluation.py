import os
import signal
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import xarray as xr

import downscaling
import verification
from downscaling import InputError, figures
from downscaling.data.region import open_regions
from downscaling.errors import Stopped
from downscaling.evaluation import scoring, tables
from downscaling.evaluation.report.page import judge, verdict
from downscaling.evaluation.results import Evaluation
from downscaling.evaluation.scoring import Forecast, plan_scoring
from downscaling.runtime import cluster
from downscaling.settings import EvaluateSettings
from tests.helpers import normal


def planned(dataset, members=4, **settings):
    region = open_regions([dataset])[0]
    settings = EvaluateSettings(**{"variogram_block": 2, "baselines": "zeros", "figures": "none"} | settings)
    return plan_scoring(region[30:], region[:30], region.predictor_units, members, settings, ["model"])


def score(plan, models, folder=Path("nowhere"), request=""):
    def forecast(rain):
        return Forecast(lambda times, members: rain[np.isin(plan.region.stamps, times.stamps), :members], request)

    return plan.score({name: forecast(rain) for name, rain in models.items()}, folder)


def test_scoring_that_is_stopped_goes_on_to_the_same_result(weather_file, tmp_path, monkeypatch):
    plan, models, calls = planned(weather_file), {"model": np.abs(normal(10, 4, 10, 12))}, []
    whole, score_case = score(plan, models), scoring.score_case

    def counted(*arguments, **options):
        calls.extend([None] * isinstance(arguments[0], np.ndarray))  # Tracing it for its structure scores nothing.
        if len(calls) == 7:
            os.kill(os.getpid(), signal.SIGTERM)
        return score_case(*arguments, **options)

    monkeypatch.setattr(scoring, "score_case", counted)
    with cluster.handling_stop_signals(), pytest.raises(Stopped):
        score(plan, models, tmp_path)
    assert len(calls) == 8
    again = score(plan, models, tmp_path)
    assert len(calls) == 20 and again.wettest.time == whole.wettest.time
    np.testing.assert_array_equal(*map(jax.tree.leaves, (again.scores, whole.scores)))


def test_saved_sums_serve_only_the_same_forecasts_settings_and_code(weather_file, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "SAVE_SECONDS", -1)

    def bias(rain, request="first", **settings):
        models = {"model": np.full((10, 4, 10, 12), rain, np.float32)}
        return score(planned(weather_file, **settings), models, tmp_path, request).scores["model"]["bias"].value

    dry = bias(0)
    assert bias(1) == dry  # The same request, so it is not read again.
    assert bias(2, "second") == pytest.approx(dry + 2) and bias(3, baselines="bilinear") == pytest.approx(dry + 3)
    monkeypatch.setattr(scoring, "VERSION", "next")
    assert bias(4) == pytest.approx(dry + 4)


def test_scores_time_by_time_equal_those_of_the_whole_period_in_the_targets_units(weather):
    weather["precipitation"] = (weather["precipitation"] * 24).assign_attrs(units="mm/day")
    weather["precipitation"][33] = np.nan
    obs = weather["precipitation"].values[30:]
    ensembles = np.abs(10 * normal(10, 4, 10, 12))
    card = score(planned(weather, figures="pdf", thresholds=(0.5, 0.25)), {"model": ensembles})

    def block_means(fields):
        masked = np.ma.masked_array(fields, np.broadcast_to(np.isnan(obs)[:, None], fields.shape))
        return masked.reshape(10, -1, 5, 2, 6, 2).mean((3, 5)).filled(np.nan)

    blocks, observed_blocks = block_means(ensembles), block_means(obs[:, None])[:, 0]
    variograms = [verification.variogram_score(*pair) for pair in zip(blocks, observed_blocks, strict=True)]

    def is_light(rain):
        return (rain >= 0.24) & (rain < 6)

    members = ensembles.swapaxes(0, 1)
    expected = {
        "crps": np.nanmean(verification.crps(members, obs)),
        "rmseem": verification.rmseem(members, obs),
        "ralsd": verification.ralsd(members, obs),
        "variogram": np.average(np.nan_to_num(variograms), weights=(~np.isnan(observed_blocks)).sum((1, 2))),
        "log_crps": np.nanmean(verification.crps(np.log(members + 0.24), np.log(obs + 0.24))),
        "spread_skill_ratio": verification.spread_skill_ratio(members, obs),
        "light_rain_bias": np.mean((is_light(members).mean(0) - is_light(obs))[~np.isnan(obs)]),
        "bias": np.nanmean(members.mean(0) - obs),
    }
    for metric, value in expected.items():
        found = card.scores["model"][metric]
        assert found.value == pytest.approx(float(value), rel=1e-4) and found.low < found.value < found.high
    assert card.scores["zeros"]["crps"].value == pytest.approx(np.nanmean(obs), rel=1e-5)

    details, crps = card.details["model"], np.ma.masked_invalid(verification.crps(members, obs))
    np.testing.assert_allclose(card.map("model", "crps"), crps.mean(0).filled(np.nan), rtol=1e-4)
    np.testing.assert_allclose(card.mean_rain, np.ma.masked_invalid(obs).mean(0).filled(np.nan), rtol=1e-4)
    assert float(details.roc.result().area[1]) == pytest.approx(
        float(verification.roc(members, obs, threshold=12).area), rel=1e-4
    )
    assert float(details.fss[1].result()[0]) == pytest.approx(
        float(verification.ensemble_fss(members, obs, threshold=6, window=3)), rel=1e-4
    )
    assert card.wettest.time == np.nansum(obs, (1, 2)).argmax()
    np.testing.assert_array_equal(card.wettest.fields["model"][1], ensembles[card.wettest.time, 0])


def test_scores_that_mean_nothing_come_with_a_warning(weather, monkeypatch):
    warnings = []
    monkeypatch.setattr(scoring.log, "warning", lambda text, *_: warnings.append(text))
    planned(weather, variogram_block=11), planned(weather, variogram_block=12)
    weather["precipitation"][30:] = np.nan
    score(planned(weather), {"model": np.ones((10, 4, 10, 12), np.float32)})
    assert len(warnings) == 2 and "one block" in warnings[0] and "Nothing is observed" in warnings[1]


def test_only_a_lead_beyond_chance_is_marked_and_faults_are_named(weather):
    weather["precipitation"][:] = np.exp(normal(40, 10, 12))
    truth, noise = weather["precipitation"].values[30:, None], np.exp(0.1 * normal(2, 10, 4, 10, 12))
    models = {
        "a": truth * noise[0],
        "twin": truth * noise[0, ::-1],
        "wet": 2 * truth * noise[1],
        "same": truth * noise[0],
    }
    card = score(planned(weather), models)
    assert (
        card.difference("a", "same")["crps"] == (0, 0, 0)
        and card.scores["a"]["crps"].low < card.scores["a"]["crps"].high
    )
    forth, back = card.difference("wet", "a")["crps"], card.difference("a", "wet")["crps"]
    assert forth.low > 0 and (back.low, back.high) == (-forth.high, -forth.low)
    assert not any(cells["crps"].is_best for cells in tables.region_table(card, {}).rows.values())
    clear = tables.orography_table([(card, ["wet", "a"])], {}).rows
    assert [cells["crps"].is_best for cells in clear.values()] == [False, True]
    assert clear["region", "a"]["crps"].difference == back

    wet, fine = verdict(card, "wet"), verdict(card, "a")
    assert (
        fine["skill"].standing == "good" and fine["mean"].standing == "unclear" and "too wide" in fine["spread"].words
    )
    assert (
        wet["mean"].standing == "weak" and wet["mean"].words.endswith("% too wet") and "narrow" in wet["spread"].words
    )
    assert int(wet["mean"].words.partition("%")[0]) == pytest.approx(101, abs=3)


def test_intervals_hold_only_possible_values(weather):
    weather["precipitation"][:] = np.exp(normal(40, 10, 12))
    weather["precipitation"][30:, :2] = 1000  # Heavy rain falls at every scored time, and is forecast at one.
    truth = weather["precipitation"].values[30:, None].repeat(4, axis=1)
    card = score(planned(weather), {"model": truth * (np.arange(10) == 3)[:, None, None, None], "perfect": truth})
    assert verification.bootstrap(card.checks["model"])["heavy_rain_bias"].low < -1
    assert card.scores["model"]["heavy_rain_bias"].low == card.scores["model"]["relative_bias"].low == -1
    assert verdict(card, "perfect")["skill"].interval.startswith("-100.0% to ")


def test_a_small_error_is_not_shown_as_a_signed_zero():
    assert judge(verification.Interval(-1e-5, -0.003, 0.012), 0.02, "", "")[:2] == ("about right (0%)", "-0.3% to +1%")


def titles(figure):
    return [axes.get_title() for axes in figure.axes if axes.get_title()]


def test_the_maps_use_the_best_baseline_and_show_a_single_field_once(weather):
    rain = weather["precipitation"][30:]
    result = downscaling.evaluate(
        {"model": rain},
        weather,
        training=weather.isel(time=slice(30)),
        baselines=["zeros"],
        own_baselines={"wet": rain + 99},
    )
    assert "model minus zeros" in titles(figures.crps(result))
    assert [title for title in titles(figures.example(result)) if "model" in title] == ["model"]
    for draw in figures.spectra, figures.regions, figures.bias, figures.training:
        with pytest.raises(InputError, match=r"result of `downscaling.evaluate`, and not a DataFrame"):
            draw(result.scores)
    with pytest.raises(InputError, match="at least two climate periods"):
        figures.change(result)


def test_printing_a_result_says_what_was_scored(weather):
    rain = weather["precipitation"][30:].expand_dims(member=3)
    cells = int(rain.notnull().any(["member", "time"]).sum())
    assert f"\nTimes: 10. Scored cells: {cells}. Members: 3.\n" in str(downscaling.evaluate({"model": rain}, weather))
    leads = rain.expand_dims(lead_time=np.array([1, 2], "m8[h]").astype("m8[ns]"))
    assert "Members: 3. Pooled lead times: 2.\n" in str(downscaling.evaluate({"model": leads}, weather))


def test_only_models_of_one_family_share_a_panel_of_losses():
    def model(family):
        log = [{"step": step, "loss": 1 / step, "validation_crps": 1.0} for step in (1, 2)]
        schema, family = SimpleNamespace(target=SimpleNamespace(units="mm")), SimpleNamespace(name=family)
        return SimpleNamespace(family=family, schema=schema, training_log=log, history={"chosen_step": 0})

    figure = figures.training(Evaluation({}, {"a": model("unet"), "b": model("unet"), "c": model("linear")}))
    curves = {axes.get_title(): sum(len(line.get_xdata()) > 0 for line in axes.lines) for axes in figure.axes}
    assert curves == {"Validation CRPS (mm)": 3, "Loss of unet": 2, "Loss of linear": 1}


@pytest.fixture
def ensemble_file(weather):
    """A plane of rain on a grid of its own, north first and in metres, which lacks one test time and the east."""
    lat, lon = np.linspace(38.15, 37.95, 5), np.linspace(-77.05, -76.95, 6) + 360
    rain = (
        xr.DataArray(np.arange(39.0), {"time": weather["time"].values[:39]})
        + xr.DataArray([0.0, 1, 2], {"number": [1, 2, 3]})
        + xr.DataArray(10 * (lat - 37), {"latitude": ("latitude", lat, {"units": "degrees_north"})})
        + xr.DataArray(0 * lon, {"longitude": ("longitude", lon, {"units": "degrees_east"})})
    )
    return (rain / 1000).assign_attrs(units="m", period_hours=1.0).to_dataset(name="precipitation")


def test_an_outside_forecast_is_interpolated_and_sets_the_times_cells_and_size_for_all(
    weather, ensemble_file, tmp_path
):
    ensemble_file.to_netcdf(tmp_path / "ifs-region.nc")
    weather = weather.isel(y=slice(None, None, -1))
    plan = planned(weather, 5, forecasts=f"ifs={tmp_path}/ifs-{{region}}.nc,one={tmp_path}/ifs-region.nc#2")
    card = score(plan, {"model": np.ones((9, 5, 10, 12), np.float32)})
    assert len(card.region) == 9 and card.members == {"model": 3, "ifs": 3, "one": 1, "zeros": 1}
    obs = weather["precipitation"][30:39].where(weather["lon"] < -76.94).values  # The last cell's outer edge.
    plane = np.arange(30, 39)[:, None, None] + 10 * (weather["lat"].values[:, None] - 37) + np.zeros(12)
    for name, members in {"ifs": [plane, plane + 1, plane + 2], "one": [plane + 1], "zeros": [0 * plane]}.items():
        assert card.scores[name]["crps"].value == pytest.approx(np.nanmean(verification.crps(members, obs)), rel=1e-4)


@pytest.mark.parametrize(
    ("spoil", "item", "words"),
    [
        (lambda d: d, "glm=FILE", "which is taken"),
        (lambda d: d, "ifs=FILE#7", "no member '7'; it has 1, 2, 3"),
        (lambda d: d.isel(time=slice(5)), "ifs=FILE", "has none of the times"),
        (lambda d: d.assign_coords(latitude=d["latitude"] + 20), "ifs=FILE", "no value on the grid"),
        (lambda d: d["precipitation"].assign_attrs(period_hours=6.0), "ifs=FILE", "a period of 6 hours"),
    ],
)
def test_an_outside_forecast_that_does_not_fit_is_refused(weather, ensemble_file, tmp_path, spoil, item, words):
    spoil(ensemble_file).to_netcdf(tmp_path / "ifs.nc")
    with pytest.raises(InputError, match=words):
        planned(weather, forecasts=item.replace("FILE", str(tmp_path / "ifs.nc")))


def test_the_fss_can_prefer_a_wrong_forecast_where_the_variogram_score_does_not():
    """The example of docs/scores.md."""
    a, b = np.zeros((2, 5, 5))
    a[:, 1] = b[:, 3] = 1
    c, d = a + b, np.vstack([np.zeros(5), (a + b)[1:]])

    def means(forecasts):
        pairs = [(forecast, truth) for forecast in forecasts for truth in (a, b)]
        variogram = [25 * verification.variogram_score(f[None], t, decay=0, max_distance=10) for f, t in pairs]
        return np.mean(variogram), np.mean([verification.fss(f, t, threshold=1, window=1) for f, t in pairs])

    assert means([a, b]) == pytest.approx((75, 0.5), rel=1e-3) and means([c, d]) == pytest.approx(
        (100, 0.641), rel=1e-3
    )
