"""Timings of the networks, and of the scores beside the peers that are installed. They need only jax, flax, optax and numpy."""
