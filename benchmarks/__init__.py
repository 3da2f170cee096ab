"""Timings of the networks and the scores. They need only jax, flax, optax and numpy; peers are optional."""
