"""The diffusion emulator's `Family`, through which the shared code trains and samples it."""

from diffusion_jax.settings import LossSettings, ModelSettings, OptimizerSettings, SamplerSettings
from downscaling.family import Family, lazily

DIFFUSION = Family(
    "diffusion",
    {"model": ModelSettings, "loss": LossSettings, "optimizer": OptimizerSettings, "sampler": SamplerSettings},
    trainer=lazily("diffusion_jax.train_step:Trainer"),
    sampler=lazily("diffusion_jax.sampler:Sampler"),
    demo="configs/ukcp18.py:demo",
    target_transform="square_root",
    skips_unobserved=True,
    has_location_map=lambda model: model.location_channels > 0,
    describe=lambda **sections: "a diffusion model",
)
