"""What a search needs to know of its candidate genes, fold by fold, gathered in one pass."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from ..engine import budget
from ..engine.scratch import ScratchArray
from ..matrix.scan import load_sparse
from ..stats.gram import Scatter
from ..stats.grouped_gram import scatters
from ..stats.moments import Moments
from ..stats.pooling import pooled, pooled_without
from .splits import Cells, Folds, stratified_sample

SCORED_CELLS = 20_000  # a step costs scored cells × candidates × classes
SPILL_BELOW = 32  # free memory, in scatter matrices


class _ScatterRows:
    """A Scatter of which a search reads a row a step, so that it can lie in scratch where memory is short."""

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
    """One fold: the cells that are scored, and the scatter of all its cells unless those are all."""

    values: sp.csr_matrix  # without the matrix's offset
    labels: np.ndarray
    scatter: _ScatterRows | None


@dataclass(frozen=True)
class Gathered:
    """Label-free sums over `genes`. Searches on different folds and genes may share it."""

    genes: np.ndarray
    offset: np.ndarray
    folds: list[FoldData]


def gather(cells: Cells, folds: Folds, genes: np.ndarray, seed: int, *, precise: bool) -> Gathered:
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
    return Gathered(genes, np.zeros(len(genes)) if matrix.offset is None else matrix.offset, parts)


class Candidates:
    """Some of the gathered genes, on some of the folds: all that one search sees."""

    def __init__(self, gathered: Gathered, folds: list[int], genes: np.ndarray, by_fold: Moments) -> None:
        """`by_fold` is the moments of just these folds and genes, by fold and class."""
        self.by_fold, self.overall = by_fold, pooled(pooled(by_fold))
        self.folds, self._columns = [gathered.folds[fold] for fold in folds], np.searchsorted(gathered.genes, genes)
        self._center = self.overall.mean - gathered.offset[self._columns]  # of the values as they are stored

    def __len__(self) -> int:
        return len(self._columns)

    def training(self, fold: int | None) -> Moments:
        """By class, without this fold, and about the overall mean."""
        found = pooled_without(self.by_fold, fold)
        return Moments(found.n, np.where(found.n > 0, found.mean - self.overall.mean, 0), found.scatter)

    @cached_property
    def _values(self) -> list[sp.csc_matrix]:
        return [self._own(fold.values).astype(np.float64).tocsc() for fold in self.folds]

    def _own(self, values: sp.csr_matrix) -> sp.csr_matrix:
        return values if values.shape[1] == len(self) else values[:, self._columns]

    def centred(self, fold: int, rows: slice, dtype: np.dtype) -> np.ndarray:
        """Some of a fold's scored cells, dense, about the overall mean."""
        dense = self._own(self.folds[fold].values[rows]).toarray()
        return np.subtract(dense, self._center, out=dense if dense.dtype == dtype else np.empty(dense.shape, dtype))

    def products(self, genes: np.ndarray) -> np.ndarray:
        """Folds × `genes` × candidates: Σ (x − mean)(y − mean) over all cells of a fold, about the overall mean."""
        sums = np.empty((len(self.folds), len(genes), len(self)))
        for number, fold in enumerate(self.folds):
            if fold.scatter is None:
                columns = self._values[number][:, genes].toarray() - self._center[genes]
                sums[number] = (self._values[number].T @ columns).T - np.outer(columns.sum(axis=0), self._center)
            else:
                gap = fold.scatter.mean[self._columns] - self.overall.mean
                sums[number] = fold.scatter[self._columns[genes]][:, self._columns]
                sums[number] += fold.scatter.n * np.outer(gap[genes], gap)
        return sums
