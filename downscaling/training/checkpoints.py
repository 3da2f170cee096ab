"""Orbax checkpoints: the latest, to resume from, and the best, to become the model."""

import math
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies

from downscaling import files
from downscaling.errors import InputError

SCORE = "validation_crps"


def schedule(steps: int, count: int) -> dict[int, bool]:
    """The `count` evenly spaced steps to save at, and whether each is in the last third, where they are validated."""
    return {math.ceil(n * steps / count): n > count - max(1, count // 3) for n in range(1, count + 1)}


def open_checkpoints(folder: Path) -> ocp.CheckpointManager:
    """Saving goes on in the background; leaving the manager's `with` block waits for it."""

    def score(metrics: dict[str, float]) -> float:
        return metrics[SCORE]

    best = policies.BestN(get_metric_fn=score, n=1, reverse=True, keep_checkpoints_without_metrics=False)
    options = ocp.CheckpointManagerOptions(
        best_fn=score,
        best_mode="min",
        preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(1), best]),
        cleanup_tmp_directories=True,
    )
    return ocp.CheckpointManager(folder.resolve(), options=options, metadata={"format_version": files.FORMAT_VERSION})


def save(manager: ocp.CheckpointManager, step: int, state: Any, score: float | None) -> None:
    manager.save(step, args=ocp.args.StandardSave(state), metrics=None if score is None else {SCORE: score})


def restore(manager: ocp.CheckpointManager, step: int, like: Any) -> Any:
    """`like` has the shapes and the shardings to restore into, whichever devices wrote the checkpoint."""
    try:
        return manager.restore(step, args=ocp.args.StandardRestore(like))
    except Exception as error:  # Orbax passes on whatever its storage layers raise.
        raise InputError(
            f"Cannot read the checkpoint {manager.directory / str(step)} ({type(error).__name__}). Restore it from a "
            "backup, or delete that folder to go on from an earlier checkpoint or the start."
        ) from error
