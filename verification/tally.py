"""Scores as sums that add up over dates and devices, with the last step left for the end."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from verification.calls import as_option, compiled
from verification.inputs import promote


@dataclasses.dataclass(frozen=True)
class Kind:
    """The meaning of a tally's sums: one score and the function that finishes it, or several named parts."""

    label: str
    last_step: Callable[..., Any] | None = None
    parts: tuple[tuple[str, "Kind"], ...] = ()
    threshold: float | None = None  # It is None if the threshold was traced, and then it matches any other.

    def finish(self, sums: Any) -> Any:
        if self.last_step is not None:
            return self.last_step(*sums[1:])
        return {name: kind.finish(part) for (name, kind), part in zip(self.parts, sums, strict=True)}

    def matches(self, other: "Kind") -> bool:
        return (
            (self.label, self.last_step) == (other.label, other.last_step)
            and len({self.threshold, other.threshold} - {None}) <= 1
            and all(mine.matches(theirs) for (_, mine), (_, theirs) in zip(self.parts, other.parts, strict=False))
        )

    def __str__(self) -> str:
        if self.parts:
            return "{" + ", ".join(f"{name}: {kind}" for name, kind in self.parts) + "}"
        return self.label + ("" if self.threshold is None else f" at the threshold {self.threshold:g}")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Tally:
    """The sums behind a score. Add tallies with `+` or `sum`, and end with `result`.

    It is a pytree, so it passes through `jit`, `vmap`, `scan` and `psum`. Each sum keeps its rounding error, which
    gives float32 about 14 digits. A plain float32 counter would stop growing after 19 fields of 940x940.
    """

    sums: Any  # The number of valid points comes first.
    remainders: Any
    kind: Kind = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, parts: Mapping[str, "Tally"]) -> "Tally":
        """Returns one tally that holds several named tallies. Its result is a dictionary."""
        kind = Kind(" ".join(parts), parts=tuple((name, part.kind) for name, part in parts.items()))
        return cls(tuple(part.sums for part in parts.values()), tuple(p.remainders for p in parts.values()), kind)

    @classmethod
    def stack(cls, tallies: Sequence["Tally"]) -> "Tally":
        """Returns the tallies stacked on the host along a new first axis, as `jax.vmap` would give them."""
        if not tallies:
            raise ValueError("Expected one or more tallies: got none.")
        return jax.tree.map(lambda *leaves: np.stack(leaves), *(tally.like(tallies[0]) for tally in tallies))

    @property
    def points(self) -> jax.Array:
        """The number of valid points that were added. If the tally has parts, this is for the first part."""
        return jax.tree.leaves(self.sums)[0]

    def __getitem__(self, name: str) -> "Tally":
        """Returns the named part of a tally that `Tally.of` made."""
        index = {part: index for index, (part, _) in enumerate(self.kind.parts)}[name]
        return Tally(self.sums[index], self.remainders[index], self.kind.parts[index][1])

    def __add__(self, other: "Tally | int") -> "Tally":
        if not isinstance(other, Tally):
            return self if isinstance(other, int) and other == 0 else NotImplemented  # `sum` starts from 0.
        return _add(self, other.like(self))

    __radd__ = __add__

    def sum(self) -> "Tally":
        """Adds up a stack of tallies along its first axis."""
        return _sum(self, self.stack_size())

    def stack_size(self) -> int:
        """Returns the number of tallies in a stack. Raises `ValueError` if this is a single one."""
        if not self.points.ndim:
            raise ValueError("Expected a stack of tallies, such as one for each date: got a single tally.")
        return len(self.points)

    def result(self) -> Any:
        """Returns the score of all that was added. A stack of tallies gives a stack of scores."""
        results = _finish(self.sums, self.kind)
        return {name: results[name] for name, _ in self.kind.parts} if self.kind.parts else results

    def like(self, other: "Tally") -> "Tally":
        """Returns these sums in the pytree structure of `other`. Raises `ValueError` if they are for another score."""
        shapes = [[np.shape(leaf) for leaf in jax.tree.leaves(tally.sums)] for tally in (self, other)]
        if not self.kind.matches(other.kind) or shapes[0] != shapes[1]:
            raise ValueError(
                f"Expected tallies of one score, with the same options and shapes: got {self.kind} with sums of "
                f"{shapes[0]}, and {other.kind} with {shapes[1]}."
            )
        return dataclasses.replace(self, kind=other.kind)


_finish = jax.jit(lambda sums, kind: kind.finish(sums), static_argnums=1)


@jax.jit
def _add(a: Tally, b: Tally) -> Tally:
    def add(x: jax.Array, x_rest: jax.Array, y: jax.Array, y_rest: jax.Array) -> tuple[jax.Array, jax.Array]:
        total, lost = _two_sum(x, y)
        return _two_sum(total, lost + (x_rest + y_rest))

    pairs = jax.tree.map(add, a.sums, a.remainders, b.sums, b.remainders)
    sums, remainders = jax.tree.transpose(jax.tree.structure(a.sums), jax.tree.structure((0, 0)), pairs)
    return Tally(sums, remainders, a.kind)


@functools.partial(jax.jit, static_argnums=1)
def _sum(stack: Tally, size: int) -> Tally:
    def gather(leaf: jax.Array) -> jax.Array:  # A loop cannot run along an axis that is explicitly sharded.
        sharding = jax.typeof(leaf).sharding
        return jax.sharding.reshard(leaf, sharding.update(spec=jax.P())) if sharding.mesh.explicit_axes else leaf

    stack = jax.tree.map(gather, stack)
    nothing = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), stack)
    return jax.lax.scan(lambda total, tally: (_add(total, tally), None), nothing, stack, size)[0]


def _two_sum(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the rounded sum and its exact error (Knuth's TwoSum)."""
    total = x + y
    share_of_y = total - x
    return total, jnp.where(jnp.isfinite(total), (x - (total - share_of_y)) + (y - share_of_y), 0)


class Pooled[**Arguments]:
    """A score that is pooled over points. Call it for the result, or call its `tally` for a `Tally`."""

    def __init__(self, tally: Callable[Arguments, Tally]) -> None:
        functools.update_wrapper(self, tally)
        self._tally = compiled(tally)
        self._result = compiled(functools.wraps(tally)(lambda *args, **kwargs: tally(*args, **kwargs).result()))
        parameters = inspect.signature(tally).parameters.values()
        self._options = {
            p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY and p.name not in ("weights", "threshold")
        }

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        return self._result(*args, **kwargs)

    def tally(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Tally:
        """Returns the `Tally` of the score, for the same arguments as the score itself."""
        tally = self._tally(*args, **kwargs)
        options = ", ".join(f"{name}={_describe(kwargs.get(name, value))}" for name, value in self._options.items())
        threshold: Any = kwargs.get("threshold")
        known = None if threshold is None or isinstance(threshold, jax.core.Tracer) else float(np.float32(threshold))
        kind = dataclasses.replace(tally.kind, label=f"{self.__name__}({options})", threshold=known)
        return dataclasses.replace(tally, kind=kind)

    __name__: str


def _describe(option: Any) -> str:
    """Returns an option as text that is the same for equal values, whatever their type."""
    plain = as_option(option)
    if isinstance(plain, tuple):
        return " ".join(map(_describe, plain))
    return f"{plain:.7g}" if isinstance(plain, int | float) else str(plain)


def tally_of(last_step: Callable[..., Any], valid: jax.Array, *sums: jax.Array) -> Tally:
    """Returns a tally of `last_step(*sums)`. `last_step` must allow leading axes, and compare equal between calls."""
    sums = (jnp.sum(promote(valid)), *sums)
    rounded = tuple(map(promote, sums))
    remainders = tuple(
        (part - near.astype(part.dtype)).astype(near.dtype) if part.dtype.kind == "i" else jnp.zeros_like(near)
        for part, near in zip(sums, rounded, strict=True)
    )
    return Tally(rounded, remainders, Kind("", last_step))
