"""Runs `python -m benchmarks.acceptance [--small] [--json FILE]`. `docs/gpu.md` explains the figures."""

import argparse
import json
import os
import sys
from pathlib import Path

import jax

from benchmarks.acceptance import arithmetic, device, networks, scores
from benchmarks.acceptance.stages import FULL, SMALL, Bench, Stage, run_stages

STAGES = (
    Stage("device", device.device, 30),
    Stage("convolutions", device.convolutions, 10),
    Stage("scores", scores.scores, 15),
    Stage("cgan_step", networks.cgan_step, 30),
    Stage("tapered_step", networks.tapered_step, 20),
    Stage("diffusion", networks.diffusion, 40),
    Stage("members", networks.members, 25),
    Stage("arithmetic", arithmetic.arithmetic, 10, needs=("cgan_step", "tapered_step")),
    Stage("repeatability", arithmetic.repeatability, 10, needs=("tapered_step",)),
)


def main() -> int:
    names = [stage.name for stage in STAGES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.acceptance", description="Checks and times a GPU.")
    parser.add_argument("--small", action="store_true", help="Run the same code on tiny networks, which a CPU can do.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Write a JSON list, with a row for each stage.")
    parser.add_argument(
        "--only", metavar="STAGE", nargs="+", choices=names[1:], help="Run only these stages, and those that they need."
    )
    arguments = parser.parse_args()
    if jax.default_backend() == "cpu" and not arguments.small:
        parser.error("JAX finds no GPU. Install 'jax[cuda13]' and check the driver with nvidia-smi, or add --small")

    jax.config.update("jax_disable_most_optimizations", arguments.small)  # Compiling takes nearly all its time.
    rows = list[dict]()

    def save() -> None:
        if arguments.json:
            partial = arguments.json.with_name(f".{arguments.json.name}.partial")
            partial.write_text(json.dumps(rows, indent=2) + "\n")
            partial.replace(arguments.json)

    try:
        save()
    except OSError as error:
        parser.error(f"cannot write {arguments.json} ({error.strerror}). Name a file in a folder that exists")
    asked = [stage for stage in STAGES if stage.name in (arguments.only or names)]
    wanted = {names[0], *(name for stage in asked for name in (stage.name, *stage.needs))}
    chosen = [stage for stage in STAGES if stage.name in wanted]
    for row in run_stages(chosen, Bench(SMALL if arguments.small else FULL)):
        rows.append(row)
        print(json.dumps(row), flush=True)
        save()
    failed = [row["stage"] for row in rows if not row["passed"]]
    print(f"These stages failed: {', '.join(failed)}." if failed else "All stages passed.", file=sys.stderr, flush=True)
    return bool(failed)


if __name__ == "__main__":
    os._exit(main())  # A stage that has missed its deadline may still be running, and cannot be interrupted.
