"""The critic's losses and gradients in a Wasserstein GAN with a gradient penalty (WGAN-GP)."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from cgan_jax import losses
from cgan_jax.networks import Critic
from downscaling.family import Batch
from downscaling.runtime.sharding import note_idle_devices, spread, summed_over_devices

Metrics = dict[str, jax.Array]
# These are a batch, a fake image for each example, and the share of the real image in the mix of the two.
CriticInputs = tuple[Batch, jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Adversary:
    critic: Critic
    penalty_weight: float
    mesh: Mesh
    microbatches: int

    def critic_gradients(self, params: Any, inputs: CriticInputs) -> tuple[Any, Metrics]:
        """Returns the gradients of the critic's loss, and its metrics.

        If there are two devices for each example, one computes the difference of its scores and the other its gradient
        norm. The two cost about the same.
        """
        count = len(inputs[1])
        is_split = 2 * count <= self.mesh.size
        note_idle_devices("The critic's updates", count * (1 + is_split), self.mesh)
        if not is_split:
            return jax.grad(self.critic_loss, has_aux=True)(params, inputs)

        def own_part(device: jax.Array, params: Any, inputs: CriticInputs) -> tuple[Any, Metrics]:
            example = jax.tree.map(lambda a: a[device % count, None], inputs)

            def loss_of(term: int, params: Any) -> tuple[jax.Array, Metrics]:
                differences, norms = self.terms(params, example)
                loss = self._loss(differences, jnp.ones(1)) if term == 0 else self._loss(jnp.zeros(1), norms)
                return jax.tree.map(lambda a: a * (device < 2 * count) / count, loss)

            # The gradient is inside each branch, so an update waits for one choice and keeps only what its term needs.
            branches = [jax.grad(functools.partial(loss_of, term), has_aux=True) for term in range(2)]
            return jax.lax.switch(device // count, branches, params)

        return summed_over_devices(own_part, self.mesh)(params, inputs)

    def critic_loss(self, params: Any, inputs: CriticInputs) -> tuple[jax.Array, Metrics]:
        return self._loss(*spread(self.terms, self.mesh, self.microbatches)(params, inputs))

    def generator_loss(self, params: Any, batch: Batch, fake: jax.Array) -> jax.Array:
        score = spread(lambda params, inputs: self.critic.apply(params, *inputs), self.mesh, self.microbatches)
        return -score(params, (*self._critic_inputs(batch), losses.hide_gaps(fake, batch.target))).mean()

    def terms(self, params: Any, inputs: CriticInputs) -> tuple[jax.Array, jax.Array]:
        """Returns each example's real score minus its fake score, and the gradient's norm at a mix of the images."""
        batch, fake, mix = inputs
        critic, (predictors, static) = self.critic.bind(params), self._critic_inputs(batch)
        context = critic.condition(predictors, static), static
        real, fake = losses.hide_gaps(batch.target, batch.target), losses.hide_gaps(fake, batch.target)
        both = jax.tree.map(lambda *pair: jnp.concatenate(pair), (*context, real), (*context, fake))
        real_scores, fake_scores = critic.score(*both).reshape(2, -1)
        norms = losses.gradient_norms(
            lambda rain: self.critic.bind(params).score(*context, losses.hide_gaps(rain, batch.target)),
            mix * real + (1 - mix) * fake,
        )
        return real_scores - fake_scores, norms

    def _loss(self, differences: jax.Array, norms: jax.Array) -> tuple[jax.Array, Metrics]:
        distance, penalty = differences.mean(), jnp.mean((norms - 1) ** 2)
        total = self.penalty_weight * penalty - distance
        return total, {"critic_loss": total, "wasserstein": distance, "gradient_penalty": penalty}

    def _critic_inputs(self, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """Returns the critic's inputs other than the rain. Only the generator gets the numbers of the cells."""
        return batch.predictors, batch.static[..., : self.critic.layout.static]
