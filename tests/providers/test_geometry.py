"""Regridding and winds, against closed forms, SciPy, Shapely, PROJ's geodesics and iris."""

import numpy as np
import pyproj
import pytest
import shapely
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import interpolate

from downscaling import regrid
from downscaling.geometry import grids
from downscaling.geometry.grids import (
    BRITISH_NATIONAL_GRID,
    EARTH_RADIUS,
    GEOGRAPHIC,
    Curvilinear,
    Rectilinear,
    Reduced,
    rotated_pole,
    transform,
)
from downscaling.geometry.regridding import regridder

POLE = rotated_pole(37.5, 177.5)
ROTATED = Rectilinear(POLE, np.linspace(-2, 2, 21), np.linspace(359, 364, 26))
GAUSSIAN_LATITUDES = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(320)[0]))[::-1]
SOURCES = {
    "global, from 0 and the north": Rectilinear(GEOGRAPHIC, np.linspace(90, -90, 361), np.arange(0, 360, 0.5)),
    "rotated": ROTATED,
    "national": Rectilinear(BRITISH_NATIONAL_GRID, np.arange(5e5, 5e4, -12e3), np.arange(3e5, 7.6e5, 12e3)),
    "curvilinear": Curvilinear(*ROTATED.lon_lat()[::-1]),
    "reduced": Reduced(GAUSSIAN_LATITUDES, 20 + 12 * np.r_[0:160, 159:-1:-1]),
}
GREENWICH = Rectilinear(GEOGRAPHIC, np.linspace(51.6, 53.4, 7), np.linspace(-1.5, 1.5, 11))


def moved(values, source, target, method):
    move = regridder(source, target, method)
    return move(values[move.window])


def smooth(grid):
    lon, lat = np.radians(grid.lon_lat())
    return 30 * np.sin(lon) + 20 * np.sin(lat)


def areas(grid):
    """Of a rectilinear grid of angles, on the unit sphere."""
    return np.abs(np.outer(np.diff(np.sin(np.radians(grid.edges[0]))), np.radians(np.diff(grid.edges[1]))))


@pytest.mark.parametrize(
    "target",
    [GREENWICH, Rectilinear(POLE, np.linspace(0.5, -0.5, 5), np.linspace(0.5, 2.5, 6))],
    ids=["plain", "rotated"],
)
@pytest.mark.parametrize(("method", "tolerance"), [("bilinear", 1e-3), ("conservative", 0.12), ("nearest", 0.3)])
@pytest.mark.parametrize("name", SOURCES)
def test_a_smooth_field_stays_in_place(name, method, tolerance, target):
    """It changes by 0.5 a degree, so the tolerances are under a cell of the coarsest source."""
    np.testing.assert_allclose(
        moved(smooth(SOURCES[name]), SOURCES[name], target, method), smooth(target), atol=tolerance
    )


@pytest.mark.parametrize("method", ["bilinear", "nearest", "conservative"])
@pytest.mark.parametrize("name", ["rotated", "national", "curvilinear"])
def test_beyond_the_source_there_is_no_value(name, method):
    source, wide = SOURCES[name], Rectilinear(GEOGRAPHIC, np.arange(40.0, 65), np.arange(-20.0, 20))
    result = moved(np.ones(source.shape), source, wide, method)
    assert result[12, 20] == pytest.approx(1) and 12 < np.nansum(result) < 40
    assert np.isnan(moved(np.ones(source.shape), source, Rectilinear(GEOGRAPHIC, -wide.y, wide.x + 180), method)).all()


def test_a_curvilinear_grid_may_have_a_row_at_the_pole():
    lon, lat = np.meshgrid(np.arange(0.0, 40, 2), np.arange(80.0, 91))
    lon[-1] = 0
    target = Rectilinear(GEOGRAPHIC, np.array([85.0, 90]), np.array([10.0, 20]))
    np.testing.assert_allclose(moved(lat, Curvilinear(lat, lon), target, "bilinear")[0], 85, atol=1e-3)


@given(st.integers(0, 1000))
def test_bilinear_equals_scipys_on_uneven_axes(seed):
    rng = np.random.default_rng(seed)
    y, x, values = 60 - rng.uniform(0.5, 2, 12).cumsum(), rng.uniform(0.5, 2, 9).cumsum(), rng.random((12, 9))
    target = Rectilinear(GEOGRAPHIC, np.linspace(y[-1], y[0], 7), np.linspace(x[0], x[-1], 8))
    expected = interpolate.interpn((y, x), values, np.stack(np.broadcast_arrays(*target.centres())[::-1], -1))
    np.testing.assert_allclose(
        moved(values, Rectilinear(GEOGRAPHIC, y, x + 360), target, "bilinear"), expected, atol=1e-5
    )


@given(st.integers(3, 40), st.integers(3, 40), st.floats(-180, 180))
def test_conservative_regridding_keeps_the_globes_total(rows, columns, west):
    def globe(rows, columns, west):
        return Rectilinear(
            GEOGRAPHIC, (np.arange(rows) + 0.5) * 180 / rows - 90, west + np.arange(columns) * 360 / columns
        )

    source, target, values = globe(17, 23, 0), globe(rows, columns, west), np.random.default_rng(0).random((17, 23))
    assert np.sum(moved(values, source, target, "conservative") * areas(target)) == pytest.approx(
        np.sum(values * areas(source)), rel=1e-9
    )


@pytest.mark.parametrize("step", [0.04, 0.2, 0.6])
@pytest.mark.parametrize("is_rotated_first", [True, False])
def test_conservative_regridding_keeps_the_total_between_projections(step, is_rotated_first):
    rotated = Rectilinear(POLE, np.arange(-6, 6, step), np.arange(355, 367, step))
    plain = Rectilinear(GEOGRAPHIC, np.arange(47, 58, 0.25), np.arange(-10, 8, 0.3))
    source, target = (rotated, plain) if is_rotated_first else (plain, rotated)
    lon, lat = source.lon_lat()
    values = np.random.default_rng(0).gamma(0.3, 5, source.shape) * (np.hypot(lat - 52.5, lon + 1) < 2)
    total = np.nansum(moved(values, source, target, "conservative") * areas(target))
    assert total == pytest.approx(np.sum(values * areas(source)), rel=1e-6)


def test_conservative_weights_equal_shapelys_intersections_measured_on_the_sphere():
    source, sphere = SOURCES["national"], pyproj.Geod(a=1, b=1)
    values = np.random.default_rng(0).random(source.shape)
    (y, x), to_degrees = source.edges, pyproj.Transformer.from_crs(source.crs, GEOGRAPHIC, always_xy=True).transform
    boxes = shapely.segmentize(shapely.box(x[:-1], y[1:, None], x[1:], y[:-1, None]).ravel(), 1000)
    cells = shapely.transform(boxes, lambda points: np.transpose(to_degrees(*points.T)))
    result, (south, west) = moved(values, source, GREENWICH, "conservative"), GREENWICH.edges
    for row, column in (0, 0), (3, 5), (6, 9):
        parts = shapely.intersection(cells, shapely.box(west[column], south[row], west[column + 1], south[row + 1]))
        weights = [abs(sphere.geometry_area_perimeter(part)[0]) for part in shapely.segmentize(parts, 0.005)]
        assert result[row, column] == pytest.approx(np.average(values.ravel(), weights=weights), rel=1e-4)


def test_conservative_regridding_agrees_with_iris():
    pytest.importorskip("iris")
    import iris.analysis
    import iris.cube

    def cube(values, lat, lon):
        axes = [iris.coords.DimCoord(a, n, units="degrees") for a, n in [(lat, "latitude"), (lon, "longitude")]]
        for axis in axes:
            axis.guess_bounds()
        return iris.cube.Cube(values, dim_coords_and_dims=list(zip(axes, [0, 1], strict=True)))

    source = Rectilinear(GEOGRAPHIC, np.arange(55, 50, -0.13), np.arange(-3, 3, 0.17))
    values = np.random.default_rng(0).random(source.shape)
    expected = cube(values, source.y, source.x).regrid(
        cube(smooth(GREENWICH), GREENWICH.y, GREENWICH.x), iris.analysis.AreaWeighted()
    )
    np.testing.assert_allclose(moved(values, source, GREENWICH, "conservative"), expected.data, rtol=1e-9)


def test_gaps_are_left_out_and_a_cell_that_is_mostly_gap_has_no_value():
    values = [[[1, np.nan, 5, np.nan], [2, 3, np.nan, np.nan]] * 2]
    field = xr.DataArray(
        values, {"time": [0], "lat": [-0.015, -0.005, 0.005, 0.015], "lon": np.arange(4.0)}, attrs={"units": "mm"}
    )
    result = regrid(field, xr.Dataset(coords={"lat": [-0.01, 0.01], "lon": [0.5, 2.5]}), "conservative")
    np.testing.assert_allclose(result, [[[2, np.nan]] * 2])
    assert result.dims == ("time", "lat", "lon") and result.attrs == {"units": "mm"} and result["lon"][1] == 2.5


@pytest.mark.parametrize("grid", [GREENWICH, ROTATED], ids=["plain", "rotated"])
def test_the_vorticity_of_a_solid_rotation(grid):
    lat = np.radians(grid.lon_lat()[1])
    u, v = grids.rotate_winds(20 * np.cos(lat), 0 * lat, GEOGRAPHIC, grid, grid.crs)
    np.testing.assert_allclose(
        grids.vorticity(u, v, grid)[1:-1, 1:-1], 40 * np.sin(lat[1:-1, 1:-1]) / EARTH_RADIUS, rtol=1e-4
    )


def test_a_rotated_grids_north_points_at_its_pole():
    u, v = grids.rotate_winds(np.zeros(GREENWICH.shape), np.ones(GREENWICH.shape), POLE, GREENWICH, GEOGRAPHIC)
    lon, lat = GREENWICH.lon_lat()
    azimuth = pyproj.Geod(a=1, b=1).inv(lon, lat, 0 * lon + 177.5, 0 * lat + 37.5)[0]
    np.testing.assert_allclose(np.degrees(np.arctan2(u, v)), azimuth, atol=2e-3)
    np.testing.assert_allclose(transform(np.array(360.0), np.array(0.0), POLE, GEOGRAPHIC), [-2.5, 52.5])
