"""The transforms from a target's physical values to what a network learns. They take NumPy or JAX arrays."""

import dataclasses
import math
from typing import TYPE_CHECKING, ClassVar

import numpy as np

if TYPE_CHECKING:
    import jax

LN10 = math.log(10)

type Range = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class LogTransform:
    """The transform `log10(1 + rate * hours)`. For hourly rain, it is that of Cooper et al."""

    hours: float
    kind: ClassVar = "log"
    mean: ClassVar = 0.0  # The result is not standardised, so these two are not measured.
    std: ClassVar = 1.0

    def forward[Array: (np.ndarray, jax.Array)](self, rate: Array) -> Array:
        return rate.__array_namespace__().log1p(rate * self.hours) / LN10

    def inverse[Array: (np.ndarray, jax.Array)](self, values: Array, valid_range: Range) -> Array:
        xp, limits = values.__array_namespace__(), (math.log10(1 + limit * self.hours) for limit in valid_range)
        return xp.expm1(xp.clip(values, *limits) * LN10) / self.hours


@dataclasses.dataclass(frozen=True)
class RootTransform:
    """The transform `(sqrt(value) - offset) / scale`. Its inverse amplifies errors less than that of the logarithm.

    `mean` and `std` are those of the result on the training split.
    """

    offset: float
    scale: float
    mean: float
    std: float
    kind: ClassVar = "square_root"

    def forward[Array: (np.ndarray, jax.Array)](self, physical: Array) -> Array:
        return (physical.__array_namespace__().sqrt(physical) - self.offset) / self.scale

    def inverse[Array: (np.ndarray, jax.Array)](self, values: Array, valid_range: Range) -> Array:
        return (values * self.scale + self.offset).clip(*map(math.sqrt, valid_range)) ** 2


type TargetTransform = LogTransform | RootTransform
TRANSFORMS: dict[str, type[TargetTransform]] = {kind.kind: kind for kind in (LogTransform, RootTransform)}
