"""Experiments, each a few lines over a base config."""
