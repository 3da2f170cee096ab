"""Finds the data files inside archives and compressed files. Formats go by first bytes, since names mislead."""

import contextlib
import dataclasses
import errno
import functools
import glob
import io
import os
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from isal import igzip, isal_zlib

from downscaling.errors import InputError
from downscaling.readers.records import Damaged, optional

# A file may unpack to this much, and that many times its own size. A day of NIMROD is 30 times its tar.
FREE_BYTES, LARGEST_RATIO = 2**30, 100
DEEPEST = 4  # A gzip of a month's tar of days' tars of gzips.
MARKS = {
    b"\x1f\x8b": "gzip",
    b"\x1f\x9d": "compress",
    b"PK\x03\x04": "zip",
    b"\x00\x00\x02\x00": "nimrod",
    b"\x00\x00\x01\x00": "pp",
    b"CDF": "netcdf3",
    b"\x89HDF": "hdf5",
    **dict.fromkeys([b"II*\x00", b"MM\x00*", b"II+\x00", b"MM\x00+"], "geotiff"),
}
BROKEN: tuple[Any, ...] = (EOFError, OSError, zlib.error, isal_zlib.error, tarfile.TarError, zipfile.BadZipFile)

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclasses.dataclass(frozen=True)
class Blob:
    """A file, or one that is packed in another. Two are equal while the file on disk has not changed."""

    name: str
    status: tuple[Any, ...]
    limit: int  # On its size.
    open: Callable[[], contextlib.AbstractContextManager[IO[bytes]]] = dataclasses.field(compare=False)
    path: Path | None = None  # If it is a plain file.

    @contextlib.contextmanager
    def reading(self, *also: type[Exception]) -> Iterator[None]:
        """Turns a library's complaints about the content into `Damaged`."""
        complaints = (*BROKEN, *also)
        try:
            yield
        except (InputError, PermissionError):
            raise
        except complaints as error:
            if getattr(error, "errno", None) == errno.ENOSPC:  # That is no fault of this file.
                raise
            raise Damaged(self.name, str(error) or type(error).__name__) from error

    def inside(self, name: str, number: int, opener: Callable[[], Any]) -> "Blob":
        return Blob(name, (*self.status, number), self.limit, opener)


def find_files(paths: Paths) -> list[Path]:
    """Expands patterns and folders. A Zarr store counts as a file."""
    found: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(given).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not (files := [file for match in matches for file in _files_in(match)]):
            raise InputError(f"There is no file at {path}. Correct the path or the pattern.")
        found += files
    if not found:
        raise InputError("No files were given. Give one or more paths or patterns.")
    return list(dict.fromkeys(path.absolute() for path in found))


def mention(paths: Sequence[Path]) -> str:
    """For messages."""
    return str(paths[0]) + (f" and {len(paths) - 1} more files" if len(paths) > 1 else "")


def unpack(path: Path, on_damage: Callable[[Damaged], None]) -> Iterator[tuple[str, Blob]]:
    """The format and the blob of each data file. Other members of an archive, such as pictures, are passed over."""
    status = path.stat()
    blob = Blob(
        str(path),
        (status.st_size, status.st_mtime_ns),
        FREE_BYTES + LARGEST_RATIO * status.st_size,
        lambda: path.open("rb"),
        path,
    )
    if path.is_dir():
        yield "zarr", blob
        return
    yield from _unpack(blob, 0, True, on_damage)


@functools.lru_cache(8)
def on_disk(blob: Blob) -> Any:
    """An object whose `name` is a path to the blob's bytes for as long as it lives. The name is never the member's."""
    if blob.path:
        return blob
    file = tempfile.NamedTemporaryFile(prefix="unpacked-")  # noqa: SIM115
    with blob.reading(), blob.open() as stream:
        shutil.copyfileobj(stream, _Limited(file, blob), 2**20)
    file.flush()
    return file


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir() or any((path / mark).exists() for mark in (".zgroup", "zarr.json")):
        return [path]
    # Hidden files and cfgrib's indices lie beside many users' data.
    entries = (entry for entry in sorted(path.iterdir()) if not entry.name.startswith(".") and entry.suffix != ".idx")
    return [file for entry in entries for file in _files_in(entry)]


def _unpack(
    blob: Blob, depth: int, must_be_data: bool, on_damage: Callable[[Damaged], None]
) -> Iterator[tuple[str, Blob]]:
    try:
        with blob.reading(), blob.open() as stream:
            head = stream.read(512)
        if (kind := _format(head)) in _CONTAINERS:
            if depth == DEEPEST:
                raise InputError(f"{blob.name} is packed more than {DEEPEST} deep. Unpack it first.")
            with blob.reading():
                members = _CONTAINERS[kind](blob)
            for member in members:
                yield from _unpack(member, depth + 1, must_be_data and kind in ("gzip", "compress"), on_damage)
        elif kind:
            yield kind, blob
        elif must_be_data:
            text = " ".join(head[:80].decode("utf-8", "replace").split())
            if not head or not text.isprintable() or "\ufffd" in text[:-1]:
                raise Damaged(blob.name, "it is in no format that is read here" if head else "it is empty")
            raise Damaged(
                f"{blob.name} holds no data but text, such as a server's error page: {text!r}. "
                "Download it again, or leave it out."
            )
    except Damaged as error:
        on_damage(error)


def _format(head: bytes) -> str | None:
    if head[257:262] == b"ustar":
        return "tar"
    # A bulletin's heading may come before a GRIB message.
    is_grib = (place := head.find(b"GRIB")) >= 0 and head[place + 7 : place + 8] in (b"\x01", b"\x02")
    return next((kind for mark, kind in MARKS.items() if head.startswith(mark)), "grib" if is_grib else None)


def _gzip(blob: Blob) -> list[Blob]:
    @contextlib.contextmanager
    def opener() -> Iterator[Any]:
        with blob.open() as packed, igzip.IGzipFile(mode="rb", fileobj=packed) as stream:
            yield stream

    return [blob.inside(blob.name, 0, opener)]


def _compress(blob: Blob) -> list[Blob]:
    ncompress = optional("ncompress", "grib", f"Reading {blob.name}")

    def opener() -> IO[bytes]:
        stream = io.BytesIO()
        with blob.reading(ValueError), blob.open() as packed:
            ncompress.decompress(packed, _Limited(stream, blob))
        stream.seek(0)
        return stream

    return [blob.inside(blob.name, 0, opener)]


def _tar(blob: Blob) -> list[Blob]:
    @contextlib.contextmanager
    def opener(member: tarfile.TarInfo) -> Iterator[Any]:
        with tarfile.open(on_disk(blob).name, "r:") as archive:
            yield archive.extractfile(member)

    with tarfile.open(path := on_disk(blob).name, "r:") as archive:
        members = [member for member in archive if member.isfile()]
        if archive.offset + tarfile.BLOCKSIZE > Path(path).stat().st_size:  # Cut between members, it would pass.
            raise EOFError("the archive has no end")
    return _members(blob, [(member.name, member.size, functools.partial(opener, member)) for member in members])


def _zip(blob: Blob) -> list[Blob]:
    def opener(member: zipfile.ZipInfo) -> IO[bytes]:
        with blob.reading(RuntimeError):  # It is encrypted, or compressed in an unknown way.
            return _open_zip(blob).open(member)

    return _members(blob, [(m.filename, m.file_size, functools.partial(opener, m)) for m in _open_zip(blob).infolist()])


@functools.lru_cache(2)
def _open_zip(blob: Blob) -> zipfile.ZipFile:
    return zipfile.ZipFile(on_disk(blob).name)


def _members(blob: Blob, members: list[tuple[str, int, Any]]) -> list[Blob]:
    _require_within_limit(blob, sum(size for _, size, _ in members))
    return [blob.inside(f"{name!r} in {blob.name}", number, opener) for number, (name, _, opener) in enumerate(members)]


def _require_within_limit(blob: Blob, size: int) -> None:
    if size > blob.limit:
        raise InputError(
            f"{blob.name} unpacks to over {blob.limit / 2**30:.1f} GiB. The limit is {FREE_BYTES / 2**30:g} GiB and "
            f"{LARGEST_RATIO} times the file's size. If you trust it, unpack it yourself."
        )


@dataclasses.dataclass
class _Limited:
    file: IO[bytes]
    blob: Blob

    def write(self, data: bytes) -> int:
        _require_within_limit(self.blob, self.file.tell() + len(data))
        return self.file.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)


_CONTAINERS = {"gzip": _gzip, "compress": _compress, "tar": _tar, "zip": _zip}
