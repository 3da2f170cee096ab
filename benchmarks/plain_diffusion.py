"""The conditional NCSN++ as it is published, with no shortcuts and none of the project's layers."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

FIR = np.outer([1, 3, 3, 1], [1, 3, 3, 1]).astype(np.float32) / 64
LAYOUT = "NHWC", "HWIO", "NHWC"


def convolve(x: Array, kernel: Any, stride: int = 1, padding: Any = "SAME") -> Array:
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=LAYOUT)


def filtered(x: Array, padding: Any, stride: int = 1) -> Array:
    if jax.default_backend() != "cpu":  # Each channel by itself, as is fastest on a GPU.
        kernel, channels = jnp.tile(FIR[:, :, None, None], x.shape[-1]), x.shape[-1]
        return jax.lax.conv_general_dilated(x, kernel, (stride, stride), [padding] * 2, None, None, LAYOUT, channels)
    return convolve(x, FIR[:, :, None, None] * np.eye(x.shape[-1], dtype=np.float32), stride, [padding] * 2)


def down(x: Array) -> Array:
    return filtered(x, (1, 1), stride=2)


def up(x: Array) -> Array:
    batch, height, width, channels = x.shape
    return 4 * filtered(jnp.zeros((batch, 2 * height, 2 * width, channels)).at[:, ::2, ::2].set(x), (2, 1))


def conv(p: Any, x: Array, *options: Any) -> Array:
    return convolve(x, p["kernel"], *options) + p["bias"]


def dense(p: Any, x: Array) -> Array:
    return x @ p["kernel"] + p["bias"]


def norm(p: Any, x: Array) -> Any:
    return nn.GroupNorm(min(x.shape[-1] // 4, 32), epsilon=1e-6).apply({"params": p}, x)


def residual(p: Any, x: Array, embedding: Array, resample: Callable[[Array], Array] = lambda x: x) -> Array:
    h, x = resample(nn.silu(norm(p["norm_in"], x))), resample(x)
    h = conv(p["conv_in"], h) + dense(p["time"], nn.silu(embedding))[:, None, None]
    h = conv(p["conv_out"], nn.silu(norm(p["norm_out"], h)))
    return ((dense(p["skip"], x) if "skip" in p else x) + h) / np.sqrt(2)


def attention(p: Any, x: Array) -> Array:
    q, k, v = (
        dense(p[name], norm(p["norm"], x)).reshape(len(x), -1, 1, x.shape[-1]) for name in ("query", "key", "value")
    )
    return (x + dense(p["output"], jax.nn.dot_product_attention(q, k, v)).reshape(x.shape)) / np.sqrt(2)


def ncsnpp(p: Any, x: Array, tau: Array, predictors: Array, *, levels: int, blocks: int, attention_level: int) -> Array:
    half = len(p["time_in"]["kernel"]) // 2
    angles = tau[:, None] * 10000 ** (-np.arange(half) / (half - 1))
    e = dense(p["time_out"], nn.silu(dense(p["time_in"], jnp.hstack([jnp.sin(angles), jnp.cos(angles)]))))
    location_map = jnp.tile(p["location_map"].reshape(*x.shape[1:], -1), (len(x), 1, 1, 1))
    pyramid = jnp.concatenate([x[..., None], predictors, location_map], axis=-1)
    stack = [h := conv(p["stem"], pyramid)]
    for level in range(levels):
        for n in range(blocks):
            h = residual(p[f"down_{level}_{n}"], h, e)
            stack.append(h := attention(p[f"down_{level}_{n}_attention"], h) if level == attention_level else h)
        if level < levels - 1:
            h = residual(p[f"down_{level}_halve"], h, e, down)
            pyramid = (conv(p[f"down_{level}_pyramid"], filtered(pyramid, (2, 2)), 2, "VALID") + h) / np.sqrt(2)
            stack.append(h := pyramid)
    h = residual(p["middle_1"], attention(p["middle_attention"], residual(p["middle_0"], h, e)), e)
    for level in reversed(range(levels)):
        for n in range(blocks + 1):
            h = residual(p[f"up_{level}_{n}"], jnp.concatenate([h, stack.pop()], axis=-1), e)
        h = attention(p[f"up_{level}_attention"], h) if level == attention_level else h
        h = residual(p[f"up_{level}_double"], h, e, up) if level else h
    return conv(p["head"], conv(p["head_middle"], nn.silu(norm(p["head_norm"], h))))[..., 0]
