"""The cached statistics of a Matrix, so that no pass is made twice."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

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

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return StatsCache, ()  # not worth sending to a worker

    def fits(self, shape: tuple[int, int]) -> bool:
        """Return whether these could be the statistics of a matrix of this shape."""
        per_cell, per_gene = [*self.per_cell.values()], [*self.per_gene.values()]
        if self.next_filter:
            per_cell, per_gene = [*per_cell, self.next_filter[0]], [*per_gene, *self.next_filter[1].values()]
        return all(each.shape == shape[:1] for each in per_cell) and all(
            each.shape[-1] == shape[1] for each in per_gene
        )

    def take(self, rows: Index | None, genes: Index | None) -> "StatsCache":
        if rows is None and genes is None:
            return self
        per_gene = self.per_gene
        if rows is not None:
            mask, filtered = self.next_filter or (np.empty(0), {})
            per_gene = filtered if isinstance(rows, np.ndarray) and np.array_equal(rows, mask) else {}
        affordable = budget.fits(sum(each.nbytes for each in self.per_cell.values()), PER_CELL_SHARE)
        return StatsCache(
            per_cell={key: each[rows] for key, each in self.per_cell.items()} if genes is None and affordable else {},
            per_gene={key: each if genes is None else each[..., genes] for key, each in per_gene.items()},
            inherited=dict(self.inherited),
        )
