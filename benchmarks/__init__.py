"""Timings at the paper's size. They need only jax, flax, optax and numpy."""
