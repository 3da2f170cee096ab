"""A model computes in the arithmetic that it was calibrated in, on any device."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import cgan_jax
from downscaling.forecasting.storage import load, save_model
from downscaling.layers.precision import training_precision
from tests.helpers import ROOT, run
from verification.platforms import planning_for


def forecast(workdir, inputs, output, *flags):
    assert run(f"--workdir={workdir}", f"--inputs={inputs}", f"--output={output}", *flags) == 0
    return xr.load_dataset(output)


def test_a_model_that_a_cpu_trained_stays_in_float32_on_a_gpu(finished, weather_file, tmp_path):
    assert json.loads((finished / "config.json").read_text())["config"]["precision"] == "bfloat16"
    assert json.loads((finished / "model/model.json").read_text())["precision"] == "float32"
    model = cgan_jax.load(finished)
    with planning_for("cuda"):
        assert model.sampler.generator.dtype == jnp.float32 and training_precision("bfloat16") == "bfloat16"
    assert model.fingerprint in forecast(finished, weather_file, tmp_path / "rain.nc").attrs["source"]


@pytest.mark.parametrize("name", ["format-1", "format-1-diffusion", "format-1-tapered"])
def test_a_model_that_stored_only_its_setting_is_read_as_float32(name, tmp_path):
    folder = ROOT / "tests/fixtures" / name
    assert json.loads(next(folder.rglob("model.json")).read_text())["precision"] == "bfloat16"
    save_model(load(folder), tmp_path / "again")
    assert load(folder).precision == load(tmp_path / "again").precision == "float32"


def test_a_cpu_computes_in_bfloat16_for_a_model_that_a_gpu_trained_so(finished, weather_file, tmp_path, capsys):
    save_model(dataclasses.replace(cgan_jax.load(finished), precision="bfloat16"), tmp_path / "model")
    stored = forecast(tmp_path, weather_file, tmp_path / "stored.nc")
    assert "Warning: the model was validated" not in capsys.readouterr().err
    asked = forecast(tmp_path, weather_file, tmp_path / "asked.nc", "--config.precision=float32")
    assert "validated in bfloat16" in capsys.readouterr().err and stored.attrs["source"] != asked.attrs["source"]
    xr.testing.assert_equal(asked, forecast(finished, weather_file, tmp_path / "original.nc"))
    # Each bfloat16 operation rounds by up to 0.4%, and float32's differences would be a thousand times smaller.
    assert 1e-4 < np.abs(stored - asked)["precipitation"].mean() / asked["precipitation"].mean() < 0.05
