"""Reading paired datasets: their forms, units, regions and splits."""

import collections

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from downscaling import InputError
from downscaling.cf import units
from downscaling.data.paired import as_paired
from downscaling.data.region import join, open_regions
from downscaling.data.splits import spans, split_regions
from downscaling.settings import DataSettings
from tests.forms import BACKWARDS, with_bounds

AUTOMATIC = DataSettings()


def as_region(dataset, name="region"):
    return join(name, [as_paired(dataset, f"{name}.nc")])


def daily(count, start="2000-01-01", calendar="standard", name="region"):
    times = xr.date_range(start, periods=count, calendar=calendar)
    fields = {"a": (("time", "y_coarse", "x_coarse"), np.zeros((count, 1, 1))), "b": (("y", "x"), [[0]])}
    return as_region(xr.Dataset(fields, {"time": times}), name)


def test_bounds_that_span_the_stamps_of_a_day_are_refused_unless_the_period_is_given(weather):
    daily_sums = with_bounds(weather, 23)
    with pytest.raises(InputError, match="23 hours apart"):
        as_region(daily_sums).targets()[:, 0]
    assert as_region(daily_sums.assign_attrs(period_hours=24)).period_hours == 24


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_files_on_one_grid_join_in_time_and_others_are_other_regions(weather, tmp_path):
    weather.isel(time=slice(25, None), y=BACKWARDS).to_zarr(tmp_path / "late.zarr")
    weather.isel(time=slice(25)).to_netcdf(tmp_path / "early.nc")
    moved = weather.assign_coords(lat=weather["lat"] + 1, lat_coarse=weather["lat_coarse"] + 1)
    moved.assign_attrs(region="=../<b>north").to_netcdf(tmp_path / "moved.nc")
    joined, other = open_regions([tmp_path / name for name in ("late.zarr", "moved.nc", "early.nc")])
    assert (joined.name, other.name) == ("early", "b_north")
    np.testing.assert_array_equal(joined.targets()[:, 0], weather["precipitation"])
    np.testing.assert_array_equal(joined.times(), weather["time"])


@pytest.mark.parametrize(
    ("name", "period", "scale"),
    [("mm/day", None, 1 / 24), ("mm/hr", 24, 1), ("kg m-2 s-1", None, 3600), ("mm", 6, 1 / 6), ("m", 1, 1000)],
)
def test_rain_is_converted_to_mm_per_hour(name, period, scale):
    assert units.rain_scale(name, period) == pytest.approx(scale)


def test_an_unknown_period_is_taken_from_the_rate_only_to_scale_the_transform():
    hours = [units.nominal_hours(name, None) for name in ("mm/day", "mm d-1", "mm/d", "mm/h", "mm/second")]
    assert hours == [24, 24, 24, 1, 1] and units.nominal_hours("mm/day", 6) == 6


@given(st.integers(10, 400), st.sampled_from(["standard", "360_day"]))
def test_the_automatic_split_is_70_10_20_in_time_order(count, calendar):
    region = daily(count, calendar=calendar)
    (splits,) = split_regions([region], AUTOMATIC, {})
    assert [len(splits[name]) for name in ("train", "validation")] == [count * 7 // 10, count // 10]
    np.testing.assert_array_equal(np.concatenate([times.stamps for times in splits.values()]), region.stamps)


def test_ranges_include_their_ends_and_may_differ_by_region():
    ranges = {"train": "2000/2000-02,b=2000-01", "validation": "2000-03-01:2000-03-30", "test": "2000-04,2000-06"}
    a, b = split_regions([daily(200, calendar="360_day", name=name) for name in "ab"], DataSettings(**ranges), {})
    assert [len(times) for times in (*a.values(), b["train"])] == [60, 30, 60, 30]
    assert a["train"].stamps[-1] == "2000-02-30T00:00:00"


def test_splits_with_no_range_share_the_other_times():
    (splits,) = split_regions([daily(111)], DataSettings(test="2000-01"), {})
    assert [len(times) for times in splits.values()] == [70, 10, 31]


def test_adding_data_moves_no_split():
    (before,) = split_regions([daily(50)], AUTOMATIC, {})
    (after,) = split_regions([daily(90)], AUTOMATIC, {"region": spans(before)})
    assert spans(after) == spans(before)


def test_no_region_is_scored_on_a_time_that_another_trains_on():
    short, long = split_regions([daily(100, name="short"), daily(105, name="long")], AUTOMATIC, {})
    assert not set(short["validation"].stamps) & set(long["train"].stamps)
    assert not set(short["test"].stamps) & set(long["validation"].stamps)


def test_a_region_that_lies_within_anothers_training_period_is_refused():
    with pytest.raises(InputError, match="in other regions"):
        split_regions([daily(50, name="short"), daily(500, name="long")], AUTOMATIC, {})


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({"train": "2000-01/2000-02", "test": "2000-02"}, "more than one"),
        ({"test": "1999"}, "none is left for the test"),
        ({"train": "01/02/2000"}, "START/END"),
        ({"train": "nowhere=2000"}, "nowhere"),
    ],
)
def test_bad_ranges_are_refused(ranges, message):
    with pytest.raises(InputError, match=message):
        split_regions([daily(100)], DataSettings(**ranges), {})


def test_a_climate_run_is_split_by_whole_seasons_within_each_period_and_stays_so():
    century, settings = daily(100 * 360, calendar="360_day"), DataSettings(split="seasons")
    slices = [century[330 + 360 * start : 330 + 360 * (start + 10)] for start in (0, 40, 80)]
    both, three = (
        join(
            "region",
            [as_paired(century.files[0].dataset.isel(time=np.concatenate([s.places[:, 1] for s in parts])), "a")],
        )
        for parts in (slices[::2], slices)
    )
    (splits,) = split_regions([both], settings, {})
    for split, years in ("train", 7), ("validation", 1), ("test", 2):
        times = splits[split].files[0].dataset["time"][splits[split].places[:, 1]]
        days = times.resample(time="QS-DEC").count().dropna("time")
        days = days[days > 0]
        assert set(days.values) == {90}
        assert set(collections.Counter((t.year > 2050, t.month) for t in days["time"].values).values()) == {years}
    (later,) = split_regions([three], settings, {"region": spans(splits)})
    assert all(later[split].stamps.tolist() == splits[split].stamps.tolist() for split in splits)
