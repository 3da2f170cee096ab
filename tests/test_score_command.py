import numpy as np
import pandas as pd
import pytest
import xarray as xr

import verification as v
from downscaling.cli.commands import main
from downscaling.evaluation import score_files
from tests.verification.samples import case

ENSEMBLE, OBS = case(0, 4, (6, 4, 5))
COORDS = {"time": xr.date_range("2020", periods=6), "lat": 40.0 + 10 * np.arange(4), "lon": np.arange(5) / 10 - 0.2}
FORECAST = xr.Dataset({"rain": (("member", *COORDS), ENSEMBLE, {"units": "mm/day"})}, COORDS)
OBSERVED = xr.Dataset({"rr": (tuple(COORDS), OBS, {"units": "mm/day"})}, COORDS)
DAY = np.timedelta64(1, "D")


@pytest.fixture
def score(tmp_path):
    def run(forecast, observed, *options):
        paths = [tmp_path / name for name in ("=model.nc", "radar.nc", "scores.csv")]
        paths[2].unlink(missing_ok=True)
        forecast.to_netcdf(paths[0]), observed.to_netcdf(paths[1])
        status = main(["score", str(paths[0]), str(paths[1]), f"--output={paths[2]}", *options])
        assert paths[2].exists() == (status == 0)
        return None if status else pd.read_csv(paths[2], index_col="metric")

    return run


def in_units(dataset, units, scale=1, **attributes):
    (name,) = dataset
    return dataset.assign({name: (dataset[name].astype(float) * scale).assign_attrs(units=units, **attributes)})


def as_grib(dataset):
    """Times are when the forecasts start, as cfgrib has them."""
    renamed = dataset.rename(member="number", lat="latitude", lon="longitude").sortby("latitude", ascending=False)
    return renamed.assign_coords(time=dataset.time - DAY, step=DAY, valid_time=("time", dataset.time.values))


def as_starts(dataset):
    return dataset.assign_coords(time=dataset.time.assign_attrs(standard_name="forecast_reference_time"))


def with_bounds(dataset, start):
    """The periods are those that end at the stamps of `COORDS`, whatever their own stamps."""
    bounds = ("time", "side"), np.stack([dataset.time - DAY, dataset.time], axis=1)
    stamps = xr.Variable(
        "time", dataset.time.values - start * DAY, {"bounds": "bounds"}, {"units": "days since 2000-01-01"}
    )
    return dataset.assign_coords(time=stamps).assign(bounds=bounds)


def on_indices(dataset):
    return dataset.swap_dims(lat="y", lon="x").reset_coords()


@pytest.mark.parametrize(
    ("forecast", "observed"),
    [
        (FORECAST, OBSERVED),
        (with_bounds(FORECAST, start=True), with_bounds(OBSERVED, start=False)),
        (FORECAST.rename(member="realization").transpose("lon", "time", ...), OBSERVED.isel(time=[3, 0, 5, 1, 2, 4])),
        (FORECAST.rename(member="ensemble_member", time="valid_time").expand_dims(height=[2]), on_indices(OBSERVED)),
        (as_grib(FORECAST), OBSERVED.assign_coords(lon=OBSERVED.lon % 360).sortby("lon")),
        (in_units(FORECAST, "kg m-2 s-1", 1 / 86_400), OBSERVED.reindex(time=xr.date_range("2019-12-30", periods=10))),
        (in_units(FORECAST, "m", 1e-3, period_hours=24), OBSERVED.assign(height=OBSERVED.rr.isel(time=0, drop=True))),
        (in_units(FORECAST, "m", 1e-3), in_units(OBSERVED, "mm")),
    ],
)
def test_files_as_people_write_them_give_the_same_scores(score, forecast, observed, monkeypatch):
    monkeypatch.setattr(score_files, "CHUNK_VALUES", 4 * 4 * 5 * 3)
    table = score(forecast, observed, "--thresholds=1", "--windows=3")
    expected = v.scorecard(ENSEMBLE, OBS, thresholds=[1], windows=[3])
    del expected["rank_histogram"]
    assert table["value"].to_dict() == pytest.approx({m: float(s) for m, s in expected.items()}, rel=2e-5)
    assert (table["low"] < table["value"]).all() and (table["value"] < table["high"]).all()
    assert set(table["model"]) == {"model"} and set(table["region"]) == {"radar"}


def test_the_trace_that_packing_leaves_is_no_rain(score):
    dry = [in_units(xr.where(d > 1, d.round(), 0), "mm/day") for d in (FORECAST, OBSERVED)]
    expected, (observed,) = score(*dry, "--thresholds=0.001")["value"]["brier_0.001"], dry[1].values()
    observed.encoding = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 100.004, "_FillValue": -32767}
    assert score(*dry, "--thresholds=0.001")["value"]["brier_0.001"] == expected


def test_options(score):
    forecast = FORECAST.rename(member="run").assign(other=FORECAST.rain.rename(member="run") * 2)
    table = score(forecast, OBSERVED, "--member-dim=run", "--variable=rain", "--fair", "--area-weights", "--block=2")
    expected = v.scorecard(ENSEMBLE, OBS, fair=True, block=2, weights=np.cos(np.deg2rad(COORDS["lat"]))[:, None])
    for metric in ("crps", "variogram"):
        assert table["value"][metric] == pytest.approx(float(expected[metric]), rel=2e-5)


def test_each_lead_is_scored_at_its_own_valid_times_if_any_is_observed(score):
    leads = xr.concat([OBSERVED, OBSERVED.shift(time=-1) + 1, OBSERVED], pd.Index([0, 24, 240], name="step"))
    leads = in_units(leads.assign_coords(valid_time=leads.time + leads.step.astype("m8[h]")), "mm/day")
    table = score(leads, OBSERVED).loc["crps"]
    assert table.set_index("model")["value"].to_dict() == {"model step=0": 0, "model step=24": 1}


def test_leads_as_iris_has_them_and_from_a_single_start(score):
    starts = xr.concat([OBSERVED, OBSERVED.shift(time=-1) + 1], pd.Index([0, 24], name="forecast_period"))
    starts = in_units(starts.rename(time="forecast_reference_time"), "mm/day")
    starts.coords["time"] = starts.forecast_reference_time + starts.forecast_period.astype("m8[h]")
    for forecast in (starts, starts.isel(forecast_reference_time=2)):
        assert score(forecast, OBSERVED).loc["crps", "value"].tolist() == [0, 1]


def test_packed_values_stay_on_the_threshold_and_wind_is_no_rain(score):
    observed = xr.full_like(OBSERVED, 0.1)
    forecast = observed.expand_dims(member=2).copy(deep=True)
    observed["rr"].encoding = {"dtype": "int16", "scale_factor": np.float32(0.01), "_FillValue": -1}
    assert score(forecast, observed, "--thresholds=0.1").loc["brier_0.1", "value"] == 0
    wind = in_units(OBSERVED.rename(rr="u10"), "m s**-1", -3)
    assert score(wind, wind).loc["crps", "value"] == 0


@pytest.mark.parametrize(
    ("forecast", "observed", "message"),
    [
        (FORECAST.rename(member="run"), OBSERVED, "--member-dim"),
        (FORECAST.assign(rainfall=FORECAST.rain), OBSERVED, "--variable"),
        (FORECAST, OBSERVED.assign(precip=OBSERVED.rr), "--observed-variable"),
        (FORECAST, OBSERVED.assign_coords(lat=OBSERVED.lat + 1), "different 'lat'"),
        (FORECAST, OBSERVED.isel(lon=slice(3)), "on the ensemble's dimensions"),
        (FORECAST, OBSERVED.assign_coords(time=OBSERVED.time + np.timedelta64(9, "h")), "no time in common"),
        (FORECAST, OBSERVED.isel(time=[0, 1, 1]), "comes twice"),
        (FORECAST, OBSERVED.convert_calendar("noleap"), "calendar"),
        (as_grib(FORECAST).drop_vars("valid_time"), OBSERVED, "Add the coordinate 'valid_time'"),
        (FORECAST.expand_dims(prediction_timedelta=[DAY]), OBSERVED, "Add the coordinate 'valid_time'"),
        (as_grib(FORECAST).drop_vars(["valid_time", "step"]).pipe(as_starts), OBSERVED, "when a forecast starts"),
        (in_units(as_grib(FORECAST), "m", GRIB_stepType="accum"), in_units(OBSERVED, "mm"), "totals since the start"),
        (FORECAST.expand_dims(level=[850]), OBSERVED.expand_dims(level=[500]), "different 'level'"),
        (FORECAST, in_units(OBSERVED, "mm/h", period_hours=1), "over 24 hours"),
        (in_units(FORECAST, "mm"), OBSERVED, "no accumulation period"),
        (FORECAST.drop_attrs(), OBSERVED, "no units"),
        (in_units(FORECAST, "K"), OBSERVED, "cannot be converted"),
        (FORECAST.fillna(-999), OBSERVED, "_FillValue"),
        (FORECAST, OBSERVED.fillna(-1), "_FillValue"),
        (FORECAST, OBSERVED.where(False), "no point with values in both"),
        (OBSERVED, FORECAST, "Give the forecast first"),
        (FORECAST > 1, OBSERVED, "no numeric variable"),
        (FORECAST.isel(member=slice(0)), OBSERVED, "nothing along 'member'"),
        (FORECAST.expand_dims(step=np.zeros(0)), OBSERVED, "nothing along 'step'"),
        (FORECAST.expand_dims(input_member=[1, 1]), OBSERVED, "label of 'input_member' comes twice"),
        (with_bounds(FORECAST, start=True).isel(side=0), OBSERVED, "a start and an end"),
        (
            with_bounds(FORECAST, start=True).pipe(lambda d: d.assign(bounds=d["bounds"].variable[0])),
            OBSERVED,
            "an end",
        ),
    ],
)
def test_ambiguous_files_get_one_paragraph_that_names_them(score, forecast, observed, message, capsys):
    assert score(forecast, observed) is None
    error = capsys.readouterr().err.splitlines()[-1]
    assert error.startswith("Error:") and message in error and ".nc" in error


def test_options_that_do_not_suit_the_file_are_refused(score, capsys):
    for lat in list("abcd"), 1000.0 * np.arange(4):
        assert score(FORECAST.assign_coords(lat=lat), OBSERVED.assign_coords(lat=lat), "--area-weights") is None
        assert "no latitude-longitude grid" in capsys.readouterr().err
    assert score(FORECAST.expand_dims(run=2), OBSERVED, "--member-dim=run") is None
    assert "beside 'run'" in capsys.readouterr().err
    assert score(FORECAST, OBSERVED, "--block=5") is None and "one block" in capsys.readouterr().err


WHOLE = FORECAST.fillna(0)


@pytest.mark.parametrize(
    ("forecast", "observed", "warning"),
    [
        (with_bounds(WHOLE, start=False), OBSERVED.assign_attrs(period_hours=24), None),
        (WHOLE.drop_vars("lat"), OBSERVED, "no labels along ['lat']"),
        (WHOLE.where((WHOLE.member > 0) | (WHOLE.lat > 40)), OBSERVED.fillna(0), "25% of the observed points"),
    ],
)
def test_what_is_guessed_or_left_out_is_said(score, forecast, observed, warning, capsys):
    assert score(forecast, observed) is not None
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]
    assert [warning in line for line in warnings] == [True] * bool(warning)


def test_the_abbreviations_are_spelt_out_once(score, capsys):
    score(FORECAST, OBSERVED)
    assert capsys.readouterr().out.count("crps: continuous ranked probability score") == 1


def test_an_existing_output_is_left_alone(tmp_path, capsys):
    (path := tmp_path / "notes.csv").write_text("mine")
    assert main(["score", "a.nc", "b.nc", f"--output={path}"]) == 1
    assert path.read_text() == "mine" and "exists" in capsys.readouterr().err


def test_a_real_ensemble_at_a_point_with_its_observations_in_the_same_file(real_data, tmp_path):
    path = str(real_data / "real/frankfurt_ifs_ens.nc")
    assert main(["score", path, path, f"--output={tmp_path}/scores.csv"]) == 0
    assert pd.read_csv(tmp_path / "scores.csv", index_col="metric")["value"]["crps"] == pytest.approx(0.9146, abs=5e-5)


@pytest.mark.parametrize(("shift", "option"), [(0, "--observed-period-hours=24"), (1, "--observed-product=daily")])
def test_days_that_only_the_forecast_places_are_asked_about(score, capsys, shift, option):
    forecast, observed = with_bounds(FORECAST, start=True), OBSERVED.assign_coords(time=OBSERVED.time - shift * DAY)
    assert score(forecast, observed) is None and option in capsys.readouterr().err
    pd.testing.assert_frame_equal(score(forecast, observed, option), score(FORECAST, OBSERVED))


def test_the_rain_is_found_among_other_fields_and_on_rounded_coordinates(score):
    rounded = OBSERVED.assign(snow=2 * OBSERVED.rr).assign_coords(lon=OBSERVED.lon + 4e-4)
    pd.testing.assert_frame_equal(score(FORECAST, rounded), score(FORECAST, OBSERVED))
