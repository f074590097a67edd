"""Rank sums of groups of cells in two passes, in memory that does not grow with the cells.

Values are put in bins, with zero in a bin of its own. The first pass counts each gene's bins over the reference
cells, which gives each bin its rank. The second sums those ranks by group. Values that share a bin tie.
"""

from functools import partial

import numpy as np

from ..engine.jit import kernel
from ..engine.simd import add_lanes
from ..matrix.block import Block, Buffers
from ..matrix.matrix import Matrix
from ..matrix.scan import load_sparse, scan
from .bands import scan_bands
from .moments import Groups
from .ranks import ALL_CELLS, RankSums, tie_term

N_BINS = 256
KEY_SHIFT = 15  # a value's key is the top of its float32: the sign, the exponent and 8 bits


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


def _single(block: Block, buffers: Buffers) -> np.ndarray:
    return buffers.cast("single", block.data, np.float32)


@kernel
def _count_bins(indices: np.ndarray, bits: np.ndarray, bins: np.ndarray, counts: np.ndarray) -> None:
    """`counts` is bins × genes: most values of a cell are equal, and then fall along one row."""
    for entry in range(len(indices)):
        counts[bins[bits[entry] >> np.uint32(KEY_SHIFT)], indices[entry]] += np.uint32(1)


def _histogram(bins: np.ndarray, part: Matrix) -> np.ndarray:
    counts, buffers = np.zeros((N_BINS, part.shape[1]), np.uint32), Buffers()
    for _, block in part.blocks():
        _count_bins(block.indices, _single(block, buffers).view(np.uint32), bins, counts)
    return counts


@kernel
def _add_ranks(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    slots: np.ndarray,
    bins: np.ndarray,
    ranks: np.ndarray,
    sums: np.ndarray,
) -> None:
    bits, found = data.view(np.uint32), np.empty(ranks.shape[1], np.float32)
    for row in np.argsort(slots, kind="mergesort"):  # a group's rows together, while its table is in cache
        start, stop = indptr[row], indptr[row + 1]
        table, genes, values, keys = sums[slots[row]], indices[start:stop], data[start:stop], bits[start:stop]
        for entry in range(len(genes)):  # a loop of its own, so that more cache misses overlap
            found[entry] = ranks[bins[keys[entry] >> np.uint32(KEY_SHIFT)], genes[entry]]
        for entry in range(len(genes)):
            value = values[entry]
            add_lanes(table, genes[entry], (found[entry], value, np.float32(value != 0), np.float32(0)))


def _group_sums(bins: np.ndarray, ranks: np.ndarray, part: Matrix, codes: np.ndarray) -> dict[int, np.ndarray]:
    """For each group present, each gene's Σ rank, Σ value and detections. float32 halves the memory traffic."""
    present, slots = np.unique(codes, return_inverse=True)
    sums, buffers = np.zeros((len(present), part.shape[1], 4), np.float32), Buffers()
    for rows, block in part.blocks():
        _add_ranks(block.indptr, block.indices, _single(block, buffers), slots[rows], bins, ranks, sums)
    return dict(zip(present.tolist(), sums, strict=True))


@kernel
def _rank_bins(counts: np.ndarray, zero: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each bin's rank relative to zero's; and by gene, zero's rank and Σt and Σt³ of the other bins' sizes.

    A rank here is the number of cells below the bin less the number above it.
    """
    ranks, by_gene = np.empty(counts.shape, np.float32), np.zeros((4, counts.shape[1]))
    at_zero, detected, cubes, below = by_gene[0], by_gene[1], by_gene[2], by_gene[3]
    for level in range(len(counts)):
        for gene in range(counts.shape[1]):
            count = float(counts[level, gene])
            at_zero[gene] += count if level < zero else -count
            detected[gene] += count
            cubes[gene] += count * count * count
    for level in range(len(counts)):
        for gene in range(counts.shape[1]):
            count = n - detected[gene] if level == zero else float(counts[level, gene])
            ranks[level, gene] = 2 * below[gene] + count - n - at_zero[gene]
            below[gene] += count
    return ranks, by_gene[:3]


def binned_rank_sums(matrix: Matrix, groups: Groups, reference: int = ALL_CELLS) -> RankSums:
    """Return the rank sums of the binned values. Every cell must have a group."""
    bins, sizes = _choose_bins(matrix), groups.sizes()
    base = matrix if reference == ALL_CELLS else matrix.take(groups.codes == reference)
    n_base, zero = base.shape[0], int(bins[0])
    out, unresolved = np.zeros((4, groups.count, matrix.shape[1])), np.empty(matrix.shape[1])
    for band in scan_bands(matrix, max(4 * N_BINS, 16 * groups.count)):
        width = band.stop - band.start
        counts = scan(
            base.take(genes=band),
            partial(_histogram, bins),
            label="Ranking",
            partial_bytes=4 * N_BINS * width,
            fits=partial(lambda shape, found: found.shape == shape, (N_BINS, width)),
        )
        counts[zero] = 0
        ranks, (at_zero, base_detected, cubes) = _rank_bins(counts, zero, n_base)
        unresolved[band] = counts.max(axis=0)
        sums = scan(
            matrix.take(genes=band),
            partial(_group_sums, bins, ranks),
            per_cell=[groups.codes],
            label="Summing ranks",
            partial_bytes=16 * groups.count * width,
        )
        for group, table in sums.items():
            lead, total, detected = table.T[:3].astype(np.float64)
            n, pooled = n_base, base_detected
            if reference != ALL_CELLS:  # under the null hypothesis the group's values tie as the reference's do
                n, pooled = n + sizes[group], pooled + detected
            others = np.maximum(cubes * (pooled / np.maximum(base_detected, 1)) ** 3 - pooled, 0)
            out[:, group, band] = lead + sizes[group] * at_zero, tie_term(n - pooled) + others, total, detected
    if matrix.offset is not None:
        out[2] += np.outer(sizes, matrix.offset)
    return RankSums(out[0], out[1], out[2], out[3], unresolved)
