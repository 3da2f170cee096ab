"""The running sums of a region's scoring. Those of different times add up, so they can be shared out and resumed."""

import dataclasses
import functools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from downscaling import files
from downscaling.evaluation.case_scores import Criteria, Details, score_case
from verification import Tally

VERSION = 2  # Raise it when a score, its place in `score_case` or a baseline changes: saved sums are then not taken up.
EXAMPLE = "example/"  # Starts the names of the arrays that are not sums, but those of the wettest case.


@dataclasses.dataclass
class Sums:
    """Plain arrays by name, on the host."""

    arrays: dict[str, np.ndarray]

    @classmethod
    def nothing(cls, times: int) -> "Sums":
        return cls({"cases": np.zeros(times), f"{EXAMPLE}rain": np.array(-1.0)})

    @property
    def is_done(self) -> np.ndarray:
        return self.arrays["cases"] > 0

    def add(self, name: str, values: Any, time: int | None = None) -> None:
        """To a total, or to the row of one time. The cases of a time share its observation, and so its row."""
        values, rows = np.asarray(values), () if time is None else self.is_done.shape
        if name not in self.arrays:  # Maps have few terms each, and many cells.
            self.arrays[name] = np.zeros(rows + values.shape, float if values.size < 2**16 else np.float32)
        self.arrays[name][... if time is None else time] += values

    def add_scores(self, forecast: str, time: int, scores: tuple[Tally, Tally, Details | None]) -> None:
        by_time = len(jax.tree.leaves(scores[:2]))
        for number, leaf in enumerate(jax.tree.leaves(scores)):
            self.add(f"{forecast}/{number}", leaf, time if number < by_time else None)

    def scores(self, forecast: str, members: int, criteria: Criteria) -> tuple[Tally, Tally, Details | None]:
        """As `score_case` gives them, with the first two stacked over the times."""
        shape = self.arrays[f"{EXAMPLE}obs"].shape
        arguments = (jax.ShapeDtypeStruct(sides, np.float32) for sides in ((members, *shape), shape, ()))
        form: Any = jax.tree.structure(jax.eval_shape(functools.partial(score_case, criteria=criteria), *arguments))
        return jax.tree.unflatten(form, [self.arrays[f"{forecast}/{number}"] for number in range(form.num_leaves)])

    def merge(self, other: "Sums") -> None:
        mine, theirs = ((s.arrays[f"{EXAMPLE}rain"], -s.arrays.get(f"{EXAMPLE}case", np.inf)) for s in (self, other))
        for name, values in other.arrays.items():
            if not name.startswith(EXAMPLE):
                self.add(name, values)
            elif theirs > mine:
                self.arrays[name] = values

    def save(self, path: Path) -> None:
        with files.atomically(path) as partial, partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **self.arrays)


def saved_sums(paths: list[Path]) -> Iterator[Sums]:
    """Those that can be read. The times of any other are scored again."""
    for path in paths:
        try:
            with np.load(path, allow_pickle=False) as stored:
                yield Sums(dict(stored))
        except (ValueError, EOFError, zipfile.BadZipFile):
            continue
