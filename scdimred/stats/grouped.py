"""Sums and moments of many groups, a band of genes at a time where the budget needs it."""

import numpy as np
import pandas as pd

from ..engine.jit import kernel
from ..engine.threads import spans
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from .bands import partials_held, scan_bands
from .moments import Groups, Moments, moments


@kernel
def _add_rows(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, slots: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(slots)):
        table, genes, values = sums[slots[row]], indices[indptr[row] : indptr[row + 1]], data[indptr[row] :]
        for entry in range(len(genes)):
            table[genes[entry]] += values[entry]


def _sums(part: Matrix, codes: np.ndarray) -> dict[int, np.ndarray]:
    present, slots = np.unique(codes, return_inverse=True)
    sums = np.zeros((len(present), part.shape[1]))
    for rows, block in part.sparse_blocks():
        _add_rows(*block, slots[rows], sums)
    if (term := part.low_rank) is not None:
        sums += np.transpose([np.bincount(slots, column) for column in term.cells.T]) @ term.genes.T
    return dict(zip(present.tolist(), sums, strict=True))


def grouped_sums(matrix: Matrix, groups: Groups, dtype: type = np.float64) -> np.ndarray:
    """Return the sums, groups × genes, which are exact for counts. Every cell must have a group."""
    sums: np.ndarray = np.zeros((groups.count, matrix.shape[1]), dtype)
    # A partition sums only the groups that it holds. Where cells lie by sample, that is few of them.
    n_sums = sum(len(pd.unique(groups.codes[rows])) for rows in matrix.partitions())
    gene_bytes = 8 * min(groups.count, n_sums / partials_held(matrix))
    for band in scan_bands(matrix, gene_bytes, beside=sums.nbytes):
        part = matrix.take(genes=band)
        found = scan(part, _sums, per_cell=[groups.codes], label="Summing", partial_bytes=gene_bytes * part.shape[1])
        for group in list(found):
            sums[group, band] = found.pop(group)
    if matrix.offset is not None:
        for row, size in zip(sums, groups.sizes(), strict=True):
            row += size * matrix.offset
    return sums


def grouped_moments(matrix: Matrix, groups: Groups, *, detected: bool = False) -> Moments:
    """Return `moments` by group, in several passes if the tables of one would not fit the budget."""
    shape, sum_bytes = (groups.count, matrix.shape[1]), 32 if detected else 16
    if len(scan_bands(matrix, sum_bytes * groups.count)) == 1:
        return moments(matrix.take(genes=slice(0, shape[1])), groups, detected=detected)
    mean, scatter, counts = np.empty(shape), np.empty(shape), np.empty(shape if detected else 0, np.int64)
    for band in scan_bands(matrix, sum_bytes * groups.count, beside=2 * mean.nbytes + counts.nbytes):
        part = moments(matrix.take(genes=band), groups, detected=detected)
        mean[:, band], scatter[:, band] = part.mean, part.scatter
        if part.detected is not None:
            counts[:, band] = part.detected
        del part
    return Moments(groups.sizes()[:, None], mean, scatter, counts if detected else None)


def sums_from(found: Moments) -> np.ndarray:
    """Return mean × n. A result within rounding of a whole number is made whole, so sums of counts are exact."""
    sums = found.mean * found.n
    whole = np.rint(sums)
    return np.where(np.abs(sums - whole) <= 4 * np.spacing(np.abs(whole)), whole, sums)


def cross_table(rows: Groups, columns: Groups) -> np.ndarray:
    """Return the number of cells in each pair of groups. A cell with the code −1 on either side is not counted."""
    table = np.zeros(rows.count * columns.count, np.int64)
    for cells in spans(len(rows.codes), 2**22):
        first, second = rows.codes[cells].astype(np.int64), columns.codes[cells]
        table += np.bincount((first * columns.count + second)[(first >= 0) & (second >= 0)], minlength=len(table))
    return table.reshape(rows.count, columns.count)


def crossed(columns: list[Groups]) -> tuple[Groups, np.ndarray]:
    """Return the combinations that occur, in lexical order, and their codes (combinations × columns)."""
    codes, members = np.zeros(len(columns[0].codes), np.int32), np.zeros((1, 0), np.int64)
    pieces = spans(max(len(codes), 1), 2**22)
    for column in columns:

        def pairs(rows: slice, column: Groups = column) -> np.ndarray:
            first, second = codes[rows].astype(np.int64), column.codes[rows]
            return np.where((first < 0) | (second < 0), -1, first * column.count + second)

        present = np.unique(np.concatenate([pd.unique(pairs(rows)) for rows in pieces]))
        index = pd.Index(present := present[present >= 0])
        for rows in pieces:
            codes[rows] = index.get_indexer(pairs(rows))
        earlier, own = np.divmod(present, max(column.count, 1))
        members = np.column_stack([members[earlier], own])
    return Groups(codes, len(members)), members
