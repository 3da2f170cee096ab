"""Runs a test's function in a process of its own."""

import os
import subprocess
import sys

from tests.helpers import ROOT

PRELUDE = "import gc; gc.set_threshold(100_000)"


def code_to_call(function):
    return f"{PRELUDE}; import {function.__module__} as tests; tests.{function.__name__}()"


def on_devices(count, function):
    """Calls it in a new process, since the number of devices is fixed when JAX starts."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}
    subprocess.run([sys.executable, "-c", code_to_call(function)], check=True, cwd=ROOT, env=environment)
