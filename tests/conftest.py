import gc
import os
import socket
from pathlib import Path

import hypothesis
import jax
import pytest
import xarray as xr

import cgan_jax
from downscaling.data import synthetic
from tests.helpers import STORED, TINY, run

# The tests spend most of their time compiling tiny programs, and so do the processes that they start.
QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", QUICK)
os.environ["JAX_NUM_CPU_DEVICES"] = "1"  # Or a command would round otherwise in its own process than in this one.
jax.config.update("jax_num_cpu_devices", 1)
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # Noting them, and collecting garbage, slow tracing down.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def offline_with_a_compilation_cache(tmp_path_factory):
    """Many tests compile the same tiny step, also in subprocesses; and nothing may reach for the network."""

    def refuse(*arguments):
        pytest.fail(f"A connection was attempted: {arguments}")

    def resolve(host, *arguments, look_up=socket.getaddrinfo, **options):
        return look_up(host, *arguments, **options) if host == "127.0.0.1" else refuse(host)

    base = tmp_path_factory.getbasetemp()
    cache = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "xla")  # The workers share it.
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", cache)
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
        patch.setattr(socket.socket, "connect", refuse)
        patch.setattr(socket, "getaddrinfo", resolve)
        yield


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("DOWNSCALING_TEST_DATA")):
        pytest.skip("DOWNSCALING_TEST_DATA does not name a folder of real data")
    return Path(folder)


@pytest.fixture(scope="session")
def model():
    return cgan_jax.load(STORED)


@pytest.fixture
def inputs():
    return xr.load_dataset(STORED / "inputs.nc")


@pytest.fixture(scope="session")
def _weather():
    return synthetic.make_region("coast", 40, coarse_shape=(5, 6), factor=2)


@pytest.fixture
def weather(_weather):
    """A small paired dataset that a test may change."""
    return _weather.copy(deep=True)


@pytest.fixture(scope="session")
def weather_file(_weather, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "coast.nc"
    _weather.to_netcdf(path)
    return path


@pytest.fixture(scope="session")
def finished(weather_file, tmp_path_factory):
    """The work directory of a whole run. Tests that would change it take a copy."""
    workdir = tmp_path_factory.mktemp("finished")
    assert run(*TINY, f"--config.data.paths={weather_file}", f"--workdir={workdir}") == 0
    return workdir
