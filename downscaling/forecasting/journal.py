"""A forecast on its way. A NetCDF file survives neither a kill nor two writers, so fields go to plain logs first.

Each job or process appends to a log of its own, beside the forecast. A time is done once one log has all its fields.
"""

import collections
import dataclasses
import functools
import struct
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from isal import isal_zlib

from downscaling import cpu, files
from downscaling.forecasting.output import Chunk
from downscaling.threads import map_ahead

STRETCH_BYTES = 2**17  # That a thread reads at once, or one field if that is larger.
_HEADER = struct.Struct("<4Q")  # The time, the field's number within it, the length of the data, and a checksum of all.


@dataclasses.dataclass(frozen=True)
class Journal:
    forecast: Path
    request: str  # Logs of any other are ignored.
    times: int
    fields: int  # Of each time.

    @property
    def folder(self) -> Path:
        return self.forecast.with_name(f".{self.forecast.name}.parts")

    @property
    def size(self) -> int:
        return sum(log.stat().st_size for log in self._logs())

    def append(self, chunks: Iterable[Chunk]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{self.request}-{uuid.uuid4().hex}").open("wb", buffering=2**16) as file:
            for time, field, data in chunks:
                file.writelines([_HEADER.pack(time, field, len(data), _checksum(time, field, data)), data])
                if field == self.fields - 1:
                    file.flush()

    def missing_times(self) -> np.ndarray:
        return np.setdiff1d(np.arange(self.times), list(self._done()))

    def chunks(self) -> Iterator[Chunk]:
        """Each field of the times that are done, once."""
        done = self._done()
        for log in dict.fromkeys(done.values()):
            yield from (chunk for chunk in _read(log) if done.get(chunk.time) == log)

    def remove(self) -> None:
        files.remove(self.folder)

    def _logs(self) -> list[Path]:
        return sorted(self.folder.glob(f"{self.request}-*"))

    def _done(self) -> dict[int, Path]:
        counts = {log: collections.Counter(chunk.time for chunk in _read(log)) for log in self._logs()}
        return {time: log for log, found in counts.items() for time, count in found.items() if count == self.fields}


def _read(log: Path) -> Iterator[Chunk]:
    """Up to the first that is cut short or damaged. Other threads read and check them."""
    for chunks, is_whole in map_ahead(functools.partial(_read_stretch, log), _stretches(log), cpu.cores()):
        yield from chunks
        if not is_whole:
            return


def _stretches(log: Path) -> Iterator[tuple[int, int]]:
    """Yields the start and the end of some chunks at a time, as their headers give them."""
    with log.open("rb", buffering=0) as file:
        start, end, size = 0, 0, log.stat().st_size
        while end + _HEADER.size <= size:  # What another job adds meanwhile is left out.
            length = _HEADER.unpack(file.read(_HEADER.size))[2]
            end = file.seek(min(end + _HEADER.size + length, size))
            if end - start >= STRETCH_BYTES:
                yield start, end
                start = end
        yield start, end


def _read_stretch(log: Path, stretch: tuple[int, int]) -> tuple[list[Chunk], bool]:
    """Returns its chunks up to the first bad one, and whether there is none."""
    chunks = list[Chunk]()
    with log.open("rb") as file:
        file.seek(stretch[0])
        while file.tell() < stretch[1]:
            time, field, length, checksum = _HEADER.unpack(file.read(_HEADER.size))
            data = file.read(min(length, 2**30))
            if _checksum(time, field, data) != checksum:
                return chunks, False
            chunks.append(Chunk(time, field, data))
    return chunks, True


def _checksum(time: int, field: int, data: bytes) -> int:
    return isal_zlib.crc32(data, isal_zlib.crc32(f"{time} {field} {len(data)}".encode()))
