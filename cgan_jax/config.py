"""What the files in `configs/` start from."""

from ml_collections import ConfigDict

from cgan_jax.family import CGAN
from downscaling.config import base_config, require_variant

__all__ = ["base", "require_variant", "shrink_to_demo"]


def base() -> ConfigDict:
    """The settings of Cooper et al., with no data. It is locked, so a misspelt field is an error."""
    return base_config(CGAN)


def shrink_to_demo(config: ConfigDict) -> None:
    """Makes an experiment run in minutes on a CPU, on synthetic weather."""
    config.data.update(paths="", cache="", train="", validation="", test="", synthetic_times=400)
    config.data.update(patch=40, min_observed=0.5, class_weights=())
    config.model.update(features=16, critic_features=16)
    config.loss.update(content="fair_crps", content_weight=300.0, members=3)
    config.optimizer.update(generator_rate=3e-4, critic_rate=1e-3, critic_updates=1, warmup_steps=50, average_steps=100)
    config.train.update(steps=480, batch_size=4, validation_times=8, validation_members=4)
    config.sample.update(members=10, times=0)
