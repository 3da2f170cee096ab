import dataclasses

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from cgan_jax import tapered
from cgan_jax.sampler import Sampler
from cgan_jax.settings import LossSettings, ModelSettings, OptimizerSettings
from cgan_jax.train_step import Trainer
from configs import own_region
from downscaling import layers
from downscaling.family import Batch, Layout
from downscaling.runtime import costs
from downscaling.runtime.sharding import make_mesh
from tests.helpers import assert_close, normal, random_params
from verification.platforms import planning_for

MODEL = ModelSettings(features=6, generator="tapered", coarse_blocks=1, fine_features=4, location_channels=2, experts=3)


def example(factor, shape=(4, 5), count=2):
    fine = shape[0] * factor, shape[1] * factor
    return Layout(2, 1, factor, fine, int(np.prod(fine))), normal(count, *shape, 2), normal(count, *fine, 1)


def cells_of(static):
    return np.resize(np.arange(static[0].size, dtype=np.int32), static.shape)


def network_for(layout, predictors, static):
    network, keys = tapered.TaperedGenerator(layout, MODEL), jax.random.split(jax.random.key(0), (len(static), 2))
    inputs = predictors, static, np.arange(len(static)) + 1, keys, cells_of(static)
    return network, jax.tree.map(lambda a: 2 * a, random_params(network, *inputs)), inputs


def plain_member(p, predictors, static, expert, noise, factor):
    """One member in float64, written out."""

    def dense(name, x):
        return x @ p[name]["kernel"] + p[name].get("bias", 0)

    def gains(name):
        return 3 * p[name]["gains"].reshape(3, -1)[expert]

    def window(x):
        padded = np.pad(x, ((1, 1), (1, 1), (0, 0)), "reflect")
        return np.dstack([padded[i : i + len(x), j : j + x.shape[1]] for i in range(3) for j in range(3)])

    def silu(x):
        return x / (1 + np.exp(-x))

    height = static[..., 0].astype(float)
    slopes = (2 * ndimage.correlate1d(height, [-1, 0, 1], axis, mode="nearest") for axis in (0, 1))
    place = np.dstack([height, *slopes, 3 * p["location_map"].reshape(*height.shape, -1), np.ones_like(height)])
    gain, offset = np.split(dense("coarse_place", place.reshape(4, factor, 5, factor, -1).mean((1, 3))), 2, -1)
    x = np.dstack([predictors, 2 * (window(predictors) - np.tile(predictors, 9))]) * gains("input_expertise")
    x = dense("stem", x) * gains("expertise_0") * (1 + gain) + offset
    x = (x + dense("blocks_0", window(silu(x)))) * gains("expertise_1") + dense("coarse_noise", noise.coarse)
    x = dense("taper", silu(x + dense("noisy_block", window(silu(x)))))
    x = ndimage.zoom(x, (factor, factor, 1), order=1, mode="nearest", grid_mode=True)
    gain, offset, readout = np.split(place @ p["fine_place"], 3, -1)
    x = np.maximum(x * (1 + gain) + offset + noise.fine @ p["fine_noise"], 0)
    x += np.maximum(x @ p["hidden"] + p["hidden_bias"], 0)
    z = (x * (0.3 * readout + p["readout"])).sum(-1) + p["level"]
    return np.where(z > 0, np.log10(1 + np.abs(z) + z**2), z / np.log(10))


@pytest.mark.parametrize(("factor", "platform"), [(1, "cpu"), (6, "cpu"), (3, "cuda")])
def test_the_generator_equals_its_plain_definition(factor, platform):
    layout, predictors, static = example(factor)
    network, weights, inputs = network_for(layout, predictors, static)
    with planning_for(platform):
        members = jax.jit(network.apply)(weights, *inputs)
    noise = jax.tree.map(np.asarray, jax.jit(lambda keys: network.noise(keys, (4, 5)))(inputs[3].ravel()))
    for case, member in np.ndindex(2, 2):
        own = tapered.Noise(*(field[2 * case + member] for field in noise))
        expected = plain_member(weights["params"], predictors[case], static[case], case + 1, own, factor)
        assert_close(members[case, member, ..., 0], expected, 1e-4)


def test_tiles_and_batches_change_no_member():
    layout, predictors, static = example(2, (14, 17))
    weights, keys = network_for(layout, predictors, static)[1], jax.random.split(jax.random.key(1))

    def draw(tile, cases):
        sampler = Sampler(layout, "float32", MODEL, tile)
        return jax.jit(
            lambda p, k: sampler.draw(weights, sampler.condition(weights, p, static[:1], cells_of(static[:1])), k)
        )(predictors[cases], keys[cases])

    whole = draw(512, slice(2))
    assert whole.std() > 0.1
    assert_close(draw(12, slice(1, 2)), whole[1:], 1e-5)


@pytest.mark.parametrize(("scale", "width"), [(1, 37), (4, 9), (2, 71)])  # A block has 32 spacings.
def test_noise_has_unit_variance_everywhere_and_the_stated_correlation(scale, width):
    keys = jax.random.split(jax.random.key(0), 4000)
    white, smooth = np.asarray(jax.jit(lambda k: layers.smooth_noise(k, (5, width), (0, scale)))(keys)).swapaxes(0, 1)
    np.testing.assert_allclose(np.var([white, smooth], axis=1), 1, atol=0.12)  # Five standard errors.
    expected = np.exp(-((1 / 1.4) ** 2))
    np.testing.assert_allclose((smooth[..., scale:] * smooth[..., :-scale]).mean(axis=(0, 1)), expected, atol=0.1)
    assert (smooth[:, scale:] * smooth[:, :-scale]).mean() == pytest.approx(expected, abs=0.05)
    assert abs((white * smooth).mean()) < 0.02 and abs((white[..., 1:] * white[..., :-1]).mean()) < 0.02


@pytest.mark.parametrize("variant", ["", "gpu"])
def test_a_member_of_940_by_940_takes_under_a_twentieth_of_the_published_operations(variant):
    layout, model = Layout(9, 2, 10, cells=940**2), ModelSettings(**own_region.get_config(variant).model)
    trainer = Trainer(layout, make_mesh(), "float32", model, LossSettings(), OptimizerSettings(critic_updates=0))
    weights, sampler = jax.eval_shape(trainer.initialize, jax.random.key(0)).average, Sampler(layout, "float32", model)
    inputs = (jax.ShapeDtypeStruct((1, s, s, n), t) for s, n, t in [(94, 9, "f4"), (940, 2, "f4"), (940, 1, "i4")])
    keys = jax.random.key(0)[None]
    traced = jax.make_jaxpr(lambda w, *fields: sampler.draw(w, sampler.condition(w, *fields), keys))(weights, *inputs)
    assert 1e9 < costs.flops(traced.jaxpr, "cpu") < 2918.5e9 / 20


def make_trainer(layout, **optimizer):
    loss = LossSettings("almost_fair_crps", 2.0, 3, rain_weight=1.0, spectral_weight=1.0)
    model = dataclasses.replace(MODEL, critic_features=2)
    return Trainer(layout, make_mesh(), "bfloat16", model, loss, OptimizerSettings(**{"critic_updates": 0} | optimizer))


def test_a_generator_that_has_gone_dry_is_drawn_back_at_the_scheduled_rate():
    layout, predictors, static = example(2)
    trainer = make_trainer(layout, generator_rate=0.1, decay_steps=10, weight_decay=2.0, clip_norm=1e-3)
    state = jax.eval_shape(trainer.initialize, jax.random.key(0))  # The initialisers are slow to compile.
    params = jax.tree.map(lambda a: normal(*a.shape) / 10, state.average["params"])
    weights = {
        "params": params
        | {"level": jnp.float32(-50), "location_map": jnp.ones((80, 2)), "hidden": 9 * params["hidden"]}
    }
    target = np.ones((1, 2, 8, 10, 1), np.float32)
    target[..., -1, :, :] = np.nan
    start = trainer.with_weights(state, weights)._replace(step=jnp.int32(30), key=jax.random.key(0))
    after, metrics = jax.jit(trainer.step)(start, Batch(predictors[None], static[None], target, cells_of(static)[None]))
    assert state.critic is None and "adversarial_loss" not in metrics and metrics["rain_loss"] == pytest.approx(9, 1e-5)
    assert after.average["params"]["level"] == pytest.approx(-50 + 0.05, abs=1e-3)  # Adam's first step is its rate.
    assert np.linalg.norm(jax.flatten_util.ravel_pytree(after.generator.optimizer.mu)[0]) == pytest.approx(5e-4, 1e-3)
    np.testing.assert_allclose(after.average["params"]["hidden"], 0.9 * weights["params"]["hidden"], atol=0.0501)


def test_the_step_lowers_for_cuda_with_a_critic():
    layout, predictors, static = example(3)
    trainer = make_trainer(layout, critic_updates=2)
    batches = Batch(*(np.stack([a] * trainer.batches_per_step) for a in (predictors, static, static, cells_of(static))))
    with planning_for("cuda"):
        state = jax.eval_shape(trainer.initialize, jax.random.key(0))
        lowered = jax.jit(trainer.step).trace(state, batches).lower(lowering_platforms=("cuda",))
    assert "xbf16>" in lowered.as_text() and "wasserstein" in lowered.out_info[1]
    assert {a.dtype for a in jax.tree.leaves(lowered.out_info[0].average)} == {np.dtype("float32")}
