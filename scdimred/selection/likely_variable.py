"""A guess at the variable genes, from the counts before any filter. It decides only which genes are cached."""

from functools import partial

import numpy as np

from ..engine.jit import kernel
from ..engine.simd import add_lanes
from ..matrix.block import Block
from ..matrix.matrix import Matrix
from ..matrix.riders import Rider
from ..stats.moments import Groups, Moments
from ..stats.totals import MIN_GENES, usual_detections
from .variable_genes import USUAL_CUTOFFS, dispersions_by_batch

KEY = "rough dispersions"
MARGIN = 2  # times the genes that are asked for
BINNINGS = 17, 20, 23  # filters move the edges of the bins of mean expression, within which genes are compared
# A few cells decide the rank of a rare gene, and a few other genes that of an abundant one, so these are all kept.
RARE_ENTRIES, N_ABUNDANT = 0.03, 40  # a share of the values, and a number of genes
POOR = 0.25  # of the usual cell's genes; a cell with fewer is likely to be filtered out


@kernel(fast=True)
def _add_normalized(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, slots: np.ndarray, fewest: int, sums: np.ndarray
) -> None:
    """Add Σx, Σx² and the detections of cells scaled to 10,000 counts. The last row of a table counts its cells."""
    for row in range(len(slots)):
        genes, values = indices[indptr[row] : indptr[row + 1]], data[indptr[row] : indptr[row + 1]]
        total, table = np.float32(0), sums[slots[row]]
        for entry in range(len(values)):
            total += np.float32(values[entry])
        if len(values) >= fewest and total > 0:
            factor = np.float32(1e4 / total)
            table[-1, 2] += 1
            for entry in range(len(values)):
                x = np.float32(values[entry] * factor)
                add_lanes(table, genes[entry], (x, x * x, np.float32(1), np.float32(0)))


class _RoughSums:
    def __init__(self, fewest: int, part: Matrix, codes: np.ndarray) -> None:
        self._fewest, (self._present, self._slots) = fewest, np.unique(codes, return_inverse=True)
        self._sums = np.zeros((len(self._present), part.shape[1] + 1, 4), np.float32)

    def add(self, rows: slice, block: Block) -> None:
        _add_normalized(*block, self._slots[rows], self._fewest, self._sums)

    def result(self) -> dict[int, np.ndarray]:
        return dict(zip(self._present.tolist(), self._sums, strict=True))


def _guess(by_batch: dict[int, np.ndarray], n_genes: int, n_top: int) -> np.ndarray:
    def moments(sums: np.ndarray) -> Moments:
        n, (total, squares) = sums[None, -1:, 2].astype(np.float64), sums[:-1, :2].T.astype(np.float64)
        return Moments(n, total / n, np.maximum(squares - total**2 / n, 0))

    tables = [by_batch[batch] for batch in sorted(by_batch) if by_batch[batch][-1, 2] > 1]
    if not tables:
        return np.zeros(n_genes, bool)
    total, _, detected, _ = np.sum(tables, axis=0, dtype=np.float64)[:-1].T
    likely, rarest_first = np.zeros(n_genes, bool), np.argsort(detected)
    likely[rarest_first] = np.cumsum(detected[rarest_first]) <= RARE_ENTRIES * detected.sum()
    likely[np.argsort(-total)[:N_ABUNDANT]] = True
    for n_bins in BINNINGS:
        found = dispersions_by_batch(map(moments, tables), n_genes, "seurat", n_top, USUAL_CUTOFFS, n_bins)
        (_, _, scores), votes, _ = found
        likely[np.lexsort((-scores, -votes))[: MARGIN * n_top]] = True
    return likely


def guesser(counts: Matrix, batches: Groups, n_top: int) -> Rider | None:
    """Return a rider that makes the guess, unless there is one from not many more cells."""
    n_cells, n_genes = counts.shape
    if KEY in counts.stats.inherited and counts.stats.inherited[KEY][0] < 2 * n_cells:
        return None

    def keep(by_batch: dict[int, np.ndarray]) -> None:
        counts.stats.inherited[KEY] = n_cells, counts.gene_numbers()[_guess(by_batch, n_genes, n_top)]

    start = partial(_RoughSums, int(min(MIN_GENES, POOR * usual_detections(counts))))
    return Rider(counts, start, keep, [batches.codes], partial_bytes=16 * batches.count * n_genes)


def likely_variable(matrix: Matrix) -> np.ndarray | None:
    """Return a mask that probably holds all the genes that flavor="seurat" will choose; None if there is no guess."""
    guess = matrix.stats.inherited.get(KEY)
    return None if guess is None else np.isin(matrix.gene_numbers(), guess[1])
