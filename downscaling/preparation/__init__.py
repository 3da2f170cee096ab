"""Makes a paired dataset from providers' files, as a recipe describes it. It needs no JAX."""
