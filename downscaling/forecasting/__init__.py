"""Trained models, the ensembles that they draw, and the products and files that are made from those."""
