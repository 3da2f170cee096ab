"""Agreement with other libraries, where they define the same thing."""

import numpy as np
import pytest
import scores
import scoringrules
import xarray as xr
from sklearn import metrics

import verification as v
from tests.verification.samples import assert_same, rain

OBS = rain(0, 9, 12).astype(float)
ENSEMBLE = rain(0, 7, 9, 12) + OBS / 2
LABELLED = xr.DataArray(ENSEMBLE, dims=("member", "y", "x")), xr.DataArray(OBS, dims=("y", "x"))


def test_scoringrules():
    options, vectors = {"m_axis": 0}, (OBS.ravel(), ENSEMBLE.reshape(7, -1))
    assert_same(v.crps(ENSEMBLE, OBS), scoringrules.crps_ensemble(OBS, ENSEMBLE, estimator="nrg", **options))
    fair = scoringrules.crps_ensemble(OBS, ENSEMBLE, estimator="fair", **options)
    assert_same(v.crps(ENSEMBLE, OBS, fair=True), fair)
    weighted = scoringrules.twcrps_ensemble(OBS, ENSEMBLE, 2.0, estimator="nrg", **options)
    assert_same(v.threshold_weighted_crps(ENSEMBLE, OBS, threshold=2), weighted)
    assert_same(v.energy_score(ENSEMBLE, OBS), scoringrules.es_ensemble(*vectors))
    variogram = scoringrules.vs_ensemble(*vectors, p=0.5) / (2 * OBS.size)
    assert_same(v.variogram_score(ENSEMBLE, OBS, decay=0, max_distance=20), variogram)


@pytest.mark.parametrize("fair", [False, True])
def test_scores(fair):
    brier = scores.probability.brier_score_for_ensemble(*LABELLED, "member", 1, fair_correction=fair)
    assert_same(v.brier(ENSEMBLE, OBS, threshold=1, fair=fair).mean(), brier.item())
    assert_same(
        v.rank_histogram(ENSEMBLE, OBS) / OBS.size, scores.probability.rank_histogram(*LABELLED, "member").values
    )


@pytest.mark.parametrize("horizon", [1, 4])
def test_diebold_mariano_of_scores(horizon):
    first, second = np.random.default_rng(0).normal([[0.2], [0]], 1, (2, 60))
    series = xr.DataArray([first - second], {"lead": [0], "h": ("lead", [horizon])}, ("lead", "time"))
    peer = scores.stats.statistical_tests.diebold_mariano(series, "lead", "h", method="HLN", statistic_distribution="t")
    test = v.diebold_mariano(first, second, horizon=horizon)
    assert test.statistic == pytest.approx(peer["dm_test_stat"].item(), rel=1e-9)
    assert 1 - test.p_value / 2 == pytest.approx(peer["confidence_gt_0"].item(), rel=1e-9)


def test_scikit_learn():
    # It leaves out a probability that is never forecast. At this threshold there is none.
    weights = np.random.default_rng(0).random(OBS.shape)
    arrays, named = ((OBS >= 1).ravel(), (ENSEMBLE >= 1).mean(0).ravel()), {"sample_weight": weights.ravel()}
    roc, curve = (score(ENSEMBLE, OBS, threshold=1, weights=weights) for score in (v.roc, v.precision_recall))
    false_alarms, hits, _ = metrics.roc_curve(*arrays, **named, drop_intermediate=False)
    assert_same(roc, (false_alarms, hits, metrics.roc_auc_score(*arrays, **named)))
    precision, recall, _ = metrics.precision_recall_curve(*arrays, **named)
    area = metrics.average_precision_score(*arrays, **named)
    assert_same(curve, (recall[::-1], np.r_[np.nan, precision[-2::-1]], area))


def test_pysteps():
    pytest.importorskip("pysteps", reason="pysteps is in the extra 'peers', since it needs a compiler")
    from pysteps.utils.spectral import rapsd
    from pysteps.verification.spatialscores import fss

    assert_same(v.rapsd(OBS), rapsd(OBS, fft_method=np.fft))
    for window in (1, 4, 5):
        assert_same(v.fss(ENSEMBLE[0], OBS, threshold=2, window=window), fss(ENSEMBLE[0], OBS, 2, window))
