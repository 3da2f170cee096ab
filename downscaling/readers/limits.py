"""What any file must keep to, whatever its format. Sizes are checked before anything of that size is made."""

import dataclasses
import functools
from collections.abc import Hashable

import numpy as np
import pyproj

from downscaling.cf.calendars import EARLIEST, LATEST
from downscaling.errors import InputError
from downscaling.geometry.meshes import Mesh, Rectilinear, is_angular
from downscaling.readers.records import Damaged, Record

MOST_FIELDS = 2 * 10**7  # That are wanted of one file. Ten variables of all ERA5's hours are 7.5 million.
# A file may unpack to this much, and that many times its own size. A day of NIMROD is 30 times its tar.
FREE_BYTES, LARGEST_RATIO = 2**30, 100
FREE_PARTS, SMALLEST_PART = 20_000, 10  # It may have so many members and messages, and one for each so many bytes.


@dataclasses.dataclass
class Allowance:
    """What one file may still unpack to. All that is packed in it shares this, or nesting would multiply it."""

    source: str
    size: int
    _spent: dict[Hashable, tuple[int, int]] = dataclasses.field(default_factory=dict)
    _bytes: int = 0
    _parts: int = 0

    @property
    def most_parts(self) -> int:
        return FREE_PARTS + self.size // SMALLEST_PART

    def spend(self, purpose: Hashable, size: int = 0, parts: int = 0) -> None:
        """The totals so far for one `purpose`, so that to unpack something again costs nothing."""
        old_size, old_parts = self._spent.get(purpose, (0, 0))
        self._spent[purpose] = max(size, old_size), max(parts, old_parts)
        self._bytes += max(size - old_size, 0)
        self._parts += max(parts - old_parts, 0)
        if self._bytes > (most := FREE_BYTES + LARGEST_RATIO * self.size):
            excess = f"{most / 2**30:.1f} GiB"
        elif self._parts > self.most_parts:
            excess = f"{self.most_parts:,} files and fields"
        else:
            return
        raise InputError(
            f"{self.source} unpacks to over {excess}, the limit for a file of its size. "
            "If you trust it, unpack it yourself."
        )


def require_sound(record: Record) -> None:
    if not EARLIEST <= record.start <= record.end <= LATEST:
        raise Damaged(record.source, f"a period of {record.name!r} runs backwards, or lies outside the years 1 to 9999")
    require_on_earth(record.mesh, record.source)


def require_on_earth(mesh: Mesh, source: str) -> None:
    if fault := _fault(mesh):
        raise Damaged(source, f"its grid {fault}")


@functools.lru_cache(16)
def _fault(mesh: Mesh) -> str:
    if not min(mesh.shape):
        return "is empty"
    x, y = mesh.centres()
    if not all((np.abs(part) < 1e9).all() for part in (x, y)) or (is_angular(mesh.crs) and np.abs(y).max() > 91):
        return "has coordinates that no place has"
    if isinstance(mesh, Rectilinear):
        if not all(0 <= step < 1e9 for step in mesh.step) or not all(np.diff(a).all() for a in (mesh.y, mesh.x)):
            return "has cells of an impossible size"
        if is_angular(mesh.crs) and np.ptp(x) > 720:
            return "goes round the Earth more than twice"
    try:
        return "" if len(mesh.outline()[0]) else "lies off the Earth"
    except pyproj.exceptions.ProjError as error:
        return f"has no known projection: {error}"
