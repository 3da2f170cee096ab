"""The tapered generator for any paired dataset, given as `--config.data.paths=FILE`, trained with no critic.

It is sized for a CPU. Append `:gpu` for a wider one, or `:radar` for fields with sharp peaks.
"""

from ml_collections import ConfigDict

from cgan_jax import config as cgan_config


def get_config(variant: str = "") -> ConfigDict:
    cgan_config.require_variant(variant, "gpu", "radar")
    config = cgan_config.base()
    # Every observed cell is used. Wet patches are not favoured, since that would bias the forecasts.
    config.data.update(scaling="standard", min_observed=0.0, class_weights=(), patch=70)
    config.model.update(generator="tapered", features=64, coarse_blocks=1, critic_features=16)
    config.loss.update(content="almost_fair_crps", members=4, content_weight=8.0, rain_weight=1.0, spectral_weight=1.0)
    config.optimizer.update(critic_updates=0, generator_rate=1e-3, critic_rate=3e-4, beta1=0.9, beta2=0.99)
    config.optimizer.update(warmup_steps=50, decay_steps=1500, average_steps=1000, weight_decay=0.1, clip_norm=20.0)
    config.train.update(steps=5000, batch_size=16, checkpoints=20, patience=1000, calibration_fields=4000)
    config.train.update(validation_times=180, validation_members=8, validation_score="fair_crps", decibel_cost=0.01)
    config.sample.update(members=20, times=0)
    config.evaluate.variogram_block = 1
    if variant == "gpu":
        config.data.patch = 200
        config.model.update(features=192, coarse_blocks=6, fine_features=64)
        config.optimizer.update(generator_rate=5e-4, warmup_steps=500, decay_steps=20_000, average_steps=10_000)
        config.train.update(steps=100_000, batch_size=32, checkpoints=50, patience=20_000)
    if variant == "radar":  # A few storms are too few to learn a location map. Without one, the model works anywhere.
        config.model.location_channels = 0
    return config
