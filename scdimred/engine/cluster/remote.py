"""The worker's side of a fold: it runs jobs, and keeps a few things from one to the next."""

import pickle
import socket
import threading
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from ...errors import InputError
from ..merge_tree import MergeTree
from ..settings import settings
from ..threads import thread_map
from .parcel import unpack

Kept = TypeVar("Kept")
Outcome = tuple[Any, list[Any]]  # the merged partials of some tasks, and the rows of each

KEPT_FOR = 60.0  # seconds without a job
SPARE_SHARE = 0.65  # of a worker's memory limit: dask starts to spill and pause above it


class Common(NamedTuple):
    """What every job of one fold needs."""

    name: str
    contents: bytes
    paths: list[Path]
    job_bytes: float


_lock = threading.RLock()
_kept: dict[str, tuple[str, Any]] = {}
_expiry: threading.Timer | None = None
_room = 0.0  # bytes that this process may grow to by caching


def _keep(kind: str, name: str, make: Callable[[], Kept]) -> Kept:
    """Only the latest of each kind stays."""
    with _lock:
        if kind not in _kept or _kept[kind][0] != name:
            _kept.pop(kind, None)
            _kept[kind] = name, make()
        return _kept[kind][1]


def _forget_when_idle() -> None:
    global _expiry

    def forget() -> None:
        with _lock:
            _kept.clear()

    with _lock:
        if _expiry is not None:
            _expiry.cancel()
        _expiry = threading.Timer(KEPT_FOR, forget)
        _expiry.daemon = True
        _expiry.start()


def worker_cache(name: str, make: Callable[[float], Kept]) -> Kept:
    """For `reduce_for_worker`: a worker's own cache, made for the bytes it can spare, and kept for later folds."""
    return _keep("cache", name, lambda: make(_room - psutil.Process().memory_info().rss))


def _open(common: Common) -> list[Any]:
    global _room
    from distributed import get_worker

    for path in common.paths:
        if not path.exists():
            raise InputError(
                f"The worker on {socket.gethostname()} cannot see {path}. Keep the input, and the scratch folder "
                "(sd.settings.scratch, or compute.scratch), on storage that every node mounts at the same path."
            )
    worker = get_worker()
    limit = worker.memory_manager.memory_limit or settings.memory
    _room = SPARE_SHARE * limit - worker.state.nthreads * common.job_bytes
    return pickle.loads(common.contents)


def run_job(job: bytes, common: Common) -> Outcome:
    """Fold the tasks of one subtree, one at a time, in this thread."""
    merge, tasks = unpack(job, _keep("common", common.name, lambda: _open(common)))
    tree = MergeTree(len(tasks), merge)

    def run(number: int) -> Any:
        task, outlet = tasks[number]
        total, rows = task()
        tree.add(number, total)
        _forget_when_idle()
        return outlet(rows) if outlet else rows

    rows = [thread_map(run, [number])[0] for number in range(len(tasks))]
    return tree.root(), rows


def join(merge: Callable[[Any, Any], Any], left: Outcome, right: Outcome) -> Outcome:
    """A merge may work in place, and dask may need its inputs again after a worker is lost."""
    return thread_map(lambda total: merge(total, right[0]), [deepcopy(left[0])])[0], left[1] + right[1]
