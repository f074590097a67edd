"""The genes × genes scatter matrix, Σ (x − mean)(x − mean)ᵀ, of sparse rows.

The most often expressed genes are held dense, where BLAS and vector adds beat one multiply per pair of entries.
They are shifted to near zero first, since float32 would cancel. Tiles are summed in the working type, then in float64.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ..engine.jit import kernel, zeros
from ..engine.simd import ROW_STEP, add_scaled_rows, aligned_zeros
from ..engine.threads import spans, thread_map
from ..matrix.matrix import Matrix
from ..matrix.scan import load_sparse, scan
from ..matrix.transforms import LowRank
from .matmul import cross_products

TILE_ROWS = 4096
TILE_ENTRIES = 2**23
# Relative costs: a pair of sparse entries, a sparse entry by a dense gene, a pair of dense genes in one row.
SPARSE_PAIR, MIXED_PAIR, DENSE_PAIR = 1.0, 0.09, 0.03


@dataclass(frozen=True)
class Scatter:
    """The count, mean and scatter matrix of a set of cells. Adding two gives that of their union."""

    n: int
    mean: np.ndarray
    scatter: np.ndarray

    def __add__(self, other: "Scatter") -> "Scatter":
        n, gap = self.n + other.n, other.mean - self.mean
        scatter = self.scatter + other.scatter + np.outer(gap, gap * (self.n * other.n / n))
        return Scatter(n, self.mean + gap * (other.n / n), scatter)


@dataclass(frozen=True)
class Layout:
    """Dense genes take the first slots, then padding up to `width`, whose last column is ones; then sparse genes."""

    slots: np.ndarray
    shift: np.ndarray  # by dense slot
    width: int
    n_sparse: int
    tile_rows: int

    def fits(self, sums: tuple[np.ndarray, ...]) -> bool:
        """Return whether these have the shapes of an Accumulator's sums."""
        width, n_sparse = self.width, self.n_sparse
        return [each.shape for each in sums] == [(width, width), (n_sparse, width), (n_sparse, n_sparse)]


def _round_means(columns: np.ndarray) -> np.ndarray:
    """Return the means rounded to a few bits, so that their squares, which every zero adds, are exact."""
    mean, std = columns.mean(axis=0, dtype=np.float64), columns.std(axis=0, dtype=np.float64)
    grid = 2.0 ** np.frexp(std)[1]
    return np.where(std > 0, np.round(mean / grid) * grid, mean)


def plan_layout(matrix: Matrix, *, with_low_rank: bool = True) -> Layout:
    """Choose the dense genes from a sample of rows. The choice affects only speed and rounding."""
    n_genes = matrix.shape[1]
    pilot = load_sparse(matrix.pilot(8, int(np.clip(2**18 // n_genes, 16, 128))), with_low_rank=with_low_rank)
    density = np.bincount(pilot.indices, minlength=n_genes) / pilot.shape[0]
    order = np.argsort(-density, kind="stable")
    widths = np.arange(ROW_STEP, n_genes + ROW_STEP + 1, ROW_STEP)
    left = np.append(np.cumsum(density[order][::-1])[::-1], 0)[np.minimum(widths - 1, n_genes)]
    costs = SPARSE_PAIR * left**2 / 2 + MIXED_PAIR * left * widths + DENSE_PAIR * widths**2 / 2
    width = int(widths[np.where(widths > (density > 0.5).sum(), costs, np.inf).argmin()])
    dense, sparse = order[: width - 1], np.sort(order[width - 1 :])
    slots, shift = np.empty(n_genes, np.uint32), np.zeros(width, matrix.dtype)
    slots[dense], slots[sparse] = np.arange(len(dense)), width + np.arange(len(sparse))
    shift[: len(dense)] = _round_means(pilot[:, dense].toarray())
    return Layout(slots, shift, width, len(sparse), int(np.clip(TILE_ENTRIES // width, 256, TILE_ROWS)))


@kernel
def _split(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    slots: np.ndarray,
    shift: np.ndarray,
    dense: np.ndarray,
    ends: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    """Append rows to a tile. Each entry is written to both parts, and kept in one: no branch to mispredict."""
    width, filled = np.uint32(dense.shape[1]), np.uint64(ends[0])
    last = np.uint32(width - 1)
    for row in range(len(indptr) - 1):
        line, genes, entries = dense[row], indices[indptr[row] : indptr[row + 1]], data[indptr[row] : indptr[row + 1]]
        for slot in range(len(line)):
            line[slot] = 0
        for entry in range(len(genes)):
            slot = slots[genes[entry]]
            line[min(slot, last)] = entries[entry]
            columns[filled], values[filled] = slot - width, entries[entry]
            filled += np.uint64(slot >= width)
        for slot in range(len(line)):
            line[slot] -= shift[slot]
        line[last] = 1
        ends[row + 1] = filled


@kernel
def _transpose(
    ends: np.ndarray, columns: np.ndarray, starts: np.ndarray, rows: np.ndarray, entries: np.ndarray
) -> bool:
    """List each sparse gene's entries, given `starts` shifted up by one. Returns whether all rows are sorted."""
    in_order = True
    for row in range(len(ends) - 1):
        previous = np.uint32(0)
        for entry in range(np.uint64(ends[row]), np.uint64(ends[row + 1])):
            gene = columns[entry]
            place = starts[gene]
            rows[place], entries[place], starts[gene] = row, entry, place + np.uint32(1)
            in_order &= gene >= previous
            previous = gene
    return in_order


@kernel(fast=True)
def _add_sparse_products(
    dense: np.ndarray,
    ends: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    entries: np.ndarray,
    in_order: bool,
    mixed: np.ndarray,
    sparse: np.ndarray,
) -> None:
    """One gene at a time, so that its row of sums stays in cache. Each pair of entries is met once."""
    with_dense, with_sparse = zeros((1, dense.shape[1]), dense.dtype), zeros(len(sparse), dense.dtype)
    for gene in range(len(sparse)):
        start, stop = np.int64(starts[gene]), np.int64(starts[gene + 1])
        if start == stop:
            continue
        own_rows, own_entries = rows[start:stop], entries[start:stop]
        for number in range(0, len(own_rows) - 3, 4):
            four = own_rows[number], own_rows[number + 1], own_rows[number + 2], own_rows[number + 3]
            i, j, k, m = own_entries[number], own_entries[number + 1], own_entries[number + 2], own_entries[number + 3]
            add_scaled_rows(with_dense, 0, dense, four, (values[i], values[j], values[k], values[m]))
        for number in range(len(own_rows) // 4 * 4, len(own_rows)):
            add_scaled_rows(with_dense, 0, dense, (own_rows[number],), (values[own_entries[number]],))
        square = 0.0
        for number in range(len(own_rows)):
            entry = np.uint64(own_entries[number])
            a = values[entry]
            square += np.float64(a) * a
            for other in range(entry + np.uint64(1), np.uint64(ends[own_rows[number] + 1])):
                with_sparse[columns[other]] += a * values[other]
        sparse[gene, gene] += square / 2  # doubled when the triangles are joined
        for slot in range(dense.shape[1]):
            mixed[gene, slot] += with_dense[0, slot]
            with_dense[0, slot] = 0
        first = gene if in_order else 0
        sums, fresh = sparse[gene, first:], with_sparse[first:]
        for slot in range(len(fresh)):
            sums[slot] += fresh[slot]
            fresh[slot] = 0


class Accumulator:
    """Gathers rows into a tile, and adds the products of each full tile to its sums."""

    def __init__(self, layout: Layout, n_rows: int, dtype: np.dtype) -> None:
        width, n_sparse, height = layout.width, layout.n_sparse, max(min(layout.tile_rows, n_rows), 1)
        self.layout, self.filled = layout, 0
        self.dense, self.ends = aligned_zeros((height, width), dtype), np.zeros(height + 1, np.int64)
        self.columns, self.values = np.empty(0, np.uint32), np.empty(0, dtype)
        self.sums = np.zeros((width, width)), np.zeros((n_sparse, width)), np.zeros((n_sparse, n_sparse))

    def add(self, indptr: np.ndarray, indices: np.ndarray, data: np.ndarray) -> None:
        while len(indptr) > 1:
            count = min(len(indptr) - 1, len(self.dense) - self.filled)
            room = int(self.ends[self.filled] + indptr[count] - indptr[0]) + 1
            if room > len(self.values):
                self.columns, self.values = np.resize(self.columns, 2 * room), np.resize(self.values, 2 * room)
            tile = self.dense[self.filled :], self.ends[self.filled :], self.columns, self.values
            _split(indptr[: count + 1], indices, data, self.layout.slots, self.layout.shift, *tile)
            indptr, self.filled = indptr[count:], self.filled + count
            if self.filled == len(self.dense) or self.ends[self.filled] >= TILE_ENTRIES // 4:
                self.flush()

    def flush(self) -> None:
        if not self.filled:
            return
        dense, ends = self.dense[: self.filled], self.ends[: self.filled + 1]
        among_dense, mixed, sparse = self.sums
        among_dense += dense.T @ dense
        starts = np.zeros(self.layout.n_sparse + 2, np.uint32)
        starts[2:] = np.bincount(self.columns[: ends[-1]], minlength=self.layout.n_sparse).cumsum()
        rows, entries = np.empty((2, ends[-1]), np.uint32)
        in_order = _transpose(ends, self.columns, starts[1:], rows, entries)
        _add_sparse_products(dense, ends, self.columns, self.values, starts, rows, entries, in_order, mixed, sparse)
        self.filled = 0


def _products(layout: Layout, part: Matrix) -> tuple[np.ndarray, ...]:
    accumulator = Accumulator(layout, part.shape[0], part.dtype)
    for _, block in part.sparse_blocks():
        accumulator.add(*block)
    accumulator.flush()
    return accumulator.sums


@kernel
def _in_gene_order(
    first: int,
    slots: np.ndarray,
    among_dense: np.ndarray,
    mixed: np.ndarray,
    sparse: np.ndarray,
    totals: np.ndarray,
    n: int,
    out: np.ndarray,
) -> None:
    """Fill `out` with the rows of the scatter matrix from `first` on, from the products by slot."""
    width = len(among_dense)
    for row in range(len(out)):
        for gene in range(len(slots)):
            low, high = min(slots[first + row], slots[gene]), max(slots[first + row], slots[gene])
            if high < width:
                product = among_dense[low, high]
            elif low < width:
                product = mixed[high - width, low]
            else:
                product = sparse[low - width, high - width] + sparse[high - width, low - width]
            out[row, gene] = product - totals[first + row] * totals[gene] / n


def finished(n: int, offset: np.ndarray | None, layout: Layout, sums: tuple[np.ndarray, ...]) -> Scatter:
    """Return the Scatter of the `n` rows whose products are in `sums`."""
    among_dense, mixed, _ = sums
    width = layout.width
    is_dense = layout.slots < width
    totals = np.concatenate([among_dense[-1], mixed[:, -1]])[layout.slots]
    scatter = np.empty((len(totals), len(totals)))
    thread_map(
        lambda rows: _in_gene_order(rows.start, layout.slots, *sums, totals, n, scatter[rows]), spans(len(totals), 256)
    )
    mean = totals / n + np.where(is_dense, layout.shift[np.minimum(layout.slots, width - 1)], 0)
    return Scatter(n, mean if offset is None else mean + offset, scatter)


def scatter_bytes(n_genes: int) -> int:
    return 8 * (n_genes + ROW_STEP) ** 2


def _with_low_rank(sparse: Scatter, term: LowRank, matrix: Matrix) -> Scatter:
    """Return the Scatter of X = S + U·Vᵀ, given that of S."""
    mean = term.cells.mean(axis=0, dtype=np.float64)
    centred = term.cells - mean
    # With C = UᵀX − UᵀU·Vᵀ / 2 for centred U, the scatter grows by V·C and its transpose.
    cross = cross_products(matrix, centred, "Covariance") - centred.T @ centred @ term.genes.T / 2
    total = sparse.scatter
    total += np.hstack([term.genes, cross.T]) @ np.vstack([cross, term.genes.T])
    return Scatter(sparse.n, sparse.mean + term.genes @ mean, total)


def scatter(matrix: Matrix) -> Scatter:
    """Return the Scatter in one pass, or two with a low-rank term. In float32 it is right to about 1e-7."""
    layout = plan_layout(matrix, with_low_rank=False)
    sums = scan(
        matrix,
        partial(_products, layout),
        label="Covariance",
        partial_bytes=scatter_bytes(matrix.shape[1]),
        work_bytes=layout.tile_rows * layout.width * matrix.dtype.itemsize + 2 * TILE_ENTRIES,
        fits=layout.fits,
    )
    found, term = finished(matrix.shape[0], matrix.offset, layout, sums), matrix.low_rank
    return found if term is None else _with_low_rank(found, term, matrix)
