"""The base configs of the diffusion model, which the files in `configs/` start from."""

from ml_collections import ConfigDict

from diffusion_jax.family import DIFFUSION
from downscaling.config import base_config, require_variant

__all__ = ["addison", "base", "require_variant", "shrink_to_cpu", "shrink_to_demo"]


def base() -> ConfigDict:
    """Returns the config of Addison et al., with no data. It is locked, so a misspelt field is an error."""
    config = base_config(DIFFUSION)
    config.data.update(scaling="peak", patch=64, min_observed=0.0, class_weights=())
    config.train.update(steps=100_000, batch_size=16, checkpoints=20, validation_members=3)
    config.sample.update(members=3, times=0)
    config.evaluate.variogram_block = 1
    return config


def addison(variant: str) -> ConfigDict:
    """Returns the paper's experiment, with and without the location map.

    The models are driven by coarsened output and by the global climate model (GCM).
    """
    require_variant(variant, "demo")
    config = base()
    config.data.update(paths="data/ukcp18_cpm.nc", predictors="vo850", split="seasons")
    config.gcm.update(paths="data/ukcp18_gcm.nc", inputs="both", times="test")
    config.evaluate.ablation = "model.location_channels=0"
    if variant == "demo":
        shrink_to_demo(config)
    return config


def shrink_to_cpu(config: ConfigDict) -> None:
    """Shrinks the network to a two-hundredth of the work, and tunes the training for a short run."""
    config.data.scaling = "standard"
    config.model.update(features=24, multipliers=(1, 2, 2), blocks=1, attention_level=3, location_channels=4)
    config.model.update(preconditioning="edm", head_convolutions=1, fold=2)
    config.optimizer.update(rate=2e-3, warmup_steps=100, average_decay=0.999)
    config.train.batch_size = 8


def shrink_to_demo(config: ConfigDict) -> None:
    """Makes an experiment run in minutes on a CPU, on a synthetic climate."""
    shrink_to_cpu(config)
    config.data.update(paths="", cache="", synthetic_times=2400, synthetic_kind="climate")
    config.gcm.update(paths="", members=1)
    config.model.update(features=16, multipliers=(1, 2), dropout=0.0)
    config.optimizer.rate = 4e-3
    config.train.update(steps=1500, checkpoints=3, validation_times=56)
