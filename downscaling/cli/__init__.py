"""The commands. They parse arguments, make every process-wide setting, and call the library."""

from downscaling.cli.model_command import main

__all__ = ["main"]
