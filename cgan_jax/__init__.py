"""The conditional GAN of Harris et al. (2022), as Cooper et al. (2023) trained it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from downscaling.forecasting.model import Model


def load(workdir: str | os.PathLike[str]) -> Model:
    """Returns the trained cGAN in a work directory, or in a copy of its `model/` folder."""
    from cgan_jax.family import CGAN
    from downscaling.forecasting.storage import load as load_model

    return load_model(workdir, family=CGAN)
