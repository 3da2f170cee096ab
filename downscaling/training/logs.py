"""The logs of training: a line of JSON for each stretch of steps, and TensorBoard's event files."""

import contextlib
import json
import math
import re
import statistics
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from downscaling.errors import Diverged
from downscaling.runtime import files


def read_log(path: Path) -> list[dict[str, float]]:
    """Returns the rows of a metrics log, skipping any line that a kill or a crash has damaged."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if re.fullmatch(rb'{"step": [^{}\0]*}\r?\n', line)]


class Events:
    """Writes TensorBoard's events without a thread, since one that died on a full disk would hang the job."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"), f".{uuid.uuid4().hex[:8]}")
        # This makes TensorBoard drop earlier events after `first_step`, since a resumed run repeats those steps.
        self._write(first_step + 1, session_log=SessionLog(status=SessionLog.START))

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._write(step, summary=summary.scalar(name, value))

    def add_fields(self, step: int, name: str, fields: np.ndarray) -> None:
        """Draws `[N, H, W]` rain side by side on one scale, with north up and gaps in grey."""
        import matplotlib as mpl  # Matplotlib is slow to import.

        roots = np.sqrt(np.pad(fields[:, ::-1], [(0, 0), (0, 0), (0, 1)], constant_values=np.nan))
        shares = np.hstack(list(roots)) / (np.nanmax(roots[0], initial=0) or np.nanmax(roots, initial=0) or 1)
        colours = mpl.colormaps["YlGnBu"].with_extremes(bad="0.78")(shares, bytes=True)[..., :3]
        self._write(step, summary=summary.image(name, colours, dataformats="HWC"))

    def close(self) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


class MetricsLog:
    """Checks each step's metrics, and logs their means. Only the process that has the `events` writes."""

    def __init__(self, path: Path, events: Events | None, first_step: int, step_flops: float) -> None:
        """Drops the lines after `first_step`, since a resumed run repeats those steps."""
        self._path, self._events, self._step_flops, self._clock = path, events, step_flops, time.perf_counter()
        self._rows: list[dict[str, float]] = []
        self._running: tuple[int, Mapping[str, jax.Array | float]] | None = None
        self._rewrite([row for row in read_log(path) if row["step"] <= first_step])

    def add(self, step: int, metrics: Mapping[str, jax.Array | float]) -> None:
        """Waits for the previous step, so that the host stays just one step ahead of the devices."""
        self.check()
        self._running = step, metrics

    def is_step_done(self) -> bool:
        """Returns whether the devices have finished the last step that they were given."""
        values = self._running[1].values() if self._running else ()
        return all(value.is_ready() for value in values if hasattr(value, "is_ready"))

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
                "began, and try a new --workdir with a lower learning rate in --config.optimizer."
            )

    def write(self, step: int) -> None:
        self.check()
        now = time.perf_counter()
        seconds = (now - self._clock) / len(self._rows)
        values = {"seconds_per_step": seconds, "flops_per_second": self._step_flops / seconds}
        values |= {name: statistics.fmean(row[name] for row in self._rows) for name in self._rows[0]}
        if self._events:
            with self._path.open("a") as file:
                file.write(json.dumps({"step": step} | values) + "\n")
            self._events.add_scalars(step, values)
        self._rows, self._clock = [], now

    def amend(self, step: int, values: Mapping[str, float]) -> None:
        """Adds values to the line of that step."""
        if self._events:
            self._rewrite([row | dict(values) if row["step"] == step else row for row in read_log(self._path)])
            self._events.add_scalars(step, values)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the time spent in the block out of the time per step."""
        start = time.perf_counter()
        yield
        self._clock += time.perf_counter() - start

    def _rewrite(self, rows: list[dict[str, float]]) -> None:
        if self._events:
            files.write_text(self._path, "".join(json.dumps(row) + "\n" for row in rows))
