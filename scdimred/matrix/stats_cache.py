"""The cached statistics of a Matrix, so that no pass is made twice."""

from dataclasses import dataclass, field
from typing import Any, TypeGuard

import numpy as np
import scipy.sparse as sp

from ..engine import budget
from .transforms import Index

PER_CELL_SHARE = 0.1  # of the budget; larger per-cell statistics are computed again instead of being copied


@dataclass
class StatsCache:
    """Statistics by `Matrix.key`, sorted by the subsets under which they stay valid."""

    per_cell: dict[Any, np.ndarray] = field(default_factory=dict)  # valid for any subset of cells
    per_gene: dict[Any, np.ndarray] = field(default_factory=dict)  # valid for any subset of genes (the last axis)
    overall: dict[Any, Any] = field(default_factory=dict)  # valid for no subset
    inherited: dict[Any, Any] = field(default_factory=dict)  # valid for every subset
    # The mask of the cell filter that is likely to come next, and `per_gene` for the cells that it keeps.
    next_filter: tuple[np.ndarray, dict[Any, np.ndarray]] | None = None
    # By the key of the totals: the counts of the cells and genes that filters are likely to drop. With them, the
    # totals of the other axis are corrected without a pass.
    set_aside: dict[Any, sp.csr_matrix] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return StatsCache, ()  # not worth sending to a worker

    def fits(self, shape: tuple[int, int]) -> bool:
        """Return whether these could be the statistics of a matrix of this shape."""
        per_cell, per_gene = [*self.per_cell.values()], [*self.per_gene.values()]
        if self.next_filter:
            per_cell, per_gene = [*per_cell, self.next_filter[0]], [*per_gene, *self.next_filter[1].values()]
        return (
            all(each.shape == shape[:1] for each in per_cell)
            and all(each.shape[-1] == shape[1] for each in per_gene)
            and all(each.shape == shape for each in self.set_aside.values())
        )

    @property
    def keeps_cells(self) -> bool:
        """Whether the statistics of cells are small enough to be copied to a subset."""
        return budget.fits(sum(each.nbytes for each in self.per_cell.values()), PER_CELL_SHARE)

    def forget_cells(self) -> None:
        """Free what grows with the cells."""
        self.per_cell.clear()
        self.set_aside.clear()

    def take(self, rows: Index | None, genes: Index | None) -> "StatsCache":
        if rows is None and genes is None:
            return self
        per_cell, per_gene, set_aside = self.per_cell if genes is None and self.keeps_cells else {}, self.per_gene, {}
        if rows is not None:
            mask, filtered = self.next_filter or (np.empty(0), {})
            per_gene = filtered if isinstance(rows, np.ndarray) and np.array_equal(rows, mask) else {}
        if genes is None and _is_mask(rows):
            per_gene = self._without_cells(~rows) | per_gene
            set_aside = {key: counts[rows] for key, counts in self.set_aside.items()}
        elif rows is None and _is_mask(genes) and self.keeps_cells:
            per_cell = self._without_genes(~genes)
            set_aside = {key: counts[:, genes] for key, counts in self.set_aside.items()}
        return StatsCache(
            per_cell={key: each if rows is None else each[rows] for key, each in per_cell.items()},
            per_gene={key: each if genes is None else each[..., genes] for key, each in per_gene.items()},
            inherited=dict(self.inherited),
            set_aside=set_aside,
        )

    def _without_cells(self, dropped: np.ndarray) -> dict[Any, np.ndarray]:
        """Return the gene totals of the other cells, where every count of the `dropped` ones was set aside."""
        totals = {}
        for key, counts in self.set_aside.items():
            lost, detected = counts[dropped], self.per_cell.get((*key, "detected"))
            if detected is not None and key in self.per_gene and lost.nnz == detected[dropped].sum():
                totals[key] = self.per_gene[key] - [lost.getnnz(axis=0), lost.sum(axis=0).A1]
        return totals

    def _without_genes(self, dropped: np.ndarray) -> dict[Any, np.ndarray]:
        """Return the cell totals over the other genes, where every count of the `dropped` ones was set aside."""
        totals = {}
        for key, counts in self.set_aside.items():
            lost, known = counts[:, dropped], key in self.per_gene and (*key, "total") in self.per_cell
            if known and lost.nnz == self.per_gene[key][0, dropped].sum():
                totals[*key, "detected"] = self.per_cell[*key, "detected"] - lost.getnnz(axis=1).astype(np.int32)
                totals[*key, "total"] = self.per_cell[*key, "total"] - lost.sum(axis=1).A1
        return totals


def _is_mask(index: Index | None) -> TypeGuard[np.ndarray]:
    return isinstance(index, np.ndarray) and index.dtype == bool
