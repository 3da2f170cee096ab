"""The diffusion model's own sections of the config. The defaults are those of Addison et al., except the sampler."""

import dataclasses

from downscaling.errors import InputError
from downscaling.settings import between, one_of

USUAL_STEPS = {
    "dpm_solver": 30,
    "short_dpm_solver": 8,
    "stochastic_dpm_solver": 60,
    "euler_maruyama": 1000,
    "predictor_corrector": 1000,
    "probability_flow": 1000,  # This is an upper limit, since the method chooses its own steps.
}


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    features: int = between(4, 2048, default=128)
    # A level's width is `features` times its multiplier.
    multipliers: tuple[float, ...] = between(1, 16, default=(1, 2, 2, 2))
    blocks: int = between(1, 32, default=4)  # Each level has this many residual blocks.
    attention_level: int = between(0, 100, default=2)  # The finest level is 0. The middle always has attention.
    location_channels: int = between(0, 256, default=8)  # These form the learnt location map. 0 turns it off.
    dropout: float = between(0, 0.9, default=0.1)
    preconditioning: str = one_of("sub_vp", "edm")
    head_convolutions: int = between(1, 2, default=2)
    fold: int = between(1, 16, default=1)  # Squares of this side become one position, which divides the cost.
    idle_fields = ("dropout",)  # The weights do not depend on these fields.

    def __post_init__(self) -> None:
        if not 1 <= len(self.multipliers) <= 8:
            raise InputError(f"config.model.multipliers is {self.multipliers}. Give 1 to 8 numbers, such as 1,2,2,2.")


@dataclasses.dataclass(frozen=True)
class LossSettings:
    # With EDM's preconditioning, the logarithm of the noise, relative to the spread of the data, is normal.
    noise_mean: float = between(-10, 10, default=0.5)
    noise_std: float = between(0.01, 10, default=1.8)


@dataclasses.dataclass(frozen=True)
class OptimizerSettings:
    rate: float = between(1e-12, 1e9, default=2e-4)
    warmup_steps: int = between(0, 10**9, default=5000)
    # If not 0, the learning rate is divided by sqrt(1 + step / decay_steps).
    decay_steps: int = between(0, 10**9, default=0)
    clip_norm: float = between(1e-12, 1e12, default=1.0)
    average_decay: float = between(0, 1, default=0.9999)


@dataclasses.dataclass(frozen=True)
class SamplerSettings:
    method: str = one_of(*USUAL_STEPS)
    steps: int = between(0, 100_000, default=0)  # If 0, the method takes its usual number of steps.
