"""TensorBoard's event files, written at once: a writer's thread that died on a full disk would hang the job."""

import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog


class Events:
    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard drops what earlier files have after `first_step`: a resumed run takes those steps again."""
        folder.mkdir(parents=True, exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"), f".{uuid.uuid4().hex[:8]}")
        self._write(first_step + 1, session_log=SessionLog(status=SessionLog.START))

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._write(step, summary=summary.scalar(name, value))

    def add_fields(self, step: int, name: str, fields: np.ndarray) -> None:
        """`[N, H, W]` rain, side by side on one scale, with north up and gaps in grey."""
        import matplotlib as mpl  # Slow to import.

        roots = np.sqrt(np.pad(fields[:, ::-1], [(0, 0), (0, 0), (0, 1)], constant_values=np.nan))
        shares = np.hstack(list(roots)) / (np.nanmax(roots[0], initial=0) or np.nanmax(roots, initial=0) or 1)
        colours = mpl.colormaps["YlGnBu"].with_extremes(bad="0.78")(shares, bytes=True)[..., :3]
        self._write(step, summary=summary.image(name, colours, dataformats="HWC"))

    def close(self) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()
