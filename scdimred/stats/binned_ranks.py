"""Rank sums of groups of cells in two passes, in memory that does not grow with the cells.

Values are put in bins, with zero in a bin of its own. The first pass counts each gene's bins over the reference
cells, which gives each bin its rank. The second sums those ranks by group. Values that share a bin tie.

A table of genes × bins is far larger than a core's cache. So rows are gathered into a tile, which is walked in
stripes: the first part of every row, then the second part, and so on. Those parts hold nearly the same genes.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ..engine import budget
from ..engine.jit import kernel
from ..engine.simd import add_lanes, prefetch
from ..engine.threads import thread_map
from ..matrix.block import Block, Buffers
from ..matrix.matrix import Matrix
from ..matrix.scan import load_sparse, scan
from .bands import gene_bands, partials_held
from .moments import Groups
from .ranks import ALL_CELLS, RankSums, tie_term

N_BINS = 256
KEY_SHIFT = 15  # a value's key is the top of its float32: the sign, the exponent and 8 bits
MOST_TILE_ENTRIES = 2**23
STRIPE_GENES, FEWEST_STRIPE_ENTRIES = 1500, 64  # the width of a stripe, and the least that it takes of a mean row
ROWS_AHEAD = 6  # of the row in hand, at which its part of a stripe is fetched from memory


def _choose_bins(matrix: Matrix) -> np.ndarray:
    """Return the bin of every key. Bins are narrowest where a gene's sampled values are closest together."""
    key_values = (np.arange(2 ** (32 - KEY_SHIFT), dtype=np.uint32) << KEY_SHIFT).view(np.float32)
    pilot, crowding = load_sparse(matrix.pilot()), np.zeros(len(key_values), np.int64)
    keys = (pilot.data.astype(np.float32).view(np.uint32) >> KEY_SHIFT).astype(np.int64)
    pairs, counts = np.unique(keys * matrix.shape[1] + pilot.indices, return_counts=True)
    np.maximum.at(crowding, pairs // matrix.shape[1], counts)
    seen = np.flatnonzero(crowding)
    seen = seen[np.argsort(key_values[seen])]
    if len(seen) > N_BINS - 3:  # otherwise each gets a bin, and the ranks of counts are exact
        ends = np.cumsum(crowding[seen])
        seen = seen[np.searchsorted(ends, np.linspace(0, ends[-1], N_BINS - 3))]
    return np.searchsorted(np.union1d(key_values[seen], key_values[:2]), key_values, side="right").astype(np.uint8)


def _tile_entries() -> int:
    """Return the size of a tile, which changes no result."""
    return min(MOST_TILE_ENTRIES, budget.usable() // 128)


@kernel
def _encode(indices: np.ndarray, bits: np.ndarray, bins: np.ndarray, places: np.ndarray) -> None:
    for entry in range(len(indices)):
        places[entry] = indices[entry] * np.uint32(N_BINS) + bins[bits[entry] >> np.uint32(KEY_SHIFT)]


class _Tile:
    """Consecutive rows, with each entry's place in a table of genes × bins. `use` is called whenever it is full."""

    def __init__(self, bins: np.ndarray, size: int, part: Matrix, with_values: bool) -> None:
        self._bins, self._buffers, self._n_genes = bins, Buffers(), part.shape[1]
        self._ends, self.rows = np.zeros(part.shape[0] + 1, np.int64), slice(0, 0)
        self.places, self.values = np.empty(size, np.uint32), np.empty(size * with_values, np.float32)
        self._with_values = with_values

    @property
    def indptr(self) -> np.ndarray:
        return self._ends[self.rows.start : self.rows.stop + 1]

    @property
    def n_stripes(self) -> int:
        mean_row = self.indptr[-1] // max(len(self.indptr) - 1, 1)
        return max(int(min(self._n_genes // STRIPE_GENES, mean_row // FEWEST_STRIPE_ENTRIES)), 1)

    def add(self, rows: slice, block: Block, use: Callable[[], None]) -> None:
        if self.indptr[-1] + len(block.data) > len(self.places):
            use()
            self.rows, self._ends[rows.start] = slice(rows.start, rows.start), 0
        if len(block.data) > len(self.places):
            self.places = np.empty(len(block.data), np.uint32)
            self.values = np.empty(len(block.data) * self._with_values, np.float32)
        start, values = self.indptr[-1], self._buffers.cast("values", block.data, np.float32)
        _encode(block.indices, values.view(np.uint32), self._bins, self.places[start:])
        if self._with_values:
            self.values[start : start + len(values)] = values
        self._ends[rows.start : rows.stop + 1] = start + block.indptr
        self.rows = slice(self.rows.start, rows.stop)


@kernel(inline=True)
def _stripe(indptr: np.ndarray, row: int, stripe: int, share: float) -> tuple[np.uint64, np.uint64]:
    """Return the entries of a row that lie in a stripe. `share` is a little over 1 / the number of stripes."""
    start, length = indptr[row], indptr[row + 1] - indptr[row]
    return np.uint64(start + int(length * share * stripe)), np.uint64(start + int(length * share * (stripe + 1)))


@kernel
def _count_bins(indptr: np.ndarray, places: np.ndarray, n_stripes: int, counts: np.ndarray) -> None:
    n_rows, share = len(indptr) - 1, (1 + 1e-12) / n_stripes
    for stripe in range(n_stripes):
        for row in range(n_rows):
            start, stop = _stripe(indptr, min(row + ROWS_AHEAD, n_rows - 1), stripe, share)
            for entry in range(np.int64(start), np.int64(stop) + 16, 16):
                prefetch(places, entry)
            start, stop = _stripe(indptr, row, stripe, share)
            for entry in range(start, stop):
                counts[places[entry]] += np.uint32(1)


class _BinCounter:
    """Counts the values of a partition, as genes × bins."""

    def __init__(self, bins: np.ndarray, tile_entries: int, part: Matrix) -> None:
        self._tile = _Tile(bins, tile_entries, part, with_values=False)
        self._counts = np.zeros((part.shape[1], N_BINS), np.uint32)

    def add(self, rows: slice, block: Block) -> None:
        self._tile.add(rows, block, self._count)

    def _count(self) -> None:
        _count_bins(self._tile.indptr, self._tile.places, self._tile.n_stripes, self._counts.ravel())

    def result(self) -> np.ndarray:
        self._count()
        return self._counts


def _histogram(bins: np.ndarray, tile_entries: int, part: Matrix) -> np.ndarray:
    counter = _BinCounter(bins, tile_entries, part)
    for rows, block in part.blocks():
        counter.add(rows, block)
    return counter.result()


@kernel
def _add_ranks(
    indptr: np.ndarray,
    places: np.ndarray,
    n_stripes: int,
    order: np.ndarray,
    slots: np.ndarray,
    ranks: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add to `sums`, slots × genes. They are integers, so the order of the stripes changes no bit."""
    share = (1 + 1e-12) / n_stripes
    for stripe in range(n_stripes):
        for number, row in enumerate(order):
            start, stop = _stripe(indptr, order[min(number + ROWS_AHEAD, len(order) - 1)], stripe, share)
            for entry in range(np.int64(start), np.int64(stop) + 16, 16):
                prefetch(places, entry)
            start, stop = _stripe(indptr, row, stripe, share)
            slot = np.uint64(slots[row])
            for entry in range(start, stop):
                sums[slot, places[entry] // np.uint32(N_BINS)] += ranks[places[entry]]


@kernel
def _add_values(
    indptr: np.ndarray, places: np.ndarray, values: np.ndarray, order: np.ndarray, slots: np.ndarray, sums: np.ndarray
) -> None:
    for row in order:
        table = sums[slots[row]]
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            add_lanes(table, places[entry] // np.uint32(N_BINS), (values[entry], np.float32(values[entry] != 0)))


def _group_sums(
    bins: np.ndarray, tile_entries: int, ranks: np.ndarray, part: Matrix, codes: np.ndarray
) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Return, for each group present, each gene's Σ rank, and its Σ value and detections."""
    present, slots = np.unique(codes, return_inverse=True)
    shape, tile = (len(present), part.shape[1]), _Tile(bins, tile_entries, part, with_values=True)
    rank_sums, value_sums = np.zeros(shape, np.int64), np.zeros((*shape, 2), np.float32)

    def use() -> None:
        order = np.argsort(own := slots[tile.rows], kind="stable")  # a group's rows together, while its sums are cached
        _add_ranks(tile.indptr, tile.places, tile.n_stripes, order, own, ranks.ravel(), rank_sums)
        _add_values(tile.indptr, tile.places, tile.values, order, own, value_sums)

    for rows, block in part.blocks():
        tile.add(rows, block, use)
    use()
    return dict(zip(present.tolist(), zip(rank_sums, value_sums, strict=True), strict=True))


@kernel
def _rank_bins(counts: np.ndarray, zero: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each bin's rank relative to zero's; and by gene, zero's rank and Σt and Σt³ of the other bins' sizes.

    A rank here is the number of cells below the bin less the number above it.
    """
    ranks, by_gene = np.empty(counts.shape, np.int32), np.empty((3, len(counts)))
    for gene in range(len(counts)):
        at_zero, detected, cubes, below = 0, 0, 0.0, 0
        for level in range(N_BINS):
            count = np.int64(counts[gene, level])
            at_zero += count if level < zero else -count
            detected += count
            cubes += float(count) * count * count
        for level in range(N_BINS):
            count = n - detected if level == zero else np.int64(counts[gene, level])
            ranks[gene, level] = 2 * below + count - n - at_zero
            below += count
        by_gene[0, gene], by_gene[1, gene], by_gene[2, gene] = at_zero, detected, cubes
    return ranks, by_gene


def _count_in_bins(matrix: Matrix, bins: np.ndarray) -> np.ndarray:
    return scan(
        matrix,
        partial(_histogram, bins, _tile_entries()),
        label="Ranking",
        partial_bytes=4 * N_BINS * matrix.shape[1],
        work_bytes=4 * _tile_entries(),
        fits=lambda found: found.shape == (matrix.shape[1], N_BINS),
    )


def _band_sums(matrix: Matrix, groups: Groups, reference: int, bins: np.ndarray, counts: np.ndarray) -> RankSums:
    """Return the rank sums, given the `counts` of the reference cells in each bin."""
    sizes, zero = groups.sizes(), int(bins[0])
    n_base = sizes.sum() if reference == ALL_CELLS else sizes[reference]
    counts[:, zero] = 0
    ranks, (at_zero, base_detected, cubes) = _rank_bins(counts, zero, n_base)
    sums = scan(
        matrix,
        partial(_group_sums, bins, _tile_entries(), ranks),
        per_cell=[groups.codes],
        label="Summing ranks",
        partial_bytes=16 * groups.count * matrix.shape[1],
        work_bytes=8 * _tile_entries(),
    )

    def ties(n: int, pooled: np.ndarray) -> np.ndarray:
        """Under the null hypothesis, the `pooled` values that are not zero tie as the reference's do."""
        return tie_term(n - pooled) + np.maximum(cubes * (pooled / np.maximum(base_detected, 1)) ** 3 - pooled, 0)

    table, among_all = np.zeros((4, groups.count, matrix.shape[1])), ties(n_base, base_detected)

    def fill(group: int) -> None:
        (total, detected, lead, tied), (rank_sums, value_sums) = table[:, group], sums[group]
        total[:], detected[:] = value_sums.T
        lead[:] = rank_sums + sizes[group] * at_zero
        tied[:] = among_all if reference == ALL_CELLS else ties(n_base + sizes[group], base_detected + detected)

    thread_map(fill, sums)
    if matrix.offset is not None:
        table[0] += np.outer(sizes, matrix.offset)
    return RankSums(table, int(counts.max()))


def binned_rank_sums(matrix: Matrix, groups: Groups, reference: int = ALL_CELLS) -> Iterator[RankSums]:
    """Yield the rank sums of the binned values, for each band of genes. Every cell must have a group."""
    bins = _choose_bins(matrix)
    base = matrix if reference == ALL_CELLS else matrix.take(groups.codes == reference)
    gene_bytes = partials_held(matrix) * max(4 * N_BINS, 16 * groups.count) + 32 * groups.count
    for band in gene_bands(np.full(matrix.shape[1], max(gene_bytes, budget.room() / 2**23))):  # places have 32 bits
        yield _band_sums(matrix.take(genes=band), groups, reference, bins, _count_in_bins(base.take(genes=band), bins))
