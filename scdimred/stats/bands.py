"""Splitting the genes into bands, one for each pass, when a statistic's tables would not fit the budget."""

import numpy as np

from ..engine import budget
from ..matrix.matrix import Matrix

SHARE = 0.6  # of what is left of the budget, for the tables of one pass


def cut_by_weight(weights: np.ndarray, limit: float) -> list[slice]:
    """Return consecutive runs, each of which weighs at most `limit` without its first member."""
    starts = np.unique(np.cumsum(weights, dtype=np.float64) // limit, return_index=True)[1].tolist()
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], len(weights)], strict=True)]


def gene_bands(gene_bytes: np.ndarray, beside: float = 0) -> list[slice]:
    """Return bands that fit the free memory, less the bytes of a table that they will fill. They change no result."""
    budget.give_back(collect=False)
    return cut_by_weight(gene_bytes, max(SHARE * budget.room(beside), 1))


def partials_held(matrix: Matrix) -> int:
    """Return how many partials a scan holds at once: one for each level of its tree, and two more."""
    return 2 + len(matrix.source.partition_bounds()).bit_length()


def scan_bands(matrix: Matrix, partial_bytes_each: float, count: int | None = None, beside: float = 0) -> list[slice]:
    """Return bands of genes, or of `count` groups, for a scan."""
    return gene_bands(np.full(count or matrix.shape[1], partials_held(matrix) * partial_bytes_each), beside)
