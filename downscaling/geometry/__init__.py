"""Grids on the Earth, and regridding between them. This package does not import JAX."""
