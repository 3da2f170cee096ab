"""Trains, resumes, and chooses the checkpoint."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from downscaling.data.examples import Examples
from downscaling.family import Batch, Trainer
from downscaling.mesh import compile_initializer, compile_step
from downscaling.progress import log, progress
from downscaling.settings import Settings
from downscaling.training import checkpoints
from downscaling.training.metrics import MetricsLog


class Choice(NamedTuple):
    step: int
    score: float
    weights: Any


def train(
    trainer: Trainer,
    mesh: Mesh,
    examples: Examples,
    validate: Callable[[Any], float],
    settings: Settings,
    *,
    checkpoint_folder: Path,
    log_path: Path,
) -> Choice:
    """Goes on from the latest checkpoint to `train.steps`, and gives the weights with the least `validate(weights)`."""
    steps, batch_size = settings.train.steps, settings.train.batch_size
    saves, log_every = checkpoints.schedule(steps, settings.train.checkpoints), min(max(steps // 200, 1), 100)
    take_step = compile_step(trainer.step, mesh, batch_size)
    initialize, key = compile_initializer(trainer.initialize, mesh), jax.random.key(settings.seed)
    like = initialize.eval_shape(key)

    with checkpoints.open_checkpoints(checkpoint_folder) as manager:
        done = manager.latest_step() or 0
        log.info("Training from step %d to %d on %d %s.", done, steps, mesh.size, mesh.devices.flat[0].device_kind)
        state = checkpoints.restore(manager, done, like) if done else initialize(key)
        metrics_log = MetricsLog(log_path, done)
        batches = iter(examples.batches((trainer.batches_per_step, batch_size), settings.seed, done))
        with contextlib.closing(batches), progress(None, "Training", initial=done, total=steps, unit="step") as bar:
            for step, batch in zip(range(done + 1, steps + 1), batches, strict=False):
                state, metrics = take_step(state, Batch(batch.predictors, batch.static, batch.target))
                metrics_log.add(step, metrics)
                scores = {}
                if saves.get(step):
                    metrics_log.check()
                    scores[checkpoints.SCORE] = validate(trainer.weights(state))
                    bar.set_postfix(scores, refresh=False)
                if step in saves or step % log_every == 0:
                    metrics_log.write(step, **scores)  # It raises if this step diverged, so that is never saved.
                if step in saves:
                    checkpoints.save(manager, step, state, scores.get(checkpoints.SCORE))
                bar.update()
        del state
        manager.wait_until_finished()
        best = manager.best_step() or steps  # None has a score if `train.steps` was lowered to an early checkpoint.
        weights = trainer.weights(checkpoints.restore(manager, best, like))
    return Choice(best, validate(weights), weights)
