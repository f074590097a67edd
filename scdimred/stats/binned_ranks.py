"""Rank sums of groups of cells in two passes, in memory that does not grow with the cells.

Values are put in bins, with zero in a bin of its own. The first pass counts each gene's bins over the reference
cells, which gives each bin its rank. The second sums those ranks by group. Values that share a bin tie.

A table of genes × bins is far larger than a core's cache. So rows are gathered into a tile, which is walked in
stripes: the first part of every row, then the second part, and so on. Those parts hold nearly the same genes.
"""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..engine import budget
from ..engine.jit import kernel
from ..engine.simd import add_lanes, prefetch
from ..engine.threads import thread_map
from ..matrix.block import Block, Buffers
from ..matrix.long_tasks import with_long_tasks
from ..matrix.matrix import Matrix
from ..matrix.riders import Rider
from ..matrix.scan import load_sparse, scan
from .bands import gene_bands, partials_held
from .moments import Groups
from .ranks import ALL_CELLS, RankSums, tie_term

N_BINS = 256
TABLE_WIDTH = N_BINS + 16  # with a power of two, the same bin of every gene would compete for one set of the cache
KEY_SHIFT = 15  # a value's key is the top of its float32: the sign, the exponent and 8 bits
N_KEYS = 2 ** (32 - KEY_SHIFT)
MOST_GENES = 2**22  # of a band, so that a place in its table fits 32 bits
MOST_TILE_ENTRIES = 2**23
STRIPE_GENES, FEWEST_STRIPE_ENTRIES = 3000, 128  # the width of a stripe, and the least that it takes of a mean row
ROWS_AHEAD = 2  # of the row in hand, at which its part of a stripe is fetched from memory
FEW_GROUPS = 40  # whose sums of values stay in the cache from block to block
KEPT_SHARE = 0.1  # of the budget, for counts that wait for their step


def _choose_bins(matrix: Matrix) -> np.ndarray:
    """Return the bin of every key. Bins are narrowest where a gene's sampled values are closest together."""
    key_values = (np.arange(N_KEYS, dtype=np.uint32) << KEY_SHIFT).view(np.float32)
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


class _Binning:
    """The bins of a pass, and each thread's memory for its tiles. A tile's size changes no result."""

    def __init__(self, bins: np.ndarray) -> None:
        self.bins, self._local = bins, threading.local()
        self.tile_entries = min(MOST_TILE_ENTRIES, budget.usable() // 128)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Binning, (self.bins,)

    @property
    def buffers(self) -> Buffers:
        return vars(self._local).setdefault("buffers", Buffers())


@kernel
def _encode(indices: np.ndarray, bits: np.ndarray, bins: np.ndarray, places: np.ndarray) -> None:
    for entry in range(len(indices)):
        places[entry] = indices[entry] * np.uint32(TABLE_WIDTH) + bins[bits[entry] >> np.uint32(KEY_SHIFT)]


class _Tile:
    """Consecutive rows of a partition, with each entry's place in a table of genes × bins."""

    def __init__(self, binning: _Binning, part: Matrix) -> None:
        self._bins, self._n_genes = binning.bins, part.shape[1]
        self._ends, self.rows = np.zeros(part.shape[0] + 1, np.int64), slice(0, 0)
        self.places = binning.buffers.get("places", binning.tile_entries, np.uint32)

    @property
    def indptr(self) -> np.ndarray:
        return self._ends[self.rows.start : self.rows.stop + 1]

    @property
    def n_stripes(self) -> int:
        mean_row = self.indptr[-1] // max(len(self.indptr) - 1, 1)
        return max(int(min(self._n_genes // STRIPE_GENES, mean_row // FEWEST_STRIPE_ENTRIES)), 1)

    def has_room_for(self, block: Block) -> bool:
        return self.indptr[-1] + len(block.data) <= len(self.places)

    def append(self, block: Block, values: np.ndarray) -> slice:
        """Add the next rows, whose `values` are in float32. Return their entries in the tile."""
        if not self.has_room_for(block):  # the block alone is larger than a tile
            self.places = np.resize(self.places, self.indptr[-1] + len(values))
        start, stop = int(self.indptr[-1]), self.rows.stop + block.n_rows
        _encode(block.indices, values.view(np.uint32), self._bins, self.places[start:])
        self._ends[self.rows.stop : stop + 1], self.rows = start + block.indptr, slice(self.rows.start, stop)
        return slice(start, start + len(values))

    def clear(self) -> None:
        self.rows, self._ends[self.rows.stop] = slice(self.rows.stop, self.rows.stop), 0


@kernel(inline=True)
def _stripe(indptr: np.ndarray, row: int, stripe: int, share: float) -> tuple[np.uint64, np.uint64]:
    """Return the entries of a row that lie in a stripe. `share` is a little over 1 / the number of stripes."""
    start, length = indptr[row], indptr[row + 1] - indptr[row]
    return np.uint64(start + int(length * share * stripe)), np.uint64(start + int(length * share * (stripe + 1)))


@kernel(inline=True)
def _fetch_stripe(indptr: np.ndarray, places: np.ndarray, row: int, stripe: int, share: float) -> None:
    start, stop = _stripe(indptr, row, stripe, share)
    for entry in range(np.int64(start), np.int64(stop) + 16, 16):
        prefetch(places, entry)


@kernel
def _count_bins(indptr: np.ndarray, places: np.ndarray, n_stripes: int, counts: np.ndarray) -> None:
    n_rows, share = len(indptr) - 1, (1 + 1e-12) / n_stripes
    for stripe in range(n_stripes):
        for row in range(n_rows):
            _fetch_stripe(indptr, places, min(row + ROWS_AHEAD, n_rows - 1), stripe, share)
            start, stop = _stripe(indptr, row, stripe, share)
            for entry in range(start, stop):
                counts[places[entry]] += np.uint32(1)


class _BinCounter:
    """Counts the values of a partition, as genes × bins."""

    def __init__(self, binning: _Binning, part: Matrix) -> None:
        self._tile, self._buffers = _Tile(binning, part), Buffers()
        self._counts = np.zeros((part.shape[1], TABLE_WIDTH), np.uint32)

    def add(self, rows: slice, block: Block) -> None:
        if not self._tile.has_room_for(block):
            self._count_tile()
        self._tile.append(block, self._buffers.cast("values", block.data, np.float32))

    def _count_tile(self) -> None:
        _count_bins(self._tile.indptr, self._tile.places, self._tile.n_stripes, self._counts.ravel())
        self._tile.clear()

    def result(self) -> np.ndarray:
        self._count_tile()
        return self._counts


def _histogram(binning: _Binning, part: Matrix) -> np.ndarray:
    counter = _BinCounter(binning, part)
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
            _fetch_stripe(indptr, places, order[min(number + ROWS_AHEAD, len(order) - 1)], stripe, share)
            start, stop = _stripe(indptr, row, stripe, share)
            table, own = sums[slots[row]], places[start:stop]
            for entry in range(len(own)):
                table[np.uint32(own[entry] // np.uint32(TABLE_WIDTH))] += ranks[own[entry]]


@kernel
def _add_values(
    indptr: np.ndarray, places: np.ndarray, values: np.ndarray, order: np.ndarray, slots: np.ndarray, sums: np.ndarray
) -> None:
    for row in order:
        table = sums[slots[row]]
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            gene, value = np.uint32(places[entry] // np.uint32(TABLE_WIDTH)), values[entry]
            add_lanes(table, gene, (value, np.float32(1) if value else np.float32(0)))


def _group_sums(
    binning: _Binning, ranks: np.ndarray, part: Matrix, codes: np.ndarray
) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Return, for each group present, each gene's Σ rank, and its Σ value and detections.

    Rows are taken group by group, while that group's sums are in the cache. With many groups a block has too few rows
    for that, so the values wait for the tile to fill.
    """
    present, slots = np.unique(codes, return_inverse=True)
    shape, tile, waiting = (len(present), part.shape[1]), _Tile(binning, part), np.empty(0, np.float32)
    rank_sums, value_sums = np.zeros(shape, np.int64), np.zeros((*shape, 2), np.float32)

    def add_tile() -> None:
        order = np.argsort(own := slots[tile.rows], kind="stable")
        _add_ranks(tile.indptr, tile.places, tile.n_stripes, order, own, ranks.ravel(), rank_sums)
        if len(present) > FEW_GROUPS:
            _add_values(tile.indptr, tile.places, waiting, order, own, value_sums)
        tile.clear()

    for rows, block in part.blocks():
        if not tile.has_room_for(block):
            add_tile()
        entries = tile.append(block, values := binning.buffers.cast("values", block.data, np.float32))
        if len(present) > FEW_GROUPS:
            waiting = binning.buffers.get("waiting values", len(tile.places), np.float32)
            waiting[entries] = values
        else:
            order = np.argsort(slots[rows], kind="stable")
            _add_values(block.indptr, tile.places[entries], values, order, slots[rows], value_sums)
    add_tile()
    return dict(zip(present.tolist(), zip(rank_sums, value_sums, strict=True), strict=True))


@kernel
def _rank_bins(counts: np.ndarray, zero: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each bin's rank relative to zero's; and by gene, zero's rank and Σt and Σt³ of the other bins' sizes.

    A rank here is the number of cells below the bin less the number above it.
    """
    ranks, by_gene = np.empty(counts.shape, np.int32), np.empty((3, len(counts)))
    for gene in range(len(counts)):
        at_zero = detected = below = np.int64(0)
        cubes = 0.0
        for level in range(N_BINS):
            count = np.int64(counts[gene, level])
            at_zero += count if level < zero else -count
            detected += count
            cubes += float(count) * count * count
        for level in range(N_BINS):
            count = np.int64(n - detected) if level == zero else np.int64(counts[gene, level])
            ranks[gene, level] = 2 * below + count - n - at_zero
            below += count
        by_gene[0, gene], by_gene[1, gene], by_gene[2, gene] = at_zero, detected, cubes
    return ranks, by_gene


def _table_bytes(matrix: Matrix) -> int:
    return 4 * TABLE_WIDTH * matrix.shape[1]


def _count_in_bins(matrix: Matrix, binning: _Binning) -> np.ndarray:
    return scan(
        with_long_tasks(matrix, 2 * _table_bytes(matrix)),
        partial(_histogram, binning),
        label="Ranking",
        partial_bytes=_table_bytes(matrix),
        work_bytes=4 * binning.tile_entries,
        fits=lambda found: found.shape == (matrix.shape[1], TABLE_WIDTH),
    )


def bin_counter(matrix: Matrix) -> Rider | None:
    """Return a rider that makes the first pass of `binned_rank_sums`, unless that is done or its table is too large."""
    key, width = matrix.key("bin counts"), matrix.shape[1]
    if key in matrix.stats.overall or matrix.has_dense_blocks:
        return None
    if width > MOST_GENES or not budget.fits(_table_bytes(matrix), KEPT_SHARE):
        return None
    binning = _Binning(bins := _choose_bins(matrix))

    def keep(counts: np.ndarray) -> None:
        matrix.stats.overall[key] = bins, counts

    start = partial(_BinCounter, binning)
    return Rider(matrix, start, keep, partial_bytes=_table_bytes(matrix), work_bytes=4 * binning.tile_entries)


def waiting_bytes(matrix: Matrix) -> int:
    """Return the size of the counts that a `bin_counter` has left for these values."""
    return _table_bytes(matrix) * (matrix.key("bin counts") in matrix.stats.overall)


def _band_sums(matrix: Matrix, groups: Groups, reference: int, binning: _Binning, counts: np.ndarray) -> RankSums:
    """Return the rank sums, given the `counts` of the reference cells in each bin."""
    sizes, zero = groups.sizes(), int(binning.bins[0])
    n_base = sizes.sum() if reference == ALL_CELLS else sizes[reference]
    counts[:, zero] = 0
    ranks, (at_zero, base_detected, cubes) = _rank_bins(counts, zero, n_base)
    sums = scan(
        matrix,
        partial(_group_sums, binning, ranks),
        per_cell=[groups.codes],
        label="Summing ranks",
        partial_bytes=16 * groups.count * matrix.shape[1],
        work_bytes=(8 if groups.count > FEW_GROUPS else 4) * binning.tile_entries,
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
    bins, known = matrix.stats.overall.pop(matrix.key("bin counts"), (None, None))
    shapes = np.shape(bins), np.shape(known)  # they may come from a checkpoint, and kernels check no bounds
    if reference != ALL_CELLS or shapes != ((N_KEYS,), (matrix.shape[1], TABLE_WIDTH)):
        bins, known = _choose_bins(matrix), None
    base = matrix if reference == ALL_CELLS else matrix.take(groups.codes == reference)
    summed, binning = with_long_tasks(matrix, 16 * groups.count * matrix.shape[1]), _Binning(bins)
    partial_bytes = max(4 * TABLE_WIDTH * (known is None), 16 * groups.count)
    gene_bytes = max(
        partials_held(matrix) * partial_bytes + 4 * TABLE_WIDTH + 32 * groups.count, budget.room() / MOST_GENES
    )
    for band in gene_bands(np.full(matrix.shape[1], gene_bytes)):
        counts = _count_in_bins(base.take(genes=band), binning) if known is None else known[band]
        yield _band_sums(summed.take(genes=band), groups, reference, binning, counts)
