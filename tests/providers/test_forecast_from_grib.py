"""Today's GRIB files through a model's recipe. Whatever an error advises must work, and give the right members."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from downscaling.cli.commands import main
from tests.advice import flags_in
from tests.helpers import TINY, run
from tests.providers.test_prepare import SMALL, arguments
from tests.providers.writers import LAT, LON, ifs

DEPTHS = np.random.default_rng(0).gamma(1, 3e-3, (40, 9, 9))  # In m.
DAYS = pd.date_range("2020-01-01", periods=41)


def forecast(start, steps=(24, 48, 72), members=(0, 1, 2), lost=None):
    totals = {(step, member): DEPTHS[member : member + step // 24].sum(0) for step in steps for member in members}
    return b"".join(ifs(total, start, step, number=n) for (step, n), total in totals.items() if (step, n) != lost)


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    """Of a model that was trained on the first day of each forecast."""
    folder = tmp_path_factory.mktemp("grib")
    (folder / "past.grib").write_bytes(b"".join(ifs(depth, day, 24) for depth, day in zip(DEPTHS, DAYS, strict=False)))
    rain = ("time", "lat", "lon"), 1000 * DEPTHS, {"units": "mm"}
    xr.Dataset({"precip": rain}, {"time": DAYS[:-1], "lat": LAT, "lon": LON}).to_netcdf(folder / "gauges.nc")
    recipe = {"inputs.paths": folder / "past.grib", "inputs.leads": "24/72", "period_hours": 24}
    recipe |= {"target.paths": folder / "gauges.nc", "target.product": "daily", "output": folder / "pairs.nc"}
    assert main(arguments(SMALL | recipe)) == 0
    options = f"--config.data.paths={folder}/pairs.nc", "--config.data.patch=4", "--config.train.steps=12"
    assert run(*TINY, *options, f"--workdir={folder}/run", "--mode=train") == 0
    return folder / "run"


@pytest.fixture
def draw(workdir, tmp_path, capsys):
    """Gives the forecast, or else the command's error."""

    def draw(data, *flags):
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.grib").write_bytes(data)
        output, _ = path.with_suffix(".nc"), capsys.readouterr()
        if run(f"--workdir={workdir}", f"--inputs={path}", f"--output={output}", "--config.sample.members=2", *flags):
            assert not output.exists()
            return capsys.readouterr().err.splitlines()[-1]
        return xr.load_dataset(output, decode_timedelta=False)

    return draw


def test_a_forecast_from_grib_has_its_periods_start_and_leads(draw):
    found = draw(forecast("2020-02-01"))
    days = pd.date_range("2020-02-01", periods=4)
    np.testing.assert_array_equal(found["time_bounds"], np.c_[days[:-1], days[1:]])
    assert found["lead_time"].values.tolist() == [24, 48, 72] and (found["forecast_reference_time"] == days[0]).all()
    alone = draw(forecast("2020-02-01", members=[2]))
    np.testing.assert_allclose(alone["precipitation"], found["precipitation"].sel(input_member=2), rtol=1e-3, atol=1e-4)


def test_a_missing_message_is_named_and_its_member_can_be_left_out(draw):
    whole, holed = draw(forecast("2020-02-01")), forecast("2020-02-01", lost=(48, 1))
    error = draw(holed)
    assert "member 1" in error and "2020-02-03" in error
    found = draw(holed, *(flag for flag in flags_in(error) if "without_members" in flag))
    xr.testing.assert_allclose(found["precipitation"], whole["precipitation"].sel(input_member=[0, 2]), atol=1e-4)


@pytest.mark.parametrize(("steps", "leads"), [((24, 48, 96), [24, 48]), ((24, 72, 96), [24, 96]), ((48, 72), [72])])
def test_a_missing_step_is_refused_unless_the_other_days_are_asked_for(draw, steps, leads):
    holed = forecast("2020-02-01", steps, members=[0]), "--config.inputs.leads=24/96"
    assert "incomplete for 2 periods" in (error := draw(*holed))
    assert draw(*holed, *flags_in(error))["lead_time"].values.tolist() == leads


def test_other_leads_than_the_recipes_can_be_asked_for_as_the_error_says(draw):
    late = forecast("2020-02-01", steps=(96, 120), members=[0])
    assert "--config.inputs.leads" in draw(late)
    assert draw(late, "--config.inputs.leads=120/120")["lead_time"].values.tolist() == [120]


def test_an_error_advises_nothing_that_only_a_recipe_can_change(draw):
    error = draw(forecast("2020-02-01T12"))
    assert isinstance(error, str) and "day_start" not in error
