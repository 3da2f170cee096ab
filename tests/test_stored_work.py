"""What users keep. Every release must give the forecasts in `fixtures/`, and a stranger's model can do no harm."""

import contextlib
import functools
import json
import operator
import shutil
import subprocess
import sys
import zipfile

import netCDF4
import numpy as np
import pytest
import xarray as xr

import cgan_jax
from downscaling import InputError
from downscaling.data.paired import as_paired
from downscaling.data.region import join
from downscaling.forecasting.storage import load, save_model
from tests.helpers import ROOT, assert_stored_members, run

FIXTURES = ROOT / "tests/fixtures"
ODD_VALUES = [None, -1, 0, 1e300, "", "x", [], [[0]], {}, {"x": None}, True]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "format-1/model", tmp_path / "model")


@pytest.mark.parametrize("stored", sorted(FIXTURES.iterdir()), ids=lambda path: path.name)
def test_a_stored_model_gives_its_stored_forecast(stored):
    expected = xr.load_dataset(stored / "forecast.nc")
    adjust = expected.attrs.get("input_adjustment", "").partition(",")[0]
    inputs, members = xr.load_dataset(stored / "inputs.nc"), expected.sizes["member"]
    for allow, is_kept in ("unobserved-cells", True), ("", expected.get("modelled", 1) == 1):
        forecast = load(stored).sample(inputs, members, expected.attrs["seed"], adjust=adjust, allow=allow)
        assert_stored_members(forecast["precipitation"], expected["precipitation"].where(is_kept), 1e-4)


def edit_description(folder, **changes):
    path = folder / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_description(folder, format_version=99), "newer"),
        (lambda folder: edit_description(folder, family="other"), "other model"),
        (lambda folder: edit_description(folder, architecture={"features": 10**9}), "model.features"),
        (lambda folder: edit_description(folder, architecture={"features": 9}), "do not fit its network"),
        (lambda folder: edit_description(folder, history={"recipes": ["a"]}), "damaged"),
        (lambda folder: (folder / "model.json").write_text("[" * 10**5), "damaged"),
        (lambda folder: (folder / "weights.npz").write_bytes((folder / "weights.npz").read_bytes()[:999]), "damaged"),
        (lambda folder: np.savez(folder / "weights.npz", other=np.zeros(3)), "damaged"),
        (lambda folder: shutil.copy(FIXTURES / "format-1-diffusion/model/sites.npz", folder), "damaged"),
        (lambda folder: (folder / "model.json").unlink(), "no trained model"),
    ],
)
def test_a_damaged_model_is_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError, match=message):
        cgan_jax.load(folder).sample(xr.load_dataset(FIXTURES / "format-1/inputs.nc"), 1)


def test_a_changed_digit_or_static_field_is_noticed(folder):
    save_model(load(folder), folder)
    assert load(folder).fingerprint == load(FIXTURES / "format-1").fingerprint
    edit_description(folder, period_hours=2.0)
    with pytest.raises(InputError, match="has changed"):
        load(folder)
    edit_description(folder, period_hours=1.0)
    arrays = dict(np.load(folder / "sites.npz"))
    np.savez(folder / "sites.npz", **arrays | {"coast/static": arrays["coast/static"][::-1]})
    with pytest.raises(InputError, match="has changed"):
        load(folder)


@pytest.mark.parametrize("name", ["weights.npz", "sites.npz", "adjustments/gcm.npz", "model.json"])
def test_loading_runs_no_code(folder, tmp_path, name, monkeypatch):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "stranger.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    (folder / "adjustments").mkdir()
    if name == "model.json":
        edit_description(folder, family="stranger:Family")
    else:
        np.savez(folder / name, array=np.array([Touch()]))
    with pytest.raises(InputError):
        load(folder)
    assert not (tmp_path / "ran").exists()


def places_in(tree, path=()):
    """Of every part of some JSON, but for the later items of lists."""
    keys = list(tree) if isinstance(tree, dict) else range(min(len(tree), 1)) if isinstance(tree, list) else []
    return [found for key in keys for found in [(*path, key), *places_in(tree[key], (*path, key))]]


def with_each_part_spoilt(path, share):
    text, rng = path.read_text(), np.random.default_rng(0)
    for *parents, last in places_in(json.loads(text)):
        for value in (value for value in [*ODD_VALUES, KeyError] if rng.random() < share):
            tree = json.loads(text)
            parent = functools.reduce(operator.getitem, parents, tree)
            parent.pop(last) if value is KeyError else parent.__setitem__(last, value)
            path.write_text(json.dumps(tree))
            yield


@pytest.mark.parametrize("stored", sorted(FIXTURES.iterdir()), ids=lambda path: path.name)
def test_any_description_is_refused_or_reaches_the_network(stored, tmp_path, monkeypatch):
    folder, outcomes = shutil.copytree(stored / "model", tmp_path / "model"), []
    description = json.loads((folder / "model.json").read_text())
    description["description_checksum"] = None  # A stranger would have made it fit.
    (folder / "model.json").write_text(json.dumps(description))
    region = join(
        "inputs", [as_paired(xr.load_dataset(stored / "inputs.nc").isel(time=[0]), "inputs", description["factor"])]
    )
    for _ in with_each_part_spoilt(folder / "model.json", share=0.15):
        outcomes.append("refused")
        with contextlib.suppress(InputError):
            model = load(folder)
            model.frame(region, model.check(region), 1, 0).coordinates()
            outcomes[-1] = model.layout and "taken"
    assert outcomes.count("refused") > outcomes.count("taken") > 0


def test_any_saved_config_is_refused_or_gives_a_dry_run(tmp_path, monkeypatch):
    shutil.copy(FIXTURES / "format-1/config.json", tmp_path)
    (tmp_path / "model").mkdir()
    monkeypatch.setattr("downscaling.experiment.dry_run.dry_run", lambda config, workdir, gpus: workdir.saved_regions())
    flags = f"--workdir={tmp_path}", f"--config.data.paths={FIXTURES}/format-1/coast.nc", "--dry-run"
    statuses = [run(*flags) for _ in with_each_part_spoilt(tmp_path / "config.json", share=0.2)]
    assert set(statuses) == {0, 1}


def write_empty_dataset(path, **sizes):
    """A few kilobytes that claim any size."""
    with netCDF4.Dataset(path, "w") as file:
        for dim, size in ({"time": 1, "y": 10, "x": 12, "y_coarse": 5, "x_coarse": 6, "lead_time": 1} | sizes).items():
            file.createDimension(dim, size)
        fields = {"time": ("time",), "lat": ("y", "x"), "elevation": ("time", "y", "x")}
        for name, dims in (fields | {"cp": ("time", "lead_time", "y_coarse", "x_coarse")}).items():
            file.createVariable(name, "f4", dims, chunksizes=[1] * len(dims))
        file["time"][0], file["time"].units = 0, "hours since 2000-01-01"


UNDER_A_CAP = """
import resource, sys
import downscaling.experiment.forecast_files, cgan_jax.main
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
for folder, inputs in zip(sys.argv[1::2], sys.argv[2::2]):
    assert cgan_jax.main.main([f"--workdir={folder}", f"--inputs={inputs}", "--output=rain.nc"]) == 1
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux keeps to the cap")
def test_sizes_past_the_limits_are_refused_under_a_cap_on_memory(folder, tmp_path):
    sizes = {
        "at most 5,000,000": {"time": 2**33},
        "the limit is 100,000,000.": {"y": 12_000, "x": 12_000, "y_coarse": 6000, "x_coarse": 6000},
        "the limit is 100,000.": {"lead_time": 10**6},
        "the limit is 1,000,000,000.": {"y": 2000, "x": 2000, "y_coarse": 1000, "x_coarse": 1000, "lead_time": 2000},
    }
    arguments = []
    for number, claimed in enumerate(sizes.values()):
        write_empty_dataset(tmp_path / f"{number}.nc", **claimed)
        arguments += [folder, f"{number}.nc"]
    for name in "unpacked", "long":
        arguments += [shutil.copytree(folder, tmp_path / name), "0.nc"]
    with zipfile.ZipFile(tmp_path / "unpacked/weights.npz", "a") as archive:
        archive.writestr("more.npy", b"")
        archive.getinfo("more.npy").file_size = 2**40
    with (tmp_path / "long/model.json").open("ab") as file:
        file.truncate(2**33)
    command = [sys.executable, "-c", UNDER_A_CAP, *map(str, arguments)]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr.splitlines()
    for error, words in zip(errors, [*sizes, "when it is unpacked", "over 33,554,432 bytes"], strict=True):
        assert words in error
