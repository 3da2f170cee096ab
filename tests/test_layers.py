import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from downscaling import layers
from downscaling.layers import convolution, winograd
from tests import plain, plain_diffusion
from tests.helpers import assert_close, normal

WINOGRAD_ERROR = 1e-4  # Of the largest value, in float32.


def derivatives(convolve, x, kernel):
    """The value, both gradients, and the gradients of a penalty on both of those."""

    def gradients(x, kernel):
        return jax.grad(lambda x, kernel: jnp.sin(convolve(x, kernel)).sum(), (0, 1))(x, kernel)

    second = jax.grad(lambda x, kernel: sum((g**2).sum() for g in gradients(x, kernel)), (0, 1))
    return jax.jit(lambda *a: (convolve(*a), gradients(*a), second(*a)))(x, kernel / 6)


@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(1, 13), st.integers(1, 13), st.integers(1, 5), st.integers(1, 4))
def test_convolution_equals_the_plain_one_to_second_order(batch, height, width, channels, features):
    arguments = normal(batch, height, width, channels), normal(3, 3, channels, features)
    assert_close(derivatives(layers.conv3x3, *arguments), derivatives(plain.conv3x3, *arguments), WINOGRAD_ERROR)


@pytest.mark.parametrize(("channels", "features"), [(3, 1), (3, 4), (convolution.WIDE, convolution.WIDE)])
def test_convolution_with_zeros_beyond_the_edge(channels, features):
    arguments = normal(2, 31, 34, channels), normal(3, 3, channels, features) / channels
    ours = derivatives(lambda x, kernel: layers.conv3x3(x, kernel, "constant"), *arguments)
    assert_close(ours, derivatives(plain_diffusion.convolve, *arguments), WINOGRAD_ERROR)


def test_convolution_in_bands_that_do_not_divide_the_rows():
    arguments = normal(1, 209, 202, 2), normal(3, 3, 2, 3)
    count, rows = winograd._Bands(1, 209, 202, "reflect").shape
    assert count > 1 and count * rows > 53
    assert_close(derivatives(layers.conv3x3, *arguments), derivatives(plain.conv3x3, *arguments), WINOGRAD_ERROR)


@pytest.mark.parametrize("edges", ["reflect", "constant"])
def test_the_accelerators_three_operations_equal_the_cpus(edges):
    x, kernel, cotangent = normal(2, 7, 9, 3), normal(3, 3, 3, 4), normal(2, 7, 9, 4)
    for name, arguments in (
        ("convolve", (x, kernel)),
        ("input_gradient", (cotangent, kernel)),
        ("kernel_gradient", (x, cotangent)),
    ):
        arguments = *map(jnp.asarray, arguments), edges
        assert_close(
            getattr(convolution, f"_library_{name}")(*arguments), getattr(winograd, name)(*arguments), WINOGRAD_ERROR
        )


@pytest.mark.parametrize(("platform", "uses_library"), [("cpu", False), ("cuda", True)])
def test_each_platform_gets_its_own_method(platform, uses_library):
    traced = jax.jit(layers.conv3x3).trace(normal(1, 8, 8, 2), normal(3, 3, 2, 2))
    assert ("stablehlo.convolution" in traced.lower(lowering_platforms=(platform,)).as_text()) == uses_library


@pytest.mark.parametrize("shape", [(1, 1), (2, 5), (6, 3)])
def test_mean_of_a_convolution(shape):
    x, kernel = normal(2, *shape, 3), normal(3, 3, 3, 4)
    assert_close(layers.mean_of_conv3x3(x, kernel), plain.conv3x3(x, kernel).mean((1, 2)), 1e-5)


def test_upsampling_is_between_cell_centres():
    ramp = layers.upsample(jnp.array([0.0, 1.0]).reshape(1, 1, 2, 1), 5)
    np.testing.assert_allclose(ramp[0, 3, :, 0], [0, 0, 0, 0.2, 0.4, 0.6, 0.8, 1, 1, 1], atol=1e-6)


@pytest.mark.parametrize("factor", [1, 2, 3, 5])
def test_upsampling_and_its_gradient_equal_jax_resize(factor):
    x, cotangent = normal(2, 3, 4, 2), normal(2, 3 * factor, 4 * factor, 2)

    def with_gradient(function):
        value, pullback = jax.vjp(function, x)
        return value, pullback(cotangent)

    expected = with_gradient(lambda x: jax.image.resize(x, cotangent.shape, "bilinear"))
    assert_close(jax.jit(lambda: with_gradient(lambda x: layers.upsample(x, factor)))(), expected, 1e-5)


@given(st.integers(2, 30), st.integers(2, 30), st.integers(1, 12))
def test_tiles_give_the_result_of_the_whole(height, width, tile):
    def network(x):
        return plain.conv3x3(plain.conv3x3(x, normal(3, 3, 1, 2)), normal(3, 3, 2, 1))

    x = normal(2, height, width, 1)
    assert_close(*jax.jit(lambda x: (layers.in_tiles(network, x, halo=2, tile=tile), network(x)))(x), 1e-5)


@settings(max_examples=8)
@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 9), st.integers(1, 3))
def test_windows_cover_the_grid_with_weights_that_add_up_to_one(height, width, window, factor):
    def network(fields):
        coarse, fine = fields
        return fine * coarse.repeat(factor, 1).repeat(factor, 2)

    fields = normal(2, height, width, 1), normal(2, height * factor, width * factor, 1)
    assert_close(jax.jit(lambda f: layers.in_windows(network, f, window=(window, 5)))(fields), network(fields), 1e-5)


def test_windows_that_disagree_leave_no_seam():
    ramp = jnp.broadcast_to(jnp.arange(112.0)[:, None], (1, 1, 112, 1))
    blend = layers.in_windows(lambda x: jnp.full_like(x, x.mean()), ramp, window=(1, 64)).ravel()
    # Two windows, whose results are 48 apart, overlap by 16 cells.
    assert blend[0] == 31.5 and blend[-1] == 79.5 and np.diff(blend).max() == pytest.approx(48 / 17, rel=1e-4)
