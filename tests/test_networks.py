import jax
import jax.numpy as jnp
import pytest

from benchmarks import plain_cgan as plain
from cgan_jax.networks import Critic, Generator, halos, upsampling_steps
from cgan_jax.sampler import Sampler
from cgan_jax.settings import ModelSettings
from downscaling.family import Layout
from tests.helpers import assert_close, normal, random_params

STEPS = {1: (1,), 2: (2,), 4: (2, 2), 5: (5,), 8: (2, 2, 2), 10: (5, 2), 12: (3, 2, 2)}


def inputs(layout, height=3, width=4):
    fine = (2, height * layout.factor, width * layout.factor)
    return (
        normal(2, height, width, layout.predictors),
        normal(*fine, layout.static),
        normal(2, height, width, 4),
        normal(*fine, 1),
    )


def count(network, *arguments):
    return sum(array.size for array in jax.tree.leaves(jax.eval_shape(network.init, jax.random.key(0), *arguments)))


def test_parameter_counts_are_the_published_ones():
    paper, defaults = Layout(9, 2, 10), ModelSettings()
    predictors, static, noise, rain = inputs(paper)
    assert count(Generator(paper, defaults.features, defaults.noise_channels), predictors, static, noise) == 3_355_393
    assert count(Critic(paper, defaults.critic_features), predictors, static, rain) == 65_693_825


def test_factors_are_taken_in_prime_steps_largest_first():
    assert {factor: upsampling_steps(factor) for factor in STEPS} == STEPS


@pytest.mark.parametrize("layout", [Layout(3, 2, 12), Layout(1, 0, 1)], ids=str)
def test_networks_equal_the_plain_ones(layout):
    predictors, static, noise, rain = inputs(layout)
    for network, oracle, last in (
        (Generator(layout, 3, 4), plain.generator, noise),
        (Critic(layout, 3), plain.critic, rain),
    ):
        arguments = (random_params(network, predictors, static, last), predictors, static, last)
        expected = jax.jit(oracle, static_argnums=4)(*arguments, STEPS[layout.factor])
        assert_close(jax.jit(network.apply)(*arguments), expected, 1e-4)


def test_bfloat16_arithmetic_gives_a_float32_result_near_the_true_one():
    layout = Layout(3, 2, 2)
    predictors, static, noise, rain = inputs(layout)
    for network, last in (Generator(layout, 8, 4), noise), (Critic(layout, 8), rain):
        arguments = (random_params(network, predictors, static, last), predictors, static, last)
        result = jax.jit(network.clone(dtype=jnp.bfloat16).apply)(*arguments)
        assert result.dtype == jnp.float32
        assert_close(result, jax.jit(network.apply)(*arguments), 0.05)


def test_halos_add_up_to_those_of_the_published_networks():
    assert (sum(halos(10)), sum(halos(1))) == (8, 14)


@pytest.mark.parametrize(("factor", "shape", "tile"), [(10, (13, 9), 40), (2, (27, 21), 8)])
def test_tiled_members_equal_whole_ones(factor, shape, tile):
    layout, keys = Layout(2, 1, factor), jax.random.split(jax.random.key(0), 2)
    predictors, static, noise, _ = inputs(layout, *shape)
    sampler = Sampler(layout, "float32", ModelSettings(features=3), tile)
    weights = random_params(sampler.generator, predictors, static, noise)
    tiled = jax.jit(lambda: sampler.draw(weights, sampler.condition(weights, predictors, static[:1]), keys))()
    noise = jnp.stack([jax.random.normal(key, noise.shape[1:]) for key in keys])
    whole = jax.jit(plain.generator, static_argnums=4)(weights, predictors, static[[0, 0]], noise, STEPS[factor])
    assert_close(tiled, whole, 1e-4)
