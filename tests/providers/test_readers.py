"""Each product, on files that the tests write."""

import datetime
import gzip
import sys
import zipfile

import eccodes
import ncompress
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from benchmarks import nimrod_files
from downscaling import InputError, open_field, open_rainfall
from downscaling.geometry.grids import GEOGRAPHIC, Rectilinear
from downscaling.readers.terrain import read_terrain
from tests.providers import writers
from tests.providers.writers import LAT, LON, era5, ifs, message

HOURS = pd.date_range("2020-01-30T01", periods=72, freq="h")
DEPTHS = np.random.default_rng(0).gamma(0.5, 1e-3, (72, 9, 9))  # In m, north first.
RATES = 1000 * DEPTHS[:, ::-1]
SINCE_MIDNIGHT = DEPTHS.reshape(3, 24, 9, 9).cumsum(1).reshape(72, 9, 9)
LAND = {"lat": 53 - 0.1 * np.arange(9), "lon": 0.1 * np.arange(9)}
SCAN = nimrod_files.composite(np.array([[1.0, np.nan, 3], [0, 0.5, 0]]), datetime.datetime(2018, 1, 1, 0, 5))


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def assert_rain(rain, expected, times, hours):
    np.testing.assert_allclose(rain, expected, rtol=1e-4, atol=2e-4)
    np.testing.assert_array_equal(rain["time"], pd.DatetimeIndex(times))
    assert rain.attrs["period_hours"] == hours and rain.attrs["units"] == "mm/h"


@pytest.mark.parametrize("form", ["old", "new", "zip", "grib", "zarr", "every third hour"])
def test_era5_in_all_its_forms(save, tmp_path, form):
    dataset, kept = era5(HOURS, old=form in ("old", "zarr"), tp=DEPTHS), slice(None, None, 3 if "third" in form else 1)
    if form == "grib":
        issued = (HOURS - pd.Timedelta(hours=7)).floor("12h") + pd.Timedelta(hours=6)
        steps = [f"{n - 1}-{n}" for n in (HOURS - issued) // pd.Timedelta(hours=1)]
        keys = {"marsClass": "ea", "marsType": "fc", "stepType": "accum"}
        path = save(b"".join(message(d, t, **keys, stepRange=s) for d, t, s in zip(DEPTHS, issued, steps, strict=True)))
    elif form == "zarr":
        dataset = dataset.rename(tp="total_precipitation").drop_attrs(deep=False)
        kept = slice(47)
        dataset.assign_attrs(valid_time_start="2020-01-01", valid_time_stop="2020-01-31").to_zarr(
            path := tmp_path / "arco", zarr_format=2
        )
    else:
        path = save(dataset.isel({"time" if form == "old" else "valid_time": kept}))
    if form == "zip":
        members = {"../a.nc": path.read_bytes(), "b.nc": save(era5(HOURS, sp=1e5)).read_bytes(), "c.json": b"{}"}
        path = zipped(tmp_path / "download.nc", members)
    rain = open_rainfall(path, product="era5" if "third" in form else None)
    assert_rain(rain, RATES[kept], HOURS[kept], 1)
    np.testing.assert_allclose([rain["lat"], rain["lon"]], [LAT[::-1], LON])
    assert not (tmp_path.parent / "a.nc").exists()


def test_an_array_reads_only_what_is_asked_in_any_order(save):
    rain, index = open_rainfall(save(era5(HOURS, tp=DEPTHS))), {"time": [5, 2], "y": slice(7, 1, -2), "x": 3}
    assert not rain.variable._in_memory
    np.testing.assert_allclose(rain.isel(index), RATES[[5, 2], 7:1:-2, 3], rtol=1e-5)
    assert rain.isel(time=[]).values.shape == (0, 9, 9)


def test_old_and_new_files_join_and_a_lone_member_of_the_ensemble_has_its_period(save):
    old, new = era5(HOURS[:30], old=True, tp=DEPTHS[:30]), era5(HOURS[30:], tp=DEPTHS[30:])
    assert_rain(open_rainfall([save(old, "old"), save(new.assign_coords(number=0))]), RATES, HOURS, 1)
    assert_rain(
        open_rainfall(save(era5(HOURS[::3], tp=DEPTHS[::3]).assign_coords(number=3), "3")),
        RATES[::3] / 3,
        HOURS[::3],
        3,
    )


def test_final_data_comes_before_preliminary_data(save):
    final, early = era5(HOURS, old=True, tp=DEPTHS), era5(HOURS, old=True, tp=DEPTHS)
    final["tp"][50:], early["tp"][:40], early["tp"][40:50] = np.nan, np.nan, 0.5
    assert_rain(open_rainfall(save(xr.concat([early, final], pd.Index([5, 1], name="expver")))), RATES, HOURS, 1)
    files = [
        save(era5(HOURS, tp=DEPTHS * n).assign_coords(expver=("valid_time", [f"000{n}"] * 72)), str(n)) for n in (5, 1)
    ]
    assert_rain(open_rainfall(files), RATES, HOURS, 1)
    keys = {"marsClass": "ea", "stepType": "accum", "stepRange": "0-1"}
    both = b"".join(message(1e-3 * n, "2020-01-01T06", **keys, expver=f"000{n}") for n in (5, 1))
    assert_rain(open_rainfall(save(both, "grib")), 1, ["2020-01-01T07"], 1)


@pytest.mark.parametrize(("name", "units"), [("level", "millibars"), ("pressure_level", "hPa"), ("plev", "Pa")])
def test_pressure_levels(save, name, units):
    levels = xr.DataArray(np.array([500, 700]) * (100 if units == "Pa" else 1), dims=name, attrs={"units": units})
    path = save(xr.concat([era5(HOURS, u=5), era5(HOURS, u=7)], name).assign_coords({name: levels}))
    assert (open_field(path, "u700") == 7).all() and open_field(path, "u500").attrs["period_hours"] == 0


def test_era5_land_is_differenced_across_files_and_told_from_era5_on_its_grid(save):
    land = era5(HOURS, **LAND, tp=SINCE_MIDNIGHT)
    files = [save(land.isel(valid_time=part), str(n)) for n, part in enumerate([slice(47, None), slice(47)])]
    assert_rain(open_rainfall(files), RATES, HOURS, 1)
    assert_rain(open_rainfall(files[0]), np.r_[RATES[:1] * np.nan, RATES[48:]], HOURS[47:], 1)
    assert_rain(open_rainfall(save(era5(HOURS, **LAND, tp=DEPTHS))), RATES, HOURS, 1)
    with pytest.raises(InputError, match="declared as era5, but"):
        open_rainfall(files, product="era5")
    days = save(land.isel(valid_time=slice(23, None, 24)), "days")
    with pytest.raises(InputError, match=r"days does not show.*era5-land"):
        open_rainfall(days)
    assert_rain(open_rainfall(days, product="ERA5_Land"), RATES.reshape(3, 24, 9, 9).mean(1), HOURS[23::24], 24)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (era5(HOURS, tp=SINCE_MIDNIGHT), "does not show"),  # ERA5-Land, ordered on a coarser grid.
        (era5(HOURS, **LAND, tp=DEPTHS.cumsum(0)), 'product="running-total"'),
        (era5(HOURS[::3], tp=DEPTHS[::3]), "sampled hours or sums"),
        (era5(["2020-01-01", "2020-02-01"], old=True, tp=1e-3), "era5-monthly"),
        (era5(["2020-01-01T00", "2020-01-01T12", "2020-02-01"], old=True, tp=1e-3), "by hour of the day"),
        (era5(HOURS, old=True, tp=DEPTHS).drop_attrs(deep=False), "no time bounds"),
    ],
)
def test_what_the_content_cannot_tell_is_asked(save, dataset, message):
    with pytest.raises(InputError, match=message):
        open_rainfall(save(dataset))


def test_monthly_means_are_per_day(save):
    dataset = era5(["2020-01-01T06", "2020-02-01T06"], tp=0.0024)
    dataset["tp"].attrs["GRIB_stepType"] = "avgad"
    rain = open_rainfall(save(dataset))
    assert_rain(rain, 0.1, ["2020-02-01", "2020-03-01"], 720)
    assert rain["period_hours"].values.tolist() == [744, 696]


def test_forecast_totals_are_differenced_within_each_start_and_member(save):
    def run(issued, rate):
        return b"".join(
            ifs(1e-3 * rate * (n + 1) * step, issued, step, number=n) for n in (1, 0) for step in (12, 0, 3, 6)
        )

    first, second = save(run("2020-01-01T00", 1), "a"), save(run("2020-01-01T06", 10), "b")
    rain = open_rainfall(first)
    assert_rain(rain[..., 0, 0], [[1, 2]] * 3, ["2020-01-01T03", "2020-01-01T06", "2020-01-01T12"], 4)
    assert rain["period_hours"].values.tolist() == [3, 3, 6] and rain["input_member"].values.tolist() == [0, 1]
    with pytest.raises(InputError, match=r"overlap.*leads="):
        open_rainfall([first, second])
    assert_rain(
        open_rainfall([first, second], leads=(12, 12))[:, 0, 0, 0], [1, 10], ["2020-01-01T12", "2020-01-01T18"], 6
    )


def test_a_reduced_gaussian_grid_keeps_its_points(save):
    rain = open_rainfall(
        save(ifs(np.arange(6114) * 1e-6, "2020-01-01", 1, sample="reduced_gg_pl_32_grib1", levtype="sfc"))
    )
    assert rain.dims == ("time", "cell") and rain[0, 21].item() == pytest.approx(0.021, rel=1e-3)
    np.testing.assert_allclose([rain["lat"][21], rain["lon"][21]], [85.0965, 360 / 27], atol=1e-3)


def test_stage4_periods_are_never_stacked_however_they_are_packed(tmp_path):
    depth = np.zeros((881, 1121))
    depth[398, 729], depth[0] = 12, np.nan
    members = {"a.Z": ncompress.compress(writers.stage4(depth, "2016-01-01T06", 1)), "map.gif": b"GIF89a"}
    members["alaska"] = writers.stage4(1.0, "2016-01-01T06", 6, (5, 5))
    members["b.gz"] = gzip.compress(b"heading\r\n" + writers.stage4(depth, "2016-01-01T06", 6))
    path = nimrod_files.write_tar(
        tmp_path / "month", [("day", nimrod_files.write_tar(tmp_path / "day", members.items()).read_bytes())]
    )
    with pytest.raises(InputError, match="period_hours=6 or 1"):
        open_rainfall(path)
    for hours in 1, 6:
        rain = open_rainfall(path, period_hours=hours)
        assert_rain(rain, depth[None] / hours, ["2016-01-01T06"], hours)
    np.testing.assert_allclose([rain["lat"][398, 729], rain["lon"][398, 729]], [36.9546, -89.6634], atol=1e-4)


@pytest.mark.parametrize(("parameter", "hours"), [(1, 0), (9, 1), (39, 6), (45, 0.25)])
def test_mrms(save, parameter, hours):
    rain = open_rainfall(
        save(gzip.compress(writers.mrms(np.resize([6.0, -3, -1], (9, 9)), "2022-01-01T12", parameter)))
    )
    assert_rain(rain[:, 0, :3], [[6 / (hours or 1), np.nan, np.nan]], ["2022-01-01T12"], hours)
    np.testing.assert_allclose(rain["lon"], LON, atol=1e-6)


def test_imerg_is_stamped_at_its_start_in_a_calendar_that_it_does_not_mean(tmp_path):
    writers.imerg(tmp_path / "a", [[1, 2, -9999.9], [4, 5, 6]], "2020-01-06")
    assert_rain(open_rainfall(tmp_path / "a"), [[[1, 4], [2, 5], [np.nan, 6]]], ["2020-01-06T00:30"], 0.5)


@pytest.mark.parametrize(("quantity", "inner", "end", "hours"), [("RATE", False, "12", 0), ("ACRR", True, "13", 2)])
def test_odim(tmp_path, quantity, inner, end, hours):
    rain = open_rainfall(writers.odim(tmp_path / "a", np.uint8([[0, 255], [5, 9]]), quantity, inner))
    assert_rain(rain, np.array([[[2, 4], [0, np.nan]]]) / (hours or 1), [f"2024-01-01T{end}"], hours)
    np.testing.assert_allclose([rain["y"], rain["x"]], [[-3000, -1000], [1000, 3000]], atol=0.01)
    with pytest.raises(InputError, match="only DBZH"):
        open_rainfall(writers.odim(tmp_path / "b", np.uint8([[0]]), "DBZH", inner))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_nimrod(save, pack):
    rain = open_rainfall(save(pack(SCAN)))
    assert_rain(rain, [[[0, 0.5, 0], [1, np.nan, 3]]], ["2018-01-01T00:05"], 0)
    assert (rain["y"][1], rain["x"][0]) == nimrod_files.UK_CORNER


@pytest.mark.parametrize("calendar", ["360_day", "365_day", "all_leap", "gregorian", "julian"])
def test_a_climate_models_flux_ends_at_its_upper_bound(save, calendar):
    dataset = writers.climate(
        "pr", np.full((3, 2, 2), 1e-4), "kg m-2 s-1", "2051-02-27", [[0, 1], [359, 361]], (37.5, 177.5), calendar
    )
    rain = open_rainfall([save(dataset.assign_attrs(variant_label=label), label) for label in ("r10i1p1", "r2i1p1")])
    last = {"360_day": "2051-02-30", "all_leap": "2051-03-01"}.get(calendar, "2051-03-02")
    assert rain.indexes["time"][-1].isoformat() == f"{last}T00:00:00" and rain.attrs["period_hours"] == 24
    assert rain["input_member"].values.tolist() == ["r2i1p1", "r10i1p1"] and np.allclose(rain, 0.36)
    assert rain["lon"][0].mean() == pytest.approx(-2.5) and rain["lat"][0, 0] == pytest.approx(52.5, abs=0.02)


@pytest.mark.parametrize(
    ("units", "step", "last"),
    [("milliseconds since 2020-01-01", 86_400_000, "2030-12-15"), ("days since 0850-01-01", 1, "0860-12-15")],
)
def test_times_in_small_units_and_far_centuries_are_exact(save, units, step, last):
    dataset = writers.climate("pr", np.ones((1, 2, 2)), "mm/day", "", [[0, 1], [0, 1]], calendar="proleptic_gregorian")
    dataset["time_bnds"] = (dataset["time_bnds"] + 4000) * step
    dataset["time"].attrs["units"] = units
    assert open_rainfall(save(dataset)).indexes["time"][0].isoformat() == f"{last}T00:00:00"


def test_zeros_on_the_unified_models_pressure_levels_are_below_ground(save):
    pressure = (), 850.0, {"units": "hPa"}
    dataset = writers.climate("x_wind", [[[0, 3], [4, 5]]], "m s-1", "2000-01-01", [[0, 1], [0, 1]], pressure=pressure)
    np.testing.assert_array_equal(open_field(save(dataset), "u850"), [[[np.nan, 3], [4, 5]]])


def test_terrain_mosaics(tmp_path):
    grid = Rectilinear(GEOGRAPHIC, np.array([50.25, 50.75]), np.array([-0.25, 0.25, 0.75, 1.25]))
    heights = np.int16(np.arange(20 * 40).reshape(20, 40))
    tiles = [writers.geotiff(tmp_path / f"e{n}", heights[:, 20 * n : 20 * n + 20], 51, n - 0.5, 0.05) for n in (0, 1)]
    classes = np.random.default_rng(0).choice(np.uint8([0, 10, 50, 80]), (40, 60))
    cover = [writers.geotiff(tmp_path / "c", classes, 51, -0.5, 0.025, nodata=0)]
    elevation = read_terrain(tiles, [], grid, "conservative")["elevation"]
    np.testing.assert_allclose(elevation, heights.reshape(2, 10, 4, 10).mean((1, 3))[::-1], atol=0.5)
    expected = np.isin(classes, [10, 50]).reshape(2, 20, 3, 20).mean((1, 3))[::-1]
    np.testing.assert_allclose(
        read_terrain([], cover, grid, "nearest")["land_fraction"], np.c_[expected, [0, 0]], atol=1e-3
    )
    for files in (tiles[:1], []), (tiles, cover):  # The second lacks a tile where the elevation shows land.
        with pytest.raises(InputError, match=r"uncovered.*lon .* to 1\.25"):
            read_terrain(*files, grid, "nearest")


def test_the_ifss_own_terrain(save):
    path = save(message(9806.65, "2020-01-01", "z") + message(0.25, "2020-01-01", "lsm"))
    fields = read_terrain([path], [path], Rectilinear(GEOGRAPHIC, np.array([52, 52.1]), np.array([0, 0.1])), "bilinear")
    assert np.allclose(fields["elevation"], 1000) and np.allclose(fields["land_fraction"], 0.25)


@pytest.mark.parametrize("share", [0.3, 0.97])
@pytest.mark.parametrize("form", ["old", "new", "grib", "gzip", "zip", "tar", "odim"])
def test_a_file_that_is_cut_short_is_named(save, tmp_path, form, share):
    makers = {
        "grib": lambda: save(ifs(1e-3, "2020-01-01", 3) + ifs(DEPTHS[0], "2020-01-01", 6)),
        "gzip": lambda: save(gzip.compress(SCAN)),
        "zip": lambda: zipped(tmp_path / "data", {"a": SCAN}),
        "tar": lambda: save(nimrod_files.write_tar(tmp_path / "data", [("a", SCAN)]).read_bytes()[:2048]),
        "odim": lambda: writers.odim(tmp_path / "data", np.uint8([[1]]), "RATE", True),
    }
    whole = makers.get(form, lambda: save(era5(HOURS, old=form == "old", tp=DEPTHS)))().read_bytes()
    with pytest.raises(InputError, match=r"cut\.nc is damaged or cut short"):
        open_rainfall(save(whole[: int(share * len(whole))], "cut.nc")).load()


def test_other_bad_files_are_named_with_the_cause(save, tmp_path, monkeypatch):
    def refused(paths, message):
        with pytest.raises(InputError, match=message):
            open_rainfall(paths).load()

    refused(save(b"<!DOCTYPE html>\n<title>403 Forbidden", "rain.grib"), r"rain\.grib.*error page.*403")
    refused(save(b"", "none.nc"), r"none\.nc.*empty")
    refused(tmp_path / "*.hdf", "no file at")
    first, second = (save(era5(HOURS, tp=DEPTHS * n), f"copy{n}") for n in (1, 2))
    refused([first, second], "2020-01-30T01:00 comes twice.*copy1.*copy2")
    assert_rain(open_rainfall([first, save(era5(HOURS, old=True, tp=DEPTHS.round(6)))]), RATES, HOURS, 1)
    grib = save(ifs(1e-3, "2020-01-01", 3), "new.grib")
    monkeypatch.setitem(sys.modules, "eccodes", None)
    refused(grib, r"needs the package eccodes.*\[grib\]")


def test_pp_through_iris(save, tmp_path):
    iris = pytest.importorskip("iris")
    dataset = writers.climate(
        "pr", np.full((2, 3, 4), 1e-4), "kg m-2 s-1", "2051-02-29", [[0.0, 1, 2], [359.0, 360, 361, 362]], (37.5, 177.5)
    )
    dataset["pr"].attrs |= {"um_stash_source": "m01s05i216", "cell_methods": "time: mean"}
    for name in "time", "grid_latitude", "grid_longitude":
        dataset[name].attrs |= {"standard_name": name} | ({} if name == "time" else {"units": "degrees"})
    iris.save(iris.load_cube(save(dataset)), str(tmp_path / "rain.pp"))
    rain = open_rainfall(tmp_path / "rain.pp")
    assert np.allclose(rain, 0.36) and rain.indexes["time"][0].isoformat() == "2051-02-30T00:00:00"
    assert rain.attrs["period_hours"] == 24 and rain["lon"][0, 1] == pytest.approx(-2.5)


@pytest.mark.parametrize("sample", ["rotated_ll_sfc_grib2", "regular_gg_sfc_grib1", "polar_stereographic_sfc_grib2"])
def test_other_grib_grids_lie_where_eccodes_puts_them(save, sample):
    handle = eccodes.codes_grib_new_from_samples(sample)
    if "rotated" in sample:
        eccodes.codes_set_key_vals(handle, "latitudeOfSouthernPoleInDegrees=-71,longitudeOfSouthernPoleInDegrees=10")
    lat, lon = (eccodes.codes_get_array(handle, key) for key in ("latitudes", "longitudes"))
    eccodes.codes_set(handle, "bitsPerValue", 24)
    eccodes.codes_set_values(handle, lat + 10 * np.sin(np.radians(lon)))
    field = open_field(save(eccodes.codes_get_message(handle)), eccodes.codes_get(handle, "cfVarName"))
    assert abs(field - field["lat"] - 10 * np.sin(np.radians(field["lon"]))).max() < 1e-3
