"""Turns blosc's threads off for our calls, and restores the setting, which is global to the process."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


def import_zarr_keeping_blosc_setting() -> None:
    """Import zarr, which turns blosc's threads off, and restore the setting if the program uses blosc."""
    if (blosc := sys.modules.get("numcodecs.blosc")) and "zarr" not in sys.modules:
        original = blosc.use_threads
        import_module("zarr")
        vars(blosc)["use_threads"] = original


class _SavedSetting:
    """The program's own setting, and the number of our calls that are running with threads off."""

    lock = threading.Lock()
    n_calls = 0
    original: bool | None = None


@contextmanager
def without_blosc_threads() -> Iterator[None]:
    """Turn blosc's threads off. They would make ours queue, and order a chunk's blocks unpredictably."""
    from numcodecs import blosc

    with _SavedSetting.lock:
        if not _SavedSetting.n_calls:
            _SavedSetting.original, blosc.use_threads = blosc.use_threads, False
        _SavedSetting.n_calls += 1
    try:
        yield
    finally:
        with _SavedSetting.lock:
            _SavedSetting.n_calls -= 1
            if not _SavedSetting.n_calls and blosc.use_threads is False:
                blosc.use_threads = _SavedSetting.original


def _after_fork() -> None:
    """Restore the setting in a forked child, which has none of the threads that were in a call."""
    if _SavedSetting.n_calls:
        vars(sys.modules["numcodecs.blosc"])["use_threads"] = _SavedSetting.original
    _SavedSetting.lock, _SavedSetting.n_calls = threading.Lock(), 0


os.register_at_fork(after_in_child=_after_fork)
