"""Times the fast layers against the plain ones that the tests compare them with, alone and as whole networks."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from benchmarks import plain_cgan, plain_diffusion
from benchmarks.timing import median_seconds, random_fields
from cgan_jax.losses import gradient_norms
from cgan_jax.networks import Critic, Generator, upsampling_steps
from diffusion_jax.network import NCSNpp
from diffusion_jax.settings import ModelSettings
from downscaling.family import Layout
from downscaling.layers import conv3x3
from downscaling.runtime import devices

COLUMNS = ("milliseconds", "plain_milliseconds", "speed_up")


class Pair(NamedTuple):
    """Two functions of the same parameters and inputs."""

    fast: Callable[..., jax.Array]
    plain: Callable[..., jax.Array]
    params: Any
    inputs: Any


def measure(name: str) -> list[dict[str, Any]]:
    pair, rows = CASES[name](), []
    for label, transform in (name, lambda function: function), (f"{name}_gradient", _gradient):
        options, arguments = devices.compiler_options(jax.default_backend()), (pair.params, *pair.inputs)
        ours = _seconds_a_call(jax.jit(transform(pair.fast), compiler_options=options), *arguments)
        plain = (jax.jit(transform(pair.plain), compiler_options=either) for either in (options, None))
        theirs = min(_seconds_a_call(one, *arguments) for one in plain)
        rows.append({"name": label} | dict(zip(COLUMNS, (1e3 * ours, 1e3 * theirs, theirs / ours), strict=True)))
    return rows


def _gradient(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.grad(lambda *arguments: (function(*arguments) ** 2).sum())


def _seconds_a_call(function: Callable[..., Any], *arguments: Any) -> float:
    """Returns the seconds for each call, with one call at a time or one for each core, whichever is faster."""
    arguments = jax.device_put(arguments)

    def call(_: int) -> Any:
        return jax.block_until_ready(function(*arguments))

    call(0)
    with ThreadPoolExecutor(devices.cores()) as pool:
        batches = {
            calls: functools.partial(lambda n: list(pool.map(call, range(n))), calls) for calls in (1, devices.cores())
        }
        return min(median_seconds(work, 1) / calls for calls, work in batches.items())


def _params(initialize: Callable[..., Any], *inputs: Any) -> Any:
    shapes = jax.eval_shape(initialize, jax.random.key(0), *inputs)
    return jax.tree.map(lambda a: (random_fields(*a.shape) - 0.5) / 10, shapes)


def _convolution() -> Pair:
    """Returns one fine layer of the paper's generator, on a training batch."""
    both = random_fields(2, 200, 200, 128), random_fields(3, 3, 128, 128)
    return Pair(lambda both: conv3x3(*both), lambda both: plain_cgan.conv3x3(*both), both, ())


def _cgan_inputs(factor: int, batch: int, rows: int, columns: int) -> tuple[Any, Any]:
    return random_fields(batch, rows, columns, 9), random_fields(batch, factor * rows, factor * columns, 2)


def generator(features: int, *coarse: int, factor: int = 10) -> Pair:
    network = Generator(Layout(9, 2, factor), features, 4)
    inputs = *_cgan_inputs(factor, *coarse), random_fields(*coarse, 4)
    plain = functools.partial(plain_cgan.generator, steps=upsampling_steps(factor))
    return Pair(network.apply, plain, _params(network.init, *inputs), inputs)  # type: ignore[arg-type]


def penalty(features: int, *coarse: int, factor: int = 10) -> Pair:
    """Returns the critic's gradient penalty, whose own gradient is of second order."""
    network, (predictors, static) = Critic(Layout(9, 2, factor), features), _cgan_inputs(factor, *coarse)
    inputs = predictors, static, static[..., :1]

    def norms(critic: Any, params: Any, *inputs: jax.Array) -> jax.Array:
        return gradient_norms(functools.partial(critic, params, *inputs[:2]), inputs[2])

    critics = network.apply, functools.partial(plain_cgan.critic, steps=upsampling_steps(factor))
    fast, plain = (functools.partial(norms, critic) for critic in critics)
    return Pair(fast, plain, _params(network.init, *inputs), inputs)


def _ncsnpp(features: int, multipliers: tuple[int, ...], rows: int, columns: int) -> Pair:
    model = ModelSettings(features, multipliers, blocks=1, attention_level=3, location_channels=4)
    network = NCSNpp(Layout(9, 0, 1, (rows, columns), rows * columns), model)
    inputs = random_fields(4, rows, columns), random_fields(4), random_fields(4, rows, columns, 9)

    def call(network: NCSNpp, x: jax.Array, time: jax.Array, predictors: jax.Array) -> jax.Array:
        cells = jax.numpy.arange(rows * columns).reshape(1, rows, columns, 1)
        return network(x, time, network.condition(predictors, jax.numpy.zeros((1, rows, columns, 0)), cells))

    def plain(params: Any, *inputs: jax.Array) -> jax.Array:
        return plain_diffusion.ncsnpp(params["params"], *inputs, levels=len(multipliers), blocks=1, attention_level=3)

    params = _params(functools.partial(network.init, method=call), *inputs)
    return Pair(functools.partial(network.apply, method=call), plain, params, inputs)  # type: ignore[arg-type]


CASES: dict[str, Callable[[], Pair]] = {  # These have the papers' sizes, and sizes that suit a CPU.
    "conv3x3": _convolution,
    "generator_paper": functools.partial(generator, 128, 1, 20, 20),
    "generator_narrow": functools.partial(generator, 24, 4, 7, 7),
    "generator_demo": functools.partial(generator, 16, 8, 4, 4),
    "penalty_narrow": functools.partial(penalty, 16, 3, 7, 7),
    "ncsnpp_own_region": functools.partial(_ncsnpp, 24, (1, 2, 2), 36, 36),
    "ncsnpp_demo": functools.partial(_ncsnpp, 16, (1, 2), 12, 12),
}
NAMES = tuple(CASES)
