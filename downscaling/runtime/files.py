"""Safe writing of files, the paths that users give, and versioned JSON, including what earlier releases stored."""

import contextlib
import errno
import glob
import json
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import filelock
import msgspec

from downscaling.errors import InputError
from downscaling.limits import MOST_JSON_BYTES
from downscaling.settings import comma_separated

FORMAT_VERSION = 2  # It covers all that users keep: work directories, checkpoints, models and forecasts.
_FORMATS = {  # For each usual suffix, the name of the format and all the suffixes that imply it.
    ".nc": ("NetCDF", ".nc .nc4 .nc3 .cdf .netcdf .h5 .hdf5"),
    ".csv": ("CSV", ".csv .txt"),
    ".png": ("PNG", ".png"),
    "": (
        "",
        ".zarr .tif .tiff .geotiff .cog .html .htm .grib .grib2 .grb .grb2 .json .geojson .xlsx .xls .tsv .parquet"
        " .pdf .svg .jpg .jpeg .gif .npy .npz .pkl .mat .zip .gz .tar .shp .gpkg .asc .bil",
    ),
}


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, which replaces `path` if the block raises no error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")  # The name is fixed, so a killed job's leftovers are cleared.
    remove(partial)
    try:
        yield partial
        if partial.is_dir() and path.exists():  # A folder cannot be renamed over another.
            replaced = path.with_name(f".{path.name}.replaced")
            remove(replaced)
            path.rename(replaced)
            partial.rename(path)
            remove(replaced)
        else:
            partial.replace(path)
    except Exception:
        require_space(path.parent, 0)  # Libraries report a full disk in many different ways.
        raise
    finally:
        remove(partial)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def replace_listed(folder: Path, contents: Mapping[str, bytes | str]) -> None:
    """Writes files by their names, and deletes those that the last call wrote there. Any others are left alone."""
    listing = folder / ".written"
    for name in listing.read_text("utf-8").splitlines() if listing.exists() else []:
        (folder / Path(name).name).unlink(missing_ok=True)
    if contents or listing.exists():
        write_text(listing, "".join(f"{name}\n" for name in contents))
    for name, content in contents.items():
        with atomically(folder / name) as partial:
            partial.write_bytes(content if isinstance(content, bytes) else content.encode())


def lock(path: Path, refusal: str) -> contextlib.AbstractContextManager[Any]:
    """Takes the lock at `path` at once, or raises `InputError(refusal)`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(refusal) from None


@contextlib.contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Keeps other jobs from writing the same file. Whether the file may be replaced must be checked within it."""
    lock_path = path.with_name(f".{path.name}.lock")
    with lock(lock_path, f"Another job is writing {path}. Wait for it, or choose another output."):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Some systems keep a file that is locked.
                lock_path.unlink()


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def require_space(folder: Path, size: int) -> None:
    """Raises `OSError` unless there is room for that many bytes."""
    if shutil.disk_usage(nearest_folder(folder)).free < size + 2**16:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def nearest_folder(path: Path) -> Path:
    """Returns the path if it exists, and otherwise the nearest of its parents that does."""
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())


def has_signature(path: Path, signature: str) -> bool:
    """Returns whether the first few kilobytes of a file hold the text with which one of our commands signs it."""
    with path.open("rb") as file:
        return signature.encode() in file.read(2**12)


def require_format(path: Path, suffix: str) -> None:
    """Raises `InputError` if the name of an output implies a different format from that of `suffix`."""
    name, own = _FORMATS[suffix]
    if any(path.suffix.lower() in suffixes.split() for _, suffixes in _FORMATS.values() if suffixes != own):
        better = path.with_suffix(suffix)
        raise InputError(f"This command writes {name}, and not {path.suffix} files. Give --output={better}.")


def is_url(location: object) -> bool:
    """Returns whether a user's location is a URL for fsspec, such as `s3://bucket/data.zarr`, and not a path."""
    return isinstance(location, str) and "://" in location


def user_path(text: str) -> Path:
    return Path(text).expanduser()  # A shell does not expand a ~ after an equals sign.


def user_location(text: str) -> Path | str:
    """Returns a URL as it is, and any other text as a path."""
    return text if is_url(text) else user_path(text)


def expand_paths(paths: str) -> list[str]:
    """Splits paths at commas, and replaces each pattern with its matches, which a shell does not do in an option."""
    found = []
    for text in [paths] if paths and os.path.exists(paths) else comma_separated(paths):  # noqa: PTH110
        matches = [] if user_path(text).exists() else glob.glob(str(user_path(text)))  # noqa: PTH207
        found += sorted(matches) or [text]
    return found


def safe_name(label: str) -> str:
    """Returns a user's label as a name that is safe for a file and in a spreadsheet."""
    return re.sub(r"[^\w.-]+", "_", label).strip("._-")[:100] or "region"


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n")


def read_json(path: Path, form: Any = dict) -> dict[str, Any]:
    """Returns what `write_json` wrote, in this release or an earlier one. It must match the type `form`."""
    try:
        if path.stat().st_size > MOST_JSON_BYTES:
            raise ValueError(f"it has over {MOST_JSON_BYTES:,} bytes")
        content = json.loads(path.read_bytes())
        if not (is_newer := content["format_version"] > FORMAT_VERSION):
            msgspec.convert(content, form)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(
            f"{path} is damaged, or another program wrote it ({error!r}). Restore it, or use another folder."
        ) from error
    if is_newer:
        raise InputError(f"{path} is in a format that is newer than this release's ({FORMAT_VERSION}). Upgrade.")
    return content


def upgrade(kind: Literal["model", "checkpoint", "dataset"], stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the JSON that describes a stored model, checkpoint or prepared dataset, in the current format.

    Early releases stored fewer checksums. Those that are missing become None.
    """
    if kind == "dataset":
        return {"spans": {}, "starts": {}} | stored
    if kind == "checkpoint":
        return {"checksum": None} | stored
    return _model_from_format_1(stored) if stored["format_version"] == 1 else stored


def _model_from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    transforms = dict(stored["transforms"])
    rain, root = transforms["rain"], dict(transforms.pop("root", None) or {})
    highest = root.pop("cap") if root else rain.get("own_cap") or 500 / math.sqrt(rain["hours"])
    transforms["rain"] = {"hours": rain["hours"]}
    target = {
        "name": "precipitation",
        "units": stored["rain_units"],
        "period_hours": stored["period_hours"],
        "transform": {"kind": "square_root" if root else "log"} | (root or transforms["rain"]),
        "valid_range": [0.0, highest],
    }
    history = {"patience": 0, "recipes": {}, "dates_inherited": [], "description": ""} | stored["history"]
    # Before 0.8.0 a CPU ignored the setting `precision`, and computed in float32.
    precision = stored["precision"] if stored.get("precision_was_used") else "float32"
    absent = {"description_checksum": None, "sampler": None, "calibration": None, "summary": None, "patch": [0, 0]}
    return absent | stored | {"target": target, "transforms": transforms, "history": history, "precision": precision}
