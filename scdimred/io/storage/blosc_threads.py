"""Blosc's thread setting, which is one for the whole process and belongs to the program that uses us."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


def import_zarr_keeping_blosc_setting() -> None:
    """Importing zarr, as anndata does, turns blosc's threads off. Where the program uses blosc, undo that."""
    if (blosc := sys.modules.get("numcodecs.blosc")) and "zarr" not in sys.modules:
        original = blosc.use_threads
        import_module("zarr")
        vars(blosc)["use_threads"] = original


class _SavedSetting:
    """The setting as we found it, and how many of our calls are running without it."""

    lock = threading.Lock()
    n_calls = 0
    original: bool | None = None


@contextmanager
def without_blosc_threads() -> Iterator[None]:
    """For one call of blosc. Its threads would make ours queue, and would order the blocks of a chunk by chance."""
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
    """The child has none of the threads that were in a call."""
    if _SavedSetting.n_calls:
        vars(sys.modules["numcodecs.blosc"])["use_threads"] = _SavedSetting.original
    _SavedSetting.lock, _SavedSetting.n_calls = threading.Lock(), 0


os.register_at_fork(after_in_child=_after_fork)
