"""What makes the commands quick on a CPU. Nothing here is timed: `benchmarks` does that."""

import dataclasses
import os
import platform
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from xarray.backends.netCDF4_ import NetCDF4ArrayWrapper

from benchmarks import layers as layer_benchmarks
from downscaling.cf.opening import open_dataset
from downscaling.forecasting.members import MemberProgram, case_key
from downscaling.layers import convolution
from downscaling.runtime import devices
from downscaling.training import fitting
from downscaling.training.logs import read_log
from tests.helpers import ROOT, TINY, assert_close, normal
from tests.processes import code_to_call


def as_a_user(*arguments, **variables):
    """Runs Python with none of the compiler's settings that the tests have, and gives all that it prints."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    environment |= {"JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0", "JAX_PLATFORMS": "cpu"}  # They only save time.
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=environment | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_a_command_trains_on_each_core_resumes_exactly_and_compiles_only_once(finished, weather_file, tmp_path):
    variables = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "XLA_FLAGS": os.environ["XLA_FLAGS"]}
    quick = "--mode=train", "--config.evaluate.baselines=zeros", "--config.train.calibration_fields=0"

    def flags(name, *more):
        where = f"--config.data.paths={weather_file}", f"--workdir={tmp_path / name}"
        return [*TINY, *where, *quick, *more]

    def losses(workdir):
        return [row["generator_loss"] for row in read_log(workdir / "metrics.jsonl")]

    printed = as_a_user("-m", "cgan_jax.main", *flags("whole", "--config.train.checkpoints=1"), **variables)
    compiled = set((tmp_path / "cache").rglob("*-cache"))
    first_half = flags("resumed", "--config.train.steps=12", "--no-scores")
    halves = first_half, flags("resumed", "--config.train.checkpoints=2")
    printed += as_a_user("-c", f"from cgan_jax.main import main; assert not any(map(main, {halves}))", **variables)
    assert printed.count(f"Devices: {min(devices.cores(), 2)} cpu") == 3 and "from step 12" in printed
    assert compiled and set((tmp_path / "cache").rglob("*-cache")) == compiled
    assert losses(tmp_path / "resumed") == losses(tmp_path / "whole")
    np.testing.assert_allclose(losses(tmp_path / "whole"), losses(finished), rtol=1e-3)


def test_fast_networks_equal_the_plain_ones_when_compiled_as_for_users():
    as_a_user("-c", code_to_call(compare_with_plain_networks))


def compare_with_plain_networks():
    convolution.MANY_PRODUCTS = 2**18  # So that some layers of each take Winograd's method, and some the direct one.
    generator = layer_benchmarks.generator(8, 1, 5, 6, factor=5)
    penalty = layer_benchmarks.penalty(8, 1, 16, 17, factor=2)

    def with_gradient(function):
        return jax.value_and_grad(lambda *arguments: (function(*arguments) ** 2).sum())

    # The penalty's gradient has every transpose of a convolution, so the generator runs as it does to forecast.
    for pair, transform in (generator, lambda function: function), (penalty, with_gradient):
        ours = jax.jit(transform(pair.fast), compiler_options=devices.compiler_options("cpu"))
        plain = jax.jit(transform(pair.plain), compiler_options={"xla_backend_optimization_level": 0})
        assert_close(ours(pair.params, *pair.inputs), plain(pair.params, *pair.inputs), 1e-3)


@dataclasses.dataclass(frozen=True)
class Dice:
    """A sampler whose members show their case and their key."""

    def condition(self, weights, predictors, static):
        return predictors[:, :1, :1, 0]

    def draw(self, weights, condition, keys):
        return condition + jax.vmap(jax.random.uniform)(keys)[:, None, None] * jnp.ones((1, 50, 60))


PROGRAM = MemberProgram(Dice())


@given(st.integers(0, 12), st.integers(1, 200), st.integers(1, 5))
def test_each_member_of_each_case_comes_once_and_in_order_on_any_number_of_cores(count, members, cores):
    cases = [(np.full((1, 1, 1), number, np.float32), case_key(number)) for number in range(count)]
    found = [[] for _ in cases]
    with mock.patch.object(devices, "cores", return_value=cores):
        for block in PROGRAM.blocks(None, cases, np.zeros((50, 60, 0), np.float32), members):
            for case, values in enumerate(block.values, block.first_case):
                assert len(found[case]) == block.first_member
                found[case] += values[:, 0, 0, 0].tolist()
    for number, (_, key) in enumerate(cases):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.wrap_key_data(key), np.arange(200))
        np.testing.assert_allclose(found[number], number + jax.vmap(jax.random.uniform)(keys)[:members], rtol=1e-6)


def test_a_lone_case_fills_a_call_with_its_own_members():
    with mock.patch.object(PROGRAM, "_jitted", wraps=PROGRAM._jitted) as jitted:
        list(PROGRAM.blocks(None, [(np.zeros((1, 1, 1), np.float32), case_key(0))], np.zeros((50, 60, 0)), 80))
    assert sum(len(call.args[-2]) * call.args[-1] for call in jitted.call_args_list) < 80 + 5 * devices.cores()


@pytest.mark.parametrize(
    ("gib", "batch_size", "microbatches", "cores"),
    [(0.01, 8, 1, 8), (0.01, 16, 1, 8), (0.01, 13, 1, 7), (0.01, 16, 4, 4), (0.9, 16, 1, 4), (3, 16, 1, 2)],
)
def test_training_takes_those_of_twelve_cores_that_help_and_fit(gib, batch_size, microbatches, cores, monkeypatch):
    trainer = mock.Mock(initialize=lambda key: jnp.zeros(int(gib * 2**28), jnp.float32))
    monkeypatch.setattr(fitting, "make_trainer", lambda *_: trainer)
    config = mock.Mock(**{"settings.train": mock.Mock(batch_size=batch_size, microbatches=microbatches)})
    assert fitting.training_cores(config, None, 12) == cores


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has the setting")
@pytest.mark.parametrize(
    ("wrapper", "before", "after"),
    [
        ((), "", "glibc.malloc.hugetlb=1"),
        ((), "glibc.malloc.arena_max=2", "glibc.malloc.arena_max=2:glibc.malloc.hugetlb=1"),
        ((), "glibc.malloc.hugetlb=0", "glibc.malloc.hugetlb=0"),
        (("-m", "runpy"), "", ""),
    ],
)
def test_a_command_restarts_with_huge_pages_and_its_own_arguments(wrapper, before, after, tmp_path):
    (tmp_path / "tool.py").write_text(
        "import os, sys; from downscaling.cli.process import restart_with_huge_pages; restart_with_huge_pages('tool')\n"
        "print(os.environ['GLIBC_TUNABLES'], sys.flags.optimize, sys.argv[1:])"
    )
    printed = as_a_user("-O", *(wrapper or ["-m"]), "tool", "a b", GLIBC_TUNABLES=before, PYTHONPATH=str(tmp_path))
    assert printed == f"{after} 1 ['a b']\n"


@pytest.mark.parametrize("module", ["cgan_jax.main", "diffusion_jax.main", "downscaling"])
def test_help_imports_nothing_slow(module):
    imported = {
        line.rpartition("|")[2].strip() for line in as_a_user("-Ximporttime", "-m", module, "--help").splitlines()
    }
    assert "argparse" in imported and not imported & {"jax", "xarray", "matplotlib"}


@pytest.mark.parametrize("chunks", [None, (1, 4, 5), (7, 4, 5), (40, 1, 2)])
def test_any_times_are_read_rightly_from_any_chunks_and_no_long_chunk_twice(tmp_path, monkeypatch, chunks):
    values, reads, read = normal(40, 4, 5), [], NetCDF4ArrayWrapper._getitem
    dataset = xr.Dataset({"t": (("time", "y", "x"), values)}, {"time": xr.date_range("2000", periods=40)})
    dataset.to_netcdf(tmp_path / "a.nc", encoding={"t": {"zlib": True, "chunksizes": chunks}} if chunks else None)
    with open_dataset(tmp_path / "a.nc") as opened:
        monkeypatch.setattr(NetCDF4ArrayWrapper, "_getitem", lambda *given: reads.append(read(*given)) or reads[-1])
        for rows in np.r_[0:9, 20:33], np.r_[30:40, 3:12], np.array([5, 1, 1, 39]), np.arange(0):
            np.testing.assert_array_equal(opened["t"].isel(time=rows, x=[3, 0]), values[rows][..., [3, 0]])
    if chunks and chunks[0] > 1:
        assert sum(part.size for part in reads) <= values.size
    else:
        assert [len(part) for part in reads[:2]] == [9, 13]
