"""Runs tasks on threads in this process, where they can share arrays."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import ContextVar, copy_context
from typing import TypeVar

from . import budget
from .blas import one_blas_thread
from .progress import Progress

Item = TypeVar("Item")
Result = TypeVar("Result")

_thread = threading.local()
_in_task = ContextVar("in a task", default=False)  # set only in a copied context, so Ctrl-C cannot leave it set


def in_task() -> bool:
    """Return whether the caller is running inside `thread_map`."""
    return _in_task.get()


def _pool(n_threads: int) -> ThreadPoolExecutor:
    """Return the calling thread's own pool of this size, so that callers on two threads never wait for each other."""
    pools = vars(_thread).setdefault("pools", {})
    if n_threads not in pools:
        pools[n_threads] = ThreadPoolExecutor(n_threads, "scdimred")
    return pools[n_threads]


os.register_at_fork(after_in_child=lambda: vars(_thread).pop("pools", None))  # a child has none of their threads


def thread_map(
    function: Callable[[Item], Result], items: Iterable[Item], *, label: str = "", task_bytes: float = 0
) -> list[Result]:
    """Return `[function(item) for item in items]`, computed on as many threads as the settings and budget allow.

    Items start in order. Choose them from the data alone, never from the worker count, so that results keep their
    bits. A call from inside a task runs in that task's thread. No task is still running when this returns or raises.
    """
    items = list(items)
    results: dict[int, Result] = {}
    waiting = enumerate(items)
    stop = threading.Event()

    def work(progress: Progress) -> None:
        _in_task.set(True)
        try:
            for number, item in waiting:
                if stop.is_set():
                    break
                results[number] = function(item)
                progress.advance()
        except BaseException:
            stop.set()
            raise

    def work_in_pool(progress: Progress, running: threading.Lock) -> None:
        with running, one_blas_thread():
            work(progress)

    n_threads = 1 if in_task() else min(budget.workers_for(task_bytes), len(items))
    with one_blas_thread(), closing(Progress("" if in_task() else label, len(items))) as progress:
        if n_threads <= 1:
            copy_context().run(work, progress)
        else:
            # One future a thread, each drawing items, costs far less than one future an item.
            pool, locks = _pool(n_threads), [threading.Lock() for _ in range(n_threads)]
            try:
                for future in [pool.submit(copy_context().run, work_in_pool, progress, lock) for lock in locks]:
                    future.result()
            except BaseException as error:
                if not isinstance(error, Exception):  # Ctrl-C may have left one of the pool's own locks held
                    vars(_thread).pop("pools", None)
                raise
            finally:
                stop.set()
                for lock in locks:  # unlike waiting for the futures, this is safe after Ctrl-C at any point
                    with lock:
                        pass
    return [results[number] for number in range(len(items))]


def spans(length: int, step: int) -> list[slice]:
    """Return the slices that cut `range(length)` into pieces of `step`."""
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
