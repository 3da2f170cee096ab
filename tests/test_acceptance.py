"""The command that checks a GPU, and the benchmark that compiles for one."""

import importlib.util
import json
import os
import subprocess
import sys
import threading

import pytest

from benchmarks import hlo, workloads
from benchmarks.acceptance import stages
from benchmarks.cards import peak_tflops
from downscaling import config
from tests.helpers import ROOT

# Anything else that the project depends on cannot be imported, as on a cluster's bare node.
BARE = """
import gc, runpy, sys
gc.set_threshold(100_000)
absent = "xarray pandas h5py netCDF4 grain tensorflow_datasets ml_collections msgspec cf_units isal psutil tqdm"
sys.modules.update(dict.fromkeys(absent.split()))
runpy.run_module("benchmarks.acceptance", run_name="__main__")
"""
PROGRAM = """HloModule example

%update (whole: f32[100,10], at: s32[], row: f32[1,10]) -> f32[100,10] {
  %whole = f32[100,10]{1,0} parameter(0)
  %at = s32[] parameter(1)
  %table = bf16[50,10]{1,0} parameter(2)
  %part = bf16[1,10]{1,0} dynamic-slice(%table, %at, %at), dynamic_slice_sizes={1,10}
  %row = f32[1,10]{1,0} convert(%part)
  ROOT %new = f32[100,10]{1,0} dynamic-update-slice(%whole, %row, %at, %at)
}

%body (state: (f32[100,10], s32[], bf16[50,10])) -> f32[100,10] {
  %a = f32[100,10]{1,0} get-tuple-element(%state), index=0
  %b = s32[] get-tuple-element(%state), index=1
  %c = bf16[50,10]{1,0} get-tuple-element(%state), index=2
  ROOT %fused = f32[100,10]{1,0} fusion(%a, %b, %c), kind=kLoop, calls=%update
}

ENTRY %main (x: f32[8]) -> f32[8] {
  %x = f32[8]{0} parameter(0)
  %loop = (f32[100,10]{1,0}) while(%x), condition=%test, body=%body, backend_config={"known_trip_count":{"n":"7"}}
  %call = (f32[8]{0}, u8[4096]{0}) custom-call(%x), custom_call_target="__cudnn$convForward"
  %start = f32[8]{0} all-reduce-start(%x), to_apply=%add
  ROOT %done = f32[8]{0} all-reduce-done(%start)
}
"""


def test_the_small_check_passes_with_no_more_than_jax_flax_optax_and_numpy(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads would spin.
    command = sys.executable, "-c", BARE, "--small", "--json", tmp_path / "rows.json"
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert rows == [json.loads(line) for line in done.stdout.splitlines()]
    assert len({row["stage"] for row in rows}) == 9 and all(row["passed"] for row in rows)
    assert 0 < abs(rows[7]["tapered_bfloat16_bias"]) < 0.03 and rows[3]["step_plain_ms"] > 0


def test_a_stage_that_is_wrong_late_or_broken_fails_and_the_others_still_run(monkeypatch):
    monkeypatch.setattr(stages, "COMPILING_SECONDS", 0.5)
    released = threading.Event()
    prepared = {
        "first": lambda bench: lambda: stages.Outcome({"rate": 1.23456}, {"it works": True}),
        "wrong": lambda bench: lambda: stages.Outcome({"error": float("nan")}, {"it is right": False}),
        "slow to compile": lambda bench: released.wait(),
        "slow to run": lambda bench: released.wait,
        "broken": lambda bench: 1 / 0,
        "last": lambda bench: lambda: stages.Outcome({}, {}),
    }
    rows = list(stages.run_stages([stages.Stage(*item, 0.2) for item in prepared.items()], stages.Bench(stages.SMALL)))
    released.set()
    assert [row["passed"] for row in rows] == [True, False, False, False, False, True]
    assert rows[0]["rate"] == 1.235 and rows[1]["error"] is None
    for row, words in zip(rows[1:5], ["it is right", "compile within", "run within", "ZeroDivision"], strict=True):
        assert words in row["failures"][0]


@pytest.mark.parametrize(
    ("workload", "files"),
    [
        (workloads.PUBLISHED, "all_regions portland sioux_city washington uk uk_gmted2010 uk_hres uk_ifs_operational"),
        (workloads.TAPERED, "own_region.py:gpu"),
        (workloads.EMULATOR, "ukcp18"),
        (workloads.WINDOWED, "own_region_diffusion.py:gpu"),
    ],
)
def test_the_workloads_are_those_of_the_configs(workload, files):
    for file in files.split():
        shipped = config.read_config(f"configs/{file}" + ".py" * (":" not in file), workload.family)
        assert shipped.sections == workload.sections and shipped.settings.train.batch_size == workload.batch_size
        assert (shipped.settings.data.patch,) * 2 == workload.layout.patch


def test_the_narrow_generator_is_that_of_its_config():
    narrow = workloads.NARROW_TAPERED
    assert config.read_config("configs/own_region.py", narrow.family).sections["model"] == narrow.sections["model"]


def test_work_is_counted_for_each_turn_and_for_the_parts_that_are_touched():
    in_a_turn = 10 * 2 + 4 + 10 * 4  # A row of the table, the index, and the row that is written.
    assert +hlo.count_work(PROGRAM) == {"launches": 7 + 2, "bytes": 7 * in_a_turn + 2 * 64, "collectives": 1}


def test_only_a_card_whose_peak_is_known_has_one():
    kinds = "NVIDIA A100-PCIE-40GB", "NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA H100 PCIe", "NVIDIA L4"
    assert list(map(peak_tflops, kinds)) == [312, 989, 989, None, None]


@pytest.mark.skipif(
    not importlib.util.find_spec("jax_plugins"), reason="JAX's plugin for CUDA is in the extra 'cuda13'"
)
def test_a_tapered_member_compiles_for_both_cards_in_few_launches(tmp_path):
    command = sys.executable, "-m", "benchmarks", "own_region_gpu_member", "--json", tmp_path / "rows.json"
    subprocess.run(command, cwd=ROOT, env=os.environ | {"XLA_FLAGS": ""}, check=True)
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [row["card"] for row in rows] == ["A100", "H100"]
    assert all(row["launches"] < 200 and row["gb_moved"] < 4 for row in rows)
