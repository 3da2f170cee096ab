"""One step of WGAN-GP training: several updates of the critic, then one of the generator."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from cgan_jax import losses
from cgan_jax.blocks import HIDDEN, OUTPUT
from cgan_jax.networks import Critic, Generator
from cgan_jax.settings import LossSettings, ModelSettings, OptimizerSettings
from downscaling.family import Batch, Layout
from downscaling.layers.precision import compute_dtype, matmul_precision, target_platform
from downscaling.mesh import in_turns, note_idle_devices, spread

CPU_KEPT_SIZE = 2**26  # Numbers in one layer of all members. Beyond it, a CPU keeps only half of the layers.

Metrics = dict[str, jax.Array]
CriticInputs = tuple[Batch, jax.Array, jax.Array]  # With a fake for each example, and the share of truth in their mix.


class Learner(NamedTuple):
    params: Any
    optimizer: Any


class State(NamedTuple):
    step: jax.Array
    key: jax.Array  # Never advanced: each step folds in its own number.
    generator: Learner
    critic: Learner
    average: Any  # Of the generator's parameters.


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
    def generator(self) -> Generator:
        return Generator(self.layout, self.model.features, self.model.noise_channels, compute_dtype(self.precision))

    @property
    def critic(self) -> Critic:
        return Critic(self.layout, self.model.critic_features, compute_dtype(self.precision))

    @property
    def batches_per_step(self) -> int:
        return self.optimizer.critic_updates + 1

    def initialize(self, key: jax.Array) -> State:
        generator_key, critic_key, key = jax.random.split(key, 3)
        coarse, fine = (1, 2, 2), (1, 2 * self.layout.factor, 2 * self.layout.factor)
        inputs = jnp.zeros((*coarse, self.layout.predictors)), jnp.zeros((*fine, self.layout.static))
        generator = self.generator.init(generator_key, *inputs, jnp.zeros((*coarse, self.model.noise_channels)))
        critic = self.critic.init(critic_key, *inputs, jnp.zeros((*fine, 1)))
        return State(
            step=jnp.zeros((), jnp.int32),
            key=key,
            generator=Learner(generator, self._adam.init(generator)),
            critic=Learner(critic, self._adam.init(critic)),
            average=generator,
        )

    def weights(self, state: State) -> Any:
        return state.average

    def step(self, state: State, batches: Batch) -> tuple[State, Metrics]:
        """Each update takes its own batch, the generator the last one. The caller jits and shards this."""
        fake_key, mix_key, member_key = jax.random.split(jax.random.fold_in(state.key, state.step), 3)
        for_critic, for_generator = jax.tree.map(lambda a: a[:-1], batches), jax.tree.map(lambda a: a[-1], batches)
        warmth = jnp.minimum(1, (state.step + 1) / (self.optimizer.warmup_steps + 1))
        with matmul_precision(self.precision):
            # The generator stands still while the critic learns, so all the fakes can be made at once.
            examples = jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), for_critic)
            fakes = self._members(state.generator.params, examples, fake_key, 1).reshape(for_critic.target.shape)
            mixes = jax.random.uniform(mix_key, (*fakes.shape[:2], 1, 1, 1))
            update_critic = functools.partial(self._update_critic, warmth * self.optimizer.critic_rate)
            critic, critic_metrics = jax.lax.scan(update_critic, state.critic, (for_critic, fakes, mixes))
            gradients, metrics = self._generator_gradients(
                state.generator.params, critic.params, for_generator, member_key
            )
        generator = self._descend(state.generator, gradients, warmth * self.optimizer.generator_rate)
        # Early on the mean is over the last tenth of the steps, so that it forgets the random start.
        memory = jnp.minimum(self.optimizer.average_steps, state.step // 10)
        average = optax.incremental_update(generator.params, state.average, 1 / (1 + memory))
        metrics |= jax.tree.map(jnp.mean, critic_metrics)
        return State(state.step + 1, state.key, generator, critic, average), metrics

    def _update_critic(self, rate: jax.Array, critic: Learner, inputs: CriticInputs) -> tuple[Learner, Metrics]:
        def loss(params: Any) -> tuple[jax.Array, Metrics]:
            gaps, norms = self._spread_critic_terms(params, inputs)
            distance, penalty = gaps.mean(), jnp.mean((norms - 1) ** 2)
            total = self.loss.penalty_weight * penalty - distance
            return total, {"critic_loss": total, "wasserstein": distance, "gradient_penalty": penalty}

        gradients, metrics = jax.grad(loss, has_aux=True)(critic.params)
        return self._descend(critic, gradients, rate), metrics | {"critic_gradient_norm": optax.tree.norm(gradients)}

    def _spread_critic_terms(self, params: Any, inputs: CriticInputs) -> tuple[jax.Array, jax.Array]:
        """With devices to spare, one takes an example's gap and another its norm, which cost about the same."""
        count = len(inputs[1])
        is_split = 2 * count <= self.mesh.size
        note_idle_devices("The critic's updates", count * (1 + is_split), self.mesh)
        if not is_split:
            return spread(self._critic_terms, self.mesh, self.microbatches)(params, inputs)

        def one_term(params: Any, row: tuple[CriticInputs, jax.Array]) -> jax.Array:
            # Each branch keeps only what its own term needs.
            branches = [lambda n=n: self._critic_terms(params, row[0])[n] for n in range(2)]
            return jax.lax.switch(row[1][0], branches)

        twice = jax.tree.map(lambda a: jnp.concatenate([a, a]), inputs)
        terms = spread(one_term, self.mesh)(params, (twice, jnp.arange(2 * count) // count))
        return terms[:count], terms[count:]

    def _critic_terms(self, params: Any, inputs: CriticInputs) -> tuple[jax.Array, jax.Array]:
        """For each example: the real score less the fake one, and the norm of the gradient at a mix of the two."""
        batch, fake, mix = inputs
        critic = self.critic.bind(params)
        context = critic.condition(batch.predictors, batch.static), batch.static
        real, fake = losses.hide_gaps(batch.target, batch.target), losses.hide_gaps(fake, batch.target)
        both = jax.tree.map(lambda *pair: jnp.concatenate(pair), (*context, real), (*context, fake))
        real_scores, fake_scores = critic.judge(*both).reshape(2, -1)
        norms = losses.gradient_norms(
            lambda rain: self.critic.bind(params).judge(*context, losses.hide_gaps(rain, batch.target)),
            mix * real + (1 - mix) * fake,
        )
        return real_scores - fake_scores, norms

    def _generator_gradients(
        self, params: Any, critic_params: Any, batch: Batch, key: jax.Array
    ) -> tuple[Any, Metrics]:
        note_idle_devices("The generator's update", len(batch.target) * (1 + self.loss.members), self.mesh)
        judge = spread(lambda params, inputs: self.critic.apply(params, *inputs), self.mesh, self.microbatches)

        def loss(params: Any) -> tuple[jax.Array, Metrics]:
            members = self._members(params, batch, key, 1 + self.loss.members)  # The critic gets one of its own.
            fake = losses.hide_gaps(members[0], batch.target)
            adversarial = -judge(critic_params, (batch.predictors, batch.static, fake)).mean()
            content = losses.CONTENT_LOSSES[self.loss.content](members[1:], batch.target)
            total = adversarial + self.loss.content_weight * content
            terms = {"adversarial_loss": adversarial, "content_loss": content}
            for name, term, weight in (
                ("rain_loss", losses.rain_crps, self.loss.rain_weight),
                ("spectral_loss", losses.spectral_crps, self.loss.spectral_weight),
                ("ralsd_loss", losses.batch_ralsd, self.loss.ralsd_weight),
            ):
                if weight:
                    terms[name] = term(members[1:], batch.target)
                    total += weight * terms[name]
            return total, terms | {"generator_loss": total}

        gradients, metrics = jax.grad(loss, has_aux=True)(params)
        return gradients, metrics | {"generator_gradient_norm": optax.tree.norm(gradients)}

    def _members(self, params: Any, batch: Batch, key: jax.Array, count: int) -> jax.Array:
        """`[count, B, H, W, 1]`. Each pair of example and member is a row, so a batch of 2 can fill many devices."""
        predictors, static = (jnp.repeat(a, count, axis=0) for a in (batch.predictors, batch.static))
        noise = jax.random.normal(key, (*predictors.shape[:3], self.model.noise_channels))
        row_size = math.prod(static.shape[1:3]) * self.model.features
        is_too_much = target_platform() == "cpu" and len(static) * row_size > CPU_KEPT_SIZE
        generate = jax.checkpoint(
            lambda params, inputs: self.generator.apply(params, *inputs),
            policy=jax.checkpoint_policies.save_only_these_names(HIDDEN, *([] if is_too_much else [OUTPUT])),
        )
        members = spread(in_turns(generate, row_size), self.mesh, self.microbatches)(
            params, (predictors, static, noise)
        )
        return members.reshape(-1, count, *batch.target.shape[1:]).swapaxes(0, 1)

    @property
    def _adam(self) -> optax.GradientTransformation:
        return optax.scale_by_adam(self.optimizer.beta1, self.optimizer.beta2, eps=1e-7)

    def _descend(self, learner: Learner, gradients: Any, rate: jax.Array) -> Learner:
        direction, optimizer = self._adam.update(gradients, learner.optimizer)
        return Learner(optax.tree.add_scale(learner.params, -rate, direction), optimizer)
