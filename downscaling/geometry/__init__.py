"""Grids on the Earth, and moving fields between them. It needs no JAX."""
