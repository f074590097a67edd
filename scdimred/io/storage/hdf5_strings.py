"""Reads HDF5 strings four times faster than h5py, in which they are most of the cost of opening a small file.

A variable-length string is stored as its length, the address of a collection in the global heap, and its number in
that collection. Any other layout is left to h5py.
"""

import os
from functools import lru_cache

import h5py
import numpy as np

from ...engine.jit import kernel
from ..dataset import as_text

FEWEST_STRINGS = 1000  # fewer are left to h5py
LARGEST_CACHED = 2**21  # bytes: a list of genes, which the next file is likely to repeat
LARGEST_COLLECTION = 2**17
_REFERENCE = np.dtype([("length", "<u4"), ("address", "<i8"), ("number", "<u4")])
_SIGNATURE = int.from_bytes(b"GCOL\x01", "little")


@kernel(inline=True)
def _integer(heap: np.ndarray, at: int, n_bytes: int) -> np.int64:
    value = np.int64(0)
    for byte in range(n_bytes):
        value |= np.int64(heap[at + byte]) << (8 * byte)
    return value


@kernel
def _gather(heap: np.ndarray, lengths: np.ndarray, starts: np.ndarray, numbers: np.ndarray, out: np.ndarray) -> bool:
    """Copy each string into `out`, followed by a zero, and return whether the heap was as expected.

    `starts` gives the offset in `heap` of each string's collection.
    """
    places, current, end, filled, steps_left = np.zeros(2**16, np.int32), -1, 0, 0, 8 * len(lengths) + 2**17
    for name in range(len(lengths)):
        if starts[name] != current:
            current = starts[name]
            if current + 16 > len(heap) or _integer(heap, current, 5) != _SIGNATURE or steps_left < 0:
                return False
            at, end = current + 16, min(current + _integer(heap, current + 8, 6), len(heap))
            while at + 16 <= end and _integer(heap, at, 2):
                places[_integer(heap, at, 2)] = at
                at, steps_left = at + 16 + (_integer(heap, at + 8, 6) + 7) // 8 * 8, steps_left - 1
        at, length = places[numbers[name] & 0xFFFF], lengths[name]
        if (
            not current < at <= end - 16 - length
            or _integer(heap, at, 2) != numbers[name]
            or _integer(heap, at + 8, 6) != length
        ):
            return False
        for byte in range(length):
            out[filled + byte] = heap[at + 16 + byte]
        filled += length + 1
    return True


def _read_from_heap(dataset: h5py.Dataset, start: int, count: int) -> bytes | None:
    """Return `count` strings separated by zeros, or None if they must be left to h5py."""
    offset, file = dataset.id.get_offset(), dataset.file
    plain = offset is not None and file.driver == "sec2" and not file.userblock_size
    if not plain or dataset.id.get_storage_size() != _REFERENCE.itemsize * len(dataset):
        return None
    handle, n_bytes = file.id.get_vfd_handle(), count * _REFERENCE.itemsize
    if len(stored := os.pread(handle, n_bytes, offset + start * _REFERENCE.itemsize)) < n_bytes:
        return None
    references = np.frombuffer(stored, _REFERENCE)
    lengths, addresses, numbers = (references[key].astype(np.int64) for key in ("length", "address", "number"))
    low, high, size = int(addresses.min()), int(addresses.max()), int(lengths.sum()) + count
    if low <= 0 or max(high - low, size) > min(400 * count, 2**30):
        return None
    heap = np.frombuffer(os.pread(handle, high - low + LARGEST_COLLECTION, low), np.uint8)
    out = np.zeros(size, np.uint8)
    found = _gather(heap, lengths, addresses - low, numbers, out) and np.count_nonzero(out) == size - count
    return out[:-1].tobytes() if found else None


def _split(joined: bytes) -> np.ndarray:
    return np.array(joined.decode().split("\0"), object)


_cached_split = lru_cache(maxsize=4)(_split)


def read_text(array: h5py.Dataset, rows: slice = slice(None)) -> np.ndarray:
    """Read a slice of a 1-D HDF5 or zarr array as Python strings."""
    start, stop, step = rows.indices(array.shape[0])
    if isinstance(array, h5py.Dataset) and step == 1 and stop - start >= FEWEST_STRINGS:
        kind = h5py.check_string_dtype(array.dtype)
        if kind and kind.length is None and (joined := _read_from_heap(array, start, stop - start)):
            is_whole = stop - start == array.shape[0]  # pieces of a long list of cells would only fill the cache
            return _cached_split(joined).copy() if is_whole and len(joined) <= LARGEST_CACHED else _split(joined)
    return as_text(array[rows])
