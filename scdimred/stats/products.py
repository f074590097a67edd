"""Products of a Matrix with a few dense columns."""

from functools import partial

import numpy as np

from ..engine.jit import kernel
from ..engine.scratch import ScratchArray, allocate
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from ..matrix.source import PARTITION_ROWS

LANES = 16


@kernel(fast=True)
def _times(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """out += block · right, four entries at a time so that the sums are stored less often."""
    for row in range(len(indptr) - 1):
        genes, values = indices[indptr[row] : indptr[row + 1]], data[indptr[row] : indptr[row + 1]]
        for entry in range(0, len(genes) - 3, 4):
            i, j, k, m = genes[entry], genes[entry + 1], genes[entry + 2], genes[entry + 3]
            a, b, c, d = values[entry], values[entry + 1], values[entry + 2], values[entry + 3]
            for lane in range(right.shape[1]):
                out[row, lane] += a * right[i, lane] + b * right[j, lane] + c * right[k, lane] + d * right[m, lane]
        for entry in range(len(genes) // 4 * 4, len(genes)):
            i, a = genes[entry], values[entry]
            for lane in range(right.shape[1]):
                out[row, lane] += a * right[i, lane]


@kernel(fast=True)
def _transposed_times(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, right: np.ndarray, out: np.ndarray
) -> None:
    """out += blockᵀ · right."""
    for row in range(len(indptr) - 1):
        genes, values = indices[indptr[row] : indptr[row + 1]], data[indptr[row] : indptr[row + 1]]
        for entry in range(len(genes)):
            gene, value = genes[entry], values[entry]
            for lane in range(right.shape[1]):
                out[gene, lane] += value * right[row, lane]


def _prepared(matrix: Matrix, center: np.ndarray, right: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """`right` padded to whole vectors, and what a row without entries gives."""
    padded = np.zeros((len(right), -(-right.shape[1] // LANES) * LANES), dtype)
    padded[:, : right.shape[1]] = right
    zeros = -center if matrix.offset is None else matrix.offset - center
    return padded, (zeros @ padded).astype(dtype)


def _project(
    right: np.ndarray, base: np.ndarray, n_columns: int, dtype: np.dtype, part: Matrix
) -> tuple[None, np.ndarray]:
    out = np.tile(base, (part.shape[0], 1))
    for rows, block in part.blocks():
        _times(*block, right, out[rows])
    return None, out[:, :n_columns].astype(dtype)  # narrowed before it travels or is saved


def project(
    matrix: Matrix, center: np.ndarray, right: np.ndarray, dtype: np.typing.DTypeLike = np.float32
) -> np.ndarray | ScratchArray:
    """(X − center) · right, summed in float64, in memory or in scratch as the budget allows."""
    out = allocate((matrix.shape[0], right.shape[1]), dtype)
    padded, base = _prepared(matrix, center, right, np.dtype(np.float64))
    function = partial(_project, padded, base, right.shape[1], out.dtype)
    scan(matrix, function, into=[out], label="Projecting", work_bytes=12 * PARTITION_ROWS * len(base))
    return out


def _there_and_back(right: np.ndarray, base: np.ndarray, part: Matrix) -> tuple[np.ndarray, np.ndarray]:
    out, totals = np.zeros_like(right), np.zeros(len(base))
    for _, block in part.blocks():
        projected = np.tile(base, (block.n_rows, 1))
        _times(*block, right, projected)
        _transposed_times(*block, projected, out)
        totals += projected.sum(axis=0, dtype=np.float64)
    return out.astype(np.float64), totals


def scatter_times(matrix: Matrix, center: np.ndarray, right: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """(X − center)ᵀ (X − center) · right in one pass, with partitions summed in `dtype`."""
    padded, base = _prepared(matrix, center, right, dtype)
    function = partial(_there_and_back, padded, base)
    product, totals = scan(matrix, function, label="Iterating", partial_bytes=8 * padded.size, work_bytes=padded.nbytes)
    zeros = -center if matrix.offset is None else matrix.offset - center
    return (product + np.outer(zeros, totals))[:, : right.shape[1]]
