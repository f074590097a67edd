"""The pairs of genes whose correlation passes a threshold, without a genes × genes matrix where that is large."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ..engine import budget
from ..engine.jit import kernel
from ..engine.threads import spans, thread_map
from ..matrix.matrix import Matrix
from ..matrix.scan import load_dense, scan
from .bands import scan_bands
from .gram import scatter
from .moments import Moments

MOST_GENES_FOR_GRAM = 4096
BUCKETS = 512
SCREEN_MARGIN = 7  # standard errors of a sketched correlation
PAIR_BYTES = 64
TILE_GENES = 256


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
        start, stop = indptr[row], indptr[row + 1]
        line, sign, genes, values = sums[buckets[row]], signs[row], indices[start:stop], data[start:stop]
        for entry in range(len(genes)):
            line[genes[entry]] += sign * values[entry]


def _sketch(part: Matrix, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sums, buckets, signs = np.zeros((BUCKETS, part.shape[1])), draws >> 1, (draws & 1) * 2.0 - 1
    for rows, block in part.blocks():
        _add_signed(*block, buckets[rows], signs[rows], sums)
    return sums, np.bincount(buckets, signs, BUCKETS)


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


def _above(correlations: np.ndarray, threshold: float, start: int) -> Pairs:
    """Return the correlated pairs of a tile whose rows and columns both begin at gene `start`."""
    rows, columns = np.nonzero(np.abs(correlations) > threshold)
    rows, columns = rows[rows < columns], columns[rows < columns]
    return Pairs(rows + start, columns + start, correlations[rows, columns])


def _among_columns(centred: np.ndarray, threshold: float) -> Pairs:
    lengths = np.linalg.norm(centred, axis=0)
    unit, sizes = centred / np.where(lengths > 0, lengths, np.inf), []

    def tile(genes: slice) -> Pairs:
        pairs = _above(unit[:, genes].T @ unit[:, genes.start :], threshold, genes.start)
        sizes.append(len(pairs.first))
        budget.require(PAIR_BYTES * sum(sizes), "Listing the correlated genes, which a higher threshold makes fewer,")
        return pairs

    tiles = thread_map(tile, spans(unit.shape[1], TILE_GENES), task_bytes=24 * TILE_GENES * unit.shape[1])
    return Pairs(*map(np.concatenate, zip(*tiles, strict=True)))


def is_screened(shape: tuple[int, int]) -> bool:
    return shape[0] > BUCKETS and shape[1] > MOST_GENES_FOR_GRAM


def correlated_pairs(matrix: Matrix, found: Moments, threshold: float) -> Pairs:
    """Return the pairs with |r| > `threshold`. `found` is the moments of `matrix`, in which every gene varies.

    Where `is_screened`, one pass adds the cells with random signs into a few buckets, which keeps correlations to
    within a known error, and a second computes exactly the pairs that came anywhere near.
    """
    (n, n_genes), lengths = matrix.shape, np.sqrt(found.scatter)
    if n <= BUCKETS:
        budget.require(24 * n * n_genes, "Correlating the genes")
        return _among_columns(load_dense(matrix) - found.mean, threshold)
    if not is_screened(matrix.shape):
        budget.require(24 * n_genes**2, "Correlating the genes")
        return _above(scatter(matrix).scatter / lengths / lengths[:, None], threshold, 0)
    mean = found.mean if matrix.offset is None else found.mean - matrix.offset
    draws = np.random.default_rng(0).integers(2 * BUCKETS, size=n, dtype=np.uint16)
    centred = np.empty((BUCKETS, n_genes), np.float32)
    for band in scan_bands(matrix, 8 * BUCKETS):
        some = matrix.take(genes=band)
        sums, signs = scan(
            some, _sketch, per_cell=[draws], label="Sketching", partial_bytes=8 * BUCKETS * some.shape[1]
        )
        centred[:, band] = sums - np.outer(signs, mean[band])
    screen = np.tanh(np.arctanh(min(threshold, 0.9)) - SCREEN_MARGIN / np.sqrt(BUCKETS))
    first, second, _ = _among_columns(centred, screen)
    function = partial(_pair_products, np.searchsorted(first, np.arange(n_genes + 1)), second)
    products = scan(matrix, function, label="Correlating", partial_bytes=8 * len(first))
    correlation = (products - n * mean[first] * mean[second]) / (lengths[first] * lengths[second])
    return Pairs(*(each[np.abs(correlation) > threshold] for each in (first, second, correlation)))
