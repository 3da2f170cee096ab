"""`prepare` and `inspect`, from files in the providers' formats to a report."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import distributed
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import diffusion_jax
from benchmarks import nimrod_files
from diffusion_jax.main import main as diffusion_main
from downscaling import config, open_rainfall, regrid
from downscaling.cli.commands import main
from downscaling.data.region import open_regions
from downscaling.geometry.grids import EARTH_RADIUS, GEOGRAPHIC, rotated_pole, transform
from downscaling.preparation import pipeline, plan, recipe
from tests.diffusion.test_command import TINY
from tests.helpers import ROOT
from tests.providers import writers
from tests.providers.writers import LAT, LON, era5, ifs

HOURS = pd.date_range("2018-01-01T01", periods=48, freq="h")
PLACES = np.random.default_rng(0).uniform([-0.4, 51.6], [0.4, 52.4], (48, 2))  # Of each hour's storm.
PLACES[30] = -0.25, 52.15
UK = {"grid.box": "51.5,52.5,-0.6,0.6", "grid.resolution": 0.1, "grid.factor": 2, "dates": "", "output": "uk.nc"}
SMALL = {"grid.box": "51.5,52.5,-0.5,0.5", "grid.resolution": 0.25, "grid.factor": 2, "output": "out.nc"}


def storm(hour, lon, lat):
    return 12 * np.exp(-((lon - PLACES[hour, 0]) ** 2 + (lat - PLACES[hour, 1]) ** 2) / 0.05)


def radar(time, lon, lat):
    """Its scans rise through the hour, with a mean of `storm`."""
    return storm(24 * (time.day - 1) + time.hour, lon, lat) * (1 + (time.minute - 27.5) / 55)


COARSE_DEPTHS = np.array([storm(hour, LON, LAT[:, None]) for hour in range(48)]) / 1000


def arguments(options, file="prepare_own_region.py", workers=1):
    flags = [f"--config.{name}={value}" for name, value in options.items()]
    return ["prepare", f"--config={ROOT}/configs/{file}", f"--workers={workers}", *flags]


def prepared(options, file="prepare_own_region.py"):
    assert main(arguments(options, file)) == 0
    return xr.load_dataset(options["output"])


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("providers") / "raw"
    for name in "nimrod", "era5/uk":
        (folder / name).mkdir(parents=True)
    for day in 1, 2:
        writers.radar_day(folder / f"nimrod/{day}.tar", f"2018-01-0{day}", radar)
    rng = np.random.default_rng(1)
    fields = {name: rng.uniform(1, 2, (48, 9, 9)) for name in ("tisr", "cape", "tclw", "tcwv", "u", "v")}
    dataset = era5(HOURS, tp=COARSE_DEPTHS, cp=COARSE_DEPTHS / 2, sp=1e5 + np.arange(48)[:, None, None], **fields)
    dataset.drop_vars(["u", "v"]).to_netcdf(folder / "era5/uk/single.nc")
    levels = xr.DataArray([700.0], dims="pressure_level", attrs={"units": "hPa"})
    dataset[["u", "v"]].expand_dims("pressure_level").assign_coords(pressure_level=levels).to_netcdf(
        folder / "era5/uk/levels.nc"
    )
    terrain = (
        writers.message(rng.uniform(0, top, (9, 9)), "2018-01-01", name) for name, top in [("z", 5e3), ("lsm", 1)]
    )
    (folder / "ifs_terrain.grib").write_bytes(b"".join(terrain))
    return folder


@pytest.fixture
def here(raw, tmp_path, monkeypatch):
    shutil.copytree(raw, tmp_path / "raw")
    monkeypatch.chdir(tmp_path)
    return tmp_path


OWN = SMALL | {"target.paths": "raw/nimrod", "inputs.paths": "raw/era5/uk/s*.nc"}


def test_cooper_from_the_providers_files_to_a_paired_dataset(here, capsys):
    data = prepared(UK, "prepare_cooper.py:uk")
    assert "Used: 48 periods, ending 2018-01-01T01:00 to 2018-01-03T00:00" in capsys.readouterr().out
    np.testing.assert_array_equal(data["time"], HOURS)
    hour = data.sel(time="2018-01-02T07:00")  # The 31st hour ends then.
    peak = hour["precipitation"][hour["precipitation"].argmax(...)]
    np.testing.assert_allclose([peak["lon"], peak["lat"], peak], [-0.25, 52.15, 12], rtol=0.01)
    peak = hour["precipitation_coarse"][hour["precipitation_coarse"].argmax(...)]
    np.testing.assert_allclose([peak["lon_coarse"], peak["lat_coarse"], hour["sp"].mean()], [-0.3, 52.2, 1e5 + 30])
    expected = [storm(n, data["lon"].values, data["lat"].values[:, None]) for n in range(48)]
    np.testing.assert_allclose(data["precipitation"], expected, atol=0.1)
    (region,) = open_regions([here / "uk.nc"])
    with contextlib.closing(region):
        assert len(region.predictor_units) == 9 and set(region.static_units) == {"elevation", "land_fraction"}
        assert region.period_hours == 1 and region.grid.factor == 2


def test_addison_from_the_providers_files_to_a_report_and_todays_forecast(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    days, pole, pressure = 3 * 360, (37.5, 177.5), ((), 850.0, {"units": "hPa"})
    speeds = np.random.default_rng(0).uniform(5, 30, (days, 1, 1))  # Of a solid rotation about the true pole.
    y, x = np.arange(-2, 2.1, 0.25), np.arange(359, 366.1, 0.25)
    lat = np.radians(transform(x[None], y[:, None], rotated_pole(*pole), GEOGRAPHIC)[1])
    stream = -np.sin(lat) * 180 / np.pi  # Its derivatives along the rotated axes give the wind along them.
    along = -np.gradient(stream, y, axis=0), np.gradient(stream, x, axis=1) / np.cos(np.radians(y))[:, None]
    fine = -0.27 + 0.02 * np.arange(28), 361.69 + 0.02 * np.arange(36)
    rain = speeds / 86400 * np.ones((28, 36))
    rain[404, 14:18, 6:10] = 99 / 86400
    globe = np.arange(88, 102) * 180 / 324, np.r_[424:432, 0:12] * 360 / 432
    kept = np.flatnonzero(np.isin(np.arange(days) % 15, [0, 14]))  # With the first and the last day of every season.
    for folder, datasets in {
        "cpm/pr": [writers.climate("pr", rain, "kg m-2 s-1", "1980-12-01", fine, pole)],
        "cpm/wind": [
            writers.climate(f"{a}_wind", speeds * w + 1e-9, "m s-1", "1980-12-01", (y, x), pole, pressure=pressure)
            for a, w in zip("xy", along, strict=True)
        ],
        "gcm": [
            writers.climate(f"{a}_wind", 2 * speeds * w * np.ones(20), "m s-1", "1980-12-01", globe, pressure=pressure)
            for a, w in zip("xy", [np.cos(np.radians(globe[0]))[:, None], np.full((14, 1), 1e-9)], strict=True)
        ],
    }.items():
        (tmp_path / "raw/ukcp18" / folder).mkdir(parents=True)
        for number, dataset in enumerate(datasets):
            dataset.isel(time=kept).to_netcdf(f"raw/ukcp18/{folder}/{number}.nc")
    box = {"grid.box": "-0.24,0.24,361.72,362.36", "dates": "1980-12/1983-11"}
    cpm = prepared(box | {"output": "data/ukcp18_cpm.nc"}, "prepare_ukcp18.py")
    gcm = prepared(box | {"output": "data/ukcp18_gcm.nc"}, "prepare_ukcp18.py:gcm")
    peak = cpm["precipitation"][cpm["precipitation"].argmax(...)]
    assert peak["time"].item().isoformat() == "1982-01-16T00:00:00"
    np.testing.assert_allclose([peak["y"], peak["x"], peak], [0.04, 361.84, 99], rtol=1e-5)
    expected = 2 * speeds[kept] * np.sin(np.radians(cpm["lat_coarse"].values)) / EARTH_RADIUS
    np.testing.assert_allclose(cpm["vo850"], expected, rtol=0.03)
    np.testing.assert_allclose(gcm["vo850"], 2 * expected, rtol=0.01)

    options = TINY | {"evaluate.ablation": "", "gcm.inputs": "adjusted", "train.steps": 10}
    options |= {"evaluate.baselines": "bilinear", "sampler.steps": 2, "train.validation_times": 4}
    options |= dict.fromkeys(["train.validation_members", "sample.members", "gcm.members"], 2)
    assert (
        diffusion_main(
            [f"--config={ROOT}/configs/ukcp18.py", "--workdir=run", *(f"--config.{k}={v}" for k, v in options.items())]
        )
        == 0
    )
    assert "Driven by a GCM" in (tmp_path / "run/report.html").read_text()
    assert xr.load_dataset("run/forecasts/ukcp18_cpm.nc").sizes["time"] == 48  # Whole seasons, by their bounds.

    Path("today").mkdir()
    for path in Path("raw/ukcp18/cpm/wind").iterdir():
        xr.load_dataset(path, decode_times=False).isel(time=[1, 2]).to_netcdf(f"today/{path.name}")
    assert diffusion_main(["--workdir=run", "--inputs=today", "--output=rain.nc"]) == 0
    xr.testing.assert_allclose(xr.load_dataset("rain.nc"), diffusion_jax.load("run").sample(cpm.isel(time=[1, 2]), 2))
    opened = [xr.load_dataset(path) for path in Path("today").iterdir()]
    xr.testing.assert_allclose(xr.load_dataset("rain.nc"), diffusion_jax.load("run").sample(opened, 2))
    assert not list(tmp_path.glob(".*"))


def test_an_hour_needs_most_of_its_scans_and_a_day_all_its_hours(here, capsys):
    def gappy(time, lon, lat):
        return np.where((lon > 0) & (time.hour == 5) & (time.minute < 15), np.nan, 2.0)

    writers.radar_day(here / "raw/nimrod/2.tar", "2018-01-02", gappy, skipped=[0, 1, 12, 13, 14])
    rain = prepared(OWN | {"on_misalignment": "warn"})["precipitation"][24:]
    assert (
        "Kept as NaN, since the target has an hour with fewer than 10 scans: 1 period, ending 2018-01-02T02:00"
        in capsys.readouterr().out
    )
    assert np.allclose(rain[0], 2) and rain[1].isnull().all()
    np.testing.assert_allclose(rain[5, 0], [2, 2, np.nan, np.nan])
    days = prepared(
        OWN | {"period_hours": 24, "output": "days.nc", "inputs.variables": "tp,sp,tisr", "inputs.snapshot_hours": 12}
    )
    assert days["precipitation"][1].isnull().all() and days["precipitation"].attrs["units"] == "mm/day"
    hours = prepared(OWN | {"output": "hours.nc", "inputs.variables": "tp,tisr", "dates": "2018-01-01"})
    for name in "precipitation", "precipitation_coarse", "tisr":
        np.testing.assert_allclose(days[name][0], hours[name].sum("time"), rtol=1e-5)
    np.testing.assert_allclose(days["sp"][:, 0, 0], [1e5 + 17, 1e5 + 41])
    six = prepared(
        OWN | {"period_hours": 6, "day_start": 9, "output": "six.nc", "dates": "2018-01-01T00/2018-01-01T15"}
    )
    np.testing.assert_array_equal(six["time_bounds"][0], np.array(["2018-01-01T03", "2018-01-01T09"], "M8[ns]"))
    np.testing.assert_allclose(six["precipitation"][0], hours["precipitation"][3:9].mean("time"), rtol=1e-5)


def test_stage4s_hours_and_longer_totals_never_both_count(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = writers.HRAP(-96.375, 42.625)
    depth = np.zeros((881, 1121))
    row, column = round((y + 7_617_605) / 4762.5), round((x + 1_902_531) / 4762.5)
    depth[row - 1 : row + 2, column - 1 : column + 2] = 9
    members = [(f"{n}", writers.stage4(depth, f"2018-01-01T0{n}", 1)) for n in (1, 2)] + [
        ("both", writers.stage4(3 * depth, "2018-01-01T02", 2))
    ]
    nimrod_files.write_tar(tmp_path / "ST4", members)
    era5(HOURS, LAT - 9, LON + 263.5, tp=COARSE_DEPTHS).to_netcdf("era5.nc")
    options = SMALL | {"grid.box": "42,43,-97,-96", "target.paths": "ST4", "inputs.paths": "era5.nc"}
    hours, both = (
        prepared(options)["precipitation"],
        prepared(options | {"period_hours": 2, "output": "2.nc"})["precipitation"],
    )
    assert hours.sizes["time"] == 2 and hours[0, 2, 2] == hours[0].sum() > 0
    np.testing.assert_allclose(both[0], 1.5 * hours[0], rtol=1e-5)


def test_forecasts_by_lead_with_their_members_or_statistics(here, capsys):
    for issued, rate in ("2018-01-01T00", 1), ("2018-01-01T12", 10):
        fields = (
            ifs(1e-3 * rate * (n + 1) * step, issued, step, number=n) for n in range(3) for step in range(0, 27, 3)
        )
        (here / f"{rate}.grib").write_bytes(b"".join([*fields, *(ifs(rate, issued, n, "sp") for n in (6, 12, 18, 24))]))
    options = OWN | {
        "inputs.paths": "*.grib",
        "inputs.variables": "tp,sp",
        "period_hours": 6,
        "on_misalignment": "warn",
    }
    assert main(arguments(options)) == 1 and "at leads of 6, 18 hours" in capsys.readouterr().err
    rain = prepared(options | {"inputs.leads": "6/18"})["precipitation_coarse"][..., 0, 0]
    np.testing.assert_allclose(rain, np.outer([1, 1, 10, 10, 10], [1, 2, 3]), rtol=1e-4)
    data = prepared(options | {"inputs.leads": "6,18", "inputs.ensemble": "statistics", "output": "leads.nc"})
    assert data["time"].values.astype("M8[h]").astype(str).tolist() == ["2018-01-01T18"]
    np.testing.assert_allclose(data["precipitation_coarse"].sel(lead_time=[6, 18])[0, :, 0, 0], [20, 2], rtol=1e-4)
    np.testing.assert_allclose(data["precipitation_coarse_spread"][0, :, 0, 0], [10, 1], rtol=1e-4)


def test_an_earlier_forecast_serves_where_the_latest_lacks_a_field(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    earlier = [ifs(1, "2018-01-01T00", 12, name) for name in ("sp", "tcwv")]
    Path("runs").write_bytes(b"".join([*earlier, ifs(2, "2018-01-01T06", 6, "sp")]))
    data = prepared(SMALL | {"inputs.paths": "runs", "inputs.variables": "sp,tcwv", "inputs.leads": "6/12"})
    assert data.sizes["time"] == 1 and np.allclose(data["sp"], 1)


def test_a_finer_source_is_averaged_by_default_so_that_no_storm_is_skipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rain, axes = np.zeros((1, 20, 20)), (51.525 + 0.05 * np.arange(20), -0.475 + 0.05 * np.arange(20))
    rain[0, 0, 0] = 100  # Far from any coarse centre.
    writers.climate("pr", rain, "mm/day", "2000-01-01", axes).to_netcdf("fine.nc")
    data = prepared(SMALL | {"inputs.paths": "fine.nc", "period_hours": 24})
    np.testing.assert_allclose(data["precipitation_coarse"][0], [[1, 0], [0, 0]], atol=0.01)


def test_each_member_of_a_climate_run_keeps_its_own_rain(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for number in 1, 4:
        rain = writers.climate("pr", np.full((3, 9, 9), number), "mm/day", "2000-02-29", (LAT, LON))
        rain.expand_dims(ensemble_member=[number]).to_netcdf(f"{number}.nc")
    options = SMALL | {"period_hours": 24, "target.paths": "?.nc", "inputs.paths": "?.nc"}
    data = prepared(options).sel(input_member=4)
    assert np.allclose(data["precipitation"], 4) and np.allclose(data["precipitation_coarse"], 4)
    assert main(arguments(options | {"target.paths": "1.nc"})) == 1 and "same members" in capsys.readouterr().err


def test_the_recipe_for_cordex_and_its_gcm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    axes = -23.375 + 0.11 * np.arange(140, 178), -28.375 + 0.11 * np.arange(172, 212)  # Some of EUR-11's cells.
    rain, globe = np.random.default_rng(0).gamma(1, 1e-4, (2, 38, 40)), (np.arange(38.0, 50), np.arange(20.0))
    for folder in "cordex", "cmip":
        (tmp_path / "raw" / folder).mkdir(parents=True)
    for name, units in {"pr": "kg m-2 s-1", "psl": "Pa", "ua": "m s-1", "va": "m s-1", "ta": "K", "hus": "1"}.items():
        level = {} if name.startswith("p") else {"plev": ((), 85000.0, {"units": "Pa"})}
        regional = writers.climate(name + "850" * len(level), rain, units, "2050-01-01", axes, (39.25, -162), **level)
        regional.to_netcdf(f"raw/cordex/{name}.nc")
        writers.climate(name, np.full((2, 12, 20), 1e-4), units, "2050-01-01", globe, **level).to_netcdf(
            f"raw/cmip/{name}.nc"
        )
    box = {"grid.box": "-7.7,-4.18,-9.07,-5.55"}
    data = prepared(box | {"output": "data/cordex.nc"}, "prepare_cordex.py")
    np.testing.assert_allclose(data["precipitation"], 86400 * rain[:, 3:35, 4:36], rtol=1e-4)
    np.testing.assert_allclose(data["ua850"], rain[:, 3:35, 4:36].reshape(2, 2, 16, 2, 16).mean((2, 4)), rtol=1e-3)
    assert np.allclose(prepared(box | {"output": "gcm.nc"}, "prepare_cordex.py:gcm")["hus850"], 1e-4)
    xr.testing.assert_allclose(
        regrid(open_rainfall("raw/cordex/pr.nc"), data, "nearest").variable * 24, data["precipitation"].variable
    )


def test_the_recipe_for_open_forecasts_and_imerg(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in "ifs", "imerg":
        (tmp_path / "raw" / folder).mkdir(parents=True)
    fields = [("tp", {}), ("sp", {}), ("tcwv", {}), ("mucape", {})]
    fields += [(name, {"typeOfLevel": "isobaricInhPa", "level": 700}) for name in "uv"]
    keys = {"sample": "regular_ll_sfc_grib2", "lon": LON % 360}
    messages = (
        writers.message(1e-3 * step**2, "2026-01-01", name, **keys, step=step, **more)
        for name, more in fields
        for step in (6, 12, 18)
    )
    (tmp_path / "raw/ifs/run").write_bytes(b"".join(messages))
    for half_hour in range(12, 36):
        writers.imerg(
            f"raw/imerg/{half_hour}",
            np.full((20, 20), half_hour),
            f"2026-01-01T{half_hour // 2:02d}:{half_hour % 2 * 30:02d}",
        )
    data = prepared({"grid.box": "51.3,51.9,0,0.6", "output": "out.nc"}, "prepare_ifs_imerg.py").isel(
        y=0, x=0, y_coarse=0, x_coarse=0
    )
    np.testing.assert_array_equal(data["time"].dt.hour, [12, 18])
    np.testing.assert_allclose(
        [data["precipitation"], data["precipitation_coarse"]], [[17.5, 29.5], [18, 30]], rtol=1e-4
    )


def test_a_broken_scan_that_may_be_skipped_costs_only_itself(here, capsys):
    with tarfile.open("raw/nimrod/1.tar") as archive:
        members = [(member.name, archive.extractfile(member).read()) for member in archive]
    nimrod_files.write_tar(here / "raw/nimrod/1.tar", [(members[0][0], members[0][1][:-8] + bytes(8)), *members[1:]])
    assert main(arguments(OWN)) == 1 and "201801012355" in capsys.readouterr().err
    assert prepared(OWN | {"on_damage": "skip"})["precipitation"].count() == 48 * 16
    assert "Skipped: 'metoffice" in capsys.readouterr().out


def test_later_files_are_added_and_used_ones_may_go(here, monkeypatch, capsys):
    whole = prepared(OWN | {"output": "whole.nc"})
    shutil.move("raw/nimrod/2.tar", "later.tar")
    assert prepared(OWN).sizes["time"] == 24
    shutil.move("later.tar", "raw/nimrod/2.tar")
    (here / "raw/nimrod/1.tar").unlink()
    xr.testing.assert_identical(prepared(OWN), whole)
    assert "no longer given: 24 periods, ending 2018-01-01T01:00 to" in capsys.readouterr().out
    writers.radar_day(here / "other.tar", "2018-01-02", lambda time, lon, lat: 0 * lon)
    assert main(arguments(OWN | {"target.paths": "other.tar"})) == 1 and "would be mixed" in capsys.readouterr().err
    monkeypatch.setattr(pipeline, "make_chunk", lambda *_: pytest.fail("Finished work was done again"))
    xr.testing.assert_identical(prepared(OWN), whole)
    assert main(arguments(OWN | {"grid.factor": 1})) == 1 and "its grid.factor is 2, not 1" in capsys.readouterr().err
    assert main(arguments(OWN | {"output": "raw/era5/uk/levels.nc"})) == 1 and "exists" in capsys.readouterr().err


def test_work_is_made_again_whenever_its_files_differ_or_are_put_to_another_use(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def write(name, rate, days=3):
        rain = writers.climate("pr", np.full((days, 9, 9), rate), "mm/day", "2000-01-01", (LAT, LON))
        rain.to_netcdf(name, format="NETCDF3_64BIT")
        os.utime(name, (0, 0))  # As some archives unpack.

    def rates(**changes):
        data = prepared(options | changes)
        return [round(data[name][0].mean().item(), 3) for name in ("precipitation", "precipitation_coarse")]

    options = SMALL | {"period_hours": 24, "target.paths": "a", "inputs.paths": "b"}
    write("a", 1), write("b", 2)
    assert rates() == [1, 2]
    write("a", 3)  # Of the same name, size and time.
    assert rates() == [3, 2]
    write("a", 4)
    assert rates(dates="2000-01-01") == [4, 2]
    write("a", 3)  # The first chunk was made from this, but the second has replaced one of its days.
    assert rates() == [3, 2]
    assert main(arguments(options | {"target.paths": "b", "inputs.paths": "a"})) == 1
    assert "would be mixed" in capsys.readouterr().err
    dataset = xr.load_dataset("a", decode_times=False).isel(time=[0, 2])
    dataset.to_netcdf("a")
    assert prepared(options).sizes["time"] == 3
    assert "no longer given: 1 period, ending 2000-01-03T00:00" in capsys.readouterr().out

    Path("z").write_bytes(writers.message(0, "2018-01-01", "z") + writers.message(1, "2018-01-01", "lsm"))
    assert "land_fraction" not in prepared(options | {"terrain.elevation": "z"})
    assert "land_fraction" in prepared(options | {"terrain.elevation": "z", "terrain.land": "z"})


def test_fingerprints_are_those_that_earlier_releases_stored(tmp_path):
    (path := tmp_path / "rain.nc").write_bytes(b"rain")
    os.utime(path, (0, 0))
    assert plan.fingerprint_source(path, "target") == "5f0e1a6e6c5afe0bf805"


def test_a_dataset_is_still_current_when_its_files_have_moved(here, monkeypatch):
    expected = prepared(OWN)
    shutil.move("raw", "moved")
    monkeypatch.setattr(pipeline, "make_chunk", lambda *_: pytest.fail("Finished work was done again"))
    xr.testing.assert_identical(
        prepared(SMALL | {"target.paths": "moved/nimrod", "inputs.paths": "moved/era5/uk/s*.nc"}), expected
    )


def test_a_damaged_part_is_made_again_and_a_dataset_that_a_tool_has_rewritten_is_refused(here, monkeypatch, capsys):
    options = SMALL | {"inputs.paths": "raw/era5/uk/single.nc"}
    with monkeypatch.context() as patch:
        patch.setattr(pipeline.Store, "finish", lambda self: sys.exit())
        with pytest.raises(SystemExit):
            main(arguments(options))
    part = min(here.glob(".out.nc.parts/*"))
    part.write_bytes(part.read_bytes()[:-30])
    rain = prepared(options)["precipitation_coarse"]
    xr.testing.assert_identical(rain, prepared(options | {"output": "whole.nc"})[rain.name])
    with h5py.File("out.nc", "r+") as file:
        del file[rain.name]
        file.create_dataset(rain.name, data=rain, chunks=(1, 2, 2), compression="gzip", shuffle=True)
    assert main(arguments(options)) == 1 and "is not as 'prepare' wrote it" in capsys.readouterr().err


LARGE = OWN | {"grid.resolution": 0.0008, "grid.factor": 50, "target.method": "nearest"}  # So a chunk is four hours.


def test_a_killed_job_of_several_processes_resumes(here, capsys):
    options = LARGE | {"dates": "2018-01-01T00/2018-01-01T15"}
    with subprocess.Popen([sys.executable, "-m", "downscaling", *arguments(options, workers=2)]) as process:
        while len(list(here.glob(".out.nc.parts/*"))) < 2:  # The first is whole once the second is begun.
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    data = prepared(options)
    assert "chunks are already done" in capsys.readouterr().err and not list(here.glob(".*"))
    np.testing.assert_allclose(data["precipitation"].max(["y", "x"]), np.full(16, 12), rtol=0.02)


def test_a_dask_cluster_gives_the_same_dataset(here, monkeypatch):
    expected = prepared(OWN)
    monkeypatch.setattr("downscaling.preparation.plan.CHUNK_VALUES", 500)
    monkeypatch.setattr("distributed.comm.inproc.get_ip", lambda: "127.0.0.1")  # It would look for a route out.
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        protocol="inproc://",
    ) as cluster:
        assert main([*arguments(OWN | {"output": "dask.nc"}), f"--scheduler={cluster.scheduler_address}"]) == 0
        assert cluster.scheduler.n_tasks >= 2
    xr.testing.assert_identical(xr.load_dataset("dask.nc"), expected)


def test_damage_stops_the_job_with_its_work_kept_unless_it_may_be_skipped(here, monkeypatch, capsys):
    monkeypatch.setattr("downscaling.preparation.plan.CHUNK_VALUES", 500)
    dataset = xr.load_dataset("raw/era5/uk/single.nc").isel(valid_time=slice(40, None))
    (dataset * 2).to_netcdf("raw/era5/uk/second.nc")
    assert main(arguments(OWN)) == 1 and "comes twice" in capsys.readouterr().err and not (here / "out.nc").exists()
    (here / "raw/era5/uk/second.nc").write_text("<html>Please log in")
    assert main(arguments(OWN)) == 1 and "second.nc holds no data but text" in capsys.readouterr().err
    assert prepared(OWN | {"on_damage": "skip"}).sizes["time"] == 48
    printed = capsys.readouterr()
    assert "2 of 3 chunks are already done" in printed.err and "Skipped: " in printed.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid.box": "10,11,0,1"}, "is outside"),
        ({"grid.box": "52,54,0,1"}, "single.nc (9x9 cells, lat 51 to 53, lon -1 to 1) covers only 50%"),
        ({"grid.box": "52,51,0,1"}, "SOUTH,NORTH"),
        ({"inputs.paths": "monthly.nc"}, "monthly or longer means, such as the 744 hours to 2018-02-01T00:00 in"),
        ({"inputs.variables": "sp,vo850"}, "no field 'u850'"),
        ({"inputs.paths": "sparse.nc", "period_hours": 6}, "--config.inputs.product=era5 if"),
        ({"inputs.paths": "sparse.nc", "period_hours": 6, "inputs.product": "era5"}, "No period of 6 hours is"),
        ({"inputs.paths": "earlier.nc"}, "no time in common"),
        ({"inputs.leads": "six"}, "6/18"),
        ({"inputs.product": "era6"}, "era5-land"),
        ({"period": "6"}, "period_hours"),
        ({"terrain.elevation": "voids.tif"}, "voids.tif has heights from -32768"),
    ],
)
def test_what_cannot_be_made_is_refused(here, capsys, options, message):
    monthly = era5(["2018-01-01T06"], tp=1e-3)
    monthly["tp"].attrs["GRIB_stepType"] = "avgad"
    for name, dataset in (
        ("monthly", monthly),
        ("sparse", era5(HOURS[::2], tp=COARSE_DEPTHS[::2])),
        ("earlier", era5(HOURS - pd.Timedelta(days=9), tp=COARSE_DEPTHS)),
    ):
        if options.get("inputs.paths") == f"{name}.nc":
            dataset.to_netcdf(f"{name}.nc")
    writers.geotiff("voids.tif", np.int16([[5, -32768], [5, 5]]), 53, -1, 1)
    assert main(arguments(OWN | options)) == 1 and message in capsys.readouterr().err and not (here / "out.nc").exists()


@pytest.mark.parametrize(
    ("depths", "fault"),
    [
        (np.roll(COARSE_DEPTHS, 2, axis=0), "of 2 hours later"),
        (COARSE_DEPTHS[:, ::-1], "flipped north to south"),
        (COARSE_DEPTHS[..., ::-1], "flipped east to west"),
    ],
)
def test_a_shift_or_a_flip_is_found(here, capsys, depths, fault):
    era5(HOURS, tp=depths).to_netcdf("wrong.nc")
    assert (
        main(arguments(OWN | {"inputs.paths": "wrong.nc", "grid.factor": 1})) == 1 and fault in capsys.readouterr().err
    )
    if "later" in fault:  # Its maps are slow to draw.
        assert main(["inspect", "out.nc"]) == 0 and fault in capsys.readouterr().out


def test_inspect_describes_providers_files_and_overwrites_only_its_own_maps(here, capsys):
    tile = writers.geotiff(here / "tile.tif", np.int16([[1, 2], [3, 4]]), 51, 0, 0.5)
    for _ in range(2):
        assert main(["inspect", "raw/nimrod/1.tar", "raw/era5/uk/levels.nc", str(tile)]) == 0
    printed = capsys.readouterr().out
    assert "288 times, 2018-01-01T00:00 to 2018-01-01T23:55; snapshots" in printed and "u700 (m s**-1): 9x9" in printed
    assert "GeoTIFF" in printed and (here / "1.tar.png").read_bytes().startswith(b"\x89PNG")
    assert main(["inspect", "raw/nimrod/1.tar", "--output=tile.tif"]) == 1


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((f"cooper.py:{region}", (94, 94)) for region in ("uk", "portland", "sioux_city", "washington", "uk_hres")),
        ("ukcp18.py", (64, 64)),
        ("ifs_imerg.py", (34, 28)),
        ("cordex.py:gcm", (4, 5)),
    ],
)
def test_the_recipes_have_their_grids(name, shape):
    found = recipe.read_recipe(f"{ROOT}/configs/prepare_{name}", {})
    assert found.grid.coarse_shape == shape and "raw/" not in json.dumps(found.treatment())


def test_the_manuals_example_runs(here):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/providers.md").read_text(), re.DOTALL)[1], names)
    assert names["on_the_wind_grid"].shape == (9, 9) and names["on_the_wind_grid"].max() > 1


def test_every_field_of_a_recipe_is_documented():
    page = (ROOT / "docs/preparing.md").read_text()
    assert not [name for name in config.flatten(recipe.base().to_dict()) if f"`{name}`" not in page]
