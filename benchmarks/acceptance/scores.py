"""Checks the scores against their definitions in float64, and times the scorecard of one date."""

import functools
import itertools
import math
from typing import Any

import jax
import numpy as np

import verification as v
from benchmarks.acceptance.stages import Bench, Measure, Outcome, compiled, relative_error, together
from benchmarks.scores import OPTIONS, random_rain

SHAPE, THRESHOLD, TOLERANCE = (12, 16), 1.0, 1e-4


def scores(bench: Bench) -> Measure:
    cases = [random_case(members) for members in bench.sizes.scored_members]
    card = functools.partial(v.scorecard, **OPTIONS["scorecard"])
    works: list[Any] = [
        (card, *random_rain(bench.sizes.members, bench.sizes.side)),
        *((computed, *case) for case in cases),
    ]
    scorecard, *programs = together(*(functools.partial(compiled, *work) for work in works))

    def measure() -> Outcome:
        errors = dict[str, float]()
        for program, case in zip(programs, cases, strict=True):
            found = program()
            for name, expected in defined(*case).items():
                errors[name] = max(errors.get(name, 0), relative_error(found[name], expected))
        figures = {"largest_error": max(errors.values()), "scorecard_ms": 1e3 * bench.seconds(scorecard)}
        checks = {f"{name} equals its definition": error < TOLERANCE for name, error in errors.items()}
        checks["the large scorecard is finite"] = all(np.isfinite(a).all() for a in jax.tree.leaves(scorecard()))
        return Outcome(figures, checks)

    return measure


def random_case(members: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns random members and observations.

    Half of the values are zero and the rest are in steps of 1/8, so ties are common. A fifth of the cells is not
    observed.
    """
    rng = np.random.default_rng(members)
    obs, *ensemble = (np.rint(np.maximum(rng.normal(0, 3, (1 + members, *SHAPE)), 0) * 8) / 8).astype(np.float32)
    return np.stack(ensemble), np.where(rng.random(SHAPE) < 0.2, np.nan, obs)


def computed(ensemble: jax.Array, obs: jax.Array) -> dict[str, Any]:
    """Returns the scores of the library, by name."""
    plain = "crps", "log_crps", "almost_fair_crps", "energy_score", "rank_histogram", "ralsd", "variogram_score"
    plain += "rmseem", "bias", "normalised_bias", "spread", "spread_skill_ratio"  # type: ignore[assignment]
    at_threshold = "threshold_weighted_crps", "brier", "reliability", "roc", "precision_recall"
    found = {name: getattr(v, name)(ensemble, obs) for name in plain}
    found |= {name: getattr(v, name)(ensemble, obs, threshold=THRESHOLD) for name in at_threshold}
    return found | {
        "reliability": found["reliability"].area,
        "roc": found["roc"].area,
        "precision_recall": found["precision_recall"].area,
        "pooled_crps": v.pooled_crps(ensemble, obs, size=4, pooling="max"),
        "ensemble_fss": v.ensemble_fss(ensemble, obs, threshold=THRESHOLD, window=3),
        "quantiles": v.quantiles(ensemble),
    }


def defined(ensemble: np.ndarray, obs: np.ndarray) -> dict[str, Any]:
    """Returns the same scores from their definitions."""
    ensemble, obs, is_valid = ensemble.astype(float), obs.astype(float), ~np.isnan(obs)
    x, y, size = ensemble[:, is_valid], obs[is_valid], len(ensemble)
    error, variance = x.mean(axis=0) - y, x.var(axis=0, ddof=1).mean()
    below, tied, ranks = (x < y).sum(axis=0), (x == y).sum(axis=0), np.arange(size + 1)[:, None]
    fields = np.where(is_valid, [obs, *ensemble], 0)
    peaks = fields.reshape(size + 1, SHAPE[0] // 4, 4, SHAPE[1] // 4, 4).max(axis=(2, 4))
    return _of_events(x >= THRESHOLD, y >= THRESHOLD) | _spatial(fields, is_valid) | {
        "crps": _crps(ensemble, obs),
        "log_crps": _crps(np.log(ensemble + 0.01), np.log(obs + 0.01)),
        "almost_fair_crps": 0.95 * _crps(ensemble, obs, fair=True) + 0.05 * _crps(ensemble, obs),
        "threshold_weighted_crps": _crps(np.maximum(ensemble, THRESHOLD), np.maximum(obs, THRESHOLD)),
        "pooled_crps": _crps(peaks[1:], peaks[0]),
        "brier": np.where(is_valid, ((ensemble >= THRESHOLD).mean(axis=0) - (obs >= THRESHOLD)) ** 2, np.nan),
        "energy_score": np.linalg.norm(x - y, axis=-1).mean() - np.linalg.norm(x[:, None] - x, axis=-1).mean() / 2,
        "rank_histogram": (((below <= ranks) & (ranks <= below + tied)) / (tied + 1)).sum(axis=1),
        "rmseem": np.sqrt(np.mean(error**2)),
        "bias": error.mean(),
        "normalised_bias": error.mean() / y.mean(),
        "spread": np.sqrt(variance),
        "spread_skill_ratio": np.sqrt((1 + 1 / size) * variance / np.mean(error**2)),
        "quantiles": np.quantile(ensemble, v.CENTILES),
    }  # fmt: skip


def _crps(ensemble: np.ndarray, obs: np.ndarray, fair: bool = False) -> np.ndarray:
    pairs = np.abs(ensemble[:, None] - ensemble).sum(axis=(0, 1))
    return np.abs(ensemble - obs).mean(axis=0) - pairs / (2 * len(ensemble) * (len(ensemble) - fair))


def _of_events(forecast: np.ndarray, happened: np.ndarray) -> dict[str, Any]:
    """Returns the scores of an event, from forecasts `[member, point]` and outcomes `[point]`."""
    chance = forecast.mean(axis=0)
    margins = chance[happened, None] - chance[~happened]
    return {
        "reliability": np.mean([abs(happened[chance == own].mean() - own) for own in chance]),
        "roc": np.mean((margins > 0) + (margins == 0) / 2),
        "precision_recall": np.mean([happened[chance >= own].mean() for own in chance[happened]]),
    }


def _spatial(fields: np.ndarray, is_valid: np.ndarray) -> dict[str, Any]:
    """Returns the spatial scores. `fields` has the observation and then the members, with zeros in the gaps."""
    rings = np.rint(np.hypot(*np.ix_(*(np.fft.fftfreq(side, 1 / side) for side in SHAPE))))
    power = np.abs(np.fft.fft2(fields)) ** 2
    spectra = np.array([power[:, rings == ring].mean(axis=1) for ring in range(max(SHAPE) // 2)])
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(fields >= THRESHOLD, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2)
    )
    shares = windows.mean(axis=(3, 4))[:, is_valid]
    observed, forecast, variogram = shares[0], shares[1:].mean(axis=0), 0.0
    for a, b in itertools.combinations(np.argwhere(is_valid).tolist(), 2):
        if (distance := math.dist(a, b)) <= 5:
            roots = np.sqrt(np.abs(fields[:, a[0], a[1]] - fields[:, b[0], b[1]]))
            variogram += math.exp(-0.175 * distance) * (roots[1:].mean() - roots[0]) ** 2
    return {
        "ralsd": np.sqrt(np.mean((10 * np.log10(spectra[:, 1:].mean(axis=1) / spectra[:, 0])) ** 2)),
        "ensemble_fss": 2 * np.sum(forecast * observed) / np.sum(forecast**2 + observed**2),
        "variogram_score": variogram / is_valid.sum(),
    }
