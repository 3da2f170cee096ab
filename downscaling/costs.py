"""What a traced program asks of one device, read from its jaxpr without compiling it."""

import math
from collections.abc import Iterable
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
    total = 0.0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in params["dimension_numbers"][0][0])
            total += 2 * depth * equation.outvars[0].aval.size
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            depth = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
            total += 2 * depth * equation.outvars[0].aval.size / math.prod(params["lhs_dilation"])
        else:
            each = max((flops(inner, platform) for inner in _inner(equation, platform)), default=0)
            total += each * (params["length"] if name == "scan" else 1)
    return total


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


def size_of(arrays: Iterable[Any]) -> int:
    """In bytes."""
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def _inner(equation: Any, platform: str) -> list[Any]:
    """The programs that an equation runs one of."""
    inner = list(core.jaxprs_in_params(equation.params))
    if platforms := equation.params.get("branches_platforms"):
        return [next(one for one, names in zip(inner, platforms, strict=True) if names is None or platform in names)]
    return inner
