"""The diffusion emulator of Addison et al. (2022), with faster samplers."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from downscaling.forecasting.model import Model


def load(workdir: str | os.PathLike[str], *, method: str | None = None, steps: int | None = None) -> Model:
    """Returns the trained emulator in a work directory, or in a copy of its `model/` folder.

    It uses the sampler that it was validated with, unless you give `method` or `steps`. See `config.sampler`.
    """
    from diffusion_jax.family import DIFFUSION
    from diffusion_jax.settings import SamplerSettings
    from downscaling.forecasting.storage import load as load_model
    from downscaling.settings import build

    model = load_model(workdir, family=DIFFUSION)
    chosen = vars(model.sampling) if method is None else {"method": method}
    sampling = build(SamplerSettings, chosen | ({} if steps is None else {"steps": steps}), "sampler.")
    return dataclasses.replace(model, sampling=sampling)
