"""The layers of both networks, and the exact shortcuts that their linearity allows."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from downscaling import layers

ALL = slice(None)
# A backward pass can cheaply recompute the rest of a block from these two arrays.
HIDDEN, OUTPUT = "hidden", "output"


def activate(x: jax.Array) -> jax.Array:
    return nn.leaky_relu(x, 0.2)


class Conv(nn.Module):
    """A convolution whose windows do not overlap: `size` is also its stride. It computes in the type of its input."""

    channels: int
    features: int
    size: int = 1

    def setup(self) -> None:
        shape = (self.size, self.size, self.channels, self.features)
        self.kernel = self.param("kernel", nn.initializers.glorot_uniform(), shape, jnp.float32)
        self.bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)

    def product(self, x: jax.Array, channels: slice = ALL) -> jax.Array:
        """Returns the contribution of the given input channels to the result, without the bias."""
        return layers.strided_conv(x, self.kernel[:, :, channels])

    @property
    def offset(self) -> jax.Array:
        return self.bias[None, None, None]

    def add_bias(self, x: jax.Array) -> jax.Array:
        return x + self.offset.astype(x.dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.add_bias(self.product(x))


class ActivatedConv3x3(Conv):
    """The leaky ReLU, followed_by a 3x3 convolution of stride 1."""

    size: int = 3

    def product(self, x: jax.Array, channels: slice = ALL) -> jax.Array:
        return layers.activated_conv3x3(activate, x, self.kernel[:, :, channels])

    def __call__(self, x: jax.Array, *plus: jax.Array) -> jax.Array:
        return layers.activated_conv3x3(activate, x, self.kernel, *plus, self.offset)


class Branches(NamedTuple):
    """A residual block's two branches after their first convolutions, without biases.

    The branches of a concatenation of inputs are the sum of the branches of its parts.
    """

    skip: jax.Array
    hidden: jax.Array

    def plus(self, other: "Branches") -> "Branches":
        return Branches(self.skip + other.skip, self.hidden + other.hidden)


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions beside a 1x1 skip: `[B, H, W, channels]` -> `[B, H, W, features]`."""

    channels: int
    features: int

    def setup(self) -> None:
        self.skip = Conv(self.channels, self.features)
        self.conv_in = ActivatedConv3x3(self.channels, self.features)
        self.conv_out = ActivatedConv3x3(self.features, self.features)

    def begin(self, x: jax.Array, channels: slice = ALL) -> Branches:
        return Branches(self.skip.product(x, channels), self.conv_in.product(x, channels))

    def finish(self, branches: Branches) -> jax.Array:
        return self._join(branches.skip, self.conv_in.add_bias(branches.hidden))

    def _join(self, skip: jax.Array, hidden: jax.Array) -> jax.Array:
        return checkpoint_name(self.conv_out(checkpoint_name(hidden, HIDDEN), skip, self.skip.offset), OUTPUT)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._join(self.skip.product(x), self.conv_in(x))

    def of_upsampled(self, x: jax.Array, factor: int) -> jax.Array:
        """Returns `self(upsample(x, factor))`. The skip commutes with interpolation, so it runs on the coarser grid."""
        skip = layers.upsample(self.skip.product(x), factor)
        return self._join(skip, self.conv_in(layers.upsample(x, factor)))

    def followed_by(self, output: Conv, x: jax.Array) -> jax.Array:
        """Returns `output(self(x))` in float32. The 1x1 `output` is multiplied into the kernels, which saves work."""

        def fold(weights: jax.Array) -> jax.Array:
            return jnp.matmul(weights, output.kernel[0, 0], precision="highest")

        skip = layers.strided_conv(x.astype(jnp.float32), fold(self.skip.kernel))
        hidden = checkpoint_name(self.conv_in(x), HIDDEN)
        residual = layers.conv3x3(activate(hidden).astype(jnp.float32), fold(self.conv_out.kernel))
        return output.add_bias(skip + residual) + fold(self.skip.bias + self.conv_out.bias).reshape(1, 1, 1, -1)

    def spatial_mean(self, x: jax.Array) -> jax.Array:
        """Returns the mean of `self(x)` over y and x, `[B, 1, 1, features]`, in float32.

        The mean is taken before the last convolutions, which saves work.
        """
        skip = self.skip(x.mean(axis=(1, 2), keepdims=True, dtype=jnp.float32))
        residual = layers.mean_of_conv3x3(activate(self.conv_in(x)).astype(jnp.float32), self.conv_out.kernel)
        return skip + self.conv_out.add_bias(residual[:, None, None])


class StaticReducer(nn.Module):
    """Strided convolutions that bring the static fields to the coarse grid, where they follow the predictors."""

    channels: int
    features: int
    steps: tuple[int, ...]

    @nn.compact
    def __call__(self, predictors: jax.Array, static: jax.Array) -> jax.Array:
        if not self.channels:
            return predictors
        for index, step in enumerate(self.steps):
            static = nn.relu(Conv(static.shape[-1], self.features, step, name=f"conv_{index}")(static))
        return join(predictors, static)


def join(x: jax.Array, static: jax.Array) -> jax.Array:
    """Concatenates along the channels, in the type of `x`. One `static` may serve the whole batch."""
    return jnp.concatenate([x, jnp.broadcast_to(static.astype(x.dtype), (*x.shape[:3], static.shape[-1]))], axis=-1)
