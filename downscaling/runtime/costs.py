"""What a traced program asks of one device, read from its jaxpr without compiling it."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from jax.extend import core
from jax.interpreters import partial_eval

# XLA fuses these into whatever reads them, or they are other views of the same memory.
_FREE = ("broadcast_in_dim", "iota", "reshape", "squeeze", "name", "stop_gradient")


def live_part(closed: Any) -> Any:
    """The jaxpr without what no result depends on."""
    return partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)[0]


def flops(jaxpr: Any, platform: str) -> float:
    """Of matrix products and convolutions. XLA's own count takes each loop once, however long it runs."""
    return _total(_flops_of, jaxpr, platform)


def bytes_moved(jaxpr: Any, platform: str) -> float:
    """Returns an estimate of the bytes that it reads from memory and writes to it.

    XLA fuses the operations between two products into about one pass. So each operand and each result of a product is
    written once and read once, and so is the state of a loop in each turn.
    """
    return 2 * (size_of(variable.aval for variable in jaxpr.outvars) + _total(_bytes_of, jaxpr, platform))


def working_bytes(jaxpr: Any, platform: str) -> int:
    """The most that its intermediate values hold at once, in program order. Its arguments are not counted."""
    last_use = {id(v): number for number, equation in enumerate(jaxpr.eqns) for v in equation.invars}
    last_use |= {id(variable): len(jaxpr.eqns) for variable in jaxpr.outvars}
    live, held, peak = dict[int, int](), 0, 0
    for number, equation in enumerate(jaxpr.eqns):
        # Of what a `shard_map` gives, a device has only its own part.
        local = equation.params["jaxpr"].outvars if equation.primitive.name == "shard_map" else equation.outvars
        made = {
            id(v): size_of([part.aval]) for v, part in zip(equation.outvars, local, strict=True) if id(v) in last_use
        }
        made = {} if equation.primitive.name in _FREE else made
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
    """In bytes."""
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def _total(cost: Callable[[Any], float], jaxpr: Any, platform: str) -> float:
    """Returns the sum of the `cost` of all equations, at any depth and in each turn of a loop."""
    total = 0.0
    for equation in jaxpr.eqns:
        inside = max((_total(cost, inner, platform) for inner in _inner(equation, platform)), default=0)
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
    """The programs that an equation runs one of."""
    inner = list(core.jaxprs_in_params(equation.params))
    if platforms := equation.params.get("branches_platforms"):
        return [next(one for one, names in zip(inner, platforms, strict=True) if names is None or platform in names)]
    return inner
