"""Paired datasets: their schema, grids, regions, splits and transforms, and synthetic examples of them."""
