"""Whatever is done to a file or a recipe, it is read or refused with an `InputError` that names it."""

import copy
import gzip
import itertools
import json
import os
import shutil
from concurrent import futures

import h5py
import ncompress
import netCDF4
import numpy as np
import pytest
import xarray as xr

from benchmarks import nimrod_files
from downscaling import InputError, config, open_rainfall
from downscaling.geometry.grids import GEOGRAPHIC, Rectilinear
from downscaling.preparation.pipeline import prepared_inputs
from downscaling.preparation.recipe import GridRecipe, Recipe
from downscaling.readers.terrain import read_terrain
from tests.providers import writers
from tests.providers.test_readers import DEPTHS, HOURS, SCAN, zipped

pytestmark = pytest.mark.filterwarnings("ignore")  # Libraries grumble at such files.
CLIMATE = writers.climate("pr", np.ones((3, 2, 2)), "mm/day", "2051-02-27", [[0.0, 1], [359.0, 361]], (37.5, 177.5))
REDUCED = writers.ifs(np.arange(6114) * 1e-6, "2020-01-01", 1, sample="reduced_gg_pl_32_grib1", levtype="sfc")
WRITERS = {
    "nimrod": lambda path: path.write_bytes(SCAN),
    "gzip": lambda path: path.write_bytes(gzip.compress(SCAN, mtime=0)),
    "compress": lambda path: path.write_bytes(ncompress.compress(SCAN)),
    "zip": lambda path: zipped(path, {"a": SCAN}),
    "tar": lambda path: path.write_bytes(nimrod_files.write_tar(path, [("a", SCAN)]).read_bytes()[:2560]),
    "grib1": lambda path: path.write_bytes(writers.ifs(1e-3, "2020-01-01", 3) + writers.ifs(2e-3, "2020-01-01", 6)),
    "grib2": lambda path: path.write_bytes(writers.mrms(1.0, "2022-01-01T12", 9)),
    "odim": lambda path: writers.odim(path, np.uint8([[0, 255], [5, 9]]), "ACRR", True),
    "netcdf": lambda path: CLIMATE.to_netcdf(path, format="NETCDF3_64BIT"),
    "geotiff": lambda path: writers.geotiff(path, np.int16(np.arange(16).reshape(4, 4)), 51, 0, 0.25),
}
ODD = ["", "x", "days since 99999999-01-01", "+proj=nope", 0, -1, 1e300, np.nan, np.array([1.0, 2]), np.zeros(0)]


def read(path, form=""):
    """The values, which must make sense, or None if it is refused."""
    try:
        if form == "geotiff":
            grid = Rectilinear(GEOGRAPHIC, np.array([50.25, 50.75]), np.array([0.25, 0.75]))
            return read_terrain([path], [], grid, "conservative")["elevation"]
        rain = open_rainfall(path).load()
    except InputError as error:
        assert path.name in str(error) and str(error).endswith(".")
        return None
    assert not (rain < 0).any() and rain.attrs["period_hours"] >= 0 and np.isfinite(rain["lat"]).any()
    return rain.values


@pytest.mark.parametrize("form", WRITERS)
def test_a_file_that_is_changed_cut_or_spliced(tmp_path, form):
    WRITERS[form](tmp_path / "whole")
    whole, expected, rng = (tmp_path / "whole").read_bytes(), read(tmp_path / "whole", form), np.random.default_rng(0)
    assert expected is not None
    for number, (place, other) in enumerate(rng.integers(len(whole), size=(40, 2))):
        patch = bytes([rng.choice([0, 127, 128, 255, other % 256])]) * rng.choice([1, 4])
        tails = [b"", whole[other:], *[patch + whole[place + len(patch) :]] * 6]
        (path := tmp_path / f"case{number}").write_bytes(whole[:place] + tails[number % 8])
        values = read(path, form)
        if values is not None and (form in ("gzip", "zip") or not number % 8):  # Checksums, and cuts, leave no doubt.
            np.testing.assert_array_equal(values, expected[: len(values)])


@pytest.mark.parametrize("form", ["odim", "netcdf"])
def test_odd_attributes(tmp_path, form):
    WRITERS[form](whole := tmp_path / "whole")
    if form == "odim":
        with h5py.File(whole) as file:
            places = [
                (name, key) for name in ("where", "dataset1/what", "dataset1/data1/what") for key in file[name].attrs
            ]
    else:
        places = [(name, key) for name, variable in CLIMATE.variables.items() for key in variable.attrs]
        places += [("pr", "scale_factor"), ("pr", "coordinates")]
    for number, ((name, key), value) in enumerate(list(itertools.product(places, ODD))[::3]):
        path = shutil.copy(whole, tmp_path / f"case{number}")
        with h5py.File(path, "r+") if form == "odim" else netCDF4.Dataset(path, "r+") as file:
            file[name].attrs.create(key, value) if form == "odim" else file[name].setncattr(key, value)
        read(path)


def test_what_would_be_read_wrongly_is_refused(tmp_path):
    (tmp_path / "other").write_bytes(bytes(4))
    for name in "backwards", "mirrored", "borrowed":
        with h5py.File(writers.odim(tmp_path / name, np.uint8([[1, 2], [3, 4]]), "ACRR", True), "r+") as file:
            if name == "backwards":
                file["dataset1/what"].attrs["starttime"] = "140000"
            elif name == "mirrored":
                file["where"].attrs["xscale"] = -2e3
            else:
                del file["dataset1/data1/data"]
                file.create_dataset("dataset1/data1/data", (2, 2), "u1", external=[(str(tmp_path / "other"), 0, 4)])
        assert read(tmp_path / name) is None
    CLIMATE.assign(time_bnds=CLIMATE["time_bnds"] * 1e300).to_netcdf(tmp_path / "late")
    assert read(tmp_path / "late") is None


def test_a_message_that_makes_eccodes_abort_costs_only_itself(tmp_path):
    (tmp_path / "bad").write_bytes(REDUCED[:119] + b"\x01" + REDUCED[120:])
    (tmp_path / "good").write_bytes(REDUCED)
    rain = open_rainfall(tmp_path / "good")
    with pytest.raises(InputError, match="bad is damaged"):
        open_rainfall(tmp_path / "bad").load()
    with futures.ThreadPoolExecutor(4) as threads:  # They share the decoder, as Dask's would.
        values = list(threads.map(lambda cell: rain[0, cell].item(), range(40)))
    np.testing.assert_allclose(values, 1e-3 * np.arange(40), atol=1e-5)


def test_links_that_loop_are_passed_over_and_a_pipe_is_refused(tmp_path):
    (tmp_path / "scan").write_bytes(SCAN)
    for name in "ab":
        (tmp_path / name).symlink_to(tmp_path)
    assert len(open_rainfall(tmp_path)) == 1
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="pipe is a broken link, a pipe"):
        open_rainfall(tmp_path)


def test_a_strangers_recipe_gives_inputs_or_is_refused_and_touches_no_other_file(tmp_path):
    writers.era5(HOURS[:2], tp=DEPTHS[:2]).to_netcdf(inputs := tmp_path / "era5.nc")
    (tmp_path / "secret").write_text("Not to be read")
    sound = Recipe(grid=GridRecipe((51.5, 52.5, -0.5, 0.5), 0.25, 2)).treatment()

    def times(recipes):
        try:
            with prepared_inputs(recipes, None, ["precipitation_coarse"], [inputs], tmp_path / "rain.nc") as path:
                return xr.load_dataset(path).sizes["time"]
        except InputError as error:
            assert "secret" not in str(error)

    paths = dict.fromkeys(["paths", "elevation", "land"], str(tmp_path / "secret"))
    naming = {"output": str(tmp_path / "mine.nc"), "dates": "1900"} | dict.fromkeys(
        ["target", "inputs", "terrain"], paths
    )
    assert times({"a": json.dumps(sound | naming)}) == 2
    assert all(times({"a": text}) is None for text in ("", "1", "null", '"grid"', "[]", "[" * 10**5))
    values = [None, "../x", "9" * 400, -1, 10**400, float("nan"), [], [[1]], [1e-3, 1e-3], {"a": 1}]
    for name, value in itertools.product([*config.flatten(sound), "grid", "inputs"], values):
        changed, (section, _, field) = copy.deepcopy(sound), name.rpartition(".")
        (changed[section] if section else changed)[field] = value
        if (name, value) != ("inputs.via", [1e-3, 1e-3]):  # That is possible here, but slow.
            assert times({"a": json.dumps(changed)}) in (None, 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["era5.nc", "secret"]
