"""What the papers' steps become on many devices."""

import math
import os
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cgan_jax.family import CGAN
from diffusion_jax.family import DIFFUSION
from downscaling import config, costs
from downscaling.dry_run import step_cost
from downscaling.family import Batch, Layout
from downscaling.layers import convolution
from downscaling.layers.precision import planning_for
from downscaling.mesh import Feed, compile_step, make_mesh
from downscaling.training.setup import make_trainer
from tests.helpers import ROOT

PAPERS = {
    "cgan": (CGAN, "configs/all_regions.py", Layout(9, 2, 10, (200, 200))),
    "diffusion": (DIFFUSION, "configs/ukcp18.py", Layout(1, 0, 1, (64, 64), 64 * 64)),
}


def test_costs_count_every_turn_of_a_loop_and_nothing_that_is_unused():
    def work(x, kernel):
        unused = x[0, 0] @ x[0, 0].T  # noqa: F841
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jax.lax.scan(lambda y, _: (y @ kernel[0, 0], None), y, length=5)[0]

    jaxpr = costs.live_part(jax.make_jaxpr(work)(jnp.ones((2, 10, 10, 4)), jnp.ones((3, 3, 4, 4))))
    assert costs.flops(jaxpr, "cpu") == 2 * 128 * 4 * (36 + 5 * 4)
    assert costs.working_bytes(jaxpr, "cpu") == pytest.approx(2 * 128 * 4 * 4, rel=0.05)


def test_microbatches_trade_memory_for_one_more_forward_pass():
    family, path, layout = PAPERS["diffusion"]
    small = config.override(config.read_config_file(family, path), {"model.blocks": "1", "model.multipliers": "1"})
    whole, parts = (step_cost(config.override(small, {"train.microbatches": n}), layout, 1, "cuda") for n in "14")
    assert parts.working_bytes < 0.35 * whole.working_bytes and parts.flops == pytest.approx(
        whole.flops * 4 / 3, rel=0.05
    )


@pytest.mark.parametrize("name", PAPERS)
def test_the_papers_steps_compile_for_8_and_32_devices_with_no_gather_of_activations(name):
    command = [sys.executable, "-c", f"import {__name__} as tests; tests.read_compiled_steps({name!r})"]
    subprocess.run(
        command, check=True, cwd=ROOT, env=os.environ | {"JAX_NUM_CPU_DEVICES": "32", "JAX_PLATFORMS": "cpu"}
    )


def read_compiled_steps(name):
    convolution.winograd = types.SimpleNamespace(  # As on a GPU, which also compiles far sooner.
        **{part: getattr(convolution, f"_library_{part}") for part in ("convolve", "input_gradient", "kernel_gradient")}
    )
    family, path, layout = PAPERS[name]
    paper = config.read_config_file(family, path)
    for devices in 8, 32:
        trainer = make_trainer(paper, layout, make_mesh(jax.devices()[:devices]))
        feed = Feed(trainer.mesh, (trainer.batches_per_step, paper.settings.train.batch_size))
        side = layout.patch[0]
        shapes = (side // layout.factor, layout.predictors), (side, layout.static + family.numbers_cells), (side, 1)
        batch = Batch(*(jax.ShapeDtypeStruct((*feed.slots.shape, n, n, c), np.float32) for n, c in shapes))
        with planning_for("cuda"):
            state = jax.eval_shape(trainer.initialize, jax.random.key(0))
            traced = compile_step(trainer.step, feed).trace(state, batch)
        assert "stablehlo.convolution" in traced.lower(lowering_platforms=("cuda",)).as_text()
        program = traced.lower().compile({"xla_backend_optimization_level": 0}).as_text()
        parameters = {math.prod(leaf.shape) for leaf in jax.tree.leaves(state)}
        moves = re.findall(r"= (.*?) (all-gather|all-to-all|collective-permute|all-reduce)(?:-start)?\(", program)
        sizes = [
            (kind, math.prod(map(int, filter(None, s.split(",")))))
            for result, kind in moves
            for s in re.findall(r"\[(.*?)\]", result)
        ]
        assert {kind for kind, _ in sizes} >= {"all-reduce"}
        # Inputs and members, of a channel or two, may travel. One example's activations have 128.
        assert (
            max((size for kind, size in sizes if kind != "all-reduce" or size not in parameters), default=0)
            < side**2 * 128
        )
