"""Counts the work in the text of a program that XLA has optimised for a GPU. Each iteration of a loop counts."""

import math
import re
from collections import Counter
from typing import NamedTuple

# These operations only name or view memory, or wait for an operation that was counted at its start.
_NO_LAUNCH = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "add-dependency",
    "opt-barrier",
}
_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
_READS_A_PART = {"slice", "dynamic-slice", "gather"}
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_CALLEES = r"(?:body|calls|to_apply|true_computation|false_computation)=%([^\s,]+)|branch_computations={(.*?)}"


class Instruction(NamedTuple):
    operation: str
    size: int  # This is the size of its result, in bytes.
    operands: list[str]
    callees: list[str]
    iterations: int


Computation = dict[str, Instruction]


def count_work(text: str) -> Counter[str]:
    """Returns the numbers of `launches`, `collectives` and `conditionals`, and the `bytes` read and written.

    A call of cuDNN or cuBLAS counts as one launch. A loop of unknown length counts once, and a conditional counts as
    the branch that moves the most bytes.
    """
    computations, entry = _parse(text)

    def total(name: str) -> Counter[str]:
        work, computation = Counter[str](), computations[name]
        for one in computation.values():
            if one.operation in ("while", "call", "async-start", "conditional"):
                inner = max(map(total, one.callees), key=lambda found: found["bytes"])
                work += {key: one.iterations * value for key, value in inner.items()}  # type: ignore[arg-type]
                work["conditionals"] += one.operation == "conditional"
            elif one.operation not in _NO_LAUNCH and not one.operation.endswith("-done"):
                sizes = [computation[operand].size for operand in one.operands]
                is_fusion = one.operation == "fusion"
                work["bytes"] += (
                    _fused_bytes(computations[one.callees[0]], one.size) if is_fusion else one.size + sum(sizes)
                )
                work["launches"] += 1
                work["collectives"] += one.operation.startswith(_COLLECTIVES)
        return work

    return total(entry)


def _fused_bytes(fusion: Computation, result_size: int) -> int:
    """Returns the bytes that a fusion moves. It reads only what it slices, and writes only what it updates in place."""

    def read_of(name: str) -> int:
        parts = []
        for user_name, user in fusion.items():
            if name not in user.operands:
                continue
            if user.operation == "bitcast":
                parts.append(read_of(user_name))
            elif user.operands[0] != name or user.operation != "dynamic-update-slice":
                parts.append(
                    user.size if user.operands[0] == name and user.operation in _READS_A_PART else fusion[name].size
                )
        return min(sum(parts), fusion[name].size)

    updates = [one for one in fusion.values() if one.operation == "dynamic-update-slice"]
    written = result_size - sum(one.size - fusion[one.operands[1]].size for one in updates)
    return max(written, 0) + sum(read_of(name) for name, one in fusion.items() if one.operation == "parameter")


def _parse(text: str) -> tuple[dict[str, Computation], str]:
    """Returns each computation by its name, and the name of the first to run."""
    computations, current, entry = dict[str, Computation](), Computation(), ""
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) .*{$", line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif found := _INSTRUCTION.match(line):
            name, shape, operation, operands, attributes = found.groups("")
            callees = [
                n for one, some in re.findall(_CALLEES, attributes) for n in re.findall(r"[^%\s,]+", one or some)
            ]
            iterations = re.search(r'"known_trip_count":{"n":"(\d+)"', attributes)
            operand_names = re.findall(r"%([^\s,]+)", operands)
            current[name] = Instruction(
                operation, _size(shape), operand_names, callees, int(iterations[1]) if iterations else 1
            )
    return computations, entry


def _size(shape: str) -> int:
    """Returns the bytes of an array or a tuple. A library's call also lists its workspace, `u8[n]` or `s8[n]`."""
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", re.sub(r", [su]8\[\d+\]\{0\}\)$", "", shape))
    return sum(int(bits or 8) // 8 * math.prod(map(int, filter(None, sides.split(",")))) for bits, sides in arrays)
