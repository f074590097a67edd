"""Limits BLAS to one thread, since its results change with its thread count. `thread_map` supplies the threads.

Some builds of BLAS have one limit for the process, and others one for each thread. The first kind is restored when
the last `one_blas_thread` block in the process ends, and the second when the last one on that thread does.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from threading import Thread, get_ident

from threadpoolctl import LibController, ThreadpoolController

from .locks import ForkSafeLock

_guard = ForkSafeLock()
_holders: dict[object, int] = {}  # a token for each open block, and its thread
_earlier: dict[tuple[str, int], tuple[LibController, int]] = {}  # counts to restore, by library and limiting thread
_per_thread: dict[str, bool] = {}  # whether each library's limit applies to one thread only
_n_modules = 0  # the size of sys.modules at the last search for libraries


@lru_cache(maxsize=1)
def _loaded_libraries(n_modules: int) -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _libraries() -> list[LibController]:
    """Return the loaded BLAS libraries. The search is slow, so it is repeated only after an import.

    It never runs while another thread works, which could deadlock: it holds the loader's lock and waits for the GIL,
    and a task that imports an extension does the reverse.
    """
    global _n_modules
    if not _n_modules or set(_holders.values()) == {get_ident()}:
        _n_modules = len(sys.modules)
    return _loaded_libraries(_n_modules)


def _set_threads(library: LibController, count: int) -> None:
    """Set a library's limit from any thread. threadpoolctl 3.8 ignores all but the first thread that sets it."""
    getattr(library, "_real_set_num_threads", library.set_num_threads)(count)


def _count_on_another_thread(library: LibController) -> int:
    counts: list[int] = []
    (thread := Thread(target=lambda: counts.append(library.get_num_threads()))).start()
    thread.join()
    return counts[0]


def _hold(holder: object) -> None:
    with _guard.lock:
        _holders[holder] = get_ident()
        for library in _libraries():
            if (count := library.get_num_threads()) not in (1, None):
                _earlier.setdefault((library.filepath, get_ident()), (library, count))
                _set_threads(library, 1)
                if library.filepath not in _per_thread:
                    _per_thread[library.filepath] = _count_on_another_thread(library) != 1


def _release(*holders: object) -> None:
    """End these blocks, and restore the limits that none needs. It is safe to call again after an interrupt."""
    with _guard.lock:
        for holder in holders:
            _holders.pop(holder, None)
        for (name, thread), (library, count) in reversed(list(_earlier.items())):
            thread_is_done = thread == get_ident() and thread not in _holders.values()
            if thread_is_done if _per_thread.get(name) else not _holders:
                _set_threads(library, count)
                _earlier.pop((name, thread), None)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread inside a `with` block. Blocks may be nested, or overlap on several threads."""
    import scipy.linalg  # noqa: F401  (loads scipy's own BLAS, so that the limit covers it)

    holder = object()
    try:
        try:
            _hold(holder)
            yield
        finally:
            _release(holder)
    except BaseException:  # Ctrl-C may have come during the release
        _release(holder)
        raise


def _forget_other_threads() -> None:
    _release(*(holder for holder, thread in list(_holders.items()) if thread != get_ident()))


os.register_at_fork(after_in_child=_forget_other_threads)
