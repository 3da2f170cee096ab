"""The kind of device that code is traced for. It chooses among methods that give the same result."""

import contextlib

import jax

_planned = jax.make_user_context("")  # JAX traces a function anew when this changes.


def target_platform() -> str:
    """Returns "cpu", or the name of an accelerator's platform."""
    return _planned.value or jax.default_backend()


def on_cpu() -> bool:
    """Returns whether code is being traced for a CPU. A wrong answer costs only time."""
    return target_platform() == "cpu"


def planning_for(platform: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which this thread traces for another platform, such as "cuda" on a machine with no GPU."""
    return _planned(platform)
