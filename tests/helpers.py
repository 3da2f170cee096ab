import dataclasses
from pathlib import Path

import jax
import numpy as np
import xarray as xr

from cgan_jax.main import main
from downscaling.data.paired import as_paired
from downscaling.data.region import join

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/fixtures/format-1"
TINY = (
    f"--config={ROOT}/configs/own_region.py",
    "--config.model.features=4",
    "--config.model.fine_features=4",
    "--config.model.location_channels=0",
    "--config.train.patience=0",
    "--config.train.validation_members=4",
    "--config.data.patch=8",
    "--config.train.batch_size=2",
    "--config.train.steps=24",
    "--config.train.checkpoints=12",
    "--config.sample.members=5",
    "--config.evaluate.figures=none",
)
PUBLISHED = *TINY, "--config.model.generator=published", "--config.model.coarse_blocks=3"


def run(*arguments):
    return main([str(argument) for argument in arguments])


def as_region(dataset):
    return join("region", [as_paired(dataset, "the dataset")])


def with_target(model, **changes):
    target = dataclasses.replace(model.schema.target, **changes)
    return dataclasses.replace(model, schema=dataclasses.replace(model.schema, target=target))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def random_params(network, *inputs):
    """Unlike freshly initialised ones, these have biases that a shortcut could get wrong."""
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda a: rng.normal(0, 0.1 if a.ndim == 1 else np.prod(a.shape[:-1]) ** -0.5, a.shape).astype(np.float32),
        jax.eval_shape(network.init, jax.random.key(0), *inputs),
    )


def assert_stored_members(rain, stored, tolerance=1e-5):
    """`stored` is from a fixture, which has fewer coordinates than forecasts have now."""
    xr.testing.assert_allclose(rain.drop_vars(["y", "x", "crs"]), stored, rtol=1e-3, atol=tolerance)


def assert_close(actual, expected, tolerance):
    """Each array of two pytrees agrees, relative to its own largest value."""
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(e)
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * np.abs(e).max() + 1e-12)
