"""Joining partitions into fewer tasks, for a pass whose partial results are large."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from .block import Block
from .matrix import Matrix
from .source import Source

LARGE_PARTIAL = 2**25  # bytes; making and merging more than this for every partition rivals the work itself
MOST_JOINED, FEWEST_TASKS = 8, 8


class _Joined(Source):
    """A source with several of its partitions to a task."""

    def __init__(self, inner: Source, step: int) -> None:
        self.name, self.shape, self.dtype, self.sparse = inner.name, inner.shape, inner.dtype, inner.sparse
        self.reader_bytes, self._inner, self._step = inner.reader_bytes, inner, step
        self.inputs = inner.inputs

    def partition_bounds(self) -> np.ndarray:
        return np.append(self._inner.partition_bounds()[:-1][:: self._step], self.shape[0])

    def blocks(self, rows: np.ndarray, dtype: np.dtype) -> Iterator[tuple[int, Block]]:
        for start, stop in pairwise(np.unique(np.searchsorted(rows, self._inner.partition_bounds()))):
            yield from self._inner.blocks(rows[start:stop], dtype)


def with_long_tasks(matrix: Matrix, partial_bytes: float) -> Matrix:
    """Return the Matrix with partitions that suit partial results of this size. One with a cache is unchanged."""
    step = min(MOST_JOINED, -(-(len(matrix.source.partition_bounds()) - 1) // FEWEST_TASKS))
    if step < 2 or partial_bytes < LARGE_PARTIAL or matrix.cache or isinstance(matrix.source, _Joined):
        return matrix
    return replace(matrix, source=_Joined(matrix.source, step))
