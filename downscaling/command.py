"""What every command does: it logs to the terminal, and shows a failure that the user can mend as one paragraph."""

import argparse
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from downscaling.errors import Diverged, InputError
from downscaling.progress import log


def run_command(command: Callable[[], None]) -> int:
    """Gives the exit status."""
    handler = logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of each checkpoint that is saved with no score.
    try:
        command()
    except (InputError, Diverged, OSError) as error:
        print("Error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. Run the same command to go on.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
    return 0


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


def user_path(text: str) -> Path:
    return Path(text).expanduser()  # A shell leaves a ~ alone after an equals sign.
