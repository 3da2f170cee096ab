"""What callers may pass, and what is refused."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import verification as v
from tests.verification.samples import SCORES, assert_same, case, rain

FORMS = {
    "lists": np.ndarray.tolist,
    "uint8": lambda a: a.astype(np.uint8),
    "int64": lambda a: jnp.asarray(a.astype(np.int64)),
    "big-endian": lambda a: a.astype(">f8"),
    "strided": np.asfortranarray,
    "masked integers": lambda a: np.ma.masked_equal(a.astype(np.int16), -1),
    "float16": lambda a: a.astype(np.float16),
    "bfloat16": lambda a: jnp.asarray(a, jnp.bfloat16),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_array_is_scored_in_float32(form):
    ensemble, obs = (np.minimum(np.rint(30 * rain(0, *shape)), 255) for shape in [(4, 6, 7), (6, 7)])
    for name in ("scorecard", "energy_score", "log_crps"):
        result = SCORES[name](FORMS[form](ensemble), FORMS[form](obs))
        assert {leaf.dtype for leaf in jax.tree.leaves(result)} == {np.dtype(np.float32)}
        assert_same(result, SCORES[name](ensemble, obs))


def test_a_list_of_masked_members_keeps_its_masks():
    members = [np.ma.masked_equal([1.0, -999.0], -999), np.ma.masked_array([3.0, 5.0])]
    assert_same(v.crps(members, [4, 0]), np.array([1.5, np.nan]))
    assert v.crps([1, 3], 4) == 1.5 and v.mean([members]) == 3


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("threshold", [0.7, 0.01, 0.1])
def test_a_value_on_the_threshold_is_an_event_in_any_type(dtype, threshold):
    values = np.full((3, 3), threshold).astype(dtype)
    assert (v.brier(values, np.zeros(3), threshold=threshold) == 1).all()
    assert v.wet_day_frequency(values, threshold=threshold) == 1
    assert v.wet_day_frequency(0 * values, threshold=1e-9) == 0


def test_float64_is_kept_where_jax_allows_it():
    ensemble, obs = np.random.default_rng(0).random((5, 6, 7)), np.random.default_rng(1).random((6, 7))
    with jax.enable_x64():
        card = v.scorecard(ensemble, obs, thresholds=[0.5], windows=[3], block=2)
        assert {leaf.dtype for leaf in card.values()} == {np.dtype(float)}
        assert card["rmseem"] == pytest.approx(np.sqrt(np.mean((ensemble.mean(0) - obs) ** 2)), rel=1e-13)
        assert_same(v.quantiles(ensemble), np.quantile(ensemble, v.CENTILES), rtol=1e-13, atol=0)


@pytest.mark.parametrize("start", range(0, 16, 5))
def test_a_large_buffer_may_be_refilled_as_soon_as_the_call_returns(start):
    memory = np.ones(2**22 + 32, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 + start :][: 2**22].reshape(4, -1)
    score = v.crps(buffer, jnp.zeros(2**20))
    buffer[:, ::-1] = 0
    assert (score == 1).all()


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize(
    "shapes", [((4, 6, 7), (1, 7)), ((4, 6, 7), (7,)), ((6, 7), (6, 7)), ((6, 7, 4), (6, 7)), ((0, 6, 7), (6, 7))]
)
def test_shapes_are_never_broadcast(name, shapes):
    with pytest.raises(ValueError, match="members along axis 0"):
        SCORES[name](*map(np.zeros, shapes))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: v.crps(x[:1], y, fair=True), "two members"),
        (lambda x, y: v.brier(x[:1], y, threshold=1, fair=True), "two members"),
        (lambda x, y: v.energy_score(x[:1], y, fair=True), "two members"),
        (lambda x, y: v.spread(x[:1], y), "two members"),
        (lambda x, y: v.almost_fair_crps(x, y, alpha=95), "alpha"),
        (lambda x, y: v.log_crps(x, y, offset=0), "offset"),
        (lambda x, y: v.fss(x[0], y, threshold=1, window=0), "window"),
        (lambda x, y: v.fss(x[0], y, threshold=1, window=2.5), "window"),
        (lambda x, y: v.fss(x, y, threshold=1, window=3), "use ensemble_fss"),
        (lambda x, y: v.ensemble_fss(x, y, threshold=1, window=3, method="mean"), "method"),
        (lambda x, y: v.brier(x, y, threshold=np.arange(7)), "one threshold"),
        (lambda x, y: v.brier(x, y, threshold=None), "a number for the threshold"),
        (lambda x, y: v.scorecard(x, y, windows=3), "needs thresholds"),
        (lambda x, y: v.pooled_crps(x, y, size=2, pooling="min"), "pooling"),
        (lambda x, y: v.pooled_crps(x, y, size=2, stride=0), "stride"),
        (lambda x, y: v.reliability(x, y, threshold=1, bins=0), "bins"),
        (lambda x, y: v.variogram_score(x, y, p=0), "p > 0"),
        (lambda x, y: v.ralsd(x[:, 0], y[0]), r"\[..., H, W\]"),
        (lambda x, y: v.rmseem(x, y, weights=np.ones(7)), r"\[H, 1\]"),
        (lambda x, y: v.rmseem(x, y, weights=-np.ones((6, 1))), "negative"),
        (lambda x, y: v.quantiles(x, levels=[50]), "from 0 to 1"),
        (lambda x, y: v.crps(x.astype(complex), y), "real numbers"),
    ],
)
def test_impossible_arguments_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(*case(0))


def test_importing_it_loads_no_package_that_jax_and_numpy_do_not():
    check = """
import sys, jax, numpy
def packages(): return {name.partition(".")[0] for name in sys.modules} - set(sys.stdlib_module_names)
before = packages()
import verification
assert packages() - before == {"verification"}, packages() - before
"""
    subprocess.run([sys.executable, "-c", check], check=True)
