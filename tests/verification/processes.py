import os
import subprocess
import sys

from tests.helpers import ROOT

# Collecting garbage, noting tracebacks and compiling in parts would take a quarter of the time.
PRELUDE = "import gc; gc.set_threshold(100_000)"
QUICK = {"JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0", "JAX_PLATFORMS": "cpu"}


def code_to_call(function):
    return f"{PRELUDE}; import {function.__module__} as tests; tests.{function.__name__}()"


def on_devices(count, function):
    """Calls it in a new process, since the number of devices is fixed when JAX starts."""
    flags = os.environ["XLA_FLAGS"] + " --xla_cpu_parallel_codegen_split_count=1"
    environment = os.environ | QUICK | {"JAX_NUM_CPU_DEVICES": str(count), "XLA_FLAGS": flags}
    subprocess.run([sys.executable, "-c", code_to_call(function)], check=True, cwd=ROOT, env=environment)
