"""Writes files in the Met Office's NIMROD format, for the benchmarks and the tests."""

import datetime
import gzip
import io
import struct
import tarfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

UNSET = -32767
UK_CORNER = 1_549_500.0, -404_500.0  # These are the first cell's northing and easting.


def composite(
    rain: np.ndarray, time: datetime.datetime, corner: tuple[float, float] = UK_CORNER, step: float = 1000
) -> bytes:
    """Returns the bytes of a radar composite. `rain` is in mm/h, north first, with NaN for gaps."""
    integers, floats = np.full(31, UNSET, ">i2"), np.full(73, UNSET, ">f4")
    integers[:11] = *time.timetuple()[:6], *time.timetuple()[:5]
    integers[[11, 12, 14, 15, 16, 18, 19, 23, 24]] = 1, 2, 0, *rain.shape, 213, 5, 0, -1
    floats[[0, 2, 3, 4, 5, 6, 7, 8]] = 9999, corner[0], step, corner[1], step, -1, 0, 0
    text = struct.pack("8s24s24s", b"mm/h*32", b"Plr single domain radars", b"Rainfall rate Composite")
    header = integers.tobytes() + floats.tobytes() + text + np.full(51, UNSET, ">i2").tobytes()
    data = np.nan_to_num(np.rint(32 * rain), nan=-1).astype(">i2").tobytes()
    return b"".join(struct.pack(">I", len(part)) + part + struct.pack(">I", len(part)) for part in (header, data))


def scan_name(time: datetime.datetime) -> str:
    return f"metoffice-c-band-rain-radar_uk_{time:%Y%m%d%H%M}_1km-composite.dat.gz"


def write_tar(path: Path, members: Iterable[tuple[str, bytes]]) -> Path:
    with tarfile.open(path, "w") as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def write_day(path: Path, scans: Iterable[tuple[datetime.datetime, bytes]]) -> Path:
    """Writes a day's scans in the form of the archive, which is a tar file of gzip files."""
    return write_tar(path, ((scan_name(time), gzip.compress(data, 1)) for time, data in scans))
