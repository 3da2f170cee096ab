"""What the formats' own documents say, on files that are written here with none of the readers' code."""

import bz2
import datetime
import lzma
import shutil
import subprocess

import cfgrib
import h5py
import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import nimrod_files
from downscaling import InputError, open_field, open_rainfall
from downscaling.cf import axes, times, units
from tests.advice import options_in
from tests.providers import writers
from tests.providers.test_readers import SCAN, assert_rain
from tests.providers.writers import LAT, LON, era5, ifs, message
from verification import xarray as named

DEPTHS = np.random.default_rng(0).gamma(1, 2, (4, 9, 9)).round(2)  # In mm, north first.
NORTHWARDS, START = DEPTHS[:, ::-1], pd.Timestamp("2021-03-01")
DAYS = pd.date_range(START, periods=5)


def after(*hours):
    return START + pd.to_timedelta(hours, "h")


def ncep(values, first, last, **keys):
    form = {"centre": 7, "productDefinitionTemplateNumber": 8, "parameterCategory": 1, "parameterNumber": 8}
    form |= {"typeOfProcessedData": 1, "stepType": "accum", "stepRange": f"{first}-{last}"}
    return message(values, START, None, "regular_ll_sfc_grib2", lon=LON % 360, **form | keys)


def plain(values=NORTHWARDS, stamps=DAYS[:4], name="precip", **attributes):
    return xr.Dataset(
        {name: (("time", "lat", "lon"), values, attributes)}, {"time": stamps, "lat": LAT[::-1], "lon": LON}
    )


@pytest.mark.parametrize("has_totals_too", [False, True], ids=["GEFS", "GFS"])
def test_buckets_are_differenced_and_each_period_comes_once(save, has_totals_too):
    spans = [(0, 1), (0, 2), (2, 3), (2, 4)] + [(0, 1), (0, 2), (0, 3), (0, 4)] * has_totals_too
    data = b"".join(ncep(DEPTHS[first:last].sum(0), 3 * first, 3 * last) for first, last in spans)
    assert_rain(open_rainfall(save(data)), NORTHWARDS / 3, after(3, 6, 9, 12), 3)


@pytest.mark.parametrize(
    "keys",
    [
        {"productDefinitionTemplateNumber": 9},
        {"productDefinitionTemplateNumber": 10},
        {"productDefinitionTemplateNumber": 12, "derivedForecast": 4},
        {"stepType": "max"},
    ],
    ids=["probability", "centile", "spread", "maximum"],
)
def test_a_statistic_in_grib_is_never_rain(save, keys):
    statistic = ncep(DEPTHS[1], 0, 6, **keys)
    with pytest.raises(InputError, match="no field 'precipitation'"):
        open_rainfall(save(statistic))
    assert_rain(open_rainfall(save(statistic + ncep(DEPTHS[0], 0, 6), "both")), NORTHWARDS[:1] / 6, after(6), 6)


def test_era5s_spread_is_not_a_member(save):
    keys = {"marsClass": "ea", "marsStream": "enda", "marsType": "es", "stepType": "accum", "stepRange": "0-3"}
    with pytest.raises(InputError, match="precipitation_spread"):
        open_rainfall(save(message(DEPTHS[0] / 1000, START, **keys)))


def test_icon_has_totals_since_its_start(save):
    keys = {"centre": 78, "parameterNumber": 52}
    data = b"".join(ncep(DEPTHS[:n].sum(0), 0, n, **keys) for n in range(5))
    assert_rain(open_rainfall(save(data)), NORTHWARDS, after(1, 2, 3, 4), 1)


def test_a_total_that_is_coded_as_an_instant_is_asked_about(save):
    path = save(ncep(DEPTHS[0], 0, 0, productDefinitionTemplateNumber=0, stepType="instant", stepRange="0",
                     parameterCategory=15, parameterNumber=5))  # fmt: skip
    options = {}
    for _ in range(2):
        with pytest.raises(InputError) as question:
            open_rainfall(path, **options)
        options |= options_in(str(question.value).replace("=N", "=24"))[-1]
    assert_rain(open_rainfall(path, **options), NORTHWARDS[:1] / 24, [START], 24)


@pytest.mark.parametrize("centre", ["ecmf", "kwbc"])
def test_a_forecast_that_cfgrib_converted_is_read_like_its_grib_file(save, centre):
    totals = [(6 * n, DEPTHS[:n].sum(0)) for n in range(1, 5)]
    write = {"ecmf": lambda step, mm: ifs(mm / 1000, START, step), "kwbc": lambda step, mm: ncep(mm, 0, step)}[centre]
    path = save(b"".join(write(*total) for total in totals), "run.grib")
    converted = cfgrib.open_dataset(path, indexpath="", decode_timedelta=True).load()
    converted.attrs.pop("history")
    for one in path, save(converted):
        assert_rain(open_rainfall(one), NORTHWARDS / 6, after(6, 12, 18, 24), 6)


def test_buckets_that_cfgrib_converted_have_lost_their_periods_and_are_asked_about(save):
    path = save(b"".join(ncep(DEPTHS[n], 6 * n, 6 * n + 6) for n in range(4)), "run.grib")
    converted = cfgrib.open_dataset(path, indexpath="", decode_timedelta=True).load()
    converted.attrs.pop("history")
    with pytest.raises(InputError) as question:
        open_rainfall(path := save(converted))
    assert {"period_hours": 6} in options_in(question.value)
    assert_rain(open_rainfall(path, period_hours=6), NORTHWARDS / 6, after(6, 12, 18, 24), 6)


def test_era5_whose_times_are_never_an_hour_apart_may_be_hours_or_sums(save):
    path = save(era5(after(6, 12, 18, 24), tp=DEPTHS / 1000))
    with pytest.raises(InputError) as question:
        open_rainfall(path)
    for options, hours in ({"product": "era5"}, 1), ({"period_hours": 6}, 6):
        assert options in options_in(question.value)
        assert_rain(open_rainfall(path, **options), NORTHWARDS / hours, after(6, 12, 18, 24), hours)


def test_a_total_that_falls_is_no_running_total(save):
    with pytest.raises(InputError, match="falls by up to"):
        open_rainfall(save(plain(units="mm")), product="running-total").load()


def test_wrf_adds_its_kinds_of_rain_and_its_full_buckets(save):
    dims, totals = ("Time", "south_north", "west_east"), np.concatenate([0 * DEPTHS[:1], NORTHWARDS.cumsum(0)])
    lat, lon = np.broadcast_arrays(LAT[::-1, None] + LON / 20, LON, totals)[:2]
    fields = {"RAINC": totals / 4, "RAINNC": 0.75 * totals % 5, "I_RAINNC": 0.75 * totals // 5}
    dataset = xr.Dataset({name: (dims, values, {"units": "mm"}) for name, values in fields.items()})
    dataset = dataset.assign(XLAT=(dims, lat, {"units": "degree_north"}), XLONG=(dims, lon, {"units": "degree_east"}))
    dataset["Times"] = "Time", after(0, 3, 6, 9, 12).strftime("%Y-%m-%d_%H:%M:%S").values.astype("S")
    rain = open_rainfall(save(dataset.assign_attrs(BUCKET_MM=5.0, SIMULATION_START_DATE="2021-03-01_00:00:00")))
    assert_rain(rain, NORTHWARDS / 3, after(3, 6, 9, 12), 3)
    np.testing.assert_allclose(rain["lat"], lat[0])


def test_imerg_is_half_hourly_only_where_its_file_says_so(save):
    day = {"title": "GPM IMERG Final Precipitation L3 1 day", "BeginDate": "2021-03-01", "EndDate": "2021-03-01"}
    daily = plain(NORTHWARDS[:1], DAYS[:1], "precipitation", units="mm/day", DimensionNames="time,lon,lat")
    path = save(daily.assign_attrs(day, BeginTime="00:00:00.000Z"))
    assert_rain(open_rainfall(path), NORTHWARDS[:1] / 24, DAYS[1:2], 24)
    means = save(plain(name="precipitation", units="mm/hr", DimensionNames="time,lon,lat"), "means")
    with pytest.raises(InputError, match="period"):
        open_rainfall(means)
    assert_rain(open_rainfall(means, product="daily"), NORTHWARDS, DAYS[1:], 24)


def test_mswep_is_asked_where_its_three_hours_end(save):
    path = save(plain(stamps=after(0, 3, 6, 9), name="precipitation", units="mm/3h"))
    with pytest.raises(InputError) as question:
        open_rainfall(path)
    options = {"period_hours": 3, "product": "start-stamped"}
    assert options in options_in(question.value)
    assert_rain(open_rainfall(path, **options), NORTHWARDS / 3, after(3, 6, 9, 12), 3)


def test_the_plain_rain_is_chosen_beside_its_statistics(save):
    flux = {"units": "kg m-2 s-1", "standard_name": "precipitation_flux"}
    dataset = plain(NORTHWARDS / 3600, name="pr", **flux)
    dataset["prhmax"] = (9 * dataset["pr"]).assign_attrs(flux, cell_methods="time: maximum")
    assert_rain(open_rainfall(save(dataset.assign_attrs(frequency="day"))), NORTHWARDS, DAYS[1:], 24)


def test_rain_that_is_opened_by_its_own_name_is_still_rain(save):
    path = save(plain(name="rr", units="mm", standard_name="thickness_of_rainfall_amount"))
    for rain in open_rainfall(path, product="daily"), open_field(path, "precipitation", product="daily"):
        assert_rain(rain, NORTHWARDS / 24, DAYS[1:], 24)
    unknown = open_field(save(plain(name="regen", units="mm", long_name="rain"), "other"), "regen", product="hourly")
    assert unknown.attrs["period_hours"] == 1


@pytest.mark.parametrize("limits", [{"valid_range": [0.0, 250.0]}, {"valid_min": 0.0, "valid_max": 250.0}])
def test_values_outside_the_valid_range_are_gaps(save, limits):
    values, expected = NORTHWARDS.copy(), NORTHWARDS.copy()
    values[0, 0, :2], expected[0, 0, :2] = (255, -3), np.nan
    assert_rain(open_rainfall(save(plain(values, units="mm/h", **limits)), product="daily"), expected, DAYS[1:], 24)


def test_negative_rain_is_refused_and_never_made_dry(save):
    values = np.where(NORTHWARDS > 8, -1.0, NORTHWARDS)
    with pytest.raises(InputError, match="-1"):
        open_rainfall(save(plain(values, units="mm/h")), product="daily").load()


@given(st.integers(1, 48), st.sampled_from(["mm/{}h", "mm {}h-1", "mm/{}hr", "MM/({} hours)", "kg m-2 per {}h"]))
def test_units_that_count_hours_are_divided_by_them(hours, form):
    assert units.rain_scale(form.format(hours), None) == pytest.approx(1 / hours)


@pytest.mark.parametrize(("in_km", "link"), [(False, "crs"), (True, "crs"), (True, "crs: x y")])
def test_a_false_origin_is_in_the_unit_of_the_axes(save, in_km, link):
    scale, axis = 1000 if in_km else 1, 12_000.0 * np.arange(9)
    mapping = {"grid_mapping_name": "lambert_conformal_conic", "standard_parallel": 49.5, "earth_radius": 6371229.0}
    mapping |= {"longitude_of_central_meridian": 10.5, "latitude_of_projection_origin": 49.5}
    mapping |= {"false_easting": 2_925_000 / scale, "false_northing": 2_925_000 / scale}
    coords = {dim: (dim, axis / scale, {"units": "km" if in_km else "m"}) for dim in "yx"}
    dataset = plain(units="mm/h", grid_mapping=link).rename(lat="y", lon="x").assign_coords(coords)
    rain = open_rainfall(save(dataset.assign(crs=((), 0, mapping))), product="daily")
    proj = pyproj.Proj("+proj=lcc +lat_1=49.5 +lat_0=49.5 +lon_0=10.5 +x_0=2925000 +y_0=2925000 +R=6371229")
    np.testing.assert_allclose([rain["lon"], rain["lat"]], proj(*np.meshgrid(axis, axis), inverse=True), atol=1e-4)


def test_latitudes_and_longitudes_prevail_over_a_mapping_that_contradicts_them(save):
    dataset = writers.climate("pr", NORTHWARDS, "mm/h", "2000-01-01", (LON, LON), pole=(39.25, -162))
    lon, lat = np.meshgrid(LON, LAT[::-1])
    dims = dataset["pr"].dims[1:]
    rain = open_rainfall(save(dataset.assign_coords(lat=(dims, lat + lon / 9), lon=(dims, lon))))
    np.testing.assert_allclose(rain["lat"], lat + lon / 9)


def test_projected_grib_has_longitudes_from_minus_180(save):
    lon = open_rainfall(save(writers.stage4(1.0, START, 1, (40, 50))))["lon"]
    assert -125 < lon.min() < lon.max() < -110


@pytest.mark.parametrize("code", [100, 185, 218])
def test_nimrods_other_fields_are_not_rain(save, code):
    with pytest.raises(InputError, match="no rain"):
        open_rainfall(save(SCAN[:40] + code.to_bytes(2) + SCAN[42:]))


def test_a_radar_grid_whose_corners_contradict_its_cells_is_refused(tmp_path):
    path = writers.odim(tmp_path / "radar.h5", np.ones((50, 50), np.uint8), "ACRR", True)
    corner = pyproj.Proj("+proj=laea +lat_0=55 +lon_0=10 +ellps=WGS84")(1e5, -1e5, inverse=True)
    with h5py.File(path, "r+") as file:
        file["where"].attrs.update({"LR_lon": corner[0], "LR_lat": corner[1]})
    assert open_rainfall(path).shape == (1, 50, 50)
    with h5py.File(shrunk := path.rename(tmp_path / "in_km.h5"), "r+") as file:
        file["where"].attrs.update({"xscale": 2.0, "yscale": 2.0})
    with pytest.raises(InputError, match="corners"):
        open_rainfall(shrunk)


def stack(path, values, descriptions=()):
    place = {"crs": "EPSG:4326", "transform": rasterio.Affine(0.25, 0, -1.125, 0, -0.25, 53.125)}
    with rasterio.open(path, "w", "GTiff", 9, 9, len(values), dtype="float32", **place) as file:
        file.write(values)
        for band, text in enumerate(descriptions, 1):
            file.set_band_description(band, text)
    return path


def test_geotiff_stacks_are_dated_by_their_names_or_their_bands(tmp_path):
    values = np.where(DEPTHS > 8, -9999, DEPTHS)
    expected = np.where(NORTHWARDS > 8, np.nan, NORTHWARDS / 24)
    for folder, form in ("chirps", "chirps-v2.0.%Y.%m.%d.tif"), ("prism", "prism_ppt_us_25m_%Y%m%d.tif"):
        (tmp_path / folder).mkdir()
        for day, field in zip(DAYS, values, strict=False):
            stack(tmp_path / folder / day.strftime(form), field[None])
    bands = stack(tmp_path / "bands.tif", values, DAYS[:4].strftime("%Y%m%d_precipitation"))
    for path in tmp_path / "chirps", bands:
        with pytest.raises(InputError, match='product="daily"'):
            open_rainfall(path)
        assert_rain(rain := open_rainfall(path, product="daily"), expected, DAYS[1:], 24)
        np.testing.assert_allclose([rain["lat"], rain["lon"]], [LAT[::-1], LON])
    assert_rain(open_rainfall(tmp_path / "prism", product="daily"), expected, DAYS[:4] + pd.Timedelta("12h"), 24)
    with pytest.raises(InputError, match="no date for each band"):
        open_rainfall(stack(tmp_path / "undated.tif", values), product="daily")


@pytest.mark.parametrize("packer", [bz2, lzma])
def test_bzip2_and_xz_are_unpacked(save, packer):
    scan = nimrod_files.composite(np.ones((2, 3)), datetime.datetime(2018, 1, 1))
    np.testing.assert_array_equal(open_rainfall(save(packer.compress(scan))), np.ones((1, 2, 3)))


@pytest.mark.parametrize("content", [b"time,rain\n2020-01-01,3\n", bz2.compress(b"time,rain\n2020-01-01,3\n")])
def test_a_sound_file_in_another_format_is_not_called_damaged(save, content):
    with pytest.raises(InputError) as error:
        open_rainfall(save(content, "gauges.csv"))
    assert "gauges.csv" in str(error.value) and "damaged" not in str(error.value).split("gauges.csv")[-1]


def test_the_library_of_scores_knows_the_same_names_as_the_readers():
    """`verification` stands alone, so it has lists of its own."""
    assert set(named.MEMBER_DIMS) == set(axes.MEMBER_DIMS) and set(named.LEAD_NAMES) == set(times.LEAD_NAMES)


@pytest.mark.skipif(not shutil.which("cdo"), reason="cdo is not installed")
@pytest.mark.parametrize("terms", [2, 3])
def test_the_bounds_that_cdo_makes_from_stamps_are_not_taken_for_periods(save, tmp_path, terms):
    path = save(plain(stamps=after(3, 6, 9, 12), units="mm"))
    subprocess.run(["cdo", "-s", f"timselsum,{terms}", path, path := tmp_path / "sums.nc"], check=True)
    with pytest.raises(InputError, match="first and last stamps"):
        open_rainfall(path)
    if terms == 2:
        assert_rain(open_rainfall(path, period_hours=6), NORTHWARDS.reshape(2, 2, 9, 9).sum(1) / 6, after(6, 12), 6)
    else:
        with pytest.raises(InputError, match=r"2021-03-01T12:00.*only a part"):
            open_rainfall(path, period_hours=9)


def test_a_stated_period_chooses_among_files_of_several(save):
    paths = [save(plain(units="mm", period_hours=float(hours)), str(hours)) for hours in (1, 24)]
    assert_rain(open_rainfall(paths, period_hours=24), NORTHWARDS / 24, DAYS[:4], 24)


def test_one_time_does_not_show_that_a_providers_step_still_holds(save):
    with pytest.raises(InputError, match='product="monthly"'):
        open_rainfall(save(plain(NORTHWARDS[:1], DAYS[:1], units="mm/day", time_step="day")))


def test_a_valid_range_that_measurements_lie_outside_is_stale(save):
    with pytest.raises(InputError, match="Remove the attributes"):
        open_rainfall(save(plain(units="mm", valid_max=4.0)), product="daily").load()


def test_steps_that_were_differenced_already_are_not_differenced_again(save):
    with pytest.raises(InputError, match="falls by"):
        open_rainfall(save(b"".join(ifs(DEPTHS[n] / 1000, START, 6 * n + 6) for n in range(4)))).load()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tmax_20210301", "named like a statistic"),
        ("rain_prob_20210301", "named like a statistic"),
        ("t2m_20210301", "has no units"),
        ("rain_2021030100_f024", "with no lead"),
    ],
)
def test_a_raster_is_not_taken_for_the_rain_of_its_date_on_no_evidence(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        open_rainfall(stack(tmp_path / f"{name}.tif", DEPTHS[:1]), period_hours=24)


@pytest.mark.parametrize(("suffix", "hour"), [("_12km", 0), ("_05deg", 0), ("_0p25", 0), ("T12Z", 12), ("_0600", 6)])
def test_a_resolution_in_a_name_is_no_hour(tmp_path, suffix, hour):
    rain = open_rainfall(stack(tmp_path / f"rain_20210301{suffix}.tif", DEPTHS[:1]), period_hours=24)
    assert_rain(rain, NORTHWARDS[:1] / 24, after(hour), 24)
