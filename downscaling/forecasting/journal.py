"""Lets a killed forecast go on. A NetCDF file does not survive that, so the blocks also go to a plain log beside it."""

import contextlib
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from downscaling import files
from downscaling.forecasting.members import Block
from downscaling.progress import log

_HEADER = struct.Struct("<8Q")  # The first case and member, the shape, the length of the data, and a checksum of all.


@contextlib.contextmanager
def resumable(
    path: Path, request: str, members: int, draw: Callable[[int], Iterable[Block]]
) -> Iterator[Iterator[Block]]:
    """All the blocks for the forecast at `path`: those that the same `request` left, then `draw(first_case)`.

    The log is deleted if the `with` block ends well.
    """
    journal = path.with_name(f".{path.name}.blocks")
    with files.exclusively(path):
        journal.touch()
        with journal.open("r+b") as file:
            yield _blocks(file, request.encode(), members, draw)
        journal.unlink()


def _blocks(file: BinaryIO, request: bytes, members: int, draw: Callable[[int], Iterable[Block]]) -> Iterator[Block]:
    done = end = 0
    for block in _read(file, request):
        yield block
        if block.first_member + block.values.shape[1] == members:  # Cases with only some members are drawn again.
            done, end = block.first_case + len(block.values), file.tell()
    if done:
        log.info("Going on after the %d cases that were drawn before.", done)
    file.seek(end)
    file.truncate()
    for block in draw(done):
        data = zlib.compress(block.values.astype("<f4").tobytes(), 1)
        fields = block.first_case, block.first_member, *block.values.shape, len(data)
        file.write(_HEADER.pack(*fields, _checksum(request, fields, data)) + data)
        file.flush()
        yield block


def _read(file: BinaryIO, request: bytes) -> Iterator[Block]:
    """Up to the first block that is cut short, damaged or of another request."""
    while len(header := file.read(_HEADER.size)) == _HEADER.size:
        *fields, checksum = _HEADER.unpack(header)
        data = file.read(min(fields[-1], 2**30))
        if _checksum(request, tuple(fields), data) != checksum:
            return
        yield Block(fields[0], fields[1], np.frombuffer(zlib.decompress(data), "<f4").reshape(fields[2:6]))


def _checksum(request: bytes, fields: tuple[int, ...], data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(request + repr(fields).encode()))
