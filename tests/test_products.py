import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import cgan_jax
from downscaling.errors import InputError
from downscaling.forecasting.members import Block
from downscaling.forecasting.products import Products
from downscaling.settings import ProductSettings
from tests.helpers import as_region, run, with_target


@pytest.fixture(scope="module")
def model(finished):
    return cgan_jax.load(finished)


@pytest.fixture
def ensemble_inputs(weather):
    """Two times, two leads and three input members, with the rows running north to south."""
    inputs = weather.drop_vars("precipitation").isel(
        time=[3, 4], y=slice(None, None, -1), y_coarse=slice(None, None, -1)
    )
    shares = xr.DataArray(
        [[0.8, 1, 1.2], [1.1, 0.9, 1.3]], {"lead_time": pd.to_timedelta([6, 30], "h"), "input_member": [0, 1, 2]}
    )
    return inputs.assign(tclw=(inputs["tclw"] * shares).assign_attrs(inputs["tclw"].attrs))


def assert_products_of(members, products, thresholds, hours=1):
    """`members` is `[..., member, y, x]`, in mm/h."""
    depths = members * np.float32(hours)
    np.testing.assert_allclose(products["precipitation_mean"], members.mean(axis=-3), rtol=1e-4, atol=1e-7)
    edges = np.array([0, *thresholds, np.inf], np.float32)
    for number in range(len(edges) - 1):
        in_class = (depths >= edges[number]) & (depths < edges[number + 1])
        np.testing.assert_array_equal(products["class_count"].isel(rain_class=number), in_class.sum(axis=-3))
    for number, edge in enumerate(edges[1:-1]):
        np.testing.assert_allclose(products["exceedance"].isel(threshold=number), (depths >= edge).mean(-3), 1e-6)
    for level in products["quantile"].values:
        exact, ours = (
            np.quantile(depths, level, axis=-3),
            products["precipitation_quantile"].sel(quantile=level) * hours,
        )
        np.testing.assert_allclose(ours, exact, rtol=0.021, atol=0.0021)  # Half a bin.
        np.testing.assert_array_equal(ours == 0, exact == 0)


def products_for(model, weather, members, settings, hours=1.0):
    region = as_region(weather.isel(time=[0]))
    return Products(with_target(model, period_hours=hours).frame(region, model.domain(region), members, 0), settings)


@given(st.integers(1, 70), st.floats(0, 1), st.sampled_from([1.0, 3.0]), st.integers(0, 99))
def test_products_are_those_of_the_members(model, _weather, members, level, hours, seed):
    rng = np.random.default_rng(seed)
    rain = (rng.gamma(0.4, 8, (members, 10, 12)).round(1) * (rng.random((members, 10, 12)) < 0.6)).astype(np.float32)
    products = products_for(model, _weather, members, ProductSettings((5, 0.1, 1), (level, 0, 1)), hours)
    blocks = (Block(0, first, rain[None, first : first + 16, ..., None]) for first in range(0, members, 16))
    assert_products_of(rain[None], products.to_dataset(blocks), (0.1, 1, 5), hours)


def test_a_thousand_members_need_no_more_memory_than_ten(model, weather):
    peaks, block = [], Block(0, 0, np.ones((1, 10, 10, 12, 1), np.float32))
    for members in 10, 10, 1000:
        products = products_for(model, weather, members, ProductSettings())
        tracemalloc.start()
        products.to_dataset(block for _ in range(members // 10))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


def test_the_command_pools_an_input_ensemble_at_each_lead_and_draws_a_map(
    model, finished, ensemble_inputs, tmp_path, capsys
):
    ensemble_inputs.to_netcdf(tmp_path / "inputs.nc")
    command = f"--workdir={finished}", f"--inputs={tmp_path}/inputs.nc", f"--output={tmp_path}/chances.nc"
    assert run(*command, "--config.products.thresholds=0.2,1") == 1 and "Add --products" in capsys.readouterr().err
    command += "--products", "--config.products.thresholds=0.2,1", "--config.sample.members=7"
    (tmp_path / "chances.png").write_text("Somebody's own.")
    assert run(*command) == 1 and "chances.png exists" in capsys.readouterr().err
    (tmp_path / "chances.png").unlink()
    assert run(*command) == 0 and run(*command) == 0
    assert (tmp_path / "chances.png").read_bytes().startswith(b"\x89PNG")

    products, members = xr.load_dataset(tmp_path / "chances.nc"), model.sample(ensemble_inputs, 7)["precipitation"]
    assert_products_of(members.values.reshape(2, 2, 21, 10, 12), products, (0.2, 1))
    assert (
        products["exceedance"].dims == ("time", "lead_time", "threshold", "y", "x") and products["exceedance"].std() > 0
    )
    assert products.attrs["members"] == 21 and products["threshold"].attrs["units"] == "mm"
    np.testing.assert_array_equal(products["lat"], ensemble_inputs["lat"])
    xr.testing.assert_allclose(model.products(ensemble_inputs, 7, thresholds=[1, 0.2]), products)


def test_quantiles_are_optional_and_checked(model, weather):
    inputs = weather.isel(time=[0])
    assert "precipitation_quantile" not in model.products(inputs, 2, quantiles=[])
    with pytest.raises(InputError, match="between 0 and 1"):
        model.products(inputs, 2, quantiles=[90])
