"""What is already known about a Matrix, so that no pass is made twice."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..engine import budget
from .transforms import Index

PER_CELL_SHARE = 0.1  # of the budget; larger statistics are found again, with the same bits, and not copied


@dataclass
class StatsCache:
    """Statistics by key. Each kind outlives the subsets that cannot change it."""

    per_cell: dict[Any, np.ndarray] = field(default_factory=dict)  # while the genes stay
    per_gene: dict[Any, np.ndarray] = field(default_factory=dict)  # while the cells stay; genes on the last axis
    overall: dict[Any, Any] = field(default_factory=dict)  # while both stay
    lasting: dict[Any, Any] = field(default_factory=dict)  # true of any subset
    foreseen: tuple[np.ndarray, dict[Any, np.ndarray]] | None = None  # a mask of cells, and `per_gene` under it

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return StatsCache, ()  # not worth sending to a worker

    def fits(self, shape: tuple[int, int]) -> bool:
        """Whether these could be the statistics of a matrix of this shape."""
        per_cell, per_gene = [*self.per_cell.values()], [*self.per_gene.values()]
        if self.foreseen:
            per_cell, per_gene = [*per_cell, self.foreseen[0]], [*per_gene, *self.foreseen[1].values()]
        return all(each.shape == shape[:1] for each in per_cell) and all(
            each.shape[-1] == shape[1] for each in per_gene
        )

    def take(self, rows: Index | None, genes: Index | None) -> "StatsCache":
        if rows is None and genes is None:
            return self
        per_gene = self.per_gene
        if rows is not None:
            was_foreseen = self.foreseen and isinstance(rows, np.ndarray) and np.array_equal(rows, self.foreseen[0])
            per_gene = self.foreseen[1] if self.foreseen and was_foreseen else {}
        affordable = budget.fits(sum(each.nbytes for each in self.per_cell.values()), PER_CELL_SHARE)
        return StatsCache(
            per_cell={key: each[rows] for key, each in self.per_cell.items()} if genes is None and affordable else {},
            per_gene={key: each if genes is None else each[..., genes] for key, each in per_gene.items()},
            lasting=dict(self.lasting),
        )
