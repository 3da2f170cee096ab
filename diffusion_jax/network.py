"""The conditional NCSN++ of Addison et al. (2022): a U-Net over noisy rain, its predictors and a learnt map."""

import itertools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from diffusion_jax.blocks import (
    NEARLY_ZERO,
    Attention,
    Conv,
    Dense,
    GroupNorm,
    ResidualBlock,
    double,
    halve,
    merge,
)
from diffusion_jax.settings import ModelSettings
from downscaling.family import Layout
from downscaling.layers import upsample

Block = Callable[..., jax.Array]


class NCSNpp(nn.Module):
    layout: Layout
    model: ModelSettings
    # This is the type of the arithmetic. Parameters, the embedding and the head stay float32.
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        if self.model.location_channels:
            shape = self.layout.cells, self.model.location_channels
            self.location_map = self.param("location_map", nn.initializers.zeros, shape)

    def condition(self, predictors: jax.Array, static: jax.Array, cells: jax.Array) -> jax.Array:
        """Returns the inputs other than the noisy rain, on the network's grid.

        Args:
            predictors: `[B, h, w, P]`.
            static: `[B or 1, H, W, S]`.
            cells: `[B or 1, H, W, 1]`: each cell's row of the location map, or -1 if it was never observed.
        """
        fields = static
        if self.model.location_channels:
            learnt = jnp.take(self.location_map, cells[..., 0], axis=0, mode="clip")
            fields = jnp.concatenate([static, jnp.where(cells < 0, 0, learnt)], axis=-1)
        smooth = self._fold(upsample(predictors, self.layout.factor))
        smooth = smooth.reshape(*smooth.shape[:3], -1, predictors.shape[-1]).mean(axis=3)
        fields = self._fold(fields)
        fields = jnp.broadcast_to(fields, (len(smooth), *fields.shape[1:]))
        return jnp.concatenate([smooth, fields], axis=-1).astype(self.dtype)

    @nn.compact
    def __call__(self, x: jax.Array, time: jax.Array, condition: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        """Maps `x`, `[B, H, W]`, to the same shape.

        `time` and the dropout `keys` are `[B]`. No keys means no dropout.
        """
        model, numbers = self.model, itertools.count()
        embedding = self._embed(time)

        def block(name: str, h: jax.Array, features: int, resize: Block | None = None) -> jax.Array:
            own_keys = None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, next(numbers))
            return ResidualBlock(features, model.dropout, resize, name=name)(h, embedding, own_keys)

        inputs = jnp.concatenate([self._fold(x[..., None]).astype(self.dtype), condition], axis=-1)
        skips = self._down(inputs, block)
        h = block("middle_0", skips[-1], skips[-1].shape[-1])
        h = block("middle_1", Attention(name="middle_attention")(h), h.shape[-1])
        h = nn.silu(GroupNorm(name="head_norm")(self._up(h, skips, block).astype(jnp.float32)))
        if model.head_convolutions == 2:
            h = Conv(inputs.shape[-1], NEARLY_ZERO, name="head_middle")(h)
        return self._unfold(Conv(model.fold**2, NEARLY_ZERO, name="head")(h))[:, : x.shape[1], : x.shape[2]]

    @property
    def _widths(self) -> list[int]:
        return [round(self.model.features * multiplier) for multiplier in self.model.multipliers]

    @nn.nowrap
    def _embed(self, time: jax.Array) -> jax.Array:
        angles = time[:, None] * np.geomspace(1, 1e-4, self.model.features // 2, dtype=np.float32)
        h = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        for name in "time_in", "time_out":
            h = nn.silu(Dense(4 * self.model.features, name=name)(h))
        return h

    @nn.nowrap
    def _down(self, inputs: jax.Array, block: Block) -> list[jax.Array]:
        """Runs the contracting half of the U-Net, and returns the skip connection of each step."""
        skips, pyramid = [Conv(self.model.features, name="stem")(inputs)], inputs
        for level, width in enumerate(self._widths):
            for number in range(self.model.blocks):
                h = block(f"down_{level}_{number}", skips[-1], width)
                if level == self.model.attention_level:
                    h = Attention(name=f"down_{level}_{number}_attention")(h)
                skips.append(h)
            if level < len(self._widths) - 1:
                h = block(f"down_{level}_halve", h, width, halve)
                pyramid = merge(Conv(width, halves=True, name=f"down_{level}_pyramid")(pyramid), h)
                skips.append(pyramid)
        return skips

    @nn.nowrap
    def _up(self, h: jax.Array, skips: list[jax.Array], block: Block) -> jax.Array:
        remaining = reversed(skips)
        for level, width in reversed(list(enumerate(self._widths))):
            for number in range(self.model.blocks + 1):
                h = block(f"up_{level}_{number}", jnp.concatenate([h, next(remaining)], axis=-1), width)
            if level == self.model.attention_level:
                h = Attention(name=f"up_{level}_attention")(h)
            if level:
                h = block(f"up_{level}_double", h, width, double)
        return h

    @nn.nowrap
    def _fold(self, fields: jax.Array) -> jax.Array:
        """Pads with zeros until every level halves evenly, and stacks each square of `fold` cells as channels."""
        fold, (batch, height, width, channels) = self.model.fold, fields.shape
        multiple = fold * 2 ** (len(self._widths) - 1)
        fields = jnp.pad(fields, ((0, 0), (0, -height % multiple), (0, -width % multiple), (0, 0)))
        rows, columns = fields.shape[1] // fold, fields.shape[2] // fold
        squares = fields.reshape(batch, rows, fold, columns, fold, channels).swapaxes(2, 3)
        return squares.reshape(batch, rows, columns, fold**2 * channels)

    @nn.nowrap
    def _unfold(self, h: jax.Array) -> jax.Array:
        fold, (batch, rows, columns, _) = self.model.fold, h.shape
        return h.reshape(batch, rows, columns, fold, fold).swapaxes(2, 3).reshape(batch, rows * fold, columns * fold)
