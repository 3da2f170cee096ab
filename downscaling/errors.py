"""Failures that the user can mend. Commands print them as one paragraph, with no traceback."""


class InputError(ValueError):
    """A file, setting or argument that cannot be used. The message names it, the cause and the remedy."""


class Diverged(RuntimeError):
    """A network has produced values that are not finite."""
