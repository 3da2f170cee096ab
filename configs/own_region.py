"""A cGAN for any paired dataset, given as `--config.data.paths=FILE`. Sized for a CPU; append `:gpu` for full size."""

from ml_collections import ConfigDict

from cgan_jax import config as cgan_config


def get_config(variant: str = "") -> ConfigDict:
    cgan_config.require_variant(variant, "gpu", "radar")
    config = cgan_config.base()
    # Every observed cell is used, and wet patches are not favoured, which would bias the forecasts.
    config.data.update(scaling="standard", min_observed=0.0, class_weights=())
    config.loss.update(content="fair_crps", content_weight=300.0, rain_weight=20.0, spectral_weight=4.0)
    config.sample.update(members=20, times=0)
    config.evaluate.variogram_block = 1
    if variant != "gpu":
        config.data.patch = 70
        config.model.update(features=24, critic_features=16)
        config.loss.members = 3
        config.optimizer.update(generator_rate=3e-4, critic_rate=3e-4, critic_updates=1)
        config.optimizer.update(warmup_steps=50, average_steps=200)
        config.train.update(steps=1400, batch_size=6, checkpoints=24, validation_times=90, validation_members=6)
    if variant == "radar":  # For fields with sharp peaks: it trades some CRPS for their spectra.
        config.data.patch = 40
        config.loss.update(rain_weight=80.0, spectral_weight=10.0, ralsd_weight=1.0)
        config.train.checkpoints = 6
    return config
