"""The sample of cells that a panel is designed on, held in memory, and the statistics of its classes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import scipy.sparse as sp

from ...engine import budget
from ...engine.jit import kernel
from ...matrix.block import Block, Buffers, take
from ...matrix.matrix import Matrix
from ...matrix.scan import load_sparse, scan
from ...stats.moments import Groups, Moments

MOST_CELLS = 30_000
MOST_ENTRIES = 25_000_000  # stored values
FEWEST_IN_A_CLASS = 50  # sampled even where that passes the two limits
TILE_ROWS = 2048
ROUNDING = 1e-12  # of a sum of squares


@kernel
def _add_sums(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, rows: np.ndarray, sums: np.ndarray) -> None:
    """Add each gene's Σx, Σx² and number of values other than zero, over these rows."""
    for row in rows:
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            gene, value = np.uint64(indices[entry]), np.float64(data[entry])
            sums[gene, 0] += value
            sums[gene, 1] += value * value
            sums[gene, 2] += value != 0


@kernel
def _fill(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, rows: np.ndarray, columns: np.ndarray, out: np.ndarray
) -> None:
    for number, row in enumerate(rows):
        line = out[number]
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            line[columns[np.uint64(indices[entry])]] = data[entry]


def dense_rows(values: sp.csr_matrix, rows: np.ndarray, genes: np.ndarray) -> np.ndarray:
    """Return `values[rows][:, genes].toarray()`, without the sparse copies."""
    columns = np.full(values.shape[1], len(genes), np.uint32)  # other genes go to a last column, which is dropped
    columns[genes] = np.arange(len(genes))
    out = np.zeros((len(rows), len(genes) + 1), values.dtype)
    _fill(values.indptr, values.indices, values.data, rows, columns, out)
    return out[:, :-1]


def row_moments(values: sp.csr_matrix, rows: np.ndarray) -> Moments:
    """Return the moments of each gene over some rows, with the number of rows in which it is detected."""
    sums = np.zeros((values.shape[1], 3))
    _add_sums(values.indptr, values.indices, values.data, rows, sums)
    total, squares, detected = sums.T
    mean = total / len(rows)
    scatter = squares - total * mean
    return Moments(np.array([len(rows)]), mean, np.where(scatter > ROUNDING * squares, scatter, 0), detected)


def stacked(parts: list[Moments]) -> Moments:
    return Moments(*(np.array([getattr(each, name) for each in parts]) for name in ("n", "mean", "scatter")))


@dataclass(frozen=True, eq=False)
class CellSample:
    """Some `rows` of `values`, each with its class and perhaps its donor. Several samples may share `values`."""

    values: sp.csr_matrix
    rows: np.ndarray
    labels: np.ndarray
    donors: np.ndarray | None = None

    @cached_property
    def classes(self) -> np.ndarray:
        """The classes that have a row. Tables by class have a line for each of these."""
        return np.unique(self.labels)

    @cached_property
    def members(self) -> list[np.ndarray]:
        """For each of `classes`, the positions of its cells in this sample."""
        order = np.argsort(self.labels, kind="stable")
        return np.split(order, np.searchsorted(self.labels[order], self.classes[1:]))

    def each_class(self) -> Iterator[Moments]:
        return (row_moments(self.values, self.rows[members]) for members in self.members)

    def class_moments(self) -> Moments:
        """Return the moments of each class and gene."""
        return stacked(list(self.each_class()))

    def of_genes(self, genes: np.ndarray) -> Self:
        """Return a copy with only its own rows, and these genes."""
        columns = np.full(self.values.shape[1], -1, np.int32)
        columns[genes] = np.arange(len(genes))
        block = Block(self.values.indptr.astype(np.int64), self.values.indices.view(np.uint32), self.values.data)
        values = take(block, self.rows, columns, Buffers()).to_csr(len(genes))
        return replace(self, values=values, rows=np.arange(len(self.rows)))


def sample_size(matrix: Matrix) -> int:
    """Return how many of the matrix's rows a sample may have. It depends on the data alone, not on the budget."""
    return int(min(MOST_CELLS, MOST_ENTRIES / entries_a_row(matrix)))


def entries_a_row(matrix: Matrix) -> float:
    pilot = load_sparse(matrix.pilot(16, 8))
    return max(pilot.count_nonzero() / pilot.shape[0], 1)


def balanced_rows(classes: Groups, order: np.ndarray, size: int) -> np.ndarray:
    """Return about `size` of the rows in `order`: the first ones of each class, as many as its cells allow.

    Subsets of one `order` give samples that mostly overlap, though no row outside a subset affects its sample.
    """
    labels = classes.codes[order]
    sizes = np.bincount(labels, minlength=classes.count)
    ascending = np.sort(sizes)
    left = size - (ascending.cumsum() - ascending)  # after the smaller classes are taken whole
    quota = max((left // np.arange(len(sizes), 0, -1)).max(), FEWEST_IN_A_CLASS)
    by_class = np.split(order[np.argsort(labels, kind="stable")], sizes.cumsum()[:-1])
    return np.sort(np.concatenate([rows[:quota] for rows in by_class]))


def _partition_rows(part: Matrix, positions: np.ndarray) -> list[tuple[np.ndarray, sp.csr_matrix]]:
    return [(positions[rows], block.to_csr(part.shape[1]).copy()) for rows, block in part.blocks()]


def load_rows(matrix: Matrix, rows: np.ndarray, work_bytes: float, purpose: str) -> tuple[sp.csr_matrix, np.ndarray]:
    """Return these rows without the matrix's offset, and the place of each among the returned ones.

    Unlike `load_sparse`, this never holds the values twice. It refuses unless `work_bytes` fit beside them.
    """
    entry_bytes = 4 + matrix.dtype.itemsize
    budget.require(entry_bytes * len(rows) * entries_a_row(matrix) + work_bytes, purpose)
    pieces = scan(matrix.take(rows), _partition_rows, per_cell=[np.arange(len(rows))], label="Sampling cells")
    places = np.argsort(np.concatenate([positions for positions, _ in pieces]))
    indptr = np.concatenate([[0], *(np.diff(piece.indptr) for _, piece in pieces)]).cumsum()
    indices, data, stop = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], matrix.dtype), indptr[-1]
    while pieces:
        piece = pieces.pop()[1]
        start = stop - piece.nnz
        indices[start:stop], data[start:stop], stop = piece.indices, piece.data, start
        if stop * 8 // max(len(data), 1) != (stop + piece.nnz) * 8 // max(len(data), 1):
            budget.give_back(collect=False)
    return sp.csr_matrix((data, indices, indptr), shape=(len(rows), matrix.shape[1])), places
