"""Which weights a run starts from, and which it ends with."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

import cgan_jax
import verification
from downscaling.data import synthetic
from downscaling.data.splits import within
from downscaling.settings import TrainSettings
from downscaling.training.logs import read_log
from downscaling.training.validation import Validation
from tests.helpers import TINY, as_region, assert_close, run

QUICK = *TINY, "--mode=train", "--config.evaluate.baselines=zeros"
MAPPED = *QUICK, "--config.model.location_channels=2"
STILL = "--config.optimizer.generator_rate=1e-12", "--config.train.steps=1"


@pytest.fixture(scope="module")
def parent(weather_file, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("parent")
    assert run(*MAPPED, f"--config.data.paths={weather_file}", f"--workdir={workdir}") == 0
    return workdir


@pytest.fixture
def plains():
    return synthetic.make_region("plains", 40, coarse_shape=(4, 4), factor=2)


def test_a_new_region_starts_from_the_parents_weights_and_scaling(parent, plains, weather_file, tmp_path):
    plains["sp"] = (plains["sp"] / 100).assign_attrs(units="hPa")
    plains.assign(unused=plains["cape"]).to_netcdf(tmp_path / "plains.nc")
    start, workdir = shutil.copytree(parent / "model", tmp_path / "start"), tmp_path / "run"
    paths = f"--config.data.paths={tmp_path}/plains.nc,{weather_file}"
    assert run(*MAPPED, *STILL, paths, f"--config.train.start_from={start}", f"--workdir={workdir}") == 0
    shutil.rmtree(start)
    assert run(f"--workdir={workdir}", "--mode=train", "--config.train.steps=2") == 0

    old, new = cgan_jax.load(parent), cgan_jax.load(workdir)
    rows = old.weights["params"]["location_map"]
    assert np.abs(rows).max() > 1e-3
    assert_close(
        new.weights["params"], old.weights["params"] | {"location_map": np.vstack([np.zeros((64, 2)), rows])}, 1e-5
    )
    assert [(c.name, c.units, c.offset, c.scale) for c in new.transforms.predictors] == [
        (c.name, c.units, c.offset, c.scale) for c in old.transforms.predictors
    ]
    coast = synthetic.make_region("coast", 40, coarse_shape=(5, 6), factor=2)
    inherited = dataclasses.replace(new, history=new.history | {"dates_seen": {}})
    seen = [within(r.stamps, inherited.dates_seen(r.grid)["any"]) for r in map(as_region, (coast, plains))]
    assert seen[0].tolist() == [True] * 32 + [False] * 8 and not seen[1].any()


@pytest.mark.parametrize(
    ("change", "flag", "message"),
    [
        (lambda d: d, "--config.model.features=5", "Add --config.model.features=4"),
        (lambda d: d, "--config.data.predictors=cape", "Set --config.data.predictors"),
        (lambda d: d, "--config.train.start_from=nowhere", "no trained model"),
        (lambda d: d.drop_vars("tclw"), "--config.seed=0", "lacks ['tclw']"),
        (lambda d: d.assign_attrs(period_hours=3), "--config.seed=0", "a period of 1"),
        (lambda d: d.assign(sp=d["sp"].copy(data=d["sp"] / 100)), "--config.seed=0", "Check its units"),
        (lambda d: d.isel(time=slice(20)), "--config.seed=0", "which is in the test split"),
    ],
)
def test_a_parent_that_does_not_suit_is_refused(parent, weather, tmp_path, capsys, change, flag, message):
    change(weather).to_netcdf(tmp_path / "new.nc")
    flags = f"--config.data.paths={tmp_path}/new.nc", f"--config.train.start_from={parent}", f"--workdir={tmp_path}/run"
    assert run(*MAPPED, *flags, flag) == 1 and message in capsys.readouterr().err
    assert not (tmp_path / "run/config.json").exists()
    if message != "Check its units":  # A dry run reads too little for that.
        assert run(*MAPPED, *flags, flag, "--dry-run") == 1 and message in capsys.readouterr().err


def test_a_test_period_that_the_parent_saw_is_refused_after_training_too(parent, weather, tmp_path, capsys):
    weather.to_netcdf(tmp_path / "coast.nc")
    periods = "train=2016-01-20/2016-02-04", "validation=2016-02-05/2016-02-10", "test=2016-02-12/2016-03"
    flags = *(f"--config.data.{period}" for period in periods), f"--config.data.paths={tmp_path}/coast.nc"
    assert run(*MAPPED, *STILL, *flags, f"--config.train.start_from={parent}", f"--workdir={tmp_path}/run") == 0
    assert run(f"--workdir={tmp_path}/run", "--mode=evaluate", "--config.data.test=2016-01-01/2016-01-10") == 1
    assert "which is in the test split" in capsys.readouterr().err


def test_a_run_ends_when_patience_does_and_chooses_by_the_spectra_too(weather_file, tmp_path, monkeypatch):
    scores = iter([(1.0, 9.0), (1.05, 2.0), (1.02, 6.0), (1.1, 1.0), (1.3, 1.0), (0.9, 1.0), *[(2.0, 1.0)] * 4])
    names = "validation_crps", "validation_ralsd"
    monkeypatch.setattr(Validation, "scores", lambda *_: dict(zip(names, next(scores), strict=True)))
    command = *QUICK, f"--config.data.paths={weather_file}", f"--workdir={tmp_path}", "--config.train.decibel_cost=0.02"

    def outcome(patience):
        assert run(*command, f"--config.train.patience={patience}") == 0
        history = json.loads((tmp_path / "model/model.json").read_text())["history"]
        return history["chosen_step"], read_log(tmp_path / "metrics.jsonl")[-1]["step"]

    assert outcome(4) == (4, 8)
    shutil.rmtree(tmp_path / "model")  # As if it had been killed just then.
    assert outcome(4) == (4, 8)
    assert outcome(6) == (4, 10)
    assert outcome(7) == (12, 20)


def test_validation_gives_the_scores_of_its_forecast(finished, weather):
    model, region = cgan_jax.load(finished), as_region(weather)[:6]
    settings = TrainSettings(validation_members=3, validation_score="fair_crps", decibel_cost=0.1)
    scores = Validation(model, [(region, model.domain(region))], settings, 0).scores(model.weights)
    members = model.sample(weather.isel(time=slice(6)), 3)["precipitation"].values.swapaxes(0, 1)
    obs = weather["precipitation"].values[:6]
    assert scores["validation_crps"] == pytest.approx(np.nanmean(verification.crps(members, obs, fair=True)), rel=1e-5)
    assert scores["validation_ralsd"] == pytest.approx(float(verification.ralsd(members, obs)), rel=1e-4)
