"""A checksum of a source's values, which does not depend on their layout, type or compression.

It is a sum over the rows, so passes can gather it in any order while they read for another purpose.
"""

from typing import Any

import numpy as np

from ..engine.jit import kernel
from ..engine.locks import ForkSafeLock
from .block import Block


@kernel
def _row_sums(indptr: np.ndarray, indices: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """Return the sum, in each row, of each value's bits times an odd number that depends on its gene."""
    sums = np.empty(len(indptr) - 1, np.uint64)
    for row in range(len(sums)):
        genes, values = indices[indptr[row] : indptr[row + 1]], bits[indptr[row] : indptr[row + 1]]
        total = np.uint64(0)
        for entry in range(len(genes)):
            mixed = np.uint32(genes[entry] * np.uint32(0x9E3779B1))
            weight = np.uint32((mixed ^ (mixed >> np.uint32(15))) | np.uint32(1))
            total += np.uint64(weight) * np.uint64(values[entry])
        sums[row] = total
    return sums


def _mixed(numbers: np.ndarray) -> np.ndarray:
    """Scramble 64-bit numbers one to one, with the constants of SplitMix64."""
    numbers = (numbers ^ (numbers >> 30)) * 0xBF58476D1CE4E5B9
    numbers = (numbers ^ (numbers >> 27)) * 0x94D049BB133111EB
    return numbers ^ (numbers >> 31)


def row_checksums(rows: np.ndarray, block: Block) -> np.ndarray:
    """Return a checksum of each row of a block and its number in `rows`. Results store their sum: never change it."""
    single = block.data.astype(np.float32, copy=False)
    sums = _row_sums(block.indptr, block.indices, single.view(np.uint32))
    if block.data.dtype != np.float32:
        remainders = (block.data - single).astype(np.float32)
        sums += _mixed(_row_sums(block.indptr, block.indices, remainders.view(np.uint32)))
    return _mixed(sums + _mixed(rows.astype(np.uint64)))


class RunningChecksum:
    """The sum of the checksums of the rows that this process has read from one source, each counted once."""

    def __init__(self, n_rows: int, dtype: np.dtype) -> None:
        self.total, self.unread = 0, np.ones(n_rows, bool)
        self._dtype, self._lock = dtype, ForkSafeLock()

    def add(self, first: int, block: Block) -> None:
        """Add the new rows of a block that begins at row `first`."""
        unread = self.unread[first : first + block.n_rows]
        if block.data.dtype == self._dtype and unread.any():
            checksums = row_checksums(np.arange(first, first + block.n_rows), block)
            with self._lock.lock:
                self.total += int(checksums[unread].sum())
                unread[:] = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a cluster's workers gather nothing
