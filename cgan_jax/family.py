"""The cGAN's `Family`, through which the shared code trains and samples it."""

from cgan_jax.settings import LossSettings, ModelSettings, OptimizerSettings, describe, require_a_loss
from downscaling.family import Family, lazily

CGAN = Family(
    "cgan",
    {"model": ModelSettings, "loss": LossSettings, "optimizer": OptimizerSettings},
    trainer=lazily("cgan_jax.train_step:Trainer"),
    sampler=lazily("cgan_jax.sampler:Sampler"),
    has_location_map=lambda model: model.is_tapered and model.location_channels > 0,
    check=require_a_loss,
    describe=describe,
    published=lazily("cgan_jax.published:published_figures"),
)
