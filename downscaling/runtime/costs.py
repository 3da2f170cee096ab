"""The arithmetic and the memory that a program needs on one device, mostly read from its jaxpr without compiling."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from jax.extend import core
from jax.interpreters import partial_eval

# XLA fuses these into whatever reads them, or they are other views of the same memory.
_FREE = ("broadcast_in_dim", "iota", "reshape", "squeeze", "name", "stop_gradient")


def without_dead_code(closed: Any) -> Any:
    """Returns the jaxpr without the equations that no result depends on."""
    return partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)[0]


def flops(jaxpr: Any, platform: str) -> float:
    """Counts the operations of matrix products and convolutions. XLA's own count includes each loop only once."""
    return _nested_sum(_flops_of, jaxpr, platform)


def bytes_moved(jaxpr: Any, platform: str) -> float:
    """Returns an estimate of the bytes that a jaxpr reads from memory and writes to it.

    XLA fuses the operations between two products into about one pass. So each operand and each result of a product is
    written once and read once, and so is the state of a loop in each iteration.
    """
    return 2 * (size_of(variable.aval for variable in jaxpr.outvars) + _nested_sum(_bytes_of, jaxpr, platform))


def working_bytes(jaxpr: Any, platform: str) -> int:
    """Returns the peak bytes of the intermediate values, in program order. The arguments are not counted."""
    last_use = {id(v): number for number, equation in enumerate(jaxpr.eqns) for v in equation.invars}
    last_use |= {id(variable): len(jaxpr.eqns) for variable in jaxpr.outvars}
    live, held, peak = dict[int, int](), 0, 0
    for number, equation in enumerate(jaxpr.eqns):
        # A device holds only its own part of the results of a `shard_map`.
        local = equation.params["jaxpr"].outvars if equation.primitive.name == "shard_map" else equation.outvars
        results = () if equation.primitive.name in _FREE else zip(equation.outvars, local, strict=True)
        made = {id(variable): size_of([part.aval]) for variable, part in results if id(variable) in last_use}
        inside = max((working_bytes(inner, platform) for inner in _inner(equation, platform)), default=0)
        peak = max(peak, held + max(inside, sum(made.values())))
        live |= made
        held += sum(made.values()) - sum(live.pop(id(v), 0) for v in equation.invars if last_use[id(v)] == number)
    return peak


def compiled_bytes(program: Any) -> int:
    """Returns the memory that a compiled program needs on one device: its arguments and its intermediate values."""
    memory = program.memory_analysis()
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes


def size_of(arrays: Iterable[Any]) -> int:
    """Returns the total size of the arrays in bytes."""
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def _nested_sum(cost: Callable[[Any], float], jaxpr: Any, platform: str) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        inside = max((_nested_sum(cost, inner, platform) for inner in _inner(equation, platform)), default=0)
        total += (cost(equation) + inside) * (equation.params["length"] if equation.primitive.name == "scan" else 1)
    return total


def _flops_of(equation: Any) -> float:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in params["dimension_numbers"][0][0])
        return 2 * depth * equation.outvars[0].aval.size
    if name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        depth = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        return 2 * depth * equation.outvars[0].aval.size / math.prod(params["lhs_dilation"])
    return 0


def _bytes_of(equation: Any) -> float:
    if equation.primitive.name in ("dot_general", "conv_general_dilated", "fft"):
        return size_of(variable.aval for variable in (*equation.invars, *equation.outvars))
    if equation.primitive.name == "scan":  # Its other results are stacked, and so have one more axis than in its body.
        pairs = zip(equation.outvars, equation.params["jaxpr"].outvars, strict=True)
        return size_of(outer.aval for outer, inner in pairs if outer.aval.shape == inner.aval.shape)
    return 0


def _inner(equation: Any, platform: str) -> list[Any]:
    """Returns the jaxprs inside an equation. If there are several, the equation runs one of them."""
    inner = list(core.jaxprs_in_params(equation.params))
    if platforms := equation.params.get("branches_platforms"):
        return [next(one for one, names in zip(inner, platforms, strict=True) if names is None or platform in names)]
    return inner
