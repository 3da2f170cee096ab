"""Finds the data files inside archives and compressed files. A format is known by its first bytes, not its name."""

import bz2
import contextlib
import dataclasses
import errno
import functools
import glob
import itertools
import lzma
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from isal import igzip

from downscaling.errors import InputError
from downscaling.limits import MOST_NESTED_ARCHIVES
from downscaling.readers.records import Damaged, UnpackingBudget, import_optional
from downscaling.runtime.resuming import fingerprint_files

SIGNATURES = {
    b"\x1f\x8b": "gzip",
    b"\x1f\x9d": "compress",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"PK\x03\x04": "zip",
    b"\x00\x00\x02\x00": "nimrod",
    b"\x00\x00\x01\x00": "pp",
    b"CDF": "netcdf3",
    b"\x89HDF": "hdf5",
    **dict.fromkeys([b"II*\x00", b"MM\x00*", b"II+\x00", b"MM\x00+"], "geotiff"),
}
_RADOLAN = re.compile(rb"[A-Z%][A-Z\d]\d{15}BY")  # The product, the time, the site and the month.
# GIS programs and providers put these files beside a raster.
_SIDE_FILE = re.compile(r"(?i)(\.\w+){,2}\.(hdr|prj|stx|xml|tfw|ovr|txt|csv|json)")
_BIL_PARTS = (".hdr", ".prj")
_NO_FAULT_OF_THE_FILE = (errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ESTALE)

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
OnDamage = Callable[[Damaged], None]


@dataclasses.dataclass(frozen=True)
class Blob:
    """A file, or one that is packed in another. Two are equal while the file on disk has not changed."""

    name: str
    status: tuple[Any, ...]
    budget: UnpackingBudget = dataclasses.field(compare=False)
    open: Callable[[], contextlib.AbstractContextManager[IO[bytes]]] = dataclasses.field(compare=False)
    path: Path | None = None  # Only a plain file has a path.
    file_name: str = ""  # This has no folders, and it is never used as a path.
    side_files: Mapping[str, "Blob"] = dataclasses.field(default_factory=dict, compare=False)  # Only a BIL has any.

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Turns a failure into `Damaged`. Content can make a library raise nearly any kind of error."""
        try:
            yield
        except InputError:
            raise
        except MemoryError as error:  # The file may be valid, so it must not be skipped.
            raise InputError(
                f"{self.name} needs more memory than there is. If it is not damaged, give the job more."
            ) from error
        except Exception as error:
            if getattr(error, "errno", None) in _NO_FAULT_OF_THE_FILE:
                raise
            raise Damaged(self.name, " ".join(str(error).split())[:300] or type(error).__name__) from error

    def spend(self, purpose: str, size: int = 0, parts: int = 0) -> None:
        self.budget.spend((self.status, purpose), size, parts)

    def inside(self, name: str, number: int, opener: Callable[[], Any]) -> "Blob":
        return Blob(name, (*self.status, number), self.budget, opener, file_name=self.file_name)


def find_files(paths: Paths) -> list[Path]:
    """Returns the files of paths, patterns and folders. A Zarr store counts as one file."""
    found: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(os.path.expanduser(given))  # noqa: PTH111 Unlike the method, it accepts an unknown ~name.
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not (files := [file for match in matches for file in _files_in(match)]):
            raise InputError(f"There is no file at {path}. Correct the path or the pattern.")
        found += files
    if not found:
        raise InputError("No files were given. Give one or more paths or patterns.")
    return _without_side_files(list(dict.fromkeys(path.absolute() for path in found)))


def mention(paths: Sequence[object]) -> str:
    return str(paths[0]) + (f" and {len(paths) - 1} more files" if len(paths) > 1 else "")


def blob_of(path: Path) -> Blob:
    status = path.stat()
    sides = [path.with_suffix(suffix) for suffix in _BIL_PARTS] if path.suffix.lower() == ".bil" else []
    side_files = {side.suffix: blob_of(side) for side in sides if side.is_file()}
    budget = UnpackingBudget(str(path), status.st_size)
    return Blob(str(path), (fingerprint_files(path),), budget, lambda: path.open("rb"), path, path.name, side_files)


@functools.lru_cache(8)
def on_disk(blob: Blob) -> Any:
    """Returns an object whose `name` is a path to the blob's bytes while it lives. It is never a member's name."""
    if blob.path:
        return blob
    file = tempfile.NamedTemporaryFile(prefix="unpacked-")  # noqa: SIM115
    with blob.reading(), blob.open() as stream:
        shutil.copyfileobj(stream, _LimitedWriter(file, blob), 2**20)
    file.flush()
    return file


def _without_side_files(paths: list[Path]) -> list[Path]:
    rasters = {path.with_suffix("") for path in paths if path.suffix.lower() in (".bil", ".tif", ".tiff")}

    def is_side_file(path: Path) -> bool:
        stems = (path.name.rsplit(".", count)[0] for count in (1, 2, 3))
        endings = (path.name.removeprefix(stem) for stem in stems if stem and path.with_name(stem) in rasters)
        return any(map(_SIDE_FILE.fullmatch, endings))

    return [path for path in paths if not is_side_file(path)] if rasters else paths


def _files_in(path: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    if path.is_file() or any((path / name).exists() for name in (".zgroup", "zarr.json")):
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} is a broken link, a pipe or a device. Put the file itself there, or leave it out.")
    if (real := path.resolve()) in above:  # A link leads back to a parent folder.
        return []
    # Hidden files and cfgrib's indices lie beside many users' data.
    entries = (entry for entry in sorted(path.iterdir()) if not entry.name.startswith(".") and entry.suffix != ".idx")
    return [file for entry in entries for file in _files_in(entry, (*above, real))]


def unpack(blob: Blob, on_damage: OnDamage, within: tuple[str, ...] = ()) -> Iterator[tuple[str, Blob]]:
    """Yields the format and the blob of each data file. Other members of an archive, such as pictures, are skipped."""
    if blob.path and blob.path.is_dir():
        yield "zarr", blob
        return
    try:
        with blob.reading(), blob.open() as stream:
            head = stream.read(512)
        if (kind := "bil" if ".hdr" in blob.side_files else _format(head)) in _CONTAINERS:
            if len(within) == MOST_NESTED_ARCHIVES:
                raise InputError(f"{blob.name} is packed more than {MOST_NESTED_ARCHIVES} deep. Unpack it first.")
            if within and within[-1] in _DECOMPRESSORS and kind in _STREAMS:  # Nothing else measures the outer stream.
                blob = dataclasses.replace(blob, open=functools.partial(_open_copy, blob))
            with blob.reading():
                members = _CONTAINERS[kind](blob)
            for member in members:
                yield from unpack(member, on_damage, (*within, kind))
        elif kind:
            yield kind, blob
        elif set(within) <= _STREAMS.keys():
            raise _no_data(blob, head)
    except Damaged as error:
        on_damage(error)


def _no_data(blob: Blob, head: bytes) -> Damaged:
    """Returns the error for a file in no known format. It can be skipped like a damaged one, but may be valid."""
    text = " ".join(head[:80].decode("utf-8-sig", "replace").split())
    if not head.strip(b"\0"):
        return Damaged(blob.name, "it starts with nothing but zeros" if head else "it is empty")
    if not text.isprintable() or "\ufffd" in text[:-1]:
        return Damaged(
            f"{blob.name} is in no format that is read here. Convert it to NetCDF, GRIB or GeoTIFF, or leave it out."
        )
    if re.search(r"(?i)^[<{]|error|not found|forbidden|denied|log ?in", text):
        return Damaged(
            f"{blob.name} holds no data but text, such as a server's error page: {text!r}. "
            "Download it again, or leave it out."
        )
    return Damaged(
        f"{blob.name} is a table or other text ({text!r}), and only grids are read here. Convert it to NetCDF, or "
        "leave it out."
    )


def _format(head: bytes) -> str | None:
    if head[257:262] == b"ustar":
        return "tar"
    if _RADOLAN.match(head):
        return "radolan"
    # A bulletin's heading may come before a GRIB message.
    is_grib = (place := head.find(b"GRIB")) >= 0 and head[place + 7 : place + 8] in (b"\x01", b"\x02")
    return next((kind for start, kind in SIGNATURES.items() if head.startswith(start)), "grib" if is_grib else None)


def _stream(decompressor: Callable[[IO[bytes]], Any], blob: Blob) -> list[Blob]:
    @contextlib.contextmanager
    def opener() -> Iterator[Any]:
        with blob.open() as packed, decompressor(packed) as stream:
            yield stream

    return [blob.inside(blob.name, 0, opener)]


def _compress(blob: Blob) -> list[Blob]:
    ncompress = import_optional("ncompress", "grib", f"Reading {blob.name}")

    @contextlib.contextmanager
    def opener() -> Iterator[Any]:
        with blob.open() as packed, tempfile.TemporaryFile() as file:
            ncompress.decompress(packed, _LimitedWriter(file, blob.inside(blob.name, 0, opener)))
            file.seek(0)
            yield file

    return [blob.inside(blob.name, 0, opener)]


def _tar(blob: Blob) -> list[Blob]:
    @contextlib.contextmanager
    def opener(member: tarfile.TarInfo) -> Iterator[Any]:
        with tarfile.open(on_disk(blob).name, "r:") as archive:
            yield archive.extractfile(member)

    with tarfile.open(path := on_disk(blob).name, "r:") as archive:
        entries = list(itertools.islice(archive, blob.budget.most_parts + 1))
        blob.spend("members", parts=len(entries))
        if (
            archive.offset + tarfile.BLOCKSIZE > Path(path).stat().st_size
        ):  # Otherwise a cut between members would pass.
            raise EOFError("the archive has no end")
    return _members(blob, [(m.name, m.size, functools.partial(opener, m)) for m in entries if m.isfile()])


def _zip(blob: Blob) -> list[Blob]:
    def opener(member: zipfile.ZipInfo) -> IO[bytes]:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # Python puts no bound on others.
            raise InputError(f"{blob.name} is compressed by another method than deflate. Unzip it first.")
        return _open_zip(blob).open(member)

    entries = _open_zip(blob).infolist()
    return _members(blob, [(m.filename, m.file_size, functools.partial(opener, m)) for m in entries])


@functools.lru_cache(2)
def _open_zip(blob: Blob) -> zipfile.ZipFile:
    return zipfile.ZipFile(on_disk(blob).name)


def _open_copy(blob: Blob) -> IO[bytes]:
    return Path(on_disk(blob).name).open("rb")


def _members(blob: Blob, members: list[tuple[str, int, Any]]) -> list[Blob]:
    blob.spend("members", parts=len(members))
    blobs = [(name, blob.inside(f"{name!r} in {blob.name}", n, opener)) for n, (name, _, opener) in enumerate(members)]
    by_name, named = dict(blobs), []
    for (name, member), (_, size, _) in zip(blobs, members, strict=True):
        member.spend("content", size)
        sides = {suffix: name[:-4] + suffix for suffix in _BIL_PARTS if name.lower().endswith(".bil")}
        side_files = {suffix: by_name[side] for suffix, side in sides.items() if side in by_name}
        named.append(dataclasses.replace(member, file_name=name.rpartition("/")[2], side_files=side_files))
    return named


@dataclasses.dataclass
class _LimitedWriter:
    file: IO[bytes]
    blob: Blob

    def write(self, data: bytes) -> int:
        self.blob.spend("content", self.file.tell() + len(data))
        return self.file.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)


_DECOMPRESSORS: dict[str, Any] = {"gzip": igzip.open, "bzip2": bz2.open, "xz": lzma.open}
_STREAMS: dict[str, Any] = {kind: functools.partial(_stream, opener) for kind, opener in _DECOMPRESSORS.items()}
_STREAMS["compress"] = _compress
_CONTAINERS = _STREAMS | {"tar": _tar, "zip": _zip}
