"""Times `downscaling prepare` on synthetic radar days of the UK's full size, and compares it with iris."""

import datetime
import functools
import gzip
import importlib.util
import tarfile
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import nimrod_files
from benchmarks.timing import run_module, seconds

COLUMNS = ("seconds", "peak_gib", "peer_seconds", "speedup")
COMMAND_DAYS = {"prepare_day": 1, "prepare_ten_days": 10}
NAMES = ("nimrod_day", *COMMAND_DAYS)
RECIPE = "configs/prepare_cooper.py:uk"
START = datetime.datetime(2018, 1, 1)
VARIABLES = ("tp", "cp", "sp", "tisr", "cape", "tclw", "tcwv", "u700", "v700")


def measure(name: str) -> list[dict[str, Any]]:
    """Returns the row of one benchmark.

    `nimrod_day` reads a day's tar file into 24 fields in memory. The others run the whole command on one core.
    """
    if not importlib.util.find_spec("pyproj"):  # The other benchmarks run without the data stack.
        return []
    with tempfile.TemporaryDirectory() as temporary:
        _write_files(folder := Path(temporary), COMMAND_DAYS.get(name, 1))
        if name in COMMAND_DAYS:
            return [dict(zip(COLUMNS, (*_command(folder), None, None), strict=True))]
        ours = seconds(lambda: _hourly_fields(folder))
        theirs = seconds(lambda: _with_iris(folder)) if importlib.util.find_spec("iris") else None
    return [dict(zip(COLUMNS, (ours, None, theirs, theirs and theirs / ours), strict=True))]


def _command(folder: Path) -> tuple[float, float]:
    """Returns the command's time in seconds, and its peak memory in GiB."""
    options = {"target.paths": folder / "radar", "inputs.paths": folder / "era5.nc", "output": folder / "uk.nc"}
    flags = [f"--config.{field}={value}" for field, value in options.items()]
    flags += [f"--config.{field}=" for field in ("dates", "terrain.elevation", "terrain.land")]
    return run_module("downscaling", "prepare", f"--config={RECIPE}", "--workers=1", *flags)


def _hourly_fields(folder: Path) -> list[np.ndarray]:
    """Returns a day's fields, by the command's own code. Imports and regridding weights are timed, as for iris."""
    from downscaling.preparation.fields import over_period
    from downscaling.preparation.recipe import grids_of, read_recipe, regridder_for
    from downscaling.readers import catalogue, records

    recipe = read_recipe(RECIPE, {})
    scans = catalogue.settle(catalogue.scan(folder / "radar/0.tar", records.Query()))
    regridder = functools.partial(regridder_for, target=grids_of(recipe.grid, ()).fine, method="bilinear")
    ends = scans[0].end + records.HOUR * np.arange(1, 25)
    return [over_period(scans, end, recipe, "mm/h", regridder) for end in ends.tolist()]


def _write_files(folder: Path, days: int) -> None:
    """Writes the inputs. As in a real composite, two thirds is out of range, and a scan compresses to about 250 kB."""
    import xarray as xr

    from downscaling.data.synthetic import smooth_noise

    rng, (y, x) = np.random.default_rng(0), np.ogrid[:2175, :1725]
    rain = 2 * np.maximum(smooth_noise((2175, 1725), 40, rng) + 0.2 * smooth_noise((2175, 1725), 2, rng) - 1, 0) ** 1.5
    gaps = np.where(np.hypot((y - 1120) / 720, (x - 700) / 520) < 1, 0, np.nan)
    scans = [nimrod_files.composite(np.roll(rain, 7 * n, axis=1) + gaps, START) for n in range(12)]
    (folder / "radar").mkdir()
    for day in range(days):
        times = [START + datetime.timedelta(days=day, minutes=5 * n) for n in range(288)]
        dated = (
            (t, s[:4] + np.array(t.timetuple()[:6], ">i2").tobytes() + s[16:])
            for t, s in zip(times, scans * 24, strict=True)
        )
        nimrod_files.write_day(folder / f"radar/{day}.tar", dated)
    coords = {
        "time": xr.date_range(START, periods=24 * days + 1, freq="h"),
        "latitude": np.arange(60, 48.4, -0.25),
        "longitude": np.arange(-8.5, 3.1, 0.25),
    }
    shape, units = [len(values) for values in coords.values()], {"tp": "m", "cp": "m", "tisr": "J m**-2"}
    fields = {
        name: (list(coords), rng.random(shape, np.float32) / 1000, {"units": units.get(name, "1")})
        for name in VARIABLES
    }
    xr.Dataset(fields, coords, {"GRIB_centre": "ecmf"}).to_netcdf(folder / "era5.nc")


def _with_iris(folder: Path) -> list[Any]:
    """Returns a day's fields, by the fastest use of iris.

    Each scan is cropped, an hour is averaged before it is regridded, and the regridder is reused.
    """
    import iris.analysis
    import iris.fileformats.nimrod

    system = iris.coord_systems.GeogCS(6378137, inverse_flattening=298.257223563)
    axes = [
        (iris.coords.DimCoord(start + 0.01 * np.arange(940), name, units="degrees", coord_system=system), axis)
        for axis, (name, start) in enumerate([("latitude", 49.555), ("longitude", -7.445)])
    ]
    target, regridder, hours = iris.cube.Cube(np.zeros((940, 940), np.float32), dim_coords_and_dims=axes), None, []
    with tarfile.open(folder / "radar/0.tar") as archive, warnings.catch_warnings(action="ignore"):
        members = archive.getmembers()
        for first in range(0, len(members), 12):
            scans = []
            for member in members[first : first + 12]:
                (folder / "scan.dat").write_bytes(gzip.decompress(archive.extractfile(member).read()))  # type: ignore[union-attr]
                cube = next(iris.fileformats.nimrod.load_cubes([str(folder / "scan.dat")]))
                scans.append(cube[570:1650, 400:1110])
            hour = scans[0].copy(np.ma.mean([scan.data for scan in scans], axis=0))
            regridder = regridder or iris.analysis.Linear("mask").regridder(hour, target)
            hours.append(regridder(hour).data)
    return hours
