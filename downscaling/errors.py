"""Failures that the user can mend. Commands print them as one paragraph, with no traceback."""


class InputError(ValueError):
    """A file, setting or argument that cannot be used. The message names it, the cause and the remedy."""


class Diverged(RuntimeError):
    """A network has produced values that are not finite."""


class PeerFailed(RuntimeError):
    """Another process of the job has ended with an error, or has died."""


class Stopped(BaseException):
    """The job was asked to stop, and can go on later. Like `KeyboardInterrupt`, it is not to be caught by accident."""
