"""The base configs of the cGAN, which the files in `configs/` start from."""

from ml_collections import ConfigDict

from cgan_jax.family import CGAN
from downscaling.config import base_config, require_variant

__all__ = ["base", "cooper", "require_variant", "shrink_to_demo"]
DATASETS = {  # Each dataset maps to the synthetic region that replaces it in a demo.
    "washington": "coast",
    "sioux_city": "plains",
    "portland": "mountains",
    "uk": "islands",
    "uk_hres": "islands_hres",
    "uk_gmted2010": "islands_rough",
    "uk_ifs_operational": "islands_smooth",
}
YEARS = {"train": ("2016/2018", "2018/2019"), "validation": ("2019", "2020"), "test": ("2020", "2021")}


def base() -> ConfigDict:
    """Returns the config of Cooper et al., with no data. It is locked, so a misspelt field is an error."""
    return base_config(CGAN)


def cooper(variant: str, *datasets: str) -> ConfigDict:
    """Returns the paper's experiment on some of the `DATASETS` that `configs/prepare_cooper.py` makes."""
    require_variant(variant, "demo")
    config = base()
    config.data.paths = ",".join(f"data/{name}.nc" for name in datasets)
    config.data.cache = "data/cache"  # It is large, so all experiments on this data share it.
    config.data.predictors = "precipitation_coarse,cp,sp,tisr,cape,tclw,tcwv,u700,v700"
    for split, (years, in_portland) in YEARS.items():
        config.data[split] = f"{years},portland={in_portland}" if "portland" in datasets else years
    if variant == "demo":
        shrink_to_demo(config)
        config.data.synthetic_regions = ",".join(DATASETS[name] for name in DATASETS if name in datasets)
    return config


def shrink_to_demo(config: ConfigDict) -> None:
    """Makes an experiment run in minutes on a CPU, on synthetic weather."""
    config.data.update(paths="", cache="", train="", validation="", test="", synthetic_times=400)
    config.data.update(patch=40, min_observed=0.5, class_weights=())
    config.model.update(features=16, critic_features=16)
    config.loss.update(content="fair_crps", content_weight=300.0, members=3)
    config.optimizer.update(generator_rate=3e-4, critic_rate=1e-3, critic_updates=1, warmup_steps=50, average_steps=100)
    config.train.update(steps=480, batch_size=4, validation_times=8, validation_members=4)
    config.sample.update(members=10, times=0)
