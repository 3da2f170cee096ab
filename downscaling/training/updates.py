"""The parts of a training step that several families share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax


class State(NamedTuple):
    """The training state of a family with one network."""

    step: jax.Array
    key: jax.Array  # The key never changes. Each step folds in its own number.
    params: Any
    optimizer: Any
    average: Any  # This is the moving average of the parameters.


def warmup_factor(step: jax.Array, warmup_steps: int) -> jax.Array:
    """Returns the factor on a learning rate, which rises linearly to 1."""
    return jnp.minimum(1, (step + 1) / (warmup_steps + 1))


def updated_average(average: Any, params: Any, step: jax.Array, average_steps: int) -> Any:
    """Returns the moving average of the parameters, over about `average_steps` steps.

    Early in training it covers the last tenth of the steps, so that it forgets the random start.
    """
    return optax.incremental_update(params, average, 1 / (1 + jnp.minimum(average_steps, step // 10)))
