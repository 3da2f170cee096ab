"""`prepare` as a Python function, on files, URLs and xarray objects, against what the command writes."""

import collections
import contextlib
import gc
import logging
import os
import subprocess
import sys
import weakref
from pathlib import Path

import fsspec
import numpy as np
import pytest
import xarray as xr
from fsspec.implementations.memory import MemoryFileSystem

from downscaling import InputError, open_field, open_rainfall
from downscaling.preparation import pipeline, recipe
from downscaling.preparation.pipeline import prepare
from downscaling.runtime.progress import log
from tests.helpers import ROOT
from tests.providers import writers
from tests.providers.test_prepare import COARSE_DEPTHS, HOURS, OWN, SMALL, UK, here, prepared, raw  # noqa: F401

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("ignore:Consolidated metadata")]
GRID = {"box": (51.5, 52.5, -0.5, 0.5), "resolution": 0.25, "factor": 2}
AXES = writers.LAT, writers.LON
SINGLE, LEVELS = "raw/era5/uk/single.nc", "raw/era5/uk/levels.nc"


@pytest.fixture
def url(tmp_path):
    yield (url := f"memory://{tmp_path.name}/era5.zarr")
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture
def chunks_made(monkeypatch):
    made, make_chunk = [], pipeline.make_chunk
    monkeypatch.setattr(pipeline, "make_chunk", lambda plan, chunk: made.append(chunk.key) or make_chunk(plan, chunk))
    return made


def test_paths_urls_and_xarray_objects_give_what_the_command_writes(url, capsys):
    expected = prepared(OWN | {"inputs.paths": "raw/era5/uk", "inputs.variables": "tp,sp,tisr,u700", "period_hours": 3})
    capsys.readouterr()
    options = GRID | {"variables": ["tp", "sp", "tisr", "u700"], "period_hours": 3}
    single, levels, before = xr.load_dataset(SINGLE), xr.load_dataset(LEVELS), set(Path().iterdir())
    single.to_zarr(url)
    log.setLevel(logging.NOTSET)  # The command has changed it.
    for inputs in "raw/era5/*/*.nc", [url, Path(LEVELS)], [single, levels.chunk(valid_time=9)]:
        data = prepare("raw/nimrod", inputs, **options)
        xr.testing.assert_identical(data, expected)
    assert set(Path().iterdir()) == before and capsys.readouterr() == ("", "") and "source" not in data.encoding
    xr.testing.assert_identical(single, xr.load_dataset(SINGLE))
    fields = [open_rainfall(url), *(open_field([single, LEVELS], name) for name in ("sp", "tisr", "u700"))]
    xr.testing.assert_allclose(prepare(open_rainfall("raw/nimrod"), fields, **options), expected, atol=1e-5)


def test_a_recipe_is_a_name_a_file_or_a_config():
    expected = prepared(UK | {"dates": "2018-01-01T03"}, "prepare_cooper.py:uk")
    options = {"box": np.array([51.5, 52.5, -0.6, 0.6]), "resolution": 0.1, "factor": 2, "dates": "2018-01-01T03"}
    for config in "prepare_cooper:uk", f"{ROOT}/configs/prepare_cooper.py:uk":
        xr.testing.assert_identical(prepare(config=config, **options), expected)
    assert not Path("data").exists()
    config = recipe.base()
    config.inputs.paths, config.period_hours = SINGLE, 6
    data = prepare(config=config, overrides={"day_start": 3, "inputs.variables": ("sp", "tcwv")}, **GRID)
    assert data["time"].dt.hour[0] == 3 and "tcwv" in data


def test_packed_values_and_winds_along_a_rotated_grid_keep_their_meaning_in_memory():
    packing = {"tp": {"dtype": "i2", "scale_factor": 4e-7, "add_offset": 0.0100001, "_FillValue": -32767}}
    writers.era5(HOURS, old=True, tp=COARSE_DEPTHS).to_netcdf("old.nc", encoding=packing)
    with xr.open_dataset("old.nc") as packed:
        xr.testing.assert_identical(prepare(inputs=packed, **GRID), prepared(SMALL | {"inputs.paths": "old.nc"}))
    axes, level = (np.arange(-3.0, 3), np.arange(0.0, 22)), ((), 850.0, {"units": "hPa"})
    for name in "xy":
        wind = writers.climate(
            f"{name}_wind", np.ones((2, 6, 22)), "m s-1", "2000-01-01", axes, (38, 160), pressure=level
        )
        wind.to_netcdf(f"wind-{name}.nc")
    options = GRID | {"variables": "u850", "period_hours": 24}
    winds = [open_field("wind-*.nc", name) for name in ("u850", "v850")]
    xr.testing.assert_allclose(prepare(inputs=winds, **options), prepare(inputs="wind-*.nc", **options))


@pytest.mark.parametrize("form", ["memory", "lazy", "url"])
def test_an_output_is_extended_and_changed_values_are_never_taken_for_current(form, url, chunks_made, request):
    def pressure(dataset, **options):
        given = {"memory": dataset, "lazy": dataset.chunk(), "url": url}[form]
        data = prepare(inputs=given, variables="sp", output="out.nc", **GRID, **options)
        return still_open.enter_context(data)["sp"].values[:, 0, 0] - 1e5

    era5, still_open = xr.load_dataset(SINGLE), contextlib.ExitStack()  # A notebook keeps its earlier results.
    request.addfinalizer(still_open.close)
    era5.to_zarr(url)
    assert len(pressure(era5, dates="2018-01-01")) == 24
    np.testing.assert_allclose(pressure(era5, dates="2018-01-02"), np.arange(48))
    chunks_made.clear()
    pressure(era5.copy(deep=True), dates="2018-01-02")
    assert bool(chunks_made) == (form == "lazy")
    era5["sp"][30] += 100
    era5[["sp"]].isel(valid_time=[30]).drop_vars(era5.coords).to_zarr(url, region={"valid_time": slice(30, 31)})
    assert pressure(era5, dates="2018-01-02")[30] == 130
    assert xr.load_dataset("out.nc")["sp"][30, 0, 0] == 1e5 + 130


@pytest.mark.parametrize("form", ["url", "lazy", "dask"])
@pytest.mark.parametrize("hours", [1, 12])
def test_only_the_chunks_of_the_box_and_dates_are_fetched_and_each_once(form, hours, url, monkeypatch):
    era5 = writers.era5(HOURS, lon=np.arange(-1, 8, 0.25), sp=1e5, tcwv=1)
    era5.to_zarr(url, encoding={"sp": {"chunks": (hours, 9, 9)}})
    fetched, fetch = collections.Counter(), MemoryFileSystem.cat_file

    def counted(self, path, *arguments, **options):
        fetched.update([path.partition(".zarr/")[2]])
        return fetch(self, path, *arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", counted)
    given = url if form == "url" else xr.open_zarr(url, chunks={} if form == "dask" else None)
    prepare(inputs=given, variables="sp", dates="2018-01-02", output="out.nc", **GRID).close()
    fields = {key: count for key, count in fetched.items() if key.startswith(("sp/c/", "tcwv/c/"))}
    assert fields == {f"sp/c/{number}/0/0": 1 for number in range(24 // hours, 48 // hours)}


def test_times_that_are_left_out_are_one_warning_and_a_shift_is_an_error(caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    era5, options = xr.load_dataset(SINGLE), GRID | {"factor": 1}
    assert prepare(inputs=era5.drop_isel(valid_time=[5, 9]), workers=2, **options).sizes["time"] == 46
    (warning,) = {record for record in caplog.records if record.levelno >= logging.WARNING}
    assert "Left out" in warning.message and "2018-01-01T06:00, 2018-01-01T10:00" in warning.message
    with pytest.raises(InputError, match="of 2 hours later"):
        prepare("raw/nimrod", era5.roll(valid_time=2), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": xr.Dataset()}, r"no field 'precipitation' in inputs\[0\] \(an xarray Dataset\)"),
        ({"inputs": np.ones((2, 2))}, "Give paths, URLs or xarray objects"),
        ({"inputs": "memory://nothing.zarr"}, "Cannot read memory://nothing.zarr"),
        ({"inputs": []}, "inputs.paths"),
        ({"dates": ("2016", "2020")}, "2016/2020"),
        ({"workers": 0}, "whole number"),
        ({"factor": 2.5}, "grid.factor"),
        ({"output": "out.zarr"}, "ending in .nc"),
        ({"config": "nowhere"}, "no config file"),
        ({"overrides": {"inputs.lead": "6"}}, "inputs.leads"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        prepare(**GRID | {"inputs": SINGLE} | options)


def test_a_result_with_named_members_may_stay_open_while_its_file_is_read_and_extended():
    rain = writers.climate("pr", np.arange(3)[:, None, None] * np.ones((9, 9)), "mm/day", "2000-01-01", AXES)
    runs = [rain.assign_attrs(variant_label=f"r{number}i1p1f1") for number in (1, 2)]
    with contextlib.ExitStack() as stack:
        results = []
        for day in 3, 3, 1:
            data = prepare(runs, runs, period_hours=24, dates=f"2000-01-0{day}", output="out.nc", **GRID)
            results.append(stack.enter_context(data))
            assert xr.load_dataset("out.nc").sizes == data.sizes
        np.testing.assert_allclose(results[0]["precipitation"], 2)
        xr.testing.assert_identical(results[-1], xr.load_dataset("out.nc"))


def test_it_holds_on_to_no_file_and_no_array():
    era5 = xr.load_dataset(SINGLE)
    prepare(inputs=[era5, LEVELS], variables="sp,u700", **GRID)
    era5.to_netcdf(LEVELS)
    values = weakref.ref(era5["sp"].values)
    del era5
    gc.collect()
    assert values() is None


def test_a_script_needs_no_main_guard_and_workers_open_a_url_themselves():
    xr.load_dataset(SINGLE).to_zarr("era5.zarr")
    call = f"prepare(inputs='file://{Path.cwd()}/era5.zarr', output='script.nc', **{GRID})"
    Path("script.py").write_text(f"from downscaling.preparation.pipeline import prepare\n{call}")
    done = subprocess.run(
        [sys.executable, "script.py"], env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, check=True
    )
    assert not done.stdout + done.stderr
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("downscaling.preparation.plan.CHUNK_VALUES", 100)
        data = prepare(inputs=f"file://{Path.cwd()}/era5.zarr", workers=2, **GRID)
    xr.testing.assert_identical(data, xr.load_dataset("script.nc"))
