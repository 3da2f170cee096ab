import numpy as np
import pytest
import xarray as xr

import verification as v
import verification.xarray as vx
from tests.verification.samples import OPTIONS, SCORES, assert_same, case

ENSEMBLE, OBS = case(0, 4, (4, 4, 4))  # Equal lengths, so that only names can tell the axes apart.
COORDS = {"time": xr.date_range("2020", periods=4), "lat": [50.1, 50.2, 50.3, 50.4], "lon": [-0.2, -0.1, 0, 0.1]}
FORECAST = xr.DataArray(ENSEMBLE, COORDS, ("number", *COORDS), attrs={"units": "mm/h"}).transpose("lon", "time", ...)
OBSERVED = xr.DataArray(OBS, COORDS, attrs={"units": "mm h-1"}).transpose("lat", ...)


def pole(latitude):
    return (), 0, {"grid_mapping_name": "rotated_latitude_longitude", "grid_north_pole_latitude": latitude}


@pytest.mark.parametrize("labels", [{"id": list("dbca")}, {"lat": [1.5, 1.5, 2, 0], "lon": [3, 2, 1, 0]}])
def test_stations_are_matched_by_whatever_labels_they_have(labels):
    observed = xr.DataArray(np.arange(4.0), {name: ("station", values) for name, values in labels.items()}, "station")
    assert vx.rmseem(observed.expand_dims(member=2), observed[[2, 0, 3, 1]]) == 0


@pytest.mark.parametrize("name", sorted(SCORES.keys() - {"mean_spectra"}))
def test_each_score_equals_its_namesake(name):
    result = getattr(vx, name)(FORECAST, OBSERVED, **OPTIONS[name])
    result, expected = result.transpose(*COORDS, ..., missing_dims="ignore"), SCORES[name](ENSEMBLE, OBS)
    if isinstance(result, xr.Dataset):
        expected = expected if isinstance(expected, dict) else expected._asdict()
    assert_same({n: a.values for n, a in result.items()} if isinstance(result, xr.Dataset) else result.values, expected)


def test_scores_of_single_fields():
    member = FORECAST.isel(number=0)
    assert_same(vx.fss(member, OBSERVED, threshold=1, window=2).values, v.fss(ENSEMBLE[0], OBS, threshold=1, window=2))
    assert_same(vx.rapsd(member).transpose("time", "wavenumber").values, v.rapsd(ENSEMBLE[0]))
    assert_same(vx.quantiles(OBSERVED, levels=[0.9]).sel(level=0.9).values, np.nanquantile(OBS, 0.9))


def test_the_plain_functions_refuse_labelled_arrays_that_they_would_pair_wrongly():
    ensemble, obs = FORECAST.transpose("number", *COORDS), OBSERVED.transpose(*COORDS)
    assert_same(v.crps(ensemble, obs.assign_coords(lat=obs.lat.astype("f4"))), v.crps(ENSEMBLE, OBS))
    for other in obs.transpose("time", "lon", "lat"), obs.sortby("lat", ascending=False):
        with pytest.raises(ValueError, match=r"verification\.xarray"):
            v.crps(ensemble, other)
    series = obs.sum(["lat", "lon"])
    for compare in v.bootstrap, v.diebold_mariano:
        with pytest.raises(ValueError, match="same 'time' labels"):
            compare(series[1:], series[:-1])


def test_kept_dimensions_and_weights_go_by_name():
    weights = xr.DataArray([4.0, 3, 2, 1], {"lat": COORDS["lat"][::-1]})
    error = FORECAST.mean("number", skipna=False) - OBSERVED
    for keep, others in ("time", ["lat", "lon"]), (["lon", "time"], ["lat"]):
        score = vx.bias(FORECAST, OBSERVED, keep=keep, weights=weights)
        xr.testing.assert_allclose(score, error.weighted(weights).mean(others), atol=1e-6)
    tallies = [vx.rmseem.tally(FORECAST.sel(time=time), OBSERVED.sel(time=time)) for time in COORDS["time"]]
    assert_same(sum(tallies).result(), v.rmseem(ENSEMBLE, OBS))


def test_the_same_labels_in_another_order_type_or_turn_are_matched():
    other = OBSERVED.assign_coords(lat=OBSERVED.lat.astype("f4"), lon=OBSERVED.lon % 360).sortby("lon")
    other = other.isel(lat=slice(None, None, -1), time=[2, 0, 3, 1])
    xr.testing.assert_equal(
        vx.crps(FORECAST.rename(number="run"), other, member_dim="run"), vx.crps(FORECAST, OBSERVED)
    )


@pytest.mark.parametrize(
    ("forecast", "observed", "message"),
    [
        (FORECAST, OBSERVED.assign_coords(lat=OBSERVED.lat + 0.05), "different 'lat'"),
        (FORECAST, OBSERVED.assign_coords(lat=[50.1, 50.2, np.nan, 50.4]), "different 'lat'"),
        (FORECAST, OBSERVED.assign_coords(time=OBSERVED.time + np.timedelta64(1, "h")), "different 'time'"),
        (FORECAST, OBSERVED.convert_calendar("noleap"), "different 'time'"),
        (FORECAST.isel(time=0), OBSERVED.isel(time=1), "different 'time'"),
        (FORECAST.assign_coords(level=850), OBSERVED.assign_coords(level=500), "different 'level'"),
        (FORECAST.assign_coords(crs=pole(39.25)), OBSERVED.assign_coords(rotated=pole(10)), "different projections"),
        (FORECAST, OBSERVED.isel(time=0), "which obs lacks"),
        (FORECAST, OBSERVED.isel(lon=slice(3)), "on the ensemble's dimensions"),
        (FORECAST, OBSERVED.assign_attrs(units="mm/day"), "Convert one"),
        (FORECAST.rename(number="run"), OBSERVED, "member_dim"),
        (FORECAST.rename(lat="j"), OBSERVED.rename(lat="j"), "grid_dims"),
        (FORECAST.to_dataset(name="rain"), OBSERVED, "DataArrays"),
    ],
)
def test_arrays_that_do_not_agree_are_refused(forecast, observed, message):
    with pytest.raises((ValueError, TypeError), match=message):
        vx.variogram_score(forecast, observed)
