"""What a search needs to know of its candidate genes, fold by fold, gathered in one pass."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from ...engine import budget
from ...engine.scratch import ScratchArray
from ...matrix.scan import load_sparse
from ...stats.gram import Scatter
from ...stats.grouped_gram import scatters
from ...stats.moments import Moments
from ...stats.pooling import pooled, pooled_without
from ..splits import Cells, Folds, stratified_sample

SCORED_CELLS = 20_000  # a step costs scored cells × candidates × classes
SPILL_BELOW = 32  # free memory, in scatter matrices


class _ScatterRows:
    """A scatter matrix that is read by rows. A search needs one row a step, so it may be kept on disk."""

    def __init__(self, found: Scatter) -> None:
        self.n, self.mean = found.n, found.mean
        self._rows: np.ndarray | ScratchArray = found.scatter
        if budget.free() < SPILL_BELOW * found.scatter.nbytes:
            self._rows = ScratchArray(found.scatter.shape, np.float64)
            self._rows[:] = found.scatter

    def __getitem__(self, genes: np.ndarray) -> np.ndarray:
        return np.vstack([self._rows[gene : gene + 1] for gene in genes.tolist()])


@dataclass(frozen=True)
class FoldData:
    """One fold's scored cells. If they are only a sample, `scatter` holds the sums of all its cells."""

    values: sp.csr_matrix  # without the matrix's offset
    labels: np.ndarray
    scatter: _ScatterRows | None


@dataclass(frozen=True)
class CandidateSums:
    """The values and scatter matrices of `genes` in each fold, shared by searches on different folds."""

    genes: np.ndarray
    offset: np.ndarray
    folds: list[FoldData]
    precise: bool  # whether the sums were made in float64


def gather_sums(cells: Cells, folds: Folds, genes: np.ndarray, seed: int, *, precise: bool) -> CandidateSums:
    matrix, rows = cells.matrix.take(genes=genes), stratified_sample(cells, folds, SCORED_CELLS, seed)
    budget.require((16 if precise else 10) * len(rows) * len(genes), f"A search among {len(genes):,} candidates")
    found: dict[int, _ScatterRows] = {}
    if len(rows) == len(cells):
        values = load_sparse(matrix)
    else:
        matrix = matrix.astype(np.float64) if precise else matrix
        found, values = scatters(matrix, folds, rows, _ScatterRows)
    assert values is not None
    parts = []
    for fold in range(folds.count):
        own = np.flatnonzero(folds.codes[rows] == fold)
        labels = cells.classes.codes[rows[own]].astype(np.int64)
        parts.append(FoldData(values[own], labels, found.get(fold)))
    return CandidateSums(genes, np.zeros(len(genes)) if matrix.offset is None else matrix.offset, parts, precise)


class Candidates:
    """The data of one search: its own candidate genes, in its own folds."""

    def __init__(self, sums: CandidateSums, folds: list[int], genes: np.ndarray, by_fold: Moments) -> None:
        """`by_fold` is the moments of just these folds and genes, by fold and class."""
        self.by_fold, self.overall = by_fold, pooled(pooled(by_fold))
        self.folds, self._columns = [sums.folds[fold] for fold in folds], np.searchsorted(sums.genes, genes)
        self._center = self.overall.mean - sums.offset[self._columns]  # of the values as they are stored

    def __len__(self) -> int:
        return len(self._columns)

    def training(self, fold: int | None) -> Moments:
        """Return the moments of each class without this fold, centred on the overall mean."""
        found = pooled_without(self.by_fold, fold)
        return Moments(found.n, np.where(found.n > 0, found.mean - self.overall.mean, 0), found.scatter)

    @cached_property
    def _values(self) -> list[sp.csc_matrix]:
        return [self._own(fold.values).astype(np.float64).tocsc() for fold in self.folds]

    def _own(self, values: sp.csr_matrix) -> sp.csr_matrix:
        return values if values.shape[1] == len(self) else values[:, self._columns]

    def centred(self, fold: int, rows: slice, dtype: np.dtype) -> np.ndarray:
        """Return some of a fold's scored cells, dense and centred on the overall mean."""
        dense = self._own(self.folds[fold].values[rows]).toarray()
        return np.subtract(dense, self._center, out=dense if dense.dtype == dtype else np.empty(dense.shape, dtype))

    def products(self, genes: np.ndarray) -> np.ndarray:
        """Return Σ (x − mean)(y − mean) about the overall mean, as folds × `genes` × candidates."""
        products = np.empty((len(self.folds), len(genes), len(self)))
        for number, fold in enumerate(self.folds):
            if fold.scatter is None:
                columns = self._values[number][:, genes].toarray() - self._center[genes]
                products[number] = (self._values[number].T @ columns).T - np.outer(columns.sum(axis=0), self._center)
            else:
                gap = fold.scatter.mean[self._columns] - self.overall.mean
                products[number] = fold.scatter[self._columns[genes]][:, self._columns]
                products[number] += fold.scatter.n * np.outer(gap[genes], gap)
        return products
