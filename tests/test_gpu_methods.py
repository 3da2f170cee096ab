"""The methods that only an accelerator uses, run on a CPU against the CPU's own or a definition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import verification
from benchmarks.acceptance import scores
from cgan_jax.sampler import Sampler
from downscaling import layers
from downscaling.errors import PeerFailed
from downscaling.forecasting.members import MemberProgram, case_key, join_members
from downscaling.layers import tiling
from downscaling.runtime import devices
from tests.helpers import assert_close, normal
from tests.test_speed import Dice
from tests.test_tapered import MODEL, cells_of, example, network_for
from verification.platforms import planning_for


def on_both(function, *arguments):
    """One jitted function serves both, so this fails too if a trace for one platform is reused for the other."""
    jitted = jax.jit(function)
    with planning_for("cuda"):
        planned, text = jitted(*arguments), jitted.lower(*arguments).as_text()
    assert text != jitted.lower(*arguments).as_text()
    return planned, jitted(*arguments)


@pytest.mark.parametrize("members", [5, 70])
def test_scores_equal_their_definitions(members):
    case = scores.random_case(members)
    with planning_for("cuda"):
        found = jax.jit(scores.computed)(*case)
    for name, expected in scores.defined(*case).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("shape", [(1, 1), (3, 8), (9, 7)])
def test_spectra_and_their_gradients_are_the_same(shape):
    assert_close(*on_both(jax.value_and_grad(lambda x: jnp.log(verification.rapsd(x)).sum()), normal(4, *shape)), 1e-4)


def test_the_tapered_generator_and_its_gradients_are_the_same():
    network, params, inputs = network_for(*example(3))
    assert_close(*on_both(jax.value_and_grad(lambda p: (network.apply(p, *inputs) ** 2).sum()), params), 1e-4)


def test_a_gpu_takes_the_papers_grid_as_one_tile():
    layout, predictors, static = example(10, (94, 94), count=1)
    sampler, params = Sampler(layout, "float32", MODEL), network_for(*example(10))[1]
    params["params"]["location_map"] = np.zeros((layout.cells, 2), np.float32)

    def loops():
        keys, condition = (
            jax.random.split(jax.random.key(0), 1),
            jax.eval_shape(sampler.condition, params, predictors, static, cells_of(static)),
        )
        return str(jax.make_jaxpr(sampler.draw)(params, condition, keys)).count(" scan[")

    with planning_for("cuda"):
        assert loops() == 0
    assert loops() > 0


@pytest.mark.parametrize("at_once", [2, 5, 1000])  # Of 12 windows, so that the last group of five is filled up.
def test_windows_in_groups_give_the_same_blend(at_once, monkeypatch):
    def network(fields):  # It sees all of its window, and one field serves the whole batch.
        return fields[0] * fields[1].mean(axis=(1, 2), keepdims=True) + fields[2]

    monkeypatch.setattr(tiling, "WINDOWED_CELLS", at_once * 2 * 8 * 8)
    fields = normal(2, 20, 26, 1), normal(2, 10, 13, 1), normal(1, 20, 26, 1)
    assert_close(*on_both(lambda fields: layers.in_windows(network, fields, window=(4, 4)), fields), 1e-5)


with planning_for("cuda"):
    PLANNED = MemberProgram(Dice())


@given(st.integers(1, 70), st.sampled_from([1, 3, 90]), st.booleans())
def test_blocks_that_stay_on_the_device_hold_each_member_of_each_case(count, members, on_device):
    cases = [(np.full((1, 1, 1), number, np.float32), case_key(number)) for number in range(count)]
    parts = list(
        join_members(PLANNED.blocks(None, cases, np.zeros((50, 60, 0), np.float32), members, on_device=on_device))
    )
    keys = jax.random.wrap_key_data(np.array([key for _, key in cases])[[0, -1]])
    draws = jax.vmap(lambda key: jax.vmap(lambda n: jax.random.uniform(jax.random.fold_in(key, n)))(np.arange(90)))(
        keys
    )
    assert all(isinstance(part, jax.Array) == on_device for part in parts)
    np.testing.assert_allclose(
        np.concatenate(parts)[[0, -1], :, 0, 0, 0], draws[:, :members] + np.c_[[0, count - 1]], 1e-6
    )


def test_an_error_of_nccl_keeps_its_cause_and_names_the_remedies():
    cause = "socketStartConnect: Connect to 10.0.0.2<45555> failed : No route to host"
    text = (
        f"INTERNAL: NCCL operation ncclCommInitRankConfig failed: {'unhandled system error ' * 20}\nLast log: {cause}"
    )
    with pytest.raises(PeerFailed) as raised, devices.explaining_failures(""):
        raise RuntimeError(text)
    assert all(words in str(raised.value) for words in (cause, "NCCL_DEBUG", "NCCL_SOCKET_IFNAME"))


@pytest.mark.parametrize(("processes", "backend", "is_cached"), [(2, "gpu", False), (1, "gpu", True), (2, "cpu", True)])
def test_only_programs_that_span_several_gpu_processes_do_without_the_cache(processes, backend, is_cached, monkeypatch):
    monkeypatch.setattr(devices.cluster, "process_count", lambda: processes)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    with devices.compiling_together():
        assert jax.config.jax_enable_compilation_cache == is_cached
    assert jax.config.jax_enable_compilation_cache
