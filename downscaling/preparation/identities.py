"""Short names for files, by which finished work knows whether it is still current."""

import os
from collections.abc import Iterable
from pathlib import Path

from downscaling import files

SAMPLE_BYTES = 2**15
_STATUS = 12  # The length of the part that goes by names, sizes and times. Older datasets have stored no more.


def identity_of(path: Path, role: str) -> str:
    """Another if the file changes or is put to another use, and the same if its folder moves."""
    entries = [path, *sorted(path.rglob("*"))]
    status = files.digest([(entry.name, entry.stat().st_size, int(entry.stat().st_mtime)) for entry in entries])
    return status[:_STATUS] + files.digest(role, _sample(path) if path.is_file() else "")[:8]


def are_among(identities: Iterable[str], others: Iterable[str]) -> bool:
    known = set(others)
    stems = {identity[:_STATUS] for identity in known}
    return all(one in known or one[:_STATUS] in (stems if len(one) == _STATUS else known) for one in identities)


def _sample(path: Path) -> str:
    """Its start and end. Files of one product often have one size, and copying and unpacking may give them one time."""
    with path.open("rb") as file:
        start = file.read(SAMPLE_BYTES)
        file.seek(max(file.seek(0, os.SEEK_END) - SAMPLE_BYTES, 0))
        return (start + file.read()).hex()
