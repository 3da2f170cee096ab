"""From a network's outputs to rain, on the device that drew them."""

import functools

import jax
import jax.numpy as jnp

from downscaling.data.calibration import Calibration
from downscaling.data.rain_transforms import TargetTransform


@functools.partial(jax.jit, static_argnames=("calibration", "transform"))
def finish(
    outputs: jax.Array,
    nearest: jax.Array | None = None,
    *,
    calibration: Calibration | None = None,
    transform: TargetTransform | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns `[..., H, W]` rain in mm/h, and whether all the outputs were finite. Steps that are None are left out.

    Args:
        nearest: `[2, H, W]`: the row and the column of the cell from which each cell takes its value.
    """
    values = outputs if nearest is None else outputs[..., *nearest]
    values = calibration(values) if calibration else values
    return transform.inverse(values) if transform else values, jnp.isfinite(outputs).all()
