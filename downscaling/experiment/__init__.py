"""The stages of an experiment in a work directory, and comparisons and studies of several experiments."""
