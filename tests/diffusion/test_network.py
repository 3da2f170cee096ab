import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import plain_diffusion
from diffusion_jax import blocks, sde
from diffusion_jax.network import NCSNpp
from diffusion_jax.preconditioning import EDM, SubVP
from diffusion_jax.sampler import Sampler
from diffusion_jax.settings import LossSettings, ModelSettings, OptimizerSettings, SamplerSettings
from diffusion_jax.train_step import Trainer
from downscaling.family import Batch, Layout
from downscaling.runtime.sharding import Feed, compile_initializer, compile_step, make_mesh
from tests.helpers import assert_close, normal

LAYOUT = Layout(2, 0, 1, patch=(4, 6), cells=24, target_mean=0.3, target_std=0.5)
TINY = ModelSettings(features=4, multipliers=(1,), blocks=1, location_channels=2, head_convolutions=1)
CELLS = np.arange(24, dtype=np.int32).reshape(1, 4, 6, 1)


def trainer(layout=LAYOUT, model=TINY, precision="float32", **optimizer):
    return Trainer(layout, make_mesh(), precision, model, LossSettings(), OptimizerSettings(**optimizer))


@functools.cache
def shapes(layout, model):
    return jax.eval_shape(trainer(layout, model).initialize, jax.random.key(0)).params


def random_weights(layout, model):
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda a: rng.normal(a.ndim == 1, np.prod(a.shape[:-1]) ** -0.5 / 2, a.shape).astype(np.float32),
        shapes(layout, model),
    )


def batch(count):
    return Batch(
        normal(count, 4, 6, 2), normal(count, 4, 6, 0), 0.3 + 0.5 * normal(count, 4, 6, 1), CELLS.repeat(count, 0)
    )


@pytest.mark.parametrize(
    ("predictors", "location_channels", "count"), [(1, 8, 62_717_541 + 32_768), (13, 0, 62_731_405)]
)
def test_the_papers_network_has_the_references_parameters(predictors, location_channels, count):
    params = shapes(Layout(predictors, 0, 1, cells=64 * 64), ModelSettings(location_channels=location_channels))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count


@pytest.mark.parametrize("levels", [3, 1], ids=["values", "gradients"])
def test_the_network_equals_the_plain_one(levels):
    layout, sizes = Layout(2, 0, 1, cells=8 * 12), {"blocks": 1, "attention_level": levels // 2}
    model = ModelSettings(features=8, multipliers=(1, 2, 2)[:levels], location_channels=3, **sizes)
    x, tau, predictors = normal(2, 8, 12), np.array([3.0, 70.0], np.float32), normal(2, 8, 12, 2)
    network, cells = NCSNpp(layout, model), np.arange(96).reshape(1, 8, 12, 1)

    def ours(weights):
        return network.apply(
            weights, x, tau, network.apply(weights, predictors, normal(1, 8, 12, 0), cells, method="condition")
        )

    def plain(weights):
        return plain_diffusion.ncsnpp(weights["params"], x, tau, predictors, levels=levels, **sizes)

    def results(function, weights):
        if levels > 1:  # Gradients take three times as long to compile, and one level has all that has its own.
            return function(weights)
        value, pullback = jax.vjp(function, weights)
        return value, jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(pullback(x))])

    assert_close(*jax.jit(lambda w: (results(ours, w), results(plain, w)))(random_weights(layout, model)), 1e-4)


def test_the_filter_keeps_a_constant_but_at_the_edges():
    ones = jnp.ones((1, 6, 6, 1))
    np.testing.assert_allclose(blocks.halve(ones)[0, :2, :2, 0], [[49 / 64, 7 / 8], [7 / 8, 1]])
    np.testing.assert_allclose(blocks.double(ones)[0, :2, :2, 0], [[9 / 16, 3 / 4], [3 / 4, 1]])


def test_dropout_drops_its_share_and_keeps_the_mean():
    kept = blocks._drop(jax.random.key(0), jnp.ones((333, 333, 3)), 0.1)
    assert np.mean(kept == 0) == pytest.approx(0.1, abs=0.004) and kept.mean() == pytest.approx(1, abs=0.003)


@pytest.mark.parametrize(("coarse", "factor", "fold"), [((1, 1), 1, 1), ((30, 7), 5, 3)])
def test_any_grid_is_sampled(coarse, factor, fold):
    layout = Layout(3, 2, factor, patch=(10 * factor, 10 * factor), cells=1)
    model = ModelSettings(features=44, multipliers=(1, 2, 2), blocks=1, fold=fold)
    sampler, fine = Sampler(layout, "float32", model, SamplerSettings()), (coarse[0] * factor, coarse[1] * factor)
    condition, keys = (
        (jnp.zeros((2, *coarse, 3)), jnp.zeros((1, *fine, 2)), jnp.zeros((1, *fine, 1), int)),
        jax.random.split(jax.random.key(0)),
    )
    assert jax.eval_shape(sampler.draw, shapes(layout, model), condition, keys).shape == (2, *fine, 1)


def test_folding_keeps_each_cell_in_its_place():
    network, x = NCSNpp(LAYOUT, dataclasses.replace(TINY, fold=3)), normal(2, 4, 7, 1)
    np.testing.assert_array_equal(network._unfold(network._fold(x))[:, :4, :7], x[..., 0])


def test_the_preconditionings_are_the_published_ones():
    y, z, time = normal(2, 3, 3), normal(2, 3, 3, seed=1), np.array([0.05, 0.7], np.float32)
    alpha, sigma, level = (function(time)[:, None, None] for function in (sde.alpha, sde.sigma, sde.level_at))
    seen = SubVP().predict_noise(lambda x, tau: x + tau[:, None, None], y + level * z, level.ravel())
    np.testing.assert_allclose(seen, alpha * y + sigma * z + 999 * time[:, None, None], rtol=1e-5)
    noise, variance = EDM(0.3, 0.5).predict_noise(lambda x, _: jnp.sin(x), y + 0.3, level.ravel()), level**2 + 0.25
    denoised = 0.25 / variance * y + 0.5 * level / variance**0.5 * np.sin(y / variance**0.5)
    np.testing.assert_allclose(y - level * noise, denoised, atol=1e-5)


@pytest.mark.parametrize("kind", ["sub_vp", "edm"])
def test_the_loss_starts_at_one_and_gaps_have_no_part_in_it(kind):
    learner = trainer(model=dataclasses.replace(TINY, preconditioning=kind))
    examples, key, loss = batch(512), jax.random.key(0), jax.jit(learner.mean_loss)
    examples.target[:, :, 4:] = np.nan
    weights = random_weights(LAYOUT, learner.model)
    silent = {"params": weights["params"] | {"head": jax.tree.map(np.zeros_like, weights["params"]["head"])}}
    assert loss(silent, examples, key) == pytest.approx(1, abs=0.06)  # Four standard errors.
    assert loss(weights, examples._replace(target=examples.target * np.nan), key) == 0


def test_a_step_warms_up_clips_and_averages_as_published():
    learner = trainer(rate=0.1, warmup_steps=4, clip_norm=1e-3)

    def start(key, weights):  # The initialisers that are not used need no compiling.
        state = learner.initialize(key)
        return learner.with_weights(state, weights), state.params["params"]["location_map"]

    state, location_map = compile_initializer(start, learner.mesh)(jax.random.key(0), random_weights(LAYOUT, TINY))
    assert not location_map.any()
    step, batches = compile_step(learner.step, Feed(learner.mesh, (1, 2))), jax.tree.map(lambda a: a[None], batch(2))
    batches.target[0, 0, 1:] = np.nan
    history = [jax.tree.map(np.array, (state.params, state.average))]
    for number in range(3):
        state, metrics = step(state, batches)
        history.append(jax.tree.map(np.array, (state.params, state.average)))
        if number == 0:  # Adam's first moment is a tenth of the clipped gradient.
            moment = np.sqrt(sum((leaf**2).sum() for leaf in jax.tree.leaves(state.optimizer[1].mu)))
            assert metrics["gradient_norm"] > 1e-3 and moment == pytest.approx(1e-4, rel=1e-3)
    moves = [
        max(jax.tree.leaves(jax.tree.map(lambda a, b: np.abs(a - b).max(), history[n][0], history[n + 1][0])))
        for n in range(3)
    ]
    np.testing.assert_allclose(moves, [0, 0.025, 0.05], rtol=0.02)  # Adam moves some weight by about its rate.
    expected = jax.tree.map(lambda old, new: 4 / 13 * old + 9 / 13 * new, history[2][1], history[3][0])
    assert_close(history[3][1], expected, 1e-5)


def test_cells_that_were_never_observed_are_hidden_from_the_others(monkeypatch):
    sampler, weights = Sampler(LAYOUT, "float32", TINY, SamplerSettings(steps=3)), random_weights(LAYOUT, TINY)
    condition, keys = (
        (normal(1, 4, 6, 2), normal(1, 4, 6, 0), np.where(CELLS % 6 > 3, -1, CELLS)),
        jax.random.split(jax.random.key(0), 1),
    )
    first, draw = jax.jit(lambda: sampler.draw(weights, condition, keys))(), jax.random.normal
    monkeypatch.setattr(jax.random, "normal", lambda *arguments: draw(*arguments).at[:, 4:].multiply(-3))
    np.testing.assert_allclose(
        jax.jit(lambda: sampler.draw(weights, condition, keys))()[:, :, :4], first[:, :, :4], 1e-4
    )


def test_the_step_lowers_for_a_gpu_in_bfloat16(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    learner = trainer(model=dataclasses.replace(TINY, multipliers=(1, 2)), precision="bfloat16")
    state = jax.eval_shape(learner.initialize, jax.random.key(0))
    traced = jax.jit(learner.step).trace(state, jax.tree.map(lambda a: a[None], batch(2)))
    convolutions = [
        line
        for line in traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
        if "stablehlo.convolution" in line
    ]
    assert convolutions and all("xf32>" not in line for line in convolutions)
    assert {leaf.dtype for leaf in jax.tree.leaves((traced.out_info[0].params, traced.out_info[1]))} == {np.dtype("f4")}
