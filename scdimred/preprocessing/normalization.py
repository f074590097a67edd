"""Scaling each cell to a common total, and taking logarithms."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from ..errors import InputError
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from ..matrix.transforms import Log1p, Normalize
from ..stats.moments import normalized_with_moments
from ..stats.totals import cell_totals, known_cell_totals
from .fitted import Fitted, check_genes


def _dominant(fraction: float, part: Matrix, totals: np.ndarray) -> np.ndarray:
    found = np.zeros(part.shape[1], bool)
    for rows, block in part.blocks():
        found[block.indices[block.data > fraction * np.repeat(totals[rows], np.diff(block.indptr))]] = True
    return found


@dataclass(eq=False)
class Normalizer(Fitted):
    """Scales each cell to `target_sum`, by default the median total of the fitted cells.

    A gene that is more than `max_fraction` of any fitted cell is left out of the totals. Both `fit` and `transform`
    take the cells' `totals`, for a Matrix that has lost some of the genes that they were counted over.
    """

    target_sum: float | None = None
    max_fraction: float | None = None

    @classmethod
    def of(cls, target_sum: float, counted: np.ndarray | None) -> Self:
        """Return a fitted Normalizer. `counted` masks the genes that make up the totals; None means all."""
        fitted = cls(target_sum)
        fitted.target_sum_, fitted.counted_ = target_sum, counted
        return fitted

    def fit(self, matrix: Matrix, totals: np.ndarray | None = None) -> Self:
        if self.target_sum is not None and not 0 < self.target_sum < np.inf:
            raise InputError(f"target_sum={self.target_sum!r} must be above 0, or None for the median total.")
        self.counted_: np.ndarray | None = None
        if self.max_fraction is not None:
            function = partial(_dominant, self.max_fraction)
            self.counted_ = ~scan(matrix, function, per_cell=[cell_totals(matrix).total], label="Dominant genes")
        if self.target_sum is None:
            totals = self.totals(matrix, totals)
            self.target_sum_ = float(np.median(totals[totals > 0]))
        else:
            self.target_sum_ = self.target_sum
        return self

    def totals(self, matrix: Matrix, given: np.ndarray | None = None) -> np.ndarray:
        """Return each cell's total over the counted genes, unless the totals are `given`."""
        if given is not None:
            totals = given
        elif self.counted_ is None:
            totals = cell_totals(matrix).total
        else:
            check_genes(matrix, len(self.counted_))
            key = *matrix.key("totals"), self.counted_.tobytes()
            if key not in matrix.stats.per_cell:
                matrix.stats.per_cell[key] = cell_totals(matrix.take(genes=self.counted_)).total
            totals = matrix.stats.per_cell[key]
        if not totals.any():
            raise InputError(f"{matrix.source.name} has no counts to normalise in these cells and genes.")
        return totals

    def transform(self, matrix: Matrix, totals: np.ndarray | None = None) -> Matrix:
        if totals is None and self.counted_ is None and matrix.keeps_zeros and known_cell_totals(matrix) is None:
            return normalized_with_moments(matrix, self.target_sum_)
        totals, factors = self.totals(matrix, totals), np.ones(matrix.shape[0], matrix.dtype)
        np.divide(self.target_sum_, totals, out=factors, where=totals > 0, casting="unsafe")
        return matrix.then(Normalize(factors))


@dataclass(eq=False)
class Logarithm(Fitted):
    """Takes log(1 + x) to `base`, by default e. It has nothing to learn."""

    base: float | None = None

    def fit(self, matrix: Matrix) -> Self:
        if self.base is not None and not 1 < self.base < np.inf:
            raise InputError(f"base={self.base!r} must be above 1, or None for the natural logarithm.")
        return self

    def transform(self, matrix: Matrix) -> Matrix:
        return matrix.then(Log1p(None if self.base == np.e else self.base))
