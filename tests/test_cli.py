"""Configs, and what the command refuses before it does any work."""

import contextlib
import json
import re
import subprocess
import sys

import filelock
import jax
import numcodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cgan_jax.family import CGAN
from diffusion_jax.family import DIFFUSION
from downscaling import InputError, config
from downscaling.data import splits
from downscaling.data.schema import LAT_LON
from tests.forms import with_bounds
from tests.helpers import ROOT, TINY, run

DEFAULTS = config.flatten(config.from_dict(DIFFUSION, {}).to_dict())


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """Runs a command that must stop with one paragraph, before anything is compiled, and gives the paragraph."""

    def refuse(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("downscaling.training.loop.train", lambda *_, **__: pytest.fail("Training began"))
        with jax.no_tracing():
            assert run(*arguments) == 1
        *_, message = capsys.readouterr().err.splitlines()
        assert message.startswith("Error: ")
        return message

    return refuse


def with_value(dataset, name, value):
    dataset[name][3, 2, 2] = value
    return dataset


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d.drop_vars("precipitation"), "lacks the target"),
        (lambda d: d[["precipitation", "lat_coarse", "lon_coarse"]], "no predictors"),
        (lambda d: d.isel(x=slice(11)), "whole multiple"),
        (lambda d: d.isel(x=slice(6)), "whole multiple"),
        (lambda d: d.isel(time=slice(9)), "too few times"),
        (lambda d: d.assign_coords(time=d["time"].values[[0, *range(39)]]), "different values of 'precipitation'"),
        (lambda d: d.assign(cp=d["cp"].rename(time="valid_time")[1:]), "['cp'] at other times"),
        (lambda d: d.rename(y="row").assign(sp=(("time", "j", "x_coarse"), d["sp"].values)), "3 grids"),
        (lambda d: d.assign_coords(time=range(40)), "a date for each"),
        (lambda d: d.drop_vars(LAT_LON).rename(y_coarse="p", x_coarse="q"), "no grid of predictors"),
        (lambda d: d.assign_coords(lon_coarse=d["lon_coarse"] + 0.02), "same area"),
        (lambda d: d.assign(cape=d["cape"].drop_attrs()), "has no units"),
        (lambda d: d.assign(u700=d["u700"].expand_dims(level=[500, 700])), "level"),
        (lambda d: d.assign(precipitation=d["precipitation"].assign_attrs(units="K")), "not a unit of rain"),
        (lambda d: d.drop_attrs(deep=False).assign(cp=d["cp"].assign_attrs(units="mm")), "no accumulation period"),
        (lambda d: d.assign(cp=d["cp"].assign_attrs(period_hours=6)), "one period"),
        (lambda d: with_value(d, "precipitation", -999), "cannot be rain"),
        (lambda d: with_value(d.assign_attrs(period_hours=24), "precipitation", 9999 / 24), "cannot be rain"),
        (lambda d: d.assign(cape=d["cape"].where(d["time"] < d["time"][39])), "missing everywhere at 2016-02-20T09"),
        (
            lambda d: d.assign_coords(
                y=("y", range(10), {"units": "km"}), y_coarse=("y_coarse", range(90, 100, 2), {"units": "km"})
            ),
            "same area",
        ),
        (lambda d: with_value(d, "cape", 9.97e36), "_FillValue"),
        (lambda d: with_value(d, "tcwv", -999), "_FillValue"),
        (lambda d: with_value(d, "tcwv", -999.0001), "_FillValue"),
        (lambda d: with_value(d.assign(sp=d["sp"].where(d["x_coarse"] > 0, -888)), "sp", -999), "_FillValue"),
        (lambda d: with_value(d, "precipitation", 999.9), "_FillValue"),
        (
            lambda d: with_bounds(d, 24).assign_attrs(period_hours=1),
            "24 hours apart, but its attribute period_hours is 1",
        ),
        (lambda d: d.assign(sp=d["sp"].assign_attrs(scale_factor=np.nan)), "'sp'"),
        (lambda d: d.assign_coords(y=np.arange(10) / 2, y_coarse=np.arange(5) + 60.25), "same area"),
        (lambda d: d.assign(precipitation=d["precipitation"] * np.nan), "No patch"),
        (lambda d: d.assign(precipitation=d["precipitation"].where(d["time"] < d["time"][28])), "Nothing is observed"),
    ],
)
def test_a_bad_dataset_is_named_with_the_cause(refusal, weather, tmp_path, change, words):
    change(weather).to_netcdf(tmp_path / "bad.nc")
    message = refusal(*TINY, "--config.data.paths=bad.nc")
    assert "bad.nc" in message and words in message
    assert not list(tmp_path.rglob("config.json"))  # So the same command works once the file is mended.


@pytest.mark.parametrize(("form", "lost"), [("NETCDF4", 5000), ("NETCDF3_CLASSIC", 4), ("NETCDF3_64BIT_DATA", 5000)])
def test_a_truncated_file_is_named(refusal, weather, tmp_path, form, lost):
    weather.to_netcdf(tmp_path / "cut.nc", format=form, engine="netcdf4")
    (tmp_path / "cut.nc").write_bytes((tmp_path / "cut.nc").read_bytes()[:-lost])
    assert re.search("Cannot open .*cut.nc", refusal(*TINY, "--config.data.paths=cut.nc"))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_zarr_that_is_damaged_or_pickled_is_named(refusal, weather, tmp_path, monkeypatch):
    weather.to_zarr(tmp_path / "pickled.zarr", zarr_format=2, encoding={"lat": {"compressors": numcodecs.GZip()}})
    for metadata in tmp_path / "pickled.zarr/.zmetadata", tmp_path / "pickled.zarr/lat/.zarray":
        metadata.write_text(re.sub(r'"gzip",\s*"level"', '"pickle", "protocol"', metadata.read_text()))
    monkeypatch.setattr(numcodecs.Pickle, "decode", lambda *_: pytest.fail("It was unpickled"))
    assert "'pickle'" in refusal(*TINY, "--config.data.paths=pickled.zarr")
    weather.to_zarr(tmp_path / "damaged.zarr", zarr_format=2, encoding={"sp": {"compressors": numcodecs.GZip()}})
    (tmp_path / "damaged.zarr/sp/0.0.0").write_bytes((tmp_path / "damaged.zarr/sp/0.0.0").read_bytes()[:99])
    assert re.search("'sp' from .*damaged.zarr", refusal(*TINY, "--config.data.paths=damaged.zarr"))


def test_a_misspelt_field_in_a_config_file_gets_the_nearest_name(refusal, tmp_path):
    lines = "from cgan_jax.config import base", "def get_config():", "    base().train.stpes = 1"
    (tmp_path / "mine.py").write_text("\n".join(lines))
    assert re.search(r"mine.py.*Did you mean .steps.", refusal("--config=mine.py"))


@given(st.sampled_from(list(DEFAULTS)), st.text("0123456789.,-+e/:=() naif_T", max_size=8) | st.text(max_size=4))
@settings(max_examples=300)
def test_any_text_for_any_field_is_refused_or_gives_a_config_that_can_be_saved(name, text):
    with contextlib.suppress(InputError):
        changed = config.override(config.from_dict(DIFFUSION, {}), {name: text})
        assert config.from_dict(DIFFUSION, json.loads(json.dumps(changed.to_dict(), allow_nan=False))) == changed
        config.ablation_config(changed)


@given(st.lists(st.sampled_from(["2000", "-01", "-02-30", "T06", "/", ":", ",", "a=", " ", "-13", "x"]), max_size=6))
@settings(max_examples=300)
def test_any_text_for_a_range_is_refused_or_gives_dates_that_it_names(parts):
    with contextlib.suppress(InputError):
        for span in splits.parse_ranges("field", "".join(parts), ["a"])["a"]:
            assert all(date.startswith("2000") and date in "".join(parts) and "-13" not in date for date in span)


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--config.train.step=3", "Did you mean --config.train.steps?"),
        ("--config.train.steps=0", "between 1 and"),
        ("--config.train.steps=1.5", "cannot be '1.5'"),
        ("--config.loss.content=mse", "ensemble_mean_mse, fair_crps"),
        ("--config.optimizer.generator_rate=nan", "generator_rate"),
        ("--config.data.predictors=cape,wind", "lacks ['wind']"),
        ("--config=configs/own_region.py:big", "no variant 'big'"),
        ("--config=configs/nothing.py", "no config file"),
        ("--config.data.test=2016-13", "START/END"),
        ("--config.data.class_weights=" + "1," * 201, "over 200 numbers"),
        ("--config.evaluate.leads=18/7", "shortest first"),
        ("--mode=evaluate", "no trained model"),
    ],
)
def test_a_bad_setting_is_named(refusal, weather_file, argument, words):
    assert words in refusal(*TINY, f"--config.data.paths={weather_file}", argument)


def test_a_directory_with_someone_elses_results_or_a_running_job_is_refused(refusal, weather_file, tmp_path):
    arguments = *TINY, f"--config.data.paths={weather_file}", f"--workdir={tmp_path}"
    with filelock.FileLock(tmp_path / ".lock"):
        assert "Another job" in refusal(*arguments)
    (tmp_path / "scores.csv").write_text("mine")
    assert "scores.csv but no config.json" in refusal(*arguments)


def test_the_papers_experiment_with_no_data_says_what_to_prepare_without_importing_jax(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "cgan_jax.main", "--config=configs/all_regions.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and "data/portland.nc" in result.stderr and "tcwv" in result.stderr
    assert "jaxlib" not in result.stderr and "Traceback" not in result.stderr and not list(tmp_path.iterdir())


def test_the_papers_config_has_the_papers_settings():
    values = config.flatten(config.read_config(f"{ROOT}/configs/all_regions.py", CGAN).to_dict())
    published = {
        "train.steps": 320_000,
        "train.batch_size": 2,
        "data.patch": 200,
        "data.class_weights": (0.4, 0.3, 0.2, 0.1),
        "loss.content": "ensemble_mean_mse",
        "loss.content_weight": 1000,
        "loss.members": 8,
        "optimizer.critic_updates": 5,
        "optimizer.generator_rate": 1e-5,
        "optimizer.critic_rate": 1e-5,
        "sample.members": 50,
        "sample.times": 256,
    }
    assert published.items() <= values.items()


@pytest.mark.parametrize("name", ["all_regions.py:demo", "own_region.py", "own_region.py:gpu"])
def test_configs_are_valid_and_take_overrides_as_they_are_typed(name):
    loaded = config.read_config(f"{ROOT}/configs/{name}", CGAN)
    typed = {"train.steps": "1e3", "data.class_weights": "(1, 2)", "loss.content_weight": "5", "data.test": "2020"}
    values = config.flatten(config.override(loaded, typed).to_dict())
    assert [repr(values[field]) for field in typed] == ["1000", "(1.0, 2.0)", "5.0", "'2020'"]


@pytest.mark.parametrize("family", [CGAN, DIFFUSION], ids=lambda family: family.name)
def test_every_field_is_documented(family):
    page = (ROOT / "docs/configuration.md").read_text()
    assert not [name for name in config.flatten(config.from_dict(family, {}).to_dict()) if f"`{name}`" not in page]


def test_a_generator_with_nothing_to_learn_from_and_a_misspelt_forecast_are_refused(refusal):
    assert "nothing is learnt" in refusal(
        *TINY, *(f"--config.loss.{n}_weight=0" for n in ("content", "rain", "spectral"))
    )
    assert "Did you mean" in refusal("--workdir=model", "--inputs=a.nc", "--output=b.nc", "--config.smaple.members=2")
