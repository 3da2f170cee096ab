"""What the papers' steps become on many devices."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax.extend import xla
from jaxlib.xla_client import XlaComputation

from cgan_jax.family import CGAN
from diffusion_jax.family import DIFFUSION
from downscaling import config
from downscaling.experiment.dry_run import step_cost
from downscaling.family import Layout
from downscaling.layers import convolution
from downscaling.runtime import costs
from downscaling.runtime.sharding import Feed, abstract_batch, compile_step, make_mesh
from downscaling.training.fitting import make_trainer
from tests.processes import on_devices
from verification.platforms import planning_for

PAPERS = {
    "cgan": (CGAN, "configs/all_regions.py", Layout(9, 2, 5, (200, 200))),
    "diffusion": (DIFFUSION, "configs/ukcp18.py", Layout(1, 0, 1, (64, 64), 64 * 64)),
}


def test_costs_count_every_turn_of_a_loop_and_nothing_that_is_unused():
    def work(x, kernel):
        unused = x[0, 0] @ x[0, 0].T  # noqa: F841
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jax.lax.scan(lambda y, _: (y @ kernel[0, 0], None), y, length=5)[0]

    jaxpr = costs.without_dead_code(jax.make_jaxpr(work)(jnp.ones((2, 10, 10, 4)), jnp.ones((3, 3, 4, 4))))
    assert costs.flops(jaxpr, "cpu") == 2 * 128 * 4 * (36 + 5 * 4)
    assert costs.bytes_moved(jaxpr, "cpu") == 2 * 4 * (512 + (800 + 144 + 512) + 5 * (512 + 512 + 16 + 512))
    assert costs.working_bytes(jaxpr, "cpu") == pytest.approx(2 * 128 * 4 * 4, rel=0.05)


def test_microbatches_trade_memory_for_one_more_forward_pass():
    family, path, layout = PAPERS["diffusion"]
    small = config.override(config.read_config(path, family), {"model.blocks": "1", "model.multipliers": "1"})
    whole, parts = (step_cost(config.override(small, {"train.microbatches": n}), layout, 1, "cuda") for n in "14")
    assert parts.working_bytes < 0.35 * whole.working_bytes and parts.flops == pytest.approx(
        whole.flops * 4 / 3, rel=0.05
    )


def test_the_papers_steps_lower_for_many_gpus_in_bfloat16_and_gather_no_activations():
    on_devices(32, read_steps)


def read_steps():
    convolution._WINOGRAD = convolution._DIRECT = convolution._XLA  # A GPU uses these, and they compile far sooner.
    # Further blocks and upsampling steps are more of the same, and the whole U-Net takes minutes to compile.
    cgan = trace("cgan", 32, {"model.coarse_blocks": "1"})
    steps = {200: cgan, 64: trace("diffusion", 8, {"model.blocks": "1", "model.multipliers": "1"})}
    for side, step in steps.items():
        for_gpu = step.lower(lowering_platforms=("cuda",)).as_text()
        convolutions = [line for line in for_gpu.splitlines() if "stablehlo.convolution" in line]
        in_bfloat16 = [line.split(" loc(")[0].endswith("xbf16>") for line in convolutions]
        assert any(in_bfloat16) and (all(in_bfloat16) or side == 64)  # The U-Net's head stays in float32.
        assert "bfloat16" not in {leaf.dtype.name for leaf in jax.tree.leaves(step.out_info)}
        weights = {math.prod(leaf.shape) for leaf in jax.tree.leaves(step.out_info[0])}
        program = optimised_text(step)
        moves = re.findall(r"= (.*?) (all-gather|all-to-all|collective-permute|all-reduce)(?:-start)?\(", program)
        shapes = [(kind, shape.split(",")) for result, kind in moves for shape in re.findall(r"\[(.+?)\]", result)]
        sizes = [(kind, math.prod(int(n) for n in shape if n.isdigit())) for kind, shape in shapes]
        assert len(moves) < 25
        assert ("all-reduce", 3 * 3 * 128 * 128) in sizes
        # Gradients travel, and so may images of a channel or two. One example's activations have 128.
        assert all(size < side**2 * 128 for kind, size in sizes if kind != "all-reduce" or size not in weights)


def optimised_text(step):
    """Returns the program after XLA's passes. It stops before machine code is made, which would take far longer."""
    programs = []

    def keep_and_stop(program):
        programs.append(program)
        raise InterruptedError

    xla.register_hlo_module_transformation(keep_and_stop, name="stop")
    with pytest.raises(jax.errors.JaxRuntimeError):
        step.lower().compile()
    xla.clear_hlo_module_transformation("stop")
    return XlaComputation(programs[0]).as_hlo_text()


def trace(name, devices, changes):
    family, path, layout = PAPERS[name]
    paper = config.override(config.read_config(path, family), changes)
    with planning_for("cuda"):
        trainer = make_trainer(paper, layout, make_mesh(jax.devices()[:devices]))
    feed = Feed(trainer.mesh, (trainer.batches_per_step, paper.settings.train.batch_size))
    batch = abstract_batch(layout, feed.slots.shape, family.takes_cells(paper.sections["model"]))
    with planning_for("cuda"):
        return compile_step(trainer.step, feed).trace(jax.eval_shape(trainer.initialize, jax.random.key(0)), batch)
