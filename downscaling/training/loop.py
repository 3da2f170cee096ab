"""The training loop. It resumes, stops when it is asked to, and chooses the best checkpoint."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from downscaling.errors import Stopped
from downscaling.family import Batch, Trainer
from downscaling.forecasting.model import Model
from downscaling.runtime import cluster, costs, devices, sharding
from downscaling.runtime.progress import log, progress
from downscaling.settings import Settings, TrainSettings
from downscaling.training import checkpoints
from downscaling.training.examples import Examples, feed_batches
from downscaling.training.logs import Events, MetricsLog
from downscaling.training.validation import Validation
from verification.platforms import on_cpu

MOST_PICTURES = 10
UNPROFILED_STEPS = 3  # The first steps are slow, so the profile skips them.
MEMORY_ADVICE = (
    "Raise --config.train.microbatches, which changes only the rounding, or use more GPUs; or else lower "
    "--config.train.batch_size, --config.data.patch or --config.model.features."
)


class Choice(NamedTuple):
    step: int
    scores: checkpoints.Scores
    weights: Any


class Outputs(NamedTuple):
    checkpoints: Path
    metrics: Path
    tensorboard: Path


@dataclasses.dataclass
class _TrainingRun:
    trainer: Trainer
    validation: Validation
    store: checkpoints.Checkpoints
    metrics: MetricsLog
    events: Events | None
    settings: TrainSettings
    outputs: Outputs

    def take_steps(self, take_step: Any, state: Any, batches: Iterator[Batch], done: int, mesh: Mesh) -> None:
        steps, saves, profiled = self.settings.steps, self.saves, self.settings.profile_steps
        must_stop = _stop_vote(mesh)
        pictures = list(saves)[:: -math.ceil(len(saves) / MOST_PICTURES)]
        bar = progress(None, "Training", initial=done, total=steps, unit="step")
        with bar, contextlib.ExitStack() as profiler:
            for step in range(done + 1, steps + 1):
                if self.events and profiled and step == done + UNPROFILED_STEPS + 1:
                    profiler.enter_context(_profiled(self.outputs.tensorboard))
                start, batch = time.perf_counter(), next(batches)
                # Time spent on a batch is not lost if the devices are still busy with the step before.
                waited = {"seconds_waiting_for_data": (time.perf_counter() - start) * self.metrics.is_step_done()}
                state, metrics = take_step(state, batch)
                self.metrics.add(step, metrics | waited)
                if step == done + UNPROFILED_STEPS + profiled:
                    self.metrics.check()
                    profiler.close()
                self.store.check()
                if (is_last := must_stop()) or step in saves:
                    self.save(step, state)
                elif step % min(max(steps // 200, 1), 100) == 0:
                    self.metrics.write(step)
                if is_last:
                    cluster.by_leader(self.store.wait)
                    log.info("Saved step %d.", step)
                    raise Stopped
                if saves.get(step):
                    bar.set_postfix(self.validate(step, state), refresh=False)
                if step in pictures:
                    self.draw_examples(step, state)
                bar.update()
                if saves.get(step) and self.is_out_of_patience(step):
                    break
        self.store.wait()

    def is_out_of_patience(self, step: int) -> bool:
        """Returns whether training should end early at this step, which must have been validated."""
        patience = self.settings.patience
        if is_over := bool(patience) and step - (best := self.store.best_step()) >= patience:
            log.info("Ending at step %d, since none after %d was better. See --config.train.patience.", step, best)
        return is_over

    @property
    def saves(self) -> dict[int, bool]:
        return checkpoints.schedule(self.settings.steps, self.settings.checkpoints, self.settings.patience > 0)

    def save(self, step: int, state: Any) -> None:
        self.metrics.write(step)  # This raises if the step diverged, so a diverged state is never saved.
        self.store.save(step, lambda: jax.tree.map(np.array, checkpoints.without_keys(_local_copy(state))))

    def validate(self, step: int, state: Any) -> dict[str, float]:
        """Scores a step that has already been saved, so that a stop loses nothing: a resumed run validates it again."""
        with self.metrics.paused():
            start, scores = time.perf_counter(), self.validation.scores(_local_copy(self.trainer.weights(state)))
            self.metrics.amend(step, scores | {"seconds_validating": time.perf_counter() - start})
            self.store.set_scores(step, scores)
        return scores

    def draw_examples(self, step: int, state: Any) -> None:
        if self.events:
            with self.metrics.paused():
                for region, fields in self.validation.examples(_local_copy(self.trainer.weights(state))).items():
                    self.events.add_fields(step, f"observed_and_members/{region}", fields)


def train(
    trainer: Trainer,
    mesh: Mesh,
    examples: Examples,
    validation: Validation,
    settings: Settings,
    outputs: Outputs,
    first_weights: Any = None,
) -> Choice:
    """Trains from the latest checkpoint to `train.steps`, and returns the weights that did best in validation."""
    steps, feed = settings.train.steps, sharding.Feed(mesh, (trainer.batches_per_step, settings.train.batch_size))
    like = jax.eval_shape(trainer.initialize, jax.random.key(0))

    with devices.explaining_failures(MEMORY_ADVICE), devices.compiling_together(), contextlib.ExitStack() as stack:
        plain = jax.eval_shape(checkpoints.without_keys, like)
        opened = checkpoints.open_checkpoints(outputs.checkpoints, plain, settings.train.decibel_cost)
        store = stack.enter_context(opened)
        done, state, scores = store.latest()
        kind, processes = mesh.devices.flat[0].device_kind, cluster.process_count()
        log.info("Training from step %d to %d. Devices: %d %s. Processes: %d.", done, steps, mesh.size, kind, processes)
        take_step, step_flops, step_bytes = _compile(trainer, feed, like, validation.model)
        if done:
            state = checkpoints.with_keys(sharding.from_host(state, mesh), like)
        else:
            initialize = sharding.compile_initializer(functools.partial(_first_state, trainer), mesh)
            state = initialize(settings.seed, first_weights)
        events = Events(outputs.tensorboard, done) if cluster.is_leader() else None
        stack.callback(events.close if events else lambda: None)
        metrics = MetricsLog(outputs.metrics, events, done, step_flops)
        run = _TrainingRun(trainer, validation, store, metrics, events, settings.train, outputs)
        if run.saves.get(done) and scores is None:
            scores = run.validate(done, state)
        if done < steps and not (scores and run.is_out_of_patience(done)):
            batches = feed_batches(examples, feed, settings.seed, done, step_bytes)
            cluster.gather(None)  # Compile times differ, and the first collective waits only half a minute.
            with contextlib.closing(batches), cluster.deferring_stops():
                run.take_steps(take_step, state, batches, done, mesh)
        del state
        best, state, scores = store.best()
    weights = trainer.weights(state)
    return Choice(best, scores or validation.scores(weights), weights)


def _first_state(trainer: Trainer, seed: jax.Array, weights: Any) -> Any:
    state = trainer.initialize(jax.random.key(seed))
    return state if weights is None else trainer.with_weights(state, weights)


def _compile(trainer: Trainer, feed: sharding.Feed, like: Any, model: Model) -> tuple[Any, float, int]:
    """Returns the compiled step, and its floating-point operations and bytes of memory on one device."""
    batch = sharding.abstract_batch(model.layout, feed.slots.shape, model.family.takes_cells(model.architecture))
    traced = sharding.compile_step(trainer.step, feed).trace(like, batch)
    compiled = traced.lower().compile()
    devices.release_memory()
    size = costs.compiled_bytes(compiled)
    if on_cpu():
        devices.require_memory(len(feed.mesh.local_devices) * size, "A step of training", MEMORY_ADVICE)
    return compiled, costs.flops(costs.without_dead_code(traced.jaxpr), jax.default_backend()), size


def _profiled(folder: Path) -> contextlib.AbstractContextManager[Any]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # That tracer can crash the process if a thread, such as a save's, outlives it.
    return jax.profiler.trace(folder, profiler_options=options)


def _stop_vote(mesh: Mesh) -> Callable[[], bool]:
    """Returns a function to call once per step, which says whether any process must stop.

    All processes get the same answer. It comes one step late, so that none has to wait.
    """
    if cluster.process_count() == 1:
        return cluster.stop_is_requested
    tally = jax.jit(jnp.any, out_shardings=sharding.replicated(mesh))
    cast = functools.partial(jax.make_array_from_process_local_data, jax.NamedSharding(mesh, jax.P(sharding.AXIS)))

    def votes() -> Iterator[bool]:
        earlier = False
        while True:
            latest = tally(cast(np.full(len(mesh.local_devices), cluster.stop_is_requested())))
            yield bool(earlier)
            earlier = latest

    return functools.partial(next, votes())


def _local_copy(tree: Any) -> Any:
    return jax.tree.map(lambda a: a.addressable_data(0), tree)
