"""Files as other users bring them, against the values that pygrib, netCDF4, h5py and rasterio give."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from downscaling import InputError, open_field, open_rainfall
from tests.advice import options_in

FOLDER = Path(os.environ.get("DOWNSCALING_TEST_DATA", ""), "providers/reported")
CASES = json.loads((FOLDER / "cases.json").read_text()) if (FOLDER / "cases.json").exists() else [{"id": "no data"}]


def assert_expected(rain, expected):
    values = rain.values.astype(float)
    found = {
        "mean_mm_h": np.nanmean(values),
        "max_mm_h": np.nanmax(values),
        "period_hours": rain.attrs["period_hours"],
        "n_times": rain.sizes["time"],
        "last_time": rain.indexes["time"][-1].isoformat()[:16],
        "lat_min": float(rain["lat"].min()),
        "lon_min": float(rain["lon"].min()),
    }
    for key, value in expected.items():
        assert found[key] == (value if key == "last_time" else pytest.approx(value, rel=2e-3)), key


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_a_reported_file_is_read_rightly_or_refused(real_data, case):
    path, options = FOLDER / case["file"], case["options"] or {}
    if case["must"] == "refuse":
        for given in {}, options, {"product": "daily"}, {"variable": "prhmax"}, {"variable": "tp"}:
            with pytest.raises(InputError, match=path.name):
                open_rainfall(path, **given).load()
        return
    if case["must"] == "read-or-ask":
        with pytest.raises(InputError, match=path.name) as question:
            open_rainfall(path)
        options = options or {"product": "era-interim"}
        assert options in options_in(question.value)
    assert_expected(open_rainfall(path, **options), case["expected"])


def test_the_second_field_of_a_message_is_found(real_data):
    u, v = (open_field(FOLDER / "gfs-2p5", name) for name in ("u850", "v850"))
    assert v.shape == (1, 73, 144) and abs(v.mean()) < 0.5 < v.std() and not np.allclose(u, v)


@pytest.mark.parametrize(
    ("name", "lat", "lon"),
    [("knmi", 49.362, 0.0), ("radolan-rw", 46.9526, 3.5889)],  # KNMI's attribute, and DWD's description of the format.
)
def test_radar_grids_have_their_south_western_corner(real_data, name, lat, lon):
    corner = open_rainfall(FOLDER / name)[0, 0, 0]
    np.testing.assert_allclose([corner["lat"], corner["lon"]], [lat + 0.0045, lon + 0.0065], atol=0.002)
