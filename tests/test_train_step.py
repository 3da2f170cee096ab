import dataclasses
import functools
import os
import pickle
from pathlib import Path
from unittest import mock

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from benchmarks import plain_cgan as plain
from cgan_jax import losses
from cgan_jax.sampler import Sampler
from cgan_jax.settings import LossSettings, ModelSettings, OptimizerSettings
from cgan_jax.train_step import Trainer
from downscaling.data import synthetic
from downscaling.family import Batch, Layout
from downscaling.forecasting.members import MemberProgram, case_key
from downscaling.runtime import costs
from downscaling.runtime import sharding as meshes
from downscaling.runtime.sharding import Feed, compile_step, make_mesh
from tests.helpers import assert_close, normal
from tests.processes import on_devices
from verification.platforms import planning_for

LAYOUT, STEPS, MODEL = Layout(2, 1, 2), (2,), ModelSettings(features=3, critic_features=3, coarse_blocks=1)
BATCHES = Batch(normal(3, 2, 3, 4, 2), normal(3, 2, 6, 8, 1), np.abs(normal(3, 2, 6, 8, 1, seed=1)))


def make_trainer(devices=None):
    optimizer = OptimizerSettings(critic_updates=2, generator_rate=1e-4, critic_rate=1e-3)
    return Trainer(LAYOUT, make_mesh(devices), "float32", MODEL, LossSettings(content_weight=3.0), optimizer)


def moments(state):
    """Adam's first moments are linear in the gradients, while its steps would magnify rounding where those vanish."""
    return [jax.flatten_util.ravel_pytree(learner.optimizer.mu)[0] for learner in (state.generator, state.critic)]


@functools.cache
def initial_state():
    """Its weights are drawn here, since the initialisers take longer to compile than a step."""
    shapes = jax.eval_shape(make_trainer().initialize, jax.random.key(0))
    state = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes._replace(key=None))
    generator, critic = (one._replace(params=random_like(one.params)) for one in (state.generator, state.critic))
    return state._replace(key=jax.random.key(0), generator=generator, critic=critic, average=generator.params)


def random_like(params):
    return jax.tree.map(lambda a: normal(*a.shape) * np.float32(np.prod(a.shape[:-1]) ** -0.5 / 2), params)


def plain_step(state, batches):
    """The paper's update. Only the order of the random draws is taken from the project."""
    fake_key, mix_key, member_key = jax.random.split(jax.random.fold_in(state.key, state.step), 3)
    fake_noise, mixes = jax.random.normal(fake_key, (2, 2, 3, 4, 4)), jax.random.uniform(mix_key, (2, 2, 1, 1, 1))
    generator = functools.partial(plain.generator, steps=STEPS, coarse_blocks=1)

    def teach(learner, inputs):
        (critic, optimizer), ((predictors, static, real), noise, mix) = learner, inputs
        fake = generator(state.generator.params, predictors, static, noise)
        gradients = jax.grad(plain.critic_loss)(critic, predictors, static, real, fake, mix, STEPS)
        updates, optimizer = optax.scale_by_adam(0.5, 0.9, 1e-7).update(gradients, optimizer)
        return (jax.tree.map(lambda p, u: p - 1e-3 * u, critic, updates), optimizer), None

    for_critic = [a[:2] for a in batches[:3]], fake_noise, mixes
    (critic, critic_optimizer), _ = jax.lax.scan(teach, tuple(state.critic), for_critic)

    def loss(params, predictors, static, real):
        noise = jax.random.normal(member_key, (2, 9, 3, 4, 4))
        members = jax.vmap(lambda z: generator(params, predictors, static, z), 1)(noise)
        return (
            3 * ((members[1:].mean(0) - real) ** 2).mean()
            - plain.critic(critic, predictors, static, members[0], STEPS).mean()
        )

    value, gradients = jax.value_and_grad(loss)(state.generator.params, *(a[-1] for a in batches[:3]))
    _, generator_optimizer = optax.scale_by_adam(0.5, 0.9, 1e-7).update(gradients, state.generator.optimizer)
    learners = {
        "generator": state.generator._replace(optimizer=generator_optimizer),
        "critic": state.critic._replace(optimizer=critic_optimizer),
    }
    return state._replace(**learners), value


@pytest.fixture(scope="module")
def traced_step():
    """On one device, in microbatches, and with members in turns as they are at full size."""
    trainer = dataclasses.replace(make_trainer(), microbatches=2)
    with mock.patch.object(meshes, "CPU_TURN_SIZE", 500):
        return compile_step(trainer.step, Feed(trainer.mesh, (3, 2))).trace(placed(trainer.mesh), BATCHES)


@pytest.fixture(scope="module")
def step(traced_step):
    return traced_step.lower().compile()


def placed(mesh):
    """A copy of the initial state, which a step may use up."""
    return jax.device_put(initial_state()._replace(key=jax.random.key(0)), meshes.replicated(mesh))


def test_a_step_equals_the_plain_wgan_gp_update_and_donates_its_state(step):
    trainer = make_trainer()
    expected, expected_loss = jax.jit(plain_step)(initial_state(), BATCHES)
    state, metrics = step(donated := placed(trainer.mesh), BATCHES)
    assert_close(moments(state), moments(expected), 1e-3)
    assert metrics["generator_loss"] == pytest.approx(float(expected_loss), rel=1e-4)
    before, after = (s.generator.params["params"]["output"]["kernel"] for s in (initial_state(), state))
    np.testing.assert_allclose(np.abs(after - before), 1e-4, rtol=1e-2)  # Adam's first step has the size of its rate.
    assert_close(trainer.weights(state), state.generator.params, 0)
    assert state.step == 1 and all(a.is_deleted() for a in jax.tree.leaves(donated.critic.params))


def test_rates_warm_up_and_the_model_is_the_running_mean():
    optimizer = OptimizerSettings(generator_rate=1e-2, critic_updates=0, warmup_steps=399, average_steps=3)
    trainer = dataclasses.replace(make_trainer(), optimizer=optimizer)
    start = initial_state()._replace(step=jnp.int32(99), critic=None)
    state, _ = jax.jit(trainer.step)(start, BATCHES)
    before, after, mean = (
        p["params"]["output"]["kernel"] for p in (start.average, state.generator.params, trainer.weights(state))
    )
    np.testing.assert_allclose(np.abs(after - before), 1e-2 / 4, rtol=1e-2)
    np.testing.assert_allclose(mean, 0.75 * before + 0.25 * after, atol=1e-6)


def test_the_critic_cannot_tell_real_from_fake_by_the_gaps():
    batch = jax.tree.map(lambda a: a[0], BATCHES)
    gaps = normal(*batch.target.shape) > 0.5
    masked = batch._replace(target=np.where(gaps, np.nan, batch.target))
    terms = jax.jit(make_trainer().adversary.terms)
    mix, params = np.full((2, 1, 1, 1), 0.5), initial_state().critic.params
    gap, norms = terms(params, (masked, np.where(gaps, 50, batch.target), mix))
    np.testing.assert_allclose(gap, 0, atol=1e-6)
    _, norms_with_no_gaps = terms(
        params, (batch._replace(target=np.where(gaps, 0, batch.target)), np.where(gaps, 0, batch.target), mix)
    )
    assert (norms < norms_with_no_gaps).all()  # The same image, but the slope in the gaps is left out.


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ensemble_mean_mse", (1 + 16) / 2),
        ("fair_crps", (0 + 3) / 2),
        ("almost_fair_crps", 0.95 * (0 + 3) / 2 + 0.05 * (1 + 3.5) / 2),
    ],
)
def test_content_losses_are_means_over_observed_cells(name, expected):
    members, target = jnp.array([[0.0, 7, 0], [4, 9, 2]]), jnp.array([1, np.nan, 5])
    loss = losses.CONTENT_LOSSES[name]
    value, gradient = jax.value_and_grad(loss)(members, target)
    assert value == pytest.approx(expected)
    assert np.isfinite(gradient).all() and not gradient[:, 1].any()
    assert loss(members, target * np.nan) == 0
    assert np.isnan(loss(members.at[0, 0].set(np.nan), target))


def test_with_tf32_the_step_lowers_for_cuda_in_float32():
    """`test_sharding` has the paper's step in bfloat16."""
    trainer = dataclasses.replace(make_trainer(), precision="tf32", optimizer=OptimizerSettings(critic_updates=0))
    with planning_for("cuda"):
        traced = jax.jit(trainer.step).trace(initial_state()._replace(critic=None), BATCHES)
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.convolution" in program and "bf16" not in program


def outcome(traced, step, devices):
    """The operations of each device, and then an update on gappy data and some members."""
    gappy = BATCHES._replace(target=np.where(normal(*BATCHES.target.shape) > 1, np.nan, BATCHES.target))
    feed, cases = Feed(make_mesh(devices), (3, 2)), [(normal(3, 4, 2, seed=n), case_key(n)) for n in range(3)]
    state, metrics = step(
        placed(feed.mesh), feed.put(jax.tree.map(lambda a: a.reshape(6, *a.shape[2:])[feed.slots], gappy))
    )
    program = MemberProgram(Sampler(LAYOUT, "float32", MODEL), devices)
    blocks = program.blocks(initial_state().generator.params, cases, BATCHES.static[0, 0], 11)
    members = np.concatenate([block.values for block in blocks], axis=1)
    return costs.flops(costs.without_dead_code(traced.jaxpr), "cuda"), jax.device_get(
        (moments(state), metrics, members)
    )


def save_the_outcome_on_four_devices():
    assert jax.device_count() == 4
    trainer = make_trainer()
    feed = Feed(trainer.mesh, (3, 2))
    fed = jax.tree.map(lambda a: jax.ShapeDtypeStruct(feed.slots.shape + a.shape[2:], a.dtype), BATCHES)
    traced = compile_step(trainer.step, feed).trace(placed(feed.mesh), fed)
    Path(os.environ["OUTCOME"]).write_bytes(pickle.dumps(outcome(traced, traced.lower().compile(), jax.devices())))


def test_four_devices_give_the_update_and_the_members_of_one(traced_step, step, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTCOME", str(path := tmp_path / "outcome"))
    on_devices(4, save_the_outcome_on_four_devices)
    (flops, shared), (flops_alone, alone) = pickle.loads(path.read_bytes()), outcome(traced_step, step, jax.devices())
    assert_close(shared, alone, 1e-4)
    # Microbatches cost about a third more. Splitting the batch of 2 alone would leave each device a half, and so 0.37.
    assert flops < 0.3 * flops_alone


def test_the_rain_loss_is_in_millimetres_over_observed_cells():
    members, target = np.log10(1 + np.array([[0.0, 7, 0], [4, 9, 2]])), np.log10(1 + np.array([1, np.nan, 5]))
    assert float(losses.rain_crps(members, target)) == pytest.approx((0 + 3) / 2, rel=1e-5)


@pytest.mark.parametrize("term", [losses.spectral_crps, losses.batch_ralsd])
def test_a_spectral_loss_is_least_for_the_right_texture_and_has_a_gradient_on_dry_patches(term):
    def fields(length, seed):
        return (
            np.maximum(synthetic.smooth_noise((3, 64, 16, 16), length, np.random.default_rng(seed)), 0)[..., None] / 3
        )

    loss = jax.jit(jax.value_and_grad(lambda members, target: term(losses.spectra(members.swapaxes(0, 1), target))))
    target = fields(1.0, 0)[0]
    target[0, :3] = np.nan
    rough, right, smooth = (loss(fields(length, 1), target)[0] for length in (0.6, 1.0, 2.0))
    assert right < 0.7 * min(rough, smooth)
    assert np.isfinite(loss(0 * fields(1.0, 1), 0 * target)[1]).all()
