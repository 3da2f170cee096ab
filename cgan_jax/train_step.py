"""One step of training: any updates of the critic, then one of the generator."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from cgan_jax import losses
from cgan_jax.adversary import Adversary, CriticInputs, Metrics
from cgan_jax.generators import Published, Tapered
from cgan_jax.networks import Critic
from cgan_jax.settings import LossSettings, ModelSettings, OptimizerSettings
from downscaling.family import Batch, Layout
from downscaling.layers.precision import compute_dtype, matmul_precision
from downscaling.runtime.sharding import spread
from downscaling.training.updates import updated_average, warmup_factor


class Learner(NamedTuple):
    params: Any
    optimizer: Any


class State(NamedTuple):
    step: jax.Array
    key: jax.Array  # The key never changes. Each step folds in its own number.
    generator: Learner
    critic: Any  # This is a `Learner`, or None if there is no critic.
    average: Any  # This is the moving average of the generator's parameters.


@dataclasses.dataclass(frozen=True)
class Trainer:
    """The cGAN as a `downscaling.family.Trainer`."""

    layout: Layout
    mesh: Mesh
    precision: str
    model: ModelSettings
    loss: LossSettings
    optimizer: OptimizerSettings
    microbatches: int = 1

    @property
    def generator(self) -> Published | Tapered:
        kind = Tapered if self.model.is_tapered else Published
        return kind(self.layout, self.model, compute_dtype(self.precision), self.mesh, self.microbatches)

    @property
    def adversary(self) -> Adversary:
        critic = Critic(self.layout, self.model.critic_features, compute_dtype(self.precision))
        return Adversary(critic, self.loss.penalty_weight, self.mesh, self.microbatches)

    @property
    def batches_per_step(self) -> int:
        return self.optimizer.critic_updates + 1

    def initialize(self, key: jax.Array) -> State:
        generator_key, critic_key, key = jax.random.split(key, 3)
        coarse, fine = (1, 2, 2), (1, 2 * self.layout.factor, 2 * self.layout.factor)
        inputs = jnp.zeros((*coarse, self.layout.predictors)), jnp.zeros((*fine, self.layout.static))
        generator, critic = self._learner(self.generator.initialize(generator_key, *inputs)), None
        if self.optimizer.critic_updates:
            critic = self._learner(self.adversary.critic.init(critic_key, *inputs, jnp.zeros((*fine, 1))))
        return State(jnp.zeros((), jnp.int32), key, generator, critic, average=generator.params)

    def weights(self, state: State) -> Any:
        return state.average

    def with_weights(self, state: State, weights: Any) -> State:
        return state._replace(generator=self._learner(weights), average=weights)

    def step(self, state: State, batches: Batch) -> tuple[State, Metrics]:
        """Takes one step, with a batch for each update.

        The generator's update takes the last batch. The caller jits and shards this.
        """
        fake_key, mix_key, member_key = jax.random.split(jax.random.fold_in(state.key, state.step), 3)
        for_critic, batch = jax.tree.map(lambda a: a[:-1], batches), jax.tree.map(lambda a: a[-1], batches)
        with matmul_precision(self.precision):
            critic, metrics = self._update_critic(state, for_critic, fake_key, mix_key) if state.critic else (None, {})
            gradients, terms = jax.grad(self._loss, has_aux=True)(state.generator.params, critic, batch, member_key)
        metrics |= terms | {"generator_gradient_norm": optax.tree.norm(gradients)}
        if self.optimizer.clip_norm:
            gradients, _ = optax.clip_by_global_norm(self.optimizer.clip_norm).update(gradients, optax.EmptyState())
        learning_rate = self._schedule(state.step) * self.optimizer.generator_rate
        generator = self._adam_update(state.generator, gradients, learning_rate, self.optimizer.weight_decay)
        average = updated_average(state.average, generator.params, state.step, self.optimizer.average_steps)
        return State(state.step + 1, state.key, generator, critic, average), metrics

    def _schedule(self, step: jax.Array) -> jax.Array:
        """Returns the factor on the learning rates.

        It ignores the run's length, since a run may stop or be extended.
        """
        warmup, decay = warmup_factor(step, self.optimizer.warmup_steps), self.optimizer.decay_steps
        return warmup * jax.lax.rsqrt(1 + step / decay) if decay else warmup

    def _update_critic(self, state: State, batches: Batch, fake_key: jax.Array, mix_key: jax.Array) -> tuple[Any, Any]:
        def update(critic: Learner, inputs: CriticInputs) -> tuple[Learner, Metrics]:
            gradients, metrics = self.adversary.critic_gradients(critic.params, inputs)
            critic = self._adam_update(critic, gradients, self._schedule(state.step) * self.optimizer.critic_rate)
            return critic, metrics | {"critic_gradient_norm": optax.tree.norm(gradients)}

        # The generator does not change while the critic learns, so all the fakes can be made at once.
        examples = jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), batches)
        fakes = self.generator.members(state.generator.params, examples, fake_key, 1).reshape(batches.target.shape)
        mixes = jax.random.uniform(mix_key, (*fakes.shape[:2], 1, 1, 1))
        critic, metrics = jax.lax.scan(update, state.critic, (batches, jax.nn.relu(fakes), mixes))
        return critic, jax.tree.map(jnp.mean, metrics)

    def _loss(self, params: Any, critic: Learner | None, batch: Batch, key: jax.Array) -> tuple[jax.Array, Metrics]:
        loss, target = self.loss, batch.target
        count = loss.members + bool(critic)  # A critic gets a member of its own.
        self.generator.note_idle_devices(len(target), count)
        outputs = self.generator.members(params, batch, key, count)
        fake, members = jax.nn.relu(outputs[0]), jax.nn.relu(outputs[-loss.members :])
        terms = {"content_loss": (loss.content_weight, losses.CONTENT_LOSSES[loss.content](members, target))}
        if critic:
            terms["adversarial_loss"] = 1, self.adversary.generator_loss(critic.params, batch, fake)
        if self.model.is_tapered:
            terms["dryness_loss"] = losses.DRYNESS_SHARE * loss.content_weight, losses.dryness(outputs, target)
        if loss.rain_weight:
            terms["rain_loss"] = loss.rain_weight, losses.rain_crps(members, target)
        if loss.spectral_weight or loss.ralsd_weight:
            spectra = spread(lambda _, rows: losses.spectra(*rows), self.mesh)(None, (members.swapaxes(0, 1), target))
            terms["spectral_loss"] = loss.spectral_weight, losses.spectral_crps(spectra)
            terms["ralsd_loss"] = loss.ralsd_weight, losses.batch_ralsd(spectra)
        total = sum((weight * value for weight, value in terms.values() if weight), jnp.zeros(()))
        return total, {name: value for name, (_, value) in terms.items()} | {"generator_loss": total}

    @property
    def _adam(self) -> optax.GradientTransformation:
        return optax.scale_by_adam(self.optimizer.beta1, self.optimizer.beta2, eps=1e-7)

    def _learner(self, params: Any) -> Learner:
        return Learner(params, self._adam.init(params))

    def _adam_update(self, learner: Learner, gradients: Any, learning_rate: jax.Array, decay: float = 0.0) -> Learner:
        direction, optimizer = self._adam.update(gradients, learner.optimizer)
        if decay:
            direction = jax.tree.map(lambda d, p: d + decay * p if p.ndim > 1 else d, direction, learner.params)
        return Learner(optax.tree.add_scale(learner.params, -learning_rate, direction), optimizer)
