"""Starts commands as `srun` would, in real processes on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import xarray as xr

from downscaling.forecasting.storage import load
from tests.helpers import ROOT


@contextlib.contextmanager
def job(count, module, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"JAX_COORDINATOR_PORT": probe.getsockname()[1], "SLURM_NTASKS": count, "SLURM_JOB_ID": 1}
    shared |= {"SLURM_STEP_NODELIST": "127.0.0.1", "JAX_PLATFORMS": "cpu"}

    def start(task):
        environment = os.environ | {
            k: str(v) for k, v in (shared | {"SLURM_PROCID": task, "SLURM_LOCALID": task}).items()
        }
        command = [sys.executable, "-m", module, *map(str, arguments)]
        return subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    processes = [start(task) for task in range(count)]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def finish(processes, seconds=200):
    """Their exit statuses and their output."""
    outputs = [process.communicate(timeout=seconds)[0] for process in processes]
    return [process.returncode for process in processes], outputs


def wait_for(condition, processes, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline and all(p.poll() is None for p in processes), finish(processes, 20)
        time.sleep(0.01)


def results(workdir):
    """The weights as one vector, and the forecasts as another."""
    forecasts = (xr.load_dataset(path)["precipitation"].values for path in sorted(workdir.glob("forecasts/*.nc")))
    return [np.concatenate([a.ravel() for a in part]) for part in (jax.tree.leaves(load(workdir).weights), forecasts)]
