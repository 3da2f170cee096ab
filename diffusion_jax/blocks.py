"""The layers of NCSN++ (Song et al. 2021). Arrays are `[B, H, W, C]`, and each layer computes in its input's type."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from downscaling.layers import conv3x3, resample, strided_conv

# This is not exactly 0, because two convolutions in a row that both start at 0 would never get a gradient.
NEARLY_ZERO = 1e-10
FIR = np.array([1, 3, 3, 1]) / 8  # This finite impulse response filter smooths a field before it is subsampled.


def initializer(variance: float = 1.0) -> nn.initializers.Initializer:
    return nn.initializers.variance_scaling(variance, "fan_avg", "uniform")


def halve(x: jax.Array) -> jax.Array:
    return resample(x, FIR[None], 2, "constant")


def double(x: jax.Array) -> jax.Array:
    """Doubles the height and the width bilinearly, with zeros beyond the edge."""
    return resample(x, np.array([[1, 3, 0], [0, 3, 1]]) / 4, 1, "constant")


def merge(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a + b) * math.sqrt(0.5)


class Dense(nn.Module):
    features: int
    variance: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", initializer(self.variance), (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        product = x.reshape(-1, x.shape[-1]) @ kernel.astype(x.dtype) + bias.astype(x.dtype)
        return product.reshape(*x.shape[:-1], self.features)


class Conv(nn.Module):
    """A 3x3 convolution, padded with zeros. If it `halves`, it has a stride of 2 and follows the FIR filter."""

    features: int
    variance: float = 1.0
    halves: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", initializer(self.variance), (3, 3, x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        if not self.halves:
            return conv3x3(x, kernel, "constant") + bias
        # The filter lays each output's three taps side by side, which leaves one matrix product.
        taps = resample(x, np.array([np.pad(FIR, (tap, 2 - tap)) for tap in range(3)]), 2, "constant")
        return strided_conv(taps, kernel) + bias


class GroupNorm(nn.Module):
    """Group normalisation, with statistics in float32.

    The number of groups is the largest divisor of C that is at most `min(C / 4, 32)`.
    """

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        channels = x.shape[-1]
        groups = max(n for n in range(1, min(channels // 4, 32) + 1) if channels % n == 0)
        scale = self.param("scale", nn.initializers.ones, (channels,))
        bias = self.param("bias", nn.initializers.zeros, (channels,))

        def group_mean(values: jax.Array) -> jax.Array:
            # Averaging each channel first reads memory in order.
            means = values.mean(axis=(1, 2)).reshape(len(x), groups, -1).mean(axis=-1)
            return jnp.repeat(means, channels // groups, axis=-1)[:, None, None]

        wide = x.astype(jnp.float32)
        mean = group_mean(wide)
        gain = scale * jax.lax.rsqrt(jnp.maximum(group_mean(wide**2) - mean**2, 0) + 1e-6)
        return (wide * gain + (bias - mean * gain)).astype(x.dtype)


class ResidualBlock(nn.Module):
    features: int
    dropout: float
    resize: Callable[[jax.Array], jax.Array] | None = None

    @nn.compact
    def __call__(self, x: jax.Array, embedding: jax.Array, keys: jax.Array | None) -> jax.Array:
        """Applies the block.

        Dropout has a key for each example, so it does not depend on the batch. None turns it off.
        """
        h = nn.silu(GroupNorm(name="norm_in")(x))
        if self.resize:
            h, x = self.resize(h), self.resize(x)
        h = Conv(self.features, name="conv_in")(h)
        h += Dense(self.features, name="time")(embedding)[:, None, None].astype(h.dtype)
        h = nn.silu(GroupNorm(name="norm_out")(h))
        if keys is not None and self.dropout:
            h = jax.vmap(_drop, (0, 0, None))(keys, h, self.dropout)
        h = Conv(self.features, NEARLY_ZERO, name="conv_out")(h)
        return merge(Dense(self.features, name="skip")(x) if self.resize or x.shape != h.shape else x, h)


class Attention(nn.Module):
    """Self-attention with one head over all positions."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        channels = x.shape[-1]
        h = GroupNorm(name="norm")(x).reshape(len(x), -1, 1, channels)
        query, key, value = (Dense(channels, 0.1, name=name)(h) for name in ("query", "key", "value"))
        h = jax.nn.dot_product_attention(query, key, value)
        return merge(x, Dense(channels, NEARLY_ZERO, name="output")(h).reshape(x.shape))


def _drop(key: jax.Array, x: jax.Array, rate: float) -> jax.Array:
    """Applies dropout, with the rate rounded to 256ths. Random bits are slow, so 32 of them serve four values."""
    words = jax.random.bits(key, (math.ceil(x.size / 4),), jnp.uint32)
    draws = jax.lax.bitcast_convert_type(words, jnp.uint8).ravel()[: x.size].reshape(x.shape)
    cut = round(256 * rate)
    return jnp.where(draws >= cut, x * (256 / (256 - cut)), 0)
