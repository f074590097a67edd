"""Caches decompressed values in scratch, so that only the first pass pays for a slow codec.

Counts and gene numbers nearly always fit in 16 bits, which halves what is written and read again.
"""

import os
import shutil
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from ...engine.jit import kernel
from ...engine.locks import ForkSafeLock
from ...engine.scratch import scratch_folder
from ...engine.settings import settings
from ...errors import InputError
from ...matrix.block import Buffers
from ...matrix.source import Read, Vector

SHORTEST = 2**20  # values; less is not worth a file
MEMORY_SHARE = 0.5  # of the budget, so that the files can stay in the page cache
DISK_SHARE = 0.25  # of what is free

_lock = ForkSafeLock()
_cache_files: "weakref.WeakSet[_CacheFile]" = weakref.WeakSet()


@kernel
def _to_uint16(values: np.ndarray, out: np.ndarray) -> bool:
    """Copy the values into `out` as uint16, and return whether that was exact."""
    exact = True
    for entry in range(len(values)):
        value = values[entry]
        small = np.uint16(np.int32(value if 0 <= value <= 65535 else 0))
        out[entry] = small
        exact &= small == value
    return exact


class _CacheFile:
    """A scratch file with room for a whole vector, and a record of the ranges that have been filled."""

    def __init__(self, length: int, dtype: np.dtype) -> None:
        self.dtype, self.n_bytes = dtype, length * dtype.itemsize
        self._path: Path = scratch_folder(0, self) / "values"
        self._path.touch()
        os.truncate(self._path, self.n_bytes)
        self._filled: list[int] = []  # the filled ranges, as start, stop, start, stop, …

    def _has_full_size(self, file: IO[bytes]) -> bool:
        return os.fstat(file.fileno()).st_size == self.n_bytes

    def has(self, start: int, stop: int) -> bool:
        with _lock.lock:
            at = bisect_right(self._filled, start)
            return at % 2 == 1 and stop <= self._filled[at]

    def get(self, start: int, out: np.ndarray) -> bool:
        with suppress(OSError), self._path.open("rb", buffering=0) as file:
            return (
                self._has_full_size(file) and os.preadv(file.fileno(), [out.data], start * out.itemsize) == out.nbytes
            )
        return False

    def put(self, start: int, values: np.ndarray) -> None:
        with suppress(OSError), self._path.open("r+b", buffering=0) as file:  # on a full disk, just decompress again
            if (
                self._has_full_size(file)
                and os.pwrite(file.fileno(), values.data, start * values.itemsize) == values.nbytes
            ):
                with _lock.lock:
                    low, high = (
                        bisect_left(self._filled, start),
                        bisect_right(self._filled, stop := start + len(values)),
                    )
                    self._filled[low:high] = [start] * (low % 2 == 0) + [stop] * (high % 2 == 0)


class _CachedVector(Vector):
    def __init__(self, packed: Vector, allowance: float) -> None:
        self.dtype, self.length, self.reader_bytes = packed.dtype, packed.length, packed.reader_bytes + 2**22
        self._packed, self._allowance = packed, allowance
        self._files: dict[np.dtype, _CacheFile | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _CachedVector, (self._packed, 0)  # a cluster worker keeps nothing

    def _file_for(self, dtype: np.dtype) -> _CacheFile | None:
        """Return the cache file of a dtype, created on first use. None if it does not fit beside the others."""
        with _lock.lock:
            if dtype not in self._files:
                self._files[dtype] = None
                needed = self.length * dtype.itemsize + sum(cache.n_bytes for cache in _cache_files)
                with suppress(OSError, InputError):
                    if needed <= self._allowance and needed <= DISK_SHARE * shutil.disk_usage(settings.scratch).free:
                        _cache_files.add(cache := _CacheFile(self.length, dtype))
                        self._files[dtype] = cache
            return self._files[dtype]

    @contextmanager
    def open(self) -> Iterator[Read]:
        buffers = Buffers()

        def read(start: int, stop: int) -> np.ndarray:
            for cache in list(self._files.values()):
                if cache and cache.has(start, stop):
                    kept = buffers.get(f"kept {cache.dtype}", stop - start, cache.dtype)
                    if cache.get(start, kept):
                        return buffers.cast("values", kept, self.dtype)
            values = decode(start, stop)
            if 2 * self.length <= self._allowance and len(values):
                narrow = buffers.get("kept uint16", len(values), np.uint16)
                kept = narrow if values.itemsize > 2 and _to_uint16(values, narrow) else values
                if cache := self._file_for(kept.dtype):
                    cache.put(start, kept)
            return values

        with self._packed.open() as decode:
            yield read


def with_decode_cache(packed: Vector) -> Vector:
    """Wrap a compressed vector in a cache, unless it is too short to be worth one."""
    if packed.length < SHORTEST or not packed.dtype.isnative:
        return packed
    return _CachedVector(packed, MEMORY_SHARE * settings.memory)
