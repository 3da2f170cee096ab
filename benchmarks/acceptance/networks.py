"""Checks that losses fall and that members are valid, and times the steps and the samplers against plain layers."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks import plain_steps
from benchmarks.acceptance.stages import Bench, Measure, Outcome, compiled, together
from benchmarks.timing import Work, seconds
from benchmarks.workloads import (
    MEMBER_GFLOP,
    NCSNPP_GFLOP,
    STEP_GFLOP,
    Sampling,
    Training,
    Workload,
    random_weights,
)
from diffusion_jax.settings import USUAL_STEPS
from downscaling.data.target_transforms import LogTransform
from downscaling.forecasting.calibration import Calibration, finish
from downscaling.layers.precision import matmul_precision

PRECISION = "bfloat16"
PAPER_STEPS = 320_000
STEPS_IN_A_ROW, DIFFUSION_CASES = 4, 64
KNOTS = tuple(np.linspace(0.05, 2, 20).tolist())  # A calibration has at most this many knots.


def cgan_step(bench: Bench) -> Measure:
    workload = bench.sizes.published
    training, plain = _beside_plain(bench, workload, plain_steps.cgan_step, _cgan_learners)

    def measure() -> Outcome:
        figures, checks = _learn(training, 40, "content_loss")
        bench.trained["published"] = training
        each = bench.seconds(training, STEPS_IN_A_ROW)
        figures |= bench.speed("step", each, bench.seconds(plain, STEPS_IN_A_ROW), STEP_GFLOP)
        return Outcome(figures | {"hours_for_the_papers_steps": PAPER_STEPS * each / 3600}, checks)

    return measure


def tapered_step(bench: Bench) -> Measure:
    training = Training(bench.sizes.tapered, bench.mesh, PRECISION)

    def measure() -> Outcome:
        figures, checks = _learn(training, 300, "generator_loss")
        bench.trained["tapered"] = training
        return Outcome(figures | {"step_ms": 1e3 * bench.seconds(training, STEPS_IN_A_ROW)}, checks)

    return measure


def diffusion(bench: Bench) -> Measure:
    # The paper's warm-up of 5,000 steps would leave the loss where it is.
    workload, windowed = bench.sizes.emulator.but(optimizer={"warmup_steps": 0}), bench.sizes.windowed
    side, settings = workload.layout.patch[0], workload.sections["sampler"]
    weights, (predictors, _, noisy, _) = random_weights(workload, bench.mesh), workload.fields((DIFFUSION_CASES,), side)
    times = np.ones(DIFFUSION_CASES, np.float32)
    (training, plain_step), fields, member, plain_call = together(
        lambda: _beside_plain(bench, workload, plain_steps.diffusion_step, _diffusion_learner),
        lambda: _drawing(Sampling(workload, workload.sampler(PRECISION), side, DIFFUSION_CASES), weights, 1),
        lambda: _drawing(
            Sampling(windowed, windowed.sampler(PRECISION), bench.sizes.side), random_weights(windowed, bench.mesh), 1
        ),
        lambda: _in_tf32(plain_steps.ncsnpp(workload), weights, noisy[..., 0], times, predictors),
    )

    def measure() -> Outcome:
        figures, checks = _learn(training, 100, "loss")
        steps = (bench.seconds(work, STEPS_IN_A_ROW) for work in (training, plain_step))
        figures |= bench.speed("step", *steps, 3 * NCSNPP_GFLOP * workload.batch_size)  # type: ignore[call-arg]
        calls = settings.steps or USUAL_STEPS[settings.method]
        samples = list[np.ndarray]()  # Each of the two takes seconds, and so runs once.
        ours, windowed_seconds = seconds(lambda: samples.extend(fields())), seconds(lambda: samples.extend(member()))
        theirs = calls * bench.seconds(plain_call, STEPS_IN_A_ROW)
        figures |= bench.speed("field", ours / DIFFUSION_CASES, theirs / DIFFUSION_CASES, calls * NCSNPP_GFLOP)
        checks["its samples are finite"] = all(np.isfinite(block).all() for block in samples)
        return Outcome(figures | {"windowed_member_ms": 1e3 * windowed_seconds}, checks)

    return measure


def members(bench: Bench) -> Measure:
    """Checks and times the generators' ensembles. Each is timed until it is on the host, calibrated and in mm/h."""
    sizes, workloads = bench.sizes, {"published": bench.sizes.published, "tapered": bench.sizes.tapered}
    weights = {name: random_weights(workload, bench.mesh) for name, workload in workloads.items()}
    to_rain = functools.partial(
        finish, calibration=Calibration(KNOTS, KNOTS, True), transform=LogTransform(1), valid_range=(0, 500)
    )

    def of_generator(name: str) -> list[Work]:
        usual: Any = workloads[name].sampler(PRECISION)
        whole, tiled = (
            Sampling(workloads[name], s, sizes.side) for s in (usual, dataclasses.replace(usual, tile=sizes.side // 4))
        )
        one, in_tiles = together(
            *(functools.partial(_drawing, sampling, weights[name], 1) for sampling in (whole, tiled))
        )
        return [
            _drawing(whole, weights[name], sizes.members, finish=lambda outputs: to_rain(outputs)[0]),
            one,
            in_tiles,
        ]

    inputs = *sizes.published.fields((1,), sizes.side)[:2], jax.random.key(0)
    plain, *works = together(
        lambda: _in_tf32(plain_steps.generator(sizes.published), weights["published"], *inputs),
        *(functools.partial(of_generator, name) for name in workloads),
    )

    def measure() -> Outcome:
        figures, checks = dict[str, float](), dict[str, bool]()
        for name, (ensemble, one, in_tiles) in zip(workloads, works, strict=True):
            figures[f"{name}_ensemble_seconds"] = bench.seconds(ensemble)
            figures[f"{name}_tiling_error"] = error = _worst_line(in_tiles()[0][0, 0], one()[0][0, 0])
            checks[f"tiles change a {name} member by rounding alone"] = error < 0.05
            checks[f"{name} members are finite"] = all(np.isfinite(block).all() for block in ensemble())
        each = figures["published_ensemble_seconds"] / sizes.members
        return Outcome(
            figures | bench.speed("member", each, bench.seconds(plain, STEPS_IN_A_ROW), MEMBER_GFLOP), checks
        )

    return measure


def _learn(training: Training, steps: int, loss: str) -> tuple[dict[str, float], dict[str, bool]]:
    """Returns the figures and the checks of `steps` training steps."""
    rows = [jax.device_get(training()) for _ in range(steps)]
    first, last = (float(np.mean([row[loss] for row in part])) for part in (rows[: steps // 5], rows[-steps // 5 :]))
    is_finite = all(map(math.isfinite, jax.tree.leaves(rows)))
    checks = {"the metrics are finite": is_finite, f"the {loss} falls by a tenth": last < 0.9 * first}
    return {f"first_{loss}": first, f"last_{loss}": last, "step_gib": training.gib}, checks


def _worst_line(found: np.ndarray, expected: np.ndarray) -> float:
    """Returns the RMS error of the worst row or column over the field's RMS. A mean would hide a tile's edge."""
    squares = (found - expected) ** 2
    return math.sqrt(np.max([squares.mean(axis=axis).max() for axis in (0, 1)]) / np.mean(expected**2))


def _drawing(sampling: Sampling, weights: Any, members: int, **options: Any) -> Work:
    work = functools.partial(sampling, weights, members, **options)
    work()  # This call compiles it.
    return work


def _in_tf32(function: Callable[..., Any], *arguments: Any) -> Work:
    with matmul_precision("tf32"):
        return compiled(function, *arguments)


def _beside_plain(bench: Bench, workload: Workload, step: Callable[..., Any], start: Callable[[Any], Any]) -> list[Any]:
    """Returns our training, and the plain `step` from the state that `start` makes of our first one."""
    trainer = workload.trainer(bench.mesh, PRECISION)
    batches = jax.device_put(workload.fields((trainer.batches_per_step, workload.batch_size), workload.layout.patch[0]))

    def compile_plain() -> Any:
        like = jax.eval_shape(lambda key: start(trainer.initialize(key)), jax.random.key(0))
        with matmul_precision("tf32"):
            return jax.jit(functools.partial(step, workload), donate_argnums=0).lower(like, batches).compile()

    training, program = together(lambda: Training(workload, bench.mesh, PRECISION), compile_plain)
    state = jax.device_put(jax.tree.map(np.array, jax.jit(start)(training.state)))

    def plain() -> jax.Array:
        nonlocal state
        state, loss = program(state, batches)
        return loss

    return [training, plain]


def _cgan_learners(state: Any) -> Any:
    return plain_steps.learner(state.critic.params), plain_steps.learner(state.generator.params)


def _diffusion_learner(state: Any) -> Any:
    return plain_steps.learner(state.params), state.params
