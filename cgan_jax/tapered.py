"""The tapered generator, which is wide on the coarse grid, where that is cheap, and narrow on the fine grid."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from cgan_jax.settings import ModelSettings
from downscaling import layers
from downscaling.family import Layout
from downscaling.layers.filters import pad, stored_on_cpu, windows
from verification.platforms import on_cpu

COARSE_SCALES = (0, 1, 2, 4)  # These are the length scales of the noise, in coarse cells.
SMALL_INIT = nn.initializers.variance_scaling(0.1, "fan_in", "normal")
CONTRAST = 2.0  # This scales up the small differences between neighbours, which show winds, fronts and slopes.
TABLE_GAIN = 3.0  # A row of the map or of the experts is seldom used, so it learns this many times as fast.
# An expert's input gains start as random signs plus this, so that what the experts agree on is learnt.
GAIN_OFFSET = 0.4


class StaticFeatures(NamedTuple):
    """The static fields with their slopes, any location map, and a constant."""

    fine: jax.Array  # The shape is [B or 1, H, W, C].
    coarse: jax.Array  # These are the means of `fine` over each coarse cell.


class Noise(NamedTuple):
    coarse: jax.Array  # [N, h, w, C]
    fine: jax.Array  # [N, H, W, C]


class ExpertGains(nn.Module):
    """A gain for each expert and channel. The experts share all other weights, as in Wen et al. (2020)."""

    experts: int
    starts_random: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, expert: jax.Array) -> jax.Array:
        def initial_gains(key: jax.Array, size: int) -> jax.Array:
            is_random = self.starts_random and self.experts > 1
            return (
                GAIN_OFFSET + jax.random.rademacher(key, (size,), jnp.float32) if is_random else jnp.ones(size)
            ) / TABLE_GAIN

        # It is stored flat, as biases are, since weight decay would make the experts alike.
        gains = self.param("gains", initial_gains, self.experts * x.shape[-1]).reshape(self.experts, -1)
        # The gradient of an indexed read would be summed in an order that varies on a GPU.
        chosen = jnp.sum(gains * jax.nn.one_hot(expert, self.experts)[..., None], axis=1)
        return x * (TABLE_GAIN * chosen[:, None, None]).astype(x.dtype)


class TaperedGenerator(nn.Module):
    """A generator that runs `encode` and `add_noise` on the coarse grid, and then `refine` on each fine cell.

    Its result is transformed rain where that is positive. Anything below zero is dry.
    """

    layout: Layout
    model: ModelSettings
    dtype: DTypeLike = jnp.float32  # This is the type of the arithmetic. Parameters and the result stay float32.

    def setup(self) -> None:
        model, width, narrow = self.model, self.model.features, self.model.fine_features
        dense = functools.partial(nn.Dense, dtype=self.dtype, kernel_init=SMALL_INIT)
        if model.location_channels:
            shape = self.layout.cells, model.location_channels
            self.location_map = self.param("location_map", nn.initializers.zeros, shape)
        self.input_expertise = ExpertGains(model.experts, starts_random=True)
        self.expertise = [ExpertGains(model.experts) for _ in range(1 + model.coarse_blocks)]
        self.stem, self.coarse_place = nn.Dense(width, dtype=self.dtype), dense(2 * width, use_bias=False)
        self.blocks = [dense(width) for _ in range(model.coarse_blocks)]
        self.coarse_noise, self.noisy_block = dense(width, use_bias=False), dense(width)
        self.taper = nn.Dense(narrow, dtype=self.dtype)
        place_channels = 3 * self.layout.static + model.location_channels + 1
        self.fine_place = self.param("fine_place", SMALL_INIT, (place_channels, 3 * narrow))
        self.fine_noise = self.param("fine_noise", SMALL_INIT, (len(self.fine_scales), narrow))
        self.hidden = self.param("hidden", SMALL_INIT, (narrow, narrow))
        self.hidden_bias = self.param("hidden_bias", nn.initializers.zeros, (narrow,))
        self.readout = self.param("readout", nn.initializers.normal(0.6 / math.sqrt(narrow)), (narrow,))
        self.level = self.param("level", nn.initializers.constant(0.3), ())

    @property
    def fine_scales(self) -> list[int]:
        return [0, *(2**power for power in range(self.layout.factor.bit_length()))]

    @nn.nowrap
    def noise(self, keys: jax.Array, coarse_shape: tuple[int, ...]) -> Noise:
        """Returns smooth noise for each key. Its length scales double from one fine cell to four coarse cells."""
        factor, (coarse_keys, fine_keys) = self.layout.factor, jax.vmap(jax.random.split, out_axes=1)(keys)
        coarse = layers.smooth_noise(coarse_keys, coarse_shape, COARSE_SCALES, self.model.noise_channels)
        fine = layers.smooth_noise(fine_keys, [factor * side for side in coarse_shape], self.fine_scales)
        return Noise(jnp.moveaxis(coarse, 1, -1), jnp.moveaxis(fine, 1, -1))

    @nn.nowrap
    def choose_experts(self, keys: jax.Array) -> jax.Array:
        return jax.vmap(lambda key: jax.random.randint(key, (), 0, self.model.experts))(keys)

    def __call__(
        self, predictors: jax.Array, static: jax.Array, experts: jax.Array, keys: jax.Array, cells: Any = None
    ) -> jax.Array:
        """Returns `[B, M, H, W, 1]` for `[B, M]` keys. One expert draws all the members of an example."""
        place, noise = self.static_features(static, cells), self.noise(keys.ravel(), predictors.shape[1:3])
        shared = jnp.repeat(self.encode(predictors, place.coarse, experts), keys.shape[1], axis=0)
        members = self.refine(self.add_noise(shared, noise.coarse), place.fine, noise.fine)
        return members.reshape(*keys.shape, *members.shape[1:])

    def static_features(self, static: jax.Array, cells: Any = None) -> StaticFeatures:
        """Returns the features of the static fields.

        `cells`, `[B, H, W, 1]`, has each cell's row of any location map.
        """
        factor, (count, height, width, _) = self.layout.factor, static.shape
        padded = CONTRAST * jnp.pad(static, ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
        parts = [static, padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1], padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2]]
        if self.model.location_channels:
            parts.append(TABLE_GAIN * jnp.take(self.location_map, cells[..., 0], axis=0, mode="clip"))
        fine = jnp.concatenate([*parts, jnp.ones((count, height, width, 1))], axis=-1)
        coarse = fine.reshape(count, height // factor, factor, width // factor, factor, -1).mean(axis=(2, 4))
        return StaticFeatures(fine.astype(self.dtype), coarse.astype(self.dtype))

    def encode(self, predictors: jax.Array, place: jax.Array, experts: jax.Array) -> jax.Array:
        """Returns the coarse features that members share. It sees `1 + model.coarse_blocks` cells to either side."""
        contrasts = CONTRAST * (_neighbours(predictors) - jnp.tile(predictors, (1, 1, 1, 9)))
        x = self.stem(self.input_expertise(jnp.concatenate([predictors, contrasts], axis=-1), experts))
        gain, offset = jnp.split(self.coarse_place(place), 2, axis=-1)
        x = self.expertise[0](x, experts) * (1 + gain) + offset
        for block, expertise in zip(self.blocks, self.expertise[1:], strict=True):
            x = expertise(x + block(_neighbours(nn.silu(x))), experts)
        return x

    def add_noise(self, x: jax.Array, noise: jax.Array) -> jax.Array:
        """Returns the narrow features of each member. It sees one coarse cell to either side, as `refine` does."""
        x += self.coarse_noise(noise)
        return self.taper(nn.silu(x + self.noisy_block(_neighbours(nn.silu(x)))))

    def refine(self, x: jax.Array, place: jax.Array, noise: jax.Array) -> jax.Array:
        """Returns `[N, H, W, 1]`, where N counts through the members of each example in turn."""
        x, noise = (a.reshape(len(place), -1, *a.shape[1:]) for a in (x, noise))
        z = _map_rows(self._refine_example, (x, place, noise)).reshape(-1, *place.shape[1:3], 1) + self.level
        wet = nn.relu(z)  # The depth is z + z^2. An exponential would now and then draw a peak several times too high.
        return (jnp.log(1 + wet + wet**2) + (z - wet)) / math.log(10)

    @nn.nowrap
    def _refine_example(self, fields: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        # With so few channels a CPU vectorises only along the cells, so on a CPU the cells are the last axes. A GPU
        # would have to transpose such arrays for each product.
        axis = 0 if on_cpu() else 1
        members, place, noise = (jnp.moveaxis(a, -1, -3) if on_cpu() else a for a in fields)
        gain, offset, readout = (_mix(kernel, place) for kernel in jnp.split(self.fine_place, 3, axis=1))
        gain, readout = 1 + gain, 0.3 * readout.astype(jnp.float32) + jnp.expand_dims(self.readout, 1 - axis)

        def refine_member(fields: tuple[jax.Array, jax.Array]) -> jax.Array:
            x = _interpolate(fields[0], self.layout.factor).reshape(gain.shape)
            x = nn.relu(x * gain + offset + _mix(self.fine_noise, fields[1].astype(x.dtype)))
            x += nn.relu(_mix(self.hidden, x) + jnp.expand_dims(self.hidden_bias, 1 - axis).astype(x.dtype))
            return jnp.sum(x * readout, axis=axis)

        return _map_rows(refine_member, (members, noise))


def _neighbours(x: jax.Array) -> jax.Array:
    """Stacks each cell's 3x3 window along the channels. On small grids, one product is faster than a convolution."""
    padded = stored_on_cpu(pad(x, "reflect"))
    return jnp.concatenate([cell for row in windows(padded, 3, 1, 1) for cell in windows(row, 3, 1, 2)], axis=-1)


def _map_rows(function: Callable[[Any], jax.Array], rows: Any) -> jax.Array:
    """Applies `function` to each row.

    A CPU takes one row at a time and recomputes it for the gradient, so that the row stays in its cache.
    """
    return jax.lax.map(jax.checkpoint(function), rows) if on_cpu() else jax.vmap(function)(rows)


def _interpolate(x: jax.Array, factor: int) -> jax.Array:
    """Upsamples bilinearly. The input is `[C, h, w]` on a CPU, and `[h, w, C]` on other devices."""
    if on_cpu():
        return jax.image.resize(x, (len(x), factor * x.shape[1], factor * x.shape[2]), "bilinear", precision=None)
    return layers.upsample(x[None], factor)[0]


def _mix(kernel: jax.Array, x: jax.Array) -> jax.Array:
    """Applies a `[C, F]` kernel: `[C, ...]` -> `[F, cells]` on a CPU, and `[..., C]` -> `[cells, F]` elsewhere."""
    kernel = kernel.astype(x.dtype)
    return kernel.T @ x.reshape(len(x), -1) if on_cpu() else x.reshape(-1, len(kernel)) @ kernel
