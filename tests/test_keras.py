import shutil

import h5py
import jax
import numpy as np
import pytest
import xarray as xr

import cgan_jax
from benchmarks import plain_cgan as plain
from cgan_jax import import_keras, keras_weights
from cgan_jax.networks import Generator, upsampling_steps
from configs import keras_sewaa
from downscaling.errors import InputError
from downscaling.family import Layout
from tests.helpers import PUBLISHED, ROOT, assert_close, normal, random_params, run

DESCRIPTION = """
from cgan_jax.keras_description import Description, Field

def get_description():
    predictors = [Field("tcwv", "kg m-2", scale=60), Field("cp", "mm/h", is_logarithmic=True)]
    static = [Field("elevation", "m", scale=1e4)]
    return Description(predictors=predictors, static=static, period_hours=1, padding="reflect")
"""


def inputs_for(factor):
    return normal(1, 4, 5, 2), normal(1, 4 * factor, 5 * factor, 1), normal(1, 4, 5, 4)


def write_keras(path, factor=2, coarse_blocks=3, has_all_skips=True, first_number=0):
    """With the names that Keras 2 gives, which count on from any model that was built before."""
    weights = random_params(Generator(Layout(2, 1, factor), 3, 4, coarse_blocks=coarse_blocks), *inputs_for(factor))
    params = weights["params"]
    blocks = [params[name] for part in ("coarse", "upsampling", "fine") for name in sorted(params) if part in name]
    skips = []
    for block in blocks:
        channels, features = block["skip"]["kernel"].shape[2:]
        if has_all_skips or channels != features:
            skips.append(block["skip"])
        else:
            block["skip"] = {"kernel": np.eye(features)[None, None], "bias": np.zeros(features)}
    kinds = {
        "conv2d": [*params["static"].values(), *skips],
        "conv2d_padding": [block[name] for block in blocks for name in ("conv_in", "conv_out")],
    }
    layers = {f"{k}_{n}".removesuffix("_0"): one for k in kinds for n, one in enumerate(kinds[k], first_number)}
    with h5py.File(path, "w") as file:
        for name, layer in (layers | {"output": params["output"]}).items():
            for part, values in layer.items():
                file[f"{name}/{name}/{'conv2d/' * ('padding' in name)}{part}:0"] = values
    return weights


@pytest.fixture
def command(tmp_path):
    write_keras(tmp_path / "gen.h5")
    (tmp_path / "fields.py").write_text(DESCRIPTION)
    return [str(tmp_path / "gen.h5"), f"--config={tmp_path}/fields.py", f"--output={tmp_path}/imported"]


def test_an_operational_generator_gives_its_stored_rain_from_physical_fields(real_data, tmp_path, monkeypatch):
    weights, check = (
        real_data / "weights/sewaa_24h_gen_weights-0163840.h5",
        real_data / "weights/sewaa_24h_gen_check.npz",
    )
    assert import_keras.main([str(weights), f"--config={ROOT}/configs/keras_sewaa.py", f"--output={tmp_path}"]) == 0
    with np.load(check) as file:
        check = dict(file)
    fields = zip(keras_sewaa.get_description().predictors, np.moveaxis(check["physical"], -1, 0), strict=True)
    inputs = xr.Dataset(
        {field.name: (("time", "y_coarse", "x_coarse"), values, {"units": field.units}) for field, values in fields},
        {"time": [np.datetime64("2024-05-01", "ns")]},
    )
    height, water = np.moveaxis(check["hi_res_inputs"][0], -1, 0)
    inputs["elevation"] = ("y", "x"), height * 10, {"units": "km"}
    inputs["land_fraction"] = ("y", "x"), 1 - water, {"units": "1"}
    monkeypatch.setattr(jax.random, "normal", lambda key, shape: check["noise_input"][0])
    rain = cgan_jax.load(tmp_path).sample(inputs, members=1)["precipitation"]
    np.testing.assert_allclose(rain[:, 0], check["rain_mm_h"][..., 0], atol=1e-5)
    assert rain.attrs["units"] == "mm/h" and rain.attrs["period_hours"] == 24


@pytest.mark.parametrize(
    "options",
    [{"factor": 10, "first_number": 7}, {"factor": 1, "has_all_skips": False}, {"factor": 4, "coarse_blocks": 6}],
)
def test_each_architecture_is_found_from_the_shapes(tmp_path, options):
    written = write_keras(tmp_path / "gen.h5", **options)
    found = keras_weights.read_generator(tmp_path / "gen.h5", 2, 1, 4)
    assert (found.factor, found.model.coarse_blocks) == (options["factor"], options.get("coarse_blocks", 3))
    assert_close(found.weights, written, 0)
    if "coarse_blocks" not in options:
        inputs = inputs_for(found.factor)
        ours = jax.jit(Generator.of(Layout(2, 1, found.factor), found.model).apply)(found.weights, *inputs)
        assert_close(ours, plain.generator(written, *inputs, upsampling_steps(found.factor)), 1e-4)


def test_an_imported_model_forecasts_and_can_be_fine_tuned(command, weather, weather_file, tmp_path):
    assert import_keras.main(command) == 0
    imported, output = tmp_path / "imported", tmp_path / "rain.nc"
    assert (
        run(f"--workdir={imported}", f"--inputs={weather_file}", f"--output={output}", "--config.sample.members=2") == 0
    )
    before = xr.load_dataset(output)["precipitation"]
    options = {
        "train.start_from": imported,
        "model.features": 3,
        "train.calibration_fields": 0,
        "data.paths": weather_file,
        "train.steps": 2,
    }
    options |= {"optimizer.generator_rate": 1e-9, "evaluate.baselines": "zeros"}
    flags = (f"--config.{name}={value}" for name, value in options.items())
    assert run(*PUBLISHED, *flags, "--mode=train", f"--workdir={tmp_path}/tuned") == 0
    after = cgan_jax.load(tmp_path / "tuned").sample(weather, members=2)["precipitation"]
    assert before.max() > 0.1
    np.testing.assert_allclose(after, before, rtol=1e-3, atol=1e-5)
    with pytest.raises(InputError, match="'tcwv'"):
        cgan_jax.load(imported).sample(weather.assign(tcwv=weather["tcwv"].copy(data=weather["tcwv"] * 1000)), 1)


def spoil(path, how):
    if how == "text":
        path.write_text("version https://git-lfs.github.com/spec/v1")
    elif how == "taken":
        shutil.copy(path, path.with_name("imported"))
    else:
        with h5py.File(path, "a") as file:
            if how == "nan":
                file["output/output/bias:0"][0] = np.nan
            elif how == "norm":
                file["batch_normalization/batch_normalization/gamma:0"] = np.ones(3)
            else:  # A VAE-GAN has further plain layers.
                file.copy("conv2d_3", "conv2d_30")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("text", "Cannot read"),
        ("taken", "exists"),
        ("nan", "not finite"),
        ("norm", "batch_normalization"),
        ("extra", "not those of the published"),
        (('"reflect"', '"symmetric"'), "only a generator with 'reflect'"),
        (("period_hours=1", "period_hours=1, noise_channels=8"), "List each channel"),
        (("period_hours=1", "period_hours=1, dates_seen=('2016', '2019')"), "a list of pairs"),
        (("period_hours=1", "period_hours=1, dates_seen=[('01/01/2016', '2019')]"), "a list of pairs"),
        (('"tcwv"', '"cp"'), "Two channels"),
        (("scale=60", "scale=0"), "invalid scaling"),
        (('"kg m-2"', '"kgs"'), "unknown"),
        ((", is_logarithmic=True", ""), "another name"),
    ],
)
def test_what_cannot_be_imported_is_refused(command, tmp_path, capsys, fault, message):
    if isinstance(fault, str):
        spoil(tmp_path / "gen.h5", fault)
    else:
        (tmp_path / "fields.py").write_text(DESCRIPTION.replace(*fault))
    assert import_keras.main(command) == 1 and message in capsys.readouterr().err
    assert not (tmp_path / "imported").is_dir()
