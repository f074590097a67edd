"""The sum, largest or smallest value of each cell or gene, in one pass, whatever transforms the Matrix has."""

from functools import partial

import numpy as np

from ..engine.jit import kernel
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from .grouped import grouped_sums
from .matmul import project
from .moments import Groups
from .totals import cell_totals, gene_totals


def sums(matrix: Matrix, by_cell: bool) -> np.ndarray:
    """Return the sum of each cell or of each gene, in float64."""
    if matrix.keeps_zeros:
        return (cell_totals if by_cell else gene_totals)(matrix).total.copy()  # the Matrix caches both
    if by_cell:
        return project(matrix, np.zeros(matrix.shape[1]), np.ones((matrix.shape[1], 1)), np.float64)[:][:, 0]
    return grouped_sums(matrix, Groups(np.zeros(matrix.shape[0], np.int8), 1))[0]


@kernel
def _raise_maxima(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    sign: float,
    offset: np.ndarray,
    order: np.ndarray,
    cells: np.ndarray,
    genes: np.ndarray,
) -> None:
    """Update the maxima of sign · x + offset, zeros included. `order` lists the genes from the largest offset down."""
    n_stored, last_row = np.zeros(len(offset), np.int64), np.full(len(offset), -1)
    for row in range(len(cells)):
        largest = -np.inf
        for entry in range(indptr[row], indptr[row + 1]):
            gene = indices[entry]
            value = sign * data[entry] + offset[gene]
            largest, genes[gene] = np.maximum(largest, value), np.maximum(genes[gene], value)
            n_stored[gene] += 1
            last_row[gene] = row
        for gene in order:
            if last_row[gene] != row:  # the largest of this cell's zeros
                largest = np.maximum(largest, offset[gene])
                break
        cells[row] = largest
    for gene in range(len(offset)):
        if n_stored[gene] < len(cells):
            genes[gene] = np.maximum(genes[gene], offset[gene])


def _maxima(sign: float, part: Matrix) -> tuple[np.ndarray, np.ndarray]:
    offset = np.zeros(part.shape[1]) if part.offset is None else sign * part.offset.astype(np.float64)
    order, cells, genes = np.argsort(-offset), np.empty(part.shape[0]), np.full(part.shape[1], -np.inf)
    for rows, block in part.blocks():
        _raise_maxima(*block, sign, offset, order, cells[rows], genes)
    return genes, cells


def extremes(matrix: Matrix, by_cell: bool, largest: bool = True) -> np.ndarray:
    """Return the largest or smallest value of each cell or of each gene."""
    sign, cells = 1.0 if largest else -1.0, np.empty(matrix.shape[0])
    genes = scan(matrix, partial(_maxima, sign), into=[cells], merge=np.maximum, label="Extremes")
    return sign * (cells if by_cell else genes) + 0.0  # adding zero turns −0 into 0
