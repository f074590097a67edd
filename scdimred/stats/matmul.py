"""Products of a Matrix with a few dense columns."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ..engine.jit import kernel
from ..engine.scratch import ScratchArray, allocate
from ..engine.simd import ROW_STEP, add_scaled_rows, aligned_zeros
from ..matrix.block import Block
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from ..matrix.source import PARTITION_ROWS

PANEL_BYTES = 2**19  # of a table by gene: about what stays in a core's own cache

Adjust = Callable[..., float]


@kernel(inline=True)
def _panel_stop(indptr: np.ndarray, indices: np.ndarray, row: int, start: int, panel_end: int, n_genes: int) -> int:
    """Return where a row's entries in this panel end. Any cut suits an unsorted row: the last panel takes the rest."""
    stop = indptr[row + 1]
    while start < stop and panel_end < n_genes:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if indices[np.uint64(middle)] < panel_end else (start, middle)
    return stop


@kernel
def _times(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """out += block · right, a panel of genes at a time, and four entries at a time so that sums are stored less."""
    done, panel = indptr[:-1].copy(), max(PANEL_BYTES // right.strides[0], 1)
    for panel_end in range(panel, len(right) + panel, panel):
        for row in range(len(done)):
            stop = _panel_stop(indptr, indices, row, done[row], panel_end, len(right))
            genes, values, done[row] = indices[done[row] : stop], data[done[row] : stop], stop
            for entry in range(0, len(genes) - 3, 4):
                four = genes[entry], genes[entry + 1], genes[entry + 2], genes[entry + 3]
                weights = values[entry], values[entry + 1], values[entry + 2], values[entry + 3]
                add_scaled_rows(out, row, right, four, weights)
            for entry in range(len(genes) // 4 * 4, len(genes)):
                add_scaled_rows(out, row, right, (genes[entry],), (values[entry],))


@kernel
def _transposed_times(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, right: np.ndarray, out: np.ndarray
) -> None:
    """out += blockᵀ · right, a panel of genes at a time."""
    done, panel = indptr[:-1].copy(), max(PANEL_BYTES // out.strides[0], 1)
    for panel_end in range(panel, len(out) + panel, panel):
        for row in range(len(done)):
            stop = _panel_stop(indptr, indices, row, done[row], panel_end, len(out))
            genes, values, done[row] = indices[done[row] : stop], data[done[row] : stop], stop
            for entry in range(len(genes)):
                add_scaled_rows(out, genes[entry], right, (row,), (values[entry],))


def _block_products(part: Matrix, right: np.ndarray, base: np.ndarray) -> Iterator[tuple[slice, Block, np.ndarray]]:
    """Yield each sparse block with its rows of (X − center) · right. `right` and `base` come from `_prepared`."""
    term = part.low_rank
    reduced = None if term is None else term.genes.T @ right
    for rows, block in part.sparse_blocks():
        product = aligned_zeros((block.n_rows, len(base)), base.dtype)
        product[:] = base if term is None else base + term.cells[rows] @ reduced
        _times(*block, right, product)
        yield rows, block, product


def _prepared(matrix: Matrix, center: np.ndarray, right: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return `right` padded to the SIMD width, and its product with a row of zeros."""
    padded = aligned_zeros((len(right), -(-right.shape[1] // ROW_STEP) * ROW_STEP), dtype)
    padded[:, : right.shape[1]] = right
    zeros = -center if matrix.offset is None else matrix.offset - center
    return padded, (zeros @ padded).astype(dtype)


def _project(
    right: np.ndarray, base: np.ndarray, n_columns: int, dtype: np.dtype, part: Matrix
) -> tuple[None, np.ndarray]:
    out = np.empty((part.shape[0], n_columns), dtype)
    for rows, _, product in _block_products(part, right, base):
        out[rows] = product[:, :n_columns]
    return None, out


def project(
    matrix: Matrix, center: np.ndarray, right: np.ndarray, dtype: np.typing.DTypeLike = np.float32
) -> np.ndarray | ScratchArray:
    """Return (X − center) · right, summed in float64, in memory or in scratch as the budget allows."""
    out = allocate((matrix.shape[0], right.shape[1]), dtype)
    padded, base = _prepared(matrix, center, right, np.dtype(np.float64))
    function = partial(_project, padded, base, right.shape[1], out.dtype)
    scan(matrix, function, into=[out], label="Projecting", work_bytes=8 * PARTITION_ROWS * len(base))
    return out


def _gram_product(
    right: np.ndarray, base: np.ndarray, adjust: Adjust | None, part: Matrix, *per_cell: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    out, totals, number = aligned_zeros(right.shape, right.dtype), np.zeros(len(base)), 0.0
    term = part.low_rank
    for rows, block, projected in _block_products(part, right, base):
        number += adjust(projected, *(column[rows] for column in per_cell)) if adjust else 0
        _transposed_times(*block, projected, out)
        if term is not None:
            out += term.genes @ (term.cells[rows].T @ projected)
        totals += projected.sum(axis=0, dtype=np.float64)
    return out.astype(np.float64), totals, number


def gram_product(
    matrix: Matrix,
    center: np.ndarray,
    right: np.ndarray,
    dtype: np.dtype,
    adjust: Adjust | None = None,
    per_cell: Sequence[np.ndarray] = (),
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return (X − center)ᵀ · P for P = (X − center) · right, the column sums of P, and the sum of `adjust`.

    It takes one pass, and sums each partition in `dtype`. `adjust(rows of P, *per_cell)` may overwrite those rows,
    which have extra columns of padding, before the second product. It returns a number, such as a loss.
    """
    padded, base = _prepared(matrix, center, right, dtype)
    function = partial(_gram_product, padded, base, adjust)
    product, totals, number = scan(
        matrix, function, per_cell=per_cell, label="Iterating", partial_bytes=8 * padded.size, work_bytes=padded.nbytes
    )
    zeros = -center if matrix.offset is None else matrix.offset - center
    return (product + np.outer(zeros, totals))[:, : right.shape[1]], totals[: right.shape[1]], number


@kernel
def _add_products(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, columns: np.ndarray, sums: np.ndarray
) -> None:
    for row in range(len(columns)):
        genes, values = indices[indptr[row] : indptr[row + 1]], data[indptr[row] : indptr[row + 1]]
        for column in range(len(sums)):
            line, factor = sums[column], np.float64(columns[row, column])
            for entry in range(len(genes)):
                line[genes[entry]] += factor * values[entry]


def _cross_products(part: Matrix, columns: np.ndarray) -> np.ndarray:
    sums = np.zeros((columns.shape[1], part.shape[1]))
    for rows, block in part.sparse_blocks():
        _add_products(*block, columns[rows], sums)
    if (term := part.low_rank) is not None:
        sums += columns.T @ term.cells @ term.genes.T
    return sums


def cross_products(matrix: Matrix, centred: np.ndarray, label: str) -> np.ndarray:
    """Return centredᵀ · X, for a few per-cell columns that each sum to zero, so that `offset` drops out."""
    partial_bytes = 8 * centred.shape[1] * matrix.shape[1]
    return scan(matrix, _cross_products, per_cell=[centred], label=label, partial_bytes=partial_bytes)
