"""The pairs of genes whose correlation passes a threshold, without a genes × genes matrix where that is large."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..engine import budget
from ..engine.jit import kernel
from ..engine.scratch import ScratchArray, allocate
from ..engine.threads import spans, thread_map
from ..matrix.matrix import Matrix
from ..matrix.scan import load_dense, scan
from .bands import scan_bands
from .gram import scatter
from .moments import Moments

MOST_GENES_FOR_GRAM = 4096
BUCKETS = 512
COPIES = 4  # buckets for each cell. With one, rare genes whose cells share a bucket would look alike.
SCREEN_MARGIN = 7  # standard errors of a sketched correlation
SIGN_MARGIN = 3  # and further standard errors of the number of signs that differ
MOST_DIFFERING = BUCKETS // 3  # past this many, unrelated genes begin to pass a screen by signs
PAIR_BYTES = 64
TILE_GENES, TILE_PARTNERS = 512, 4096
TILE_BYTES = 24 * TILE_GENES * TILE_PARTNERS


class Pairs(NamedTuple):
    """Pairs of genes with `first` < `second`, sorted by `first`."""

    first: np.ndarray
    second: np.ndarray
    correlation: np.ndarray


@kernel
def _add_signed(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, buckets: np.ndarray, signs: np.ndarray, sums: np.ndarray
) -> None:
    for row in range(len(buckets)):
        genes, values = indices[indptr[row] : indptr[row + 1]], data[indptr[row] : indptr[row + 1]]
        for copy in range(COPIES):
            line, sign = sums[buckets[row, copy]], signs[row, copy]
            for entry in range(len(genes)):
                line[genes[entry]] += sign * values[entry]


def _sketch(part: Matrix, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    buckets, signs = COPIES * (draws >> 1).astype(np.int64) + np.arange(COPIES), (draws & 1) * 2.0 - 1
    sums = np.zeros((BUCKETS, part.shape[1]))
    for rows, block in part.blocks():
        _add_signed(*block, buckets[rows], signs[rows], sums)
    return sums, np.bincount(buckets.ravel(), signs.ravel(), BUCKETS)


@kernel
def _add_pair_products(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    starts: np.ndarray,
    partners: np.ndarray,
    sums: np.ndarray,
) -> None:
    line = np.zeros(len(starts) - 1)
    for row in range(len(indptr) - 1):
        genes, values = indices[indptr[row] : indptr[row + 1]], data[indptr[row] : indptr[row + 1]]
        for entry in range(len(genes)):
            line[genes[entry]] = values[entry]
        for gene in genes:
            for pair in range(starts[gene], starts[gene + 1]):
                sums[pair] += line[gene] * line[partners[pair]]
        for gene in genes:
            line[gene] = 0


def _pair_products(starts: np.ndarray, partners: np.ndarray, part: Matrix) -> np.ndarray:
    sums = np.zeros(len(partners))
    for _, block in part.blocks():
        _add_pair_products(*block, starts, partners, sums)
    return sums


@kernel(inline=True)
def _count_ones(word: np.uint64) -> np.uint64:
    """The compiler knows this sequence, and makes one instruction of it."""
    word -= (word >> np.uint64(1)) & np.uint64(0x5555555555555555)
    word = (word & np.uint64(0x3333333333333333)) + ((word >> np.uint64(2)) & np.uint64(0x3333333333333333))
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return (word * np.uint64(0x0101010101010101)) >> np.uint64(56)


@kernel
def _agreements(genes: np.ndarray, partners: np.ndarray, most_differing: int) -> np.ndarray:
    """Return which signs are nearly the same or nearly opposite. `genes` is genes × words, `partners` words × genes."""
    alike = np.empty((len(genes), partners.shape[1]), np.bool_)
    for gene in range(len(genes)):
        for partner in range(partners.shape[1]):
            differing = np.int64(0)
            for word in range(BUCKETS // 64):
                differing += np.int64(_count_ones(genes[gene, word] ^ partners[word, partner]))
            alike[gene, partner] = min(differing, BUCKETS - differing) <= most_differing
    return alike


def _alike_in_signs(signs: np.ndarray, most_differing: int, genes: slice, partners: slice) -> np.ndarray:
    return _agreements(signs[genes], signs[partners].T.copy(), most_differing)


def _alike_in_angle(unit: np.ndarray | ScratchArray, threshold: float, genes: slice, partners: slice) -> np.ndarray:
    return np.abs(unit[genes] @ unit[partners].T) > threshold


def _unit_rows(centred: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(centred, axis=0)
    centred /= np.where(lengths > 0, lengths, np.inf)
    return centred.T


def _listed(n_genes: int, alike: Callable[[slice, slice], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs that `alike(genes, partners)` marks, sorted by the first gene."""
    sizes, room = [], budget.usable() - budget.held() - TILE_BYTES

    def pairs_of(genes: slice) -> np.ndarray:
        found = [np.empty(0, np.int64)]
        for start in range(genes.start, n_genes, TILE_PARTNERS):
            marks = alike(genes, slice(start, start + TILE_PARTNERS))
            rows, columns = np.divmod(np.flatnonzero(marks), marks.shape[1])
            codes = ((rows + genes.start) * n_genes + columns + start)[rows + genes.start < columns + start]
            sizes.append(len(codes))
            if len(codes) and PAIR_BYTES * sum(sizes) <= room:  # past that they are only counted, for the refusal
                found.append(codes)
        return np.sort(np.concatenate(found))

    tiles = thread_map(pairs_of, spans(n_genes, TILE_GENES), label="Comparing genes", task_bytes=TILE_BYTES)
    purpose = "Listing the correlated genes, which a higher threshold makes fewer,"
    budget.require(TILE_BYTES + PAIR_BYTES * sum(sizes), purpose)
    return np.divmod(np.concatenate(tiles), n_genes)


def _whole_matrix_fits(n_genes: int) -> bool:
    return n_genes <= MOST_GENES_FOR_GRAM and budget.fits(40 * n_genes**2 + budget.held(), 0.8)


def is_screened(shape: tuple[int, int]) -> bool:
    """Return whether the pairs are screened on a sketch, which has a very small chance of missing one."""
    return shape[0] > BUCKETS and not _whole_matrix_fits(shape[1])


def _screened(matrix: Matrix, mean: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs whose correlation may come near the threshold, judged from a sketch of each gene.

    At a high threshold it is enough to keep the signs of the sketch in random directions, of which the share that
    differ is the angle over π. Those take 64 bytes a gene, and compare many times faster.
    """
    (n, n_genes), rng = matrix.shape, np.random.default_rng(0)
    screen = np.tanh(np.arctanh(min(threshold, 0.9)) - SCREEN_MARGIN / np.sqrt(BUCKETS))
    share = np.arccos(screen) / np.pi
    most_differing = int(BUCKETS * share + SIGN_MARGIN * np.sqrt(BUCKETS * share * (1 - share)))
    by_signs = most_differing <= MOST_DIFFERING
    draws = rng.integers(2 * BUCKETS // COPIES, size=(n, COPIES), dtype=np.uint8)
    directions = rng.standard_normal((BUCKETS, BUCKETS), np.float32)
    signs = np.empty((n_genes, BUCKETS // 64), np.uint64)
    unit = allocate((0 if by_signs else n_genes, BUCKETS), np.float32)
    for band in scan_bands(matrix, 8 * BUCKETS):
        some = matrix.take(genes=band)
        sums, net = scan(some, _sketch, per_cell=[draws], label="Sketching", partial_bytes=8 * BUCKETS * some.shape[1])
        sums -= np.outer(net, mean[band])
        if by_signs:
            signs[band] = np.packbits(sums.T.astype(np.float32) @ directions > 0, axis=1).view(np.uint64)
        else:
            unit[band] = _unit_rows(sums)
        del sums
    if by_signs:
        return _listed(n_genes, partial(_alike_in_signs, signs, most_differing))
    return _listed(n_genes, partial(_alike_in_angle, unit, screen))


def _among_few_cells(matrix: Matrix, mean: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs whose correlation passes the threshold, or misses it by no more than rounding."""
    unit = allocate(matrix.shape[::-1], np.float32)
    for band in scan_bands(matrix, 8 * matrix.shape[0]):
        unit[band] = _unit_rows(load_dense(matrix.take(genes=band)) - mean[band])
    return _listed(len(unit), partial(_alike_in_angle, unit, threshold - 1e-4))


def correlated_pairs(matrix: Matrix, found: Moments, threshold: float) -> Pairs:
    """Return the pairs with |r| > `threshold`. `found` is the moments of `matrix`, in which every gene varies.

    Where `is_screened`, one pass adds the cells with random signs into a few buckets, which keeps correlations to
    within a known error, and a second computes exactly the pairs that came anywhere near.
    """
    (n, n_genes), lengths = matrix.shape, np.sqrt(found.scatter)
    if _whole_matrix_fits(n_genes):
        every = scatter(matrix).scatter / lengths / lengths[:, None]
        first, second = _listed(n_genes, lambda genes, partners: np.abs(every[genes, partners]) > threshold)
        return Pairs(first, second, every[first, second])
    mean = found.mean if matrix.offset is None else found.mean - matrix.offset
    if n <= BUCKETS:
        first, second = _among_few_cells(matrix, found.mean, threshold)
    else:
        first, second = _screened(matrix, mean, threshold)
    function = partial(_pair_products, np.searchsorted(first, np.arange(n_genes + 1)), second)
    products = scan(matrix, function, label="Correlating", partial_bytes=8 * len(first))
    correlation = (products - n * mean[first] * mean[second]) / (lengths[first] * lengths[second])
    return Pairs(*(each[np.abs(correlation) > threshold] for each in (first, second, correlation)))
