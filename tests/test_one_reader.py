"""One table of files goes through every interface that reads files, and each must find the same rain in it."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from downscaling import InputError, open_rainfall
from downscaling.cf.declaration import declare
from downscaling.cf.times import to_dates
from downscaling.cli.commands import main
from downscaling.data.paired import open_paired
from tests.advice import options_in
from tests.helpers import ROOT

LAT, LON = 50.125 + np.arange(5) / 4, 0.125 + np.arange(6) / 4
RAIN = np.random.default_rng(0).integers(0, 40, (4, 5, 6)) / 20  # In mm/h, for the days that end at `ENDS`.
ENDS, DAY = pd.date_range("2016-02-28", periods=4), pd.Timedelta("1D")


def rain(scale=1, units="mm/h", times=ENDS, name="precipitation", values=RAIN, **attributes):
    field = ("time", "lat", "lon"), scale * values, {"units": units} | attributes
    return xr.Dataset({name: field}, {"time": times, "lat": LAT, "lon": LON})


def bounded(dataset):
    dataset["time"].attrs["bounds"], dataset["time"].encoding["units"] = "time_bnds", "hours since 2000-01-01"
    return dataset.assign(time_bnds=(("time", "side"), np.c_[ENDS - DAY, ENDS]))


def with_attributes(dataset, **attributes):
    for name, more in attributes.items():
        dataset[name].attrs |= more
    return dataset


def packed(dataset):
    dataset["precipitation"].encoding = {"dtype": "int16", "scale_factor": 0.05, "_FillValue": -1}
    return dataset


def from_cfgrib():
    """A forecast's running totals, as cfgrib saves them."""
    dataset = rain(0.024, "m", name="tp", values=RAIN.cumsum(0), GRIB_stepType="accum").rename(time="step")
    start = xr.Variable((), ENDS[0] - DAY, {"standard_name": "forecast_reference_time"})
    coords = {"time": start, "step": ENDS - ENDS[0] + DAY, "valid_time": ("step", ENDS)}
    return dataset.assign_coords(coords).assign_attrs(GRIB_centre="ecmf")


def by_cdo(dataset, method):
    """From hours with no bounds, CDO makes the first and the last stamp the bounds."""
    dataset = with_attributes(bounded(dataset), precipitation={"cell_methods": f"time: {method}"})
    dataset["time_bnds"][:, 0] += np.timedelta64(1, "h")
    return dataset.assign_attrs(history=f"Mon Jan 01 00:00:00 2024: cdo timsel{method},24 hours.nc days.nc")


def counter():
    values = 7 + np.concatenate([0 * RAIN[:1], RAIN.cumsum(0)])
    return rain(24, "mm", ENDS.insert(0, ENDS[0] - DAY), values=values)


BY_UNITS = {"Y": {"units": "degrees_north"}, "X": {"units": "degrees_east"}}
# Each has a file, and the options that it needs.
READABLE = {
    "stamped at the end": (lambda: bounded(rain()), {}),
    "stamped at the start": (lambda: bounded(rain(24, "mm", ENDS - DAY)), {}),
    "a flux at noon": (lambda: bounded(rain(1 / 3600, "Kg/m^2/s", ENDS - DAY / 2)), {}),
    "per day": (lambda: bounded(rain(24, "mm/dy")), {}),
    "per 24 hours": (lambda: bounded(rain(24, "mm 24h-1")), {}),
    "packed": (lambda: packed(bounded(rain(valid_range=np.int16([0, 100])))), {}),
    "turned": (lambda: bounded(rain()).sortby("lat", ascending=False).transpose("lon", "time", ...), {}),
    "axes known by units": (lambda: with_attributes(bounded(rain()).rename(lat="Y", lon="X"), **BY_UNITS), {}),
    "CHIRPS": (lambda: rain(24, "mm/day", ENDS - DAY, time_step="day"), {}),
    "cfgrib": (from_cfgrib, {}),
    "calendar days": (lambda: rain(24, "mm", ENDS - DAY), {"product": "daily"}),
    "ends": (lambda: rain(24, "MM"), {"period_hours": 24}),
    "starts": (lambda: rain(24, "mm", ENDS - DAY), {"period_hours": 24, "product": "start-stamped"}),
    "a running total": (counter, {"product": "running-total"}),
    "ERA5's daily sums": (
        lambda: rain(0.024, "m", ENDS - DAY, "tp", GRIB_stepType="accum").assign_attrs(GRIB_centre="ecmf"),
        {"product": "daily"},
    ),
    "CDO's sums of hours": (lambda: by_cdo(rain(24, "mm"), "sum"), {"period_hours": 24}),
    "CDO's means of hours": (lambda: by_cdo(rain(1, "mm"), "mean"), {"period_hours": 24, "units": "mm/h"}),
    "a summed rate": (lambda: bounded(rain(24, "mm/h", cell_methods="time: sum")), {"units": "mm"}),
    "a daily sum per day": (lambda: bounded(rain(24, "mm/day", cell_methods="time: sum")), {}),
    "bias-corrected": (lambda: bounded(rain(long_name="Precipitation including snow, by quantile delta mapping")), {}),
    "another name": (lambda: bounded(rain(name="Niederschlag")), {"variable": "Niederschlag"}),
    "no units": (lambda: bounded(rain(24, "")), {"units": "mm"}),
}
REFUSED = {
    "a maximum": lambda: bounded(rain(cell_methods="time: maximum")),
    "a spread": lambda: bounded(rain(long_name="Standard deviation of precipitation")),
    "a centile": lambda: bounded(rain()).assign_coords(percentile=90.0),
    "snow": lambda: bounded(rain(standard_name="lwe_snowfall_rate")),
    "a probability": lambda: bounded(rain(50, "%", standard_name="probability_of_precipitation")),
    "units of another period": lambda: bounded(rain(24, "mm/3h")),
}


def flags(prefix, options):
    return [f"{prefix}{name if '.' in prefix else name.replace('_', '-')}={value}" for name, value in options.items()]


def name_of(dataset):
    return next(name for name in dataset if name != "time_bnds")


def command(arguments, capsys):
    if main([str(argument) for argument in arguments]):
        raise InputError(capsys.readouterr().err)


def by_open_rainfall(dataset, options, request):
    dataset.to_netcdf("rain.nc")
    found = open_rainfall("rain.nc", **options)
    np.testing.assert_allclose(found, RAIN, atol=1e-5)
    np.testing.assert_array_equal(found["time"], ENDS)


def by_training(dataset, options, request):
    name = name_of(dataset)
    dataset = dataset if "variable" in options else dataset.rename({name: "precipitation"})
    dataset.assign(t=dataset[name_of(dataset)].drop_attrs(deep=False).assign_attrs(units="K")).to_netcdf("rain.nc")
    paired = open_paired(request.getfixturevalue("tmp_path") / "rain.nc", None, declare(**options))
    with paired.dataset:
        found = paired.read_targets(np.arange(4))[:, 0]
    np.testing.assert_allclose(found, RAIN, atol=1e-5)
    np.testing.assert_array_equal(to_dates(paired.timing.bounds[1], "standard"), ENDS)


def by_forecast(dataset, options, request):
    """The members must be those that a clean file gives."""
    model, inputs = (request.getfixturevalue(name) for name in ("model", "inputs"))
    daily = dataclasses.replace(model.schema.target, period_hours=24.0)
    model = dataclasses.replace(model, schema=dataclasses.replace(model.schema, target=daily))
    others = inputs.drop_dims(["y", "x"]).isel(time=0).reset_coords(drop=True).drop_vars("precipitation_coarse")
    others = others.drop_vars(["cp", "time"], errors="ignore").drop_attrs(deep=False)

    def draw(one, **declared):
        name = name_of(one)
        y, x = (next(dim for dim in one[name].dims if one.sizes[dim] == side and dim != "time") for side in (5, 6))
        one = one.sortby(y).drop_vars([y, x]).rename({y: "y_coarse", x: "x_coarse"})
        (time,) = set(one[name].dims) - {"y_coarse", "x_coarse"}
        dry = xr.zeros_like(one[name]).drop_attrs(deep=False).assign_attrs(units="mm/h")
        one = one.assign(cp=dry, **others.expand_dims({time: one.sizes[time]}))
        one = one if "variable" in declared else one.rename({name: "precipitation_coarse"})
        return model.sample(one.assign(inputs[["elevation", "land_fraction"]].reset_coords(drop=True)), 2, **declared)

    found, clean = draw(dataset, **options), bounded(rain())
    clean = clean.assign_coords(time=found["time"].drop_attrs().assign_attrs(bounds="time_bnds").variable)
    clean = clean.assign_coords({"lead_time": found["lead_time"].variable} if "lead_time" in found else {})
    np.testing.assert_allclose(found["precipitation"], draw(clean)["precipitation"], rtol=1e-3, atol=1e-5)
    np.testing.assert_array_equal(found["time_bounds"], np.c_[ENDS - DAY, ENDS])


def by_score(dataset, options, request):
    dataset.to_netcdf("rain.nc"), bounded(rain(values=RAIN + 0.5)).to_netcdf("observed.nc")
    arguments = ["score", "rain.nc", "observed.nc", "--output=scores.csv", *flags("--", options)]
    command(arguments, request.getfixturevalue("capsys"))
    np.testing.assert_allclose(pd.read_csv("scores.csv", index_col="metric").loc[["crps"], "value"], 0.5, atol=1e-4)


def by_prepare(dataset, options, request):
    dataset.to_netcdf("rain.nc")
    recipe = {"grid.box": "50,51.25,0,1.5", "grid.resolution": 0.125, "grid.factor": 2, "period_hours": 24}
    recipe |= {"inputs.paths": "rain.nc", "output": "out.nc"}
    arguments = ["prepare", f"--config={ROOT}/configs/prepare_own_region.py", "--workers=1"]
    arguments += flags("--config.", recipe) + flags("--config.inputs.", options)
    command(arguments, request.getfixturevalue("capsys"))
    found = xr.load_dataset("out.nc")
    np.testing.assert_allclose(found["precipitation_coarse"] / 24, RAIN, atol=1e-4)
    np.testing.assert_array_equal(found["time"], ENDS)


@pytest.fixture(params=[by_open_rainfall, by_training, by_forecast, by_score, by_prepare])
def check(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda dataset, options: request.param(dataset, options, request)


@pytest.mark.parametrize("form", READABLE)
def test_every_interface_finds_the_same_rain_and_periods(check, form):
    make, options = READABLE[form]
    check(make(), options)


@pytest.mark.parametrize("form", REFUSED)
@pytest.mark.parametrize("options", [{}, {"variable": "precipitation"}], ids=["unnamed", "named"])
def test_every_interface_refuses_what_is_not_plain_rain(check, form, options):
    with pytest.raises(InputError):
        check(REFUSED[form](), options)


@pytest.mark.parametrize(
    "form",
    ["calendar days", "ends", "starts", "a running total", "ERA5's daily sums", "CDO's sums of hours", "a summed rate"],
)
def test_every_interface_asks_what_is_in_doubt_and_names_the_right_option(check, form):
    make, options = READABLE[form]
    with pytest.raises(InputError) as question:
        check(make(), {})
    assert options in options_in(question.value)


def test_every_interface_refuses_a_declaration_that_the_file_contradicts(check):
    with pytest.raises(InputError, match="states periods of 1 hours, but 24 are declared"):
        check(rain(24, "mm", ENDS - DAY, period_hours=1.0), {"product": "daily"})
