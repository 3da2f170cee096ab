"""The interface between a family of models and the shared training loop, forecasts and evaluation.

`downscaling.network_family` builds a family from a Flax module and a loss. A model that needs its own training step or
sampling loop defines a `Family` directly.
"""

from __future__ import annotations

import dataclasses
import pkgutil
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from downscaling.errors import InputError

if TYPE_CHECKING:
    import jax


@dataclasses.dataclass(frozen=True)
class Layout:
    """The sizes and statistics that a network needs to know about its data.

    Attributes:
        predictors: The number of channels on the coarse grid, `P`.
        static: The number of channels on the fine grid, `S`.
        factor: The number of fine cells along each side of a coarse cell.
        patch: The shape of the training examples, in fine cells.
        cells: The number of fine cells in all the training regions together.
        target_mean: The mean of the transformed target in training. It is only measured for a square root.
        target_std: The standard deviation that goes with `target_mean`.
        targets: The number of channels that the network generates, `C`.
    """

    predictors: int
    static: int
    factor: int
    patch: tuple[int, int] = (0, 0)
    cells: int = 0
    target_mean: float = 0.0
    target_std: float = 1.0
    targets: int = 1


class Batch(NamedTuple):
    """Transformed training patches. Each array starts with the axes `[update, example]`.

    Attributes:
        predictors: `[..., h, w, P]`.
        static: `[..., H, W, S]`.
        target: `[..., H, W, C]`, NaN where not observed.
        cells: `[..., H, W, 1]` integers that number the cells of all training regions, if the family takes them.
    """

    predictors: jax.Array
    static: jax.Array
    target: jax.Array
    cells: jax.Array | None = None


class Trainer(Protocol):
    """Pure functions of a training state, which is a pytree with all that is needed to resume exactly."""

    @property
    def batches_per_step(self) -> int:
        """The length of the `update` axis of a `Batch`."""

    def initialize(self, key: jax.Array) -> Any:
        """Returns the state before the first step."""

    def step(self, state: Any, batches: Batch) -> tuple[Any, dict[str, jax.Array]]:
        """Returns the next state, and scalars for the log. Training stops if one of those is not finite."""

    def weights(self, state: Any) -> Any:
        """Returns the nested dict of arrays that the sampler takes."""

    def with_weights(self, state: Any, weights: Any) -> Any:
        """Returns a state that starts from these weights. Only fine-tuning calls it."""


class Sampler(Protocol):
    """Pure functions that draw members of the transformed target. Equal samplers share their compiled code."""

    def __hash__(self) -> int: ...

    def condition(self, weights: Any, predictors: jax.Array, static: jax.Array, /, *cells: jax.Array) -> Any:
        """Returns all that the members share, from `[B, h, w, P]` predictors and `[1, H, W, S]` static fields.

        A family that takes the numbers of the cells gets them as a fourth argument, `[1, H, W, 1]`.
        """

    def draw(self, weights: Any, condition: Any, keys: jax.Array) -> jax.Array:
        """Returns one member for each input, `[B, H, W, C]`. Each depends only on its own input and key."""


@dataclasses.dataclass(frozen=True)
class Family:
    """A kind of model. A package registers one as an entry point of the group `downscaling.families`.

    Attributes:
        name: The name of its models in the scores and in the model folder.
        sections: Its own sections of the config, as dataclasses. `model` and any `sampler` are stored with the weights.
            `sampler` may change after training, and fine-tuning may change the fields in `model.idle_fields`.
        trainer: Builds a `Trainer` from the layout, the mesh, the precision, and each other section by its name.
        sampler: Builds a `Sampler` from the layout, the precision, the `model` section and any `sampler` section.
        demo: The config that error messages suggest.
        target_transform: What the network learns: `log10(1 + depth)`, or the standardised square root.
        skips_unobserved: Whether it leaves out the cells that were never observed in training. If so, it takes the
            numbers of the cells, which are -1 in those cells and 0 everywhere in a new region.
        has_location_map: Says from the `model` section whether there is a weight `location_map` with a row for each
            cell. If so, it takes the numbers of the cells, and cannot forecast a new region.
        check: Raises `InputError` if its sections, which it gets by their names, do not go together.
        describe: Says in a few words, from the same sections, what the model is. The report shows this.
        probe: Returns, from the layout and the sections, some numbers by name that change if the family's code does.
            A work directory refuses other numbers, and `load` warns of others for the "network".
        published: Returns published scores for the report to show beside those of some scorecards, and a note on them.
        defaults: Values of the shared settings that suit it, by their dotted names.
    """

    name: str
    sections: dict[str, type]
    trainer: Callable[..., Trainer]
    sampler: Callable[..., Sampler]
    demo: str = "configs/all_regions.py:demo"
    target_transform: Literal["log", "square_root"] = "log"
    skips_unobserved: bool = False
    has_location_map: Callable[[Any], bool] = lambda model: False
    check: Callable[..., None] = lambda **sections: None
    describe: Callable[..., str] = lambda **sections: ""
    probe: Callable[..., dict[str, list[float]]] = lambda layout, **sections: {}
    published: Callable[..., tuple[Any, str]] | None = None
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def takes_cells(self, model: Any) -> bool:
        """Returns whether a network with this `model` section is given the numbers of the cells."""
        return self.skips_unobserved or self.has_location_map(model)


def changed_code(stored: Mapping[str, list[float]], present: Mapping[str, list[float]]) -> list[str]:
    """Returns the names under which two results of `Family.probe` differ by more than rounding."""
    pairs = ((name, *pair) for name in present for pair in zip(stored.get(name, ()), present[name], strict=False))
    return sorted({name for name, old, new in pairs if abs(old - new) > 1e-4 + 0.01 * abs(old)})


def lazily(name: str) -> Callable[..., Any]:
    """Returns a function that calls `"module:attribute"` and imports it only then, so that a config needs no JAX."""
    return lambda *arguments, **options: pkgutil.resolve_name(name)(*arguments, **options)


def find_family(name: str) -> Family:
    """Returns the family that an installed package has registered under this name."""
    installed = metadata.entry_points(group="downscaling.families")
    if name not in installed.names:
        raise InputError(
            f"No installed package has models of the family {name!r}, only of {', '.join(sorted(installed.names))}. "
            "If it is your own, register it as an entry point of 'downscaling.families' (docs/extending.md). The "
            "functions load and train also take it as family=..."
        )
    return installed[name].load()
