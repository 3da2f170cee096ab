"""From rain in mm/h to what a network learns, and back. They take NumPy or JAX arrays."""

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import jax

LN10 = math.log(10)


@dataclasses.dataclass(frozen=True)
class LogTransform:
    """`log10(1 + depth)`, with the depth in mm over `hours`. For hourly rain that is the paper's transform."""

    hours: float
    own_cap: float | None = dataclasses.field(default=None, repr=False)  # Of an imported model.

    @property
    def cap(self) -> float:
        """In mm/h: the paper's 500 for an hour. Record depths grow about as the root of the period."""
        return self.own_cap or 500 / math.sqrt(self.hours)

    def forward[Array: (np.ndarray, jax.Array)](self, rain: Array) -> Array:
        return rain.__array_namespace__().log1p(rain * self.hours) / LN10

    def inverse[Array: (np.ndarray, jax.Array)](self, values: Array) -> Array:
        xp = values.__array_namespace__()
        return xp.expm1(xp.clip(values, 0, math.log10(1 + self.cap * self.hours)) * LN10) / self.hours


@dataclasses.dataclass(frozen=True)
class RootTransform:
    """`(sqrt(rain) - offset) / scale`. Unlike the logarithm, its inverse does not blow a small error up."""

    offset: float
    scale: float
    mean: float  # Of the result in the training period, like `std`.
    std: float
    cap: float  # In mm/h.

    def forward[Array: (np.ndarray, jax.Array)](self, rain: Array) -> Array:
        return (rain.__array_namespace__().sqrt(rain) - self.offset) / self.scale

    def inverse[Array: (np.ndarray, jax.Array)](self, values: Array) -> Array:
        return (values * self.scale + self.offset).clip(0, math.sqrt(self.cap)) ** 2


type TargetTransform = LogTransform | RootTransform
