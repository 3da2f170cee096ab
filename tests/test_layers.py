import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import plain_cgan as plain
from benchmarks import plain_diffusion
from downscaling import layers
from downscaling.layers import convolution, winograd
from downscaling.layers.winograd import Bands
from downscaling.runtime import costs
from tests.helpers import assert_close, normal
from verification.platforms import planning_for

WINOGRAD_ERROR = 1e-4  # Of the largest value, in float32.


def derivatives(convolve, x, kernel):
    """The value, both gradients, and the gradients of a penalty on both of those."""

    def gradients(x, kernel):
        return jax.grad(lambda x, kernel: jnp.sin(convolve(x, kernel)).sum(), (0, 1))(x, kernel)

    second = jax.grad(lambda x, kernel: sum((g**2).sum() for g in gradients(x, kernel)), (0, 1))
    return jax.jit(lambda *a: (convolve(*a), gradients(*a), second(*a)))(x, kernel / 6)


@pytest.mark.parametrize(("is_large", "features"), [(False, 1), (False, 4), (True, 4)])
@pytest.mark.parametrize(("edges", "oracle"), [("reflect", plain.conv3x3), ("constant", plain_diffusion.convolve)])
def test_convolution_equals_the_plain_one_to_second_order(edges, oracle, is_large, features, monkeypatch):
    monkeypatch.setattr(convolution, "_is_large", lambda *_: is_large)
    arguments = normal(2, 7, 9, 3), normal(3, 3, 3, features)
    ours = derivatives(lambda x, kernel: layers.conv3x3(x, kernel, edges), *arguments)
    assert_close(ours, derivatives(oracle, *arguments), WINOGRAD_ERROR)


@pytest.mark.parametrize("has_skip", [True, False])
def test_a_fused_layer_equals_its_steps_to_second_order(has_skip, monkeypatch):
    monkeypatch.setattr(convolution, "_is_large", lambda *_: True)  # A small one is taken in steps.

    def terms(x, kernel):
        return *([x[..., :1] * jnp.ones(80)] * has_skip), kernel[:1, :1, :1]

    # In several bands, of which the last overlap.
    arguments = normal(3, 41, 39, 2), normal(3, 3, 2, 80) / 3
    ours = derivatives(lambda *a: layers.activated_conv3x3(jnp.tanh, *a, *terms(*a)), *arguments)
    expected = derivatives(lambda x, kernel: sum(terms(x, kernel), plain.conv3x3(jnp.tanh(x), kernel)), *arguments)
    assert_close(ours, expected, WINOGRAD_ERROR)


def gradient_of(function):
    return jax.grad(lambda *a: sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(function(*a))), (0, 1))


def tangent_of(function):
    return lambda *a: jax.jvp(function, a, tuple(map(jnp.cos, a)))[1]


def for_each_image(function):
    return lambda x, kernel: jax.vmap(function, (0, None))(x[:, None], kernel)


def for_each_kernel(function):
    return lambda x, kernel: jax.vmap(function, (None, 2))(x, jnp.stack([kernel, kernel**2], 2))


def repeated_with_checkpoints(function):
    saved = jax.checkpoint(function, policy=jax.checkpoint_policies.dots_saveable)
    return lambda x, kernel: jax.lax.scan(jax.checkpoint(lambda x, _: (saved(x, kernel), None)), x, length=2)[0]


def sharded(function):
    """Even on one device, JAX checks which values vary among the devices."""
    mesh = jax.sharding.Mesh(jax.devices(), ("images",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=(jax.P("images"), jax.P()), out_specs=jax.P("images"))


def layer_and_definition():
    """Returns a layer that has a skip and a bias, and the same layer made with `conv_general_dilated`."""

    def definition(x, kernel):
        padded = jnp.pad(jnp.tanh(x), ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
        y = jax.lax.conv_general_dilated(padded, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return y + x + kernel[:1, :1, :1]

    return lambda x, kernel: layers.activated_conv3x3(jnp.tanh, x, kernel, x, kernel[:1, :1, :1]), definition


@pytest.mark.parametrize(
    ("platform", "is_large", "transformations"),  # The innermost transformation comes first.
    [
        ("cpu", False, [jax.jacfwd]),
        ("cpu", False, [for_each_kernel, gradient_of]),
        ("cpu", False, [gradient_of, for_each_image, tangent_of]),
        ("cuda", False, [gradient_of, for_each_image, gradient_of]),
        ("cpu", True, [tangent_of, for_each_image, gradient_of]),
        ("cpu", True, [repeated_with_checkpoints, sharded, gradient_of, tangent_of]),
    ],
)
def test_transformations_apply_in_any_order(platform, is_large, transformations, monkeypatch):
    monkeypatch.setattr(convolution, "_is_large", lambda *_: is_large)
    functions = layer_and_definition()
    for transformation in transformations:
        functions = list(map(transformation, functions))
    with planning_for(platform):
        results = jax.jit(lambda *a: [one(*a) for one in functions])(normal(2, 4, 5, 2), normal(3, 3, 2, 2) / 4)
    assert_close(*results, WINOGRAD_ERROR)


def test_images_may_be_sharded_over_an_explicit_mesh_axis(monkeypatch):
    monkeypatch.setattr(convolution, "_is_large", lambda *_: True)
    layer, definition = (jax.jit(gradient_of(for_each_image(function))) for function in layer_and_definition())
    x, kernel = normal(2, 4, 5, 2), normal(3, 3, 2, 2) / 4
    with jax.set_mesh(jax.make_mesh((1,), ("images",), (jax.sharding.AxisType.Explicit,))):
        found = layer(jax.device_put(x, jax.P("images")), kernel)
    assert_close(found, definition(x, kernel), WINOGRAD_ERROR)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_mapping_over_images_costs_as_much_as_one_batch(platform):
    def work(function):
        jaxpr = costs.without_dead_code(
            jax.make_jaxpr(gradient_of(function))(normal(8, 8, 8, 64), normal(3, 3, 64, 64))
        )
        return costs.flops(jaxpr, platform), costs.bytes_moved(jaxpr, platform)

    # One image alone is too small for Winograd's method, which needs under half of the operations.
    assert work(for_each_image(layers.conv3x3)) == work(layers.conv3x3)
    assert (work(layers.conv3x3)[0] < 0.5 * 3 * 2 * 8**3 * 9 * 64**2) == (platform == "cpu")


def test_derivatives_keep_the_precision_of_the_call():
    traced = jax.jit(gradient_of(jax.default_matmul_precision("float32")(lambda *a: layers.conv3x3(*a))))
    text = traced.trace(normal(1, 4, 4, 2), normal(3, 3, 2, 2)).lower(lowering_platforms=("cuda",)).as_text()
    assert ["HIGHEST" in line for line in text.splitlines() if "stablehlo.convolution" in line] == [True] * 3


def test_filters_and_tiling_have_forward_derivatives_under_vmap():
    def network(x, kernel):
        def local(x):
            return layers.upsample(layers.conv3x3(jnp.tanh(x), kernel), 2)

        return layers.in_tiles(local, x, halo=2, tile=4) * layers.in_windows(local, x, window=(3, 8))

    function, arguments = for_each_image(network), (normal(2, 3, 12, 2), normal(3, 3, 2, 2))
    forward = jax.jit(tangent_of(lambda *a: jnp.sin(function(*a)).sum()))(*arguments)
    backward = zip(jax.jit(gradient_of(function))(*arguments), arguments, strict=True)
    assert forward == pytest.approx(sum(np.vdot(gradient, np.cos(a)) for gradient, a in backward), rel=1e-3)


@pytest.mark.parametrize(
    ("grid", "most_tiles", "edges"),
    [
        ((1, 1, 1), 1, "reflect"),
        ((3, 2, 9), 1, "reflect"),  # Bands of one tile, in rows shorter than that.
        ((5, 3, 1), 2, "constant"),  # The last band shares an image with its neighbour,
        ((2, 22, 19), 6, "reflect"),  # and here rows and columns.
        ((1, 13, 23), 6, "constant"),
        ((2, 8, 12), 40, "constant"),  # One band of whole tiles.
    ],
)
def test_the_cpus_operations_equal_xlas_in_any_bands(grid, most_tiles, edges):
    x, kernel, cotangent = normal(*grid, 3), normal(3, 3, 3, 4), normal(*grid, 4)

    def operations(method, x, kernel, cotangent):
        gradients = method["input"](cotangent, kernel, edges), method["kernel"](x, cotangent, edges)
        return method["output"](x, kernel, edges), gradients

    with mock.patch.object(Bands, "of", return_value=Bands.of(grid, most_tiles)):
        methods = convolution._XLA, convolution._DIRECT, convolution._WINOGRAD
        everything = jax.jit(lambda *a: [operations(method, *a) for method in methods])
        expected, *others = everything(x, kernel, cotangent)
    assert_close(others, [expected] * 2, WINOGRAD_ERROR)


def test_bands_work_with_64_bit_types():
    x, kernel = normal(2, 60, 70, 2).astype(float), normal(3, 3, 2, 40).astype(float)
    with jax.enable_x64():
        ours = jax.jit(winograd.convolve, static_argnums=2)(x, kernel, "reflect")
        assert_close(ours, plain.conv3x3(x, kernel), 1e-12)


def test_a_gpu_gets_no_barriers_against_fusion():
    with planning_for("cuda"):
        assert "barrier" not in str(jax.make_jaxpr(lambda x: layers.upsample(x, 2))(normal(1, 3, 3, 2)))


@given(st.tuples(st.integers(1, 64), st.integers(1, 600), st.integers(1, 600)), st.integers(50, 500))
def test_bands_keep_to_their_size_and_waste_little(grid, most_tiles):
    tiles, whole = np.array(Bands.of(grid, most_tiles).tiles), np.ceil(np.divide(grid, (1, 4, 4)))
    assert tiles.prod() <= most_tiles and (np.ceil(whole / tiles) * tiles).prod() <= 1.2 * whole.prod()


@pytest.mark.parametrize(
    ("platform", "side", "uses_library"), [("cpu", 64, False), ("cpu", 8, True), ("cuda", 64, True)]
)
def test_each_platform_and_size_gets_its_own_method(platform, side, uses_library):
    for layer in layers.conv3x3, functools.partial(layers.activated_conv3x3, jnp.tanh):
        traced = jax.jit(layer).trace(normal(1, side, side, 64), normal(3, 3, 64, 64))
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


@pytest.mark.parametrize(("height", "width", "tile"), [(2, 2, 1), (9, 30, 1), (13, 7, 7), (29, 24, 12), (5, 17, 3)])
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
