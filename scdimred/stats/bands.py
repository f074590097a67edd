"""Runs of genes to take a pass each, for statistics whose tables would not fit the budget in one."""

import numpy as np

from ..engine import budget
from ..matrix.matrix import Matrix

SHARE = 0.6  # of what is left of the budget, for the tables of one pass


def cut_by_weight(weights: np.ndarray, limit: float) -> list[slice]:
    """Consecutive runs, each of which weighs at most `limit` without its first member."""
    starts = np.unique(np.cumsum(weights, dtype=np.float64) // limit, return_index=True)[1].tolist()
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], len(weights)], strict=True)]


def gene_bands(gene_bytes: np.ndarray) -> list[slice]:
    """Usually one band of all genes. Bands change no result, so they may follow what is free."""
    room = max(min(budget.free(), budget.usable()), budget.usable() / 3)
    return cut_by_weight(gene_bytes, max(SHARE * room, 1))


def scan_bands(matrix: Matrix, partial_bytes_per_gene: float) -> list[slice]:
    """Bands for a scan, which holds a partial at each level of its merge tree and two at work."""
    n_partials = 2 + len(matrix.source.partition_bounds()).bit_length()
    return gene_bands(np.full(matrix.shape[1], n_partials * partial_bytes_per_gene))
