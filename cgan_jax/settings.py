"""The cGAN's own sections of the config. The defaults are those of Cooper et al."""

import dataclasses

from downscaling.errors import InputError
from downscaling.settings import between, one_of

COOPER_MODEL = "the cGAN of Cooper et al. (2023)"  # The report shows their figures only for this model.


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    features: int = between(1, 2048, default=128)
    critic_features: int = between(1, 4096, default=512)
    noise_channels: int = between(1, 256, default=4)
    generator: str = one_of("published", "tapered")
    coarse_blocks: int = between(0, 32, default=3)
    # Only the tapered generator uses the next three fields.
    fine_features: int = between(1, 1024, default=16)
    location_channels: int = between(0, 256, default=8)  # These form the learnt location map. 0 turns it off.
    experts: int = between(1, 1024, default=32)  # One of the experts draws each member.

    def __post_init__(self) -> None:
        if not (self.coarse_blocks or self.is_tapered):
            raise InputError("config.model.coarse_blocks is 0, but the published generator needs one or more. Use 3.")

    @property
    def is_tapered(self) -> bool:
        return self.generator == "tapered"

    @property
    def idle_fields(self) -> tuple[str, ...]:
        """The fields that the generator's weights do not depend on."""
        return "critic_features", *(() if self.is_tapered else ("fine_features", "location_channels", "experts"))


@dataclasses.dataclass(frozen=True)
class LossSettings:
    content: str = one_of("ensemble_mean_mse", "fair_crps", "almost_fair_crps")
    content_weight: float = between(0, 1e9, default=1000.0)  # Retune it with the patch size or the content loss.
    members: int = between(2, 64, default=8)
    # The paper does not have the next three terms. They score rain itself instead of its logarithm.
    rain_weight: float = between(0, 1e9, default=0.0)
    spectral_weight: float = between(0, 1e9, default=0.0)
    ralsd_weight: float = between(0, 1e9, default=0.0)
    penalty_weight: float = between(0, 1e9, default=10.0)


@dataclasses.dataclass(frozen=True)
class OptimizerSettings:
    generator_rate: float = between(1e-12, 1e9, default=1e-5)
    critic_rate: float = between(1e-12, 1e9, default=1e-5)
    beta1: float = between(0, 0.9999, default=0.5)
    beta2: float = between(0, 0.99999, default=0.9)
    critic_updates: int = between(0, 100, default=5)  # With 0 there is no critic.
    # The paper has none of the following. They stabilise the high learning rates that a short run needs.
    warmup_steps: int = between(0, 10**9, default=0)
    # If not 0, the learning rates are divided by sqrt(1 + step / decay_steps).
    decay_steps: int = between(0, 10**9, default=0)
    # The model is a moving average of the generator over about this many steps.
    average_steps: int = between(0, 10**9, default=0)
    # This decays the generator's kernels and location map, as in AdamW.
    weight_decay: float = between(0, 1e3, default=0.0)
    # The generator's gradient is clipped to this norm, unless it is 0.
    clip_norm: float = between(0, 1e12, default=0.0)


def require_a_loss(model: ModelSettings, loss: LossSettings, optimizer: OptimizerSettings) -> None:
    """Raises `InputError` if the generator would have no loss to learn from."""
    weights = loss.content_weight, loss.rain_weight, loss.spectral_weight, loss.ralsd_weight
    if not (optimizer.critic_updates or any(weights)):
        raise InputError("With no critic and no weight on any loss, nothing is learnt. Set config.loss.content_weight.")


def describe(model: ModelSettings, loss: LossSettings, optimizer: OptimizerSettings) -> str:
    """Returns a description of the model for the report."""
    if not optimizer.critic_updates:
        return f"the {model.generator} generator, trained with no critic and so not as a GAN"
    coopers = ModelSettings(), LossSettings(), OptimizerSettings.critic_updates
    is_coopers = (model, loss, optimizer.critic_updates) == coopers
    return COOPER_MODEL if is_coopers else f"a cGAN with the {model.generator} generator"
