"""Scaling each cell to a common total."""

from functools import partial

import numpy as np

from ..errors import InputError
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from ..matrix.transforms import Normalize
from ..stats.moments import normalized_with_moments
from ..stats.totals import cell_totals, known_cell_totals


def _dominant(fraction: float, part: Matrix, totals: np.ndarray) -> np.ndarray:
    found = np.zeros(part.shape[1], bool)
    for rows, block in part.blocks():
        found[block.indices[block.data > fraction * np.repeat(totals[rows], np.diff(block.indptr))]] = True
    return found


def dominant_genes(matrix: Matrix, fraction: float) -> np.ndarray:
    """A mask of the genes that make up more than `fraction` of any cell."""
    return scan(matrix, partial(_dominant, fraction), per_cell=[cell_totals(matrix).total], label="Dominant genes")


def normalized(
    matrix: Matrix, target: float | None, counted: np.ndarray | None = None, totals: np.ndarray | None = None
) -> tuple[Matrix, float]:
    """Cells scaled so that their `totals`, or their sums over the `counted` genes, become `target` or their median."""
    if target is not None and not 0 < target < np.inf:
        raise InputError(f"target_sum={target!r} must be above 0, or None for the median total.")
    if target is not None and counted is None and totals is None and known_cell_totals(matrix) is None:
        return normalized_with_moments(matrix, target), target
    if totals is None:
        totals = cell_totals(matrix if counted is None else matrix.take(genes=counted)).total
    if not totals.any():
        raise InputError(f"{matrix.source.name} has no counts to normalise in these cells and genes.")
    target = float(np.median(totals[totals > 0])) if target is None else target
    factors = np.divide(target, totals, out=np.ones(len(totals), matrix.dtype), where=totals > 0, casting="unsafe")
    return matrix.then(Normalize(factors)), target
