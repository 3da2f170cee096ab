"""The scores under `jit`, `vmap` and `grad`, on several devices, and as an accelerator computes them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import verification as v
from tests.processes import on_devices
from tests.verification.samples import DISTINCT, SCORES, assert_same, case, rain

LOSSES = [
    *(name for name in SCORES if "crps" in name),
    *("energy_score", "variogram_score", "rmseem", "spread_skill_ratio", "ralsd"),
]


def loss(name, obs):
    return lambda ensemble: v.mean(SCORES[name](ensemble, obs))


@pytest.mark.parametrize("name", DISTINCT)
def test_vmap_under_jit_equals_a_loop_and_never_reaches_the_host(name):
    cases = [case(seed) for seed in range(2)]
    stacks = jax.device_put(tuple(map(np.stack, zip(*cases, strict=True))))
    program = jax.jit(jax.vmap(SCORES[name])).lower(*stacks)
    assert "callback" not in program.as_text()
    expected = jax.tree.map(lambda *parts: np.stack(parts), *(SCORES[name](*one) for one in cases))
    assert_same(program.compile()(*stacks), expected, atol=1e-5)


def test_thresholds_may_be_traced():
    ensemble, obs = case(0)
    scores = jax.vmap(lambda threshold: v.fss(ensemble[0], obs, threshold=threshold, window=3))(jnp.array([1.0, 3.0]))
    assert_same(scores, np.array([v.fss(ensemble[0], obs, threshold=t, window=3) for t in (1, 3)]))


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_are_finite_at_gaps_ties_and_zeros(name):
    ensemble, obs = case(0)
    gradient = jax.jit(jax.grad(lambda ensemble, obs: loss(name, obs)(ensemble), argnums=(0, 1)))
    slopes, observed_slopes = gradient(ensemble, obs)
    assert np.isfinite(slopes).all() and np.isfinite(observed_slopes).all() and slopes.any()
    assert not slopes[:, np.isnan(obs + ensemble.sum(0))].any()
    for perfect in [np.zeros_like(obs), obs][: 1 if name == "ralsd" else 2]:  # Its transforms differ by rounding.
        assert not gradient(np.stack([perfect] * 4), perfect)[0].any()
    assert not gradient(ensemble, obs * np.nan)[0].any()


@pytest.mark.parametrize(("name", "members"), [*((name, 3) for name in LOSSES), ("crps", 70)])
def test_gradients_equal_finite_differences_away_from_ties(name, members):
    rng = np.random.default_rng(0)
    ensemble, obs = rng.gamma(2, 2, (members, 4, 5)), rng.gamma(2, 2, (4, 5))
    obs[0, 0] = np.nan
    nudge = 1e-7 * rng.normal(size=ensemble.shape)
    with jax.enable_x64():
        both = jax.jit(jax.value_and_grad(loss(name, obs)))
        above, slopes, below = both(ensemble + nudge)[0], both(ensemble)[1], both(ensemble - nudge)[0]
        assert float(above - below) == pytest.approx(2 * np.vdot(slopes, nudge), rel=1e-5, abs=0)


def test_an_accelerators_way_gives_the_same_and_lowers_for_cuda(monkeypatch):
    def scores(ensemble, obs, many):
        gradient = jax.grad(loss("variogram_score", obs))(ensemble)
        return SCORES["scorecard"](ensemble, obs), v.energy_score(ensemble, obs), v.crps(many, obs), gradient

    arrays = *case(0), rain(1, 70, 6, 7)
    expected = scores(*arrays)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.clear_caches()
    try:
        assert "stablehlo.sort" in jax.jit(scores).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
        assert_same(scores(*arrays), expected, atol=1e-5)
    finally:
        jax.clear_caches()


def on_four_devices():
    ensemble, obs = case(0, 4, (4, 8, 7))
    for kind, layout, names in [
        ("Explicit", (None, "devices"), ["scorecard", "roc"]),
        ("Explicit", ("devices",), ["crps", "energy_score", "ralsd"]),
        ("Auto", (None, None, "devices"), ["variogram_score", "roc"]),
    ]:
        mesh = jax.make_mesh((4,), ("devices",), (jax.sharding.AxisType[kind],))
        shardings = tuple(jax.NamedSharding(mesh, jax.P(*spec)) for spec in (layout, layout[1:]))
        sharded = jax.device_put((ensemble, obs), shardings)
        for name in names:
            assert_same(SCORES[name](*sharded), SCORES[name](ensemble, obs))
        if "scorecard" in names:
            assert_same(v.quantiles(sharded[0]), np.nanquantile(ensemble, v.CENTILES), atol=1e-4)
        assert v.crps(*sharded).sharding.is_equivalent_to(shardings[1], 3)
        with jax.set_mesh(mesh):
            slopes = jax.jit(jax.grad(lambda x, y: v.mean(v.crps(x, y))))(*sharded)
            by_date = jax.vmap(v.rmseem.tally, in_axes=(1, 0))(*sharded).sum().result()
        assert_same((slopes, by_date), (jax.grad(loss("crps", obs))(ensemble), v.rmseem(ensemble, obs)))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(None, "devices"), jax.P("devices")), out_specs=jax.P())
    def tally(members, truth):
        return jax.lax.psum(v.scorecard.tally(members, truth, thresholds=[1.0], windows=[3], block=2), "devices")

    assert_same(jax.jit(tally)(ensemble, obs).result(), SCORES["scorecard"](ensemble, obs))


def test_sharded_arrays_and_tallies_summed_across_devices():
    on_devices(4, on_four_devices)
