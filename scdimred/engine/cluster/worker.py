"""The functions that dask runs on its workers during a reduction."""

import pickle
import socket
import threading
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from ...errors import InputError
from .. import budget
from ..merge_tree import MergeTree
from ..read_meter import Reads, counting_reads
from ..settings import settings
from ..threads import thread_map
from .broadcast import TaskUnpickler

Cache = TypeVar("Cache")

CACHE_SECONDS = 60.0  # without a task, after which a worker drops its cache
CACHE_LIMIT = 0.65  # of a worker's memory limit: by default, dask starts to spill and pause above it

_lock = threading.Lock()
_cache: dict[str, Any] = {}  # only the latest, by its name
_cache_expiry = threading.Timer(CACHE_SECONDS, _cache.clear)
_cache_ceiling = 0.0  # bytes that this process may grow to by caching


class Outcome(NamedTuple):
    """The merged partials of a subtree. Also each task's rows, and its worker's address, by the task's number."""

    total: Any
    rows: dict[int, Any]
    workers: dict[int, str]
    reads: list[Reads]


class SharedObjects:
    """A `Broadcast` as a dask result. dask copies it to the workers that need it, and frees it after the pass."""

    def __init__(self, pickled: bytes, paths: list[Path], subtree_bytes: float) -> None:
        self._pickled, self._paths, self._subtree_bytes = pickled, paths, subtree_bytes
        self._opened: tuple[list[object], threading.Semaphore] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return SharedObjects, (self._pickled, self._paths, self._subtree_bytes)

    def open(self, n_threads: int, memory: int) -> tuple[list[object], threading.Semaphore]:
        """Return the objects, unpickled once, and a semaphore that admits as many subtrees as fit in `memory`."""
        global _cache_ceiling
        with _lock:
            if self._opened is None:
                if hidden := [path for path in self._paths if not path.exists()]:
                    raise InputError(
                        f"The worker on {socket.gethostname()} cannot see {hidden[0]}. Keep the input, and the scratch "
                        "folder (sd.settings.scratch, or compute.scratch), on storage that every node mounts at the "
                        "same path."
                    )
                _cache_ceiling = CACHE_LIMIT * memory - n_threads * self._subtree_bytes
                n_fitting = int((memory - budget.RUNTIME) / max(self._subtree_bytes, 1))
                self._opened = pickle.loads(self._pickled), threading.Semaphore(max(n_fitting, 1))
            return self._opened


def worker_cache(name: str, make: Callable[[float], Cache]) -> Cache:
    """Return this worker's cache called `name`, or replace its cache by `make(spare bytes)`.

    An object whose `reduce_for_worker` method names this function becomes that cache when it reaches a worker.
    """
    if (cache := _cache.get(name)) is None:
        _cache.clear()
        cache = _cache[name] = make(_cache_ceiling - psutil.Process().memory_info().rss)
    return cache


def _postpone_cache_expiry() -> None:
    global _cache_expiry
    with _lock:
        _cache_expiry.cancel()
        _cache_expiry = threading.Timer(CACHE_SECONDS, _cache.clear)
        _cache_expiry.daemon = True
        _cache_expiry.start()


def reduce_subtree(leaves: range, pickled: bytes, shared: SharedObjects) -> Outcome:
    """Run the tasks of one subtree in this thread, and merge their partials."""
    from distributed import get_worker

    worker = get_worker()
    objects, admission = shared.open(worker.state.nthreads, worker.memory_manager.memory_limit or settings.memory)
    merge, tasks = TaskUnpickler(pickled, objects).load()
    tree = MergeTree(len(leaves), merge)

    def run(index: int) -> object:
        task, on_worker = tasks[index]
        total, rows = task()
        tree.add(index, total)
        _postpone_cache_expiry()
        return on_worker(rows) if on_worker else rows

    with admission, counting_reads() as reads:
        rows = {leaf: thread_map(run, [index])[0] for index, leaf in enumerate(leaves)}
    return Outcome(tree.root(), rows, dict.fromkeys(leaves, worker.address), [reads])


def merge_outcomes(merge: Callable[[Any, Any], Any], left: Outcome, right: Outcome) -> Outcome:
    """Merge two sibling subtrees. `merge` may work in place and dask may need `left` again, so it gets a copy."""
    (total,) = thread_map(lambda copy: merge(copy, right.total), [deepcopy(left.total)])
    return Outcome(total, left.rows | right.rows, left.workers | right.workers, left.reads + right.reads)
