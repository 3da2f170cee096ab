"""Checks the effects of rounding: the bias of each precision, and how exactly a step and a member repeat."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.acceptance.stages import Bench, Measure, Outcome, compiled, relative_error, together
from benchmarks.workloads import Sampling, Training, random_weights
from downscaling.data.target_transforms import LogTransform

LARGEST_BIASES = {"tf32": 0.005, "bfloat16": 0.03}  # These are fractions of the mean rain in float32.
CASES, MEMBERS = 4, 6
EXACT = {"xla_gpu_exclude_nondeterministic_ops": True}


def arithmetic(bench: Bench) -> Measure:
    """Draws the same members in each precision, with the weights that earlier stages have trained."""
    keys = [(name, precision) for name in ("published", "tapered") for precision in ("float32", *LARGEST_BIASES)]
    samplings = dict(zip(keys, together(*(functools.partial(_sampling, bench, *key) for key in keys)), strict=True))

    def measure() -> Outcome:
        figures, checks = {}, {"cgan_step and tapered_step have trained their generators": len(bench.trained) == 2}
        for name, training in bench.trained.items():
            weights = training.weights
            exact = _mean_rain(samplings[name, "float32"], weights)
            for precision, largest in LARGEST_BIASES.items():
                figures[f"{name}_{precision}_bias"] = bias = _mean_rain(samplings[name, precision], weights) / exact - 1
                checks[f"{precision} changes the {name} generator's mean rain by under {largest:.1%}"] = (
                    abs(bias) < largest
                )
        return Outcome(figures, checks)

    return measure


def repeatability(bench: Bench) -> Measure:
    workload = bench.sizes.tapered
    # With another batch size, it cannot inherit kernels that XLA has chosen for the same step without the flag.
    smaller = dataclasses.replace(workload, batch_size=workload.batch_size - 1)
    exact, sampling = together(
        lambda: Training(smaller, bench.mesh, "bfloat16", **EXACT), lambda: _sampling(bench, "tapered", "bfloat16")
    )
    weights, sampler, (predictors, key) = (
        random_weights(workload, bench.mesh),
        workload.sampler("bfloat16"),
        sampling.cases[-1],
    )

    def draw_alone(weights: Any, predictors: jax.Array, *fine: jax.Array) -> jax.Array:
        first_member = jax.random.fold_in(jax.random.wrap_key_data(key), 0)
        return sampler.draw(weights, sampler.condition(weights, predictors[None], *fine), first_member[None])[0]

    cells = [] if sampling.cells is None else [sampling.cells[None, ..., None]]
    alone = compiled(draw_alone, weights, predictors, sampling.static[None], *cells)

    def measure() -> Outcome:
        figures = {
            "step_difference": _difference_on_repeating(bench.trained["tapered"]),
            "exact_step_difference": _difference_on_repeating(exact),
            "exact_step_ms": 1e3 * bench.seconds(exact, calls=4),
            "member_difference": relative_error(alone(), sampling(weights, 1)[0][-1, 0]),
        }
        checks = {
            "with the flag, steps from a saved state repeat exactly": figures["exact_step_difference"] == 0,
            "a member alone differs from one in a batch by rounding alone": figures["member_difference"] < 0.03,
        }
        return Outcome(figures, checks)

    return measure


def _sampling(bench: Bench, name: str, precision: str) -> Sampling:
    workload = getattr(bench.sizes, name)
    sampling = Sampling(workload, workload.sampler(precision), workload.layout.patch[0], CASES)
    sampling(random_weights(workload, bench.mesh), 1)  # This call compiles it.
    return sampling


def _mean_rain(sampling: Sampling, weights: Any) -> float:
    return float(
        LogTransform(1).inverse(np.concatenate(sampling(weights, MEMBERS), axis=1), (0, 500)).mean(dtype=float)
    )


def _difference_on_repeating(training: Training) -> float:
    """Takes three steps twice from a state that was saved on the host. Returns how much their changes differ."""
    key = np.array(jax.random.key_data(training.state.key))
    saved = jax.tree.map(np.array, training.state._replace(key=None))
    first, changes = training.weights, []
    for _ in range(2):
        training.state = jax.device_put(saved)._replace(key=jax.random.wrap_key_data(jnp.array(key)))
        for _ in range(3):
            training()
        moved = jax.tree.map(np.subtract, training.weights, first)
        changes.append(np.concatenate(jax.tree.leaves(moved), axis=None))
    return relative_error(*changes)
