"""Checks and times a GPU. It needs only jax, flax, optax and numpy."""
