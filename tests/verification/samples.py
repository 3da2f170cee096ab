import functools

import jax
import numpy as np
from hypothesis import strategies as st

import verification as v

seeds = st.integers(0, 2**31)


def rain(seed, *shape):
    """Half of it is exactly zero and the rest is in steps of 1/8, so ties are the rule."""
    values = np.random.default_rng([seed, len(shape)]).normal(0, 3, shape)
    return (np.rint(np.maximum(values, 0) * 8) / 8).astype(np.float32)


def with_gaps(field):
    return np.where(np.random.default_rng(0).random(field.shape) < 0.2, np.nan, field)


def case(seed, members=4, shape=(6, 7)):
    """With gaps in the observations, and one in a member."""
    ensemble, obs = rain(seed, members, *shape), with_gaps(rain(seed, *shape))
    ensemble[-1].flat[0] = np.nan
    return ensemble, obs


def valid_part(ensemble, obs, *others):
    """In float64, `[M, points]` and `[points]`."""
    valid = ~np.isnan(ensemble.sum(0) + obs)
    return [np.asarray(a, float)[..., valid] for a in (ensemble, obs, *(np.broadcast_to(o, obs.shape) for o in others))]


# Every score of an ensemble against observations, with the options that it cannot do without.
OPTIONS = {
    **{name: {} for name in ("crps", "almost_fair_crps", "log_crps", "energy_score", "variogram_map")},
    **{name: {} for name in ("rmseem", "bias", "normalised_bias", "spread", "spread_skill_ratio", "rank_histogram")},
    **{name: {} for name in ("variogram_score", "ralsd", "mean_spectra")},
    **{name: {"threshold": 1.0} for name in ("threshold_weighted_crps", "brier", "reliability", "roc")},
    "precision_recall": {"threshold": 1.0},
    "pooled_crps": {"size": 3, "stride": 2, "pooling": "max"},
    "ensemble_fss": {"threshold": 1.0, "window": 3},
    "scorecard": {"thresholds": [1.0], "windows": [3], "block": 2},
}
SCORES = {name: functools.partial(getattr(v, name), **options) for name, options in OPTIONS.items()}
# A test that compiles each score anew can leave out those that the scorecard is made of.
IN_THE_CARD = {"crps", "rmseem", "bias", "spread_skill_ratio", "rank_histogram", "brier", "ralsd", "ensemble_fss"}
DISTINCT = [name for name in OPTIONS if name not in IN_THE_CARD | {"variogram_score"}]
POOLED = [name for name in DISTINCT if hasattr(getattr(v, name), "tally")]


def assert_same(actual, expected, rtol=1e-5, atol=1e-6):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(e, float), rtol=rtol, atol=atol, strict=True)
