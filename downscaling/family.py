"""What a model package gives the shared code, and what it gets in return."""

from __future__ import annotations

import dataclasses
import pkgutil
from collections.abc import Callable
from importlib import metadata
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from downscaling.errors import InputError

if TYPE_CHECKING:
    import jax


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a network must know of its data: the numbers of input channels, and the ratio of the two grids."""

    predictors: int
    static: int
    factor: int
    patch: tuple[int, int] = (0, 0)  # The shape of the training examples, in fine cells.
    cells: int = 0  # Of all the training regions.
    target_mean: float = 0.0  # Of the transformed rain, if it is a root.
    target_std: float = 1.0


class Batch(NamedTuple):
    """Transformed training patches. Each array starts with the axes `[update, example]`."""

    predictors: jax.Array  # [..., h, w, P]
    static: jax.Array  # [..., H, W, S], or S + 1 if the cells are numbered
    target: jax.Array  # [..., H, W, 1], NaN where not observed


class Trainer(Protocol):
    """Pure functions of a state: a pytree that holds all that an exact resume needs."""

    @property
    def batches_per_step(self) -> int: ...

    def initialize(self, key: jax.Array) -> Any: ...

    def step(self, state: Any, batches: Batch) -> tuple[Any, dict[str, jax.Array]]:
        """The next state, and scalars for the log. The run stops if one of those is not finite."""

    def weights(self, state: Any) -> Any:
        """The nested dict of arrays that the sampler takes."""

    def with_weights(self, state: Any, weights: Any) -> Any:
        """A new state that starts from such weights. Only fine-tuning calls it."""


class Sampler(Protocol):
    """Pure functions from transformed inputs, `[B, h, w, P]` and `[1, H, W, S]`, to transformed rain."""

    def __hash__(self) -> int:
        """Equal samplers share their compiled code."""

    def condition(self, weights: Any, predictors: jax.Array, static: jax.Array) -> Any:
        """All that the members have in common."""

    def draw(self, weights: Any, condition: Any, keys: jax.Array) -> jax.Array:
        """One member for each of the B inputs, `[B, H, W]`, which depends on its own key and input alone."""


@dataclasses.dataclass(frozen=True)
class Family:
    """A kind of model. Its package registers it as an entry point of the group `downscaling.families`."""

    name: str
    # Its own sections of the config, as dataclasses. `model` and any `sampler` are stored with the weights, and
    # `sampler` may change after training. Fine-tuning may change any `model.idle_fields`.
    sections: dict[str, type]
    trainer: Callable[..., Trainer]  # Of the layout, the mesh, the precision, and each section by its name.
    sampler: Callable[..., Sampler]  # Of the layout, the precision, the `model` section and any `sampler` section.
    demo: str = "configs/all_regions.py:demo"  # For messages to suggest.
    learns_root: bool = False  # Its target is the square root of rain, in place of the logarithm.
    # If so, a last static channel numbers the cells of the training regions. It is -1 in those that were never
    # observed, which it need not draw, and 0 all over a new region.
    numbers_cells: bool = False
    # Of the `model` section. If so, the cells are numbered in any case, and the weight "location_map" has a row for
    # each. It rules out new regions.
    has_location_map: Callable[[Any], bool] = lambda model: False
    check: Callable[..., None] = lambda **sections: None  # Raises `InputError` if they do not go together.

    def example_shapes(self, layout: Layout, model: Any) -> tuple[tuple[int, ...], ...]:
        """Returns the shapes of one example's predictors, static fields and target, for this `model` section."""
        coarse = (side // layout.factor for side in layout.patch)
        is_numbered = self.numbers_cells or self.has_location_map(model)
        return (*coarse, layout.predictors), (*layout.patch, layout.static + is_numbered), (*layout.patch, 1)


def lazily(name: str) -> Callable[..., Any]:
    """Calls `"module:attribute"`, and imports it only then, so that checking a config needs no JAX."""
    return lambda *arguments, **options: pkgutil.resolve_name(name)(*arguments, **options)


def find_family(name: str) -> Family:
    installed = metadata.entry_points(group="downscaling.families")
    if name not in installed.names:
        raise InputError(f"No installed package has models of the family {name!r}; there is {sorted(installed.names)}.")
    return installed[name].load()
