"""Runs work in this process, in local processes or on a Dask cluster, with only a few results waiting at a time."""

import contextlib
import itertools
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

from downscaling.errors import InputError
from downscaling.readers.records import import_optional
from downscaling.runtime import cluster
from downscaling.runtime.progress import progress

_ONE_AT_A_TIME = threading.Lock()  # A cluster's workers may have threads, but the NetCDF library is not thread-safe.


class Workers(NamedTuple):
    executor: futures.Executor | None
    size: Callable[[], int]  # It returns the number of workers, which may grow on a cluster.

    def run(self, work: Callable[[Any], Any], items: Sequence[Any], title: str) -> Iterator[tuple[Any, Any]]:
        """Yields each item with its result as it finishes. After a failure, work that has begun is still yielded."""
        if self.executor is None or len(items) <= 1:
            yield from ((item, work(item)) for item in progress(items, title))
            return
        waiting, running, failure = iter(items), dict[futures.Future, Any](), None
        with progress(None, title, total=len(items)) as bar:
            while True:
                room = 0 if failure else max(0, 2 * self.size() - len(running))
                running |= {
                    self.executor.submit(_run_locked, work, item): item for item in itertools.islice(waiting, room)
                }
                if not running:
                    break
                for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                    item, failure = running.pop(future), failure or future.exception()
                    if not future.exception():
                        yield item, future.result()
                        bar.update()
        if isinstance(failure, BrokenProcessPool):
            raise InputError("A worker was killed, perhaps for lack of memory. Run it again with fewer workers.")
        if failure:
            raise failure


IN_PROCESS = Workers(None, lambda: 1)


@contextlib.contextmanager
def open_workers(count: int | None, scheduler: str | None) -> Iterator[Workers]:
    """Yields the workers of a Dask cluster, or `count` local processes. By default there is one for each core."""
    if count is not None and (not isinstance(count, int) or count < 1):
        raise InputError(f"workers cannot be {count!r}. Give a whole number of 1 or more, or None.")
    if scheduler:
        with import_optional("distributed", "cluster", "--scheduler").Client(scheduler) as client:
            yield Workers(client.get_executor(pure=False), lambda: max(1, len(client.nthreads())))
        return
    cores = count or (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) or 1
    if cores == 1:
        yield IN_PROCESS
        return
    pool = futures.ProcessPoolExecutor(cores, multiprocessing.get_context("spawn"), cluster.end_with_parent)
    try:
        yield Workers(pool, lambda: cores)
    finally:
        pool.shutdown(cancel_futures=True)


def _run_locked(work: Callable[[Any], Any], item: Any) -> Any:
    with _ONE_AT_A_TIME:
        return work(item)
