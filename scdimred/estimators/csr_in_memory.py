"""Shortcuts for a CSR matrix in memory, where the usual copies of each block would cost as much as the work."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import scipy.sparse as sp

from ..engine.jit import kernel
from ..engine.threads import thread_map
from ..matrix.block import Block, has_repeats, survey_indices
from ..matrix.matrix import Matrix
from ..matrix.source import ArrayVector, CsrSource, Read

PIECE_ENTRIES = 2**17  # a piece stays in a core's own cache from one transform to the next
TASK_PIECES = 32


class _ViewVector(ArrayVector):
    def open(self) -> AbstractContextManager[Read]:
        view = self.array.view()
        view.flags.writeable = False
        return nullcontext(lambda start, stop: view[start:stop])


class _ViewSource(CsrSource):
    block_entries = 2**23  # so many rows of each class that its sums stay in cache


def read_in_place(X: object, matrix: Matrix) -> Matrix:
    """Return the Matrix of X, with large read-only views for blocks where X allows it. It can take no transform."""
    if not (isinstance(X, sp.csr_matrix | sp.csr_array) and X.dtype == matrix.dtype and X.indices.dtype == np.int32):
        return matrix
    source = _ViewSource("X", X.shape, *map(_ViewVector, (X.indptr, X.indices, X.data)))
    source.reader_bytes = max(source.reader_bytes, 8 * min(source.block_entries, X.nnz))  # for a subset of a block
    return Matrix.of(source)


@kernel(fast=True)
def _total_rows(indptr: np.ndarray, data: np.ndarray, totals: np.ndarray) -> bool:
    """Fill in each row's total, and return whether any value is negative."""
    negative = False
    for row in range(len(totals)):
        values, total = data[indptr[row] : indptr[row + 1]], 0.0
        for entry in range(len(values)):
            total += values[entry]
            negative |= values[entry] < 0
        totals[row] = total
    return negative


def _runs(indptr: np.ndarray, rows: slice, n_entries: int) -> list[slice]:
    """Cut the rows into runs of about `n_entries` stored values."""
    marks = np.arange(indptr[rows.start], indptr[rows.stop], n_entries)[1:]
    cuts = np.unique([rows.start, *np.searchsorted(indptr, marks), rows.stop])
    return list(map(slice, cuts[:-1], cuts[1:]))


def _tasks(matrix: Matrix) -> tuple[np.ndarray, list[slice]]:
    assert isinstance(matrix.source, CsrSource)
    indptr = matrix.source.offsets(0, matrix.shape[0])
    return indptr, _runs(indptr, slice(0, matrix.shape[0]), TASK_PIECES * PIECE_ENTRIES)


def plain_totals(X: sp.csr_matrix, matrix: Matrix) -> np.ndarray | None:
    """Return each cell's total. Return None if X has negative, missing or repeated entries, which a scan deals with."""
    if not X.dtype.isnative or X.dtype.itemsize > 8:
        return None
    (indptr, tasks), totals, n_genes = _tasks(matrix), np.empty(X.shape[0]), X.shape[1]
    indices = X.indices.view(f"u{X.indices.itemsize}")

    def is_plain(rows: slice) -> bool:
        own, entries = (
            indptr[rows.start : rows.stop + 1] - indptr[rows.start],
            slice(indptr[rows.start], indptr[rows.stop]),
        )
        largest, rising = survey_indices(own, indices[entries])
        distinct = 0 <= largest < n_genes and (rising or not has_repeats(own, indices[entries], n_genes))
        return distinct and not _total_rows(own, X.data[entries], totals[rows])

    return totals if all(thread_map(is_plain, tasks)) and np.isfinite(totals).all() else None


def transformed(X: sp.csr_matrix, matrix: Matrix) -> sp.csr_matrix:
    """Return a copy of X with the transforms of its Matrix applied. They must keep zeros, and not look at the genes."""
    (indptr, tasks), data, indices = _tasks(matrix), np.empty(X.nnz, matrix.dtype), np.empty_like(X.indices)

    def fill(task: slice) -> None:
        for rows in _runs(indptr, task, PIECE_ENTRIES):
            entries = slice(indptr[rows.start], indptr[rows.stop])
            indices[entries], data[entries] = X.indices[entries], X.data[entries]
            block = Block(indptr[rows.start : rows.stop + 1] - entries.start, indices[entries], data[entries])
            for transform in matrix.transforms:
                transform.apply(block, rows)

    thread_map(fill, tasks)
    return type(X)((data, indices, X.indptr.copy()), shape=X.shape)
