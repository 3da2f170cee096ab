"""Runs ecCodes in a process of its own, since a damaged message can make it abort, loop or take all the memory.

`call` runs one of this file's functions in that process. It runs this file as a script, which imports ecCodes last.
"""

import atexit
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_FILL_VALUE = 1e36  # The default is 9999, which a real field can hold.
_ONE_AT_A_TIME = threading.Lock()


class ByteRange(NamedTuple):
    """A range of a file's bytes, which holds one message or all of them."""

    path: str
    offset: int
    size: int
    field: int | None = None  # The number of the field, if the message has several.


def call(function: Callable[..., Any], place: ByteRange, *arguments: Any) -> Any:
    """Returns a function's result. Raises `ValueError` if ecCodes fails, and `MemoryError` if it is killed."""
    with _ONE_AT_A_TIME:
        for _ in range(2):  # An earlier file may have harmed it, so only a new process's crash is this one's fault.
            process = _process(os.getpid())  # A forked child must not share its parent's.
            try:
                _send(process.stdin, [function.__name__, place], arguments)
                failure, result = _receive(process.stdout)
            except BaseException as error:
                _process.cache_clear()
                _end(process, is_dead := isinstance(error, EOFError | OSError))
                if not is_dead:
                    raise
            else:
                if failure:
                    raise ValueError(failure)
                return result
    if -process.returncode == getattr(signal, "SIGKILL", None):
        raise MemoryError
    raise ValueError("ecCodes crashes on it, or does not finish")


def messages(place: ByteRange, most: int) -> list[tuple[int, int]]:
    """Returns the offset and the size of each message, up to `most` of them."""
    found = eccodes.codes_extract_offsets_sizes(place.path, eccodes.CODES_PRODUCT_GRIB)
    return [pair for _, pair in zip(range(most), found, strict=False)]


def count_fields(place: ByteRange, most: int) -> int:
    """Returns how many fields a message has, up to `most`. GRIB2 may repeat a message's later sections."""
    found = keys(place, "edition offsetSection7:i section7Length:i")
    if found["edition"] != 2 or found["offsetSection7"] + found["section7Length"] + len(b"7777") >= place.size:
        return 1
    return len(_fields(_bytes(place), most))


def keys(place: ByteRange, names: str) -> dict[str, Any]:
    """Returns the keys in `names`, which spaces separate. "name:i" asks for an integer. A missing key is None."""
    handle, found = _handle(place), {}
    for name, _, kind in (name.partition(":") for name in names.split()):
        try:
            found[name] = eccodes.codes_get(handle, name, int if kind else None)
        except eccodes.KeyValueNotFoundError:
            found[name] = None
    return found


def array(place: ByteRange, name: str) -> np.ndarray:
    return np.asarray(eccodes.codes_get_array(_handle(place), name))


def gaussian_latitudes(place: ByteRange) -> np.ndarray:
    return np.array(list(eccodes.codes_get_gaussian_latitudes(eccodes.codes_get(_handle(place), "N"))))


def values(place: ByteRange, shape: tuple[int, int], window: list[tuple[int, int, int]]) -> np.ndarray:
    """Returns a field with NaN for gaps. `window` has the start, stop and step along each axis."""
    if eccodes.codes_get_size(handle := _handle(place), "values") != shape[0] * shape[1]:
        raise ValueError("the number of its values contradicts its grid")
    eccodes.codes_set(handle, "missingValue", _FILL_VALUE)
    found = eccodes.codes_get_values(handle).reshape(shape)[*(slice(*part) for part in window)]
    found[found == _FILL_VALUE] = np.nan
    return found


_latest: dict[bytes, Any] = {}  # The handle of the latest message, which several calls in a row ask about.


def _handle(place: ByteRange) -> Any:
    message = _bytes(place) if place.field is None else _fields(_bytes(place))[place.field]
    if message not in _latest:
        if _latest:
            eccodes.codes_release(_latest.popitem()[1])
        _latest[message] = eccodes.codes_new_from_message(message)
    return _latest[message]


def _bytes(place: ByteRange) -> bytes:
    with Path(place.path).open("rb") as file:
        file.seek(place.offset)
        return file.read(place.size)


@functools.lru_cache(1)
def _fields(message: bytes, most: int | None = None) -> list[bytes]:
    """Returns each field of a message as a message of its own. ecCodes separates them only when it reads a file."""
    fields: list[bytes] = []
    with tempfile.TemporaryFile() as file:
        file.write(message)
        file.seek(0)
        eccodes.codes_grib_multi_support_on()
        try:
            while len(fields) != most and (handle := eccodes.codes_grib_new_from_file(file)):
                fields.append(eccodes.codes_get_message(handle))
                eccodes.codes_release(handle)
        finally:
            eccodes.codes_grib_multi_support_reset_file(file)
            eccodes.codes_grib_multi_support_off()
    return fields


@functools.cache
def _process(owner: int) -> Any:
    from downscaling.limits import FREE_DECODER_SECONDS, MOST_DECODER_BYTES, SLOWEST_DECODER_RATE

    limits = map(str, (MOST_DECODER_BYTES, FREE_DECODER_SECONDS, SLOWEST_DECODER_RATE))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-P", __file__, *limits], env=environment, **pipes)
    atexit.register(lambda: _end(process, False) if os.getpid() == owner else None)
    return process


def _end(process: Any, is_dead: bool) -> None:
    with contextlib.suppress(OSError), process:  # Leaving the block closes its pipes and waits for it.
        if not is_dead:
            process.kill()


def _send(pipe: Any, label: Any, content: Any) -> None:
    """Writes a line of JSON, followed by the bytes of any array."""
    is_array = isinstance(content, np.ndarray)
    line = json.dumps([label, is_array, [content.dtype.str, content.shape] if is_array else content])
    pipe.writelines([line.encode(), b"\n", np.ascontiguousarray(content).data if is_array else b""])
    pipe.flush()


def _receive(pipe: Any) -> tuple[Any, Any]:
    if not (line := pipe.readline()).endswith(b"\n"):
        raise EOFError
    label, is_array, content = json.loads(line)
    if is_array and pipe.readinto(content := np.empty(content[1], content[0])) < content.nbytes:
        raise EOFError
    return label, content


def _serve(most_bytes: int, free_seconds: int, slowest_rate: int) -> None:
    """Answers requests until the pipe closes, as it does when the parent ends in any way."""
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What ecCodes prints must not get among the replies.
    with contextlib.suppress(ImportError, ValueError):  # There may be no such limits, or a lower one.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
    alarm = getattr(signal, "alarm", lambda seconds: 0)  # It ends this process, where the system has one.
    while requests.peek(1):
        (name, fields), arguments = _receive(requests)
        place = ByteRange(*fields)
        alarm(free_seconds + place.size // slowest_rate)
        try:
            reply = "", globals()[name](place, *arguments)
        except Exception as error:
            reply = str(error) or type(error).__name__, None
        alarm(0)
        _send(replies, *reply)


if __name__ == "__main__":
    import eccodes

    _serve(*map(int, sys.argv[1:]))
