"""The published generator and critic. Arrays are `[batch, y, x, channel]`, and rain is in its transformed form."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from cgan_jax.blocks import Branches, Conv, ResidualBlock, StaticReducer, join
from cgan_jax.settings import ModelSettings
from downscaling.family import Layout

BLOCKS = 3  # The generator has this many residual blocks on each of the two grids.


def upsampling_steps(factor: int) -> tuple[int, ...]:
    """Returns the prime factors, largest first: (5, 2) for 10. A factor of 1 is one step that changes nothing."""
    smallest = next((prime for prime in range(2, factor) if factor % prime == 0), None)
    return (factor,) if smallest is None else (*upsampling_steps(factor // smallest), smallest)


class Generator(nn.Module):
    """The network that turns predictors, static fields and coarse noise into one member.

    A call runs `condition`, `add_noise` and `refine`.
    """

    layout: Layout
    features: int
    noise_channels: int
    dtype: DTypeLike = jnp.float32  # This is the type of the arithmetic. Parameters and the result stay float32.
    coarse_blocks: int = BLOCKS

    @classmethod
    def of(cls, layout: Layout, model: ModelSettings, dtype: DTypeLike = jnp.float32) -> "Generator":
        return cls(layout, model.features, model.noise_channels, dtype, model.coarse_blocks)

    def setup(self) -> None:
        layout, width, steps = self.layout, self.features, upsampling_steps(self.layout.factor)
        inputs = layout.predictors + (width if layout.static else 0) + self.noise_channels
        widths = [2 * width] * (len(steps) - 1) + [width]
        self.static = StaticReducer(layout.static, width, steps)
        self.coarse = [ResidualBlock(width if index else inputs, width) for index in range(self.coarse_blocks)]
        self.upsampling = [ResidualBlock(a, b) for a, b in zip([width, *widths], widths, strict=False)]
        self.fine = [ResidualBlock(width if index else width + layout.static, width) for index in range(BLOCKS)]
        self.output = Conv(width, 1)

    def __call__(self, predictors: jax.Array, static: jax.Array, noise: jax.Array) -> jax.Array:
        return self.refine(self.add_noise(self.condition(predictors, static), noise), static)

    def condition(self, predictors: jax.Array, static: jax.Array) -> Branches:
        """Returns the part of the computation that does not depend on the noise."""
        inputs = self.static(predictors.astype(self.dtype), static.astype(self.dtype))
        return self.coarse[0].begin(inputs, slice(inputs.shape[-1]))

    def add_noise(self, condition: Branches, noise: jax.Array) -> jax.Array:
        """Returns the features of one member on the coarse grid."""
        first, *others = self.coarse
        x = first.finish(condition.plus(first.begin(noise.astype(self.dtype), slice(-self.noise_channels, None))))
        for block in others:
            x = block(x)
        return x

    def refine(self, x: jax.Array, static: jax.Array) -> jax.Array:
        """Returns the fine rain, `[B, H, W, 1]`, for features on the coarse grid."""
        for block, step in zip(self.upsampling, upsampling_steps(self.layout.factor), strict=True):
            x = block.of_upsampled(x, step)
        x = join(x, static)
        *others, last = self.fine
        for block in others:
            x = block(x)
        return nn.softplus(last.followed_by(self.output, x))


def halos(factor: int, coarse_blocks: int = BLOCKS) -> tuple[int, int]:
    """Returns how many coarse cells the generator's `add_noise` and `refine` each see to either side."""
    reach = 2 * BLOCKS
    for step in reversed(upsampling_steps(factor)):
        # This adds one block, and the cells that interpolation reads.
        reach = math.ceil((reach + 2 - 0.5) / step + 0.5)
    return 2 * coarse_blocks, reach


class Critic(nn.Module):
    """The network that scores rain, given its predictors and static fields.

    Real rain should score high. A call runs `condition` and `score`.
    """

    layout: Layout
    features: int
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        layout, width, steps = self.layout, self.features, upsampling_steps(self.layout.factor)
        widths = [width] * (len(steps) - 1) + [2 * width]
        inputs = layout.predictors + (width if layout.static else 0)
        self.static = StaticReducer(layout.static, width, steps)
        self.coarse = [ResidualBlock(a, b) for a, b in zip([inputs, *widths], widths, strict=False)]
        self.strided = [Conv(*sizes) for sizes in zip([1 + layout.static, *widths], widths, steps, strict=False)]
        self.fine = [ResidualBlock(a, a) for a in widths]
        self.joint = [ResidualBlock(4 * width, width), ResidualBlock(width, width)]
        self.dense = Conv(width, 64)
        self.output = Conv(64, 1)

    def __call__(self, predictors: jax.Array, static: jax.Array, rain: jax.Array) -> jax.Array:
        return self.score(self.condition(predictors, static), static, rain)

    def condition(self, predictors: jax.Array, static: jax.Array) -> Branches:
        """Returns the part that does not depend on the rain, which real, fake and mixed images share."""
        x = self.static(predictors.astype(self.dtype), static.astype(self.dtype))
        for block in self.coarse:
            x = block(x)
        return self.joint[0].begin(x, slice(x.shape[-1]))

    def score(self, condition: Branches, static: jax.Array, rain: jax.Array) -> jax.Array:
        """Returns a float32 score for each image, `[B]`."""
        x = join(rain.astype(self.dtype), static)
        for strided, block in zip(self.strided, self.fine, strict=True):
            x = block(nn.relu(strided(x)))
        first, last = self.joint
        x = first.finish(condition.plus(first.begin(x, slice(x.shape[-1], None))))
        return self.output(nn.relu(self.dense(last.spatial_mean(x)))).reshape(-1)
