"""A generator for any paired dataset, given as `--config.data.paths=FILE`. Sized for a CPU; append `:gpu` for more."""

from ml_collections import ConfigDict

from cgan_jax import config as cgan_config


def get_config(variant: str = "") -> ConfigDict:
    cgan_config.require_variant(variant, "gpu", "radar")
    config = cgan_config.base()
    # Every observed cell is used, and wet patches are not favoured, which would bias the forecasts.
    config.data.update(scaling="standard", min_observed=0.0, class_weights=(), patch=70)
    config.model.update(generator="tapered", features=64, coarse_blocks=1, critic_features=16)
    config.loss.update(content="almost_fair_crps", members=4, content_weight=2.0, rain_weight=1.0, spectral_weight=0.5)
    config.optimizer.update(critic_updates=0, generator_rate=1.5e-3, critic_rate=3e-4, beta1=0.9, beta2=0.99)
    config.optimizer.update(warmup_steps=50, decay_steps=500, average_steps=1000, weight_decay=0.1, clip_norm=2.0)
    config.train.update(steps=3000, batch_size=16, checkpoints=6, patience=1500, decibel_cost=0.01)
    config.train.update(validation_times=256, validation_members=8, calibration_fields=4000)
    config.sample.update(members=20, times=0)
    config.evaluate.variogram_block = 1
    return config
