"""Runs `python -m downscaling COMMAND`, and the console script `downscaling`."""

import sys

from downscaling.cli.commands import main
from downscaling.cli.process import restart_with_huge_pages


def run() -> None:
    """Runs the command line of this process, and exits with its status."""
    restart_with_huge_pages("downscaling")
    sys.exit(main())


if __name__ == "__main__":
    run()
