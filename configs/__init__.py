"""The configs of experiments and the recipes of datasets. Each changes a few fields of a base config."""
