"""From providers' files to a paired dataset, by a recipe. It needs no JAX."""
