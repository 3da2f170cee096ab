"""Each score as other libraries compute it, for NumPy arrays of members `[M, H, W]` and observations `[H, W]`."""

import importlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

THRESHOLD, WINDOW, BLOCK = 1.0, 15, 10
Peer = Callable[[np.ndarray, np.ndarray], Any]


class TooLarge(Exception):
    """The peer would take minutes, or more memory than there is."""


def _module(module: str) -> Any:
    return importlib.import_module(module)


def _labelled(fields: np.ndarray) -> Any:
    return _module("xarray").DataArray(fields, dims=("member", "y", "x")[-fields.ndim :])


def _probability(ensemble: np.ndarray) -> Any:
    return np.mean(ensemble >= THRESHOLD, axis=0, dtype=np.float32)


def _block_means(fields: np.ndarray, size: int) -> np.ndarray:
    height, width = (side // size for side in fields.shape[-2:])
    blocks = fields[..., : height * size, : width * size].reshape(*fields.shape[:-2], height, size, width, size)
    return blocks.sum(axis=-3).sum(axis=-1) / size**2


def _numba_crps(ensemble: np.ndarray, obs: np.ndarray, estimator: str = "qd") -> Any:
    _module("numba")
    return _module("scoringrules").crps_ensemble(obs, ensemble, 0, estimator=estimator, backend="numba")


def _energy(backend: str) -> Peer:
    def score(ensemble: np.ndarray, obs: np.ndarray) -> Any:
        if len(ensemble) * ensemble.size > (1e10 if backend == "numba" else 3e8):
            raise TooLarge
        _module(backend)
        return _module("scoringrules").es_ensemble(obs.ravel(), ensemble.reshape(len(ensemble), -1), backend=backend)

    return score


def _variogram(ensemble: Any, obs: Any, backend: str = "jax") -> Any:
    """Returns the variogram score from scoringrules.

    That takes all pairs of a vector, so it is much faster when each nearby pair is a vector of its own.
    """
    if ensemble.size > 1e7:
        raise TooLarge
    stack, total = _module("jax.numpy" if backend == "jax" else "numpy").stack, 0.0
    _module(backend)
    for dy, dx in itertools.product(range(6), range(-5, 6)):
        if (dy, dx) > (0, 0) and (distance := math.hypot(dy, dx)) <= 5:
            rows, width = len(obs) - dy, obs.shape[1] - abs(dx)
            pairs = [
                stack([a[..., :rows, max(-dx, 0) :][..., :width], a[..., dy:, max(dx, 0) :][..., :width]], axis=-1)
                for a in (obs, ensemble)
            ]
            scores = _module("scoringrules").vs_ensemble(*pairs, m_axis=0, p=0.5, backend=backend)
            total += math.exp(-0.175 * distance) * scores.sum()
    return total / (2 * obs.size)


_jitted_variogram = jax.jit(_variogram)


def _spectra(fields: np.ndarray, obs: np.ndarray) -> Any:
    return [_module("pysteps.utils.spectral").rapsd(field, fft_method=np.fft) for field in fields]


def _fss(ensemble: np.ndarray, obs: np.ndarray) -> Any:
    return [_module("pysteps.verification.spatialscores").fss(member, obs, THRESHOLD, WINDOW) for member in ensemble]


def _roc(ensemble: np.ndarray, obs: np.ndarray) -> Any:
    return _module("pysteps.verification.probscores").ROC_curve(
        _probability(ensemble), obs, THRESHOLD, compute_area=True
    )


def _spread_skill_ratio(ensemble: np.ndarray, obs: np.ndarray) -> Any:
    return np.sqrt(ensemble.var(axis=0, ddof=1).mean() / np.mean((ensemble.mean(axis=0) - obs) ** 2))


def _scorecard(ensemble: np.ndarray, obs: np.ndarray) -> Any:
    """Runs the peers that are fastest at 50x940x940. pysteps has no FSS of probabilities, so it scores one member."""
    fastest = {"crps": "properscoring", "rmseem": "xskillscore", "brier": "scoringrules", "rank_histogram": "scores"}
    return (
        [PEERS[score][peer](ensemble, obs) for score, peer in fastest.items()],
        _spread_skill_ratio(ensemble, obs),
        _spectra(ensemble, obs) + _spectra(obs[None], obs),
        _jitted_variogram(_block_means(ensemble, BLOCK), _block_means(obs, BLOCK)),
        _fss(ensemble[:1], obs),
    )


PEERS: dict[str, dict[str, Peer]] = {
    "crps": {
        "scoringrules": _numba_crps,
        "scoringrules pwm": lambda x, y: _numba_crps(x, y, "pwm"),
        "properscoring": lambda x, y: _module("properscoring").crps_ensemble(y, x, axis=0),
    },
    "log_crps": {"properscoring": lambda x, y: PEERS["crps"]["properscoring"](np.log(x + 0.01), np.log(y + 0.01))},
    "threshold_weighted_crps": {
        "scoringrules": lambda x, y: _module("scoringrules").twcrps_ensemble(y, x, THRESHOLD, m_axis=0),
        "properscoring": lambda x, y: PEERS["crps"]["properscoring"](*(np.maximum(a, THRESHOLD) for a in (x, y))),
    },
    "pooled_crps": {
        "properscoring": lambda x, y: PEERS["crps"]["properscoring"](*(_block_means(a, 4) for a in (x, y)))
    },
    "brier": {
        "scoringrules": lambda x, y: _module("scoringrules").brier_score(
            y >= THRESHOLD, _probability(x), backend="numpy"
        ),
        "properscoring": lambda x, y: _module("properscoring").threshold_brier_score(y, x, THRESHOLD, axis=0),
        "scores": lambda x, y: _module("scores.probability").brier_score_for_ensemble(
            _labelled(x), _labelled(y), "member", THRESHOLD, fair_correction=False
        ),
    },
    "rmseem": {
        "scores": lambda x, y: _module("scores.continuous").rmse(_labelled(x.mean(axis=0)), _labelled(y)),
        "xskillscore": lambda x, y: _module("xskillscore").rmse(_labelled(x.mean(axis=0)), _labelled(y), skipna=True),
    },
    "spread_skill_ratio": {"numpy": _spread_skill_ratio},
    "rank_histogram": {
        "scores": lambda x, y: _module("scores.probability").rank_histogram(_labelled(x), _labelled(y), "member"),
        "pysteps": lambda x, y: _module("pysteps.verification.ensscores").rankhist(x, y),
    },
    "reliability": {
        "pysteps": lambda x, y: _module("pysteps.verification.probscores").reldiag(_probability(x), y, THRESHOLD),
    },
    "roc": {
        "pysteps": _roc,
        "scikit-learn": lambda x, y: _module("sklearn.metrics").roc_curve(
            y.ravel() >= THRESHOLD, _probability(x).ravel()
        ),
    },
    "energy_score": {"scoringrules": _energy("numba"), "scoringrules numpy": _energy("numpy")},
    "variogram_score": {"scoringrules jax": _jitted_variogram, "scoringrules": lambda x, y: _variogram(x, y, "numba")},
    "rapsd": {"pysteps": _spectra},
    "fss": {"pysteps": lambda x, y: _fss(x[:1], y)},
    "ensemble_fss": {"pysteps": _fss},
    "quantiles": {"numpy": lambda x, y: np.nanquantile(x, _module("verification").CENTILES)},
    "scorecard": {"all together": _scorecard},
}
