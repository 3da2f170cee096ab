"""`python -m benchmarks [--json FILE] [NAME...]`: see `docs/performance.md` for what the columns mean."""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.cases import CASES
from benchmarks.timing import COLUMNS, measure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Times the networks at the paper's size.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows there")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CASES]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(CASES)}")

    print("name".ljust(14), *(column.rjust(18) for column in COLUMNS), " device")
    rows = []
    for name in arguments.names or CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # For a peak memory of its own.
            row = {"name": name} | process.submit(measure, CASES[name]).result()
        rows.append(row)
        print(name.ljust(14), *(f"{row[column]:18.3f}" for column in COLUMNS), "", row["device"], flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
