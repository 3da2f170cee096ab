"""What can be made again is made again when it is damaged, and limits on memory are seen before they are hit."""

import math
import shutil

import pytest
import xarray as xr

from downscaling import InputError
from downscaling.runtime import devices
from tests.helpers import run


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def overwrite(path):
    data = path.read_bytes()
    start = len(data) - len(data) // 4
    path.write_bytes(data[:start] + bytes(len(data) // 8) + data[start + len(data) // 8 :])


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize("damage", [cut, overwrite])
def test_a_damaged_forecast_is_drawn_again(finished, copy, damage):
    damage(copy / "forecasts/coast.nc")
    assert run(f"--workdir={copy}") == 0
    xr.testing.assert_allclose(*(xr.load_dataset(one / "forecasts/coast.nc") for one in (copy, finished)))


@pytest.mark.parametrize("damage", [cut, overwrite])
def test_a_damaged_cache_is_built_again(copy, damage):
    found = [path for path in (copy / "cache").rglob("*") if path.is_file() and path.stat().st_size]
    assert {"fingerprints", "2.0.0"} <= {path.parent.name for path in found}
    for path in found:
        path.name == "seal" or damage(path)
    assert run(f"--workdir={copy}", "--config.train.steps=36", "--mode=train") == 0


@pytest.mark.parametrize(
    ("listing", "limits", "expected"),
    [
        ("0::/slurm/job_7/step_0", {"slurm/job_7/memory.max": 2**30, "slurm/job_7/step_0/memory.max": "max"}, 2**30),
        ("5:cpu:/a\n4:memory:/slurm/job_7", {"memory/slurm/job_7/memory.limit_in_bytes": 2**31}, 2**31),
        ("0::/not/mounted", {"memory.max": 2**29}, 2**29),
        ("0::/", {"memory.max": "max"}, math.inf),
    ],
    ids=["Slurm", "version 1", "a container", "no limit"],
)
def test_the_limit_of_a_control_group_is_seen(tmp_path, listing, limits, expected):
    for name, text in {"proc/self/cgroup": listing, **{f"sys/fs/cgroup/{k}": v for k, v in limits.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert devices.cgroup_memory(tmp_path) == expected


def test_a_forecast_beyond_that_limit_is_refused(model, inputs, monkeypatch):
    monkeypatch.setattr(devices, "cgroup_memory", lambda: 2**20)
    with pytest.raises(InputError, match="this job may use"):
        model.sample(inputs, 1000)
