"""Trains the diffusion emulator, samples from it, scores it and reports: `python -m diffusion_jax.main --help`."""

import sys
from collections.abc import Sequence

from diffusion_jax.family import DIFFUSION
from downscaling import cli
from downscaling.cli.process import restart_with_huge_pages


def main(argv: Sequence[str] | None = None) -> int:
    return cli.main(DIFFUSION, "python -m diffusion_jax.main", argv)


if __name__ == "__main__":
    restart_with_huge_pages("diffusion_jax.main")
    sys.exit(main())
