"""Runs `python -m benchmarks [--json FILE] [NAME...]`. `docs/performance.md` explains the columns."""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks import (
    batches,
    chunking,
    commands,
    compiled_for_gpu,
    evaluation,
    layers,
    networks,
    preparation,
    scores,
    writing,
)
from downscaling.cli.process import restart_with_huge_pages

GROUPS = {
    "networks": networks,
    "layers": layers,
    "commands": commands,
    "scores": scores,
    "preparation": preparation,
    "batches": batches,
    "writing": writing,
    "chunking": chunking,
    "evaluation": evaluation,
    "compiled_for_gpu": compiled_for_gpu,
}


def main() -> None:
    names = [*GROUPS, *(name for group in GROUPS.values() for name in group.NAMES)]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Times the networks, the scores and whole commands."
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Run only these (default: all): {', '.join(names)}.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Also write the results to this JSON file.")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in names]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(names)}")

    rows = []
    for title, group in GROUPS.items():
        chosen = [name for name in group.NAMES if not arguments.names or {name, title} & set(arguments.names)]
        if chosen:
            _print_row(title, group.COLUMNS, group.COLUMNS)
        for name in chosen:
            # Each benchmark gets a new process, so that its peak memory and its first call are its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                for row in process.submit(group.measure, name).result():
                    rows.append({"name": name, "efficiency": None} | row)
                    _print_row(rows[-1]["name"], [row[column] for column in group.COLUMNS], group.COLUMNS)
    # This comes last, or this process would hold the accelerator's memory during the benchmarks.
    device = jax.local_devices()[0].device_kind
    print(f"The device was {device}.")
    if arguments.json:
        arguments.json.write_text(json.dumps([row | {"device": device} for row in rows], indent=2) + "\n")


def _print_row(name: str, cells: Any, columns: tuple[str, ...]) -> None:
    texts = (f"{cell:.3f}" if isinstance(cell, float) else "-" if cell is None else str(cell) for cell in cells)
    aligned = (text.rjust(max(len(column), 12)) for text, column in zip(texts, columns, strict=True))
    print(name.ljust(25), *aligned, flush=True)


if __name__ == "__main__":
    restart_with_huge_pages("benchmarks")
    main()
