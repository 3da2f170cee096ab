"""A family that lives outside the packages, as a user would write it."""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp

import downscaling
from downscaling import cli, config


class SmallNetwork(nn.Module):
    features: int = 8
    widths: tuple[int, ...] = (8,)
    uses_static: bool = True

    @nn.compact
    def __call__(self, predictors, static):
        x = nn.gelu(nn.Dense(self.features)(predictors))
        x = jax.image.resize(x, (*static.shape[:3], self.features), "bilinear")
        noise = jax.random.normal(self.make_rng("noise"), (*static.shape[:3], 1))
        x = jnp.concatenate([x, noise, static * self.uses_static], axis=-1)
        for width in self.widths:
            x = nn.gelu(nn.Dense(width)(x))
        return nn.Dense(1)(x)


QUICK = {"train.steps": 150, "train.checkpoints": 1, "train.validation_times": 8, "optimizer.learning_rate": 0.01}
FAMILY = downscaling.network_family("small", SmallNetwork(), defaults=QUICK | {"sample.members": 5})


def get_config():
    return config.base_config(FAMILY)


def main(argv=None):
    return cli.main(FAMILY, "own_family.py", argv)


if __name__ == "__main__":
    sys.exit(main())
