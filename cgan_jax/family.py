"""The cGAN as the shared code sees it. JAX is imported only when a network is needed."""

from typing import Any

from cgan_jax.settings import LossSettings, ModelSettings, OptimizerSettings
from downscaling.family import Family, Sampler, Trainer


def _trainer(*arguments: Any, **sections: Any) -> Trainer:
    from cgan_jax import train_step

    return train_step.Trainer(*arguments, **sections)


def _sampler(*arguments: Any) -> Sampler:
    from cgan_jax import sampler

    return sampler.Sampler(*arguments)


CGAN = Family(
    "cgan", {"model": ModelSettings, "loss": LossSettings, "optimizer": OptimizerSettings}, _trainer, _sampler
)
