"""The papers' train steps on the plain networks, in the papers' arithmetic: float32 arrays and TF32 products."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks import plain_cgan, plain_diffusion
from benchmarks.workloads import Workload
from cgan_jax.networks import upsampling_steps
from downscaling.family import Batch

ADAM = optax.adam(1e-5, 0.5, 0.9)


def generator(workload: Workload) -> Callable[[Any, jax.Array, jax.Array, jax.Array], jax.Array]:
    """Returns a function of the parameters, the predictors, the static fields and a key."""
    model, steps = workload.sections["model"], upsampling_steps(workload.layout.factor)

    def generate(params: Any, predictors: jax.Array, static: jax.Array, key: jax.Array) -> jax.Array:
        noise = jax.random.normal(key, (*predictors.shape[:3], model.noise_channels))
        return plain_cgan.generator(params, predictors, static, noise, steps, model.coarse_blocks)

    return generate


def ncsnpp(workload: Workload) -> Callable[[Any, jax.Array, jax.Array, jax.Array], jax.Array]:
    """Returns a function of the parameters, the noisy fields, their times and the predictors. It has no dropout."""
    model = workload.sections["model"]
    sizes = {"levels": len(model.multipliers), "blocks": model.blocks, "attention_level": model.attention_level}
    return lambda params, *inputs: plain_diffusion.ncsnpp(params["params"], *inputs, **sizes)


def learner(params: Any) -> tuple[Any, Any]:
    """Returns the parameters with the state of their optimiser."""
    return params, ADAM.init(params)


def cgan_step(workload: Workload, learners: Any, batches: Batch) -> tuple[Any, jax.Array]:
    """Updates the critic on each batch but the last, and then the generator. `learners` has one for each."""
    generate, steps, members = (
        generator(workload),
        upsampling_steps(workload.layout.factor),
        workload.sections["loss"].members,
    )
    last, key = jax.tree.map(lambda a: a[-1], batches), jax.random.key(0)

    def update_critic(critic: Any, batch: Batch) -> tuple[Any, None]:
        fake = generate(learners[1][0], *batch[:2], key)
        mix = jax.random.uniform(key, (len(fake), 1, 1, 1))
        return _adam_update(
            lambda params: plain_cgan.critic_loss(
                params, batch.predictors, batch.static, batch.target, fake, mix, steps
            ),
            *critic,
        )[0], None

    critic, _ = jax.lax.scan(update_critic, learners[0], jax.tree.map(lambda a: a[:-1], batches))

    def generator_loss(params: Any) -> jax.Array:
        repeated = (jnp.tile(a, (1 + members, 1, 1, 1)) for a in last[:2])
        fields = generate(params, *repeated, key).reshape(1 + members, *last.target.shape)  # type: ignore[call-arg]
        content = jnp.mean((fields[1:].mean(axis=0) - last.target) ** 2)
        return 1000 * content - plain_cgan.critic(critic[0], last.predictors, last.static, fields[0], steps).mean()

    updated, loss = _adam_update(generator_loss, *learners[1])
    return (critic, updated), loss


def diffusion_step(workload: Workload, state: Any, batches: Batch) -> tuple[Any, jax.Array]:
    """Takes one step. `state` has the learner and the moving average of its parameters."""
    (predictors, _, target, _), key = jax.tree.map(lambda a: a[0], batches), jax.random.key(0)
    noise, time = jax.random.normal(key, target.shape[:3]), jax.random.uniform(key, (len(target),))
    network = ncsnpp(workload)

    def error(params: Any) -> jax.Array:
        return jnp.mean(
            (network(params, target[..., 0] + time[:, None, None] * noise, 999 * time, predictors) - noise) ** 2
        )

    updated, loss = _adam_update(error, *state[0])
    return (updated, optax.incremental_update(updated[0], state[1], 1e-4)), loss


def _adam_update(loss: Callable[[Any], jax.Array], params: Any, optimizer: Any) -> tuple[Any, jax.Array]:
    value, gradients = jax.value_and_grad(loss)(params)
    updates, optimizer = ADAM.update(gradients, optimizer)
    return (optax.apply_updates(params, updates), optimizer), value
