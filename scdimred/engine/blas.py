"""Holds BLAS to one thread: its results change bits with the thread count, and the runner supplies the threads."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_holders = 0
_limits: dict[ThreadpoolController, Any] = {}


@lru_cache(maxsize=1)
def _libraries(n_modules: int) -> ThreadpoolController:
    """Finding the loaded libraries is slow, so look again only after an import."""
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is process-wide, so it lasts until the last of any nested or concurrent holders leaves."""
    global _holders
    import scipy.linalg  # noqa: F401  (loads scipy's own BLAS, so that the limit covers it)

    with _lock:
        _holders += 1
        libraries = _libraries(len(sys.modules))
        if libraries not in _limits:
            _limits[libraries] = libraries.limit(limits=1)
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            while not _holders and _limits:
                _limits.popitem()[1].restore_original_limits()
