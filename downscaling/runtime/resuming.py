"""How every stage knows that earlier work is still current, and how it resumes work that is done in parts.

A *fingerprint* is a short hash of all that a result depends on. A result is current if it was stored with the
fingerprint that it would have now.
"""

import dataclasses
import hashlib
import json
import struct
import time
import uuid
from collections.abc import Container, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from isal import isal_zlib

from downscaling.runtime import files

_HEADER = struct.Struct("<QI")  # The length of a piece, and a checksum of that length and of the piece.
_ENDS_PART = 2**63  # This flag in the length marks the piece that ends a part. That piece holds the part's name.


def fingerprint(*fields: Any) -> str:
    """Returns a short hash of JSON values, paths, NumPy arrays and dataclasses of those.

    Models, work directories and datasets store such hashes, so the hash of a JSON value must never change.
    """
    return hashlib.sha256(json.dumps(fields, sort_keys=True, default=_as_json).encode()).hexdigest()[:20]


def fingerprint_files(*paths: Path) -> str:
    """Returns a fingerprint that changes if any of these files or folders is changed or moved. It reads no content."""
    entries = (entry for path in paths for entry in (path.resolve(), *sorted(path.resolve().rglob("*"))))
    statuses = {entry: entry.stat() for entry in entries}
    return fingerprint([(entry, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for entry, s in statuses.items()])


def _as_json(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    import numpy as np  # NumPy is slow to import, and `--help` imports this module.

    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"A {type(value).__name__} has no fingerprint. Give the fields that describe it.")


class Part(NamedTuple):
    """A finished part, whose checksums have been verified."""

    log: Path
    start: int

    def pieces(self, wanted: Container[int] | None = None) -> Iterator[bytes]:
        """Yields its pieces in the order in which they were saved: all of them, or those with the `wanted` numbers."""
        with self.log.open("rb") as file:
            file.seek(self.start)
            number = 0
            while (length := _HEADER.unpack(file.read(_HEADER.size))[0]) < _ENDS_PART:
                if wanted is None or number in wanted:
                    yield file.read(length)
                else:
                    file.seek(length, 1)
                number += 1


@dataclasses.dataclass(frozen=True)
class Parts:
    """The finished parts of some work, such as the times of a forecast, kept until the whole result is written.

    A part has a name and any number of pieces of bytes. Each call of `save` appends to a log file of its own, so any
    number of jobs may work at once and may be killed at any moment.
    """

    folder: Path
    fingerprint: str  # Parts that were saved with any other fingerprint are ignored.

    @classmethod
    def beside(cls, output: Path, fingerprint: str) -> "Parts":
        """Returns the parts of an output file, which are kept in a hidden folder next to it."""
        return cls(output.with_name(f".{output.name}.parts"), fingerprint)

    @property
    def size(self) -> int:
        """The number of bytes that they take on the disk."""
        return sum(log.stat().st_size for log in self._logs())

    def save(self, parts: Iterable[tuple[str, Iterable[bytes]]]) -> Path:
        """Saves each name with its pieces as they come, and returns the new log file."""
        self.folder.mkdir(parents=True, exist_ok=True)
        log = self.folder / f"{self.fingerprint}-{time.time_ns():020d}-{uuid.uuid4().hex}"
        with log.open("wb", buffering=2**16) as file:
            for name, pieces in parts:
                for piece in pieces:
                    file.writelines(_framed(piece, len(piece)))
                file.writelines(_framed(name.encode(), _ENDS_PART + len(name.encode())))
                file.flush()
        return log

    def finished(self) -> dict[str, Part]:
        """Returns the parts that are whole, by their names. If a name was saved twice, the later part is used."""
        return {name: part for log in self._logs() for name, part in read_parts(log)}

    def remove(self) -> None:
        """Deletes the folder, and so also the parts with other fingerprints."""
        files.remove(self.folder)

    def _logs(self) -> list[Path]:
        return sorted(self.folder.glob(f"{self.fingerprint}-*"))


def read_parts(log: Path) -> Iterator[tuple[str, Part]]:
    """Yields the parts of one log file, up to the first that is cut short or damaged."""
    with log.open("rb") as file:
        start, size = 0, log.stat().st_size  # Whatever another job appends meanwhile is left out.
        while file.tell() + _HEADER.size <= size:
            length = _HEADER.unpack(header := file.read(_HEADER.size))[0]
            if length % _ENDS_PART > size - file.tell():
                return
            if _framed(piece := file.read(length % _ENDS_PART), length)[0] != header:
                return
            if length >= _ENDS_PART:
                yield piece.decode(), Part(log, start)
                start = file.tell()


def _framed(piece: bytes, length: int) -> tuple[bytes, bytes]:
    return _HEADER.pack(length, isal_zlib.crc32(piece, isal_zlib.crc32(length.to_bytes(8)))), piece
