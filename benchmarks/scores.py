"""Times each score against the fastest installed peer, on the same random rain."""

import contextlib
import functools
import io
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import verification
from benchmarks.peers import BLOCK, PEERS, THRESHOLD, WINDOW, TooLarge
from benchmarks.timing import median_seconds, peak_gib, seconds

# Each size is a number of members and a side. They are in the order of the memory that they need.
SIZES = ((5, 94), (50, 94), (1000, 94), (5, 940), (50, 940), (1000, 300))
COLUMNS = ("size", "first_call_seconds", "peak_gib", "ms", "numpy_ms", "peer_ms", "speedup", "numpy_speedup", "peer")
OPTIONS: dict[str, dict[str, Any]] = {
    "threshold_weighted_crps": {"threshold": THRESHOLD},
    "pooled_crps": {"size": 4},
    "brier": {"threshold": THRESHOLD},
    "reliability": {"threshold": THRESHOLD},
    "roc": {"threshold": THRESHOLD},
    "fss": {"threshold": THRESHOLD, "window": WINDOW},
    "ensemble_fss": {"threshold": THRESHOLD, "window": WINDOW, "method": "members"},
    "scorecard": {"thresholds": [THRESHOLD], "windows": [WINDOW], "block": BLOCK},
}
NAMES = tuple(PEERS)


def measure(name: str) -> list[dict[str, Any]]:
    """Returns a row for each size. The peers run last, so that their memory is not counted."""
    sizes = [size for size in SIZES if name != "fss" or size[0] == 5]  # The FSS takes no ensemble.
    rows = [_measure_ours(name, *size) for size in sizes]
    for row, size in zip(rows, sizes, strict=True):
        ensemble, obs = random_rain(*size)
        times = {peer: _peer_ms(functools.partial(score, ensemble, obs)) for peer, score in PEERS[name].items()}
        if found := {peer: ms for peer, ms in times.items() if ms}:
            peer = min(found, key=found.__getitem__)
            row |= {"peer": peer, "peer_ms": found[peer]}
            row |= {"speedup": found[peer] / row["ms"], "numpy_speedup": found[peer] / row["numpy_ms"]}
    return rows


def _measure_ours(name: str, members: int, side: int) -> dict[str, Any]:
    score = functools.partial(getattr(verification, name), **OPTIONS.get(name, {}))
    ensemble, obs = random_rain(members, side)
    arrays = {"rapsd": (ensemble,), "quantiles": (ensemble,), "fss": (ensemble[0], obs)}.get(name, (ensemble, obs))
    row: dict[str, Any] = dict.fromkeys(COLUMNS) | {"size": f"{'' if name == 'fss' else f'{members}x'}{side}x{side}"}
    row |= {"first_call_seconds": seconds(lambda: score(*arrays)), "numpy_ms": _ms(lambda: score(*arrays))}
    on_device = jax.device_put(arrays)
    seconds(lambda: score(*on_device))  # It may be compiled again.
    return row | {"ms": _ms(lambda: score(*on_device)), "peak_gib": peak_gib()}


def _peer_ms(work: Callable[[], Any]) -> float | None:
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # pysteps prints a message when it is imported.
            work()
    except (ImportError, TooLarge):
        return None
    return _ms(work)


def _ms(work: Callable[[], Any]) -> float:
    # The first few calls may each have to fault in fresh memory.
    return 1000 * median_seconds(work, at_least=min(max(0.4, 4 * seconds(work)), 2.5))


def random_rain(members: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns random members and observations, in which half of the values are dry."""
    rng = np.random.default_rng(0)
    ensemble, obs = (rng.standard_normal(shape, np.float32) for shape in ((members, side, side), (side, side)))
    return np.maximum(3 * ensemble, 0, out=ensemble), np.maximum(3 * obs, 0)
