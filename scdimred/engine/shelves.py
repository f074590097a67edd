"""Annotations that do not fit the budget: ordinary numpy arrays whose memory is a scratch file.

pandas and anndata need real arrays for the columns of `obs`, and for images in `uns`. A shelved one takes memory only
where it has been touched, and `release_shelves` gives that back. Code that goes through them all calls it as it goes.
"""

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from math import prod
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .locks import ForkSafeLock
from .scratch import require_scratch
from .settings import settings
from .threads import spans

SHELF_BYTES = 2**27  # arrays share a file of this size, since each map keeps a file open
PIECE_BYTES = 2**22


class _Shelf(mmap.mmap):
    """A map of a nameless scratch file, which lasts as long as any array in it."""

    used: int
    descriptor: int
    owner: tuple[object, ...]

    @classmethod
    def of_size(cls, n_bytes: int) -> Self:
        with tempfile.TemporaryFile(dir=settings.scratch) as file:
            file.truncate(n_bytes)
            shelf = cls(file.fileno(), n_bytes)
            shelf.used, shelf.descriptor, shelf.owner = 0, os.dup(file.fileno()), (os.getpid(), settings.scratch)
        weakref.finalize(shelf, os.close, shelf.descriptor)
        return shelf


_shelves: weakref.WeakSet[_Shelf] = weakref.WeakSet()
_changing = ForkSafeLock()


def _reserve(n_bytes: int) -> tuple[_Shelf, int]:
    """Return a shelf of this process, and the start of `n_bytes` in it that nothing else uses."""
    require_scratch(n_bytes)
    with _changing.lock:
        own = (each for each in _shelves if each.owner == (os.getpid(), settings.scratch))
        if (shelf := next((each for each in own if each.used + n_bytes <= len(each)), None)) is None:
            _shelves.add(shelf := _Shelf.of_size(max(n_bytes, SHELF_BYTES)))
        start = shelf.used
        shelf.used += -(-n_bytes // 64) * 64
    return shelf, start


def pieces_of(shape: tuple[int, ...], dtype: DTypeLike) -> list[slice]:
    """Return slices of the rows that each take a few megabytes."""
    return spans(shape[0], max(PIECE_BYTES // max(prod(shape[1:]) * np.dtype(dtype).itemsize, 1), 1))


def shelved(shape: tuple[int, ...], dtype: DTypeLike, rows_at: Callable[[slice], ArrayLike]) -> np.ndarray:
    """Return a shelved array of numbers, filled piece by piece. `rows_at` returns the rows of a slice."""
    shelf, start = _reserve(prod(shape) * np.dtype(dtype).itemsize)
    position = start
    for rows in pieces_of(shape, dtype):  # not through the map, where a full disk would kill the process
        left = np.ascontiguousarray(rows_at(rows), dtype).reshape(-1).view(np.uint8)
        while len(left):
            written = os.pwrite(shelf.descriptor, left.data, position)
            left, position = left[written:], position + written
    return np.ndarray(shape, dtype, shelf, start)


def shelved_copy(array: np.ndarray) -> np.ndarray:
    return shelved(array.shape, array.dtype, array.__getitem__)


def is_shelved(array: object) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, _Shelf)


def release_shelves() -> None:
    """Give back the memory of all shelved arrays. Their values stay, with any changes made to them."""
    with _changing.lock:
        for shelf in _shelves:
            shelf.madvise(mmap.MADV_DONTNEED)
