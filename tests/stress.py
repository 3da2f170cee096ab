"""`python -m tests.stress [KILLS]`: kills both models at random moments, and compares each ending with an unbroken run.

A third of the kills each come during a save, during sampling, and at any moment. Every other run has two processes.
"""

import collections
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from downscaling.data import synthetic
from tests import jobs
from tests.diffusion.test_command import TINY as TINY_DIFFUSION
from tests.helpers import TINY

SHARED = {"train.steps": 120, "train.checkpoints": 12, "sample.members": 100, "evaluate.baselines": "zeros"}
MODELS = {
    "cgan_jax.main": TINY,
    "diffusion_jax.main": (
        "--config=configs/own_region_diffusion.py",
        *(f"--config.{k}={v}" for k, v in TINY_DIFFUSION.items()),
    ),
}
MOMENTS = {"a save": "checkpoints/.*.partial", "sampling": "forecasts/.*.parts/*", "any moment": ".lock"}


def kill_once(command, workdir, moment, rng, seconds):
    """Gives whether the job was still running."""
    before = {path: path.stat().st_mtime_ns for path in workdir.glob(MOMENTS[moment])}

    def has_come():
        try:
            return any(path.stat().st_mtime_ns != before.get(path) for path in workdir.glob(MOMENTS[moment]))
        except FileNotFoundError:
            return False

    with jobs.job(*command) as processes:
        deadline = time.monotonic() + rng.uniform(0, seconds) if moment == "any moment" else None
        while processes[0].poll() is None and not (time.monotonic() > deadline if deadline else has_come()):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, {"a save": 0.03, "sampling": 1.0, "any moment": 0}[moment]))
        if processes[0].poll() is None:
            return True
        statuses, outputs = jobs.finish(processes)
        assert not any(statuses), outputs
        return False


def main(kills):
    rng, counts, unbroken = random.Random(0), collections.Counter(), {}
    with tempfile.TemporaryDirectory() as temporary:
        synthetic.make_region("coast", 100, coarse_shape=(5, 6), factor=2).to_netcdf(
            data := Path(temporary, "coast.nc")
        )
        options = [f"--config.{name}={value}" for name, value in (SHARED | {"data.paths": data}).items()]

        def complete(count, module, workdir):
            with jobs.job(count, module, *MODELS[module], *options, f"--workdir={workdir}") as processes:
                statuses, outputs = jobs.finish(processes, 600)
            assert not any(statuses), outputs
            return [*jobs.results(workdir), (workdir / "scores.csv").read_text()]

        for number in range(kills):
            module, count, workdir = list(MODELS)[number // 2 % 2], 1 + number % 2, Path(temporary, str(number))
            if (module, count) not in unbroken:
                start = time.monotonic()
                unbroken[module, count] = complete(count, module, Path(f"{workdir}-whole")), time.monotonic() - start
            expected, seconds = unbroken[module, count]
            command = count, module, *MODELS[module], *options, f"--workdir={workdir}"
            for moment in ["a save", "any moment", "a save", "sampling", "sampling", "any moment"][
                : kills - counts.total()
            ]:
                counts[moment] += kill_once(command, workdir, moment, rng, seconds / 3)
            for found, wanted in zip(complete(count, module, workdir), expected, strict=True):
                np.testing.assert_array_equal(found, wanted)
            print(
                f"{module} in {count}: the same weights, forecasts and scores. Kills so far: {dict(counts)}", flush=True
            )
            if counts.total() >= kills:
                break


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
