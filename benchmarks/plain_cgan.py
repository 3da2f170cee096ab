"""The published networks and losses, written out with no shortcut and none of the project's code."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def conv3x3(x: Array, kernel: Array) -> Array:
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
    return jax.lax.conv_general_dilated(padded, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def strided(p: Any, x: Array) -> Array:
    strides = p["kernel"].shape[:2]
    return (
        jax.lax.conv_general_dilated(x, p["kernel"], strides, "VALID", None, None, ("NHWC", "HWIO", "NHWC")) + p["bias"]
    )


def block(p: Any, x: Array) -> Array:
    h = conv3x3(jax.nn.leaky_relu(x, 0.2), p["conv_in"]["kernel"]) + p["conv_in"]["bias"]
    return strided(p["skip"], x) + conv3x3(jax.nn.leaky_relu(h, 0.2), p["conv_out"]["kernel"]) + p["conv_out"]["bias"]


def coarse_inputs(p: Any, predictors: Array, static: Array, steps: Sequence[int]) -> Array:
    if not static.shape[-1]:
        return predictors
    for n in range(len(steps)):
        static = jax.nn.relu(strided(p["static"][f"conv_{n}"], static))
    return jnp.concatenate([predictors, static], -1)


def generator(
    params: Any, predictors: Array, static: Array, noise: Array, steps: Sequence[int], coarse_blocks: int = 3
) -> Array:
    p = params["params"]
    x = jnp.concatenate([coarse_inputs(p, predictors, static, steps), noise], -1)
    for n in range(coarse_blocks):
        x = block(p[f"coarse_{n}"], x)
    for n, step in enumerate(steps):
        x = jax.image.resize(x, (len(x), x.shape[1] * step, x.shape[2] * step, x.shape[3]), "bilinear", precision=None)
        x = block(p[f"upsampling_{n}"], x)
    x = jnp.concatenate([x, static], -1)
    for n in range(3):
        x = block(p[f"fine_{n}"], x)
    return jax.nn.softplus(strided(p["output"], x))


def critic(params: Any, predictors: Array, static: Array, rain: Array, steps: Sequence[int]) -> Array:
    p = params["params"]
    coarse, fine = coarse_inputs(p, predictors, static, steps), jnp.concatenate([rain, static], -1)
    for n in range(len(steps)):
        coarse = block(p[f"coarse_{n}"], coarse)
        fine = block(p[f"fine_{n}"], jax.nn.relu(strided(p[f"strided_{n}"], fine)))
    x = block(p["joint_1"], block(p["joint_0"], jnp.concatenate([coarse, fine], -1)))
    return strided(p["output"], jax.nn.relu(strided(p["dense"], x.mean((1, 2), keepdims=True)))).reshape(-1)


def critic_loss(
    params: Any, predictors: Array, static: Array, real: Array, fake: Array, mix: Array, steps: Sequence[int]
) -> Array:
    def score(rain: Array) -> Array:
        return critic(params, predictors, static, rain, steps)

    slopes = jax.grad(lambda rain: score(rain).sum())(mix * real + (1 - mix) * fake)
    penalty = (jnp.sqrt((slopes**2).sum((1, 2, 3))) - 1) ** 2
    return score(fake).mean() - score(real).mean() + 10 * penalty.mean()
