"""Failures that the user can correct. A command prints them as one paragraph, with no traceback."""

import contextlib
import re
from collections.abc import Iterator

# An option of a command, with any value. Punctuation that ends a sentence or a clause is not part of the value.
_OPTION = re.compile(r"--(config\.)?(\w+(?:\.\w+)?)(?:=('[^']*'|\S*[^\s.,;:)]))?")


class InputError(ValueError):
    """A file, setting or argument that cannot be used. The message names it, the cause and the remedy."""


class Diverged(RuntimeError):
    """A network has produced values that are not finite."""


class PeerFailed(RuntimeError):
    """Another process of the job has ended with an error, or has died."""


class Stopped(BaseException):
    """The job was asked to stop, and can be resumed. Like `KeyboardInterrupt`, it is not caught by accident."""


@contextlib.contextmanager
def in_python_terms(*keywords: str) -> Iterator[None]:
    """Rewrites the options that an error suggests, from a command's form to that of a Python function.

    `--config.train.steps=9` becomes `overrides={"train.steps": "9"}`. An option that is among `keywords`, or whose
    section is, becomes a keyword argument: with "inputs", `--config.inputs.leads=6` becomes `leads="6"`.
    """

    def rewritten(match: re.Match[str]) -> str:
        is_field, name, value = match[1], match[2], (match[3] or "").strip("'")
        text = value if re.fullmatch(r"[\d.]+|N", value) else f'"{value}"' if value else "..."
        if name in keywords or name.partition(".")[0] in keywords:
            return f"{name.rpartition('.')[2]}={text}"
        return f'overrides={{"{name}": {text}}}' if is_field else match[0]

    try:
        yield
    except (InputError, Diverged) as error:
        kind = InputError if isinstance(error, InputError) else Diverged
        message = re.sub(r"(?<!-)config\.(\w+)\.", lambda m: "" if m[1] in keywords else m[0], str(error))
        raise kind(_OPTION.sub(rewritten, message)).with_traceback(error.__traceback__) from error.__cause__
