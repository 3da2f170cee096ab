"""Jobs of two real processes, signals, and what else goes wrong on a cluster."""

import errno
import logging
import shutil
import signal
import struct

import jax
import numpy as np
import pandas as pd
import pytest
from tensorboardX.proto.event_pb2 import Event

from diffusion_jax.main import main as diffusion_main
from downscaling.cli.process import STOPPED
from downscaling.runtime import files, progress
from downscaling.training import loop
from downscaling.training.examples import Examples
from downscaling.training.logs import read_log
from downscaling.training.validation import Validation
from tests import jobs
from tests.diffusion.test_command import TINY as TINY_DIFFUSION
from tests.helpers import ROOT, TINY, assert_close, run


@pytest.fixture
def tiny(weather_file, tmp_path):
    return *TINY, f"--config.data.paths={weather_file}", f"--workdir={tmp_path}"


def saved_steps(workdir):
    return sorted(int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdigit())


def signal_at(monkeypatch, owner, name, call):
    calls, original = [], getattr(owner, name)

    def counted(*arguments):
        calls.append(None)
        if len(calls) == call:
            signal.raise_signal(signal.SIGTERM)
        return original(*arguments)

    monkeypatch.setattr(owner, name, counted)


def test_a_cgan_goes_from_one_process_to_two_which_end_with_the_results_of_one(finished, tiny, tmp_path, monkeypatch):
    signal_at(monkeypatch, loop.MetricsLog, "add", 3)
    assert run(*tiny) == STOPPED and saved_steps(tmp_path) == [2, 3]
    with jobs.job(2, "cgan_jax.main", *tiny) as processes:
        statuses, (leader, other) = jobs.finish(processes)
    assert statuses == [0, 0], leader + other
    assert "from step 3" in leader and "Processes: 2" in leader and "Training" not in other and "crps" not in other
    assert_close(jobs.results(tmp_path), jobs.results(finished), 2e-3)
    tables = (pd.read_csv(path / "scores.csv", index_col=[0, 1, 2])["value"] for path in (tmp_path, finished))
    pd.testing.assert_series_equal(*tables, rtol=0.02, atol=1e-3)
    assert [row["step"] for row in read_log(tmp_path / "metrics.jsonl")] == list(range(1, 25))


def test_a_diffusion_model_survives_a_death_and_a_warning_in_two_processes_and_ends_in_one(weather_file, tmp_path):
    options = TINY_DIFFUSION | {"data.paths": weather_file, "train.steps": 60, "train.checkpoints": 6}
    options |= {"train.batch_size": 4, "optimizer.rate": 1e-3, "sampler.steps": 2, "train.patience": 0}
    options |= {"train.calibration_fields": 0, "train.validation_times": 2, "model.location_channels": 0}
    command = f"--config={ROOT}/configs/own_region_diffusion.py", *(f"--config.{k}={v}" for k, v in options.items())
    command += ("--no-scores", "--mode=train")
    alone = *command, "--config.train.microbatches=2"  # The jobs use no microbatches.
    assert diffusion_main([*alone, f"--workdir={tmp_path}/whole"]) == 0
    workdir = tmp_path / "broken"

    with jobs.job(2, "diffusion_jax.main", *command, f"--workdir={workdir}") as processes:
        jobs.wait_for(lambda: saved_steps(workdir), processes)
        processes[1].kill()
        (status, _), (output, _) = jobs.finish(processes, 100)
    assert status == 1 and "Another process of this job has died" in output and "Traceback" not in output, output
    with jobs.job(2, "diffusion_jax.main", *command, f"--workdir={workdir}") as processes:
        first = saved_steps(workdir)[-1]
        jobs.wait_for(lambda: saved_steps(workdir)[-1] > first, processes)
        processes[1].send_signal(signal.SIGUSR1)
        statuses, outputs = jobs.finish(processes)
    assert statuses == [STOPPED, STOPPED] and f"Saved step {saved_steps(workdir)[-1]}." in outputs[0], outputs

    assert diffusion_main([*alone, f"--workdir={workdir}"]) == 0
    weights = (np.load(path / "model/weights.npz") for path in (workdir, tmp_path / "whole"))
    assert_close(*(np.concatenate([one[name].ravel() for name in sorted(one)]) for one in weights), 2e-3)


def test_a_stop_in_validation_and_then_a_damaged_checkpoint_change_nothing(
    finished, tiny, tmp_path, monkeypatch, capsys
):
    signal_at(monkeypatch, Validation, "scores", 2)
    assert run(*tiny) == STOPPED and saved_steps(tmp_path) == [18, 20]
    signal_at(monkeypatch, loop.MetricsLog, "add", 2)
    assert run(*tiny) == STOPPED and saved_steps(tmp_path)[-1] == 22
    largest = max((tmp_path / "checkpoints/22").rglob("d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000] + bytes(8) + largest.read_bytes()[1008:])
    assert run(*tiny, "--config.train.profile_steps=1", "--config.evaluate.baselines=zeros") == 0
    assert "checkpoint 22 is damaged" in capsys.readouterr().err and (tmp_path / "checkpoints/22.damaged").exists()
    for ours, theirs in zip(jobs.results(tmp_path), jobs.results(finished), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    scores = ([row.get("validation_crps") for row in read_log(path / "metrics.jsonl")] for path in (tmp_path, finished))
    assert next(scores) == next(scores) and list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))


def test_a_full_disk_and_a_full_device_are_explained_and_spare_the_checkpoints(finished, tmp_path, monkeypatch, capsys):
    workdir = shutil.copytree(finished, tmp_path / "run")
    before, command = saved_steps(workdir), (f"--workdir={workdir}", "--config.train.steps=25")

    def too_large(*_):
        return jax.numpy.zeros(2**45)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "_compile", too_large)
        assert run(*command) == 1 and "--config.train.microbatches" in capsys.readouterr().err
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=1000))
    assert run(*command) == 1 and "The disk is full" in capsys.readouterr().err and saved_steps(workdir) == before
    with pytest.raises(OSError) as raised, files.atomically(tmp_path / "file"):
        raise RuntimeError("NetCDF: HDF error")
    assert raised.value.errno == errno.ENOSPC


def test_a_gpu_job_with_no_gpu_stops_before_any_work(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert run(*tiny) == 1 and "JAX finds none" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_dry_run_writes_nothing_and_refuses_a_disk_that_is_too_small(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Examples, "cut", None)
    assert run(*tiny, "--dry-run", "--gpus=2") == 0 and "on each GPU, with 2" in capsys.readouterr().out
    assert run(*tiny, "--dry-run", "--config.data.predictors=snow") == 1 and "lacks ['snow']" in capsys.readouterr().err
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=1000))
    assert (
        run(*tiny, "--dry-run") == 1 and "Free some space" in capsys.readouterr().err and not list(tmp_path.iterdir())
    )


@pytest.mark.parametrize(("gpu_bytes", "words"), [(60e9, "fit on it"), (0, "Give each task more cores")])
def test_a_dry_run_says_whether_the_input_keeps_up(tiny, monkeypatch, capsys, gpu_bytes, words):
    monkeypatch.setattr("downscaling.experiment.dry_run.GPU_BYTES", gpu_bytes)
    assert run(*tiny, "--dry-run", "--gpus=1") == 0
    assert words in (printed := capsys.readouterr().out) and "GB moved" in printed


def test_a_job_with_no_scores_leaves_forecasts_that_another_scores_without_drawing(tiny, tmp_path, monkeypatch):
    assert run(*tiny, "--mode=train", "--no-scores") == 0
    assert list(tmp_path.glob("validation/forecasts/*.nc")) and not list(tmp_path.rglob("scores.csv"))
    monkeypatch.setattr("downscaling.forecasting.members.MemberProgram.blocks", None)
    assert run(f"--workdir={tmp_path}", "--mode=train") == 0 and (tmp_path / "validation/scores.csv").exists()


def test_tensorboard_gets_the_log_and_example_fields(finished):
    (path,) = finished.glob("tensorboard/events.out.tfevents.*")
    data, values = path.read_bytes(), {}
    while data:  # TFRecord: a length, its checksum, the event and its checksum.
        (length,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        values |= {(event.step, value.tag): value for value in event.summary.value}
    last = read_log(finished / "metrics.jsonl")[-1]
    assert {"content_loss", "validation_crps", "seconds_waiting_for_data", "flops_per_second"} < set(last)
    assert all(values[24, name].simple_value == pytest.approx(last[name], rel=1e-6) for name in last if name != "step")
    assert values[24, "observed_and_members/coast"].image.width == 4 * (12 + 1)


def test_with_no_terminal_progress_is_whole_lines(monkeypatch, caplog, capsys):
    monkeypatch.setattr(progress, "LINE_SECONDS", 1e-9)
    monkeypatch.setattr(progress.log, "propagate", True)
    with caplog.at_level(logging.INFO, "downscaling"):
        assert list(progress.progress(range(2), "Work")) == [0, 1]
    assert caplog.messages[-1].startswith("Work: 2 of 2 in") and "\r" not in capsys.readouterr().err + caplog.text
