"""Trains the cGAN, forecasts with it, scores it and reports: `python -m cgan_jax.main --help`."""

import sys
from collections.abc import Sequence

from cgan_jax.family import CGAN
from downscaling import cli
from downscaling.cli.process import restart_with_huge_pages


def main(argv: Sequence[str] | None = None) -> int:
    return cli.main(CGAN, "python -m cgan_jax.main", argv)


if __name__ == "__main__":
    restart_with_huge_pages("cgan_jax.main")
    sys.exit(main())
