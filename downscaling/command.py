"""What every command does: it logs to the terminal, and shows a failure that the user can mend as one paragraph."""

import argparse
import errno
import gc
import glob
import logging
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from downscaling import cluster, stopping
from downscaling.errors import Diverged, InputError, PeerFailed, Stopped
from downscaling.progress import log
from downscaling.settings import comma_separated

STOPPED = 75  # The exit status after SIGTERM or SIGUSR1. It is EX_TEMPFAIL, "try again".


def run_command(command: Callable[[], None]) -> int:
    """Gives the exit status."""
    gc.set_threshold(100_000)  # Imports and tracing make millions of objects that last, and little garbage.
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: cluster.is_leader())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of how it restores arrays.
    try:
        with stopping.listening():
            status, error = _outcome(command)
            if status and cluster.process_count() > 1:
                cluster.leave(error)
                sys.stdout.flush()
                os._exit(status)  # JAX would wait minutes for the others to finish too.
    finally:
        log.removeHandler(handler)
    return status


def _outcome(command: Callable[[], None]) -> tuple[int, str]:
    """The exit status and any error, which it has shown."""
    try:
        command()
    except (Exception, KeyboardInterrupt, Stopped) as error:
        if stopping.is_asked() or not isinstance(error, Exception):  # Workers and peers get the signal too, and end.
            log.info("Stopped. Run the same command to go on.")
            return (130 if isinstance(error, KeyboardInterrupt) else STOPPED), ""
        if not isinstance(error, InputError | Diverged | PeerFailed | OSError | MemoryError):
            if cluster.process_count() == 1:
                raise
            traceback.print_exc()
        message = " ".join(str(error).split())
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            message = f"The disk is full ({message}). Make room, and run the same command to go on."
        if isinstance(error, MemoryError):
            message = f"The memory is full ({message}). Use fewer members or a smaller area, or a larger machine."
        print("Error:", message, file=sys.stderr, flush=True)
        return 1, message or repr(error)
    return 0, ""


def parse_with_overrides(
    parser: argparse.ArgumentParser, owners: Sequence[argparse.ArgumentParser], argv: Sequence[str] | None
) -> tuple[argparse.Namespace, dict[str, str]]:
    """The arguments, and the text of each `--config.NAME` by its name. `owners` are the parsers that take those."""
    argv = sys.argv[1:] if argv is None else argv
    for flag in dict.fromkeys(word.partition("=")[0] for word in argv if word.startswith("--config.")):
        for owner in owners:
            owner.add_argument(flag, dest=flag, help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    flags = vars(arguments).items()
    return arguments, {flag.removeprefix("--config."): text for flag, text in flags if flag.startswith("--config.")}


def add_no_scores(parser: argparse.ArgumentParser) -> None:
    """Adds the option that lets a cluster's job give up its GPUs before the scoring, which has little use for them."""
    about = (
        "end once the forecasts are drawn, and remove any scores that may be out of date. "
        "The same command without this option then scores them, on any machine"
    )
    parser.add_argument("--no-scores", dest="scores", action="store_false", help=about)


def user_path(text: str) -> Path:
    return Path(text).expanduser()  # A shell leaves a ~ alone after an equals sign.


def expanded(paths: str) -> list[str]:
    """Paths separated by commas, with the matches of each pattern in its place. A shell leaves those alone too."""
    found = []
    for text in [paths] if paths and os.path.exists(paths) else comma_separated(paths):  # noqa: PTH110
        matches = [] if user_path(text).exists() else glob.glob(str(user_path(text)))  # noqa: PTH207
        found += sorted(matches) or [text]
    return found


def whole_number(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more: got {text!r}")
    return int(text)
