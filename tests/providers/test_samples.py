"""Real files as their providers ship them, against values from iris, pygrib, netCDF4, h5py and rasterio."""

import zipfile

import numpy as np
import pytest

from downscaling import InputError, open_field, open_rainfall
from downscaling.geometry.grids import GEOGRAPHIC, Rectilinear
from downscaling.readers.terrain import read_terrain

MONTH = None
PRODUCTS = {"era5-monthly/old*": "era5-monthly", "era5/tp_cp*": "era5"}


@pytest.fixture
def observations(real_data):
    return real_data / "providers/observations"


@pytest.fixture
def models(real_data):
    return real_data / "providers/models"


def stamps(field):
    return [time.isoformat()[:16] for time in field.indexes["time"]]


@pytest.mark.parametrize(
    ("pattern", "shape", "end", "hours", "valid", "mean", "most", "place"),
    [
        ("nimrod/*0000_1km*", (2175, 1725), "2018-01-01T00:00", 0, 1_170_463, 0.1701898, 45.5625, (51.0474, -5.5325)),
        ("nimrod/met*", (2175, 1725), "2018-01-01T00:55", 0, 14_045_527, 0.1709763, 134.65625, (49.2002, -4.6301)),
        ("nimrod/*accum60*", (3, 3), "2020-01-28T07:00", 1, 9, 0.0694444, 0.09375, None),
        ("nimrod/*ek00_precip*", (3, 3), "2020-01-28T05:00", 0, 9, 0.1111111, 1.0, (50.6882, -6.1923)),
        ("stage4/ST4*", (881, 1121), "2005-01-01T00:00", 1, 616_220, 0.01635448, 13.0, (33.6003, -112.0154)),
        ("stage4/st4*", (881, 1121), "2022-08-10T04:00", 1, 590_556, 0.06982358, 55.375, (36.9546, -89.6634)),
        ("mrms/*GaugeCorr*", (3500, 7000), "2017-01-02T12:00", 1, 15_881_902, 0.1356285, 62.8, (52.025, -106.915)),
        ("mrms/*Pass2*", (3500, 7000), "2022-08-09T15:00", 1, 24_500_000, 0.07662834, 65.3, (33.815, -92.875)),
        ("mrms/PrecipRate*", (3500, 7000), "2021-07-06T00:00", 0, 15_287_379, 0.1845326, 200.0, (25.365, -79.905)),
        ("imerg/*V06B*", (250, 570), "2017-01-03T11:30", 0.5, 142_500, 0.1562874, 18.99558, (46.45, -91.75)),
        ("imerg/*V07A*", (10, 10), "2000-06-01T00:30", 0.5, 70, 0, 0, (-89.65, -179.95)),
        ("opera/T_PAAH*", (2200, 1900), "2018-08-24T18:00", 0, 2_094_143, 0.1451783, 1205.22, (64.5984, -14.9192)),
        ("opera/T_PASH*", (2200, 1900), "2024-11-26T01:00", 1, 2_147_003, 0.08475125, 51.26, (50.5313, 1.0235)),
    ],
)
def test_observations(observations, pattern, shape, end, hours, valid, mean, most, place):
    rain = open_rainfall(observations / pattern)
    assert rain.shape[1:] == shape and stamps(rain)[-1] == end and rain.attrs["period_hours"] == hours
    values = rain.values
    observed = values[~np.isnan(values)]
    assert len(observed) == valid and rain.attrs["units"] == "mm/h"
    np.testing.assert_allclose([observed.mean(dtype=float), observed.max()], [mean, most], rtol=1e-5)
    if place:
        peak = rain[np.unravel_index(np.argmax(values == observed.max()), values.shape)]
        assert peak == observed.max()
        np.testing.assert_allclose([peak["lat"], peak["lon"]], place, atol=2e-4)


@pytest.mark.parametrize(
    ("pattern", "name", "shape", "first", "last", "hours", "mean", "most"),
    [
        ("era5/old_2018*", "tp", (744, 9, 17), "2018-05-01T00", "2018-05-31T23", 1, 0.0650648, 5.81264),
        ("era5/data_stream*", "tp", (744, 5, 7), "2018-05-01T00", "2018-05-31T23", 1, 0.0662742, 3.25871),
        ("era5/data_stream*", "sp", (744, 5, 7), "2018-05-01T00", "2018-05-31T23", 0, 101564, None),
        ("era5/zip_named*", "tp", (168, 21, 21), "2023-09-01T00", "2023-09-07T23", 1, 0.580361, 23.6602),
        ("era5/zip_named*", "sp", (168, 21, 21), "2023-09-01T00", "2023-09-07T23", 0, 97083.1, None),
        ("era5/SURF*", "tp", (744, 4, 5), "2020-01-01T00", "2020-01-31T23", 1, 0.0642149, 1.87133),
        ("era5/SURF*", "tisr", (744, 4, 5), "2020-01-01T00", "2020-01-31T23", 1, 463610, None),
        ("era5/PLEV*", "v700", (744, 4, 5), "2020-01-01T00", "2020-01-31T23", 0, -0.0937919, None),
        ("era5/tp_cp*", "tp", (132, 5, 5), "2014-01-01T12", "2024-12-01T12", 1, 0.133212, 6.29091),
        ("era5/tp_cp*", "cp", (132, 5, 5), "2014-01-01T12", "2024-12-01T12", 1, 0.0992874, None),
        ("era5/hourly.grb", "tp", (48, 9, 9), "2022-07-18T00", "2022-07-19T23", 1, 0.0501066, 4.0617),
        ("era5/tcwv.grib", "tcwv", (119, 2, 3), "2014-01-02T09", "2016-12-25T09", 0, 18.1013, 29.6783),
        ("era5-monthly/old*", "tp", (69, 21, 37), "2016-02-01T00", "2021-10-01T00", MONTH, 0.0774997, 0.410095),
        ("era5-monthly/moda*", "tp", (204, 13, 26), "2008-02-01T00", "2025-01-01T00", MONTH, 0.111095, 0.480375),
        ("era5-land/*.nc", "tp", (744, 11, 14), "2020-01-01T00", "2020-01-31T23", 1, 0.0401728, 2.61406),
        ("ifs/data_fc*", "tp", (7, 55, 76), "2011-12-15T06", "2011-12-16T18", 6, 0.12487, 10.3353),
        ("ifs/data_fc*", "u700", (8, 55, 76), "2011-12-15T00", "2011-12-16T18", 0, 2.37822, None),
        ("ifs/open_data*", "tp", (1, 721, 1440), "2026-07-17T12", "2026-07-17T12", 24, 0.106062, 14.6643),
        ("ifs/CAPE*", "cape", (1, 181, 360), "2013-03-25T00", "2013-03-25T00", 0, 104.568, 6387.12),
        ("ifs/ens_storm*", "z850", (1, 51, 31, 48), "2013-10-28T06", "2013-10-28T06", 0, 12488.1, 15378.8),
        ("ifs/reduced_gg*", "u10", (1, 13280), "2017-10-18T12", "2017-10-18T12", 0, -0.396191, 23.4695),
        ("ifs/O32*", "t_level137", (1, 5248), "2024-03-23T12", "2024-03-23T12", 0, 286.797, 314.109),
        ("ukcp18/pr_12km*", "pr", (30, 112, 82), "2018-05-02T00", "2018-06-01T00", 24, 0.112945, 3.58973),
        ("ukcp18/pr_2.2km*", "pr", (2, 654, 532), "1980-12-02T00", "1980-12-03T00", 24, 0.156549, 3.784),
        ("ukcp18/pr_60km*", "pr", (1, 324, 432), "1980-12-02T00", "1980-12-02T00", 24, 0.0973362, 9.23272),
        ("ukcp18/tas*", "tas", (10, 15, 23, 14), "2018-06-01T00", "2027-06-01T00", 2160, 8.16438, 14.1253),
        ("cordex/small*", "pr", (4, 190, 174), "1958-01-02T12", "1958-01-05T12", 24, 0.0817072, 5.33301),
        ("cordex/pr_NAM*", "pr", (3650, 3, 4), "2051-01-02T00", "2061-01-01T00", 24, 0.1405065, 16.7136),
        ("cmip/pr_day*", "pr", (1, 256, 512), "1961-11-02T00", "1961-11-02T00", 24, 0.0988267, 4.84254),
        ("cmip/*.zip", "pr", (372, 3, 2), "2016-02-01T00", "2047-01-01T00", MONTH, 0.0440061, 0.241237),
    ],
)
def test_models(models, pattern, name, shape, first, last, hours, mean, most):
    field = open_field(models / pattern, name, product=PRODUCTS.get(pattern))
    assert field.shape == shape and (stamps(field)[0], stamps(field)[-1]) == (f"{first}:00", f"{last}:00")
    if hours is MONTH:
        assert set(field["period_hours"].values / 24) == {28, 29, 30, 31}
    assert field.attrs["period_hours"] == (pytest.approx(730.5, abs=1) if hours is MONTH else hours)
    values = field.values.astype(float)
    np.testing.assert_allclose([np.nanmean(values), np.nanmax(values)], [mean, most or np.nanmax(values)], rtol=1e-4)


def test_era5_lands_grib_gives_what_its_netcdf_does(models, tmp_path):
    with zipfile.ZipFile(models / "era5-land/ERA5L_2020_01.zip") as archive:
        whole = archive.read(archive.namelist()[0])
    (tmp_path / "days").write_bytes(whole[: whole.index(b"GRIB", len(whole) // 7)])  # The rest would take seconds.
    rain = open_rainfall(tmp_path / "days")
    assert len(rain) > 96 and rain.max() > 0.1
    np.testing.assert_allclose(rain, open_rainfall(models / "era5-land/*.nc").sel(time=rain["time"]), atol=1e-3)


@pytest.mark.parametrize(
    ("file", "name", "zeros", "mean"),
    [("u850_60km_global.nc", "u850", 14_436, 1.33971), ("19801201.pp", "t850", 175, 269.509)],
)
def test_zeros_below_ground_are_gaps(models, file, name, zeros, mean):
    if file.endswith(".pp"):
        pytest.importorskip("mo_pack")
    field = open_field(models / "ukcp18" / file, name)
    assert field.isnull().sum() == zeros and field.fillna(0).mean().item() == pytest.approx(mean, rel=1e-4)
    assert stamps(field) == ["1980-12-02T00:00"] and field["time"].dt.calendar == "360_day"


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("observations/nimrod/*temperature*", "temperature_2km.*no rain"),
        ("observations/opera/T_PABV*", "T_PABV.*no rain, only DBZH"),
        ("models/ifs/tp_on*", "two grids"),
        ("models/era5-monthly/old*", 'old_expver.*product="era5-monthly"'),
        ("models/era5/tp_cp*", 'tp_cp.*sampled hours or sums.*product="era5"'),
        ("models/era5/*instant.nc", "no field 'precipitation'.*instant.*sp"),
    ],
)
def test_refusals(real_data, pattern, message):
    with pytest.raises(InputError, match=message):
        open_rainfall(real_data / "providers" / pattern)


def test_latitudes_prevail_over_a_mapping_that_names_another_domains_pole(models):
    rain = open_rainfall(models / "cordex/small_rotPole_precipitation.nc")
    np.testing.assert_allclose([rain["lat"][0, 0], rain["lon"][0, 0]], [26.5861, -5.242045], atol=1e-4)


def test_land_cover(observations):
    def land(south, west):
        cell = Rectilinear(GEOGRAPHIC, np.array([south + 0.005]), np.array([west + 0.005]), (0.01, 0.01))
        return read_terrain([], list(observations.glob("worldcover/*")), cell, "nearest")["land_fraction"].item()

    assert land(0.34, 6.73) == pytest.approx(1 - 10_119 / 14_400, abs=1e-5) and land(1.0, 7.5) == 0
