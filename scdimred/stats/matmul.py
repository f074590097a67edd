"""Products of a Matrix with a few dense columns."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ..engine.jit import kernel
from ..engine.scratch import ScratchArray, allocate
from ..engine.simd import ROW_STEP, add_scaled_rows, aligned_zeros
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from ..matrix.source import PARTITION_ROWS

PANEL_BYTES = 2**19  # of a table by gene: about what stays in a core's own cache

Between = Callable[..., float]


@kernel(inline=True)
def _panel_stop(indptr: np.ndarray, indices: np.ndarray, row: int, start: int, panel_end: int, n_genes: int) -> int:
    """Where a row's entries in this panel end. In an unsorted row any cut will do: the last panel takes the rest."""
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


def _tiled(row: np.ndarray, n_rows: int) -> np.ndarray:
    (rows := aligned_zeros((n_rows, len(row)), row.dtype))[:] = row
    return rows


def _prepared(matrix: Matrix, center: np.ndarray, right: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """`right` padded to whole vectors, and what a row without entries gives."""
    padded = aligned_zeros((len(right), -(-right.shape[1] // ROW_STEP) * ROW_STEP), dtype)
    padded[:, : right.shape[1]] = right
    zeros = -center if matrix.offset is None else matrix.offset - center
    return padded, (zeros @ padded).astype(dtype)


def _project(
    right: np.ndarray, base: np.ndarray, n_columns: int, dtype: np.dtype, part: Matrix
) -> tuple[None, np.ndarray]:
    out = np.empty((part.shape[0], n_columns), dtype)
    for rows, block in part.blocks():
        _times(*block, right, sums := _tiled(base, block.n_rows))
        out[rows] = sums[:, :n_columns]
    return None, out


def project(
    matrix: Matrix, center: np.ndarray, right: np.ndarray, dtype: np.typing.DTypeLike = np.float32
) -> np.ndarray | ScratchArray:
    """(X − center) · right, summed in float64, in memory or in scratch as the budget allows."""
    out = allocate((matrix.shape[0], right.shape[1]), dtype)
    padded, base = _prepared(matrix, center, right, np.dtype(np.float64))
    function = partial(_project, padded, base, right.shape[1], out.dtype)
    scan(matrix, function, into=[out], label="Projecting", work_bytes=8 * PARTITION_ROWS * len(base))
    return out


def _there_and_back(
    right: np.ndarray, base: np.ndarray, between: Between | None, part: Matrix, *per_cell: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    out, totals, number = aligned_zeros(right.shape, right.dtype), np.zeros(len(base)), 0.0
    for rows, block in part.blocks():
        projected = _tiled(base, block.n_rows)
        _times(*block, right, projected)
        number += between(projected, *(column[rows] for column in per_cell)) if between else 0
        _transposed_times(*block, projected, out)
        totals += projected.sum(axis=0, dtype=np.float64)
    return out.astype(np.float64), totals, number


def there_and_back(
    matrix: Matrix,
    center: np.ndarray,
    right: np.ndarray,
    dtype: np.dtype,
    between: Between | None = None,
    per_cell: Sequence[np.ndarray] = (),
) -> tuple[np.ndarray, np.ndarray, float]:
    """(X − center)ᵀ · P for P = (X − center) · right, in one pass with partitions summed in `dtype`; P's column sums.

    `between(rows of P, *per_cell)` may first rewrite P, which is padded with more columns. What it returns is summed.
    """
    padded, base = _prepared(matrix, center, right, dtype)
    function = partial(_there_and_back, padded, base, between)
    product, totals, number = scan(
        matrix, function, per_cell=per_cell, label="Iterating", partial_bytes=8 * padded.size, work_bytes=padded.nbytes
    )
    zeros = -center if matrix.offset is None else matrix.offset - center
    return (product + np.outer(zeros, totals))[:, : right.shape[1]], totals[: right.shape[1]], number
