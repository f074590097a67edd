"""Rank sums of groups of cells in two passes, in memory that does not grow with the cells.

Values are put in bins, with zero in a bin of its own. The first pass counts each gene's bins over the reference
cells, which gives each bin its rank. The second sums those ranks by group. Values that share a bin tie.

A table of genes × bins is far larger than a core's cache, so both passes fetch its entries ahead of their use. The
second also gathers rows into a tile, and walks that in stripes of genes, each a group at a time.
"""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..engine import budget
from ..engine.jit import kernel, zeros
from ..engine.simd import add_lanes, prefetch
from ..engine.threads import spans, thread_map
from ..matrix.block import Block, Buffers
from ..matrix.long_tasks import with_long_tasks
from ..matrix.matrix import Matrix
from ..matrix.riders import Rider
from ..matrix.scan import add, load_sparse, scan
from .bands import gene_bands, partials_held
from .moments import Groups
from .ranks import ALL_CELLS, RankSums, tie_term

N_BINS = 256
TABLE_WIDTH = N_BINS + 16  # with a power of two, the same bin of every gene would compete for one set of the cache
KEY_SHIFT = 15  # a value's key is the top of its float32: the sign, the exponent and 8 bits
N_KEYS = 2 ** (32 - KEY_SHIFT)
MOST_GENES = 2**22  # of a band, so that a place in its table fits 32 bits
AHEAD = 256  # values between the fetching of a count and its use
MOST_RECENT_ROWS = 2**16 - 1  # that 16 bits can count
FEWEST_TILE_ENTRIES, MOST_TILE_ENTRIES = 2**23, 2**24  # many groups need more, to use each sum several times a tile
STRIPE_GENES, FEWEST_STRIPE_ENTRIES = 2000, 128  # the width of a stripe, and the least that it takes of a mean row
ROWS_AHEAD = 3  # of the row in hand, at which its part of a stripe is fetched from memory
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


@kernel(inline=True)
def _place(gene: np.uint32, bits: np.uint32, bins: np.ndarray) -> np.uint32:
    """Return where a value belongs in a table of genes × bins."""
    return np.uint32(gene * np.uint32(TABLE_WIDTH) + bins[bits >> np.uint32(KEY_SHIFT)])


@kernel
def _count_bins(indices: np.ndarray, bits: np.ndarray, bins: np.ndarray, counts: np.ndarray) -> None:
    """Each count is fetched AHEAD values before it is raised. Until then its place waits in a ring."""
    waiting = zeros(AHEAD, np.uint32)
    for entry in range(np.uint64(len(indices))):
        turn, place = entry % np.uint64(AHEAD), _place(indices[entry], bits[entry], bins)
        prefetch(counts, place)
        counts[waiting[turn]] += np.uint16(1)
        waiting[turn] = place
    for place in waiting:
        counts[place] += np.uint16(1)
    counts[0] -= np.uint16(AHEAD)  # for the ring's first turn


class _BinCounter:
    """Counts the values of a partition, as genes × bins. They are counted in 16 bits, which halves the cache misses."""

    def __init__(self, bins: np.ndarray, part: Matrix) -> None:
        self._bins, self._buffers, self._n_rows = bins, Buffers(), 0
        self._recent = np.zeros((part.shape[1], TABLE_WIDTH), np.uint16)
        self._earlier: np.ndarray | None = None

    def add(self, rows: slice, block: Block) -> None:
        bits = self._buffers.cast("values", block.data, np.float32).view(np.uint32)
        for some in spans(block.n_rows, MOST_RECENT_ROWS):
            if self._n_rows + some.stop - some.start > MOST_RECENT_ROWS:
                self._earlier, self._n_rows = self.result(), 0
                self._recent[:] = 0
            entries = slice(block.indptr[some.start], block.indptr[some.stop])
            _count_bins(block.indices[entries], bits[entries], self._bins, self._recent.ravel())
            self._n_rows += some.stop - some.start

    def result(self) -> np.ndarray:
        return self._recent.astype(np.uint32) if self._earlier is None else add(self._earlier, self._recent)


def _histogram(bins: np.ndarray, part: Matrix) -> np.ndarray:
    counter = _BinCounter(bins, part)
    for rows, block in part.blocks():
        counter.add(rows, block)
    return counter.result()


class _Ranking:
    """What the second pass looks up, and each thread's memory for its tiles. A tile's size changes no result."""

    def __init__(self, bins: np.ndarray, ranks: np.ndarray, n_groups: int) -> None:
        self.bins, self.ranks, self._n_groups, self._local = bins, ranks, n_groups, threading.local()
        wanted = min(max(n_groups * len(ranks), FEWEST_TILE_ENTRIES), MOST_TILE_ENTRIES)
        self.tile_entries = min(wanted, budget.usable() // 192)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Ranking, (self.bins, self.ranks, self._n_groups)

    @property
    def buffers(self) -> Buffers:
        return vars(self._local).setdefault("buffers", Buffers())


@kernel
def _encode(
    indptr: np.ndarray,
    indices: np.ndarray,
    bits: np.ndarray,
    bins: np.ndarray,
    stripe_genes: int,
    first: int,
    pairs: np.ndarray,
    cuts: np.ndarray,
) -> bool:
    """Write each entry's place and bits to `pairs`, from `first` on, and where each row's stripes start to `cuts`.

    Return whether the genes rise within every row. If not, only the outer cuts hold.
    """
    falls = np.uint32(0)
    for row in range(len(cuts)):
        start, stop = indptr[row], indptr[row + 1]
        genes, values, out, own = indices[start:stop], bits[start:stop], pairs[first + start :], cuts[row]
        for entry in range(len(genes)):
            place = _place(genes[entry], values[entry], bins)
            out[entry] = np.uint64(place) | np.uint64(values[entry]) << np.uint64(32)
        later, width = genes[1:], len(genes) + 1
        for entry in range(len(later)):
            falls = np.uint32(falls | np.uint32(later[entry] < genes[entry]))
        while width > 1:  # the binary searches of all cuts take each step together, so that their waits overlap
            half = width >> 1
            for stripe in range(len(own)):
                own[stripe] += half * (genes[np.uint64(own[stripe] + half - 1)] < stripe * stripe_genes)
            width -= half
        for stripe in range(len(own) - 1):
            own[stripe] += first + start
        own[-1] = first + stop
    return bool(falls == 0)


@kernel
def _add_tile(
    pairs: np.ndarray,
    values: np.ndarray,
    cuts: np.ndarray,
    tables: np.ndarray,
    ranks: np.ndarray,
    rank_sums: np.ndarray,
    value_sums: np.ndarray,
) -> None:
    """Add rows to the sums that start at their `tables`. `values` is a view of `pairs`, and the two sums share memory.

    While one row is added, the ranks and sums for the next are fetched, and the entries of a later one.
    """
    one, two, last = np.uint64(1), np.uint64(2), len(tables) - 1
    for stripe in range(len(cuts) - 1):
        starts, stops = cuts[stripe], cuts[stripe + 1]
        for row in range(len(tables)):
            later, following = min(row + ROWS_AHEAD, last), min(row + 1, last)
            for entry in range(starts[later], stops[later] + 8, 8):
                prefetch(pairs, 2 * entry)
            table, next_table, gap = tables[row], tables[following], np.uint64(starts[following] - starts[row])
            for entry in range(np.uint64(starts[row]), np.uint64(stops[row])):
                place = pairs[two * (entry + gap)]
                prefetch(ranks, place)
                prefetch(rank_sums, next_table + two * np.uint64(np.uint32(place // np.uint32(TABLE_WIDTH))))
                place, value = pairs[two * entry], values[two * entry + one]
                at = table + two * np.uint64(np.uint32(place // np.uint32(TABLE_WIDTH)))
                rank_sums[at] += ranks[place]
                add_lanes(value_sums, at + one, (value, np.float32(1) if value else np.float32(0)))


class _Tile:
    """Consecutive rows of a partition, as pairs of a place in the table of ranks and a value."""

    def __init__(self, ranking: _Ranking, slots: np.ndarray, sums: np.ndarray) -> None:
        self._ranking, self._slots, self._sums, self._n_genes = ranking, slots, sums, sums.shape[1]
        self._cuts, self._n_entries, self._rising = list[np.ndarray](), 0, True

    def append(self, block: Block) -> None:
        ranking, n_genes, length = self._ranking, self._n_genes, len(block.data)
        if self._n_entries + length > ranking.tile_entries:
            self.add_to_sums()
        if not self._cuts:
            room = max(ranking.tile_entries, length) + n_genes  # fetching ahead reads up to a row past the end
            self._pairs = ranking.buffers.get("pairs", room, np.uint64)
            mean_row = length // max(block.n_rows, 1)
            self._n_stripes = max(min(n_genes // STRIPE_GENES, mean_row // FEWEST_STRIPE_ENTRIES), 1)
        bits = ranking.buffers.cast("values", block.data, np.float32).view(np.uint32)
        self._cuts.append(cuts := np.zeros((block.n_rows, self._n_stripes + 1), np.int64))
        where = n_genes // self._n_stripes, self._n_entries, self._pairs, cuts
        self._rising &= _encode(block.indptr, block.indices, bits, ranking.bins, *where)
        self._n_entries += length

    def add_to_sums(self) -> None:
        """Add the rows group by group, and empty the tile. Every sum takes its terms in the order of the rows."""
        if not self._cuts:
            return
        cuts = np.concatenate(self._cuts)
        slots, self._slots = np.split(self._slots, [len(cuts)])
        order = np.argsort(slots, kind="stable")
        cuts = np.ascontiguousarray((cuts if self._rising else cuts[:, [0, -1]])[order].T)
        tables, sums = (2 * self._n_genes * slots[order]).astype(np.uint64), self._sums.ravel()
        halves = self._pairs.view(np.uint32), self._pairs.view(np.float32)
        _add_tile(*halves, cuts, tables, self._ranking.ranks.ravel(), sums, sums.view(np.float32).reshape(-1, 2))
        self._cuts, self._n_entries, self._rising = [], 0, True


def _group_sums(ranking: _Ranking, part: Matrix, codes: np.ndarray) -> dict[int, tuple[np.ndarray, ...]]:
    """Return, for each group present, each gene's Σ rank, Σ value and detections. They lie side by side in memory."""
    present, slots = np.unique(codes, return_inverse=True)
    tile = _Tile(ranking, slots, sums := np.zeros((len(present), part.shape[1], 2), np.int64))
    for _, block in part.blocks():
        tile.append(block)
    tile.add_to_sums()
    return {group: (own[:, 0], *own.view(np.float32).T[2:]) for group, own in zip(present.tolist(), sums, strict=True)}


@kernel
def _rank_bins(counts: np.ndarray, zero: int, n: int, ranks: np.ndarray, by_gene: np.ndarray) -> None:
    """Write each bin's rank relative to zero's; and by gene, zero's rank and Σt and Σt³ of the other bins' sizes.

    A rank here is the number of cells below the bin less the number above it.
    """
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
        by_gene[gene, 0], by_gene[gene, 1], by_gene[gene, 2] = at_zero, detected, cubes


def _table_bytes(matrix: Matrix) -> int:
    return 4 * TABLE_WIDTH * matrix.shape[1]


def _count_in_bins(matrix: Matrix, bins: np.ndarray) -> np.ndarray:
    return scan(
        with_long_tasks(matrix, 2 * _table_bytes(matrix)),
        partial(_histogram, bins),
        label="Ranking",
        partial_bytes=_table_bytes(matrix),
        work_bytes=_table_bytes(matrix) / 2,
        fits=lambda found: found.shape == (matrix.shape[1], TABLE_WIDTH),
    )


def bin_counter(matrix: Matrix) -> Rider | None:
    """Return a rider that makes the first pass of `binned_rank_sums`, unless that is done or its table is too large."""
    key, width = matrix.key("bin counts"), matrix.shape[1]
    if key in matrix.stats.overall or matrix.has_dense_blocks:
        return None
    if width > MOST_GENES or not budget.fits(_table_bytes(matrix), KEPT_SHARE):
        return None
    bins, n_bytes = _choose_bins(matrix), _table_bytes(matrix)

    def keep(counts: np.ndarray) -> None:
        matrix.stats.overall[key] = bins, counts

    return Rider(matrix, partial(_BinCounter, bins), keep, partial_bytes=n_bytes, work_bytes=n_bytes / 2)


def waiting_bytes(matrix: Matrix) -> int:
    """Return the size of the counts that a `bin_counter` has left for these values."""
    return _table_bytes(matrix) * (matrix.key("bin counts") in matrix.stats.overall)


def _band_sums(matrix: Matrix, groups: Groups, reference: int, bins: np.ndarray, counts: np.ndarray) -> RankSums:
    """Return the rank sums, given the `counts` of the reference cells in each bin."""
    sizes, zero = groups.sizes(), int(bins[0])
    n_base = sizes.sum() if reference == ALL_CELLS else sizes[reference]
    counts[:, zero] = 0
    ranks, by_gene = np.empty(counts.shape, np.int32), np.empty((len(counts), 3))
    _rank_bins(counts, zero, n_base, ranks, by_gene)  # numpy's arrays get huge pages, and numba's do not
    at_zero, base_detected, cubes = by_gene.T
    ranking = _Ranking(bins, ranks, groups.count)
    sums = scan(
        matrix,
        partial(_group_sums, ranking),
        per_cell=[groups.codes],
        label="Summing ranks",
        partial_bytes=16 * groups.count * matrix.shape[1],
        work_bytes=9 * ranking.tile_entries,
    )
    del ranking, ranks

    def ties(n: int, pooled: np.ndarray) -> np.ndarray:
        """Under the null hypothesis, the `pooled` values that are not zero tie as the reference's do."""
        return tie_term(n - pooled) + np.maximum(cubes * (pooled / np.maximum(base_detected, 1)) ** 3 - pooled, 0)

    table, among_all = np.zeros((4, groups.count, matrix.shape[1])), ties(n_base, base_detected)

    def fill(group: int) -> None:
        (total, detected, lead, tied), (rank_sums, *value_sums) = table[:, group], sums[group]
        total[:], detected[:] = value_sums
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
    summed = with_long_tasks(matrix, 16 * groups.count * matrix.shape[1])
    partial_bytes = max(4 * TABLE_WIDTH * (known is None), 16 * groups.count)
    gene_bytes = max(
        partials_held(matrix) * partial_bytes + 4 * TABLE_WIDTH + 32 * groups.count, budget.room() / MOST_GENES
    )
    for band in gene_bands(np.full(matrix.shape[1], gene_bytes)):
        counts = _count_in_bins(base.take(genes=band), bins) if known is None else known[band]
        yield _band_sums(summed.take(genes=band), groups, reference, bins, counts)
