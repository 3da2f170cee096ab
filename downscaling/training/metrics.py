"""The metrics log: a line of JSON for each stretch of steps."""

import json
import math
import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from downscaling import files
from downscaling.errors import Diverged


def read_log(path: Path) -> list[dict[str, float]]:
    """Without any line that a kill cut short."""
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}\n")]


class MetricsLog:
    """Watches each step's metrics, and writes their means."""

    def __init__(self, path: Path, first_step: int) -> None:
        """Lines after `first_step` are dropped: a resumed run takes those steps again."""
        files.write_text(path, "".join(json.dumps(row) + "\n" for row in read_log(path) if row["step"] <= first_step))
        self._path, self._clock = path, time.perf_counter()
        self._rows: list[dict[str, float]] = []
        self._running: tuple[int, Mapping[str, jax.Array]] | None = None

    def add(self, step: int, metrics: Mapping[str, jax.Array]) -> None:
        """Looks only at the step before, so that the device never waits for the host."""
        self.check()
        self._running = step, metrics

    def check(self) -> None:
        """Waits for the last step, and raises `Diverged` unless its metrics are finite."""
        if self._running is None:
            return
        (step, metrics), self._running = self._running, None
        self._rows.append({name: float(value) for name, value in jax.device_get(metrics).items()})
        if broken := [name for name, value in self._rows[-1].items() if not math.isfinite(value)]:
            raise Diverged(
                f"Training diverged at step {step}: {', '.join(broken)} stopped being finite. The checkpoints in "
                f"{self._path.parent} are from before that, and are untouched. See {self._path.name} for how it "
                "began, and try a new --workdir with a lower rate in --config.optimizer."
            )

    def write(self, step: int, **extra: Any) -> None:
        self.check()
        means = {name: statistics.fmean(row[name] for row in self._rows) for name in self._rows[0]}
        now = time.perf_counter()
        line = {"step": step, "seconds_per_step": (now - self._clock) / len(self._rows)} | means | extra
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        self._rows, self._clock = [], now
