"""`python -m tests.stress [KILLS]`: kills both models at random moments, and compares each ending with an unbroken run.

About a third each come during a save, during sampling, and at any moment. Every other run has two processes.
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

SHARED = {"train.steps": 120, "train.checkpoints": 24, "sample.members": 300, "evaluate.baselines": "zeros"}
MODELS = {
    "cgan_jax.main": TINY,
    "diffusion_jax.main": (
        "--config=configs/own_region_diffusion.py",
        *(f"--config.{k}={v}" for k, v in TINY_DIFFUSION.items()),
    ),
}
SIGNS = {"a save": "checkpoints/.*.partial", "sampling": "forecasts/.*.parts/*"}
MOMENTS = ["a save", "any moment"] * 4 + ["sampling"] * 5


def kill_once(command, workdir, moment, rng, longest):
    """Gives how long the job ran, or 0 if it finished. Any moment is up to `longest` seconds from its start."""

    def signs():
        try:
            return {(path, path.stat().st_mtime_ns) for path in workdir.glob(SIGNS[moment])}
        except FileNotFoundError:
            return set()

    before, start = moment in SIGNS and signs(), time.monotonic()
    with jobs.job(*command) as processes:
        while moment in SIGNS and processes[0].poll() is None and not signs() - before:
            time.sleep(0.003)
        time.sleep(rng.uniform(0, {"a save": 0.05, "sampling": 1.0, "any moment": longest}[moment]))
        if processes[0].poll() is None:
            return time.monotonic() - start
        statuses, outputs = jobs.finish(processes)
        assert not any(statuses), outputs
        return 0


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
                unbroken[module, count] = complete(count, module, Path(f"{workdir}-whole"))
            command, to_a_save = (count, module, *MODELS[module], *options, f"--workdir={workdir}"), 0
            for moment in MOMENTS[: kills - counts.total()]:
                if not (seconds := kill_once(command, workdir, moment, rng, 1.2 * to_a_save)):
                    break
                counts[moment] += 1
                to_a_save = seconds if moment == "a save" else to_a_save
            for found, wanted in zip(complete(count, module, workdir), unbroken[module, count], strict=True):
                np.testing.assert_array_equal(found, wanted)
            print(
                f"{module} in {count}: the same weights, forecasts and scores. Kills so far: {dict(counts)}", flush=True
            )
            if counts.total() >= kills:
                break


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
