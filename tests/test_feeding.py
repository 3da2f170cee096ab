"""Batches from the disk, from worker processes and from a copy on the devices are the same."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import xarray as xr

from downscaling.data import synthetic
from downscaling.runtime.sharding import Feed, make_mesh
from downscaling.training import examples as feeding
from tests.processes import on_devices
from tests.test_examples import prepare
from verification.platforms import planning_for


def two_regions(folder):
    """They differ in their grids, and each time has three leads."""
    for name, times, shape in ("coast", 30, (5, 6)), ("mountains", 30, (4, 7)):
        weather = synthetic.make_region(name, times, coarse_shape=shape, factor=2)
        by_lead = weather["cape"] * xr.DataArray([1.0, 2.0, 3.0], dims="lead_time")
        weather.assign(cape=by_lead.assign_attrs(units="J/kg")).to_netcdf(folder / f"{name}.nc")
    return prepare(sorted(folder.glob("*.nc")), folder)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return two_regions(tmp_path_factory.mktemp("regions"))


def first(batches, feed, count=3):
    with contextlib.closing(batches):
        return [jax.tree.map(np.array, feed.unpack(batch)) for batch in itertools.islice(batches, count)]


def stream_of(feed, first_step=5):
    return feed.local_slots, int(np.prod(feed.shape)), 7, first_step


def test_a_copy_on_any_number_of_devices_gives_the_batches_of_the_disk():
    on_devices(4, compare_ways_of_feeding)


def compare_ways_of_feeding():
    feeding.COPIED_AT_ONCE = 2**15  # So that each region takes several parts, of which the last overlaps.
    with tempfile.TemporaryDirectory() as folder:
        examples, alone = two_regions(Path(folder)), Feed(make_mesh(jax.devices()[:1]), (3, 6))
        expected = first(feeding.from_disk(examples, alone, stream_of(alone), 0), alone)
        assert set(examples.draws(*stream_of(alone))[0][..., 0].ravel()) == {0, 1}
        for devices in 2, 4:  # Six examples divide among two, and need padding for four.
            feed = Feed(make_mesh(jax.devices()[:devices]), (3, 6))
            found = first(feeding.from_devices(examples, feed, stream_of(feed)), feed)
            jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_workers_give_the_same_batches_in_order_and_outlast_the_signals_of_a_job(examples):
    feed, others = Feed(make_mesh(), (2, 3)), set(multiprocessing.active_children())
    expected = first(feeding.from_disk(examples, feed, stream_of(feed), 0), feed, 24)
    batches = feeding.from_disk(examples, feed, stream_of(feed), 2)
    found = [jax.tree.map(np.array, next(batches)) for _ in range(2)]
    workers = set(multiprocessing.active_children()) - others
    for worker, number in itertools.product(workers, (signal.SIGUSR1, signal.SIGTERM)):
        os.kill(worker.pid, number)
    jax.tree.map(np.testing.assert_array_equal, found + first(batches, feed, 22), expected)
    assert len(workers) == 2 and not any(worker.is_alive() for worker in workers)


def test_slurms_warning_to_all_processes_spares_the_tracker_of_shared_memory():
    code = (
        "import os, signal, time; from multiprocessing import shared_memory; from downscaling.runtime import cluster\n"
        "with cluster.handling_stop_signals(), cluster.deferring_stops():\n"
        "    memory = shared_memory.SharedMemory(create=True, size=8)\n"
        "    os.killpg(0, signal.SIGUSR1); time.sleep(0.3); memory.unlink(); "
        "print(cluster.stop_is_requested(), flush=True)\n"
        "    os._exit(0)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, start_new_session=True)
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.parametrize(("room", "way"), [(3.1, "from_devices"), (2.9, "from_disk")])
def test_a_gpu_keeps_a_dataset_that_takes_a_third_of_what_a_step_leaves(examples, room, way):
    feed = mock.Mock(shape=(1, 2))
    feed.mesh.local_devices = [mock.Mock(memory_stats=lambda: {"bytes_limit": 10**6 + room * examples.size})]
    assert examples.size == 4 * (21 * (30 + 28)) * (3 * 9 + 4)  # Coarse cells, by their predictors and fine cells.
    with planning_for("cuda"), mock.patch.object(feeding, way) as chosen:
        assert feeding.feed_batches(examples, feed, 0, 0, step_bytes=10**6) is chosen.return_value
