"""Times the networks at the paper's size, on random inputs, through the code that the commands run."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from benchmarks import workloads
from benchmarks.timing import Work, compilations, matmul_gflops, median_seconds, peak_gib, seconds
from benchmarks.workloads import MEMBER_GFLOP, NCSNPP_GFLOP, SIDE, STEP_GFLOP, Sampling, Training, Workload
from downscaling.cli.process import make_cpu_devices
from downscaling.layers.precision import training_precision
from downscaling.runtime import devices
from downscaling.runtime.sharding import make_mesh
from verification.platforms import on_cpu

COLUMNS = ("seconds", "compile_seconds", "first_call_seconds", "peak_gib", "matmul_gflops", "efficiency")
NCSNPP_BATCH = 4
EMULATOR = dataclasses.replace(workloads.EMULATOR, batch_size=NCSNPP_BATCH)
MEMBERS = 8  # This makes two calls, each as full as those of a large ensemble.


@dataclasses.dataclass(frozen=True)
class Case:
    prepare: Callable[[], Work]
    gflop: float  # This is the work of one unit as published, whatever is really computed.
    units: int = 1  # One call of the work does this many units.


def measure(name: str) -> list[dict[str, Any]]:
    case = CASES[name]
    make_cpu_devices()
    rate = matmul_gflops()
    with compilations() as compiling:
        work = case.prepare()
        first_call = seconds(work)
    each = median_seconds(work) / case.units
    rate = max(rate, matmul_gflops())  # A slow moment of the machine must not raise the efficiency.
    figures = each, sum(compiling), first_call, peak_gib(), rate, case.gflop / each / rate
    return [dict(zip(COLUMNS, figures, strict=True))]


def _members(workload: Workload, precision: str = "", side: int = SIDE, cases: int = 1, members: int = MEMBERS) -> Work:
    """Returns the work of drawing members. The default precision is that of a model trained on this device."""
    sampling = Sampling(workload, workload.sampler(precision or training_precision("bfloat16")), side, cases)
    weights = workloads.random_weights(workload, make_mesh(jax.local_devices()[:1]))
    return lambda: sampling(weights, members)


def _diffusion_fields(steps: int) -> Work:
    """Returns the work of drawing two members for each of `NCSNPP_BATCH` days."""
    return _members(EMULATOR.but(sampler={"steps": steps}), side=64, cases=NCSNPP_BATCH, members=2)


def _step(workload: Workload) -> Work:
    """Returns the work of a training step, on a CPU's cores as a command would use them, or on one accelerator."""
    count = devices.fewest_cores_for(workload.batch_size, jax.device_count()) if on_cpu() else 1
    training = Training(workload, make_mesh(jax.local_devices()[:count]), training_precision("bfloat16"))
    devices.release_memory()
    return training


CASES = {
    "cgan_member": Case(lambda: _members(workloads.PUBLISHED), MEMBER_GFLOP, MEMBERS),
    "cgan_member_bfloat16": Case(lambda: _members(workloads.PUBLISHED, "bfloat16"), MEMBER_GFLOP, MEMBERS),
    "tapered_member": Case(lambda: _members(workloads.NARROW_TAPERED), MEMBER_GFLOP, MEMBERS),
    "tapered_member_bfloat16": Case(lambda: _members(workloads.NARROW_TAPERED, "bfloat16"), MEMBER_GFLOP, MEMBERS),
    "cgan_step": Case(lambda: _step(workloads.PUBLISHED), STEP_GFLOP),
    "ncsnpp_call": Case(lambda: _diffusion_fields(5), NCSNPP_GFLOP, 2 * NCSNPP_BATCH * 5),
    "ncsnpp_step": Case(lambda: _step(EMULATOR), 3 * NCSNPP_GFLOP, NCSNPP_BATCH),
    "diffusion_field": Case(lambda: _diffusion_fields(0), 1000 * NCSNPP_GFLOP, 2 * NCSNPP_BATCH),
}
NAMES = tuple(CASES)
