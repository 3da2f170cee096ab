"""Files and recipes of absurd sizes are refused before the memory or the time is spent."""

import gzip
import io
import json
import re
import subprocess
import sys
import zipfile

import h5py
import ncompress
import netCDF4
import numpy as np
import rasterio
import zarr

from tests.helpers import ROOT
from tests.providers import writers
from tests.providers.test_readers import SCAN, zipped

CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
from downscaling import InputError, limits, open_rainfall
from downscaling.cf.declaration import Declaration
from downscaling.preparation import inspection, pipeline
limits.FREE_BYTES, limits.FREE_PARTS = 10**5, 100  # So that the bombs are quick to make.
for case in json.load(sys.stdin):
    try:
        if isinstance(case, dict):
            pipeline.prepare(config=sys.argv[1], overrides=case)
        else:
            inspection.inspect([case], Declaration(), None) if case.endswith(".tif") else open_rainfall(case).load()
        print("Accepted")
    except InputError as error:
        print(error)
"""
RECIPES = [  # There are no such inputs, so these are refused before any file is looked for.
    ({"grid.box": "-90,90,0,360", "grid.resolution": "1e-4"}, "at most 100,000,000 cells"),
    ({"grid.box": "0,1e-12,0,1"}, "SOUTH,NORTH"),
    ({"grid.resolution": "10", "grid.factor": "64"}, "neither the pole"),
    ({"grid.pole": "200,0"}, "rotated north pole"),
    ({"inputs.via": "0.001,0.001"}, "inputs.via.*at most"),
    ({"dates": "0001/9000"}, "over 3,000,000 periods"),
    ({"dates": "9999"}, "years 1 to 9998"),
    ({"dates": "2020/2016"}, "in order"),
    ({"inputs.leads": "9" * 400}, "up to 100,000"),
    ({"inputs.leads": ",".join(map(str, range(2000)))}, "up to 1000"),
    ({"inputs.leads": ",".join(map(str, range(100))), "grid.factor": "1"}, "limit is 500,000,000"),
    ({"inputs.variables": "a/b"}, "names, such as"),
    ({"inputs.variables": "time_bounds"}, "uses itself"),
]


def hollow_netcdf(path, **sizes):
    """Its values are never written, so it is small."""
    with netCDF4.Dataset(path, "w") as file:
        for name, size in ({"time": 1, "number": 1, "lat": 2, "lon": 2} | sizes).items():
            file.createDimension(name, size)
            axis = file.createVariable(name, "f8", name, "zlib", chunksizes=[min(size, 10**5)])
            if size <= 10**5:
                axis[:] = np.arange(size) / (size if name in ("lat", "lon") else 1)
        file["time"].units, file.period_hours = "hours since 2000-01-01", 1
        file.createVariable("pr", "f4", list(file.dimensions), chunksizes=[1] * len(file.dimensions)).units = "mm/h"


def write_bombs(folder):
    """By each file's name, what its refusal says."""
    zeros, grib = b"CDF\x01" + bytes(10**7), writers.mrms(1.0, "2022-01-01T12", 9)
    side = (60_000).to_bytes(4)
    contents = {
        "a.gz": gzip.compress(zeros),
        "a.Z": ncompress.compress(zeros),
        "stream.gz": gzip.compress(gzip.compress(gzip.compress(b"") * 10**6)),
        "scans.gz": gzip.compress(SCAN.replace(b"Composite", b"Estimates") * 5000),
        "messages.gz": gzip.compress(grib * 500),
        "deep": gzip.compress(gzip.compress(gzip.compress(gzip.compress(gzip.compress(SCAN))))),
        "wide.grib": grib[:43] + (60_000**2).to_bytes(4) + grib[47:67] + 2 * side + grib[75:],
        "wide.dat": SCAN[:34] + 2 * (30_000).to_bytes(2) + SCAN[38:520] + (2 * 30_000**2).to_bytes(4),
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    zipped(folder / "a.zip", {"a": zeros})
    for name, members in {
        "bytes.zip": {"a": bytes(10**5)},
        "files.zip": dict.fromkeys(map(str, range(99)), b""),
    }.items():
        inner = zipped(io.BytesIO(), members).getvalue()  # Each is within the limit, but not all together.
        zipped(folder / name, {"all": zipped(io.BytesIO(), dict.fromkeys(map(str, range(9)), inner)).getvalue()})
    with zipfile.ZipFile(folder / "bzip2.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a", SCAN)
    with h5py.File(writers.odim(folder / "wide.h5", np.uint8([[1]]), "RATE", True), "r+") as file:
        del file["dataset1/data1/data"]
        file.create_dataset("dataset1/data1/data", (10**9, 10**9), "u1", chunks=(9, 9))
    hollow_netcdf(folder / "long.nc", time=10**10)
    hollow_netcdf(folder / "wide.nc", lat=10**5, lon=10**5)
    hollow_netcdf(folder / "members.nc", number=10**7)
    hollow_netcdf(folder / "fields.nc", time=10**5, number=300)
    zarr.open_group(folder / "long.zarr").create_array("time", shape=[10**10], dtype="f8", dimension_names=["time"])
    place = {"crs": "EPSG:4326", "transform": rasterio.Affine.scale(1e-9), "sparse_ok": True, "bigtiff": "yes"}
    rasterio.open(folder / "wide.tif", "w", "GTiff", 10**9, 100, 1, dtype="uint8", **place).close()
    return (
        dict.fromkeys(["a.gz", "a.Z", "a.zip", "stream.gz", "bytes.zip"], "unpacks to over .* GiB")
        | dict.fromkeys(["scans.gz", "messages.gz", "files.zip"], "unpacks to over .* files and fields")
        | dict.fromkeys([path.name for path in folder.glob("wide.*")], "cells, and the limit is")
        | dict.fromkeys(["long.nc", "long.zarr"], "along its dimensions")
        | {"members.nc": "levels and members", "fields.nc": "more fields", "deep": "4 deep", "bzip2.zip": "deflate"}
    )


def test_absurd_sizes_are_refused_within_a_gibibyte(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # Each thread's buffers would count.
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    cases = [(name, f"{name} .*{message}") for name, message in write_bombs(tmp_path).items()]
    cases += [({"grid.box": "0,50,0,50", "inputs.paths": "none"} | change, message) for change, message in RECIPES]
    command = [sys.executable, "-c", CAPPED, f"{ROOT}/configs/prepare_own_region.py"]
    given = json.dumps([case for case, _ in cases])
    done = subprocess.run(command, input=given, text=True, capture_output=True, cwd=tmp_path, timeout=120, check=False)
    assert not done.returncode, done.stderr
    found = zip(cases, done.stdout.splitlines(), strict=True)
    assert not [(message, line) for (_, message), line in found if not re.search(message, line)]
