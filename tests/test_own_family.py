from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import downscaling
import verification
from downscaling import InputError
from downscaling.config import override, read_config
from downscaling.data import synthetic
from downscaling.family import Batch, Layout
from downscaling.runtime.progress import log
from downscaling.runtime.sharding import make_mesh
from downscaling.training.fitting import make_trainer
from tests import own_family
from tests.helpers import normal
from tests.own_family import FAMILY, SmallNetwork

LAYOUT = Layout(2, 1, 2, (4, 4))


@pytest.fixture(scope="module")
def data():
    return synthetic.make_region("coast", 200, coarse_shape=(5, 6), factor=2)


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("own")
    return downscaling.train(data, FAMILY, overrides={"model.widths": (6, 5), "seed": 3}, workdir=workdir), workdir


def test_it_is_calibrated_and_beats_a_baseline(trained, data):
    model = trained[0]
    result = downscaling.evaluate({"small": model}, data, training=data, baselines=["climatology"])
    assert result.differences.set_index("metric").loc["crps", "high"] < 0
    assert model.calibration and model.weights["params"]["Dense_2"]["kernel"].shape == (6, 5)


def test_it_is_loaded_with_its_settings_but_only_if_its_family_is_given(trained, data, tmp_path):
    trained[0].save(tmp_path)
    with pytest.raises(InputError, match=r"family 'small'.*family=\.\.\."):
        downscaling.load(tmp_path)
    forecast = downscaling.load(tmp_path, family=FAMILY).sample(data.isel(time=[7, 9]), 3)
    xr.testing.assert_allclose(forecast.isel(time=[1], member=[0]), trained[0].sample(data.isel(time=[9]), 1))
    assert forecast["precipitation"].std("member").max() > 0


def test_its_command_resumes_the_work_directory_and_reports(trained, data, tmp_path):
    model, workdir = trained
    data.to_netcdf(tmp_path / "region.nc")
    flags = "--config.train.steps=160", "--config.evaluate.baselines=zeros", "--config.evaluate.figures=none"
    assert own_family.main([f"--workdir={workdir}", f"--config.data.paths={tmp_path}/region.nc", *flags]) == 0
    rows = pd.read_json(workdir / "metrics.jsonl", lines=True)
    assert rows["step"].max() == 160 and rows["seconds_per_step"][0] == pytest.approx(
        model.training_log[0]["seconds_per_step"]
    )
    assert "the network SmallNetwork" in (workdir / "report.html").read_text()


def first_loss(loss, target, **changes):
    config = override(read_config(downscaling.network_family("one", SmallNetwork(), loss)), changes)
    trainer = make_trainer(config, LAYOUT, make_mesh())
    batch = Batch(normal(1, 2, 2, 2, 2), normal(1, 2, 4, 4, 1), target)
    return jax.jit(lambda: trainer.step(trainer.initialize(jax.random.key(0)), batch)[1])()


def test_unobserved_cells_enter_neither_the_loss_nor_its_gradient():
    target = np.where(normal(1, 2, 4, 4, 1) > 0, np.nan, 3).astype(np.float32)
    metrics = first_loss(lambda members, target: target + 1 + 0 * jnp.abs(members - target).mean(0), target)
    assert metrics["loss"] == pytest.approx(4) and np.isfinite(metrics["gradient_norm"])


class Coarse(nn.Module):
    @nn.compact
    def __call__(self, predictors, static):
        return nn.Dense(1)(predictors)


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, predictors, static):
        return nn.BatchNorm(use_running_average=False)(static)


@pytest.mark.parametrize(
    ("network", "loss", "message"),
    [
        (Coarse(), verification.crps, r"shape \(1, 2, 2, 1\).*must give \(1, 4, 4, 1\)"),
        (Normalised(), verification.crps, "batch_stats.*GroupNorm"),
        (SmallNetwork(), lambda members, target: members.mean((0, 1)), "The loss gives the shape"),
        (SmallNetwork, verification.crps, "an instance"),
    ],
)
def test_a_network_or_a_loss_of_the_wrong_form_is_explained(network, loss, message):
    with pytest.raises(InputError, match=message):
        trainer = make_trainer(read_config(downscaling.network_family("one", network, loss)), LAYOUT, make_mesh())
        batch = Batch(normal(1, 2, 2, 2, 2), *[normal(1, 2, 4, 4, 1)] * 2)
        jax.eval_shape(lambda: trainer.step(trainer.initialize(jax.random.key(0)), batch))


def test_a_boolean_setting_can_be_turned_off():
    assert override(read_config(FAMILY), {"model.uses_static": "false"}).sections["model"].uses_static is False


class Changed(SmallNetwork):
    def __call__(self, predictors, static):
        return 2 * super().__call__(predictors, static)


def test_a_change_to_the_code_of_the_network_or_the_loss_is_noticed(trained, data):
    workdir, overrides = trained[1], FAMILY.defaults | {"model.widths": (6, 5), "seed": 3, "train.steps": 160}
    other_network = downscaling.network_family("small", Changed())
    other_loss = downscaling.network_family("small", SmallNetwork(), lambda members, target: (members - target) ** 2)
    for family, part in (other_network, "network"), (other_loss, "loss"):
        with pytest.raises(InputError, match=f"the code of its {part} has changed"):
            downscaling.train(data, family, overrides=overrides, workdir=workdir)
    with mock.patch.object(log, "warning") as warn:
        for family, warnings in (FAMILY, 0), (other_loss, 0), (other_network, 1):
            downscaling.load(workdir, family=family)
            assert warn.call_count == warnings


def test_a_list_in_a_module_is_a_setting_and_the_name_of_a_baseline_is_refused():
    config = read_config(family := downscaling.network_family("listed", SmallNetwork(widths=[4, 4])))
    samplers = {family.sampler(LAYOUT, "float32", config.sections["model"]) for _ in range(2)}
    assert config.sections["model"].widths == (4, 4) and len(samplers) == 1
    with pytest.raises(InputError, match="'glm' is taken"):
        downscaling.network_family("glm", SmallNetwork())
