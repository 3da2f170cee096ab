"""A diffusion emulator for any paired dataset, given as `--config.data.paths=FILE`. Append `:gpu` for full size."""

from ml_collections import ConfigDict

from diffusion_jax import config as diffusion_config


def get_config(variant: str = "") -> ConfigDict:
    diffusion_config.require_variant(variant, "gpu")
    config = diffusion_config.base()
    config.data.update(scaling="standard", patch=70)
    config.model.update(preconditioning="edm", head_convolutions=1)
    config.sampler.method = "short_dpm_solver"
    config.train.update(calibration_fields=2500, validation_score="fair_crps")
    config.sample.members = 20
    if variant != "gpu":
        diffusion_config.shrink_to_cpu(config)
        config.train.update(steps=6000, checkpoints=8, patience=2250, validation_times=128, validation_members=4)
        config.optimizer.decay_steps = 1000
    return config
