"""Blocks of consecutive rows in CSR form, and the kernels that check, subset and fill them."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from ..engine.jit import kernel, zeros


class Block(NamedTuple):
    """CSR rows, whose genes are unique but need not be sorted. Readers reuse the arrays, so copy what you keep."""

    indptr: np.ndarray  # int64, from 0
    indices: np.ndarray  # uint32, which spares kernels a test for negative indices
    data: np.ndarray

    @property
    def n_rows(self) -> int:
        return len(self.indptr) - 1

    def to_csr(self, n_genes: int) -> sp.csr_matrix:
        """Return a scipy matrix that shares the arrays."""
        return sp.csr_matrix((self.data, self.indices.view(np.int32), self.indptr), shape=(self.n_rows, n_genes))

    def locate(self, entry: int) -> tuple[int, int]:
        """Return the row and gene of a stored entry."""
        return int(np.searchsorted(self.indptr, entry, side="right")) - 1, int(self.indices[entry])


class Buffers:
    """Named arrays that one reader reuses from block to block: fresh memory costs a page fault every 4 kB."""

    def __init__(self) -> None:
        self._held: dict[str, np.ndarray] = {}

    def get(self, name: str, length: int, dtype: DTypeLike) -> np.ndarray:
        held = self._held.get(name)
        if held is None or len(held) < length or held.dtype != dtype:
            held = self._held[name] = np.empty(length + length // 8, dtype)
        return held[:length]

    def cast(self, name: str, values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        if values.dtype == dtype:
            return values
        out = self.get(name, len(values), dtype)
        np.copyto(out, values, casting="unsafe")
        return out


@kernel
def survey_indices(indptr: np.ndarray, indices: np.ndarray) -> tuple[int, bool]:
    """Return the largest gene index, and whether indices rise within every row."""
    if len(indices) == 0:
        return 0, True
    largest, falls = indices[0], np.uint32(0)
    before, after = indices[:-1], indices[1:]
    for entry in range(len(after)):
        largest = max(largest, after[entry])
        falls = np.uint32(falls + np.uint32(after[entry] <= before[entry]))
    for row in range(1, len(indptr) - 1):
        start = indptr[row]
        if 0 < start < indptr[row + 1] and indices[start] <= indices[start - 1]:
            falls = np.uint32(falls - np.uint32(1))
    return int(largest), falls == 0


@kernel
def has_repeats(indptr: np.ndarray, indices: np.ndarray, n_genes: int) -> bool:
    last_seen = zeros(n_genes, np.int32)
    repeats = False
    for row in range(1, len(indptr)):
        for gene in indices[indptr[row - 1] : indptr[row]]:
            repeats |= last_seen[gene] == row
            last_seen[gene] = row
    return repeats


@kernel(fast=True)
def all_finite(data: np.ndarray) -> bool:
    bad = False
    for entry in range(len(data)):
        bad |= not abs(data[entry]) < np.inf
    return not bad


@kernel
def _take(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    rows: np.ndarray,
    new_index: np.ndarray,
    is_kept: np.ndarray,
    out_indptr: np.ndarray,
    out_indices: np.ndarray,
    out_data: np.ndarray,
) -> None:
    filled, all_kept = np.uint64(0), True
    out_indptr[0] = 0
    for number in range(len(rows)):
        start, stop = indptr[rows[number]], indptr[rows[number] + 1]
        genes, values = indices[start:stop], data[start:stop]
        to_genes, to_values = out_indices[filled:], out_data[filled:]
        if not len(new_index):
            for entry in range(len(genes)):
                to_genes[entry] = genes[entry]
        elif all_kept:  # the last row lost nothing, as is usual after a filter of rare genes
            signs = np.int32(0)
            for entry in range(len(genes)):
                to_genes[entry] = gene = new_index[genes[entry]]
                signs = np.int32(signs | gene)
            all_kept = bool(signs >= 0)
        if all_kept:
            for entry in range(len(genes)):
                to_values[entry] = values[entry]
            filled += np.uint64(len(genes))
        else:
            kept = np.uint64(0)
            for entry in range(len(genes)):  # list the kept entries, with no branch to mispredict
                to_genes[kept] = entry
                kept += is_kept[genes[entry]]
            for place in range(kept):
                entry = to_genes[place]
                to_genes[place], to_values[place] = new_index[genes[entry]], values[entry]
            filled, all_kept = filled + kept, bool(kept == len(genes))
        out_indptr[number + 1] = filled


ALL_GENES = np.empty(0, np.int32)


def take(block: Block, rows: np.ndarray, new_index: np.ndarray, buffers: Buffers) -> Block:
    """Return the given rows, with gene j renumbered to `new_index[j]`, or dropped where that is negative."""
    room = int(np.diff(block.indptr)[rows].sum()) + 1
    indptr = np.empty(len(rows) + 1, np.int64)
    indices, data = buffers.get("taken indices", room, np.uint32), buffers.get("taken data", room, block.data.dtype)
    _take(*block, rows, new_index, (new_index >= 0).view(np.uint8), indptr, indices, data)
    return Block(indptr, indices[: indptr[-1]], data[: indptr[-1]])


def filled(block: Block, rows: slice, n_genes: int, buffers: Buffers) -> Block:
    """Return these rows with every gene stored, in order."""
    n_rows = rows.stop - rows.start
    indices = buffers.get("all indices", n_rows * n_genes, np.uint32)
    data = buffers.get("all data", n_rows * n_genes, block.data.dtype)
    _fill(block.indptr[rows.start :], *block[1:], indices.reshape(n_rows, n_genes), data.reshape(n_rows, n_genes))
    return Block(np.arange(n_rows + 1) * n_genes, indices, data)


@kernel
def _fill(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, genes: np.ndarray, dense: np.ndarray) -> None:
    for row in range(len(dense)):
        for gene in range(dense.shape[1]):
            genes[row, gene], dense[row, gene] = gene, 0
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            dense[row, indices[entry]] = data[entry]


@kernel
def _sparsify(dense: np.ndarray, indptr: np.ndarray, indices: np.ndarray, data: np.ndarray) -> None:
    filled = np.uint64(0)
    indptr[0] = 0
    for row in range(dense.shape[0]):
        values = dense[row]
        for gene in range(len(values)):
            indices[filled], data[filled] = gene, values[gene]
            filled += np.uint64(values[gene] != 0)
        indptr[row + 1] = filled


def sparsify(dense: np.ndarray, buffers: Buffers) -> Block:
    indptr = np.empty(len(dense) + 1, np.int64)
    indices = buffers.get("indices", dense.size + 1, np.uint32)
    data = buffers.get("data", dense.size + 1, dense.dtype)
    _sparsify(np.ascontiguousarray(dense), indptr, indices, data)
    return Block(indptr, indices[: indptr[-1]], data[: indptr[-1]])
